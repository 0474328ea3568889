"""Reaching Redis: addresses, primaries, connections, channels, keys and scripts."""
