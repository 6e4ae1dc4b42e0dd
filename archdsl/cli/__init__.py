"""The `archdsl` command. Each command imports what it needs when it runs, to keep start-up short."""

import os
import sys
from typing import Any

import click

from ..diagnostics import ArchError
from . import experiment_commands, run_commands, spec_commands, training_commands


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ArchError as problem:
            click.echo(problem, err=True)
        except BrokenPipeError:
            # The reader, such as `head`, has seen enough. Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except OSError as problem:
            click.echo(f"error[file]: {problem}", err=True)
        ctx.exit(1)


@click.group(
    cls=Commands,
    epilog="Example: archdsl train speedrun --data shapes",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="archdsl")
def main() -> None:
    """Check, analyse, draw, compile and train neural networks written as .arch specs.

    SPEC is a path, or the name of a bundled spec: see `archdsl list`. Each command's --help has an example.
    """


for command in (
    *spec_commands.COMMANDS,
    *training_commands.COMMANDS,
    *run_commands.COMMANDS,
    *experiment_commands.COMMANDS,
):
    main.add_command(command)
