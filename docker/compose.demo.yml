# The gateway before two mock engines, with traffic, Prometheus and Grafana. It needs no GPU.
#
#   docker compose -f docker/compose.demo.yml up --build
#
# Clients: http://127.0.0.1:8080/v1    Dashboard: http://127.0.0.1:3000
name: tokenweir-demo

include:
  - monitoring/compose.yml

x-tokenweir: &tokenweir
  build:
    context: ..
    dockerfile: docker/Dockerfile
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  gateway:
    <<: *tokenweir
    command: [serve, --watch, --config, /etc/tokenweir/gateway.toml]
    ports: ["127.0.0.1:8080:8080"]
    volumes:
      # The folder: a mounted file would not follow an editor that replaces it.
      - ./demo:/etc/tokenweir:ro
      - audit:/home/nonroot
    # Above the gateway's drain of 25 s.
    stop_grace_period: 40s
    depends_on: [engine-1, engine-2]

  engine-1: &engine
    <<: *tokenweir
    command: [mock-engine, --listen, "0.0.0.0:8000", --model, Qwen/Qwen3-32B, --token-ms, "10"]

  engine-2: *engine

  traffic:
    image: curlimages/curl:8.14.1
    entrypoint: [sh, /demo/traffic.sh, "http://gateway:8080"]
    volumes: ["./demo:/demo:ro"]
    # As process 1, the shell would ignore SIGTERM.
    init: true
    depends_on: [gateway]

volumes:
  audit:
