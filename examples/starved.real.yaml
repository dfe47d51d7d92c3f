# starved.yaml on eight real H100s: perwatt bench examples/starved.real.yaml, then perwatt tune with the same file.
engine:
  command: >-
    docker run --gpus all --ipc host -p 8000:8000 vllm/vllm-openai --model Qwen/Qwen2.5-0.5B-Instruct
    --data-parallel-size 8 --api-server-count 1 --max-num-seqs 4096 --max-num-batched-tokens 131072
    --gpu-memory-utilization 0.95
workload:
  corpus: {concurrency: 512, prompt_tokens: 1000, output_tokens: {distribution: uniform, min: 100, max: 300}}
goal: throughput
tolerance: 500% # a batch job: latency hardly matters
warmup: 15s
duration: 60s
budget: 2h
knobs:
  engine.api-server-count: [8, 16]
  engine.stream-interval: [8]
  client.corpus.concurrency: [2048]
  engine.max-num-batched-tokens: [16384]
