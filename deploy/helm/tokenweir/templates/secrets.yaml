{{- if not .Values.audit.secret.existingSecret }}
{{- $secret := dict "namespace" .Release.Namespace "name" (include "tokenweir.auditSecret" .) "key" .Values.audit.secret.key }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "tokenweir.name" . }}-audit
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tokenweir.labels" . | nindent 4 }}
  annotations:
    # The log outlives the release, and cannot be verified without this.
    helm.sh/resource-policy: keep
# Rendered without a cluster, the value is new each time. The API server then refuses it.
immutable: true
data:
  {{ $secret.key | quote }}: {{ include "tokenweir.lastingSecret" $secret | quote }}
{{- end }}
{{- if not .Values.admin.token.existingSecret }}
{{- $secret := dict "namespace" .Release.Namespace "name" (include "tokenweir.adminSecret" .) "key" .Values.admin.token.key }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "tokenweir.name" . }}-admin
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tokenweir.labels" . | nindent 4 }}
data:
  {{ $secret.key | quote }}: {{ include "tokenweir.lastingSecret" $secret | quote }}
{{- end }}
