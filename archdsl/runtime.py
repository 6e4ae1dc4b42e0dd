"""Runs generated source, so that its classes behave like those of an ordinary file."""

import hashlib
import linecache
import sys
from collections import OrderedDict
from types import ModuleType
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from .diagnostics import error
from .emit.pytorch import pytorch_source
from .emit.table import size_in_bytes
from .ir import MAIN, Network, layers_of
from .ops import op_of
from .support.garbage import uncollected


@uncollected()
def build(network: Network, copies: int = 1) -> nn.Module:
    """A new instance of the class that `archdsl compile` prints, if memory has room for `copies` of its weights."""
    layers = (op_of(layer, network) for layer in layers_of(network.body) if not layer.reused)
    values, room = sum(op.parameters + op.buffers for op in layers), psutil.virtual_memory().total
    if 4 * values * copies > room and torch.get_default_device().type == "cpu":
        need = f"{values:,} weights need {size_in_bytes(4 * values * copies)}" + (" to train" if copies > 1 else "")
        hint = "archdsl analyze still works, and shows where they are"
        raise error("memory", f"{network.name}'s {need}, and this machine has {size_in_bytes(room)}", hint=hint)
    return getattr(run_source(pytorch_source(network)), network.name)()


def main_output(outputs: Any) -> Tensor:
    """A module with side outputs returns a dict."""
    return outputs[MAIN] if isinstance(outputs, dict) else outputs


def joined(outputs: Any) -> Tensor:
    """A module's output, or all its outputs as one tensor."""
    return torch.cat([y.flatten() for y in outputs.values()]) if isinstance(outputs, dict) else outputs


def run_source(source: str) -> ModuleType:
    name = f"archdsl_generated_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = f"<{name}>"
        module.__dict__["__source__"] = source
        # With no modification time, linecache keeps the entry; tracebacks and inspect then show the code.
        linecache.cache[module.__file__] = (len(source), None, source.splitlines(True), module.__file__)
        exec(compile(source, module.__file__, "exec"), module.__dict__)
        for value in vars(module).values():
            if isinstance(value, type) and value.__module__ == name:
                value.__reduce_ex__ = _reduce  # type: ignore[method-assign, assignment]
                if issubclass(value, nn.Sequential):
                    value.__getitem__ = _item  # type: ignore[method-assign, assignment]
        sys.modules[name] = module
    return sys.modules[name]


def _reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Pickle by source, since another process has no such module to import."""
    source = sys.modules[type(self).__module__].__source__
    return _blank, (source, type(self).__name__), self.__getstate__()


def _blank(source: str, name: str) -> nn.Module:
    return object.__new__(getattr(run_source(source), name))


def _item(self: nn.Sequential, index: int | slice) -> nn.Module:
    """PyTorch slices by calling the subclass's constructor, which here takes other arguments."""
    if isinstance(index, slice):
        return nn.Sequential(OrderedDict(list(self._modules.items())[index]))
    return nn.Sequential.__getitem__(self, index)
