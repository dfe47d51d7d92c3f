# Short chats that arrive behind eight long documents, scaled down to real vLLM on two CPU cores.
engine:
  command: >
    vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 --max-model-len 4096 --enforce-eager
    --max-num-seqs 32 --max-num-batched-tokens 4096
workload:
  # A chat that gets in early is decoded between the documents' prefill chunks, so TPOT has an SLO of its own.
  docs: {concurrency: 8, requests: 8, prompt_tokens: 1030, output_tokens: 8, slo: {tpot_p95: 5s}}
  chat: {rate: 0.33, arrivals: constant, requests: 4, prompt_tokens: 48, output_tokens: 8, slo: {tpot_p95: 5s}}
goal: chat.ttft_p95
tolerance: 75% # loosened from 10%: the same work varies by 30% from run to run on such a machine
warmup: 0
budget: 12m
