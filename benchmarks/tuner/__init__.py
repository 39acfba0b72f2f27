"""Checks of `cisternfs tune` itself: `python -m benchmarks.tuner --help`, and docs/tuning.md."""
