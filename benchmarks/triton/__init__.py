"""The Triton endpoint's benchmark: `python -m benchmarks.triton --help`."""
