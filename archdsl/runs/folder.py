"""The run folder, whose format docs/runs.md describes. Reading one unpickles nothing."""

import json
import os
import platform
import shutil
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from ..diagnostics import ArchError, error
from ..elaborate import Expression, Program, Sources, elaborate
from ..elaborate.program import RECIPE_PREFIX
from ..support.files import replacing, write_text
from .record import FORMAT, Record, migrated

RECORD, METRICS, HELD_OUT, LOCK = "run.json", "metrics.jsonl", "held_out.json", ".lock"
WEIGHTS, BEST, CHECKPOINT = "weights.safetensors", "best.safetensors", "checkpoint.safetensors"
MANIFEST, UNREADABLE = "samples.bin", "unreadable.json"
IN_EVERY_EPOCH = frozenset({"epoch", "step", "train_loss", "seconds"})
STOPPED_EARLY = "stopped_early"


def require_location(given: object) -> None:
    if not isinstance(given, str | os.PathLike):
        is_module = hasattr(given, "state_dict")
        hint = (
            "archdsl.from_module makes a spec of a module, and archdsl.train takes one as it is" if is_module else None
        )
        raise error(
            "argument", f"this takes the name or path of a spec or run, not a {type(given).__name__}", hint=hint
        )


def is_run(path: str | os.PathLike[str]) -> bool:
    require_location(path)
    return os.path.isfile(Path(path, RECORD))


def runs_in(folder: Path) -> Iterator[Path]:
    """`folder` if it is a run, and otherwise the runs at any depth in it."""
    for parent, children, files in os.walk(folder):
        children[:] = [] if RECORD in files else sorted(name for name in children if not name.startswith("."))
        # A link to a run counts, but no other is followed, as it might lead back up.
        links = (Path(parent, name) for name in children if os.path.islink(Path(parent, name)))
        yield from filter(is_run, [Path(parent), *links])


