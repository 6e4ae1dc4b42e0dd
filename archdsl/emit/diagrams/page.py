"""A network as one interactive HTML file that needs nothing else."""

import json
from pathlib import Path
from typing import Any

from ...analysis import Report
from ...diagnostics import Span
from ...ir import Group, Layer, Output, Step, steps_of
from ..table import size_in_bytes
from .wiring import FILLS, WHITE, Read, Wiring


def page_source(report: Report, root: Group, depth: int | None) -> str:
    """`depth` levels start unfolded."""
    rows, total = _Rows(report, root), report.row(root)
    data = {
        "title": root.block,
        "parameters": total.parameters,
        "macs": total.macs,
        "size": report.network.input_shape.size,
        "depth": depth or 1,
        "rows": rows.rows,
        "places": [
            {"file": Path(span.source.name).name, "line": span.line, "text": span.source_line.strip()}
            for span in rows.places
        ],
    }
    # As JSON escapes, a label's characters can't close the script element.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    page, script = (Path(__file__).with_name(name).read_text(encoding="utf-8") for name in ("page.html", "page.js"))
    return page.replace("PAGE_SCRIPT", script).replace("NETWORK_DATA", text)


class _Rows:
    """Inputs, blocks, layers and outputs in execution order. A row names its parent and what it reads by index."""

    def __init__(self, report: Report, root: Group) -> None:
        self.report = report
        self.wiring = Wiring(report.network, lambda layer: layer.op == "identity" and not layer.labelled)
        self.rows: list[dict[str, Any]] = []
        self.places: dict[Span, int] = {}
        self.makers: dict[int, int] = {}
        for tensor, name in self.wiring.inputs(root).items():
            self.makers[tensor] = len(self.rows)
            self._end("input", name or "input", tensor, None)
        for step in root.steps:
            self._step(step, None)
        self._end("output", "output", root.output, None)

    def _reads(self, reads: list[Read]) -> list[tuple[int, bool]]:
        return [(self.makers[tensor], only_size) for tensor, only_size in reads]

    def _end(self, kind: str, name: str, tensor: int, parent: int | None, note: str = "") -> None:
        reads = self._reads([Read(self.wiring.source(tensor))]) if kind == "output" else []
        shape = self.wiring.shape_text(tensor)
        self.rows.append(
            {"kind": kind, "path": name, "title": kind, "note": note, "parent": parent, "shape": shape, "reads": reads}
        )

    def _step(self, step: Step, parent: int | None) -> None:
        if type(step) is Layer:
            if step.output in self.wiring.reads:
                op, reads = self.wiring.ops[step.output], self._reads(self.wiring.reads[step.output])
                self.makers[step.output] = len(self.rows)
                self._add(step, parent, kind="layer", title=op.caption(), fill=FILLS.get(op.family, WHITE), reads=reads)
            return
        if type(step) is Group and (step.block or step.labelled):
            self._add(step, parent, kind="block", title=step.block or "", reads=[])
            parent = len(self.rows) - 1
        for inner in steps_of(step):
            self._step(inner, parent)
        if type(step) is Output:
            self._end("output", step.key, step.step.output, parent, "in training" if step.only_in_training else "")

    def _add(self, step: Step, parent: int | None, **own: Any) -> None:
        row = self.report.row(step)
        self.rows.append(
            {
                **own,
                "path": step.name,
                "parent": parent,
                "note": "shared weights" if step.reused else "",
                "shape": self.wiring.shape_text(step.output),
                "parameters": row.parameters,
                "macs": row.macs,
                "kept": size_in_bytes(row.kept_bytes),
                "field": row.receptive_field and row.receptive_field.to_json(),
                "place": self.places.setdefault(step.span, len(self.places)),
            }
        )
