"""IR to a PyTorch file that a person would keep.

`structure` decides which steps become modules, and gives each use of a block its members and its statements. `classes`
then writes one class for all the uses of a block: `templates` lays them over one another, `parameters` names what
differs, and `constructor` and `forward` write the two methods.
"""

from .file import helpers_for, pytorch_source

__all__ = ["helpers_for", "pytorch_source"]
