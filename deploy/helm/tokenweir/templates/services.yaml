apiVersion: v1
kind: Service
metadata:
  name: {{ include "tokenweir.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tokenweir.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "tokenweir.selector" . | nindent 4 }}
  ports:
    - name: {{ if dig "tls" "certificate" "" (include "tokenweir.config" . | fromToml) }}https{{ else }}http{{ end }}
      port: {{ .Values.service.port }}
      targetPort: clients
---
# Apart, so that exposing the clients' port never exposes this one.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tokenweir.name" . }}-admin
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tokenweir.labels" . | nindent 4 }}
    app.kubernetes.io/component: admin
spec:
  clusterIP: None
  # A replica that is not ready is the one whose findings matter.
  publishNotReadyAddresses: true
  selector:
    {{- include "tokenweir.selector" . | nindent 4 }}
  ports:
    - name: admin
      port: 8081
      targetPort: admin
