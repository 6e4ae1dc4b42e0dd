"""The options that several commands share."""

import functools
import glob
import os
from collections.abc import Callable
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click
from click.shell_completion import CompletionItem

if TYPE_CHECKING:
    from ..elaborate import Program, Sources


class Choices(NamedTuple):
    """What the user set on the command line: each override as an expression, and the network."""

    overrides: dict[str, str]
    network: str | None

    def program(self, spec: "str | Sources") -> "Program":
        """Elaborate `spec`, and show its warnings."""
        program = self.quiet_program(spec)
        for warning in program.warnings:
            click.echo(f"{warning}\n", err=True)
        return program

    def quiet_program(self, spec: "str | Sources") -> "Program":
        from ..runs import program_of

        return program_of(spec, self.expressions(), self.network)

    def expressions(self) -> dict[str, str]:
        from ..elaborate import Expression

        return {name: Expression(text) for name, text in self.overrides.items()}


def assignments(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    pairs = [text.partition("=") for text in texts]
    for name, sign, value in pairs:
        if not (name.strip() and value.strip()):
            raise click.BadParameter(f"{name + sign + value!r} is not NAME=VALUE")
    return {name.strip(): value.strip() for name, _, value in pairs}


def complete_spec(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """Bundled specs, and the specs and folders that start with what was typed."""
    from ..elaborate import bundled_specs

    local = [path + "/" * os.path.isdir(path) for path in sorted(glob.glob(f"{glob.escape(typed)}*"))]
    names = [
        *(name for name in bundled_specs() if name.startswith(typed)),
        *(path for path in local if path.endswith((".arch", "/"))),
    ]
    return list(map(CompletionItem, names))


def spec_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --set, --input and --network, and passes them on as `choices`."""

    @click.option(
        "--set",
        "overrides",
        multiple=True,
        metavar="NAME=VALUE",
        callback=assignments,
        help="Set a parameter of the network, or with train.NAME of its recipe. Repeatable.",
    )
    @click.option("--input", "input_size", metavar="3x32x32", help="The input's shape, without the batch axis.")
    @click.option("--network", metavar="NAME", help="The network to use. [default: the file's last]")
    @functools.wraps(command)
    def wrapper(overrides: dict[str, str], input_size: str | None, network: str | None, **others: Any) -> None:
        command(choices=Choices(overrides | ({"input": input_size} if input_size else {}), network), **others)

    return wrapper


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
data_dir_option = click.option(
    "--data-dir", metavar="DIR", help="Where named data sets lie. [default: $ARCHDSL_DATA, then the user's cache]"
)
device_option = click.option("--device", metavar="D", help="cpu, cuda, cuda:N or mps. [default: the best there is]")
split_option = click.option("--split", metavar="NAME", help="train, val or test. [default: test, if there is one]")
file_type = click.Path(dir_okay=False, path_type=Path)


def format_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --format and --json, and passes them on as `form`."""

    @click.option("--format", "form", type=click.Choice(["table", "json", "csv", "markdown", "latex"]), default="table")
    @json_option
    @functools.wraps(command)
    def wrapper(form: str, as_json: bool, **others: Any) -> None:
        command(form="json" if as_json else form, **others)

    return wrapper


def _finite(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if not isfinite(value or 0):
        raise click.BadParameter("it must be a finite number")
    return value


def training_options(command: Callable[..., None]) -> Callable[..., None]:
    """What `train` and `sweep` share. They reach the command under the names that `archdsl.train` takes."""
    option, count = click.option, click.IntRange(1)
    shared = [
        option(
            "--data",
            metavar="NAME_OR_PATH",
            help="A folder, a CSV, shapes, shape-masks, cifar10, cifar100, svhn, mnist or fashion-mnist.",
        ),
        data_dir_option,
        option("--epochs", type=count, metavar="N", help="Replaces the recipe's. Its percentages follow."),
        option("--batch", type=count, metavar="N", help="Replaces the recipe's. It is shared among all processes."),
        option(
            "--lr",
            type=click.FloatRange(0, min_open=True),
            callback=_finite,
            metavar="X",
            help="Replaces the recipe's rate.",
        ),
        option(
            "--seed",
            type=click.IntRange(0, 2**63 - 1),
            default=0,
            show_default=True,
            metavar="N",
            help="Fixes every random choice.",
        ),
        option("--precision", default="auto", show_default=True, metavar="P", help="auto, float32, bf16 or fp16."),
        option("--optimize/--no-optimize", default=True, help="Train on the fast path, or the plain module."),
        option(
            "--pretrained",
            multiple=True,
            metavar="[LABEL=]SOURCE",
            help="A file, a run, torchvision:NAME or timm:NAME to start from. A label picks a part. Repeatable.",
        ),
        option("--reset", multiple=True, metavar="NAME", help="A layer to leave out of --pretrained. Repeatable."),
        option("--tensorboard", is_flag=True, help="Also log to RUN/tensorboard."),
    ]
    return functools.reduce(lambda inner, add: add(inner), reversed(shared), command)
