{{/*
The user's text with the chart's keys added. Writing it anew from its parsed form would sort the arms
of an experiment, and the first arm is the report's baseline.
*/}}
{{- define "tokenweir.config" -}}
{{- include "tokenweir.checks" . -}}
{{- $text := .Values.config | trimPrefix "\ufeff" | replace "\r\n" "\n" | trimSuffix "\n" -}}
{{- $header := `(?m)^[ \t]*\[[ \t]*audit[ \t]*\].*$` -}}
{{- if not (regexMatch $header $text) -}}
{{- $text = print $text "\n\n[audit]" -}}
{{- end -}}
admin_token = "file:/run/tokenweir/admin/token"
{{ regexReplaceAll $header $text "${0}\nsecret = \"env:TOKENWEIR_AUDIT_SECRET\"" }}

[shutdown]
notice = "{{ int .Values.shutdown.noticeSeconds }}s"
drain = "{{ int .Values.shutdown.drainSeconds }}s"
{{ end -}}

{{/* Changes with what a reload cannot take up, and with nothing else. */}}
{{- define "tokenweir.restartDigest" -}}
{{- $config := include "tokenweir.config" . | fromToml -}}
{{- $trust := dig "tls" "trust" "" $config -}}
{{- $authorities := get .Values.files (base $trust) -}}
{{- list (pick $config "audit" "share" "traces") (dig "deadlines" "connect" "" $config) $trust $authorities | toJson | sha256sum -}}
{{- end -}}

{{/* Those in which pools look for backends, with spaces between. */}}
{{- define "tokenweir.watchedNamespaces" -}}
{{- $all := list -}}
{{- range $pool := (include "tokenweir.config" . | fromToml).pools -}}
{{- with $pool.kubernetes -}}
{{- $all = append $all (.namespace | default $.Release.Namespace) -}}
{{- end -}}
{{- end -}}
{{- $all | uniq | sortAlpha | join " " -}}
{{- end -}}

{{- define "tokenweir.adminScheme" -}}
{{- if dig "tls" "admin" false (include "tokenweir.config" . | fromToml) }}https{{ else }}http{{ end -}}
{{- end -}}

{{/* The value that a Secret already has in the cluster, or else a new one. In base64. */}}
{{- define "tokenweir.lastingSecret" -}}
{{- $found := lookup "v1" "Secret" .namespace .name -}}
{{- if $found -}}
{{- $missing := printf "the Secret %s has no key %q; name the key that it has" .name .key -}}
{{- dig "data" .key "" $found | required $missing -}}
{{- else -}}
{{- randAlphaNum 48 | b64enc -}}
{{- end -}}
{{- end -}}
