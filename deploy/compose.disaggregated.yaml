# Prefill in one container and decode in another, on the CPU, at 127.0.0.1:8000. The KV cache travels by NIXL.
#   vllm-images build --extra nixl
#   docker compose -f deploy/compose.disaggregated.yaml up --wait
# Variables: MODEL, PORT, IMAGE, HF_TOKEN, VLLM_API_KEY, and THREADS for each of the two servers.
name: vllm-disaggregated

x-server: &server
  extends: {file: compose.yaml, service: vllm}
  environment:
    # Decode asks prefill on this address, port 5600, where its cache is.
    VLLM_NIXL_SIDE_CHANNEL_HOST: 0.0.0.0
    # On one machine, both servers would otherwise bind their threads to the same cores.
    VLLM_CPU_OMP_THREADS_BIND: nobind
    OMP_NUM_THREADS: ${THREADS:-1}
    KMP_BLOCKTIME: 1

services:
  prefill:
    <<: *server
    ports: !reset []
    command:
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --kv-cache-memory-bytes=1G
      - --shutdown-timeout=30
      - --kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_producer"}

  decode:
    <<: *server
    ports: !reset []
    command:
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --kv-cache-memory-bytes=1G
      - --shutdown-timeout=30
      - --kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_consumer"}

  # vLLM's example proxy sends each request to prefill, and then to decode with the place of its cache.
  proxy:
    image: ${IMAGE:-vllm-openai:cpu}
    working_dir: /vllm-workspace/examples/disaggregated/disaggregated_serving
    # The example adds the key to every request and checks none itself, so it gets the servers' middleware.
    entrypoint:
      - python
      - -c
      - |
        import os, uvicorn, _vllm_images_key, disagg_proxy_multiturn as proxy
        if "VLLM_API_KEY" in os.environ:
            os.environ["OPENAI_API_KEY"] = os.environ["VLLM_API_KEY"]
            proxy.app.add_middleware(_vllm_images_key.RequireKey)
        proxy.global_args = proxy.parse_args()
        uvicorn.run(proxy.app, host="0.0.0.0", port=8000)
    command:
      - --prefiller-host=prefill
      - --prefiller-port=8000
      - --decoder-host=decode
      - --decoder-port=8000
    environment:
      VLLM_API_KEY:
    depends_on:
      prefill: {condition: service_healthy}
      decode: {condition: service_healthy}
    healthcheck:
      test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:8000/health"]
    stop_grace_period: 35s
    restart: on-failure:3
    ports:
      - 127.0.0.1:${PORT:-8000}:8000
    mem_limit: 512m
    read_only: true
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges

volumes:
  cache:
