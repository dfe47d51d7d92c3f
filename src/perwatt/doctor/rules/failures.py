"""A GPU is broken, or the engine died, hung, ran out of memory, or runs partly on the CPU."""

from collections.abc import Iterator
from itertools import takewhile

from perwatt.analysis.engine_state import in_flight
from perwatt.doctor.evidence import Evidence
from perwatt.doctor.rule import Rule
from perwatt.records.engine import EngineHistory
from perwatt.records.finding import Finding, Outcome, RuledOut
from perwatt.records.units import format_seconds

HUNG_S = 120  # longer than the prefill of any prompt that a GPU is given
MAKE_ROOM = {
    "vllm": "If it never started, raise `--gpu-memory-utilization`, lower `--max-model-len`, or free the GPU. If it "
    "was serving, lower `--gpu-memory-utilization` or `--max-num-batched-tokens`.",
    "sglang": "If it never started, raise `--mem-fraction-static`, or free the GPU. If it was serving, lower "
    "`--mem-fraction-static` or `--chunked-prefill-size`.",
}
SMALLER = "Use a shorter context, fewer parallel requests or smaller weights, and see what else holds the memory."
SMALLER_IN_OLLAMA = (
    "Lower `OLLAMA_CONTEXT_LENGTH` or `OLLAMA_NUM_PARALLEL`, set `OLLAMA_FLASH_ATTENTION=1` with "
    "`OLLAMA_KV_CACHE_TYPE=q8_0`, or use smaller weights."
)
COMPILING_MINUTES = 10  # A worker that compiles or loads may be silent for about this long.


def gpu_fault(evidence: Evidence) -> Iterator[Outcome]:
    if evidence.gpu_faults:
        yield Finding(
            code="gpu-fault",
            severity="problem",
            evidence=" ".join(evidence.gpu_faults),
            advice="`sudo dmesg | grep -i -e xid -e nvrm` shows the cause. If nvidia-smi fails only in a container, "
            "restart that. Otherwise drain the machine and reboot it.",
        )


def engine_crashed(evidence: Evidence) -> Iterator[Outcome]:
    if short := [crash for crash in evidence.crashes if crash.out_of_memory]:
        yield Finding(
            code="out-of-memory",
            severity="problem",
            evidence=f"Memory ran out: {short[-1].cause.rstrip('.')}.",
            advice=SMALLER_IN_OLLAMA
            if evidence.launch.is_ollama
            else MAKE_ROOM.get(evidence.launch.engine or "", SMALLER),
        )
    if deaths := [crash for crash in evidence.crashes if crash.died]:
        last, times = deaths[-1], f" {len(deaths)} times" if len(deaths) > 1 else ""
        fate = "started again" if last.restarted else "did not come back"
        cause = "It ran out of memory" if last.out_of_memory else f"The log says: {last.cause.rstrip('.')}"
        yield Finding(
            code="engine-crashed",
            severity="problem",
            evidence=f"The engine died{times}, and {fate}. {cause}.",
            advice="Give it room first."
            if last.out_of_memory
            else "Read the log from its first error on: later ones follow from it. "
            "`sudo dmesg | grep -i -e xid -e oom` shows a fault of the GPU, or a kill for the host's memory.",
        )
    elif (hung_s := max(map(_hung_s, evidence.engines), default=0)) >= HUNG_S and not evidence.own_load:
        yield Finding(
            code="engine-crashed",
            severity="problem",
            confidence="likely",
            evidence=f"For the last {format_seconds(hung_s)} the engine held requests and made no token: it has hung.",
            advice="`py-spy dump --pid PID` on its workers shows where. Then restart it.",
        )


def workers_stalled(evidence: Evidence) -> Iterator[Outcome]:
    if not (minutes := int(evidence.signs.get("stalled-workers", 0))) or any(c.died for c in evidence.crashes):
        return
    hung = minutes >= COMPILING_MINUTES
    yield Finding(
        code="workers-stalled",
        severity="problem" if hung else "note",
        confidence="likely" if hung else "possible",
        evidence=f"The log ends in {format_seconds(60 * minutes)} of waiting for the workers. "
        + ("They have hung." if hung else "They may only be compiling, which can take some minutes."),
        advice="With several GPUs, the usual cause is peer-to-peer traffic that ACS or the IOMMU blocks. "
        "Start once with `NCCL_P2P_DISABLE=1` and `--disable-custom-all-reduce`: if that works, turn ACS off or boot "
        "with `iommu=pt`. `py-spy dump --pid PID` on a worker shows where it waits.",
    )


def _hung_s(replica: EngineHistory) -> float:
    if not replica.samples:
        return 0
    last = replica.samples[-1]
    if last.output_tokens is None or last.kv_usage is None:  # llama.cpp counts tokens only when a request ends
        return 0
    done = last.output_tokens, last.prompt_tokens
    still = list(
        takewhile(lambda s: in_flight(s) and (s.output_tokens, s.prompt_tokens) == done, replica.samples[::-1])
    )
    return last.t_s - still[-1].t_s if still and still[-1].t_s else 0


def cpu_offload(evidence: Evidence) -> Iterator[Outcome]:
    advice = "Each token then waits for the CPU's memory, which is many times slower, while the GPU idles. "
    advice += SMALLER_IN_OLLAMA if evidence.launch.is_ollama else SMALLER
    advice += " If none of it is on the GPU, check that the GPU is found."
    if offloads := sorted(evidence.offloads, key=lambda offload: offload.gpu_share):
        if offloads[0].gpu_share < 1:
            text = f"{offloads[0].text}, and the rest runs on the CPU."
            yield Finding(code="cpu-offload", severity="problem", evidence=text, advice=advice)
        else:
            yield RuledOut(code="cpu-offload", evidence=f"{offloads[0].text}.")
    elif gb := evidence.launch.number("cpu-offload-gb"):
        text = f"`--cpu-offload-gb` keeps {gb:g} GB of weights in the host's memory, and each step fetches them."
        yield Finding(code="cpu-offload", severity="note", evidence=text, advice="Smaller weights would be far faster.")


RULES = [
    Rule(gpu_fault, ("gpu-fault",), "machine"),
    Rule(engine_crashed, ("engine-crashed", "out-of-memory"), "machine"),
    Rule(workers_stalled, ("workers-stalled",), "machine"),
    Rule(cpu_offload, ("cpu-offload",), "machine", checks_commands=True),
]
