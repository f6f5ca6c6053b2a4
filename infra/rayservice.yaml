# Needs KubeRay, AMD's GPU device plugin, the image of infra/Dockerfile, GPU nodes labelled
# foredraft/hardware=mi300x or mi355x, and:
#   kubectl create secret generic foredraft --from-literal=api-key=... --from-literal=hf-token=...
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: foredraft
spec:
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
        target: {min_replicas: 1, max_replicas: 7}
        drafter: {hardware: mi300x, gpus: 0.5, max_replicas: 2}
        tracing: {directory: /tmp/ray/traces}
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-gpus: "0", metrics-export-port: "8080"}
      template:
        spec:
          containers:
          - name: ray-head
            image: &image foredraft:latest
            env: &secrets
            - name: FOREDRAFT_API_KEY
              valueFrom: {secretKeyRef: {name: foredraft, key: api-key}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: foredraft, key: hf-token, optional: true}}
            ports:
            - {name: gcs-server, containerPort: 6379}
            - {name: dashboard, containerPort: 8265}
            - {name: serve, containerPort: 8000}
            - {name: metrics, containerPort: 8080}
            resources:
              limits: {cpu: "8", memory: 32Gi}
    workerGroupSpecs:
    - groupName: mi300x
      replicas: 1
      minReplicas: 1
      maxReplicas: 4
      labels: {foredraft/hardware: mi300x}
      rayStartParams: &start {num-gpus: "8", metrics-export-port: "8080"}
      template:
        spec: &pod
          nodeSelector: {foredraft/hardware: mi300x}
          terminationGracePeriodSeconds: 660  # longer than a target may drain
          tolerations:
          - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
          - name: ray-worker
            image: *image
            env: *secrets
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
            - {name: models, mountPath: /root/.cache}
          volumes:
          - name: shared-memory  # for Ray's object store, and between a replica's ranks
            emptyDir: {medium: Memory, sizeLimit: 64Gi}
          - name: models
            hostPath: {path: /var/cache/foredraft, type: DirectoryOrCreate}
    - groupName: mi355x
      replicas: 1
      minReplicas: 1
      maxReplicas: 4
      labels: {foredraft/hardware: mi355x}
      rayStartParams: *start
      template:
        spec:
          <<: *pod
          nodeSelector: {foredraft/hardware: mi355x}
