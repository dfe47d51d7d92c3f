# mixed.yaml on a real DGX Spark: perwatt tune examples/mixed.real.yaml
# The last two knobs can change the text, which only a real engine can check.
engine:
  command: vllm serve Qwen/Qwen3.6-35B-A3B-FP8 --max-model-len 65536 --max-num-seqs 32 --max-num-batched-tokens 16384 --gpu-memory-utilization 0.8
workload:
  docs: {trace: documents.csv, slo: {ttft_p95: 30s}} # eight at once, every 100 s
  # A chat that no longer waits shares its steps with documents, so its tokens come more slowly.
  chat: {rate: 0.3, prompt_tokens: 200, output_tokens: 60, slo: {tpot_p95: 400ms}}
goal: chat.ttft_p95
tolerance: 25%
warmup: 10s
duration: 5m
budget: 6h
knobs:
  engine.max-num-batched-tokens: [2048, 4096]
  engine.scheduling-policy: [priority]
  client.chat.priority: [high]
  engine.long-prefill-token-threshold: [512, 1024]
  engine.kv-cache-dtype: [fp8]
  engine.speculative-config: [{method: mtp, num_speculative_tokens: 2}]
