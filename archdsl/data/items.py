"""The items of any torch Dataset by the batch, as they are."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import default_collate

from ..diagnostics import error
from .samples import Samples
from .threads import in_order
from .transfer import copied_ahead
from .transforms import Transform
from .visits import Visit, visits_of


def _as_tensor(image: Image.Image) -> Tensor:
    pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels.float()


def _in_float32(tensor: Tensor) -> Tensor:
    """Python's and NumPy's numbers come as float64."""
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def inputs_and_targets(item: Any, names: Sequence[str] | None) -> tuple[tuple[Any, ...], Any]:
    """An item is (inputs, targets), or its inputs and then its targets in one tuple. With no targets, the inputs are.

    `names` are those of a spec's inputs. A module's are not known, so all but the last of a tuple are taken for inputs.
    """
    parts = list(item) if isinstance(item, tuple | list) else [item]
    if isinstance(parts[0], Mapping):
        if absent := [name for name in names or () if name not in parts[0]]:
            raise error("data", f"the Dataset gives the inputs {list(parts[0])}, but the network takes {absent[0]!r}")
        inputs, rest = [parts[0][name] for name in names or parts[0]], parts[1:]
    elif isinstance(parts[0], tuple | list):
        inputs, rest = list(parts[0]), parts[1:]
    else:
        count = len(names) if names else max(1, len(parts) - 1)
        inputs, rest = parts[:count], parts[count:]
    if names and len(inputs) != len(names):
        raise error("data", f"the network takes {len(names)} inputs, but the Dataset gives {len(inputs)}")
    if not all(isinstance(x, Tensor | np.ndarray | Image.Image) for x in inputs):
        raise error("data", "a Dataset's inputs must be tensors, arrays or PIL images")
    inputs = [_as_tensor(x) if isinstance(x, Image.Image) else torch.as_tensor(x) for x in inputs]
    targets = tree_map_only(Image.Image, _as_tensor, rest) or inputs
    return tuple(inputs), targets[0] if len(targets) == 1 else tuple(targets)


class Items:
    def __init__(self, samples: Samples, names: Sequence[str] | None, device: torch.device) -> None:
        self.samples, self.names, self.device = samples, names, device

    def __len__(self) -> int:
        return len(self.samples)

    def _collated(self, visits: list[Visit]) -> Any:
        entries = (visit.item for visit in visits)
        items = [inputs_and_targets(entry.dataset[entry.position], self.names) for entry in entries]
        try:
            inputs, targets = tree_map_only(Tensor, _in_float32, default_collate(items))
        except (RuntimeError, TypeError) as problem:
            raise error("data", f"the Dataset's items can't be stacked into a batch: {problem}") from None
        return tuple(inputs), targets

    def batches(
        self, batches: Sequence[Tensor], seeds: Sequence[Tensor] | None = None, transform: Transform | None = None
    ) -> Iterator[tuple[Any, Any]]:
        visits = visits_of(self.samples, batches, seeds, self.device)
        return copied_ahead(in_order(self._collated, visits), self.device)
