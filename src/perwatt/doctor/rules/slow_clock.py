"""What else holds the clock down: the emergency brake, heat, or nothing that the GPU will name."""

from collections.abc import Iterator
from statistics import fmean

from perwatt.analysis.capping import is_capped
from perwatt.analysis.gpu_state import GpuState, listed
from perwatt.analysis.series import column, growth, mean
from perwatt.doctor.commands import THROTTLES
from perwatt.doctor.evidence import Evidence
from perwatt.doctor.parsers.rocm_smi import AMD
from perwatt.doctor.rule import Rule
from perwatt.knobs.families import CLOCK
from perwatt.records.finding import Finding, Outcome, RuledOut, Undecided
from perwatt.records.gpu import GpuSample
from perwatt.records.units import format_seconds

THERMAL = ("sw_thermal", "hw_thermal")
COOL_C, HOT_C = 80, 85
SLOWDOWN_C = 90  # about where NVIDIA's GPUs slow themselves down
CLOCK_FALL, LOWEST_TOP_MHZ = 0.02, 1500
# A stuck GB10 holds 500 to 800 MHz at 15 to 20 W.
GB10_SLOW_MHZ, GB10_STUCK_MHZ, GB10_STUCK_W = 1500, 1000, 30
# Shares of the top clock. People lock clocks as low as the first to save energy, and a lock can't be read back.
LOW, TOO_LOW = 0.55, 0.35
IDLE_MHZ = 500  # no GPU works this slowly by choice
SUPPLY = (
    "The power supply or the board asserts this, so no setting lifts it. Look for a failed supply, "
    "a loose power cable or a chassis power policy: `sudo ipmitool sel elist`."
)
COOLING = (
    "Cooling is the limit, so a higher power cap adds heat and no speed. Check fans, dust, spacing and "
    "inlet temperature, then watch it under load: `nvidia-smi -q -d TEMPERATURE,PERFORMANCE -l 10`."
)


def power_brake(evidence: Evidence) -> Iterator[Outcome]:
    gpus = evidence.gpu_states
    named = [gpu for gpu in gpus if gpu.held_by("power_brake")]
    # A hardware slowdown is heat or the brake, and old drivers don't say which.
    unnamed = [c for c in gpus if c.held_by("hw_slowdown") and not c.held_by("hw_thermal", "power_brake")]
    if braked := named or unnamed:
        event, name = ("power_brake", "HW Power Brake Slowdown") if named else ("hw_slowdown", "HW Slowdown")
        yield Finding(
            code="power-brake",
            severity="problem",
            confidence="certain" if named else "possible",
            evidence=f"{name} is active on {len(braked)} of {len(gpus)} GPUs. "
            + listed([f"{gpu.label} was braked {gpu.how_long(event)}{gpu.clock_text()}." for gpu in braked]),
            advice=SUPPLY,
        )
    elif past := [sentence for gpu in gpus if (sentence := _in_the_past(gpu, "braked", "power_brake"))]:
        yield Finding(code="power-brake", severity="note", confidence="possible", evidence=listed(past), advice=SUPPLY)
    elif any(gpu.share("power_brake") is not None for gpu in gpus):
        yield RuledOut(code="power-brake", evidence="No GPU reports a power brake.")


