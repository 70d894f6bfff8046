# vLLM on the CPU, at 127.0.0.1:8000.   docker compose -f deploy/compose.yaml up --wait
# Variables: MODEL, PORT, IMAGE, HF_TOKEN, VLLM_API_KEY. Set the key before you publish the port on another address.
name: vllm

services:
  vllm:
    image: ${IMAGE:-vllm-openai:cpu}
    command:
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --kv-cache-memory-bytes=1G
      - --shutdown-timeout=30
    # Longer than --shutdown-timeout, so that running requests can finish.
    stop_grace_period: 35s
    # A crash, such as a worker that is killed for memory, ends the container with a status other than 0.
    restart: on-failure:3
    ports:
      - 127.0.0.1:${PORT:-8000}:8000
    environment:
      HF_TOKEN:
      VLLM_API_KEY:
    volumes:
      - cache:/cache
    tmpfs:
      - /tmp:exec,mode=1777
    shm_size: 1g
    mem_limit: 8g
    read_only: true
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges

volumes:
  cache:
