# The gateway before a real vLLM, with Prometheus and Grafana. It needs an NVIDIA GPU and its
# container toolkit.
#
#   MODEL=Qwen/Qwen3-8B docker compose -f docker/compose.vllm.yml up --build
#
# Clients: http://127.0.0.1:8080/v1    Dashboard: http://127.0.0.1:3000
name: tokenweir-vllm

include:
  - monitoring/compose.yml

services:
  gateway:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command: [serve, --watch, --config, /etc/tokenweir/gateway.toml]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Give the configuration [keys] before you open this to a network.
    ports: ["127.0.0.1:8080:8080"]
    volumes:
      # The folder: a mounted file would not follow an editor that replaces it.
      - ./vllm:/etc/tokenweir:ro
      - audit:/home/nonroot
    # Above the configuration's drain.
    stop_grace_period: 135s
    restart: unless-stopped
    depends_on: [vllm]

  # It has no published port, since the rules hold only for traffic through the gateway.
  vllm:
    image: vllm/vllm-openai:v0.36.0
    # The flags make it report cached tokens, and let the gateway read its defaults.
    command: ["${MODEL:-Qwen/Qwen3-0.6B}", --enable-prompt-tokens-details, --enable-scale-out]
    environment:
      HF_TOKEN:
      HF_HUB_DISABLE_TELEMETRY: "1"
      VLLM_NO_USAGE_STATS: "1"
    volumes: ["models:/root/.cache/huggingface"]
    shm_size: 8gb
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

volumes:
  audit:
  models:
