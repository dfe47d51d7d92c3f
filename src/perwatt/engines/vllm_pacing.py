"""What a vLLM command says about pacing."""

import math

from perwatt.engines.flags import whole_number
from perwatt.engines.spec import CommandFacts, Pacing
from perwatt.pace.in_vllm import RUST_VARIABLE, uses_rust_front_end
from perwatt.pace.support import Setup

CONNECTOR_FLAGS = ("kv-transfer-config", "ec-transfer-config", "kv-offloading-size")


def _setup(command: CommandFacts, has_experts: bool, streams_only: bool) -> Setup:
    flags = command.flags
    ranks = whole_number(flags, "data-parallel-size", 1)
    task = flags.get("task", "auto")  # the older spelling of --runner and --convert
    return Setup(
        engine="vLLM",
        generates=flags.get("runner") != "pooling"
        and flags.get("convert", "auto") in ("auto", "none")
        and task in ("auto", "generate", "transcription"),
        diffusion="diffusion-config" in flags,
        other_scheduler=name if not (name := str(flags.get("scheduler-cls", "vllm."))).startswith("vllm.") else None,
        pipeline_stages=whole_number(flags, "pipeline-parallel-size", 1),
        ranks_in_lockstep=ranks > 1 and (has_experts or bool(flags.get("enable-expert-parallel"))),
        connector=any(name.partition(".")[0] in CONNECTOR_FLAGS for name in flags),
        remote_engines=flags.get("data-parallel-backend") == "ray",
        hides_streaming=streams_only and uses_rust_front_end(command.variable(RUST_VARIABLE)),
        slots=whole_number(flags, "max-num-active-seqs", 0) or whole_number(flags, "max-num-seqs", 0) or math.inf,
        admission_limit=(whole_number(flags, "max-num-queued-reqs", 0) or math.inf) / max(1, ranks),
    )


PACING = Pacing(request_field="vllm_xargs", plugins_variable="VLLM_PLUGINS", setup=_setup)
