# Eight H100s under a 0.5B model: what keeps them from being busy?
# Simulated: perwatt bench examples/starved.yaml, then perwatt tune examples/starved.yaml
engine:
  simulate: h100-sxm:8
  command: >-
    docker run --gpus all --ipc host -p 8000:8000 vllm/vllm-openai --model Qwen/Qwen2.5-0.5B-Instruct
    --data-parallel-size 8 --api-server-count 1 --max-num-seqs 4096 --max-num-batched-tokens 131072
    --gpu-memory-utilization 0.95
workload:
  corpus: {concurrency: 512, prompt_tokens: 1000, output_tokens: {distribution: uniform, min: 100, max: 300}}
goal: throughput
tolerance: 500% # a batch job: latency hardly matters
warmup: 5s
duration: 12s
budget: 40m
knobs:
  engine.api-server-count: [8, 16]
  engine.stream-interval: [8]
  client.corpus.concurrency: [2048]
  engine.max-num-batched-tokens: [16384]
