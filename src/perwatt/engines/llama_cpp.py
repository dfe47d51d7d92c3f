"""llama.cpp's server."""

from perwatt.engines.spec import EngineSpec

# Each line is one flag as `llama-server --help` lists it; the last spelling is the name used here.
_FLAGS = """
-m --model
-a --alias
-c --ctx-size
-np --parallel
-b --batch-size
-ub --ubatch-size
-t --threads
-tb --threads-batch
-n --n-predict --predict
-ngl --n-gpu-layers --gpu-layers
-fa --flash-attn
-ctk --cache-type-k
-ctv --cache-type-v
"""

LLAMA_CPP = EngineSpec(
    kind="llama.cpp",
    program=r"\bllama[-_.](server|cpp)\b",
    owned_by="llamacpp",
    port=8080,
    spellings={other: line.split()[-1][2:] for line in _FLAGS.splitlines() for other in line.split()[:-1]},
    slots_flag="parallel",
    tensor_parallel_flag=None,
    memory_share_flag=None,
    metrics_flag="metrics",
    priorities={},
    metrics={
        "llamacpp:requests_processing": "running",
        "llamacpp:requests_deferred": "waiting",
        "llamacpp:kv_cache_usage_ratio": "kv_usage",
        "llamacpp:prompt_tokens_total": "prompt_tokens",
        "llamacpp:tokens_predicted_total": "output_tokens",
    },
)
