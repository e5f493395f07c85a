# Two prefill pods and two decode pods behind vllm-router, which finds them by their labels.
# First build the image in the repository's root, and make the secret that the servers share:
#
#   docker build -f examples/Dockerfile -t vllm-with-kvferry .
#   kubectl create secret generic kvferry --from-literal=secret="$(openssl rand -hex 32)"
apiVersion: apps/v1
kind: Deployment
metadata: {name: prefill}
spec:
  replicas: 2
  # One pod stops before its successor starts, so a rollout needs no spare GPU.
  strategy: {rollingUpdate: {maxUnavailable: 1, maxSurge: 0}}
  selector: {matchLabels: {role: prefill}}
  template:
    metadata: {labels: {role: prefill}}
    spec:
      terminationGracePeriodSeconds: 100
      volumes: [{name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}]
      containers:
        - name: vllm
          image: vllm-with-kvferry
          command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct, --shutdown-timeout=60]
          args:
            - --kv-transfer-config
            - >-
              {"kv_connector": "KvferryConnector", "kv_connector_module_path": "kvferry.vllm",
              "kv_role": "kv_producer",
              "kv_connector_extra_config": {"host": "$(POD_IP)", "stream": true}}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: KVFERRY_SECRET, valueFrom: {secretKeyRef: {name: kvferry, key: secret}}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
          resources: {limits: {nvidia.com/gpu: "1"}}
          readinessProbe: {httpGet: {path: /health, port: 8000}}
          # The router drops a terminating pod at once. This gives its requests time to end.
          lifecycle: {preStop: {exec: {command: [sleep, "30"]}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: decode}
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxUnavailable: 1, maxSurge: 0}}
  selector: {matchLabels: {role: decode}}
  template:
    metadata: {labels: {role: decode}}
    spec:
      terminationGracePeriodSeconds: 100
      volumes: [{name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}]
      containers:
        - name: vllm
          image: vllm-with-kvferry
          command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct, --shutdown-timeout=60]
          args:
            - --kv-transfer-config
            - >-
              {"kv_connector": "KvferryConnector", "kv_connector_module_path": "kvferry.vllm",
              "kv_role": "kv_consumer", "kv_load_failure_policy": "recompute",
              "kv_connector_extra_config": {"host": "$(POD_IP)", "stream": true}}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: KVFERRY_SECRET, valueFrom: {secretKeyRef: {name: kvferry, key: secret}}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
          resources: {limits: {nvidia.com/gpu: "1"}}
          readinessProbe: {httpGet: {path: /health, port: 8000}}
          lifecycle: {preStop: {exec: {command: [sleep, "30"]}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: router}
spec:
  selector: {matchLabels: {role: router}}
  template:
    metadata: {labels: {role: router}}
    spec:
      serviceAccountName: router
      containers:
        - name: router
          image: vllm-with-kvferry
          command: [vllm-router, --vllm-pd-disaggregation, --host=0.0.0.0, --port=8000]
          args:
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=8000
            - --prefill-selector=role=prefill
            - --decode-selector=role=decode
            # Requests with one X-Session-Id go to one decode server, which holds their earlier turns.
            - --decode-policy=consistent_hash
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          readinessProbe: {httpGet: {path: /readiness, port: 8000}}
          livenessProbe: {httpGet: {path: /liveness, port: 8000}, initialDelaySeconds: 30}
---
apiVersion: v1
kind: Service
metadata: {name: router}
spec:
  selector: {role: router}
  ports: [{port: 8000}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: router}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: router}
rules: [{apiGroups: [""], resources: [pods], verbs: [get, list, watch]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: router}
subjects: [{kind: ServiceAccount, name: router}]
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: router}
