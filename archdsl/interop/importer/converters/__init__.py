"""PyTorch's ATen ops to the language's. Importing these files fills `CONVERTERS`."""

from . import arithmetic, chance, layers, movement, products
from .movement import overwritten

__all__ = ["arithmetic", "chance", "layers", "movement", "overwritten", "products"]
