apiVersion: v2
name: tokenweir
description: A gateway for vLLM and SGLang that enforces and records the sampling parameters that really run
type: application
version: 0.1.0
appVersion: 0.1.0
# For the disruption budget's unhealthyPodEvictionPolicy.
kubeVersion: ">=1.27.0-0"
keywords: [llm, gateway, vllm, sglang]
