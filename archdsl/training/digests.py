"""Digests of the Python objects that decide a run's result, and that its folder can't hold."""

import inspect
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..data.survey import bytes_in, digest_of


def _code(value: Any) -> str:
    with suppress(OSError, TypeError):  # typed at a prompt, or built in
        return inspect.getsource(value)
    code = getattr(value, "__code__", None)
    if code is None:
        return str(getattr(value, "__qualname__", ""))
    return f"{code.co_code.hex()} {code.co_names} {[each for each in code.co_consts if not inspect.iscode(each)]}"


def _methods(kind: type) -> list[str]:
    """PyTorch's own classes count by their names."""
    own = [base for base in kind.__mro__ if not base.__module__.startswith("torch.")]
    return [kind.__name__, *(_code(each) for base in own for each in vars(base).values() if inspect.isfunction(each))]


def _referred_to(function: Any) -> dict[str, Any]:
    if (function.__module__ or "").startswith("torch."):
        return {}
    seen = inspect.getclosurevars(function)
    defaults = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    return {**dict(sorted(seen.globals.items())), **seen.nonlocals, **defaults}


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """Other objects, such as a logger or an open file, change without changing the result, and are left out."""
    if isinstance(value, Tensor | np.ndarray | np.generic | int | float | str | Enum | None):
        yield from bytes_in(value)
        return
    if id(value) in seen:
        return
    seen[id(value)] = value  # held, so that no later object takes its id
    inside: Any = ()
    if isinstance(value, Mapping):
        inside = [each for pair in value.items() for each in pair]
    elif isinstance(value, list | tuple):
        inside = value
    elif isinstance(value, nn.Module):
        yield from _methods(type(value))
        settings = {name: each for name, each in vars(value).items() if name != "training" and name[0] != "_"}
        inside = settings, value._parameters, value._buffers, value._modules
    elif isinstance(value, partial):
        inside = value.func, value.args, value.keywords
    elif inspect.ismethod(value):
        inside = value.__func__, getattr(value.__self__, "__dict__", None)
    elif inspect.isfunction(value):
        yield _code(value)
        inside = [_referred_to(value)]
    elif inspect.isbuiltin(value) or inspect.isclass(value):
        yield value.__qualname__
    elif callable(value) or is_dataclass(value) or isinstance(value, Namespace | SimpleNamespace):
        yield from _methods(type(value))
        inside = [getattr(value, "__dict__", None)]
    for each in inside:
        yield from _parts(each, seen)


def object_digest(value: Any, without: object = None) -> str:
    """Of weights, a module or a function: its code, its tensors, and the settings and functions that it refers to.

    A loss may refer to the module that it trains, whose weights change. That is then given as `without`.
    """
    ordered = dict(sorted(value.items())) if isinstance(value, Mapping) else value
    return f"{digest_of(*_parts(ordered, {id(without): without})):016x}"
