"""Speed and memory, beside Nchan and a hand-written baseline. docs/reference/performance.md explains the method."""
