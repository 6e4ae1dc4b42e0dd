"""Gathers runs that differ only in their seed, and finds the settings that tell the groups apart."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from ..analysis import Report
from ..diagnostics import error
from ..elaborate.program import RECIPE_PREFIX
from ..elaborate.values import show
from ..ir import dims_text
from ..ir.frozen import Frozen
from .folder import RunFolder, runs_in
from .identity import identity, network_digest

NETWORK, DATA, EPOCHS = "network", "data", "train.epochs"
OPTIONS = ("pretrained", "reset", "precision", "optimize")
WHOLE = 10_000  # a length at which `show` cuts no setting short

History = list[dict[str, float]]


class Spread(NamedTuple):
    mean: float
    sd: float | None  # the sample standard deviation; None for one seed

    @classmethod
    def over_seeds(cls, values: Iterable[tuple[int, float | None]]) -> "Spread | None":
        """Of each run's seed and value. Runs with one seed are not independent, so they count once."""
        by_seed: dict[int, list[float]] = {}
        for seed, value in values:
            if value is not None:
                by_seed.setdefault(seed, []).append(value)
        means = list(map(fmean, by_seed.values()))
        return cls(fmean(means), stdev(means) if len(means) > 1 else None) if means else None


class Design(NamedTuple):
    """A network, whatever the spec's comments and layout."""

    digest: str
    arguments: dict[str, Any]
    parameters: int
    macs: int | None  # not known of a Python module


class Designs:
    """Elaborates the specs of runs, each only once."""

    def __init__(self) -> None:
        self._known: dict[Any, Design] = {}

    def of(self, run: RunFolder) -> Design:
        record = run.record
        if record.module:
            return Design("", {}, record.module.parameters, None)
        files = sorted({record.spec, *(target for _, _, target in record.imports)})
        texts = tuple((run.folder / file).read_bytes() for file in files)
        key = texts, record.network, *run.parameters().items(), str(record.input), len(record.classes)
        if key not in self._known:
            program = run.program()
            report = Report(program.network)
            self._known[key] = Design(
                network_digest(program.network), program.arguments, report.parameters, report.macs
            )
        return self._known[key]


@dataclass
class Variant:
    """The runs of one network, recipe and data set."""

    design: Design
    runs: list[RunFolder] = field(default_factory=list)
    histories: list[tuple[int, History]] = field(default_factory=list)  # with the seed of each
    labels: dict[str, str] = field(default_factory=dict)  # the settings that tell it from the others

    @property
    def seeds(self) -> list[int]:
        return sorted({run.record.seed for run in self.runs})

    def result(self, measure: str) -> Spread | None:
        """After the last epoch, and never the best, which would let the test split choose."""
        return Spread.over_seeds((seed, measured(history[-1], measure)) for seed, history in self.histories)

    @property
    def seconds(self) -> float:
        return fmean(sum(epoch["seconds"] for epoch in history) for _, history in self.histories)

    def settings(self) -> dict[str, Any]:
        """Everything that a variant can differ in, by the name that `--set` gives it."""
        record = self.runs[0].record
        named = {NETWORK: record.network, DATA: Path(record.data or "dataset").name}
        options = {name: getattr(record, name) for name in OPTIONS}
        return {**self.design.arguments, **_flattened(RECIPE_PREFIX, record.recipe), **options, **named}

    def setting(self, name: str) -> str:
        """As the user wrote it, if they did. It is empty where the variant has no such setting."""
        value = self.settings().get(name, "")
        if type(value) is str:
            return value
        if name == "input" and type(value) is tuple:
            return dims_text(value)
        is_plain = value is None or type(value) in (bool, int, float)
        return (not is_plain and self.runs[0].record.overrides.get(name)) or show(value, 200)


def measured(epoch: dict[str, float], measure: str) -> float | None:
    """A metric, or with a name such as `test_error`, one less the accuracy."""
    if measure.endswith("_error"):
        accuracy = epoch.get(measure.replace("_error", "_accuracy"))
        return None if accuracy is None else 1 - accuracy
    return epoch.get(measure)


def _flattened(prefix: str, part: Frozen) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in part:
        flat |= _flattened(f"{prefix}{name}.", value) if isinstance(value, Frozen) else {}
        flat |= {f"{prefix}{name}": value} if name != "kind" else {}
    return flat


def open_runs(places: Iterable[str | os.PathLike[str]]) -> list[RunFolder]:
    """The runs that are named, and those in the folders that are, each once."""
    found: dict[Path, Path] = {}
    for place in map(Path, places):
        folders = list(runs_in(place))
        if not folders:
            raise error("run", f"{place} holds no run" if place.exists() else f"there is no folder {place}")
        for folder in folders:
            found.setdefault(folder.resolve(), folder)
    return list(map(RunFolder.open, found.values()))


def variants_of(runs: Iterable[RunFolder]) -> list[Variant]:
    designs, found = Designs(), dict[Any, Variant]()
    for run in runs:
        record, design = run.record, designs.of(run)
        key: Any = identity(record, design.digest, without=("seed",))
        if record.format == 1:
            # It knows only its training images' names. Those that are held out change with the seed.
            held_out = {split: len(names) for split, names in run.held_out().items()}
            images = (record.data, *held_out.items()) if held_out else record.digests["names"]
            key = identity(record, design.digest, without=("seed", "digests")), Path(record.data or "").name, images
        variant = found.setdefault(key, Variant(design))
        variant.runs.append(run)
        variant.histories.append((record.seed, run.metrics()))
    variants = list(found.values())
    _label(variants)
    networks = list(dict.fromkeys(variant.labels[NETWORK] for variant in variants))
    return sorted(variants, key=lambda each: (networks.index(each.labels[NETWORK]), *map(_order, each.labels.values())))


def _label(variants: list[Variant]) -> None:
    """First come the settings that users gave and that differ for some network. Others join only to break a tie."""
    values = [{name: show(value, WHOLE) for name, value in variant.settings().items()} for variant in variants]

    def kinds(*names: str) -> int:
        return len({tuple(own.get(name) for name in names) for own in values})

    chosen = [NETWORK, DATA] if kinds(DATA) > 1 else [NETWORK]
    given = [name for variant in variants for run in variant.runs for name in run.record.overrides]
    others = [name for own in values for name in own if name.count(".") < 2]
    for names in ([*given, *OPTIONS], others):
        before = kinds(*chosen)
        chosen += [name for name in dict.fromkeys(names) if kinds(*chosen, name) > before]
    for name in chosen:
        # One spelling for each value: the shortest that any run has.
        texts = sorted(
            ((each.setting(name), own.get(name)) for each, own in zip(variants, values, strict=True)),
            key=lambda pair: -len(pair[0]),
        )
        spellings = {value: text for text, value in texts}
        for variant, own in zip(variants, values, strict=True):
            variant.labels[name] = spellings[own.get(name)]
    if len({tuple(variant.labels.values()) for variant in variants}) < len(variants):  # an edited spec, or other images
        for variant in variants:
            variant.labels["run"] = str(variant.runs[0].folder)


def _order(text: str) -> list[Any]:
    """8 comes before 12, and 0.25 before 0.5."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)", text)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]
