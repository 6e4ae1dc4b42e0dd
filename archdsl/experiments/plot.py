"""What `plot` draws: the curves of variants, or their results against a cost or a setting."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any

from matplotlib.ticker import EngFormatter, NullFormatter, PercentFormatter

from ..diagnostics import error, suggest
from ..plots.curves import draw_curves
from ..plots.figures import colour_of, drawing, legend_below
from ..runs import RunFolder
from ..runs.comparison import DATA, NETWORK, Variant, variants_of
from ..runs.measures import MEASURES
from .compare import Comparison

COSTS: dict[str, Callable[[Variant], float | None]] = {
    "parameters": lambda variant: variant.design.parameters,
    "macs": lambda variant: variant.design.macs,
    "seconds": lambda variant: variant.seconds,
}
RESULTS = [f"{split}_{quantity}" for quantity in MEASURES for split in ("test", "val", "train")]
LOG_RANGE = 20  # values that span this factor get a logarithmic axis


def plot(runs: Sequence[RunFolder], path: str | PathLike[str], x: str, y: str | None) -> list[RunFolder]:
    """Returns the runs that it left out, as they have not come far enough."""
    if x != "epoch":
        comparison = Comparison(runs)
        _draw_results(comparison.variants, path, x, y)
        return comparison.unfinished
    if y:
        raise error("argument", "learning curves show the loss and the error, so --y needs an --x other than epoch")
    unstarted = [run for run in runs if not run.metrics()]
    if len(unstarted) == len(runs):
        raise error("run", "no run has finished an epoch yet")
    variants = variants_of(run for run in runs if run not in unstarted)
    draw_curves({_name(variant.labels): variant.histories for variant in variants}, path)
    return unstarted


def _name(labels: Mapping[str, str]) -> str:
    return ", ".join(text if name in (NETWORK, DATA) else f"{name} = {text}" for name, text in labels.items() if text)


def _draw_results(variants: list[Variant], path: str | PathLike[str], x: str, y: str | None) -> None:
    known = [name for name in RESULTS if any(variant.result(name) for variant in variants)]
    known.sort(key=lambda name: name.startswith("train"))
    if (y := y or known[0]) not in known:
        raise error("argument", f"these runs have no result {y!r}", hint=suggest(y, known))
    variants = [variant for variant in variants if variant.result(y)]
    places = _places(variants, x)
    along = _sizing_setting(variants, x) if x in COSTS else x
    series: dict[str, list[tuple[Any, Variant]]] = {}
    for place, variant in zip(places, variants, strict=True):
        others = {name: text for name, text in variant.labels.items() if name != along}
        series.setdefault(_name(others), []).append((place, variant))
    is_numeric = type(places[0]) is not str
    with drawing(path, 6.5, 4.2) as figure:
        axes, legend = figure.subplots(), {}
        for index, (name, points) in enumerate(series.items()):
            points.sort(key=lambda point: is_numeric and point[0])
            positions = [place for place, _ in points]
            means, deviations = zip(*(variant.result(y) or () for _, variant in points), strict=True)
            bars = [sd or 0 for sd in deviations] if any(deviations) else None
            legend[name] = axes.errorbar(
                positions, means, bars, fmt="o-" if is_numeric else "o", capsize=3, color=colour_of(index)
            )
            if x in COSTS and along:
                for (place, variant), mean in zip(points, means, strict=True):
                    note = _name({along: variant.labels[along]})
                    axes.annotate(note, (place, mean), (5, 5), textcoords="offset points", fontsize=8)
        if is_numeric and 0 < LOG_RANGE * min(places) <= max(places):
            axes.set_xscale("log")
            axes.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
        if x in COSTS:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        elif is_numeric:
            axes.set_xticks(sorted(set(places)))
        if MEASURES[y.partition("_")[2]].is_share:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set(xlabel=x, ylabel=y.replace("_", " "))
        axes.margins(x=0.2)
        axes.grid()
        legend_below(figure, legend)


def _places(variants: list[Variant], x: str) -> list[Any]:
    """Numbers if every variant has one, and otherwise text."""
    if x in COSTS:
        if None in (costs := list(map(COSTS[x], variants))):
            raise error("argument", f"the {x} of a run of a Python module are not known")
        return costs
    settings = [variant.settings() for variant in variants]
    if not any(x in own for own in settings):
        hint = suggest(x, ["epoch", *COSTS, *variants[0].labels])
        raise error("argument", f"these runs have no setting {x!r}", hint=hint)
    if all(type(own.get(x)) in (int, float) for own in settings):
        return [own[x] for own in settings]
    return [variant.labels.get(x, variant.setting(x)) or "(not set)" for variant in variants]


def _sizing_setting(variants: list[Variant], cost: str) -> str:
    """The label that a line runs along: of those that can change the cost, the one with the most values."""
    names = [
        name
        for name in variants[0].labels
        if name not in (NETWORK, DATA)
        and (cost == "seconds" or any(name in variant.design.arguments for variant in variants))
    ]
    return max(names, key=lambda name: len({variant.labels[name] for variant in variants}), default="")
