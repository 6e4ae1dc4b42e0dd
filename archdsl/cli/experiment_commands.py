"""The commands that run many trainings, and measure what came of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..diagnostics import ArchError
from ..support.files import PLOT_FORMATS
from .options import (
    Choices,
    assignments,
    complete_spec,
    data_dir_option,
    file_type,
    format_options,
    json_option,
    spec_options,
    split_option,
    training_options,
)
from .output import echo_json, require_suffix, show
from .startup import load_torch

if TYPE_CHECKING:
    from ..runs import RunFolder

runs_argument = click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=click.Path())


def _grid(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, list[str]]:
    from ..elaborate import Expression
    from ..syntax import split_at_commas

    grid: dict[str, list[str]] = {}
    for text in texts:
        ((name, listed),) = assignments(context, option, (text,)).items()
        if not all(values := split_at_commas(listed)):
            raise click.BadParameter(f"{text!r} has an empty value")
        grid.setdefault(name, []).extend(map(Expression, values))
    return grid


def _say_left_out(runs: Sequence["RunFolder"]) -> None:
    for run in runs:
        click.echo(f"left out {run.folder}, at epoch {len(run.metrics())} of {run.record.recipe.epochs}", err=True)


@click.command(epilog="Example: archdsl sweep expnet --vary unit=FeaPro1,FeaPro2 --seeds 3 --data cifar10")
@click.argument("specs", metavar="SPEC...", nargs=-1, required=True, shell_complete=complete_spec)
@click.option(
    "--vary",
    multiple=True,
    metavar="NAME=A,B",
    callback=_grid,
    help="Values for a parameter, or with train.NAME for the recipe. Repeat it for a grid.",
)
@click.option(
    "--seeds", type=click.IntRange(1), metavar="N", default=1, show_default=True, help="Runs of each, from --seed on."
)
@click.option("--out", metavar="DIR", help="Runs that it already holds are not repeated. [default: runs/SPEC-sweep]")
@click.option("--dry-run", is_flag=True, help="Check and cost every variant, and train none.")
@click.option("--device", multiple=True, metavar="D", help="Repeat it to train several at once. [default: every GPU]")
@training_options
@spec_options
def sweep(specs: tuple[str, ...], choices: Choices, **options: Any) -> None:
    """Train a grid of variants, and compare them. Run it again to carry on."""
    if not options["data"]:
        raise click.UsageError("give --data (try --data shapes)")
    load_torch()
    from .. import api

    try:
        done = api.sweep(specs, set=choices.expressions(), network=choices.network, **options)
    except KeyboardInterrupt:
        click.echo("stopped; the same command carries on from here", err=True)
        raise SystemExit(130) from None
    if options["dry_run"]:
        click.echo(done)
    elif finished := done.runs:
        show(f"{api.compare(finished)}\n", None)
    if done.failures:
        raise ArchError(*done.failures)


@click.command(epilog="Example: archdsl compare runs/expnet-sweep --format latex")
@runs_argument
@format_options
@click.option("-o", "--output", type=file_type, help="Write to this file instead of printing.")
def compare(runs: tuple[str, ...], form: str, output: Path | None) -> None:
    """Tabulate runs, averaged over seeds. RUN may be a folder of runs."""
    from .. import api

    comparison = api.compare(runs)
    _say_left_out(comparison.unfinished)
    show(comparison.text(form) + "\n", output)


@click.command(epilog="Example: archdsl plot runs/expnet-sweep --x parameters -o size.pdf")
@runs_argument
@click.option("-o", "--output", type=file_type, required=True, help="A .png, .svg or .pdf file.")
@click.option("--x", default="epoch", show_default=True, metavar="NAME", help="parameters, macs, seconds or a setting.")
@click.option("--y", metavar="NAME", help="Such as val_error or train_loss. [default: the test split's main figure]")
def plot(runs: tuple[str, ...], output: Path, x: str, y: str | None) -> None:
    """Draw learning curves, or error against a cost or setting."""
    require_suffix(output, PLOT_FORMATS, "-o")
    from .. import api

    _say_left_out(api.plot(runs, output, x=x, y=y))
    click.echo(f"wrote {output}", err=True)


@click.command(epilog="Example: archdsl rank runs/expnet-1 -o rank.png")
@click.argument("spec", metavar="SPEC_OR_RUN", shell_complete=complete_spec)
@click.option("--data", metavar="NAME_OR_PATH", help="The images. [default: a run's own]")
@data_dir_option
@split_option
@click.option("--at", multiple=True, metavar="NAME", help="A path, label, block or op. Repeatable. [default: concat]")
@click.option("--images", type=click.IntRange(1), metavar="N", help="How many to measure on. [default: 64]")
@click.option("--tolerance", type=float, help="The least singular value, as a share of the largest. [default: 1e-5]")
@click.option("-o", "--output", type=file_type, help="Where to draw the plot. [default: NAME-rank.png]")
@json_option
@spec_options
def rank(spec: str, output: Path | None, as_json: bool, choices: Choices, **options: Any) -> None:
    """Measure how many dimensions the feature maps span."""
    require_suffix(output, PLOT_FORMATS, "-o")
    load_torch()
    from .. import api

    given = {name: value for name, value in options.items() if value not in (None, ())}
    ranks = api.rank(spec, set=choices.expressions(), network=choices.network, **given)
    if as_json:
        echo_json(ranks.to_json())
    else:
        click.echo(ranks)
    ranks.plot(output := output or Path(f"{ranks.name}-rank.png"))
    click.echo(f"wrote {output}", err=True)


COMMANDS = (sweep, compare, plot, rank)