def thermal_throttle(evidence: Evidence) -> Iterator[Outcome]:
    gpus = evidence.gpu_states
    unreported = [gpu for gpu in gpus if gpu.share(*THERMAL) is None and gpu.working]
    named = [
        f"{gpu.label} was in thermal slowdown {gpu.how_long(*THERMAL)}{gpu.clock_text()}"
        + (f", and reached {_peak_c(gpu):.0f} °C." if _peak_c(gpu) else ".")
        for gpu in gpus
        if gpu.held_by(*THERMAL)
    ]
    if sentences := named or [sentence for gpu in unreported if (sentence := _slowed_when_hot(gpu))]:
        yield Finding(
            code="thermal-throttle",
            severity="problem",
            confidence="certain" if named else "likely",
            evidence=listed(sentences),
            advice=COOLING,
        )
    elif past := {gpu: text for gpu in gpus if (text := _in_the_past(gpu, "slowed by heat", *THERMAL))}:
        hot = [f"{gpu.label} is at {_peak_c(gpu):.0f} °C." for gpu in past if _peak_c(gpu) > COOL_C]
        yield Finding(
            code="thermal-throttle",
            severity="problem" if hot and all(len(gpu.samples) == 1 for gpu in past) else "note",
            confidence="possible",
            evidence=" ".join([listed(list(past.values())), *hot[:1]]),
            advice=COOLING,
        )
    elif hottest := [gpu for gpu in unreported if _peak_c(gpu) >= SLOWDOWN_C and not gpu.column("sm_clock_mhz")]:
        yield Finding(
            code="thermal-throttle",
            severity="note",
            confidence="possible",
            evidence=f"{hottest[0].label} reached {_peak_c(hottest[0]):.0f} °C, at which most GPUs slow down.",
            advice=f"These readings hold no clock. `{THROTTLES}` shows whether it fell.",
        )
    elif warm := [gpu for gpu in unreported if _peak_c(gpu) > COOL_C]:
        missing = f"{warm[0].label} reached {_peak_c(warm[0]):.0f} °C, and these readings hold no clock events."
        yield Undecided(code="thermal-throttle", missing=missing, command=THROTTLES)
    elif peak := max((_peak_c(gpu) for gpu in gpus if gpu.working), default=0):
        yield RuledOut(code="thermal-throttle", evidence=f"No sign of thermal slowdown, at up to {peak:.0f} °C.")


def _in_the_past(gpu: GpuState, what: str, *events: str) -> str | None:
    """What the counters show that the flags do not. One that stood still between two readings is history."""
    counters = [values for event in events if any(values := gpu.counter(event)[0])]
    if grown := sum(growth(values) or 0 for values in counters):
        return f"{gpu.label} was {what} for {format_seconds(grown)} between the readings."
    if total := sum(values[0] for values in counters if len(values) == 1):
        return f"{gpu.label} has been {what} for {format_seconds(total)} in all. One reading can't say when."
    return None


def _peak_c(gpu: GpuState) -> float:
    return max(gpu.column("temperature_c"), default=0)


def _slowed_when_hot(gpu: GpuState) -> str | None:
    if _peak_c(gpu) < HOT_C:
        return None
    loaded = gpu.busy or gpu.working
    hot = mean(column((s for s in loaded if (s.temperature_c or 0) >= HOT_C), "sm_clock_mhz"))
    cooler = mean(column((s for s in loaded if (s.temperature_c or HOT_C) < HOT_C), "sm_clock_mhz"))
    if hot is None:
        return None
    if cooler and hot < cooler * (1 - CLOCK_FALL):
        return f"{gpu.label} fell from {cooler:,.0f} to {hot:,.0f} MHz as it heated to {_peak_c(gpu):.0f} °C."
    if not cooler and hot < (gpu.info.max_sm_clock_mhz or LOWEST_TOP_MHZ) / 2:
        return f"{gpu.label} held only {hot:,.0f} MHz at up to {_peak_c(gpu):.0f} °C."
    return None


def too_hot(gpu: GpuState) -> bool:
    return gpu.held_by(*THERMAL) if gpu.share(*THERMAL) is not None else bool(_slowed_when_hot(gpu))


