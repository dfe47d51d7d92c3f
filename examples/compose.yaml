# A stock vLLM on one GPU.
services:
  llm:
    image: vllm/vllm-openai:v0.30.0
    command: ["--model", "Qwen/Qwen3-8B"]
    ports: ["8000:8000"]
    ipc: host
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
