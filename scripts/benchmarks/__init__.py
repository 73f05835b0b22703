"""The cases that scripts/benchmark.py times, one module an op."""