def require_free(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        hint = f"carry on with --resume {folder}, or choose another --out" if is_run(folder) else None
        raise error("run", f"{folder} already exists, and a run never overwrites anything", hint=hint)


def stored_specs(program: Program) -> tuple[dict[str, str], dict[str, Any]]:
    """The text of each spec by its place in a run, and the fields of the record that describe them."""
    from importlib.metadata import version

    places: dict[Path, str] = {}
    for path in program.sources.files:
        options = (f"spec/{number}/{path.name}" if number > 1 else f"spec/{path.name}" for number in count(1))
        places[path] = next(place for place in options if place.lower() not in map(str.lower, places.values()))
    links = program.sources.links.items()
    fields = {
        "spec": places[Path(program.sources.main.name).resolve()],
        "imports": [(places[Path(file).resolve()], text, places[target.resolve()]) for (file, text), target in links],
        "network": program.network.name,
        "overrides": {name: str(text) for name, text in program.overrides.items()},
        "versions": {"python": platform.python_version(), **{name: version(name) for name in ("archdsl", "torch")}},
    }
    return {places[path]: source.text for path, source in program.sources.files.items()}, fields


class RunFolder:
    def __init__(self, folder: Path, record: Record) -> None:
        self.folder, self.record = folder, record

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def __fspath__(self) -> str:
        return str(self.folder)

    @classmethod
    def create(cls, folder: Path | None, record: Record, files: Mapping[str, str | bytes]) -> Self:
        """Make the folder, whole or not at all. With no `folder`, take the first free runs/NAME-NUMBER."""
        if folder is None:
            names = (Path("runs", f"{Path(record.spec).stem}-{number}") for number in count(1))
            folder = next(name for name in names if _claim(name))
        require_free(folder)
        draft = folder.resolve().with_name(f".{folder.resolve().name}.{os.getpid()}.tmp")
        # An empty folder that is already there may be a mount point, or someone's working directory.
        target = folder if folder.exists() else draft
        try:
            cls(target, record).write(files)
            if target is draft:
                draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return cls(folder, record)

    def write(self, files: Mapping[str, str | bytes]) -> None:
        """These files, and last of all the record."""
        for name, content in {**files, RECORD: self.record.model_dump_json(indent=2)}.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            with replacing(self.folder / name) as scratch:
                scratch.write_bytes(content.encode() if isinstance(content, str) else content)

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Self:
        path = Path(folder, RECORD)
        if not is_run(folder):
            raise error("run", f"{os.fspath(folder)} is not a run folder: it has no {RECORD}")
        try:
            fields = json.loads(path.read_text(encoding="utf-8-sig"))
            if fields["format"] > FORMAT:
                message = f"{path} has format {fields['format']}, and this archdsl reads up to {FORMAT}"
                raise error("run", message, hint="upgrade archdsl")
            return cls(Path(folder), Record.model_validate(migrated(fields)))
        except (ValueError, KeyError, TypeError) as problem:
            raise _damaged(path, problem) from None

    def program(self, overrides: Mapping[str, Any] | None = None) -> Program:
        if self.record.module:
            hint = "build the module, and give it the weights in its weights.safetensors"
            raise error(
                "run", f"{self.folder} trained a Python {self.record.network}, and holds no spec of it", hint=hint
            )
        record = self.record
        links = {(str(self.folder / file), text): self.folder / target for file, text, target in record.imports}
        stored = {name: Expression(text) for name, text in self.parameters().items()}
        implied = {"input": record.input} | ({"classes": len(record.classes)} if record.classes else {})
        program = elaborate(
            Sources(self.folder / record.spec, links), stored | dict(overrides or {}), record.network, implied
        )
        return program._replace(recipe=record.recipe)

    def parameters(self) -> dict[str, str]:
        """What the user set in the network, and not in its recipe."""
        return {name: text for name, text in self.record.overrides.items() if not name.startswith(RECIPE_PREFIX)}

    def held_out(self) -> dict[str, list[str]]:
        try:
            return TypeAdapter(dict[str, list[str]]).validate_python(json.loads(self._text(HELD_OUT)))
        except ValueError as problem:
            raise _damaged(self.folder / HELD_OUT, problem) from None

    def metrics(self) -> list[dict[str, float]]:
        """A dict for each epoch so far."""
        if not (self.folder / METRICS).exists():
            return []
        try:
            history = [json.loads(line) for line in self._text(METRICS).splitlines() if line.strip()]
            for number, epoch in enumerate(history, 1):
                if not (type(epoch) is dict and all(type(epoch.get(key)) in (int, float) for key in IN_EVERY_EPOCH)):
                    raise ValueError(f"line {number} lacks one of {', '.join(sorted(IN_EVERY_EPOCH))}")
        except ValueError as problem:
            raise _damaged(self.folder / METRICS, problem) from None
        return history

    def write_metrics(self, history: list[dict[str, float]]) -> None:
        write_text(self.folder / METRICS, "".join(f"{json.dumps(epoch)}\n" for epoch in history))

    def is_finished(self) -> bool:
        """Whether the last epoch's weights are saved. The checkpoint may have been deleted since, to save space."""
        from safetensors import SafetensorError, safe_open

        history, checkpoint = self.metrics(), self.folder / CHECKPOINT
        if len(history) < self.record.recipe.epochs and not (history and history[-1].get(STOPPED_EARLY)):
            return False
        if not checkpoint.exists():
            return len(history) > 1 or (self.folder / WEIGHTS).exists()
        try:
            with safe_open(checkpoint, "numpy") as file:
                return json.loads(file.metadata()["state"])["step"] == history[-1]["step"]
        except SafetensorError as problem:
            raise _damaged(checkpoint, problem) from None

    def _text(self, name: str) -> str:
        return (self.folder / name).read_text(encoding="utf-8-sig")


def program_of(spec: str | os.PathLike[str] | Sources, overrides: Mapping[str, Any], network: str | None) -> Program:
    """The network of a spec, or of a run."""
    if isinstance(spec, Sources) or not is_run(spec):
        return elaborate(spec, overrides, network)
    if network:
        raise error("argument", "a run holds one network, so none can be chosen")
    return RunFolder.open(spec).program(overrides)


def _damaged(path: Path, problem: Exception) -> ArchError:
    first = problem.errors()[0] if isinstance(problem, ValidationError) else None
    reason = f"{'.'.join(map(str, first['loc']))}: {first['msg']}" if first else problem
    return error("run", f"{path} is damaged: {reason}")


def _claim(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        return False
    return True
