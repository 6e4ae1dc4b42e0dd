"""The command that times a network."""

import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..diagnostics import error
from .options import Choices, complete_spec, device_option, json_option, spec_options
from .output import echo_json
from .startup import load_torch

if TYPE_CHECKING:
    from torch import nn

MODEL_BATCH = 16


def _names_a_model(source: str) -> bool:
    """A spec's path may have a colon too, as after the letter of a drive."""
    return (".py:" in source or source.find(":") > 1) and not Path(source).exists()


def _model(source: str, choices: Choices) -> "tuple[nn.Module, list[tuple[int, ...]]]":
    import torch

    from ..elaborate.inputs import input_shapes
    from ..interop.importer import named_model

    if choices.network or choices.overrides.keys() - {"input"}:
        raise click.UsageError("--set and --network are for specs")
    model, usual = named_model(source)
    if not (given := input_shapes(choices.overrides["input"]) if choices.overrides else usual):
        raise click.UsageError("give the model's input, as in --input 3x32x32")
    shapes = [tuple(shape) for shape in (given.values() if isinstance(given, dict) else [given])]
    try:
        with torch.no_grad():
            model.eval()(*(torch.zeros(2, *shape) for shape in shapes))
    except Exception as problem:  # it is the user's own code
        raise error(
            "input", f"{source} doesn't run on this input: {problem}", hint="set another with --input"
        ) from None
    return model, shapes


def _show(result: dict[str, Any]) -> None:
    from ..emit.table import aligned, size_in_bytes

    click.echo("{network}, batch {batch}, {precision}, on {hardware} with {threads} threads\n".format(**result))
    rows = [["", "Training images/s", "Peak memory", "Inference images/s", "Peak memory"]]
    for name in result["inference"]:
        rows.append([name])
        for own in (result[mode].get(name, {}) for mode in ("training", "inference")):
            rate, peak = own.get("images_per_second"), own.get("peak_bytes")
            rows[-1] += ["" if rate is None else f"{rate:,.1f}", "" if peak is None else size_in_bytes(peak)]
    click.echo(aligned(rows, numeric=(1, 2, 3, 4)))
    ratios = ", ".join(f"{ratio:.2f} in {mode}" for mode, ratio in result["speedup"].items())
    click.echo(f"\nSpeed of archdsl over the fastest peer: {ratios}")
    click.echo("Rewrites: " + (", ".join(f"{name} ({count})" for name, count in result["rewrites"].items()) or "none"))


@click.command(epilog="Example: archdsl bench vgg16 --input 3x32x32 --set classes=10")
@click.argument("spec", shell_complete=complete_spec)
@click.option("--batch", type=click.IntRange(1), metavar="N", help=f"[default: the recipe's, or {MODEL_BATCH}]")
@click.option("--precision", default="float32", show_default=True, metavar="P", help="float32 or bf16.")
@click.option("--compile", "compiles", is_flag=True, help="Also time torch.compile, which can take minutes.")
@device_option
@json_option
@spec_options
def bench(
    spec: str, batch: int | None, precision: str, compiles: bool, device: str | None, as_json: bool, choices: Choices
) -> None:
    """Time training and inference beside plain PyTorch.

    SPEC may also be a model as `import` takes it, such as timm:NAME or FILE.py:NAME.
    """
    program = None if _names_a_model(spec) else choices.program(spec)
    load_torch()
    import torch

    from ..experiments.bench import benchmark
    from ..runtime import build
    from ..training.hardware import advising_on_memory, choose_device

    chosen, batch = choose_device(device), batch or (program.recipe.batch if program else MODEL_BATCH)
    with redirect_stdout(sys.stderr), advising_on_memory(batch):  # what a model prints is no part of the result
        if program:
            network = program.network
            model, shapes = build(network), [network.shapes[tensor].dims for tensor in network.inputs.values()]
        else:
            network, (model, shapes) = None, _model(spec, choices)
        inputs = [torch.randn(batch, *shape, device=chosen) for shape in shapes]
        result = benchmark(model, network, inputs, precision, compiles, partial(click.echo, err=True))
    if as_json:
        echo_json(result)
    else:
        _show(result)
