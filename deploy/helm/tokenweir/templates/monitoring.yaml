{{- /* files/ holds links into config/. Where a checkout has no links, each is a line of text. */}}
{{- $unlinked := "%s in the chart must be a link into config/, or that file itself; use an archive from helm package" }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "tokenweir.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "tokenweir.labels" . | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "tokenweir.selector" . | nindent 6 }}
      app.kubernetes.io/component: admin
  endpoints:
    - port: admin
      path: /metrics
      scheme: {{ include "tokenweir.adminScheme" . }}
      interval: {{ .Values.serviceMonitor.interval }}
      {{- with .Values.serviceMonitor.tlsConfig }}
      tlsConfig:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "tokenweir.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "tokenweir.labels" . | fromYaml) .Values.prometheusRule.labels | toYaml | nindent 4 }}
spec:
  groups:
    {{- range $file := list "files/rules.yml" "files/alerts.yml" }}
    {{- ($.Files.Get $file | fromYaml).groups | required (printf $unlinked $file) | toYaml | nindent 4 }}
    {{- end }}
{{- end }}
{{- if .Values.dashboard.enabled }}
{{- $dashboard := .Files.Get "files/dashboard.json" }}
{{- $_ := (fromJson $dashboard).panels | required (printf $unlinked "files/dashboard.json") }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "tokenweir.name" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "tokenweir.labels" . | fromYaml) .Values.dashboard.labels | toYaml | nindent 4 }}
  {{- with .Values.dashboard.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  tokenweir.json: {{ toJson $dashboard }}
{{- end }}
