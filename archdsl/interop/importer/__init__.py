"""A PyTorch model to a spec.

`tracing` runs torch.export, `converting` turns its ops into the language's, `nesting` restores the hierarchy,
`writing` folds it into blocks and loops, and `checking` holds the result against the model.
"""

from collections.abc import Mapping, Sequence

from torch import nn

from .checking import check
from .converting import convert
from .models import named_model
from .nesting import nest
from .tracing import trace
from .writing import write

__all__ = ["from_module", "named_model"]


def from_module(model: nn.Module, input: Sequence[int] | Mapping[str, Sequence[int]], name: str | None = None) -> str:
    shapes = {key: tuple(size) for key, size in (input if isinstance(input, Mapping) else {"x": input}).items()}
    flow = convert(trace(model, shapes), shapes)
    text = write(nest(flow), flow, name or type(model).__name__)
    check(text, model, shapes, flow.side_keys)
    return text
