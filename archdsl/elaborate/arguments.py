"""The arguments of one step: checked against what it takes, and with its block's `init` filled in."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..diagnostics import closest, error
from ..ir.lengths import plain
from ..ops import Op
from ..ops.arguments import rule_of
from ..ops.convolution import Weighted
from ..ops.initialization import SCHEME, SCHEMES
from .values import Argument, match_arguments, show


def checked_scheme(scheme: Any) -> Any:
    if not SCHEME.accepts(scheme):
        raise error("argument", f"init takes {SCHEME.description}, but got {show(scheme)}", hint=_init_hint(scheme))
    return scheme


def checked_arguments(kind: type[Op], given: Mapping[str, Argument], scheme: Any) -> dict[str, Any]:
    arguments = {name: plain(argument.value) for name, argument in given.items()}
    for name, parameter in kind.signature().items():
        rule = rule_of(parameter.annotation)
        if name not in arguments and parameter.default is parameter.empty:
            raise error("argument", f"{kind.name} needs the argument {name!r}")
        if name in arguments and not rule.accepts(arguments[name]):
            message = f"{name} must be {rule.description}, but got {show(arguments[name])}"
            raise error("argument", message, given[name].span, _hint(kind, name, arguments[name]))
    if issubclass(kind, Weighted) and scheme not in kind.ignored_schemes:
        arguments.setdefault("init", scheme)
    return arguments


def output_arguments(positional: Sequence[Argument], keywords: Mapping[str, Argument]) -> tuple[float, str]:
    """The weight of a side output's loss, and when it is computed."""
    given = match_arguments("output", ["weight", "when"], positional, keywords)
    weight = plain(given["weight"].value) if "weight" in given else 1
    when = given["when"].value if "when" in given else "always"
    if type(weight) not in (int, float) or weight < 0 or when not in ("always", "train"):
        raise error("argument", "an output takes a weight of 0 or more, and when = 'train' or 'always'")
    return weight, when


def _hint(kind: type[Op], name: str, value: Any) -> str | None:
    if name == "init":
        return _init_hint(value)
    if type(value) is int and value > 1 and name in ("bias", "momentum"):
        return f"input widths are inferred, so {kind.name} takes no such argument"
    return "use // or round() to get a whole number" if type(value) is float and value >= 1 else None


def _init_hint(scheme: Any) -> str | None:
    if type(scheme) is str:
        return (name := closest(scheme, SCHEMES)) and f"did you mean {name!r}?"
    # `identity` and `normal` mean something without their quotes too.
    return f"a string needs quotes: '{show(scheme)}'" if SCHEME.accepts(show(scheme)) else None
