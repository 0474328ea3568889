"""`relay worker`: a worker whose turns are run by a stdio ACP agent."""
