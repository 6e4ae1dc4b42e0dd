"""Tracing a model with torch.export, in training mode so that its dropouts and side outputs show."""

from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.fx.config
from torch import Tensor, nn
from torch.export import ExportedProgram

from ...diagnostics import error, first_line
from ...support.garbage import uncollected
from .running import Rehearsal, Shapes, borrowed, example

# A prime that is no usual width or number of tokens, and so unlikely to be mistaken for another axis.
BATCH = 211


class Trace(NamedTuple):
    program: ExportedProgram
    model: nn.Module
    rehearsal: Rehearsal


@torch.library.custom_op("archdsl::whole", mutates_args=())
def whole(input: Tensor, path: str) -> Tensor:
    """Stands in a trace for the module at `path`, which the language has as one op."""
    return input.clone()


whole.register_fake(lambda input, path: torch.empty_like(input))


def _is_idle_drop_path(module: nn.Module) -> bool:
    """At a rate of 0 these leave no trace, and their block would differ from those after it."""
    rate = {"StochasticDepth": "p", "DropPath": "drop_prob"}.get(type(module).__name__)
    return bool(rate) and getattr(module, str(rate), None) == 0


def _stand_in(path: str, module: nn.Module) -> Any:
    if _is_idle_drop_path(module):
        return lambda x: whole(x, path)
    if type(module).forward is not nn.MultiheadAttention.forward or module.bias_k is not None or module.add_zero_attn:
        return None

    def attention(query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> tuple[Tensor, Any]:
        masks = *more[:1], *more[2:3], options.get("attn_mask"), options.get("key_padding_mask")
        has_batch = query.dim() == 3 and query.shape[0 if module.batch_first else 1] == BATCH
        if query is key is value and has_batch and all(mask is None for mask in masks):
            return whole(query, path), None
        return nn.MultiheadAttention.forward(module, query, key, value, *more, **options)

    return attention


@uncollected()
def _export(model: nn.Module, shapes: Shapes, stand_ins: dict[nn.Module, Any]) -> ExportedProgram:
    with ExitStack() as stack, borrowed(model, True), torch.enable_grad():
        # Nothing reads the nodes' Python stacks, which take almost half of the time.
        stack.enter_context(patch.object(torch.fx.config, "do_not_emit_stack_traces", True, create=True))
        for module, forward in stand_ins.items():
            stack.enter_context(patch.object(module, "forward", forward))
        inputs = tuple(x.new_empty(BATCH, *x.shape[1:]) for x in example(model, shapes, 1))
        return torch.export.export(model, inputs, strict=False)


def trace(model: nn.Module, shapes: Shapes, rehearsal: Rehearsal) -> Trace:
    stand_ins = {module: forward for path, module in model.named_modules() if (forward := _stand_in(path, module))}
    # A model that uses the weights of its attention needs that traced in parts.
    for attempt in [stand_ins, {}] if stand_ins else [{}]:
        try:
            program = _export(model, shapes, attempt)
        except Exception as problem:
            reason = first_line(problem)
            continue
        tensors = sum(getattr(spec.arg, "value", True) is not None for spec in program.graph_signature.output_specs)
        if not attempt or tensors >= len(rehearsal.outputs):
            return Trace(program, model, rehearsal)
    raise error("import", f"torch.export can't trace the model: {reason}")
