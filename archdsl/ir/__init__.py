"""The elaborated network and its recipe: frozen data with every shape known."""

from .graph import MAIN, Group, Layer, Merge, Network, Output, Path, Step, layers_of, steps_of, walk
from .shape import Shape

__all__ = [
    "MAIN",
    "Group",
    "Layer",
    "Merge",
    "Network",
    "Output",
    "Path",
    "Shape",
    "Step",
    "layers_of",
    "steps_of",
    "walk",
]
