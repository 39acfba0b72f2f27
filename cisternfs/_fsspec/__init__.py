"""The fsspec classes: thin objects over a shared engine."""
