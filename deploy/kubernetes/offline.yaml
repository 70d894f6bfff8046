# cpu.yaml with no network: the model is a read-only folder on your claim vllm-model.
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
      containers:
        - name: vllm
          image: registry.example.com/vllm-openai:cpu
          command: [vllm, serve]
          args:
            - /model
            - --served-model-name=model
            - --kv-cache-memory-bytes=1G
            - --shutdown-timeout=30
          env:
            # The default CPU manager limits a pod by quota and shows it all of the node's cores. vLLM would start
            # a thread on each. Keep OMP_NUM_THREADS at the CPU limit minus one, which the API server needs.
            - {name: VLLM_CPU_OMP_THREADS_BIND, value: nobind}
            - {name: OMP_NUM_THREADS, value: "3"}
            # Idle threads spin for this many milliseconds, at the quota's expense. vLLM sets 5 when it binds them.
            - {name: KMP_BLOCKTIME, value: "5"}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: vllm-api-key, key: key}
            - {name: HF_HUB_OFFLINE, value: "1"}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
          # `kubectl describe pod` then shows why the server ended.
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - name: http
              containerPort: 8000
          resources:
            # With whole cores and equal limits, a static CPU manager gives the pod cores of its own.
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # A first start compiles.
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
            - {name: model, mountPath: /model, readOnly: true}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: vllm-cache}
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
        - name: model
          persistentVolumeClaim: {claimName: vllm-model, readOnly: true}
