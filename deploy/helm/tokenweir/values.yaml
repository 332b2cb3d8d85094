image:
  # Required: where you pushed the image of docker/Dockerfile.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

replicas: 2

# Required: the gateway's TOML, as text. For example, --set-file config=gateway.toml
# The chart sets listen, admin, admin_token, audit.dir, audit.secret and [shutdown].
config: ""

# Files beside the configuration, by name, such as a pool's generation_config or expect.weights.
files: {}

# Names of Secrets. Their keys appear as /secrets/NAME/KEY, and a changed one is reloaded.
secrets: []

# As in a container, for env:NAME. A changed value needs new pods.
env: []
envFrom: []

audit:
  # All replicas key their chains and digests with one secret. Without an existing Secret the chart
  # makes one, and keeps it through upgrades and an uninstall. That needs a Helm that talks to the
  # cluster: with `helm template` or Argo CD, name your own.
  secret:
    existingSecret: ""
    key: secret
  # One volume for all replicas, whose file system has working flock locks.
  # Without it, a log ends with its pod.
  storage:
    enabled: false
    existingClaim: ""
    # The cluster's default if empty.
    storageClass: ""
    # ReadWriteOnce allows one replica, which stops before its successor starts.
    # It must describe an existing claim too.
    accessMode: ReadWriteMany
    # To keep it from filling, set max_total under [audit] in config, such as "16GiB".
    size: 20Gi

admin:
  # For all admin routes but health and metrics. Without an existing Secret the chart makes one.
  token:
    existingSecret: ""
    key: token

# A pod's grace period is their sum and 15 s.
shutdown:
  # A stopping pod takes new requests this long, while the cluster takes it out of the Service.
  noticeSeconds: 10
  # Then open requests get this long.
  drainSeconds: 300

# For clients. The admin port has a headless Service of its own, which is never exposed.
service:
  type: ClusterIP
  port: 8080
  annotations: {}

# Listen on [::] in place of 0.0.0.0.
ipv6: false

serviceAccount:
  create: true
  # The release's full name if empty.
  name: ""
  annotations: {}

rbac:
  # A Role to list and watch EndpointSlices, in each namespace that a pool's `kubernetes` names.
  create: true

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# These two need the Prometheus Operator. Give them the labels that your Prometheus selects.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 30s
  # Required with tls.admin, as in a ServiceMonitor's endpoint.
  tlsConfig: {}
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
  annotations: {}

# Keep the memory limit well above limits.bodies, which is 1 GiB by default.
resources:
  requests:
    cpu: 500m
    memory: 512Mi
  limits:
    memory: 2Gi

# The image's user. On OpenShift, set the three ids to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  # Otherwise each mount would walk the whole log, and open captured content to the group.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# If empty, replicas prefer different nodes.
topologySpreadConstraints: []

# The objects' name. RELEASE-tokenweir if empty, or the release's name if that has "tokenweir" in it.
fullnameOverride: ""
