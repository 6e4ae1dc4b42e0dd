"""The variants of a grid, each checked and costed, and the runs that a folder already holds of them."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from functools import cache
from itertools import count, product
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from ...analysis import Report
from ...data.samples import TRAIN, DataSet
from ...data.splits import for_training
from ...diagnostics import ArchError, Diagnostic, error
from ...elaborate import Program, Sources
from ...emit.pytorch import pytorch_source
from ...emit.table import aligned, size_in_bytes
from ...runs import RunFolder, is_run
from ...runs.comparison import Designs
from ...runs.folder import runs_in
from ...training.fitting import Look, Request, fit_classifier, look_at
from ...training.launch import first_model

MAX_RUNS = 10_000
NAME_LENGTH = 100
# The backward pass costs about twice the forward one.
PASSES_A_STEP = 3


class Job(NamedTuple):
    title: str
    request: Request  # `out` is its folder
    exists: bool


class Planned(NamedTuple):
    """One variant, with a job for each seed."""

    program: Program
    values: dict[str, str]
    images: int
    jobs: list[Job]


class Sweep:
    def __init__(
        self,
        base: Request,
        specs: Sequence[str | os.PathLike[str]],
        vary: Mapping[str, Sequence[Any]],
        seeds: int,
        on_cpu: bool,
    ) -> None:
        """`base.out` is the sweep's folder. Raises the errors of every variant together."""
        _require_grid(base, len(specs), vary, seeds)
        self.folder, self.seeds = Path(base.out or ""), range(base.seed, base.seed + seeds)
        self.failures: list[Diagnostic] = []
        self._look: Look = cache(look_at)
        self._designs, self._on_cpu = Designs(), on_cpu
        self._runs: dict[tuple[int, str], list[RunFolder]] = {}
        for run in map(RunFolder.open, runs_in(self.folder)):
            self._runs.setdefault((run.record.seed, run.record.recipe.model_dump_json()), []).append(run)
        self._names = {path.name.lower() for path in self.folder.glob("*")}
        self._seen: set[tuple[str, str]] = set()
        self.variants: list[Planned] = []
        problems: dict[str, Diagnostic] = {}
        # The specs are read once, so that editing one while the sweep runs changes nothing in it.
        for spec, *values in product(map(Sources, specs), *vary.values()):
            varied = dict(zip(vary, values, strict=True))
            try:
                self._add(replace(base, spec=spec, overrides={**base.overrides, **varied}), varied)
            except ArchError as problem:
                for found in problem.diagnostics:
                    if found.code in ("data", "image", "download", "file"):  # every variant would meet it, slowly
                        raise
                    note = f"in the variant {_title(spec, varied)}"
                    problems.setdefault(str(found), found._replace(notes=(*found.notes, note)))
        if problems:
            raise ArchError(*problems.values())

    def _add(self, request: Request, varied: dict[str, Any]) -> None:
        program, data, start_from = fit_classifier(request, self._look)
        first_model(request, program, start_from, self._on_cpu)
        source = pytorch_source(program.network)
        if (identity := (source, program.recipe.model_dump_json())) in self._seen:
            return  # such as depths of 1 and 1.0
        self._seen.add(identity)
        values = {name: str(program.overrides[name]) for name in varied}
        recipe, jobs = program.recipe, []
        whole = self._look(request.data, request.data_dir, recipe.splits)[0]
        for seed in self.seeds:
            own = replace(request, seed=seed)
            # The seed decides which images are held out.
            earlier = self._earlier(own, identity, for_training(whole, recipe, seed) if data.held_out else data)
            if earlier and request.precision == "auto":
                # On a CPU "auto" is timed and may fall the other way, but a variant's seeds must stay alike.
                request = replace(request, precision=earlier.record.precision)
            title = _title(program.sources, {**values, "seed": seed})
            own.out = earlier.folder if earlier else self._new_folder(title)
            jobs.append(Job(title, own, bool(earlier)))
        self.variants.append(Planned(program, values, len(data.splits[TRAIN]), jobs))

    def _earlier(self, request: Request, identity: tuple[str, str], data: DataSet) -> RunFolder | None:
        """A run counts by what it is, not by its name. So a grid can grow, and an edited spec trains again."""
        source, recipe = identity
        matches = [
            run
            for run in self._runs.get((request.seed, recipe), ())
            if (run.record.data_fingerprint, run.record.pretrained, run.record.optimize)
            == (data.fingerprint(), request.pretrained, request.optimize)
            and request.precision in ("auto", run.record.precision)
            and self._designs.of(run).source == source
        ]
        return max(matches, key=RunFolder.is_finished, default=None)

    def _new_folder(self, title: str) -> Path:
        stem = re.sub(r"[^\w.=+-]+", "_", title).strip("._").encode()[:NAME_LENGTH].decode(errors="ignore")
        names = (stem + f"-{number}" * (number > 1) for number in count(1))
        name = next(name for name in names if name.lower() not in self._names)
        self._names.add(name.lower())
        return self.folder / name

    def jobs(self) -> Iterator[Job]:
        """Every variant has its first seed before any has its second, so half a sweep is already a table."""
        return (job for turn in zip(*(variant.jobs for variant in self.variants), strict=True) for job in turn)

    @property
    def runs(self) -> list[Path]:
        """The finished runs of this grid, whatever else its folder holds."""
        folders = (Path(str(job.request.out)) for variant in self.variants for job in variant.jobs)
        return [folder for folder in folders if is_run(folder) and RunFolder.open(folder).is_finished()]

    def waiting(self) -> list[Job]:
        finished = set(self.runs)
        return [job for job in self.jobs() if job.request.out not in finished]

    def __repr__(self) -> str:
        names = list(self.variants[0].values)
        rows = [["network", *names, "Epochs", "Parameters", "MACs", "Memory", "Tera-MACs a run", "Done"]]
        left, waiting = 0.0, {job.request.out for job in self.waiting()}
        for program, values, images, jobs in self.variants:
            report, recipe = Report(program.network), program.recipe
            done = sum(job.request.out not in waiting for job in jobs)
            work = PASSES_A_STEP * report.macs * images * recipe.epochs / 1e12
            left += work * (len(jobs) - done)
            counts = (f"{number:,}" for number in (recipe.epochs, report.parameters, report.macs))
            memory = size_in_bytes(report.memory(recipe.images_at_once()).training)
            rows.append([report.name, *values.values(), *counts, memory, f"{work:,.2f}", f"{done}/{len(jobs)}"])
        runs = len(self.variants) * len(self.seeds)
        total = f"{len(waiting)} of {runs} runs to train in {self.folder}: {left:,.2f} tera-MACs"
        return f"{aligned(rows, range(1 + len(names), len(rows[0])))}\n\n{total}"


def _title(spec: Sources, values: Mapping[str, Any]) -> str:
    return " ".join([Path(spec.main.name).stem, *(f"{name}={value}" for name, value in values.items())])


def _require_grid(base: Request, specs: int, vary: Mapping[str, Sequence[Any]], seeds: int) -> None:
    if not isinstance(base.data, str | os.PathLike):
        raise error("data", "a sweep's data must be a name or a folder, since other processes read it")
    if type(seeds) is not int or seeds < 1:
        raise error("argument", f"seeds must be a whole number above 0, but got {seeds!r}")
    for name, values in vary.items():
        if isinstance(values, str | Mapping) or not (isinstance(values, Sized) and len(values)):
            raise error("argument", f"{name} needs a list of values to vary over, but got {values!r}")
        if name in base.overrides:
            raise error("argument", f"{name} is both varied and set")
    if not 0 < (runs := specs * seeds * prod(map(len, vary.values()))) <= MAX_RUNS:
        raise error("limit", f"this grid has {runs:,} runs, and a sweep takes 1 to {MAX_RUNS:,}")
    if (folder := Path(base.out or "")).is_file() or is_run(folder):
        raise error("run", f"{folder} is a {'file' if folder.is_file() else 'run'}, not a folder for a sweep's runs")
