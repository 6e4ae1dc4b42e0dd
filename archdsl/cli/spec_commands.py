"""The commands that read a spec and need no torch."""

import gc
import shutil
import sys
from pathlib import Path

import click

from ..diagnostics import ArchError, Diagnostic, error, suggest
from ..support.files import PLOT_FORMATS
from .options import (
    Choices,
    assignments,
    complete_spec,
    file_type,
    format_options,
    json_option,
    spec_options,
)
from .output import echo_json, require_suffix, save, show
from .startup import load_torch
from .watch import keep_watching

DIAGRAM_FORMATS = ("svg", "png", "pdf", "dot", "html")


@click.command(epilog="Example: archdsl check specs/*.arch")
@click.argument("specs", metavar="SPEC...", nargs=-1, required=True, shell_complete=complete_spec)
@json_option
@spec_options
def check(specs: tuple[str, ...], as_json: bool, choices: Choices) -> None:
    """Report every error and warning, and give advice. Only an error fails."""
    from ..analysis import Report, advise

    results: dict[str, tuple[Diagnostic, ...]] = {}
    for spec in specs:
        try:
            program = choices.quiet_program(spec)
            results[spec] = (*program.warnings, *program.recipe_errors, *advise(Report(program.network)))
        except ArchError as problem:
            # A file of blocks for others to import is fine without a network.
            results[spec] = tuple(found for found in problem.diagnostics if found.code != "library")
    if as_json:
        echo_json([found.to_json(spec) for spec, diagnostics in results.items() for found in diagnostics])
    else:
        for spec, diagnostics in results.items():
            for found in diagnostics:
                click.echo(f"{found}\n")
            if all(found.severity == "advice" for found in diagnostics):
                click.echo(f"{spec}: ok")
    if any(found.severity == "error" for diagnostics in results.values() for found in diagnostics):
        raise SystemExit(1)


def _column_names(context: click.Context, option: click.Parameter, text: str | None) -> list[str]:
    from ..emit.report import HEADINGS

    if text is None:
        return []
    names = list(HEADINGS) if text == "all" else [name.strip().lower() for name in text.split(",")]
    for name in names:
        if name not in HEADINGS:
            raise click.BadParameter(f"there is no column {name!r}; choose from {', '.join(HEADINGS)}")
    return list(dict.fromkeys(names))


@click.command(epilog="Example: archdsl analyze vgg16 --input 3x32x32 --set classes=10 --batch 64")
@click.argument("spec", shell_complete=complete_spec)
@click.option(
    "--depth", type=click.IntRange(1), metavar="N", help="Add up whatever lies more than this many levels down."
)
@click.option(
    "--batch", type=click.IntRange(1), metavar="N", default=1, show_default=True, help="The batch size for memory."
)
@click.option(
    "--columns",
    metavar="A,B",
    callback=_column_names,
    help="Of path, op, output, parameters, buffers, macs, output_bytes, kept_bytes and receptive_field; or all. "
    "[default: those that fit the terminal]",
)
@format_options
@click.option("--effective", is_flag=True, help="Measure and plot the effective receptive field.")
@click.option("--layer", metavar="PATH", help="The layer for --effective. [default: the last with a local field]")
@click.option("-o", "--output", type=file_type, help="Write to this file. [for --effective: NAME-field.png]")
@spec_options
def analyze(
    spec: str,
    depth: int | None,
    batch: int,
    columns: list[str],
    form: str,
    effective: bool,
    layer: str | None,
    output: Path | None,
    choices: Choices,
) -> None:
    """Show shapes, parameters, MACs, memory and receptive fields."""
    from ..analysis import Report
    from ..emit.report import FORMATS, View

    if effective or layer:
        _effective_field(spec, layer, output, form == "json", choices)
        return
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() and not output else None
    show(FORMATS[form](Report(choices.program(spec).network), View(depth, batch, columns, width)) + "\n", output)


