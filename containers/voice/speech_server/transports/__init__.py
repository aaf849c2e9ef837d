"""The three ways in. Each is a thin adapter over a Stream."""
