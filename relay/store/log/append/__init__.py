"""Changing a session."""
