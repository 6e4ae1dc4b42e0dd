"""Tracing a model with torch.export, in training mode so that its dropouts and side outputs show."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from ...diagnostics import error
from ...ir import dims_text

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


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    before = {module: module.training for module in model.modules()}
    model.train(training)
    try:
        yield
    finally:
        for module, mode in before.items():
            module.training = mode


def trace(model: nn.Module, shapes: dict[str, tuple[int, ...]]) -> Trace:
    if not isinstance(model, nn.Module):
        raise error("import", f"expected an nn.Module, but got a {type(model).__name__}")
    like = next(model.parameters(), torch.empty(0))
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        try:
            with in_mode(model, False), torch.no_grad():
                outputs = torch.utils._pytree.tree_leaves(
                    model(*(like.new_zeros(1, *shape) for shape in shapes.values()))
                )
        except Exception as problem:
            sizes = " and ".join(map(dims_text, shapes.values()))
            raise error(
                "import", f"the model doesn't run on {sizes}: {problem}", hint="give its input with --input"
            ) from None
        for path, module in model.named_modules():
            if forward := _stand_in(path, module):
                stack.enter_context(patch.object(module, "forward", forward))
        try:
            with in_mode(model, True):
                example = tuple(like.new_empty(BATCH, *shape) for shape in shapes.values())
                program = torch.export.export(model, example, strict=False)
        except Exception as problem:
            raise error(
                "import", f"torch.export can't trace the model: {str(problem).strip().splitlines()[0]}"
            ) from None
    return Trace(
        program, dict(model.named_modules(remove_duplicate=False)), sum(isinstance(y, Tensor) for y in outputs)
    )
