"""A network as one interactive HTML file that needs nothing else."""

import json
from pathlib import Path
from typing import Any

from ..analysis import Report
from ..diagnostics import Span
from ..ir import Group, Layer, Merge, Output, Step, layers_of
from .dot import FILLS


def page_source(report: Report, root: Group, depth: int | None) -> str:
    """`depth` levels start unfolded."""
    network = report.network
    places: dict[Span, int] = {}
    # A block's input is made outside the block.
    names = {layer.output: f"{layer.name} ({layer.op})" for layer in layers_of(network.body)}
    names |= {tensor: name for name, tensor in network.inputs.items()}

    def node(step: Step) -> dict[str, Any]:
        if isinstance(step, Output):
            return {**node(step.step), "note": "side output" + " in training" * step.only_in_training}
        found = {**report.row(step).to_json(), "label": step.path[-1] if step.labelled else ""}
        found |= {"place": places.setdefault(step.span, len(places)), "note": "shared weights" * step.reused}
        if isinstance(step, Layer):
            op = report.ops[step.output]
            found |= {
                "title": op.caption(),
                "fill": FILLS.get(op.family, "#ffffff"),
                "from": [names[t] for t in step.inputs],
            }
        elif isinstance(step, Merge):
            found |= {"branches": list(map(node, step.branches)), "join": node(step.layer)}
        elif isinstance(step, Group):
            found |= {"title": step.block or "", "steps": list(map(node, step.steps))}
        return found

    data = {
        "root": node(root),
        "input": network.input_shape.dims,
        "size": network.input_shape.size,
        "depth": depth or 1,
    }
    data["places"] = [
        {"file": Path(span.source.name).name, "line": span.line, "text": span.source_line.strip()} for span in places
    ]
    # As JSON escapes, a label's characters can't close the script element.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return Path(__file__).with_name("page.html").read_text(encoding="utf-8").replace("NETWORK_DATA", text)
