"""Replicas, or machines with the same GPUs, work unequally."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from perwatt.analysis.engine_state import EngineState, in_flight
from perwatt.analysis.series import column, mean
from perwatt.doctor.commands import WATCH
from perwatt.doctor.evidence import Evidence
from perwatt.doctor.rule import Rule
from perwatt.doctor.rules.idle import workless
from perwatt.records.finding import Finding, Outcome, RuledOut, Undecided
from perwatt.records.gpu import GpuSample

RATIO = 2
FEWEST_APART = 4  # a few requests can't be spread evenly
UTILIZATION_APART_PCT = 40
REBALANCE = (
    "Balance by requests in flight, not by connection: a client that keeps its connections open stays on one replica. "
    "`perwatt route --backend URL --backend URL --port 8080` does that for separate servers."
)
# Field, unit, and the gap (as a share of the larger) that chips and their sensors don't explain.
FIGURES = [("sm_clock_mhz", " MHz", 0.15), ("power_w", " W", 0.25), ("utilization_pct", "% busy", 0.25)]


def replica_imbalance(evidence: Evidence) -> Iterator[Outcome]:
    replicas = {replica.name: EngineState(replica.samples) for replica in evidence.engines if replica.samples}
    if len(replicas) < 2:
        yield from _from_gpus(evidence)
        return
    loads = {name: fmean(map(in_flight, replica.samples)) for name, replica in replicas.items()}
    light, heavy = min(loads, key=loads.__getitem__), max(loads, key=loads.__getitem__)
    if not loads[heavy]:
        return
    text = f"Replica {heavy} held {loads[heavy]:,.1f} requests on average, and replica {light} {loads[light]:,.1f}."
    if loads[heavy] < RATIO * loads[light] or loads[heavy] - loads[light] < FEWEST_APART:
        yield RuledOut(code="replica-imbalance", evidence=text)
        return
    queues = replicas[heavy].is_queueing and not replicas[light].is_queueing
    # Routing by length or by prefix is uneven by design.
    by_design = "router.policy" in (evidence.chosen or {})
    serious = queues or (not evidence.own_load and loads[heavy] - loads[light] >= 4 * FEWEST_APART)
    yield Finding(
        code="replica-imbalance",
        severity="problem" if serious and not by_design else "note",
        confidence="likely" if len(replicas[heavy].samples) > 2 else "possible",
        evidence=text + (" Requests queued at the first while the second had room." if queues else ""),
        advice=REBALANCE,
    )


def _from_gpus(evidence: Evidence) -> Iterator[Outcome]:
    ranks = evidence.launch.data_parallel
    loads = {gpu.label: fmean(gpu.utilization) for gpu in evidence.gpu_states if len(gpu.utilization) > 2}
    if ranks < 2 or evidence.own_load:
        return
    if len(loads) == ranks * (evidence.launch.tensor_parallel or 1):
        light, heavy = min(loads, key=loads.__getitem__), max(loads, key=loads.__getitem__)
        if loads[heavy] - loads[light] >= UTILIZATION_APART_PCT:
            text = f"{heavy} was {loads[heavy]:.0f}% busy, and {light} {loads[light]:.0f}%."
            yield Finding(
                code="replica-imbalance", severity="problem", confidence="possible", evidence=text, advice=REBALANCE
            )
            return
    missing = f"The requests in each of the {ranks:.0f} replicas were not seen."
    yield Undecided(code="replica-imbalance", missing=missing, command=WATCH)


def node_imbalance(evidence: Evidence) -> Iterator[Outcome]:
    gpus = [gpu for gpu in evidence.gpu_states if gpu.working_utilization_pct]
    if len({gpu.info.host for gpu in gpus}) < 2 or len({gpu.info.name for gpu in gpus} - {""}) > 1:
        return
    hosts: defaultdict[str, list[GpuSample]] = defaultdict(list)
    for gpu in gpus:
        polling = set(map(id, workless(gpu)))
        hosts[gpu.info.host] += (sample for sample in gpu.working if id(sample) not in polling)
    apart, alike = {}, []
    for field, unit, allowed in FIGURES:
        means = sorted((value, host) for host, samples in hosts.items() if (value := mean(column(samples, field))))
        if len(means) > 1:
            (low, low_host), (high, high_host) = means[0], means[-1]
            digits = 1 if field == "power_w" else 0
            text = f"{high:,.{digits}f}{unit} on {high_host} against {low:,.{digits}f}{unit} on {low_host}"
            if high - low > allowed * high:
                apart[field] = text
            else:
                alike.append(text)
    if apart:
        yield Finding(
            code="node-imbalance",
            severity="problem" if "sm_clock_mhz" in apart else "note",
            confidence="likely" if evidence.same_time else "possible",
            evidence=f"Under load the machines differ: {'; '.join(apart.values())}.",
            advice="Machines that share one model all wait for the slowest. Compare their limits, cooling and "
            "drivers: `nvidia-smi -q -d PERFORMANCE,POWER,CLOCK,TEMPERATURE` on each.",
        )
    elif alike:
        yield RuledOut(code="node-imbalance", evidence=f"The machines work alike: {'; '.join(alike)}.")


RULES = [Rule(replica_imbalance, ("replica-imbalance",)), Rule(node_imbalance, ("node-imbalance",))]
