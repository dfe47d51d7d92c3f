"""Memory bandwidth, compute or the link between GPUs: which one binds."""

import re
from collections.abc import Iterator

from perwatt.analysis.gpu_state import BUSY_PCT
from perwatt.doctor.evidence import Evidence
from perwatt.doctor.rule import Rule
from perwatt.doctor.usage import Usage, gpu_of, model_of, usage_of
from perwatt.records.finding import Finding, Outcome, RuledOut, Undecided

# Datasheet ceilings are never reached: well-tuned decoding gets 60 to 85% of the bandwidth, and MoE models less.
NEAR, IN_PLAY = 0.45, 0.15
ADVICE = {
    "memory": "Every step reads the weights again, so more requests at once are nearly free, and low power is normal. "
    "One stream gets faster only with smaller weights or speculative decoding.",
    "compute": "The GPUs are full: only a smaller model, fp8 weights, cached prefixes or more GPUs add speed.",
    "link": "Split the model over fewer GPUs and run replicas, or use pipeline parallelism or a faster link. "
    "`nvidia-smi topo -m` shows the links.",
}
# The study that would measure the advice, and its knobs.
SUGGESTIONS = {
    "memory": ("`perwatt tune` tries those that apply.",),
    "compute": ("`perwatt tune --gpu-control` shows what a lower clock would save.", "gpu.*"),
    "link": ("`perwatt tune --knob layout.tensor-parallel=1,2 -- COMMAND` measures it.", "layout.tensor-parallel"),
}
WAITING_PCT = 65
FITS = 0.6  # of a GPU's memory, so that the KV cache has room too


def ceilings(evidence: Evidence) -> Iterator[Outcome]:
    yield from _needless_split(evidence)
    yield from _binding_ceiling(evidence)


def _binding_ceiling(evidence: Evidence) -> Iterator[Outcome]:
    usage = usage_of(evidence)
    if isinstance(usage, Undecided):
        if (
            evidence.model
            or evidence.tokens_per_s
            or evidence.link_gbps
            or any(gpu.busy for gpu in evidence.gpu_states)
        ):
            yield usage
        return
    shares = {"memory": usage.memory, "compute": usage.compute, "link": usage.link + usage.link_latency}
    binding = max(shares, key=shares.__getitem__)
    share, text = shares[binding], _side_by_side(usage)
    if share < (NEAR if (evidence.working_utilization_pct or 100) < BUSY_PCT else IN_PLAY):
        yield RuledOut(code="memory-bound", evidence=f"{text} None is near its ceiling.")
        binding = ""
    else:
        over = " That is over the ceiling: more requests ran at once, or it speculates, or the weights are smaller."
        yield Finding(
            code=f"{binding}-bound",
            severity="problem" if binding == "link" and share >= NEAR and not evidence.own_load else "note",
            confidence="likely" if share >= NEAR else "possible",
            evidence=f"{text} The {binding} ceiling binds first.{over if share > 1.05 else ''}",
            advice=ADVICE[binding],
        ).suggesting(*SUGGESTIONS[binding])
    if usage.gpus > 1 and binding != "link":
        full = f"The link between the GPUs is {_percent(usage.link)} full, so a faster one would change little."
        yield RuledOut(code="link-bound", evidence=full)


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 else f"{share:.1%}" if share >= 0.001 else "under 0.1%"


def _side_by_side(usage: Usage) -> str:
    gpu = usage.gpu
    parts = [
        f"{_percent(usage.memory)} of memory bandwidth ({usage.memory * gpu.bandwidth_gbs:,.0f} of "
        f"{gpu.bandwidth_gbs:,.0f} GB/s)",
        f"{_percent(usage.compute)} of compute",
    ]
    if usage.gpus > 1:
        parts.append(f"{_percent(usage.link)} of the {usage.link_bytes_per_s * 8e-9:,.4g} Gb/s link")
    waits = f" Waiting on the link's latency takes about {_percent(usage.link_latency)} of the time."
    batch = f"{usage.batch:,.0f} at a time{' (assumed)' if usage.batch_assumed else ''}"
    each = f"Each of {usage.replicas} replicas of " if usage.replicas > 1 else ""
    return (
        f"{each}{usage.model.name} ({usage.model.precision}) on {usage.gpus} × {gpu.name.removeprefix('NVIDIA ')} at "
        f"{usage.tokens_per_s:,.0f} tokens/s, with {batch}, "
        f"uses {', '.join(parts[:-1])} and {parts[-1]}.{waits if usage.link_latency else ''}"
    )


def _needless_split(evidence: Evidence) -> Iterator[Outcome]:
    width, utilization = evidence.launch.tensor_parallel or 1, evidence.working_utilization_pct
    if width < 2 or utilization is None or utilization >= WAITING_PCT:
        return
    profile, weights = gpu_of(evidence), _weight_bytes(evidence)
    memory = evidence.gpu_states[0].info.memory_bytes or (profile.memory_bytes if profile else None)
    if weights and memory and weights <= FITS * memory:
        yield Finding(
            code="link-bound",
            severity="problem" if width > 2 and not evidence.own_load else "note",
            confidence="possible",
            evidence=f"The model's {weights / 2**30:.1f} GiB of weights fit one {memory / 2**30:.0f} GiB GPU, yet "
            f"are split over {width:.0f}, which were {utilization:.0f}% busy. They must meet twice in every layer.",
            advice=f"Run a replica on each GPU instead: `--tensor-parallel-size 1 --data-parallel-size {width:.0f}`.",
        )


def _weight_bytes(evidence: Evidence) -> float | None:
    if model := model_of(evidence):
        return model.weight_bytes
    size = re.search(r"[-_/](\d{1,4}(?:\.\d+)?)b(?![a-z0-9])", evidence.launch.model or "", re.I)
    return 2e9 * float(size[1]) if size else None


RULES = [Rule(ceilings, ("memory-bound", "compute-bound", "link-bound"))]
