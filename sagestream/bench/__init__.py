"""The load test behind `sagestream bench`. Not a public API."""
