"""What else holds the clock down: the emergency brake, heat, or nothing that the card will name."""

from collections.abc import Iterator
from statistics import fmean

from perwatt.analysis.capping import is_capped
from perwatt.analysis.gpu_state import CardState, listed
from perwatt.analysis.series import column, growth, mean
from perwatt.doctor.evidence import Evidence
from perwatt.doctor.parsers.rocm_smi import AMD
from perwatt.doctor.commands import THROTTLES
from perwatt.knobs.families import CLOCK
from perwatt.records.finding import Finding, Outcome, RuledOut, Undecided
from perwatt.records.gpu import GpuSample
from perwatt.records.units import format_seconds

THERMAL = ("sw_thermal", "hw_thermal")
COOL_C, HOT_C = 80, 85
SLOWDOWN_C = 90  # about where NVIDIA's cards slow themselves down
CLOCK_FALL, LOWEST_TOP_MHZ = 0.02, 1500
# A stuck GB10 holds 500 to 800 MHz at 15 to 20 W.
GB10_SLOW_MHZ, GB10_STUCK_MHZ, GB10_STUCK_W = 1500, 1000, 30
# Shares of the top clock. People lock clocks as low as the first to save energy, and a lock can't be read back.
LOW, TOO_LOW = 0.55, 0.35
IDLE_MHZ = 500  # no card works this slowly by choice
SUPPLY = (
    "The power supply or the board asserts this, so no setting lifts it. Look for a failed supply, "
    "a loose power cable or a chassis power policy: `sudo ipmitool sel elist`."
)
COOLING = (
    "Cooling is the limit, so a higher power cap adds heat and no speed. Check fans, dust, spacing and "
    "inlet temperature, then watch it under load: `nvidia-smi -q -d TEMPERATURE,PERFORMANCE -l 10`."
)


def power_brake(evidence: Evidence) -> Iterator[Outcome]:
    cards = evidence.cards
    named = [card for card in cards if card.held_by("power_brake")]
    # A hardware slowdown is heat or the brake, and old drivers don't say which.
    unnamed = [c for c in cards if c.held_by("hw_slowdown") and not c.held_by("hw_thermal", "power_brake")]
    if braked := named or unnamed:
        event, name = ("power_brake", "HW Power Brake Slowdown") if named else ("hw_slowdown", "HW Slowdown")
        yield Finding(
            code="power-brake",
            severity="problem",
            confidence="certain" if named else "possible",
            evidence=f"{name} is active on {len(braked)} of {len(cards)} cards. "
            + listed([f"{card.label} was braked {card.how_long(event)}{card.clock_text()}." for card in braked]),
            advice=SUPPLY,
        )
    elif past := [sentence for card in cards if (sentence := _in_the_past(card, "braked", "power_brake"))]:
        yield Finding(code="power-brake", severity="note", confidence="possible", evidence=listed(past), advice=SUPPLY)
    elif any(card.share("power_brake") is not None for card in cards):
        yield RuledOut(code="power-brake", evidence="No card reports a power brake.")


def thermal_throttle(evidence: Evidence) -> Iterator[Outcome]:
    cards = evidence.cards
    unreported = [card for card in cards if card.share(*THERMAL) is None and card.working]
    named = [
        f"{card.label} was in thermal slowdown {card.how_long(*THERMAL)}{card.clock_text()}"
        + (f", and reached {_peak_c(card):.0f} °C." if _peak_c(card) else ".")
        for card in cards
        if card.held_by(*THERMAL)
    ]
    if sentences := named or [sentence for card in unreported if (sentence := _slowed_when_hot(card))]:
        yield Finding(
            code="thermal-throttle",
            severity="problem",
            confidence="certain" if named else "likely",
            evidence=listed(sentences),
            advice=COOLING,
        )
    elif past := {card: text for card in cards if (text := _in_the_past(card, "slowed by heat", *THERMAL))}:
        hot = [f"{card.label} is at {_peak_c(card):.0f} °C." for card in past if _peak_c(card) > COOL_C]
        yield Finding(
            code="thermal-throttle",
            severity="problem" if hot and all(len(card.samples) == 1 for card in past) else "note",
            confidence="possible",
            evidence=" ".join([listed(list(past.values())), *hot[:1]]),
            advice=COOLING,
        )
    elif hottest := [card for card in unreported if _peak_c(card) >= SLOWDOWN_C and not card.column("sm_clock_mhz")]:
        yield Finding(
            code="thermal-throttle",
            severity="note",
            confidence="possible",
            evidence=f"{hottest[0].label} reached {_peak_c(hottest[0]):.0f} °C, at which most cards slow down.",
            advice=f"These readings hold no clock. `{THROTTLES}` shows whether it fell.",
        )
    elif warm := [card for card in unreported if _peak_c(card) > COOL_C]:
        missing = f"{warm[0].label} reached {_peak_c(warm[0]):.0f} °C, and these readings hold no clock events."
        yield Undecided(code="thermal-throttle", missing=missing, command=THROTTLES)
    elif peak := max((_peak_c(card) for card in cards if card.working), default=0):
        yield RuledOut(code="thermal-throttle", evidence=f"No sign of thermal slowdown, at up to {peak:.0f} °C.")


