apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "tokenweir.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tokenweir.labels" . | nindent 4 }}
data:
  {{- merge (dict "gateway.toml" (include "tokenweir.config" .)) .Values.files | toYaml | nindent 2 }}
