"""Real parts for tests, benchmarks and chaos runs: processes, sockets and a plain reader of SSE."""
