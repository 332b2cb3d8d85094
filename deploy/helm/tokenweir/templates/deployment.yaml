{{- $storage := .Values.audit.storage }}
{{- $host := ternary "[::]" "0.0.0.0" .Values.ipv6 }}
{{- $scheme := include "tokenweir.adminScheme" . | upper }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "tokenweir.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tokenweir.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    {{- if and $storage.enabled (ne $storage.accessMode "ReadWriteMany") }}
    # A second pod on another node would wait for the volume for ever.
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 25%
    {{- end }}
  selector:
    matchLabels:
      {{- include "tokenweir.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "tokenweir.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict "checksum/restart" (include "tokenweir.restartDigest" .)) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "tokenweir.serviceAccount" . | quote }}
      automountServiceAccountToken: {{ ne (include "tokenweir.watchedNamespaces" .) "" }}
      enableServiceLinks: false
      # The 15 s are for closing connections and flushing the log.
      terminationGracePeriodSeconds: {{ add .Values.shutdown.noticeSeconds .Values.shutdown.drainSeconds 15 }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - name: tokenweir
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --watch
            - --config=/etc/tokenweir/gateway.toml
            - --listen={{ $host }}:8080
            - --admin={{ $host }}:8081
            - --audit-dir=/var/lib/tokenweir/audit
          env:
            - name: TOKENWEIR_AUDIT_SECRET
              valueFrom:
                secretKeyRef:
                  name: {{ include "tokenweir.auditSecret" . | quote }}
                  key: {{ quote .Values.audit.secret.key }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .Values.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - name: clients
              containerPort: 8080
            - name: admin
              containerPort: 8081
          startupProbe:
            httpGet: {path: /healthz, port: admin, scheme: {{ $scheme }}}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: admin, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
          # Patient, since a restart cuts off every open stream.
          livenessProbe:
            httpGet: {path: /healthz, port: admin, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          # No subPath: the kubelet would not update such a file.
          volumeMounts:
            - {name: config, mountPath: /etc/tokenweir, readOnly: true}
            - {name: admin, mountPath: /run/tokenweir/admin, readOnly: true}
            - {name: data, mountPath: /var/lib/tokenweir}
            - {name: scratch, mountPath: /tmp}
            {{- range $index, $name := .Values.secrets }}
            - {name: secret-{{ $index }}, mountPath: /secrets/{{ $name }}, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "tokenweir.name" . }}
        - name: admin
          secret:
            secretName: {{ include "tokenweir.adminSecret" . | quote }}
            items:
              - {key: {{ quote .Values.admin.token.key }}, path: token}
        # An experiment's report sorts its units there.
        - name: scratch
          emptyDir: {}
        - name: data
          {{- if $storage.enabled }}
          persistentVolumeClaim:
            claimName: {{ include "tokenweir.claim" . | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- range $index, $name := .Values.secrets }}
        - name: secret-{{ $index }}
          secret:
            secretName: {{ quote $name }}
        {{- end }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "tokenweir.selector" . | nindent 14 }}
        {{- end }}
      {{- range $key := list "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- if get $.Values $key }}
      {{- pick $.Values $key | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
