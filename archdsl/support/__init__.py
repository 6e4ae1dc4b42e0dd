"""Files, downloads, the garbage collector, optional imports and finding repeats. Nothing here imports torch."""
