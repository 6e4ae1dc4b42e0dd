"""What the user asks `train` for."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..diagnostics import error
from ..elaborate import Sources
from ..runs.folder import require_location
from ..support.extras import require
from ..tasks.base import LossFunction
from .hardware import precision_named
from .pretrained import by_label

# These fields are not copied into the run's settings. Any other is, so a new one can't be left out of its identity.
WITHOUT_EFFECT = frozenset({"data_dir", "out", "device", "tensorboard", "quiet", "on_epoch"})
KNOWN_BY_CONTENT = frozenset({"spec", "overrides", "network", "data", "pretrained", "loss"})


@dataclass
class Request:
    spec: str | os.PathLike[str] | Sources | nn.Module
    data: Any
    overrides: Mapping[str, Any] = field(default_factory=dict)
    network: str | None = None
    data_dir: str | os.PathLike[str] | None = None
    out: str | os.PathLike[str] | None = None
    seed: int = 0
    device: str | None = None
    precision: str = "auto"
    optimize: bool = True
    pretrained: Any = None  # a source, a list of them that may start with LABEL=, or a dict of them by label
    reset: Sequence[str] = ()
    loss: LossFunction | None = None
    on_epoch: Callable[[dict[str, float]], object] | None = None
    tensorboard: bool = False
    quiet: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.spec, Sources | nn.Module):
            require_location(self.spec)
        self.precision, self.pretrained = precision_named(self.precision), by_label(self.pretrained)
        self.reset = (self.reset,) if isinstance(self.reset, str) else tuple(self.reset)
        if type(self.seed) is not int or not 0 <= self.seed < 2**63:
            raise error("argument", f"the seed must be a whole number of 0 or more, but got {self.seed!r}")
        if not (self.loss is None or callable(self.loss)):
            hint = "choose one of the task's own losses in the recipe, as in set={'train.loss': 'focal'}"
            raise error("argument", f"loss must be a function of outputs and targets, not {self.loss!r}", hint=hint)
        if not (self.on_epoch is None or callable(self.on_epoch)):
            raise error("argument", f"on_epoch must be a function of an epoch's metrics, not {self.on_epoch!r}")
        if self.tensorboard:
            require("tensorboard", "tensorboard", "TensorBoard")

    @property
    def module(self) -> nn.Module | None:
        return self.spec if isinstance(self.spec, nn.Module) else None

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in WITHOUT_EFFECT | KNOWN_BY_CONTENT}
