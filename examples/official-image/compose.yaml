# A service written for the official image. Only the two marked lines have changed.
# On a GPU, use vllm-openai:cuda and keep your device reservation.
services:
  vllm:
    image: ${IMAGE:-vllm-openai:cpu}  # was vllm/vllm-openai
    user: root  # added, because the caches are mounted under /root
    command:
      - --model=HuggingFaceTB/SmolLM2-135M-Instruct
      - --chat-template=examples/template_chatml.jinja
      - --kv-cache-memory-bytes=1G
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - models:/root/.cache/huggingface
      - compiled:/root/.cache/vllm
    shm_size: 1g
    restart: on-failure
    healthcheck:
      test: [CMD, curl, --fail, "http://localhost:8000/health"]
      interval: 5s
      start_period: 30m

volumes:
  models:
  compiled:
