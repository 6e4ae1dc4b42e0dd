"""Sweeps, their tables and plots, reports of runs, and benchmarks."""
