"""Doing something again each time a spec is saved."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..diagnostics import ArchError

if TYPE_CHECKING:
    from ..elaborate import Sources

POLL_SECONDS = 0.2


def _state(path: Path) -> bytes | None:
    with suppress(OSError):  # some editors remove a file before they write it
        return path.read_bytes()
    return None


def keep_watching(spec: str, work: Callable[["Sources"], None]) -> None:
    """Until Ctrl-C. A mistake in the spec is shown, and the watch goes on."""
    from ..elaborate import Sources

    states = dict[Path, bytes | None].fromkeys(Sources(spec).files)
    click.echo("watching; press Ctrl-C to stop", err=True)
    with suppress(KeyboardInterrupt):
        while True:
            # Taken first, so that a save during the work is not missed.
            now = {path: _state(path) for path in states}
            if now == states:
                time.sleep(POLL_SECONDS)
                continue
            states, sources = now, None
            try:
                work(sources := Sources(spec))
            except ArchError as problem:
                click.echo(problem, err=True)
            states |= {path: _state(path) for path in (sources.files if sources else ()) if path not in states}
