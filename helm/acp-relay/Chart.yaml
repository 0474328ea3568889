apiVersion: v2
name: acp-relay
description: "Resumable streams of AI agent output: ACP frames in Redis, out over SSE"
type: application
# The package, the image and the chart share one version.
version: 0.3.0
appVersion: 0.3.0
annotations:
  # FORMAT in relay/store/redis/keys.py. When it changes, an upgrade stops the old pods first.
  acp-relay/storage-format: "2"
kubeVersion: ">=1.27.0-0"
keywords: [acp, agents, sse, redis]
