"""Simulated subjects for the demo, tests and benchmarks. They contain no recorded human data."""
