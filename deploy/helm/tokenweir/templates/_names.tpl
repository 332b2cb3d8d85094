{{/* Short enough for a Service's name with a suffix. */}}
{{- define "tokenweir.name" -}}
{{- $usual := ternary .Release.Name (printf "%s-tokenweir" .Release.Name) (contains "tokenweir" .Release.Name) -}}
{{- .Values.fullnameOverride | default $usual | trunc 56 | trimSuffix "-" -}}
{{- end -}}

{{- define "tokenweir.selector" -}}
app.kubernetes.io/name: tokenweir
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "tokenweir.labels" -}}
{{ include "tokenweir.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end -}}

{{- define "tokenweir.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (include "tokenweir.name" .) -}}
{{- end -}}

{{- define "tokenweir.auditSecret" -}}
{{- .Values.audit.secret.existingSecret | default (printf "%s-audit" (include "tokenweir.name" .)) -}}
{{- end -}}

{{- define "tokenweir.adminSecret" -}}
{{- .Values.admin.token.existingSecret | default (printf "%s-admin" (include "tokenweir.name" .)) -}}
{{- end -}}

{{- define "tokenweir.claim" -}}
{{- .Values.audit.storage.existingClaim | default (printf "%s-audit" (include "tokenweir.name" .)) -}}
{{- end -}}
