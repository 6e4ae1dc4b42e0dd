"""Files, the garbage collector and optional imports. Nothing here imports torch."""
