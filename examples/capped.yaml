# Two DGX Sparks draw little power at full utilisation. Is something capping them?
# Simulated: perwatt bench examples/capped.yaml
engine:
  simulate: gb10:2
  command: vllm serve deepseek-ai/DeepSeek-V4-Flash --tensor-parallel-size 2 --max-model-len 32768 --gpu-memory-utilization 0.8
workload:
  chat: {concurrency: 4, prompt_tokens: 500, output_tokens: 500}
duration: 10m
