"""Baselines and benchmarks: `contrafuse-bench`."""
