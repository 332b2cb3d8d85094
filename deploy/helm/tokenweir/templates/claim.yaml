{{- if and .Values.audit.storage.enabled (not .Values.audit.storage.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "tokenweir.name" . }}-audit
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tokenweir.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .Values.audit.storage.accessMode }}]
  {{- with .Values.audit.storage.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.audit.storage.size }}
{{- end }}
