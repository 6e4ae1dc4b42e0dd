"""The commands that read a spec and need no torch."""

from pathlib import Path

import click

from ..diagnostics import ArchError, Diagnostic
from .options import Choices, echo_json, file_type, json_option, save, spec_options

DIAGRAM_FORMATS = ("svg", "png", "pdf", "dot")


@click.command(epilog="Example: archdsl check specs/*.arch")
@click.argument("specs", metavar="SPEC...", nargs=-1, required=True)
@json_option
@spec_options
def check(specs: tuple[str, ...], as_json: bool, choices: Choices) -> None:
    """Report every error and warning, with its source line."""
    from ..analysis import lint

    results: dict[str, tuple[Diagnostic, ...]] = {}
    for spec in specs:
        try:
            program = choices.quiet_program(spec)
            results[spec] = (*program.warnings, *lint(program.network))
        except ArchError as problem:
            # A file of blocks for others to import is fine without a network.
            results[spec] = tuple(found for found in problem.diagnostics if found.code != "library")
    if as_json:
        echo_json([found.to_json(spec) for spec, diagnostics in results.items() for found in diagnostics])
    else:
        for spec, diagnostics in results.items():
            click.echo("".join(f"{found}\n\n" for found in diagnostics) or f"{spec}: ok\n", nl=False)
    if any(found.severity == "error" for diagnostics in results.values() for found in diagnostics):
        raise SystemExit(1)


@click.command(epilog="Example: archdsl analyze vgg16 --input 3x32x32 --set classes=10")
@click.argument("spec")
@click.option("--depth", type=click.IntRange(1), help="Add up whatever lies more than this many levels down.")
@json_option
@spec_options
def analyze(spec: str, depth: int | None, as_json: bool, choices: Choices) -> None:
    """Show shapes, parameters, MACs, memory and receptive fields."""
    from .. import analysis

    report = analysis.analyze(choices.program(spec).network)
    if as_json:
        echo_json(report.to_json(depth))
    else:
        from ..emit.table import report_table

        click.echo(report_table(report, depth))


@click.command("compile", epilog="Example: archdsl compile expnet -o expnet.py")
@click.argument("spec")
@click.option("-o", "--output", type=file_type, help="Write to this file instead of printing.")
@spec_options
def compile_(spec: str, output: Path | None, choices: Choices) -> None:
    """Print the network as a PyTorch file that imports only torch."""
    from ..emit.pytorch import pytorch_source

    source = pytorch_source(choices.program(spec).network)
    if output:
        save(output, source.encode())
    else:
        click.echo(source.encode(), nl=False)


@click.command(epilog="Example: archdsl graph expnet --block NT -o nt.png")
@click.argument("spec")
@click.option("-o", "--output", type=file_type, help="A .svg, .png, .pdf or .dot file. [default: NAME.svg]")
@click.option("--depth", type=click.IntRange(1), help="Draw this many levels in place, with no separate panels.")
@click.option("--block", metavar="NAME", help="Draw only this block.")
@spec_options
def graph(spec: str, output: Path | None, depth: int | None, block: str | None, choices: Choices) -> None:
    """Draw the network."""
    from ..emit.dot import dot_source, render

    kind = output.suffix[1:].lower() if output else "svg"
    if kind not in DIAGRAM_FORMATS:
        raise click.BadParameter(f"the file must end in one of .{', .'.join(DIAGRAM_FORMATS)}", param_hint="-o")
    network = choices.program(spec).network
    source = dot_source(network, depth, block)
    save(output or Path(f"{block or network.name}.svg"), source.encode() if kind == "dot" else render(source, kind))


@click.command("list", epilog="Example: archdsl list")
def list_() -> None:
    """List the bundled specs."""
    from ..analysis import analyze
    from ..elaborate import bundled_specs, elaborate
    from ..emit.table import aligned

    rows = [["Spec", "Network", "Input", "Parameters", "MACs"]]
    for name, path in bundled_specs().items():
        network = elaborate(path).network
        report = analyze(network)
        rows.append([name, network.name, str(network.input_shape), f"{report.parameters:,}", f"{report.macs:,}"])
    click.echo(aligned(rows, numeric=(3, 4)))


COMMANDS = (check, analyze, compile_, graph, list_)
