"""Webhooks: from the lifecycle stream to a queue in Redis, and from there to the operator's receiver."""
