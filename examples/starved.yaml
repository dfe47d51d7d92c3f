# Eight H100s under a 0.5B model: what keeps them from being busy?
# Simulated: perwatt bench examples/starved.yaml, then perwatt tune examples/starved.yaml
engine:
  simulate: h100-sxm:8
  command: >-
    docker run --gpus all --ipc host -p 8000:8000 vllm/vllm-openai --model Qwen/Qwen2.5-0.5B-Instruct
    --data-parallel-size 8 --api-server-count 1 --max-num-seqs 4096 --max-num-batched-tokens 131072
    --gpu-memory-utilization 0.95
workload:
  corpus:
    concurrency: 512
    prompt_tokens: 2000
    output_tokens: {distribution: uniform, min: 20, max: 60}
    slo: {ttft_p95: none, tpot_p95: none, e2e_p95: none} # a batch job: nobody waits for one reply
goal: throughput
warmup: 4s
duration: 5s
budget: 40m
knobs:
  engine.api-server-count: [16]
  engine.stream-interval: [8]
  client.corpus.concurrency: [2048]