def _effective_field(spec: str, layer: str | None, output: Path | None, as_json: bool, choices: Choices) -> None:
    require_suffix(output, PLOT_FORMATS, "-o")
    load_torch()
    from ..analysis import Report
    from ..api.networks import program_and_model
    from ..ir import dims_text
    from ..probes import effective_field

    program, model = program_and_model(spec, choices.expressions(), choices.network)
    field = effective_field.measure(model, Report(program.network), layer)
    effective_field.draw(field, output := output or Path(f"{program.network.name}-field.png"))
    if as_json:
        echo_json({"path": field.path, "effective_size": field.size, "receptive_field": field.theory.to_json()})
    else:
        click.echo(f"{field.path}: effective field {dims_text(field.size)}, theoretical {field.theory}")
    click.echo(f"wrote {output}", err=True)


@click.command(epilog="Example: archdsl diff vgg16 vgg19")
@click.argument("first", metavar="A", shell_complete=complete_spec)
@click.argument("second", metavar="B", shell_complete=complete_spec)
@click.option("--set-b", multiple=True, metavar="NAME=VALUE", callback=assignments, help="Like --set, for B alone.")
@json_option
@spec_options
def diff(first: str, second: str, set_b: dict[str, str], as_json: bool, choices: Choices) -> None:
    """Show what changed from A to B. It also says which of A's weights would load into B."""
    from ..analysis import Report
    from ..analysis.difference import difference, widest_field
    from ..emit.report import difference_text

    second_choices = choices._replace(overrides=choices.overrides | set_b)
    reports = Report(choices.program(first).network), Report(second_choices.program(second).network)
    change = difference(*reports)
    if as_json:
        layers = [
            {"change": sign, "path": row.path, "op": row.op, "output": row.output} for sign, row, _ in change.changes
        ]
        totals = {name: [getattr(report, name) for report in reports] for name in ("name", "parameters", "macs")}
        echo_json(
            {**totals, "receptive_field": list(map(widest_field, reports)), **change._asdict(), "changes": layers}
        )
    else:
        click.echo(difference_text(*reports, change))


@click.command("compile", epilog="Example: archdsl compile expnet -o expnet.py")
@click.argument("spec", shell_complete=complete_spec)
@click.option("-o", "--output", type=file_type, help="Write to this file instead of printing.")
@spec_options
def compile_(spec: str, output: Path | None, choices: Choices) -> None:
    """Print the network as a PyTorch file that imports only torch."""
    from ..emit.pytorch import pytorch_source

    show(pytorch_source(choices.program(spec).network), output)


@click.command(epilog="Example: archdsl graph expnet --block NT -o nt.png")
@click.argument("spec", shell_complete=complete_spec)
@click.option("-o", "--output", type=file_type, help="A .svg, .png, .pdf, .dot or .html file. [default: NAME.svg]")
@click.option(
    "--depth", type=click.IntRange(1), metavar="N", help="Draw this many levels in place, with no separate panels."
)
@click.option("--block", metavar="NAME", help="Draw only this block.")
@click.option(
    "--style",
    type=click.Choice(["boxes", "volumes"]),
    default="boxes",
    show_default=True,
    help="Boxes and arrows, or a row of feature maps.",
)
@click.option(
    "--direction",
    type=click.Choice(["down", "up", "right", "left"]),
    help="Which way boxes run. [default: down, or a U for nested skips]",
)
@click.option("--dpi", type=click.IntRange(10, 2400), metavar="N", help="The resolution of a .png. [default: 144]")
@click.option("--watch", is_flag=True, help="Draw again whenever the spec or one of its imports is saved.")
@spec_options
def graph(
    spec: str,
    output: Path | None,
    depth: int | None,
    block: str | None,
    style: str,
    direction: str | None,
    dpi: int | None,
    watch: bool,
    choices: Choices,
) -> None:
    """Draw the network."""
    kind = require_suffix(output, DIAGRAM_FORMATS, "-o")
    if dpi and kind != "png":
        raise click.UsageError(f"--dpi is for a .png file: a .{kind} file has no pixels")
    if style == "volumes" and kind == "html":
        raise click.UsageError("--style volumes is for a .svg, .png, .pdf or .dot file")
    if style == "volumes" and direction not in (None, "right"):
        raise click.UsageError("volumes always run to the right: leave out --direction")
    if kind == "html" and direction not in (None, "down"):
        click.echo(f"warning: a .html page always runs down, so --direction {direction} has no effect", err=True)
    from ..elaborate import Sources
    from ..emit.diagrams import diagram

    def draw(sources: str | Sources) -> None:
        network = choices.program(sources).network
        content = diagram(network, kind, depth=depth, block=block, style=style, direction=direction, dpi=dpi)
        save(output or Path(f"{block or network.name}.svg"), content)

    if watch:
        keep_watching(spec, draw)
    else:
        draw(spec)


