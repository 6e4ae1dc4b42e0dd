"""Sweeps, their tables and plots, and benchmarks."""
