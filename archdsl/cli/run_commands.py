"""The commands that use a trained run."""

from pathlib import Path
from typing import Any

import click

from ..support.files import PLOT_FORMATS
from .options import (
    Choices,
    complete_spec,
    data_dir_option,
    device_option,
    file_type,
    json_option,
    spec_options,
    split_option,
)
from .output import echo_json, require_suffix, save
from .startup import load_torch

best_option = click.option("--best", is_flag=True, help="Use the weights that did best on validation, not the last.")
data_option = click.option("--data", metavar="NAME_OR_PATH", help="Other images than the run's own.")
run_argument = click.argument("run_folder", metavar="RUN")


def _warn(*warnings: str | None) -> None:
    for warning in filter(None, warnings):
        click.echo(f"warning: {warning}", err=True)


@click.command("eval", epilog="Example: archdsl eval runs/expnet-1")
@run_argument
@data_option
@data_dir_option
@split_option
@click.option("--confusion", type=file_type, help="Where to draw the confusion matrix. [default: RUN/confusion.png]")
@best_option
@device_option
@json_option
def eval_(run_folder: str, confusion: Path | None, best: bool, device: str | None, as_json: bool, **which: Any) -> None:
    """Score a trained run, as a whole and for each class."""
    require_suffix(confusion, PLOT_FORMATS, "--confusion")
    load_torch()
    from ..emit.table import aligned
    from ..plots.confusion import draw_confusion
    from ..runs.measures import class_rows, totals
    from ..training.distributed import leads
    from ..training.inference import cut_from, evaluate, preprocessing_of, split_of
    from ..training.run import Run

    run = Run.open(run_folder)
    how = preprocessing_of(run)
    split, samples, data = split_of(run, **which)
    scores = evaluate(run, samples, best, device)
    if not leads():
        return
    if which["data"]:
        _warn(*data.warnings, cut_from(samples.items, how))
    if as_json:
        echo_json({"split": split, "samples": scores.samples, **scores.metrics, "per_class": scores.per_class})
    else:
        rows = class_rows(scores.per_class)
        click.echo(aligned(rows, numeric=range(1, len(rows[0]))))
        figures = ", ".join(f"{title} {text}" for title, text in totals(scores.metrics))
        click.echo(f"\n{scores.samples:,} images of the {split} split: {figures}")
    if scores.confusion is None:
        _warn(f"{run.record.task} has no confusion matrix" if confusion else None)
        return
    path = confusion or run.folder / "confusion.png"
    try:
        draw_confusion(scores.confusion, run.record.classes, path)
    except OSError:
        if confusion:  # otherwise nobody asked for it, and a run may be read-only
            raise
    else:
        click.echo(f"wrote {path}", err=True)


@click.command(epilog="Example: archdsl predict runs/resnet18-1 photo.jpg more_photos/")
@run_argument
@click.argument("images", metavar="IMAGE...", nargs=-1, required=True)
@click.option(
    "--top", type=click.IntRange(1), metavar="N", default=3, show_default=True, help="How many classes to show."
)
@click.option("-o", "--output", type=click.Path(path_type=Path), help="A .csv file, or for masks a new folder.")
@best_option
@device_option
@json_option
def predict(
    run_folder: str, images: tuple[str, ...], top: int, output: Path | None, as_json: bool, **options: Any
) -> None:
    """Predict for image files, and for the images in folders."""
    load_torch()
    from ..data.palettes import MaskFolder
    from ..data.samples import SEGMENTATION
    from ..emit.table import csv_table
    from ..training.hardware import tuned_process
    from ..training.inference import cut_from
    from ..training.predictor import Predictor, images_of, without_mask
    from ..training.run import Run

    run = Run.open(run_folder)
    wants_masks = output and output.suffix.lower() != ".csv" and run.record.task == SEGMENTATION
    if not wants_masks:
        require_suffix(output, ("csv",), "-o")
    paths, warnings = images_of(images)
    predictor = Predictor(run, **options)
    _warn(*warnings, cut_from(paths, predictor.preprocessing))
    masks = MaskFolder(output, paths, predictor.classes) if output and wants_masks else None
    results = []
    with tuned_process():
        for index, each in enumerate(predictor.each(paths, top)):
            results.append(without_mask(each) | ({"mask": str(masks.write(index, each["mask"]))} if masks else {}))
    if masks:
        click.echo(f"wrote {len(results):,} masks in {output}", err=True)
    elif output:
        rows = [[("image", each["image"]), *predictor.task.cells(each)] for each in results]
        table = csv_table([[heading for heading, _ in rows[0]], *([cell for _, cell in row] for row in rows)])
        save(output, f"{table}\n".encode(errors="surrogateescape"))
    if as_json:
        echo_json(results)
    elif not output:
        for each in results:
            click.echo(f"{click.format_filename(each['image'])}: {predictor.task.text(each)}")


@click.command(epilog="Example: archdsl export runs/expnet-1 -o expnet.onnx")
@click.argument("spec", metavar="SPEC_OR_RUN", shell_complete=complete_spec)
@click.option("-o", "--output", type=file_type, required=True, help="A .onnx or .pt2 file.")
@click.option("--preprocess", is_flag=True, help="For a run: take resized pixels, and give what predict gives.")
@best_option
@spec_options
def export(spec: str, output: Path, preprocess: bool, best: bool, choices: Choices) -> None:
    """Write a network for any batch size, checked against the module."""
    from ..runs import is_run

    if preprocess and (not is_run(spec) or choices.overrides or choices.network):
        raise click.UsageError("--preprocess needs a run as it was trained, with no --set, --input or --network")
    load_torch()
    from ..api.networks import program_and_model
    from ..interop.export import export
    from ..training.run import Run
    from ..training.serving import description, export_from_pixels

    if preprocess:
        gap = export_from_pixels(Run.open(spec), best, output)
        note = "it takes pixels, resized as its metadata says"
    else:
        program, model = program_and_model(spec, choices.expressions(), choices.network, best)
        shapes = {name: program.network.shapes[x].dims for name, x in program.network.inputs.items()}
        about, note = {}, "its weights are untrained"
        if is_run(spec):
            run = Run.open(spec)
            about = description(run.record, program.network.input_shape.dims, False)
            note = "it takes images normalised as its metadata says" if run.record.preprocessing else "it is trained"
        gap = export(model, shapes, output, about)
    click.echo(f"wrote {output} (relative error {gap:.0e}); {note}", err=True)


@click.command(epilog="Example: archdsl report runs/expnet-1 -o report.html")
@run_argument
@click.option("-o", "--output", type=file_type, help="An .html file. [default: RUN/report.html]")
@data_option
@data_dir_option
@split_option
@best_option
@device_option
def report(run_folder: str, output: Path | None, **options: Any) -> None:
    """Write one offline page on a run: curves, each class, and the worst images."""
    require_suffix(output, ("html",), "-o")
    load_torch()
    from ..experiments.report import report_page
    from ..training.run import Run

    run = Run.open(run_folder)
    save(output or run.folder / "report.html", report_page(run, **options).encode(errors="backslashreplace"))


COMMANDS = (eval_, predict, export, report)
