"""Benchmarks of safetrain beside its peers. `python -m benchmarks` runs them all."""
