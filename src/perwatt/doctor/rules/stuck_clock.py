"""The clock stays low under load, and the card gives no reason."""

from collections.abc import Iterator
from statistics import fmean

from perwatt.analysis.card_state import CardState, listed
from perwatt.analysis.series import column, mean
from perwatt.captures.evidence import Evidence
from perwatt.doctor.commands import THROTTLES
from perwatt.doctor.rules.power_capped import is_capped
from perwatt.doctor.rules.thermal_throttle import too_hot
from perwatt.records.finding import Finding, Outcome, RuledOut, Undecided
from perwatt.records.gpu import GpuSample

# A stuck GB10 holds 500 to 800 MHz at 15 to 20 W.
GB10_STUCK_MHZ = 1000
GB10_STUCK_W = 30
# Shares of the top clock. People lock clocks as low as the first to save energy, and a lock can't be read back.
LOW, TOO_LOW = 0.55, 0.35


def stuck_clock(evidence: Evidence) -> Iterator[Outcome]:
    if "gpu.clock" in (evidence.chosen or {}):
        return
    slow = [card for card in evidence.cards if is_slow(card) and not card.card.locked_clock_mhz]
    if slow:
        spark = any(map(_like_a_stuck_spark, slow))
        stuck = spark or any(_low_clock(card) < TOO_LOW * (card.card.max_sm_clock_mhz or 0) for card in slow)
        reported = all(card.events for card in slow)
        yield Finding(
            code="stuck-clock",
            severity="problem" if stuck else "note",
            confidence="likely" if stuck else "possible",
            evidence=listed([_sentence(card) for card in slow])
            + (" No power cap, heat or brake explains it." if reported else "")
            + (" A healthy DGX Spark holds 2,280 to 2,530 MHz." if spark else ""),
            advice="If nobody locked the clock on purpose, lift any lock: `sudo nvidia-smi -rgc`. "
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


def _explained(card: CardState) -> bool:
    return is_capped(card) or too_hot(card) or card.held_by("power_brake", "hw_slowdown")


def _slow_samples(card: CardState) -> list[GpuSample]:
    top = card.card.max_sm_clock_mhz
    below = LOW * top if top and not card.is_gb10 else 1500 if card.is_gb10 else GB10_STUCK_MHZ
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
    return (
        f"{card.label} ran at {_low_clock(card):,.0f}{f' of {top:,}' if top else ''} MHz"
        + (f" and {power:.0f} W" if power else "")
        + f" while {utilization:.0f}% busy."
    )
