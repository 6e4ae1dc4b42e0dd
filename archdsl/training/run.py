"""A run with its tensors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ..diagnostics import error
from ..ir import Network
from ..runs.folder import BEST, LOCK, WEIGHTS, RunFolder
from ..runtime import build
from ..support.files import replacing


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    try:
        with replacing(path) as scratch:
            save_file({key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}, scratch, metadata)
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
    def weights(self, best: bool = False) -> dict[str, Tensor]:
        path = self.folder / (BEST if best else WEIGHTS)
        if not path.exists():
            hint = "the best are chosen on validation data: train with --set train.validation=10%" if best else None
            raise error(
                "run", f"{self.folder} has no {path.name}", hint=hint or f"train it with --resume {self.folder}"
            )
        return load_tensors(path)[0]

    def trained(self, network: Network, best: bool = False) -> nn.Module:
        """The network with its weights, in eval mode."""
        model = build(network)
        try:
            model.load_state_dict(self.weights(best))
        except RuntimeError as problem:
            reason = str(problem).splitlines()[1].strip()[:300]
            raise error("weights", f"the weights in {self.folder} don't fit this network: {reason}") from None
        return model.eval()
