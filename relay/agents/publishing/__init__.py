"""Frames on their way into a log, each once and in order."""