@click.command(epilog="Example: archdsl fmt specs/")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--check", "only_checks", is_flag=True, help="Change nothing, and fail if anything would change.")
def fmt(paths: tuple[Path, ...], only_checks: bool) -> None:
    """Rewrite specs, and the specs in folders, in the one style."""
    from ..elaborate import Sources
    from ..support.files import write_text
    from ..syntax.formatter import formatted

    fails = False
    for path in (file for given in paths for file in (sorted(given.rglob("*.arch")) if given.is_dir() else [given])):
        try:
            source = Sources(path).main
            if (text := formatted(source)) == source.text:
                continue
        except ArchError as problem:
            click.echo(f"{problem}\n", err=True)
            fails = True
            continue
        if not only_checks:
            write_text(path.resolve(), text)
        click.echo(f"{'would format' if only_checks else 'formatted'} {path}")
        fails |= only_checks
    if fails:
        raise SystemExit(1)


@click.command(epilog="Example: archdsl lsp (an editor starts it; see docs/editors.md)")
@click.option("--stdio", is_flag=True, hidden=True)  # some clients always pass it
def lsp(stdio: bool) -> None:
    """Run the language server on standard input and output."""
    from ..support.extras import require

    require("pygls", "lsp", "the language server")
    from ..lsp.server import server

    gc.freeze()  # or each collection would walk the protocol's thousands of classes again
    server.start_io()


@click.command("list", epilog="Example: archdsl list --ops")
@click.option("--ops", is_flag=True, help="List the ops instead, with their arguments.")
def list_(ops: bool) -> None:
    """List the bundled specs."""
    if ops:
        from ..emit.reference import op_reference

        click.echo(op_reference())
        return
    from ..analysis import Report
    from ..elaborate import bundled_specs, elaborate
    from ..emit.table import aligned

    rows = [["Spec", "Network", "Input", "Parameters", "MACs"]]
    for name, path in bundled_specs().items():
        try:
            network = elaborate(path).network
        except ArchError as problem:
            if problem.diagnostics[0].code != "library":
                raise
            rows.append([name, "(blocks to import)", "", "", ""])
            continue
        report = Report(network)
        rows.append([name, network.name, str(network.input_shape), f"{report.parameters:,}", f"{report.macs:,}"])
    click.echo(aligned(rows, numeric=(3, 4)))


@click.command("show", epilog="Example: archdsl show resnet > mine.arch")
@click.argument("spec", shell_complete=complete_spec)
def show_(spec: str) -> None:
    """Print a bundled spec, to read or to start your own from."""
    from ..elaborate import bundled_specs

    # Never a local file: in `show vgg > vgg.arch` the shell has just made an empty one.
    specs, name = bundled_specs(), spec.removesuffix(".arch")
    if name not in specs:
        hint = suggest(name, specs) or "`archdsl list` names them"
        raise error("file", f"there is no bundled spec {spec!r}", hint=hint)
    show(specs[name].read_text(encoding="utf-8"), None)


COMMANDS = (check, analyze, diff, compile_, graph, fmt, list_, show_, lsp)