def stuck_clock(evidence: Evidence) -> Iterator[Outcome]:
    if CLOCK in (evidence.chosen or {}):
        return
    slow = [gpu for gpu in evidence.gpu_states if is_slow(gpu) and not gpu.info.locked_clock_mhz]
    if slow:
        spark = any(map(_like_a_stuck_spark, slow))
        stuck = spark or any(map(_is_stuck, slow))
        unlock = (
            "rocm-smi --resetclocks --setperflevel auto" if slow[0].info.name.startswith(AMD) else "nvidia-smi -rgc"
        )
        reported = all(gpu.events for gpu in slow)
        yield Finding(
            code="stuck-clock",
            severity="problem" if stuck else "note",
            confidence="likely" if stuck else "possible",
            evidence=listed([_sentence(gpu) for gpu in slow])
            + (" No power cap, heat or brake explains it." if reported else "")
            + (" A healthy DGX Spark holds 2,280 to 2,530 MHz." if spark else ""),
            advice=f"If nobody locked the clock on purpose, lift any lock: `sudo {unlock}`. "
            + (
                "If it stays low, shut down and unplug the power supply for a few minutes: a reboot does not clear it."
                if spark
                else "If it stays low, power the machine off and on."
            ),
        )
    elif clocks := [c for gpu in evidence.gpu_states if (c := mean(gpu.column("sm_clock_mhz", gpu.busy)))]:
        if not any(map(_explained, evidence.gpu_states)):
            yield RuledOut(code="stuck-clock", evidence=f"Busy GPUs run at {min(clocks):,.0f} MHz or more.")
    elif low := [
        c for c in evidence.gpu_states if not c.utilization and 0 < (c.working_clock_mhz or 0) < GB10_STUCK_MHZ
    ]:
        missing = f"{low[0].label} ran at {low[0].working_clock_mhz:,.0f} MHz, which is normal only if it was idle."
        yield Undecided(code="stuck-clock", missing=missing, command=THROTTLES)


def is_slow(gpu: GpuState) -> bool:
    slow = _slow_samples(gpu)
    return bool(slow) and len(slow) >= len(gpu.column("sm_clock_mhz", gpu.busy)) / 4 and not _explained(gpu)


def _is_stuck(gpu: GpuState) -> bool:
    """Under a lock the clock would be no higher at rest."""
    low_mhz, top = _low_clock(gpu), gpu.info.max_sm_clock_mhz
    return low_mhz < TOO_LOW * top if top else low_mhz < max(IDLE_MHZ, LOW * max(gpu.column("sm_clock_mhz")))


def _explained(gpu: GpuState) -> bool:
    return bool(is_capped(gpu)) or too_hot(gpu) or gpu.braked


def _slow_samples(gpu: GpuState) -> list[GpuSample]:
    top = gpu.info.max_sm_clock_mhz
    below = LOW * top if top and not gpu.is_gb10 else GB10_SLOW_MHZ if gpu.is_gb10 else GB10_STUCK_MHZ
    if min(gpu.column("sm_clock_mhz"), default=below) >= below:
        return []
    return [s for s in gpu.busy if s.sm_clock_mhz and s.sm_clock_mhz < below]


def _low_clock(gpu: GpuState) -> float:
    return fmean(column(_slow_samples(gpu), "sm_clock_mhz"))


def _like_a_stuck_spark(gpu: GpuState) -> bool:
    power = mean(column(_slow_samples(gpu), "power_w"))
    unnamed = not gpu.info.name and power is not None and power < GB10_STUCK_W
    return (gpu.is_gb10 or unnamed) and _low_clock(gpu) < GB10_STUCK_MHZ


def _sentence(gpu: GpuState) -> str:
    slow, top = _slow_samples(gpu), gpu.info.max_sm_clock_mhz
    power, utilization = mean(column(slow, "power_w")), gpu.working_utilization_pct
    peak = max(gpu.column("sm_clock_mhz"))
    fall = f", though it reached {peak:,.0f} MHz at other times" if _low_clock(gpu) < LOW * peak else ""
    return (
        f"{gpu.label} ran at {_low_clock(gpu):,.0f}{f' of {top:,}' if top else ''} MHz"
        + (f" and {power:.0f} W" if power else "")
        + f" while {utilization:.0f}% busy{fall}."
    )


RULES = [
    Rule(power_brake, ("power-brake",)),
    Rule(thermal_throttle, ("thermal-throttle",)),
    Rule(stuck_clock, ("stuck-clock",)),
]
