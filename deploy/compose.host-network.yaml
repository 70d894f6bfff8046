# For an engine with no bridge network, such as the private one. Add it as the last -f.
services:
  vllm:
    network_mode: host
    ports: !reset []
    # These come before the command's arguments, so this file fits both devices.
    entrypoint:
      - vllm-entrypoint
      - --host=127.0.0.1
      - --port=${PORT:-8000}
    environment:
      VLLM_HOST_IP: 127.0.0.1
