"""The elaborated network and its recipe: frozen data with every shape known."""

from .graph import Group, Layer, Merge, Network, Path, Step, layers_of, steps_of, walk
from .shape import Shape

__all__ = ["Group", "Layer", "Merge", "Network", "Path", "Shape", "Step", "layers_of", "steps_of", "walk"]
