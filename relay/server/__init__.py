"""The HTTP side: a replica with no state of its own."""
