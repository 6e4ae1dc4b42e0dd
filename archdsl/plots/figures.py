"""What every figure shares."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure

from ..diagnostics import error
from ..support.files import PLOT_FORMATS, replacing


@contextmanager
def drawing(path: str | PathLike[str], width: float, height: float) -> Iterator[Figure]:
    """A figure that is saved at the end. Dollar signs in users' text stay dollar signs."""
    path = Path(path)
    if (kind := path.suffix[1:].lower()) not in PLOT_FORMATS:
        raise error("file", f"can't draw {path}: the file must end in one of .{', .'.join(PLOT_FORMATS)}")
    with rc_context({"text.parse_math": False, "grid.alpha": 0.3, "legend.frameon": False}):
        yield (figure := Figure((width, height), layout="constrained"))
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path.resolve()) as scratch:
            figure.savefig(scratch, format=kind, dpi=120)


def colour_of(index: int) -> Any:
    """matplotlib's ten colours, and then their lighter shades."""
    return colormaps["tab20"](2 * (index % 10) + index // 10 % 2)


def legend_below(figure: Figure, entries: Mapping[str, Any]) -> None:
    """In as many columns as fit. The figure grows to hold it."""
    column_width = 0.7 + 0.072 * max(map(len, entries))
    columns = max(1, int(figure.get_figwidth() / column_width))
    rows = -(-len(entries) // columns)
    figure.set_size_inches(max(figure.get_figwidth(), column_width), figure.get_figheight() + 0.2 * rows)
    names = [f" {name}" for name in entries]  # matplotlib would drop one that starts with an underscore
    figure.legend(entries.values(), names, loc="outside lower center", ncols=columns, fontsize=9)
