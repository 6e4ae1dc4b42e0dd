"""IR to a PyTorch file that a person would keep.

`structure` decides which steps become modules, `classes` makes instances that differ only in numbers share a class,
and `printing` lays the result out.
"""

from .file import helpers_for, pytorch_source

__all__ = ["helpers_for", "pytorch_source"]
