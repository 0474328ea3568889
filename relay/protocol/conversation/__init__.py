"""Frames as a conversation."""
