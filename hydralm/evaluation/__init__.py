"""Benchmarks for a trained model: lm-evaluation-harness, and a needle in a haystack."""
