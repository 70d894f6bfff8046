# Use one NVIDIA GPU.   docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --wait
services:
  vllm:
    image: ${IMAGE:-vllm-openai:cuda}
    command:
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --shutdown-timeout=30
    mem_limit: 32g
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
