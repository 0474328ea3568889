"""Speed and memory, beside Nchan and a hand-written baseline. docs/performance.md explains the method."""
