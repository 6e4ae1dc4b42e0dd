"""The data sets that torchvision downloads and reads."""

from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from ..diagnostics import error
from ..support.extras import require
from ..support.sockets import timing_out
from .samples import TEST, TRAIN, DataSet, Samples

READERS = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "svhn": "SVHN",
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
}


def _files(reader: Any, split: str, folder: Path) -> str:
    """Which file to put where."""
    if hasattr(reader, "split_list"):
        return f"{reader.split_list[split][0]} in {folder}"
    if hasattr(reader, "resources"):
        urls = ", ".join(reader.mirrors[-1] + name for name, _ in reader.resources)
        return f"{urls} in {folder / reader.__name__ / 'raw'}"
    return f"{reader.url} in {folder}"


def _open(name: str, split: str, folder: Path) -> Any:
    from torchvision import datasets

    reader = getattr(datasets, READERS[name])
    which = {"split": split} if name == "svhn" else {"train": split == TRAIN}
    try:
        return reader(folder, **which)
    except RuntimeError:
        pass  # absent, or cut short
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".download.lock"), timing_out():
            return reader(folder, download=True, **which)
    except (OSError, RuntimeError) as problem:
        reason = str(problem).strip().splitlines()[-1]
        raise error(
            "download", f"can't download {name}: {reason}", hint=f"put {_files(reader, split, folder)}"
        ) from None


def read_official(name: str, folder: Path, wanted: tuple[str, ...]) -> DataSet:
    if name == "svhn":
        require("scipy", "svhn", "reading SVHN")
    splits = {}
    for split in (TRAIN, TEST, *["extra"] * (name == "svhn" and "extra" in wanted)):
        found = _open(name, split, folder)
        if name == "svhn":
            images, labels = found.data.transpose(0, 2, 3, 1), found.labels
        else:
            images, labels = np.asarray(found.data), found.targets
        images = np.ascontiguousarray(images[..., None] if images.ndim == 3 else images)
        splits[split] = Samples(images, np.asarray(labels).astype(np.int64))
    return DataSet(name, list(getattr(found, "classes", "0123456789")), splits)
