# Values for vLLM's own Helm chart. Give this file first, and then cpu.yaml or gpu.yaml.
image:
  repository: registry.example.com/ml/vllm
  # The chart joins the two with a colon, so the digest goes here. Take it from the line that `publish` prints.
  tag: 1@sha256:0000000000000000000000000000000000000000000000000000000000000000
  env:
    - name: VLLM_API_KEY
      valueFrom:
        secretKeyRef: {name: vllm-api-key, key: key}
    - name: HF_TOKEN
      valueFrom:
        secretKeyRef: {name: vllm-token, key: token, optional: true}
  # The root stays writable, because the chart can mount nothing at /cache or /tmp. On OpenShift remove the two IDs.
  securityContext:
    runAsNonRoot: true
    runAsUser: 2000
    runAsGroup: 0
    allowPrivilegeEscalation: false
    capabilities:
      drop: [ALL]
    seccompProfile:
      type: RuntimeDefault

servicePort: 8000
# The chart selects its pods by these alone, so each release in a namespace needs its own.
labels:
  environment: production
  release: llm

# The chart always mounts a claim at /data, which attaches to one node at a time. The image does not use it.
deploymentStrategy:
  type: Recreate
extraInit:
  modelDownload:
    enabled: false

# The chart has no startup probe, and a first start downloads and compiles. It gives a rollout 1200 s.
livenessProbe:
  initialDelaySeconds: 1200
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  timeoutSeconds: 4

customObjects:
  # vLLM's processes talk to each other on further ports, which the API key does not cover.
  - apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata:
      name: "{{ .Release.Name }}"
    spec:
      podSelector:
        matchLabels:
          environment: "{{ .Values.labels.environment }}"
          release: "{{ .Values.labels.release }}"
      policyTypes: [Ingress]
      ingress:
        - ports:
            - port: 8000
