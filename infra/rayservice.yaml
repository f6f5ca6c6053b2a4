# foredraft apply infra/rayservice.yaml --print | kubectl apply -f -
#
# It needs these, and docs/deploying.md explains the settings:
# - KubeRay 1.7 with the feature gate RayServiceIncrementalUpgrade, and a Gateway API controller
# - AMD's GPU device plugin, and GPU nodes labelled foredraft/hardware=mi300x or mi355x
# - the image of infra/Dockerfile, and a default storage class for Redis
# - kubectl create secret generic foredraft \
#     --from-literal=api-key=... --from-literal=redis-password=... --from-literal=hf-token=...
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: foredraft
spec:
  # A change here reaches the running cluster. A change in rayClusterConfig starts a new one.
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
    - name: llm
      import_path: foredraft:build
      args:
        preset: qwen3-8b
        hardware: [mi300x, mi355x]
        placement: disaggregated
        speculation: {method: dflash, model: z-lab/Qwen3-8B-DFlash-b16}
        target: {min_replicas: 1, max_replicas: 31}
        drafter: {hardware: mi300x, gpus: 0.5, max_replicas: 2}
        tracing: {directory: /tmp/ray/traces}
  upgradeStrategy:
    type: NewClusterWithIncrementalUpgrade
    clusterUpgradeOptions:
      gatewayClassName: istio
      maxSurgePercent: 25  # one of a group's four pods
      stepSizePercent: 5
      intervalSeconds: 120  # time for the new cluster's pools to follow the load
  rayClusterDeletionDelaySeconds: 630  # an old cluster outlives its last request: over limits.drain_s
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 60}
    gcsFaultToleranceOptions:
      redisAddress: foredraft-redis:6379
      redisPassword:
        valueFrom: {secretKeyRef: {name: foredraft, key: redis-password}}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0", metrics-export-port: "8080"}
      template:
        metadata: &stay  # Kubernetes must not move a pod only to pack its nodes
          annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
        spec:
          terminationGracePeriodSeconds: 630  # over limits.drain_s
          containers:
          - name: ray-head
            image: &image foredraft:0.1.0
            env:
            - &api-key
              name: FOREDRAFT_API_KEY
              valueFrom: {secretKeyRef: {name: foredraft, key: api-key}}
            - &hf-token
              name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: foredraft, key: hf-token, optional: true}}
            # HAProxy carries the streams. When gateways come or go, it must let the open ones finish.
            - &haproxy {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
            - &haproxy-drain {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "630"}
            # The hook drains the head. Ray's own drain would only delay the next one.
            - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "0"}
            lifecycle:
              preStop:
                exec: {command: [python3, /opt/foredraft/infra/drain_head.py]}
            ports:
            - {name: gcs-server, containerPort: 6379}
            - {name: dashboard, containerPort: 8265}
            - {name: serve, containerPort: 8000}
            - {name: metrics, containerPort: 8080}
            resources:
              limits: {cpu: "8", memory: 32Gi}
    workerGroupSpecs:
    - groupName: mi300x
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      # The autoscaler adds a pod only if these labels match what a waiting replica asks for.
      labels: {foredraft/hardware: mi300x, ray.io/accelerator-type: AMD-Instinct-MI300X-OAM}
      rayStartParams: &start {num-gpus: "8", metrics-export-port: "8080"}
      template:
        metadata: *stay
        spec: &pod
          nodeSelector: {foredraft/hardware: mi300x}
          terminationGracePeriodSeconds: 1230  # over the time to drain, below
          tolerations:
          - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
          initContainers:
          - name: keep-aiter-builds
            image: *image
            command: [python3, /opt/foredraft/infra/keep_aiter_builds.py, /root/.cache/aiter, /run/aiter/jit]
            volumeMounts:
            - &node-cache {name: models, mountPath: /root/.cache}
            - &aiter {name: aiter, mountPath: /run/aiter}
          containers:
          # It has no `command`, so `ray start` is the process that gets SIGTERM.
          - name: ray-worker
            image: *image
            env:
            - *api-key
            - *hf-token
            - *haproxy
            - *haproxy-drain
            # 600 s for a replacement to load while the old replica serves, and then limits.drain_s.
            - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "1200"}
            # How long the targets stay loaded without a head.
            - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "600"}
            # Set this only together with the init container, which fills the folder.
            - {name: AITER_JIT_DIR, value: /run/aiter/jit}
            ports:
            - {name: serve, containerPort: 8000}
            - {name: metrics, containerPort: 8080}
            resources:
              limits: {amd.com/gpu: 8, cpu: "96", memory: 1024Gi}
            # Ready means that this pod's Serve proxy has routes; alive, that its raylet answers.
            readinessProbe:
              httpGet: {path: /-/healthz, port: 8000}
              periodSeconds: 5
            livenessProbe:
              httpGet: {path: /api/local_raylet_healthz, port: 52365}
              initialDelaySeconds: 60
              timeoutSeconds: 5
              failureThreshold: 12
            volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - *node-cache
            - *aiter
          volumes:
          - name: shared-memory  # for Ray's object store, and between a replica's ranks
            emptyDir: {medium: Memory, sizeLimit: 64Gi}
          - name: models  # the checkpoints, and all that is compiled for them
            hostPath: {path: /var/cache/foredraft, type: DirectoryOrCreate}
          - name: aiter
            emptyDir: {}
    - groupName: mi355x
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      labels: {foredraft/hardware: mi355x, ray.io/accelerator-type: AMD-Instinct-MI355X-OAM}
      rayStartParams: *start
      template:
        metadata: *stay
        spec:
          <<: *pod
          nodeSelector: {foredraft/hardware: mi355x}
---
# Redis holds the head's state, from which the next head takes over the running replicas.
apiVersion: v1
kind: Service
metadata:
  name: foredraft-redis
spec:
  selector: {app: foredraft-redis}
  ports:
  - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: foredraft-redis
spec:
  serviceName: foredraft-redis
  replicas: 1
  selector:
    matchLabels: {app: foredraft-redis}
  template:
    metadata:
      labels: {app: foredraft-redis}
      annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
    spec:
      containers:
      - name: redis
        image: redis:7.4
        args: [--appendonly, "yes", --requirepass, $(REDIS_PASSWORD)]
        env:
        - name: REDIS_PASSWORD
          valueFrom: {secretKeyRef: {name: foredraft, key: redis-password}}
        ports:
        - {name: redis, containerPort: 6379}
        readinessProbe:
          tcpSocket: {port: 6379}
        resources:
          limits: {cpu: "1", memory: 2Gi}
        volumeMounts:
        - {name: data, mountPath: /data}
  volumeClaimTemplates:
  - metadata:
      name: data
    spec:
      accessModes: [ReadWriteOnce]
      resources:
        requests: {storage: 8Gi}
