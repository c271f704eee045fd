# Every Secret and claim named here must already exist in the release's namespace.

server:
  # Required. Build it from the repository's Dockerfile and push it to a registry of yours.
  image: ""
  # With device cuda, each takes one nvidia.com/gpu.
  replicas: 1
  # cuda or cpu.
  device: cuda
  # Requested, with no limit. The CPU back end runs this many threads.
  cpu: 8
  # Host memory, both requested and the limit. The server fits its budgets to it.
  memory: 64Gi
  # How long a step that has begun may take to finish after SIGTERM. The pod gets 10 seconds more.
  gracePeriodSeconds: 120
  # lossd-server's tuning flags, as in {workspace: 8GiB, log_calls: true}.
  flags: {}
  # On an IPv6 cluster, "[::]".
  listenHost: 0.0.0.0
  ports:
    grpc: 50551
    metrics: 50552
    health: 50553
  # A surge needs a spare GPU.
  rollingUpdate:
    maxSurge: 0
    maxUnavailable: 1
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""
  podLabels: {}
  podAnnotations: {}

# The chart needs one of tenantsSecret, clientCaSecret and allowUnauthenticated.
security:
  # Holds tls.crt and tls.key. Turns on TLS.
  tlsSecret: ""
  # Holds ca.crt, which signs clients' certificates. Turns on mutual TLS, and needs tlsSecret.
  clientCaSecret: ""
  # Holds tenants.yaml. Turns on tokens.
  tenantsSecret: ""
  # Lets whoever reaches the server use it and every head on it.
  allowUnauthenticated: false
  # Says that a mesh or the cluster's network encrypts traffic between pods. Workers then send their
  # tokens without tlsSecret.
  encryptedLink: false

# One Deployment of workers for each entry. An entry may replace any key of `worker`, whole.
#   qwen3-8b:
#     model: Qwen/Qwen3-8B  # A hub name, or a folder on cacheClaim, which is at /cache.
#     name: Qwen/Qwen3-8B   # What trainers ask for. Default: the entry's key.
#     maxReplicas: 4
#   qwen3-235b:
#     model: Qwen/Qwen3-235B-A22B-FP8
#     engine: vllm
#     image: registry.example/lossd-teacher-vllm:0.1.0
#     gpus: 4
#     vllmArgs: [--max-model-len=8192]
teachers: {}

worker:
  # Required if there are teachers. The Dockerfile's target `teacher`, or `teacher-vllm` for vLLM.
  image: ""
  replicas: 1
  # If set, an autoscaler keeps between replicas and this many. It needs an adapter that offers
  # lossd_teacher_queued_tokens as an external metric.
  maxReplicas: 0
  queuedTokensPerWorker: 32768
  # nvidia.com/gpu for each worker. With 0 it runs on the CPU. Several share the model's layers, or
  # under vLLM its tensors, unless vllmArgs has a tensor or pipeline parallel size.
  gpus: 1
  cpu: 4
  memory: 48Gi
  # transformers or vllm.
  engine: transformers
  # vLLM's own flags.
  vllmArgs: []
  # A folder of states on cacheClaim, such as /cache/states. The model runs and adds what it lacks.
  # A teacher with states and no model serves only those, and takes no GPU.
  states: ""
  # The flags of `lossd teacher`. Empty, false or 0 leaves its default.
  trustRemoteCode: false
  device: ""
  dtype: ""
  revision: ""
  batchTokens: 0
  # Holds `token`, of the tenant that is to own the teacher. Required with security.tenantsSecret.
  tokenSecret: ""
  # Holds ca.crt, which signs the server's certificate. Default: security.tlsSecret, of which a
  # worker is given that key alone.
  caSecret: ""
  # Holds the worker's tls.crt and tls.key. Required with security.clientCaSecret.
  certSecret: ""
  # Holds `token`, for a gated or private model on the Hugging Face hub.
  hubTokenSecret: ""
  # A PersistentVolumeClaim for models. Without one, each pod downloads its own copy.
  cacheClaim: ""
  # More variables, as in {HF_HUB_OFFLINE: "1"}.
  env: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""
  podLabels: {}
  podAnnotations: {}

imagePullPolicy: IfNotPresent
# Names of Secrets.
imagePullSecrets: []

# For the servers, and for each teacher's workers.
disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Servers accept the release's workers and these peers, and open no connections. Workers accept
# nothing. An empty list admits nobody.
networkPolicy:
  enabled: true
  clients:
    - podSelector:
        matchLabels:
          lossd-client: "true"
  scrapers:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  prometheusRule: false
  # On both, for the selectors of your Prometheus.
  labels: {}
  interval: 15s
  # A ConfigMap labelled grafana_dashboard, for Grafana's sidecar.
  dashboard: false
