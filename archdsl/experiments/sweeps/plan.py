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
from ...data.catalog import place_of
from ...data.samples import TRAIN
from ...data.splits import with_held_out
from ...data.survey import names_digest
from ...diagnostics import ArchError, Diagnostic, error
from ...elaborate import Program, Sources
from ...emit.table import aligned, size_in_bytes
from ...runs import RunFolder, is_run
from ...runs.comparison import Designs
from ...runs.folder import runs_in
from ...runs.identity import identity, network_digest
from ...training.fitting import Look, Plan, look_at, plan_of
from ...training.models import first_model
from ...training.request import Request

MAX_RUNS = 10_000
NAME_LENGTH = 100
# The backward pass costs about twice the forward one.
PASSES_A_STEP = 3
# Left out of the identity by which earlier runs are looked up, and compared one by one.
LOOSE = ("seed", "precision", "digests", "reset")
# Every variant would meet one of these, and slowly, so the first ends the plan.
DATA_ERRORS = ("data", "image", "mask", "download", "file")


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
        self._on_cpu, designs = on_cpu, Designs()
        self._runs: dict[tuple[int, str], list[RunFolder]] = {}
        for run in map(RunFolder.open, runs_in(self.folder)):
            key = run.record.seed, identity(run.record, designs.of(run).digest, LOOSE)
            self._runs.setdefault(key, []).append(run)
        self._names = {path.name.lower() for path in self.folder.glob("*")}
        self._seen: set[str] = set()
        self.variants: list[Planned] = []
        problems: dict[str, Diagnostic] = {}
        # The specs are read once, so that editing one while the sweep runs changes nothing in it.
        for spec, *values in product(map(Sources, specs), *vary.values()):
            varied = dict(zip(vary, values, strict=True))
            try:
                self._add(replace(base, spec=spec, overrides={**base.overrides, **varied}), varied)
            except ArchError as problem:
                for found in problem.diagnostics:
                    if found.code in DATA_ERRORS:
                        raise
                    note = f"in the variant {_title(spec, varied)}"
                    problems.setdefault(str(found), found._replace(notes=(*found.notes, note)))
        if problems:
            raise ArchError(*problems.values())

    def _add(self, request: Request, varied: dict[str, Any]) -> None:
        plan = plan_of(request, self._look)
        first_model(request, plan, self._on_cpu)
        program, network = plan.program, network_digest(plan.program.network)
        if (whole := identity(plan.settings, network)) in self._seen:
            return  # such as depths of 1 and 1.0
        self._seen.add(whole)
        values = {name: str(program.overrides[name]) for name in varied}
        loose, jobs = identity(plan.settings, network, LOOSE), []
        for seed in self.seeds:
            own = replace(request, seed=seed)
            # A run counts by what it is, not by its name. So a grid can grow, and an edited spec trains again.
            matches = [run for run in self._runs.get((seed, loose), ()) if _is_run_of(run, own, plan)]
            earlier = max(matches, key=RunFolder.is_finished, default=None)
            if earlier and request.precision == "auto":
                # On a CPU "auto" is timed and may fall the other way, but a variant's seeds must stay alike.
                request = replace(request, precision=earlier.record.precision)
            title = _title(program.sources, {**values, "seed": seed})
            own.out = earlier.folder if earlier else self._new_folder(title)
            jobs.append(Job(title, own, bool(earlier)))
        self.variants.append(Planned(program, values, len(plan.data.splits[TRAIN]), jobs))

    def _new_folder(self, title: str) -> Path:
        stem = re.sub(r"[^\w.=+-]+", "_", title).strip("._").encode()[:NAME_LENGTH].decode(errors="ignore")
        names = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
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


def _is_run_of(run: RunFolder, request: Request, plan: Plan) -> bool:
    record, settings = run.record, plan.settings
    if request.precision not in ("auto", record.precision):
        return False
    if record.format > 1:
        return (record.digests, record.reset) == (settings.digests, settings.reset)
    # Format 1 knows only its images' names, which another data set may share, so their place must be the same too.
    if record.data != place_of(request.data, plan.whole):
        return False
    try:
        return names_digest(with_held_out(plan.whole, record.recipe, run.held_out())) == record.digests["names"]
    except ArchError:  # an image that it held out is gone
        return False


def _title(spec: Sources, values: Mapping[str, Any]) -> str:
    return " ".join([Path(spec.main.name).stem, *(f"{name}={value}" for name, value in values.items())])


def _require_grid(base: Request, specs: int, vary: Mapping[str, Sequence[Any]], seeds: int) -> None:
    if not isinstance(base.data, str | os.PathLike):
        raise error("data", "a sweep's data must be a name or a folder, since other processes read it")
    if base.loss or base.on_epoch:
        raise error("argument", "a sweep trains in other processes, so it takes no Python function")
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
