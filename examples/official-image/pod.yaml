# A pod that starts the server as a Python module, as operators such as KubeAI do.
# It needs a key: kubectl create secret generic vllm-api-key --from-literal=key=...
# On a GPU, use vllm-openai:cuda and add a limit for nvidia.com/gpu.
apiVersion: v1
kind: Pod
metadata:
  name: vllm
spec:
  containers:
    - name: server
      image: vllm-openai:cpu
      command: [python3, -m, vllm.entrypoints.openai.api_server]
      args:
        - --model=HuggingFaceTB/SmolLM2-135M-Instruct
        - --chat-template=/vllm-workspace/examples/template_chatml.jinja
        - --kv-cache-memory-bytes=1G
      env:
        - name: VLLM_API_KEY
          valueFrom:
            secretKeyRef: {name: vllm-api-key, key: key}
      readinessProbe:
        httpGet: {path: /health, port: 8000}
      volumeMounts:
        - {name: shm, mountPath: /dev/shm}
  volumes:
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: 1Gi}
