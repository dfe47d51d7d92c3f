"""What doing nothing costs: a GPU or a core that spins, and the draw of a GPU that waits."""

import math
from collections.abc import Iterator
from itertools import groupby
from statistics import median

from perwatt.analysis.gpu_state import BUSY_PCT, GB10_HEALTHY_MHZ, IDLE_PCT, GpuState, is_working, listed
from perwatt.analysis.series import FEWEST_READINGS, NEARLY_ALL, column, mean
from perwatt.doctor.evidence import Evidence, Launch
from perwatt.doctor.rule import Rule
from perwatt.engines.defaults import since
from perwatt.records.finding import Finding, Outcome, RuledOut
from perwatt.records.gpu import GpuSample
from perwatt.records.rig_facts import RigFacts

SPINNING_CORE = 0.8
NO_WORK = 0.4  # of the limit: a GPU that only polls draws less
# A GB10 idles at about 15 W, and draws 33 W or more when it decodes.
GB10_NO_WORK_W = 25
SLEEPING_MEMORY_MHZ = 200  # An AMD GPU that reads any weights raises its memory clock far above this.
SETTLED_S = 3  # or readings, where they have no times
HIGH_SHARE_OF_LIMIT = 0.25
HIGH_SHARE_OF_DRAW = 0.6
KWH_A_DAY_PER_W = 0.024


def busy_wait(evidence: Evidence) -> Iterator[Outcome]:
    no_traffic = evidence.engine is not None and evidence.engine.is_idle
    stuck = [gpu for gpu in evidence.gpu_states if memory_asleep(gpu)]
    if stuck:
        sentences = [f"{_busy_text(gpu, gpu.busy)} with its memory at {_memory_mhz(gpu):.0f} MHz." for gpu in stuck]
        yield Finding(
            code="busy-wait",
            severity="problem",
            confidence="likely",
            evidence=f"{listed(sentences)} No model is being read at that clock, so it is spinning with no work.",
            advice="ROCm can stay busy while a process holds several queues open. Start the engine with "
            "`GPU_MAX_HW_QUEUES=1`, or upgrade the driver and its firmware.",
        )
    others = [gpu for gpu in evidence.gpu_states if not memory_asleep(gpu)]
    polling = [sentence for gpu in others if (sentence := _polling(gpu, evidence, no_traffic))]
    if polling:
        yield Finding(
            code="busy-wait",
            severity="note",
            confidence="likely",
            evidence=f"{listed(polling)} It is probably polling its peer, unless another program is using it.",
            advice="A rank that waits for its peer keeps a kernel running, so this utilisation is not work and not a "
            "fault. Judge the GPU by power and tokens. `nvidia-smi pmon -c 5` shows which process it is.",
        )
    spinning = [p for p in evidence.processes if p.cpu_share >= SPINNING_CORE] if no_traffic else []
    if spinning:
        names = ", ".join(f"{process.name} at {process.cpu_share:.0%}" for process in spinning[:8])
        yield Finding(
            code="busy-wait",
            severity="note",
            confidence="likely",
            evidence=f"With no request in the engine, its processes kept a core busy: {names}. That is a polling loop.",
            advice=_switch_to_sleep(evidence.launch)
            or "It costs CPU power only. `py-spy dump --pid PID` shows where it spins.",
        )
    elif not (evidence.launch.started or evidence.processes) and (switch := _switch_to_sleep(evidence.launch)):
        text = "With this command, each GPU's worker keeps a CPU core busy even when there is no request."
        yield Finding(code="busy-wait", severity="note", confidence="likely", evidence=text, advice=switch)
    if no_traffic and not (stuck or polling or spinning) and (evidence.processes or evidence.gpu_states):
        yield RuledOut(code="busy-wait", evidence="With no traffic, nothing is spinning.")


def _switch_to_sleep(launch: Launch) -> str | None:
    if launch.engine == "sglang" and not launch.has("sleep-on-idle"):
        return "Add `--sleep-on-idle` to the command. It saves the CPU's power at no cost in latency."
    facts = RigFacts(engine=launch.engine, version=launch.version)
    polls = launch.engine == "vllm" and (launch.tensor_parallel or 1) > 1 and not since(facts, 0, 17)
    if polls and since(facts, 0, 9, 2) and not launch.is_on("VLLM_SLEEP_WHEN_IDLE"):
        return "Set `VLLM_SLEEP_WHEN_IDLE=1`, which delays the first request after a pause by up to 0.1 s."
    return None


def _memory_mhz(gpu: GpuState) -> float:
    return mean(column(gpu.busy, "memory_clock_mhz")) or math.inf


def memory_asleep(gpu: GpuState) -> bool:
    return _memory_mhz(gpu) < SLEEPING_MEMORY_MHZ


