"""How fast and how lean hierloss is beside its rivals. Run `python -m benchmarks.speed`."""
