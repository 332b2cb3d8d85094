{{/* Refuses values that would give pods that cannot start. `tokenweir check` knows the rest. */}}
{{- define "tokenweir.checks" -}}
{{- if not .Values.image.repository -}}
{{- fail "image.repository is empty; build docker/Dockerfile, push the image and name it here" -}}
{{- end -}}
{{- if and (not .Values.serviceAccount.create) (not .Values.serviceAccount.name) -}}
{{- fail "serviceAccount.create is false, so serviceAccount.name must name an existing one" -}}
{{- end -}}
{{- with .Values.audit.storage -}}
{{- if and .existingClaim (not .enabled) -}}
{{- fail "audit.storage.existingClaim is set, but would not be used; set audit.storage.enabled too" -}}
{{- end -}}
{{- if and .enabled (ne .accessMode "ReadWriteMany") (gt (int $.Values.replicas) 1) -}}
{{- fail (printf "%d replicas cannot share a %s volume; set audit.storage.accessMode to ReadWriteMany, or replicas to 1" (int $.Values.replicas) .accessMode) -}}
{{- end -}}
{{- end -}}
{{- if hasKey .Values.files "gateway.toml" -}}
{{- fail "files cannot have a gateway.toml; that is the file made from config" -}}
{{- end -}}

{{- $config := .Values.config | fromToml -}}
{{- with $config.Error -}}
{{- fail (printf "config is not TOML: %s" .) -}}
{{- end -}}
{{- include "tokenweir.checkTables" $config -}}
{{- include "tokenweir.checkOwnKeys" $config -}}
{{- if and (hasKey $config "audit") (not (regexMatch `(?m)^[ \t]*\[[ \t]*audit[ \t]*[].]` .Values.config)) -}}
{{- fail "config: write the audit log's keys under a line [audit], so that the chart can add its secret there" -}}
{{- end -}}
{{- include "tokenweir.checkReferences" (dict "config" $config "values" .Values) -}}
{{- range $name, $pool := $config.pools -}}
{{- if and $pool.api_key (not (get $config "keys")) (not $config.anonymous) -}}
{{- fail (printf "config: anyone in the cluster could use the api_key of pools.%s; add [keys.NAME], or put anonymous = true at the top if that is meant" $name) -}}
{{- end -}}
{{- end -}}
{{- if and .Values.serviceMonitor.enabled (dig "tls" "admin" false $config) (not .Values.serviceMonitor.tlsConfig) -}}
{{- fail "config has tls.admin, so serviceMonitor.tlsConfig must say how Prometheus checks the certificate" -}}
{{- end -}}
{{- end -}}

{{/* The other templates rely on these shapes. */}}
{{- define "tokenweir.checkTables" -}}
{{- range $key := list "pools" "audit" "tls" "deadlines" "jwt" -}}
{{- if and (hasKey $ $key) (not (kindIs "map" (get $ $key))) -}}
{{- fail (printf "config: %s must be a table" $key) -}}
{{- end -}}
{{- end -}}
{{- if not .pools -}}
{{- fail "config has no [pools.NAME] table; give the gateway's TOML, as with --set-file config=gateway.toml" -}}
{{- end -}}
{{- range $name, $pool := .pools -}}
{{- if not (kindIs "map" $pool) -}}
{{- fail (printf "config: pools.%s must be a table; a pool has a name, as in [pools.qwen]" $name) -}}
{{- end -}}
{{- if ne (len (pick $pool "backends" "dns" "kubernetes")) 1 -}}
{{- fail (printf "config: pools.%s needs exactly one of backends, dns and kubernetes" $name) -}}
{{- end -}}
{{- if and (hasKey $pool "kubernetes") (not (and (kindIs "map" $pool.kubernetes) $pool.kubernetes.service)) -}}
{{- fail (printf `config: pools.%s.kubernetes must name a Service, as in { service = "vllm" }` $name) -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{- define "tokenweir.checkOwnKeys" -}}
{{- $instead := dict "listen" "service.port" "admin" "the admin Service" "admin_token" "admin.token" "shutdown" "the value shutdown" -}}
{{- range $key, $value := $instead -}}
{{- if hasKey $ $key -}}
{{- fail (printf "config sets %s, which the chart sets; take it out, and use %s" $key $value) -}}
{{- end -}}
{{- end -}}
{{- range $key, $value := dict "dir" "audit.storage" "secret" "audit.secret.existingSecret" -}}
{{- if hasKey ($.audit | default dict) $key -}}
{{- fail (printf "config sets audit.%s, which the chart sets; take it out, and use %s" $key $value) -}}
{{- end -}}
{{- end -}}
{{- with (.audit | default dict).content -}}
{{- if not (and (kindIs "map" .) (hasPrefix "/var/lib/tokenweir/" (toString .dir))) -}}
{{- fail "config: audit.content.dir must be on the writable volume, such as /var/lib/tokenweir/content" -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* Each variable and file that the configuration names must be in the pod. */}}
{{- define "tokenweir.checkReferences" -}}
{{- $references := list -}}
{{- $paths := pick (.config.tls | default dict) "certificate" "key" "trust" | values -}}
{{- with (.config.jwt | default dict).jwks -}}
{{- if not (contains "://" (toString .)) -}}
{{- $paths = append $paths (trimPrefix "file:" (toString .)) -}}
{{- end -}}
{{- end -}}
{{- range .config.pools -}}
{{- $references = append $references .api_key -}}
{{- $paths = append $paths .generation_config -}}
{{- $paths = append $paths (.expect | default dict).weights -}}
{{- end -}}
{{- $secrets := regexFindAll `"secrets":\[[^]]*|"password":"[^"]*` (pick .config "keys" "share" | toJson) -1 | join `"` -}}
{{- range regexFindAll `"(env|file):[^"]+` $secrets -1 -}}
{{- $references = append $references (trimPrefix `"` .) -}}
{{- end -}}

{{- $variables := list -}}
{{- range .values.env -}}
{{- $variables = append $variables .name -}}
{{- end -}}
{{- range compact $references | toStrings -}}
{{- if hasPrefix "file:" . -}}
{{- $paths = append $paths (trimPrefix "file:" .) -}}
{{- else if and (hasPrefix "env:" .) (not $.values.envFrom) (not (has (trimPrefix "env:" .) $variables)) -}}
{{- fail (printf "config names %s, which the pod does not have; add it to env or envFrom" .) -}}
{{- end -}}
{{- end -}}

{{- range compact $paths | toStrings -}}
{{- if hasPrefix "/secrets/" . -}}
{{- if not (has (dir . | base) $.values.secrets) -}}
{{- fail (printf "config names %s, which the pod does not have; a Secret that is listed in secrets gives /secrets/NAME/KEY" .) -}}
{{- end -}}
{{- else if and (not (isAbs .)) (not (hasKey $.values.files (clean .))) -}}
{{- fail (printf "config names the file %s, which the pod does not have; add it to files, or use /secrets/NAME/KEY" .) -}}
{{- end -}}
{{- end -}}
{{- end -}}
