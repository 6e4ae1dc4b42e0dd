"""Finding and reading spec files."""

import os
from collections.abc import Mapping
from pathlib import Path

from ..diagnostics import Source, error, suggest

MAX_BYTES = 1_000_000
SUFFIX = ".arch"
SAVE_AS_UTF8 = "save it with the UTF-8 encoding, not UTF-16, GBK or a Windows code page"
_PACKAGE = Path(__file__).parent.parent
# A wheel holds the specs inside the package; a checkout has them beside it.
BUNDLED = _PACKAGE / "specs" if (_PACKAGE / "specs").is_dir() else _PACKAGE.parent / "specs"


def bundled_specs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUNDLED.glob(f"*{SUFFIX}"))}


class Sources:
    """Reads a spec and its imports, and remembers them so that a run can keep a copy.

    `links` maps a file's name and the text of one of its imports to the file that it means. Given links,
    which a run stores, replace the usual search. `texts` stand in for what some files hold.
    """

    def __init__(
        self,
        spec: str | os.PathLike[str],
        links: Mapping[tuple[str, str], Path] | None = None,
        texts: Mapping[Path, str] | None = None,
    ) -> None:
        self.links, self.is_stored = dict(links or {}), links is not None
        self.files: dict[Path, Source] = {}
        self.texts = {path.resolve(): text for path, text in (texts or {}).items()}
        is_given = Path(spec).resolve() in self.texts
        self.main = self._read(Path(spec) if is_given else _locate(Path(spec), Path(spec).expanduser()))

    def imported(self, importer: Source, name: str) -> Source:
        key = (importer.name, name)
        if key not in self.links:
            self.links[key] = _locate(Path(name), Path(importer.name).parent / name)
        return self._read(self.links[key])

    def _read(self, path: Path) -> Source:
        key = path.resolve()
        if key not in self.files:
            self.files[key] = Source(str(path), self.texts[key] if key in self.texts else _text_of(path))
        return self.files[key]


def _locate(name: Path, local: Path) -> Path:
    """The file at `local`, or else the bundled spec called `name`."""
    candidates = [local, Path(f"{local}{SUFFIX}")]
    if len(name.parts) == 1:
        candidates += [BUNDLED / name, BUNDLED / f"{name}{SUFFIX}"]
    for candidate in candidates:
        if os.path.isfile(candidate):
            return candidate
    if os.path.isdir(local):
        raise error("file", f"{str(name)!r} is a folder, not a spec")
    beside = local.parent.glob(f"*{SUFFIX}") if os.path.isdir(local.parent) else ()
    bundled = [path.name if name.suffix else stem for stem, path in bundled_specs().items()]
    hint = suggest(str(name), [*(str(name.with_name(path.name)) for path in beside), *bundled])
    raise error("file", f"there is no spec {str(name)!r}", hint=hint)


def _text_of(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise error("limit", f"{path} is larger than the limit of {MAX_BYTES:,} bytes for a spec")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as problem:
        line = problem.object.count(b"\n", 0, problem.start) + 1
        raise error("encoding", f"{path} is not UTF-8 text, from line {line} on", hint=SAVE_AS_UTF8) from None
    except OSError as problem:
        raise error("file", f"can't read {path}: {problem.strerror}") from None
    if "\0" in text:
        raise error("encoding", f"{path} has zero bytes in it, as UTF-16 does", hint=SAVE_AS_UTF8)
    return text
