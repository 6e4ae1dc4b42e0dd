"""Sweeps, their tables and plots, and the rank of feature maps."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..runs import is_run
from ..runs.folder import require_location
from .networks import Location, program_and_model, several
from .training import request_for

if TYPE_CHECKING:
    from ..experiments.compare import Comparison
    from ..experiments.sweeps.plan import Sweep
    from ..probes.ranks import Ranks
    from ..runs import RunFolder

RANK_IMAGES, RANK_TOLERANCE = 64, 1e-5
RANK_BATCH = 8  # every measured output of a batch is held at once


def sweep(
    specs: Location | Sequence[Location],
    /,
    data: Location,
    *,
    vary: Mapping[str, Sequence[Any]] | None = None,
    seeds: int = 1,
    out: Location | None = None,
    dry_run: bool = False,
    device: str | Sequence[str] = (),
    set: Mapping[str, Any] | None = None,
    **options: Any,
) -> "Sweep":
    """Train each combination of the values in `vary` with each seed, unless `out` already holds that run.

    The other options are those of `train`. The result has `runs` and `failures`, and prints as the plan.
    """
    from ..experiments.sweeps.dispatch import train_all
    from ..experiments.sweeps.plan import Sweep
    from ..training.hardware import device_named, every_device
    from ..training.progress import Display

    specs = several(specs)
    for spec in specs:
        require_location(spec)
    first = specs[0] if specs else ""
    base = request_for(first, data, set, {**options, "out": out or Path("runs", f"{Path(first).stem}-sweep")})
    devices = [str(device_named(name)) for name in several(device or ())] or every_device()
    planned = Sweep(base, specs, vary or {}, seeds, on_cpu="cpu" in devices)
    if not dry_run:
        train_all(planned, devices, Display(not base.quiet))
    return planned


def compare(runs: Location | Iterable[Location], /) -> "Comparison":
    """The finished runs among these, and in these folders, averaged over seeds. It imports no torch."""
    from ..experiments.compare import Comparison
    from ..runs.comparison import open_runs

    return Comparison(open_runs(several(runs)))


def plot(
    runs: Location | Iterable[Location], output: Location, /, *, x: str = "epoch", y: str | None = None
) -> "list[RunFolder]":
    """Draw learning curves, or a result against parameters, macs, seconds or a setting.

    Returns the runs that had not come far enough to be drawn.
    """
    from ..experiments import plot as plotting
    from ..runs.comparison import open_runs

    return plotting.plot(open_runs(several(runs)), output, x, y)


def rank(
    spec: Location,
    /,
    data: Any = None,
    *,
    at: str | Sequence[str] = "concat",
    images: int = RANK_IMAGES,
    tolerance: float = RANK_TOLERANCE,
    data_dir: Any = None,
    split: str | None = None,
    set: Mapping[str, Any] | None = None,
    network: str | None = None,
) -> "Ranks":
    """How many dimensions the feature maps span at the steps `at`, in a run or in an untrained spec."""
    from ..probes.features import find_steps
    from ..probes.ranks import Ranks
    from ..training import inference
    from ..training.run import Run

    if is_run(spec):
        program, model = program_and_model(spec, set or {}, network)
        run = Run.open(spec)
        samples = inference.split_of(run, data, data_dir, split)[1].some(images)
        shape = program.network.input_shape.dims
        samples, preprocessing = inference.of_one_size(samples, inference.preprocessing_of(run), shape)
    else:
        request = request_for(spec, data, set, {"network": network, "data_dir": data_dir})
        program, model, samples, preprocessing = inference.untrained(request, split, images)
    steps = find_steps(program.network, several(at))
    inputs = (x for x, _ in inference.prepared(samples, preprocessing, RANK_BATCH))
    return Ranks(model, program.network, steps, inputs, tolerance)
