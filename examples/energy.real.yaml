# energy.yaml on two real A10s: perwatt tune examples/energy.real.yaml
# As root, --gpu-control adds power limits and clock locks. Put your own traffic in: `trace: requests.csv`.
engine:
  command: vllm serve meta-llama/Llama-3.1-8B-Instruct --tensor-parallel-size 2 --max-model-len 8192
workload:
  chat:
    rate: 0.5
    prompt_tokens: {distribution: lognormal, mean: 400, stddev: 400, max: 4000}
    output_tokens: {distribution: lognormal, mean: 150, stddev: 80, max: 1000}
    slo: {ttft_p95: 1s, tpot_p95: 60ms, e2e_p95: none} # people read it as it streams. Without this line, p95 stays flat.
goal: energy
duration: 3m
budget: 4h
