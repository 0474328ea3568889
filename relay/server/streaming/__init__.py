"""From a session's new entries to its readers' sockets."""