def workless(gpu: GpuState) -> list[GpuSample]:
    """Readings in which the GPU is busy at full clock, yet shows none of the signs of work."""
    limit = gpu.info.power_limit_w
    if memory_asleep(gpu):
        return gpu.busy
    if gpu.is_gb10 or not gpu.info.name:
        return [
            s
            for s in gpu.busy
            if 0 < (s.power_w or 0) < GB10_NO_WORK_W
            and (s.sm_clock_mhz or (GB10_HEALTHY_MHZ if gpu.is_gb10 else 0)) >= GB10_HEALTHY_MHZ
        ]
    return [s for s in gpu.busy if s.memory_utilization_pct == 0 and 0 < (s.power_w or 0) < NO_WORK * (limit or 0)]


def _polling(gpu: GpuState, evidence: Evidence, no_traffic: bool) -> str | None:
    if not gpu.busy or evidence.own_load:
        return None
    always = len(gpu.busy) >= NEARLY_ALL * len(gpu.samples)
    if no_traffic and always:
        return f"{_busy_text(gpu, gpu.busy)} with no request in the engine."
    quiet = workless(gpu)
    # One stray reading is the edge of a request: power and utilisation are averaged over different times.
    if quiet and len(quiet) >= min(FEWEST_READINGS, len(gpu.busy)):
        return f"{_busy_text(gpu, quiet)}, which is about what it draws with no work."
    for peer in evidence.gpu_states if always else []:
        twin = peer.info.host != gpu.info.host and peer.info.name == gpu.info.name
        if twin and min(gpu.utilization) >= BUSY_PCT and _idled_meanwhile(peer, gpu):
            return f"{_busy_text(gpu, gpu.busy)} even while {peer.label} was idle."
    return None


def _idled_meanwhile(peer: GpuState, gpu: GpuState) -> bool:
    idle = peer.at_utilization(0, IDLE_PCT)
    # Two machines that are busy and idle in turn may just be separate servers. A pair of Sparks seldom is.
    return len(idle) >= min(FEWEST_READINGS, len(peer.samples)) > 0 and (gpu.is_gb10 or not gpu.memory_utilization)


def _busy_text(gpu: GpuState, samples: list[GpuSample]) -> str:
    power = mean(column(samples, "power_w"))
    utilization = mean(column(samples, "utilization_pct")) or gpu.working_utilization_pct
    return f"{gpu.label} shows {utilization:.0f}% utilisation" + (f" at {power:.1f} W" if power else "")


def idle_draw(evidence: Evidence) -> Iterator[Outcome]:
    sentences = [sentence for gpu in evidence.gpu_states if (sentence := _idle_sentence(gpu))]
    if sentences:
        yield Finding(
            code="idle-draw",
            severity="note",
            evidence=listed(sentences),
            advice="A loaded engine keeps a GPU awake, which adds 25 to 65 W however little it serves. Put the "
            "traffic on fewer GPUs, or stop the engine when it is not needed. "
            "`nvidia-smi --query-compute-apps=pid,name --format=csv` lists what holds the GPU.",
        )


def idle_power_w(gpu: GpuState) -> float | None:
    """A gap between requests is not idleness: power is a mean over the last second, and falls for some more."""
    if gpu.idle_power_w or gpu.is_idle:
        return gpu.idle_power_w or median(gpu.column("power_w") or [0])
    settled: list[GpuSample] = []
    for works, group in groupby(gpu.samples, is_working):
        if not works:
            rest = list(group)
            timed = rest[-1].t_s > rest[0].t_s
            # The last may have caught the start of the next request.
            settled += [s for s in rest[:-1] if s.t_s - rest[0].t_s >= SETTLED_S] if timed else rest[SETTLED_S:-1]
    return median(column(settled, "power_w") or [0]) or None


def _idle_sentence(gpu: GpuState) -> str | None:
    if not (idle := idle_power_w(gpu)):
        return None
    limit = gpu.info.default_power_limit_w or gpu.info.power_limit_w
    text = f"{gpu.label} draws {idle:.0f} W when idle ({idle * KWH_A_DAY_PER_W:.1f} kWh a day)"
    if gpu.idle_power_w:
        drawn = gpu.mean_power_w
        high = drawn and idle >= HIGH_SHARE_OF_DRAW * drawn
        return f"{text}, against {drawn:.0f} W under this load." if high else None
    return f"{text}, {idle / limit:.0%} of {limit:.0f} W." if limit and idle >= HIGH_SHARE_OF_LIMIT * limit else None


RULES = [Rule(busy_wait, ("busy-wait",), checks_commands=True), Rule(idle_draw, ("idle-draw",))]
