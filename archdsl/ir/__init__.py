"""The elaborated network and its recipe: frozen data with every shape known."""

from .graph import MAIN, Group, Layer, Merge, Network, Output, Path, Step, layers_of, steps_of, unused_layers, walk
from .shape import Shape, dims_text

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
    "dims_text",
    "layers_of",
    "steps_of",
    "unused_layers",
    "walk",
]
