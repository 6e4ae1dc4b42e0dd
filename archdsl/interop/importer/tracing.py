"""Tracing a model with torch.export, in training mode so that its dropouts and side outputs show."""

import logging
import warnings
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from ...diagnostics import error
from .running import Shapes, borrowed, example, rehearse, require_python_modules

# A prime, and so unlikely to be mistaken for another axis.
BATCH = 13


class Trace(NamedTuple):
    program: ExportedProgram
    modules: dict[str, nn.Module]
    outputs_in_eval: int


@torch.library.custom_op("archdsl::whole", mutates_args=())
def whole(x: Tensor, path: str) -> Tensor:
    """Stands in a trace for the module at `path`, which the language has as one op."""
    return x.clone()


whole.register_fake(lambda x, path: torch.empty_like(x))


def drop_path_rate(module: nn.Module) -> float | None:
    """The rate of torchvision's StochasticDepth or of timm's DropPath, which are widely copied."""
    name = type(module).__name__
    if name == "StochasticDepth" and getattr(module, "mode", None) == "row":
        return getattr(module, "p", None)
    return getattr(module, "drop_prob", None) if name == "DropPath" and getattr(module, "scale_by_keep", True) else None


def _stand_in(path: str, module: nn.Module) -> Any:
    if drop_path_rate(module) is not None:
        return lambda x: whole(x, path)
    if type(module).forward is not nn.MultiheadAttention.forward:
        return None

    def attention(query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> tuple[Tensor, None]:
        masks = *more[:1], *more[2:3], options.get("attn_mask"), options.get("key_padding_mask")
        if not (query is key is value and module.batch_first and all(mask is None for mask in masks)):
            raise ValueError(f"{path} is not unmasked self-attention with batch_first=True")
        return whole(query, path), None

    return attention


def trace(model: nn.Module, shapes: Shapes) -> Trace:
    require_python_modules(model)
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        outputs_in_eval, _ = rehearse(model, shapes)
        for path, module in model.named_modules():
            if forward := _stand_in(path, module):
                stack.enter_context(patch.object(module, "forward", forward))
        try:
            with borrowed(model, True):
                inputs = tuple(x.new_empty(BATCH, *x.shape[1:]) for x in example(model, shapes, 1))
                program = torch.export.export(model, inputs, strict=False)
        except Exception as problem:
            raise error(
                "import", f"torch.export can't trace the model: {str(problem).strip().splitlines()[0]}"
            ) from None
    return Trace(program, dict(model.named_modules(remove_duplicate=False)), outputs_in_eval)
