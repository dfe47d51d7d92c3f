"""SGLang."""

from perwatt.engines.spec import EngineSpec

# The second moves only when a request ends, so it counts only where a version lacks the first.
LIVE_TOKENS, ENDED_TOKENS = "sglang:realtime_tokens_total", "sglang:generation_tokens_total"

SGLANG = EngineSpec(
    kind="sglang",
    program=r"sglang serve\b|sglang\.launch_server",
    image="sglang",
    owned_by="sglang",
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
    },
)
