"""A session's log and its state."""
