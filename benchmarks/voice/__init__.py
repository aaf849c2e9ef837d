"""The speech server's benchmarks: `python -m benchmarks.voice --help`."""
