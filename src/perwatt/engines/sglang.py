"""SGLang."""

from perwatt.engines.sglang_pacing import PACING
from perwatt.engines.spec import CommandFacts, EngineSpec
from perwatt.records.errors import InputError

# ENDED_TOKENS grows only when a request ends, so it is used only with versions that lack LIVE_TOKENS.
LIVE_TOKENS, ENDED_TOKENS = "sglang:realtime_tokens_total", "sglang:generation_tokens_total"
VERIFIED_STEPS = "sglang:realtime_spec_verify_calls_total"  # Every decoded token beyond these is an accepted draft.


def _cookbook_warning(command: CommandFacts, version: str | None) -> str | None:
    """From 1.0, a bare `sglang serve MODEL` picks flags of its own, and adding any flag turns that off."""
    if command.flags or "serve" not in command.program or (version and version.startswith("0.")):
        return None
    warning = (
        "With no flag, SGLang 1.0 and later take their Cookbook's flags. A trial needs --port, which turns those off, "
        f"so the baseline is not your server. Give the command that `sglang serve {command.model} --dry-run` prints."
    )
    if version:
        raise InputError(f"{warning} For SGLang's plain defaults, write --model-path before the model.")
    return warning


SGLANG = EngineSpec(
    kind="sglang",
    name="SGLang",
    program=r"sglang serve\b|sglang\.launch_server",
    image="sglang",
    official_image="lmsysorg/sglang:{tag}",
    image_command=("python3", "-m", "sglang.launch_server"),
    baseline_warning=_cookbook_warning,
    owned_by="sglang",
    info_path="/server_info",
    port=30000,
    spellings={
        "--tp": "tp-size",
        "--tensor-parallel-size": "tp-size",
        "--dp": "dp-size",
        "--data-parallel-size": "dp-size",
        "--attention-data-parallel-size": "attn-dp-size",
        "--pipeline-parallel-size": "pp-size",
        "--ep": "ep-size",
        "--expert-parallel-size": "ep-size",
        "--model": "model-path",
    },
    defaults={
        "dp-size": 1,
        "enable-mixed-chunk": False,
        "enable-priority-scheduling": False,
        "kv-cache-dtype": "auto",
        "stream-interval": 1,
        "tp-size": 1,
    },
    often_tuned=("chunked-prefill-size", "max-running-requests", "mem-fraction-static", "schedule-policy"),
    removed={"cuda-graph-max-bs": "0.5.20", "disable-cuda-graph": "1.0", "enable-dp-attention": "1.0"},
    model_flag="model-path",
    slots_flag="max-running-requests",
    tensor_parallel_flag="tp-size",
    memory_share_flag="mem-fraction-static",
    share_of_free_memory=True,
    health_path="/ready",  # Its /health makes a token and sleeps a second. A version without /ready gives a quick 404.
    metrics_flag="enable-metrics",
    priorities={"high": 1, "low": -1},
    priority_switch="--enable-priority-scheduling",
    reverse_priority_flag="schedule-low-priority-values-first",
    without_priority="comes last of all",
    pacing=PACING,
    metrics={
        "sglang:num_running_reqs": "running",
        "sglang:num_queue_reqs": "waiting",
        "sglang:token_usage": "kv_usage",
        "sglang:prompt_tokens_total": "prompt_tokens",
        LIVE_TOKENS: "output_tokens",
        ENDED_TOKENS: "output_tokens",
        "sglang:time_to_first_token_seconds_count": "first_tokens",
        "sglang:time_to_first_token_seconds_sum": "ttft_total_s",
        "sglang:inter_token_latency_seconds_sum": "decode_total_s",
        "sglang:num_requests_total": "finished",
        "sglang:num_retracted_requests_total": "preemptions",
        "sglang:cached_tokens_total": "cache_hits",
        VERIFIED_STEPS: "accepted_tokens",
    },
)
