"""The commands that train or import a network."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from .bench_command import bench
from .options import (
    Choices,
    complete_spec,
    device_option,
    file_type,
    spec_options,
    training_options,
)
from .output import show
from .startup import load_torch

# All else is settled when a run starts.
RESUME_OPTIONS = ("resume", "data", "data_dir", "device")


@click.command(epilog="Example: archdsl train expnet --data cifar10 --epochs 30")
@click.argument("spec", required=False, shell_complete=complete_spec)
@training_options
@device_option
@click.option("--out", metavar="RUN", help="The run folder to make. [default: runs/SPEC-NUMBER]")
@click.option("--resume", metavar="RUN", help="Carry on exactly where this run stopped.")
@spec_options
def train(spec: str | None, data: str | None, resume: str | None, choices: Choices, **options: Any) -> None:
    """Train a network on classes, masks, tags or numbers, and write a run folder."""
    context = click.get_current_context()
    if resume:
        for parameter in context.command.params:
            name = str(parameter.name)
            if name not in RESUME_OPTIONS and context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
                raise click.UsageError(f"--resume keeps the run's own settings, so it takes no {parameter.opts[0]}")
    elif not (spec and data):
        raise click.UsageError("give a SPEC and --data (try --data shapes), or --resume RUN")
    load_torch()
    from .. import api
    from ..runs.measures import MEASURES, headline
    from ..training.distributed import leads
    from ..training.stopping import Stopped

    try:
        if resume:
            run = api.resume(resume, data, data_dir=options["data_dir"], device=options["device"])
        else:
            run = api.train(str(spec), data, set=choices.expressions(), network=choices.network, **options)
    except Stopped as stop:
        if leads():
            click.echo(stop, err=True)
        raise SystemExit(128 + stop.number) from None
    last = run.metrics()[-1] if leads() else {}
    for split in ("val", "test"):
        if measure := headline(last, split):
            figure = f"{MEASURES[measure].title} {MEASURES[measure].text(last[f'{split}_{measure}'])}"
            click.echo(f"{run.folder}: {split} {figure} after epoch {last['epoch']}")


@click.command("import", epilog="Example: archdsl import torchvision:resnet18 -o resnet18.arch")
@click.argument("source", metavar="MODEL")
@click.option("--input", "input_size", metavar="3x32x32", help="The input's shape. [default: a hub model's own]")
@click.option("-o", "--output", type=file_type, help="Write to this new file instead of printing.")
def import_(source: str, input_size: str | None, output: Path | None) -> None:
    """Turn a PyTorch model into a spec. MODEL is torchvision:NAME, timm:NAME, hf:NAME or FILE.py:NAME.

    Arguments may follow the name, as in 'vit.py:ViT(depth=6)'.
    """
    from ..diagnostics import error
    from ..elaborate.inputs import input_shapes

    if output and output.exists():
        raise error(
            "file", f"{output} already exists, and may have been edited since", hint="remove it, or choose another -o"
        )
    given = input_shapes(input_size) if input_size else None
    load_torch()
    from ..interop.importer import from_module, named_model, network_name

    with redirect_stdout(sys.stderr):  # what the model prints is no part of the spec
        model, usual = named_model(source)
        if not (shapes := given or usual):
            raise click.UsageError("give the model's input, as in --input 3x32x32")
        text = from_module(model, shapes, network_name(source, model))
    show(text, output, is_spec=True)


COMMANDS = (train, bench, import_)