def _in_the_past(card: CardState, what: str, *events: str) -> str | None:
    """What the counters show that the flags do not. One that stood still between two readings is history."""
    counters = [values for event in events if any(values := card.counter(event)[0])]
    if grown := sum(growth(values) or 0 for values in counters):
        return f"{card.label} was {what} for {format_seconds(grown)} between the readings."
    if total := sum(values[0] for values in counters if len(values) == 1):
        return f"{card.label} has been {what} for {format_seconds(total)} in all. One reading can't say when."
    return None


def _peak_c(card: CardState) -> float:
    return max(card.column("temperature_c"), default=0)


def _slowed_when_hot(card: CardState) -> str | None:
    if _peak_c(card) < HOT_C:
        return None
    loaded = card.busy or card.working
    hot = mean(column((s for s in loaded if (s.temperature_c or 0) >= HOT_C), "sm_clock_mhz"))
    cooler = mean(column((s for s in loaded if (s.temperature_c or HOT_C) < HOT_C), "sm_clock_mhz"))
    if hot is None:
        return None
    if cooler and hot < cooler * (1 - CLOCK_FALL):
        return f"{card.label} fell from {cooler:,.0f} to {hot:,.0f} MHz as it heated to {_peak_c(card):.0f} °C."
    if not cooler and hot < (card.card.max_sm_clock_mhz or LOWEST_TOP_MHZ) / 2:
        return f"{card.label} held only {hot:,.0f} MHz at up to {_peak_c(card):.0f} °C."
    return None


def too_hot(card: CardState) -> bool:
    return card.held_by(*THERMAL) if card.share(*THERMAL) is not None else bool(_slowed_when_hot(card))


def stuck_clock(evidence: Evidence) -> Iterator[Outcome]:
    if CLOCK in (evidence.chosen or {}):
        return
    slow = [card for card in evidence.cards if is_slow(card) and not card.card.locked_clock_mhz]
    if slow:
        spark = any(map(_like_a_stuck_spark, slow))
        stuck = spark or any(map(_is_stuck, slow))
        unlock = (
            "rocm-smi --resetclocks --setperflevel auto" if slow[0].card.name.startswith(AMD) else "nvidia-smi -rgc"
        )
        reported = all(card.events for card in slow)
        yield Finding(
            code="stuck-clock",
            severity="problem" if stuck else "note",
            confidence="likely" if stuck else "possible",
            evidence=listed([_sentence(card) for card in slow])
            + (" No power cap, heat or brake explains it." if reported else "")
            + (" A healthy DGX Spark holds 2,280 to 2,530 MHz." if spark else ""),
            advice=f"If nobody locked the clock on purpose, lift any lock: `sudo {unlock}`. "
            + (
                "If it stays low, shut down and unplug the power supply for a few minutes: a reboot does not clear it."
                if spark
                else "If it stays low, power the machine off and on."
            ),
        )
    elif clocks := [c for card in evidence.cards if (c := mean(card.column("sm_clock_mhz", card.busy)))]:
        if not any(map(_explained, evidence.cards)):
            yield RuledOut(code="stuck-clock", evidence=f"Busy cards run at {min(clocks):,.0f} MHz or more.")
    elif low := [c for c in evidence.cards if not c.utilization and 0 < (c.working_clock_mhz or 0) < GB10_STUCK_MHZ]:
        missing = f"{low[0].label} ran at {low[0].working_clock_mhz:,.0f} MHz, which is normal only if it was idle."
        yield Undecided(code="stuck-clock", missing=missing, command=THROTTLES)


def is_slow(card: CardState) -> bool:
    slow = _slow_samples(card)
    return bool(slow) and len(slow) >= len(card.column("sm_clock_mhz", card.busy)) / 4 and not _explained(card)


def _is_stuck(card: CardState) -> bool:
    """Under a lock the clock would be no higher at rest."""
    low_mhz, top = _low_clock(card), card.card.max_sm_clock_mhz
    return low_mhz < TOO_LOW * top if top else low_mhz < max(IDLE_MHZ, LOW * max(card.column("sm_clock_mhz")))


def _explained(card: CardState) -> bool:
    return bool(is_capped(card)) or too_hot(card) or card.braked


def _slow_samples(card: CardState) -> list[GpuSample]:
    top = card.card.max_sm_clock_mhz
    below = LOW * top if top and not card.is_gb10 else GB10_SLOW_MHZ if card.is_gb10 else GB10_STUCK_MHZ
    if min(card.column("sm_clock_mhz"), default=below) >= below:
        return []
    return [s for s in card.busy if s.sm_clock_mhz and s.sm_clock_mhz < below]


def _low_clock(card: CardState) -> float:
    return fmean(column(_slow_samples(card), "sm_clock_mhz"))


def _like_a_stuck_spark(card: CardState) -> bool:
    power = mean(column(_slow_samples(card), "power_w"))
    unnamed = not card.card.name and power is not None and power < GB10_STUCK_W
    return (card.is_gb10 or unnamed) and _low_clock(card) < GB10_STUCK_MHZ


def _sentence(card: CardState) -> str:
    slow, top = _slow_samples(card), card.card.max_sm_clock_mhz
    power, utilization = mean(column(slow, "power_w")), card.working_utilization_pct
    peak = max(card.column("sm_clock_mhz"))
    fall = f", though it reached {peak:,.0f} MHz at other times" if _low_clock(card) < LOW * peak else ""
    return (
        f"{card.label} ran at {_low_clock(card):,.0f}{f' of {top:,}' if top else ''} MHz"
        + (f" and {power:.0f} W" if power else "")
        + f" while {utilization:.0f}% busy{fall}."
    )
