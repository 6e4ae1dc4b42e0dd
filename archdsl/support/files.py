"""Where archdsl keeps things, and how it writes them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

PLOT_FORMATS = ("png", "svg", "pdf")


def cache_folder(name: str) -> Path:
    """A folder for things that can be made again. It is not there if the cache is read-only."""
    folder = Path(os.environ.get("ARCHDSL_CACHE") or user_cache_path("archdsl")) / name
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only once it is whole and on disk."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        scratch.touch()
        mode = (path if path.exists() else scratch).stat().st_mode
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.chmod(mode)  # a library may have put a private file of its own in the scratch file's place
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def remove_scratch_files(folder: Path) -> None:
    """Those that killed writes left: ours, and the ones that safetensors makes beside them."""
    for leftover in {*folder.glob(".*.tmp"), *folder.glob(".tmp??????")}:
        leftover.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
