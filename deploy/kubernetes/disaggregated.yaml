# Prefill on one NVIDIA GPU and decode on another, behind the Service vllm-disaggregated. The KV cache travels by NIXL.
# Build the image with `--extra nixl`. The two servers have the settings of gpu.yaml, which explains them.
# NIXL's ports have no authentication and are not fixed, so only the two servers reach any port but the API's.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vllm-kv-transfer
spec:
  podSelector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [vllm-prefill, vllm-decode]}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8000
    - from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/name, operator: In, values: [vllm-prefill, vllm-decode]}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: vllm-prefill-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 50Gi
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-prefill
spec:
  # The name is the pod's own address, so it also reaches NIXL's ports.
  clusterIP: None
  selector:
    app.kubernetes.io/name: vllm-prefill
  ports:
    - name: http
      port: 8000
      targetPort: http
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-prefill
spec:
  replicas: 1
  # The proxy must find one pod behind the Service's name.
  strategy:
    type: Recreate
  # As long as the startup probe waits.
  progressDeadlineSeconds: 1800
  selector:
    matchLabels:
      app.kubernetes.io/name: vllm-prefill
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vllm-prefill
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40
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
          image: registry.example.com/vllm-openai:cuda-nixl
          command: [vllm, serve]
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --shutdown-timeout=30
            - --kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_producer"}
          env:
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: vllm-api-key, key: key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: vllm-token, key: token, optional: true}
            - name: SSL_CERT_FILE
              valueFrom:
                configMapKeyRef: {name: vllm-ca, key: path, optional: true}
            - name: REQUESTS_CA_BUNDLE
              valueFrom:
                configMapKeyRef: {name: vllm-ca, key: path, optional: true}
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
          persistentVolumeClaim: {claimName: vllm-prefill-cache}
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 4Gi}
        - name: ca
          configMap: {name: vllm-ca, optional: true}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: vllm-decode-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 50Gi
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-decode
spec:
  # The name is the pod's own address, so it also reaches NIXL's ports.
  clusterIP: None
  selector:
    app.kubernetes.io/name: vllm-decode
  ports:
    - name: http
      port: 8000
      targetPort: http
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-decode
spec:
  replicas: 1
  # The proxy must find one pod behind the Service's name.
  strategy:
    type: Recreate
  # As long as the startup probe waits.
  progressDeadlineSeconds: 1800
  selector:
    matchLabels:
      app.kubernetes.io/name: vllm-decode
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vllm-decode
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40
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
          image: registry.example.com/vllm-openai:cuda-nixl
          command: [vllm, serve]
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --shutdown-timeout=30
            - --kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_consumer"}
          env:
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: vllm-api-key, key: key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: vllm-token, key: token, optional: true}
            - name: SSL_CERT_FILE
              valueFrom:
                configMapKeyRef: {name: vllm-ca, key: path, optional: true}
            - name: REQUESTS_CA_BUNDLE
              valueFrom:
                configMapKeyRef: {name: vllm-ca, key: path, optional: true}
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
          persistentVolumeClaim: {claimName: vllm-decode-cache}
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 4Gi}
        - name: ca
          configMap: {name: vllm-ca, optional: true}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-disaggregated
spec:
  selector:
    app.kubernetes.io/name: vllm-proxy
  ports:
    - name: http
      port: 8000
      targetPort: http
---
# vLLM's example proxy sends each request to prefill, and then to decode with the place of its cache.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-proxy
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: vllm-proxy
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vllm-proxy
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000
        runAsGroup: 2000
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: proxy
          image: registry.example.com/vllm-openai:cuda-nixl
          workingDir: /vllm-workspace/examples/disaggregated/disaggregated_serving
          # The example adds the key to every request and checks none itself, so it gets the servers' middleware.
          command:
            - python
            - -c
            - |
              import os, uvicorn, _vllm_images_key, disagg_proxy_multiturn as proxy
              if "VLLM_API_KEY" in os.environ:
                  os.environ["OPENAI_API_KEY"] = os.environ["VLLM_API_KEY"]
                  proxy.app.add_middleware(_vllm_images_key.RequireKey)
              proxy.global_args = proxy.parse_args()
              uvicorn.run(proxy.app, host="0.0.0.0", port=8000)
          args:
            - --prefiller-host=vllm-prefill
            - --prefiller-port=8000
            - --decoder-host=vllm-decode
            - --decoder-port=8000
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: vllm-api-key, key: key}
            # The image asks for every GPU of the node, and the proxy needs none.
            - name: NVIDIA_VISIBLE_DEVICES
              value: void
          ports:
            - name: http
              containerPort: 8000
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
