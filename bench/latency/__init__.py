"""`contrafuse-bench latency` and `throughput`: the engine and its peers, in turns, on equal work."""
