# Short chats behind long documents on one DGX Spark: changes that fail alone and work together.
# Simulated: perwatt tune examples/mixed.yaml
engine:
  simulate: gb10
  command: vllm serve Qwen/Qwen3.6-35B-A3B-FP8 --max-model-len 65536 --max-num-seqs 32 --max-num-batched-tokens 16384 --gpu-memory-utilization 0.8
workload:
  docs: {concurrency: 12, prompt_tokens: 20000, output_tokens: 100}
  chat: {rate: 0.3, prompt_tokens: 200, output_tokens: 60}
goal: chat.ttft_p95
tolerance: 25%
warmup: 30s
duration: 4m
budget: 6h
knobs:
  engine.max-num-batched-tokens: [2048, 4096]
  engine.scheduling-policy: [priority]
  client.chat.priority: [high]
  engine.long-prefill-token-threshold: [512, 1024]
