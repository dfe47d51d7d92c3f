"""What an SGLang command says about pacing."""

import math

from perwatt.engines.flags import whole_number
from perwatt.engines.spec import CommandFacts, Pacing
from perwatt.pace.support import Setup

OFFLOADING_FLAGS = ("enable-hierarchical-cache", "enable-lmcache", "enable-flexkv")


def _setup(command: CommandFacts, _has_experts: bool, _streams_only: bool) -> Setup:
    flags = command.flags
    return Setup(
        engine="SGLang",
        generates=not flags.get("is-embedding"),
        diffusion="dllm-algorithm" in flags,
        pipeline_stages=whole_number(flags, "pp-size", 1),
        ranks_in_lockstep=bool(flags.get("enable-dp-attention")) or whole_number(flags, "attn-dp-size", 1) > 1,
        scheduler_on_each_gpu=whole_number(flags, "tp-size", 1) > 1,
        connector=flags.get("disaggregation-mode", "null") != "null" or any(map(flags.get, OFFLOADING_FLAGS)),
        native_front_end=(command.variable("SGLANG_RUST_SERVER") or "").lower() in ("1", "true"),
        slots=whole_number(flags, "max-running-requests", 0) or math.inf,
    )


PACING = Pacing(request_field="custom_params", plugins_variable="SGLANG_PLUGINS", setup=_setup)
