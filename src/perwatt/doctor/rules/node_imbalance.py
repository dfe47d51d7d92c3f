"""Machines with the same cards work unequally."""

from collections import defaultdict
from collections.abc import Iterator

from perwatt.analysis.series import column, mean
from perwatt.captures.evidence import Evidence
from perwatt.doctor.rules.busy_wait import workless
from perwatt.records.finding import Finding, Outcome, RuledOut
from perwatt.records.gpu import GpuSample

# Field, unit, and the gap (as a share of the larger) that chips and their sensors don't explain.
FIGURES = [("sm_clock_mhz", " MHz", 0.15), ("power_w", " W", 0.25), ("utilization_pct", "% busy", 0.25)]


def node_imbalance(evidence: Evidence) -> Iterator[Outcome]:
    cards = [card for card in evidence.cards if card.working_utilization_pct]
    if len({card.card.host for card in cards}) < 2 or len({card.card.name for card in cards} - {""}) > 1:
        return
    hosts: defaultdict[str, list[GpuSample]] = defaultdict(list)
    for card in cards:
        polling = set(map(id, workless(card)))
        hosts[card.card.host] += (sample for sample in card.working if id(sample) not in polling)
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
