"""Whether the power limit holds the clock down. Low power is seldom its doing."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from perwatt.analysis.capping import CAP, clock_cost, is_capped, peak_under_unused_cap_w
from perwatt.analysis.gpu_state import BUSY_PCT, GB10_HEALTHY_MHZ, GpuState, listed
from perwatt.analysis.series import MOSTLY, growth
from perwatt.doctor.commands import THROTTLES
from perwatt.doctor.evidence import Evidence
from perwatt.doctor.rule import Rule
from perwatt.doctor.rules.idle import memory_asleep
from perwatt.doctor.rules.slow_clock import is_slow, too_hot
from perwatt.knobs.families import GPU, POWER_LIMIT
from perwatt.records.finding import Finding, Outcome, RuledOut, Undecided
from perwatt.records.run import Run
from perwatt.records.units import format_seconds

FELT = 0.05  # of the clock
# In published sweeps, speed falls about as fast as power below this share of the default limit.
KNEE = 0.65
PUZZLING = 0.5  # of the limit


def power_limit(evidence: Evidence) -> Iterator[Outcome]:
    cap_w = (evidence.chosen or {}).get(POWER_LIMIT)
    if evidence.run and cap_w and (unused := cap_not_binding([evidence.run], cap_w)):
        yield unused
    else:
        yield from _capped(evidence)
        yield from _not_capped(evidence)


def cap_not_binding(runs: Sequence[Run], cap_w: float) -> Finding | None:
    """A finding where the cap cost no GPU its clock in these runs, so that any gain under it is noise."""
    if (highest := peak_under_unused_cap_w(runs, cap_w)) is None:
        return None
    reason = f"no GPU drew more than {highest:.0f} W under it" if highest < cap_w else "it cost no GPU its clock"
    return Finding(
        code="not-capped",
        severity="note",
        evidence=f"The {cap_w:g} W cap is not binding: {reason}.",
        advice="It saves nothing on this traffic. "
        f"Only a cap below {min(highest, cap_w):.0f} W, if the GPU takes one, or a lower gpu.clock would.",
    )


def _capped(evidence: Evidence) -> Iterator[Outcome]:
    capped = [gpu for gpu in evidence.gpu_states if is_capped(gpu)]
    if not capped:
        return
    gpu = min(capped, key=_share_of_default)
    limit, default = gpu.info.power_limit_w, gpu.info.default_power_limit_w
    if limit and default and limit < default:
        knee = " This far down, a cap often costs speed and saves no energy per token."
        advice = (
            f"The cap is a setting, not a fault.{knee if _share_of_default(gpu) < KNEE else ''} If speed matters more "
            f"than energy, {_restoring(capped)} puts the default back."
        )
        suggestion = "`perwatt tune --gpu-control` measures the trade."
    elif all(0 < (each.share(CAP) or 0) < MOSTLY for each in capped):
        advice = "The limit binds part of the time, as in prefill."
        suggestion = "`perwatt tune --gpu-control` measures the cost."
    else:
        advice = "The GPU is doing all that its power limit allows."
        suggestion = "`perwatt tune --gpu-control` shows what a lower limit or clock would save per token."
    yield Finding(
        code="power-capped",
        # Under a load that was sent to measure the GPU, reaching its limit is the expected result.
        severity="note" if evidence.own_load or all((clock_cost(c) or FELT) < FELT for c in capped) else "problem",
        confidence="likely" if gpu.share(CAP) is None or clock_cost(gpu) is None else "certain",
        evidence=listed([_sentence(gpu) for gpu in capped]),
        advice=advice,
    ).suggesting(suggestion, "gpu.*")


def _restoring(gpus: list[GpuState]) -> str:
    """A command for each host and default, which names all of its lowered GPUs."""
    groups: defaultdict[tuple[str, float], list[str]] = defaultdict(list)
    for each in (state.info for state in gpus if _share_of_default(state) < 1):
        name = str(each.index) if each.index is not None else each.uuid or "0"
        groups[each.host, each.default_power_limit_w or 0].append(name)
    several_hosts = len({host for host, _ in groups}) > 1
    return " and ".join(
        f"`sudo nvidia-smi -i {','.join(names)} -pl {watts:.0f}`" + (f" on {host}" if several_hosts else "")
        for (host, watts), names in groups.items()
    )


def _share_of_default(gpu: GpuState) -> float:
    limit, default = gpu.info.power_limit_w, gpu.info.default_power_limit_w
    return limit / default if limit and default else 1


def _sentence(gpu: GpuState) -> str:
    limit, power = gpu.info.power_limit_w, gpu.working_power_w
    return (
        f"{gpu.label} sat at its "
        + (f"{limit:.0f} W limit" if limit else "power limit")
        + (f" (the default is {gpu.info.default_power_limit_w:.0f} W)" if _share_of_default(gpu) < 1 else "")
        + (f" {gpu.how_long(CAP)}" if gpu.share(CAP) else "")
        + (f", drawing {power:.0f} W{' on average' if len(gpu.samples) > 1 else ''}" if power else "")
        + gpu.clock_text()
        + (f", which costs {cost:.0%} of its clock." if (cost := clock_cost(gpu)) else ".")
    )


def _not_capped(evidence: Evidence) -> Iterator[Outcome]:
    # An idle GPU proves nothing, but its large counter is worth explaining.
    gpus = [gpu for gpu in evidence.gpu_states if gpu.working or any(gpu.counter(CAP)[0])]
    if not gpus or any(map(is_capped, gpus)):
        return
    reasons = {gpu.label: reason for gpu in gpus if (reason := _reason(gpu))}
    if unknown := [gpu for gpu in gpus if gpu.label not in reasons and gpu.working]:
        grown = growth(unknown[0].counter(CAP)[0])
        missing = (
            f"{unknown[0].label}: the power cap counter grew by {format_seconds(grown)}, in readings without a time."
            if grown
            else f"{unknown[0].label}: the readings don't say whether its power limit holds it back."
        )
        yield Undecided(code="power-capped", missing=missing, command=THROTTLES)
    if not reasons:
        return
    text = listed([f"{label} is not capped: {reason}." for label, reason in reasons.items()])
    # After a run, it is worth a finding only where the power is low enough to puzzle.
    expected = evidence.own_load and not _puzzling(evidence, gpus)
    if expected or any(is_slow(c) or too_hot(c) or c.braked or memory_asleep(c) for c in gpus):
        yield RuledOut(code="power-capped", evidence=text)
        return
    spark = " A DGX Spark that decodes at 35 to 50 W and about 2,500 MHz is healthy."
    yield Finding(
        code="not-capped",
        severity="note",
        confidence="certain" if all(gpu.share(CAP) is not None for gpu in gpus) else "likely",
        evidence=text + (spark if any(gpu.is_gb10 and gpu.busy for gpu in gpus) else ""),
        advice="A higher limit would change nothing. High utilisation means that a kernel was running, not that the "
        "GPU was full, and decoding draws little because it waits for memory.",
    ).suggesting("A lower clock may save energy at the same speed: `perwatt tune --gpu-control`.", "gpu.*")


def _puzzling(evidence: Evidence, gpus: list[GpuState]) -> bool:
    low = all((gpu.working_power_w or 0) < PUZZLING * (gpu.info.power_limit_w or math.inf) for gpu in gpus)
    return low and not GPU.part(evidence.chosen or {}) and (evidence.working_utilization_pct or 0) >= BUSY_PCT


def _reason(gpu: GpuState) -> str | None:
    power, limit, clock = gpu.working_power_w, gpu.info.power_limit_w, gpu.working_clock_mhz
    drawn = f"it draws {power:.0f}{f' of {limit:.0f}' if limit else ''} W{gpu.clock_text()}" if power else ""
    if drawn and gpu.working_utilization_pct:
        drawn += f", while {gpu.working_utilization_pct:.0f}% busy"
    if gpu.share(CAP) is None:
        if is_capped(gpu) is False and drawn:
            return drawn
        if (gpu.is_gb10 or gpu.seems_gb10) and clock and clock >= GB10_HEALTHY_MHZ:
            return drawn or f"it runs at {clock:,.0f} MHz"
        return None
    counter, span = gpu.counter(CAP)
    if is_capped(gpu) is None or (growth(counter) and not span):
        return None
    state = "SW Power Cap is not active"
    if gpu.held_by(CAP):
        state = f"SW Power Cap was active {gpu.how_long(CAP)}, but cost only {clock_cost(gpu) or 0:.1%} of the clock"
    elif share := gpu.share(CAP):
        state = f"SW Power Cap was active for only {share:.1%} of the time"
    elif any(counter):
        moved = f"did not move{f' in {format_seconds(span)}' if span else ''}"
        state += f", and its counter ({counter[-1] * 1e6:,.0f} µs since the driver was loaded) "
        state += moved if len(counter) > 1 else "means something only if a second reading shows growth"
    return f"{state}; {drawn}" if drawn else state


RULES = [Rule(power_limit, ("power-capped", "not-capped"))]
