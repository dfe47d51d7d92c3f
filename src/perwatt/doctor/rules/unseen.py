"""What a flag or a missing sensor hides. Unknown is not the same as zero."""

from collections import defaultdict
from collections.abc import Iterator

from perwatt.analysis.gpu_state import GpuState
from perwatt.doctor.commands import WATCH
from perwatt.doctor.evidence import Evidence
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


def sensor_missing(evidence: Evidence) -> Iterator[Outcome]:
    if evidence.own_load:  # a run's own checks say which of its figures are missing
        return
    lacking = defaultdict(list)
    for gpu in evidence.gpu_states:
        for sentence in _missing(gpu):
            lacking[sentence].append(gpu.label)
    if lacking:
        yield Finding(
            code="sensor-missing",
            severity="note",
            evidence=" ".join(
                f"{labels[0] if len(labels) == 1 else f'{len(labels)} GPUs'}: {sentence}"
                for sentence, labels in lacking.items()
            ),
            advice="These figures are unknown, not zero. `nvidia-smi -q` shows all that a GPU can report.",
        )


def _missing(gpu: GpuState) -> Iterator[str]:
    if not gpu.column("power_w"):
        yield "the readings hold no power."
    if not gpu.utilization:
        yield "the readings hold no utilisation (a GPU in MIG mode reports none)."
    if gpu.is_gb10:
        yield "this chip reports no memory figures: N/A, and a `mem` of 0, mean unsupported."
    elif not gpu.memory_utilization and gpu.column("memory_utilization_pct", gpu.busy):
        yield "`mem` reads 0 under load, which is how a GB10 shows that it has no such sensor."
