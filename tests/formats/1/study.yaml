engine: {simulate: h100-sxm, model: qwen3-8b}
workload:
  chat: {concurrency: 4, prompt_tokens: 200, output_tokens: 100, slo: {ttft_p95: 2s}}
requests: 8
warmup: 0
goal: energy
tolerance: 50%
budget: 20m
knobs:
  gpu.clock: [1380]
