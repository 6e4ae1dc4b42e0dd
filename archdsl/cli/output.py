"""Printing and saving a command's result."""

import json
from pathlib import Path

import click

from ..diagnostics import error


def echo_json(value: object) -> None:
    click.echo(json.dumps(value))


def require_suffix(path: Path | None, formats: tuple[str, ...], option: str) -> str:
    """The format that `path` asks for; with no path, the first."""
    kind = path.suffix[1:].lower() if path else formats[0]
    if kind not in formats:
        raise click.BadParameter(f"the file must end in one of .{', .'.join(formats)}", param_hint=option)
    return kind


def show(text: str, path: Path | None, is_spec: bool = False) -> None:
    """Print a result as UTF-8, or save it."""
    if path:
        save(path, text.encode(), is_spec)
    else:
        click.echo(text.encode(), nl=False)


def save(path: Path, content: bytes, is_spec: bool = False) -> None:
    from ..support.files import replacing

    if path.suffix == ".arch" and not is_spec:
        raise error("file", f"{path} names a spec, and this output is not one")
    try:
        if path.exists() and not path.is_file():  # a device or a pipe, which must not be replaced
            path.write_bytes(content)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path.resolve()) as scratch:
            scratch.write_bytes(content)
    except OSError as problem:
        raise error("file", f"can't write {path}: {problem.strerror}") from None
    click.echo(f"wrote {path}", err=True)
