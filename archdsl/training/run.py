"""The run folder, whose format docs/runs.md describes. Reading one unpickles nothing."""

import json
import os
import platform
import shutil
from collections.abc import Mapping
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ..data.images import Preprocessing
from ..diagnostics import error
from ..elaborate import Expression, Program, Sources, elaborate
from ..files import replacing, write_text
from ..ir.frozen import Frozen
from ..ir.recipe import Recipe
from ..runtime import build

FORMAT = 1
RECORD, METRICS, HELD_OUT = "run.json", "metrics.jsonl", "held_out.json"
WEIGHTS, BEST, CHECKPOINT = "weights.safetensors", "best.safetensors", "checkpoint.safetensors"


class Record(Frozen):
    """Everything that was settled before the first step."""

    format: int = FORMAT
    spec: str  # this and the files in `imports` are relative to the run folder
    imports: tuple[tuple[str, str, str], ...]  # a file, the text of its import, and the file that it means
    network: str
    overrides: dict[str, str]
    recipe: Recipe
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    data: str | None  # None for torch Datasets
    data_dir: str | None
    data_fingerprint: str
    seed: int
    precision: str
    optimize: bool
    pretrained: str | None
    tensorboard: bool
    versions: dict[str, str]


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


def require_free(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        hint = f"carry on with --resume {folder}, or choose another --out" if (folder / RECORD).exists() else None
        raise error("run", f"{folder} already exists, and a run never overwrites anything", hint=hint)


def stored_specs(program: Program) -> tuple[dict[str, str], dict[str, Any]]:
    """The text of each spec by its place in a run, and the fields of the record that describe them."""
    places: dict[Path, str] = {}
    for path in program.sources.files:
        options = (f"spec/{f'{number}/' * (number > 1)}{path.name}" for number in count(1))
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


class Run:
    def __init__(self, folder: Path, record: Record) -> None:
        self.folder, self.record = folder, record

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def __fspath__(self) -> str:
        return str(self.folder)

    @classmethod
    def create(
        cls, folder: Path | None, record: Record, specs: dict[str, str], held_out: dict[str, list[str]]
    ) -> "Run":
        """Make the folder, whole or not at all. With no `folder`, take the first free runs/NAME-NUMBER."""
        if folder is None:
            names = (Path("runs", f"{Path(record.spec).stem}-{number}") for number in count(1))
            folder = next(name for name in names if _claim(name))
        require_free(folder)
        draft = folder.resolve().with_name(f".{folder.resolve().name}.{os.getpid()}.tmp")
        files = {**specs, HELD_OUT: json.dumps(held_out, indent=1), RECORD: record.model_dump_json(indent=2)}
        # An empty folder that is already there may be a mount point, or someone's working directory.
        target = folder if folder.exists() else draft
        try:
            for name, text in files.items():
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                write_text(target / name, text)
            if target is draft:
                draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return cls(folder, record)

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> "Run":
        path = Path(folder, RECORD)
        if not path.is_file():
            raise error("run", f"{os.fspath(folder)} is not a run folder: it has no {RECORD}")
        try:
            fields = json.loads(path.read_text(encoding="utf-8-sig"))
            if fields["format"] > FORMAT:
                message = f"{path} has format {fields['format']}, and this archdsl reads up to {FORMAT}"
                raise error("run", message, hint="upgrade archdsl")
            return cls(Path(folder), Record.model_validate(fields))
        except ValidationError as problem:
            first = problem.errors()[0]
            raise error("run", f"{path} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
        except (ValueError, KeyError, TypeError) as problem:
            raise error("run", f"{path} is damaged: {problem}") from None

    def program(self, overrides: Mapping[str, Any] | None = None) -> Program:
        record = self.record
        links = {(str(self.folder / file), text): self.folder / target for file, text, target in record.imports}
        stored = {name: Expression(text) for name, text in record.overrides.items()}
        implied = {"input": record.preprocessing.input, "classes": len(record.classes)}
        stored = {name: text for name, text in stored.items() if not name.startswith("train.")}
        program = elaborate(
            Sources(self.folder / record.spec, links), stored | dict(overrides or {}), record.network, implied
        )
        return program._replace(recipe=record.recipe)

    def weights(self, best: bool = False) -> dict[str, Tensor]:
        path = self.folder / (BEST if best else WEIGHTS)
        if not path.exists():
            hint = "the best are chosen on validation data: train with --set train.validation=10%" if best else None
            raise error(
                "run", f"{self.folder} has no {path.name}", hint=hint or f"train it with --resume {self.folder}"
            )
        return load_tensors(path)[0]

    def trained(self, overrides: Mapping[str, Any] | None = None, best: bool = False) -> tuple[Program, nn.Module]:
        """The network with its weights, in eval mode."""
        program = self.program(overrides)
        model = build(program.network)
        try:
            model.load_state_dict(self.weights(best))
        except RuntimeError as problem:
            reason = str(problem).splitlines()[1].strip()[:300]
            raise error("weights", f"the weights in {self.folder} don't fit this network: {reason}") from None
        return program, model.eval()

    def held_out(self) -> dict[str, list[str]]:
        return self._json(HELD_OUT, json.loads)

    def metrics(self) -> list[dict[str, float]]:
        """A dict for each epoch so far."""
        if not (self.folder / METRICS).exists():
            return []
        return self._json(METRICS, lambda text: [json.loads(line) for line in text.splitlines() if line.strip()])

    def write_metrics(self, history: list[dict[str, float]]) -> None:
        write_text(self.folder / METRICS, "".join(f"{json.dumps(epoch)}\n" for epoch in history))

    def _json(self, name: str, parse: Any) -> Any:
        try:
            return parse((self.folder / name).read_text(encoding="utf-8-sig"))
        except ValueError as problem:
            raise error("run", f"{self.folder / name} is damaged: {problem}") from None


def _claim(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        return False
    return True
