"""The commands that train a network or use a trained one."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ..support.files import PLOT_FORMATS
from .options import (
    Choices,
    complete_spec,
    data_dir_option,
    file_type,
    json_option,
    spec_options,
    split_option,
    training_options,
)
from .output import echo_json, require_suffix, show
from .startup import load_torch

device_option = click.option("--device", metavar="D", help="cpu, cuda, cuda:N or mps. [default: the best there is]")
best_option = click.option("--best", is_flag=True, help="Use the weights that did best on validation, not the last.")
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
    """Train a classifier, and write a run folder."""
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
        if f"{split}_accuracy" in last:
            click.echo(f"{run.folder}: {split} accuracy {last[f'{split}_accuracy']:.2%} after epoch {last['epoch']}")


@click.command("eval", epilog="Example: archdsl eval runs/expnet-1")
@click.argument("run_folder", metavar="RUN")
@click.option("--data", metavar="NAME_OR_PATH", help="Other images than the run's own.")
@data_dir_option
@split_option
@click.option("--confusion", type=file_type, help="Where to draw the confusion matrix. [default: RUN/confusion.png]")
@best_option
@device_option
@json_option
def eval_(run_folder: str, confusion: Path | None, as_json: bool, **options: Any) -> None:
    """Score a trained run: top-1, top-5 and each class."""
    require_suffix(confusion, PLOT_FORMATS, "--confusion")
    load_torch()
    from ..emit.table import aligned
    from ..plots.confusion import draw_confusion
    from ..training.distributed import leads
    from ..training.inference import evaluate
    from ..training.run import Run

    run = Run.open(run_folder)
    split, scores = evaluate(run, **options)
    if not leads():
        return
    per_class = scores.per_class(run.record.classes)
    if as_json:
        echo_json(
            {"split": split, **{k: v for k, v in scores._asdict().items() if k != "pairs"}, "per_class": per_class}
        )
    else:
        rows = [
            [name, f"{own['samples']:,}", f"{own['accuracy']:.2%}"] for name, own in per_class.items() if own["samples"]
        ]
        click.echo(aligned([["Class", "Images", "Accuracy"], *rows], numeric=(1, 2)))
        totals = f"top-1 {scores.accuracy:.2%}, top-5 {scores.top5_accuracy:.2%}, loss {scores.loss:.4f}"
        click.echo(f"\n{scores.samples:,} images of the {split} split: {totals}")
    with suppress(*() if confusion else (OSError,)):  # a run may be read-only
        path = confusion or run.folder / "confusion.png"
        draw_confusion(scores.pairs.numpy(), run.record.classes, path)
        click.echo(f"wrote {path}", err=True)


@click.command(epilog="Example: archdsl predict runs/resnet18-1 photo.jpg more_photos/")
@click.argument("run_folder", metavar="RUN")
@click.argument("images", metavar="IMAGE...", nargs=-1, required=True)
@click.option(
    "--top", type=click.IntRange(1), metavar="N", default=3, show_default=True, help="How many classes to show."
)
@best_option
@device_option
@json_option
def predict(run_folder: str, as_json: bool, **options: Any) -> None:
    """Classify image files, and the images in folders."""
    load_torch()
    from ..training import inference
    from ..training.run import Run

    results = inference.predict(Run.open(run_folder), **options)
    if as_json:
        echo_json(results)
        return
    for result in results:
        guesses = ", ".join(f"{guess['class']} {guess['probability']:.1%}" for guess in result["predictions"])
        click.echo(f"{click.format_filename(result['image'])}: {guesses}")


@click.command(epilog="Example: archdsl export runs/expnet-1 -o expnet.onnx")
@click.argument("spec", metavar="SPEC_OR_RUN", shell_complete=complete_spec)
@click.option("-o", "--output", type=file_type, required=True, help="A .onnx or .pt2 file.")
@spec_options
def export(spec: str, output: Path, choices: Choices) -> None:
    """Write a network for any batch size, checked against the module."""
    load_torch()
    from ..api.networks import program_and_model
    from ..interop.export import export
    from ..runs import is_run

    program, model = program_and_model(spec, choices.expressions(), choices.network)
    gap = export(model, {name: program.network.shapes[x].dims for name, x in program.network.inputs.items()}, output)
    note = (
        f"it takes images normalised as {Path(spec, 'run.json')} says" if is_run(spec) else "its weights are untrained"
    )
    click.echo(f"wrote {output} (relative error {gap:.0e}); {note}", err=True)


@click.command(epilog="Example: archdsl bench vgg16 --input 3x32x32 --set classes=10")
@click.argument("spec", shell_complete=complete_spec)
@click.option("--batch", type=click.IntRange(1), metavar="N", help="[default: the recipe's]")
@click.option("--precision", default="float32", show_default=True, metavar="P", help="float32 or bf16.")
@click.option("--compile", "compiles", is_flag=True, help="Also time torch.compile, which can take minutes.")
@device_option
@json_option
@spec_options
def bench(
    spec: str, batch: int | None, precision: str, compiles: bool, device: str | None, as_json: bool, choices: Choices
) -> None:
    """Time training and inference beside plain PyTorch."""
    program = choices.program(spec)
    load_torch()
    from ..emit.table import aligned, size_in_bytes
    from ..experiments.bench import OURS, benchmark

    result = benchmark(program.network, batch or program.recipe.batch, precision, device, compiles)
    if as_json:
        echo_json(result)
        return
    click.echo("{network}, batch {batch}, {precision}, on {hardware} with {threads} threads\n".format(**result))
    rows = [["", "Training images/s", "Peak memory", "Inference images/s", "Peak memory"]]
    for name in result["inference"]:
        rows.append([name])
        for own in (result[mode].get(name) for mode in ("training", "inference")):
            rows[-1] += [f"{own['images_per_second']:,.1f}", size_in_bytes(own["peak_bytes"])] if own else ["", ""]
    click.echo(aligned(rows, numeric=(1, 2, 3, 4)))
    ratios = ", ".join(f"{ratio:.2f} in {mode}" for mode, ratio in result["speedup"].items())
    click.echo(f"\nSpeed of {OURS} over the fastest peer: {ratios}")
    click.echo("Rewrites: " + (", ".join(f"{name} ({count})" for name, count in result["rewrites"].items()) or "none"))


@click.command("import", epilog="Example: archdsl import torchvision:resnet18 -o resnet18.arch")
@click.argument("source", metavar="MODEL")
@click.option("--input", "input_size", metavar="3x32x32", help="The input's shape. [default: a hub model's own]")
@click.option("-o", "--output", type=file_type, help="Write to this new file instead of printing.")
def import_(source: str, input_size: str | None, output: Path | None) -> None:
    """Turn a PyTorch model into a spec. MODEL is torchvision:NAME, timm:NAME or FILE.py:CLASS."""
    from ..diagnostics import error
    from ..elaborate.inputs import input_shapes

    if output and output.exists():
        raise error(
            "file", f"{output} already exists, and may have been edited since", hint="remove it, or choose another -o"
        )
    given = input_shapes(input_size) if input_size else None
    load_torch()
    from ..interop.importer import from_module, named_model

    model, usual = named_model(source)
    if not (shapes := given or usual):
        raise click.UsageError("give the model's input, as in --input 3x32x32")
    name = source.rpartition(":")[2].partition(".")[0]
    show(from_module(model, shapes, name.title().replace("_", "") if name.islower() else name), output, is_spec=True)


COMMANDS = (train, eval_, predict, export, bench, import_)
