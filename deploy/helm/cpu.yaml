# vLLM's own Helm chart on the CPU. It goes after common.yaml.
image:
  # This replaces the entrypoint. `vllm` is the image's launcher, so the checks and the key still apply.
  command:
    - vllm
    - serve
    - HuggingFaceTB/SmolLM2-135M-Instruct
    - --kv-cache-memory-bytes=1G
    # The chart leaves the grace period at 30 s.
    - --shutdown-timeout=25

configs:
  # The chart cannot enlarge /dev/shm from 64 MiB. This runs the worker in the engine's process, with no queue there.
  VLLM_ENABLE_V1_MULTIPROCESSING: "0"
  # Keep OMP_NUM_THREADS at the CPU limit minus one, as in ../kubernetes/cpu.yaml.
  VLLM_CPU_OMP_THREADS_BIND: nobind
  OMP_NUM_THREADS: "3"
  KMP_BLOCKTIME: "5"

resources:
  requests: {cpu: 4, memory: 8Gi, nvidia.com/gpu: 0}
  limits: {cpu: 4, memory: 8Gi, nvidia.com/gpu: 0}
