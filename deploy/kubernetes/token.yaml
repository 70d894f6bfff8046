# For gated models: put a Hugging Face token into a copy of this file, and keep the copy out of git.
apiVersion: v1
kind: Secret
metadata:
  name: vllm-token
stringData:
  token: ""
