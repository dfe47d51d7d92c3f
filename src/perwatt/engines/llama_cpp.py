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
-C --cpu-mask
-Cr --cpu-range
-kvo --kv-offload
-nkvo --no-kv-offload
-kvu --kv-unified
-no-kvu --no-kv-unified
-cb --cont-batching
-nocb --no-cont-batching
-nr --no-repack
-dio --direct-io
-ndio --no-direct-io
-dt --defrag-thold
-dev --device
-ot --override-tensor
-cmoe --cpu-moe
-ncmoe --n-cpu-moe
-sm --split-mode
-ts --tensor-split
-mg --main-gpu
-fit --fit
-fitt --fit-target
-fitc --fit-ctx
-hf -hfr --hf-repo
-hff --hf-file
-hft --hf-token
-s --seed
-bs --backend-sampling
-md --model-draft --spec-draft-model
-hfd -hfrd --hf-repo-draft --spec-draft-hf
-td --threads-draft --spec-draft-threads
-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl
-ctkd --cache-type-k-draft --spec-draft-type-k
-ctvd --cache-type-v-draft --spec-draft-type-v
--draft --draft-n --draft-max
--draft-n-min --draft-min
--draft-p-min --spec-draft-p-min
-ctxcp --swa-checkpoints --ctx-checkpoints
-cpent --checkpoint-every-n-tokens
-cram --cache-ram
-sps --slot-prompt-similarity
-to --timeout
-rea --reasoning
"""

LLAMA_CPP = EngineSpec(
    kind="llama.cpp",
    name="llama.cpp",
    program=r"llama-server\b",
    image=r"llama[-_.]?cpp",
    official_image="ghcr.io/ggml-org/llama.cpp:server-cuda",
    image_command=("/app/llama-server",),
    start_s=15.0,  # It maps its weights and compiles nothing.
    owned_by="llamacpp",
    answers_to_any_model=True,
    info_path="/props",
    version_key="build_info",
    context_keys=("default_generation_settings", "n_ctx"),
    tokenize_field="content",
    template_path="/apply-template",
    port_variable="LLAMA_ARG_PORT",
    port=8080,
    spellings={other: line.split()[-1][2:] for line in _FLAGS.splitlines() for other in line.split()[:-1]},
    on_off=("flash-attn", "fit", "reasoning"),
    defaults={
        "batch-size": 2048,
        "cache-type-k": "f16",
        "cache-type-v": "f16",
        "cont-batching": True,
        "ubatch-size": 512,
    },
    often_tuned=("batch-size", "ubatch-size", "ctx-size", "parallel", "threads", "flash-attn", "gpu-layers"),
    model_flag="model",
    needs_model=False,
    key_variable="LLAMA_API_KEY",
    slots_flag="parallel",
    usual_slots=4,
    computes_in_api_process=True,
    leaves_gpus_waiting=True,  # It samples on the CPU, and uses its GPUs one after another.
    metrics_flag="metrics",
    metrics={
        "llamacpp:requests_processing": "running",
        "llamacpp:requests_deferred": "waiting",
        "llamacpp:kv_cache_usage_ratio": "kv_usage",
        "llamacpp:prompt_tokens_total": "prompt_tokens",
        "llamacpp:tokens_predicted_total": "output_tokens",
        "llamacpp:tokens_predicted_seconds_total": "decode_total_s",
    },
)
