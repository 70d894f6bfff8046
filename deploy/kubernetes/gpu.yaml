# vLLM on one NVIDIA GPU, under the "restricted" Pod Security Standard.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 1
  # The cache volume attaches to one node at a time.
  strategy:
    type: Recreate
  # As long as the startup probe waits.
  progressDeadlineSeconds: 1800
  selector:
    matchLabels:
      app.kubernetes.io/name: vllm
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vllm
    spec:
      automountServiceAccountToken: false
      # A Service named vllm would otherwise set VLLM_PORT=tcp://...
      enableServiceLinks: false
      # The preStop pause, then --shutdown-timeout, then 5 s to exit.
      terminationGracePeriodSeconds: 40
      # On OpenShift remove the three IDs and the change policy: it assigns its own.
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000
        runAsGroup: 2000
        fsGroup: 2000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: vllm
          image: registry.example.com/vllm-openai:cuda
          command: [vllm, serve]
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --shutdown-timeout=30
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: vllm-api-key, key: key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: vllm-token, key: token, optional: true}
            # Set only if the vllm-ca ConfigMap exists.
            - name: SSL_CERT_FILE
              valueFrom:
                configMapKeyRef: {name: vllm-ca, key: path, optional: true}
            - name: REQUESTS_CA_BUNDLE
              valueFrom:
                configMapKeyRef: {name: vllm-ca, key: path, optional: true}
          # `kubectl describe pod` then shows why the server ended.
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - name: http
              containerPort: 8000
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: "1"}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # A first start downloads and compiles.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 4
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # The Service stops sending requests before vLLM stops taking them.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            - {name: ca, mountPath: /etc/vllm-ca, readOnly: true}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: vllm-cache}
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 4Gi}
        - name: ca
          configMap: {name: vllm-ca, optional: true}
