"""Digests of the Python objects that decide a run's result, and that its folder can't hold."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..data.survey import bytes_in, digest_of


def _code(value: Any) -> str:
    with suppress(OSError, TypeError):  # typed at a prompt, or built in
        return inspect.getsource(value)
    code = getattr(value, "__code__", None)
    if code is None:
        return str(getattr(value, "__qualname__", ""))
    return f"{code.co_code.hex()} {code.co_names} {[each for each in code.co_consts if not inspect.iscode(each)]}"


def _plain_values(values: Mapping[str, Any]) -> list[Any]:
    kinds = Tensor | int | float | str
    return bytes_in(
        [(name, value) for name, value in values.items() if isinstance(value, kinds) and name != "training"]
    )


def object_digest(value: Any) -> str:
    """Of weights, a module or a function: its code, its tensors, and the numbers and text that it refers to."""
    if isinstance(value, Mapping):
        parts = _plain_values(dict(sorted(value.items())))
    elif isinstance(value, nn.Module):
        classes = dict.fromkeys(type(module) for module in value.modules())
        parts = [_code(kind.forward) for kind in classes] + _plain_values(value.state_dict())
        parts += [part for module in value.modules() for part in _plain_values(vars(module))]
    elif isinstance(value, partial):
        parts = [object_digest(value.func), *_plain_values(dict(enumerate(value.args)) | value.keywords)]  # type: ignore[arg-type]
    elif inspect.isfunction(value):
        seen = inspect.getclosurevars(value)
        defaults = {name: parameter.default for name, parameter in inspect.signature(value).parameters.items()}
        parts = [_code(value), *_plain_values({**seen.globals, **seen.nonlocals, **defaults})]
    else:
        parts = [_code(value), _code(type(value)), *_plain_values(getattr(value, "__dict__", {}))]
    return f"{digest_of(*parts):016x}"
