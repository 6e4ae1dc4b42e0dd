"""A run with its tensors."""

import copy
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ..data.catalog import require_one_meaning
from ..diagnostics import ArchError, error
from ..ir import Network
from ..runs.folder import BEST, LOCK, WEIGHTS, RunFolder, require_location
from ..runtime import build
from ..support.files import replacing
from .units import to_own_units

# A lock may not reach the other machines of a cluster, so a save also counts as live for this long.
STALE_SECONDS = 60


def _unshared(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses channels-last tensors, and tied weights."""
    found, seen = {}, set()
    for key, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        found[key] = tensor.clone() if address in seen else tensor
        seen.add(address)
    return found


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    try:
        with replacing(path) as scratch:
            save_file(_unshared(tensors), scratch, metadata)
    except (OSError, SafetensorError) as problem:
        hint = "the file from before, if any, is whole; free some space and use --resume"
        raise error("file", f"can't write {path}: {problem}", hint=hint) from None


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (OSError, SafetensorError) as problem:
        raise error("weights", f"can't read {path}: {problem}") from None


@contextmanager
def locked(folder: Path, waits: bool = False) -> Iterator[None]:
    """Only one process at a time trains into a folder."""
    try:
        held = FileLock(folder / LOCK).acquire(timeout=-1 if waits else 0)
    except Timeout:
        raise error("run", f"another process is training {folder}") from None
    with held:
        yield


class Run(RunFolder):
    # What a run of a Python module, or with a Python loss, can't store. The caller gives them again.
    module: nn.Module | None = None
    loss: Callable[[Any, Any], Tensor] | None = None

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Self:
        run = super().open(folder)
        run.clear_killed_saves()
        return run

    def clear_killed_saves(self) -> None:
        """Their scratch files are as large as a checkpoint, and the run may never be resumed."""
        with suppress(ArchError, OSError):  # it may be in use, or read-only
            # Ours, and those that safetensors makes beside them. Other files are written without the lock.
            found = [*self.folder.glob(".*.safetensors.*.tmp"), *self.folder.glob(".tmp??????")]
            if found and time.time() - max(path.stat().st_mtime for path in found) > STALE_SECONDS:
                with locked(self.folder):
                    for path in found:
                        path.unlink()

    def data_arguments(self, data: Any, data_dir: Any) -> tuple[Any, Any, tuple[str, ...], str, tuple[str, ...]]:
        """What opens the data set that the user names, or else the run's own."""
        record = self.record
        if data is None and record.data is None:
            raise error("data", f"{self.folder} was trained on torch Datasets, so the data must be given again")
        require_one_meaning(data, data_dir)
        place = record.data if data is None else data
        return place, data_dir or record.data_dir, record.recipe.splits, record.task, record.recipe.targets

    def weights(self, best: bool = False) -> dict[str, Tensor]:
        path = self.folder / (BEST if best else WEIGHTS)
        if not path.exists():
            hint = "the best are chosen on validation data: train with --set train.validation=10%" if best else None
            raise error(
                "run", f"{self.folder} has no {path.name}", hint=hint or f"train it with --resume {self.folder}"
            )
        return load_tensors(path)[0]

    def trained(self, network: Network | None = None, best: bool = False) -> nn.Module:
        """The network with its weights, in eval mode."""
        model = copy.deepcopy(self.module) if self.module is not None else build(network or self.program().network)
        self.load_into(model, self.weights(best))
        return model.eval()

    def in_own_units(self, model: nn.Module, network: Network | None = None) -> nn.Module:
        """The trained `model`, made to give a regression's values as the data has them."""
        if how := self.record.preprocessing:
            to_own_units(model, network.input_shape.dims if network else how.input, self.record.outputs)
        return model

    def hand_back(self, weights: Mapping[str, Tensor]) -> None:
        """Leave the user's own module, if there is one, as `load` would give a spec's."""
        if self.module is not None:
            self.load_into(self.module, weights)
            self.in_own_units(self.module.eval())

    def load_into(self, model: nn.Module, weights: Mapping[str, Tensor]) -> None:
        try:
            model.load_state_dict(weights)
        except RuntimeError as problem:
            reason = str(problem).splitlines()[1].strip()[:300]
            raise error("weights", f"the weights in {self.folder} don't fit this network: {reason}") from None


def opened(run: Any, module: nn.Module | None = None, loss: Callable[[Any, Any], Tensor] | None = None) -> Run:
    """The run in a folder, with the module and the loss that are given, or else those that `train` left on it."""
    require_location(run)
    found = Run.open(run)
    found.module = getattr(run, "module", None) if module is None else module
    found.loss = getattr(run, "loss", None) if loss is None else loss
    if found.module is not None and not found.record.module:
        raise error("argument", f"{found.folder} has a spec of its own, so it takes no model")
    return found
