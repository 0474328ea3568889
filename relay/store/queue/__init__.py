"""Prompts on their way to a pool's workers."""
