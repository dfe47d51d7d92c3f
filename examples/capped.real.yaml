# capped.yaml on two real DGX Sparks. Start the server as you do today, and run this on its head node:
#   perwatt bench examples/capped.real.yaml
# To meter the worker too, run dcgm-exporter there and add `dcgm: http://WORKER:9400`.
engine:
  url: http://127.0.0.1:8000
  model: deepseek-ai/DeepSeek-V4-Flash
workload:
  chat: {concurrency: 4, prompt_tokens: 500, output_tokens: 500}
duration: 10m
