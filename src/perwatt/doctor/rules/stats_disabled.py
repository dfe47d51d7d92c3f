"""A flag, or the lack of one, hides the engine's statistics."""

from collections.abc import Iterator

from perwatt.doctor.commands import WATCH
from perwatt.doctor.evidence import Evidence
from perwatt.doctor.rule import Rule
from perwatt.doctor.rules.underfed import underfed
from perwatt.engines.known import ENGINES
from perwatt.records.finding import Finding, Outcome


def stats_disabled(evidence: Evidence) -> Iterator[Outcome]:
    launch = evidence.launch
    needed = ENGINES[launch.engine].metrics_flag if launch.engine else None
    if launch.has("disable-log-stats"):
        cause = "`--disable-log-stats` removes the statistics from the log, and every `vllm:` series from /metrics."
        cure = "Remove `--disable-log-stats`"
    elif evidence.engines or (evidence.own_load and not evidence.metrics_hidden):
        return
    elif needed and not launch.has(needed) and (evidence.metrics_hidden or launch.flags is not None):
        cause, cure = f"Without `--{needed}`, {launch.engine} serves no /metrics.", f"Add `--{needed}`"
    elif evidence.metrics_hidden:
        cause = "The server's /metrics holds none of the engine's own series (if it is a router, watch its replicas)."
        cure = "Remove vLLM's `--disable-log-stats`, or add SGLang's `--enable-metrics` or llama.cpp's `--metrics`"
    else:
        return
    in_the_way = any(isinstance(found, Finding) and found.severity == "problem" for found in underfed(evidence))
    yield Finding(
        code="stats-disabled",
        severity="problem" if in_the_way else "note",
        evidence=f"{cause} So the queue, the KV cache and the balance of replicas can't be seen.",
        advice=f"{cure}, restart, and run `{WATCH}` under load.",
    )


RULES = [Rule(stats_disabled, ("stats-disabled",), "server", checks_commands=True)]
