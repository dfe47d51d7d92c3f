# Fewer joules per token on two A10s, with p95 flat. Simulated: perwatt tune examples/energy.yaml
engine:
  simulate: a10:2
  command: vllm serve meta-llama/Llama-3.1-8B-Instruct --tensor-parallel-size 2 --max-model-len 8192
workload:
  chat:
    concurrency: 8
    prompt_tokens: {distribution: lognormal, mean: 400, stddev: 400, max: 4000}
    output_tokens: {distribution: lognormal, mean: 150, stddev: 80, max: 1000}
goal: energy
tolerance: 10%
duration: 3m
budget: 6h
knobs:
  gpu.power-limit: [135, 120, 100]
  gpu.clock: [1500, 1350, 1200]
  engine.max-num-batched-tokens: [512, 1024, 8192]
  layout.tensor-parallel: [1]
  layout.replicas: [2, 4]
  router.window: [3ms]
