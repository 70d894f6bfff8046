# vLLM's own Helm chart on one NVIDIA GPU. It goes after common.yaml.
# Several GPUs need more than the 64 MiB of /dev/shm that the chart gives, so use ../kubernetes/gpu.yaml for those.
image:
  # This replaces the entrypoint. `vllm` is the image's launcher, so the checks and the key still apply.
  command:
    - vllm
    - serve
    - HuggingFaceTB/SmolLM2-135M-Instruct
    # The chart leaves the grace period at 30 s.
    - --shutdown-timeout=25

# The chart needs the RuntimeClass `nvidia`, and a node whose label nvidia.com/gpu.product is in this list.
gpuModels: [NVIDIA-H100-80GB-HBM3]

resources:
  requests: {cpu: 4, memory: 16Gi, nvidia.com/gpu: 1}
  limits: {cpu: 4, memory: 16Gi, nvidia.com/gpu: 1}
