"""`train` blocks to recipes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import ValidationError

from ..diagnostics import ArchError, Diagnostic, Span, closest, either, error, suggest
from ..ir import Network, layers_of
from ..ir.frozen import Frozen
from ..ir.recipe import KINDS_OF_WEIGHT, PARTS, Recipe
from ..ops import op_of
from ..syntax import Node
from .habits import SETTINGS, spelling_of
from .values import Argument, Scope, match_arguments, show

Part = TypeVar("Part", bound=Frozen)
# The settings that list labels, or have them as their keys.
TAKE_KINDS = ("lr_scale", "no_decay", "optimizers")
TAKE_LABELS = ("freeze", "pretrained", *TAKE_KINDS)


# For these rules of the grammar, the children whose values end up in the result, or are called to give it.
RESULTS = {
    **dict.fromkeys(("sequence", "dictionary", "sum", "product", "conjunction", "disjunction"), slice(None)),
    **dict.fromkeys(("call", "index", "list_comprehension", "dict_comprehension"), slice(1)),
    "conditional": slice(0, None, 2),
    "entry": slice(1, None),
}


def _fields(kind: type[Frozen]) -> list[str]:
    return [name for name in kind.model_fields if name != "kind"]


def make_part(kind: type[Part], positional: Sequence[Argument], keywords: Mapping[str, Argument]) -> Part:
    """An optimiser, a schedule, an augmentation or a whole recipe, from the arguments in a spec."""
    name = show(kind)
    arguments = match_arguments(name, _fields(kind), positional, keywords)
    try:
        return kind(**{field: _called(argument.value) for field, argument in arguments.items()})
    except ValidationError as problem:
        first = problem.errors()[0]
        reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if not first["loc"]:
            raise error("recipe", reason) from None
        field = str(first["loc"][0])
        if field not in arguments:
            raise error("recipe", f"{name} needs the argument {field!r}") from None
        if "expected_tags" in first.get("ctx", {}) or first["type"] in ("model_attributes_type", "union_tag_not_found"):
            reason = f"it takes {either(_choices(field, kind))}, without quotes"
        reason = reason.replace("valid tuple", "list").replace("valid integer", "whole number")
        given = arguments[field]
        raise error("recipe", f"{field} can't be {show(given.value)}: {reason}", given.span) from None


def _choices(field: str, kind: type[Frozen] = Recipe) -> list[str]:
    declared = str(kind.model_fields[field].annotation) if field in kind.model_fields else ""
    return [name for name, part in PARTS.items() if f"recipe.{part.__name__}" in declared]


def with_parts(scope: Scope) -> Scope:
    """A scope for recipes. It gains the parts whose names the spec doesn't use itself."""
    taken = {name for outer in scope.outwards() for name in PARTS.keys() & outer.names.keys()}
    return scope.child({name: part for name, part in PARTS.items() if name not in taken})


def naming_parts(node: Node, field: str) -> Node:
    """Where only a part can be meant, its name means it, whatever else the spec has called so."""
    if node.data == "name" and node.children[0] in PARTS and node.children[0] in _choices(field):
        return Node("recipe_part", node.children, node.meta)
    if node.data not in RESULTS:
        return node
    children, results = list(node.children), RESULTS[node.data]
    children[results] = [
        naming_parts(child, field) if isinstance(child, Node) else child for child in children[results]
    ]
    return Node(node.data, children, node.meta)


@contextmanager
def listing_choices(field: str) -> Iterator[None]:
    """An unknown name in the value of this setting gets the setting's own choices as its hint."""
    try:
        yield
    except ArchError as problem:
        choices = _choices(field)

        def hinted(found: Diagnostic) -> Diagnostic:
            name = found.span.text if found.span and found.code == "unknown-name" and choices else None
            if name is None or (found.hint and (spelling_of(name) or closest(name, choices))):
                return found
            return found._replace(hint=f"{field} takes {', '.join(choices)}")

        raise type(problem)(*map(hinted, problem.diagnostics)) from None


def _called(value: Any) -> Any:
    """`flip` means `flip()`."""
    if type(value) is tuple:
        return tuple(map(_called, value))
    if type(value) is dict:
        return {key: _called(each) for key, each in value.items()}
    return make_part(value, [], {}) if isinstance(value, type) and issubclass(value, Frozen) else value


def setting_called(name: str, recipe: Recipe) -> str | None:
    """The path of a setting of the recipe or of one of its parts, such as optimizer.lr for `lr`."""
    parts = {"": recipe, **{f"{field}.": part for field, part in recipe if isinstance(part, Frozen)}}
    return next((prefix + name for prefix, part in parts.items() if name.split(".")[0] in _fields(type(part))), None)


def with_setting(part: Part, path: Sequence[str], value: Any, span: Span) -> Part:
    """A copy of `part` with the field at `path`, such as optimizer.lr, replaced."""
    field, *rest = path
    fields = _fields(type(part))
    if field not in fields:
        owner = next((name for name, other in PARTS.items() if field in _fields(other)), None)
        hint = (
            SETTINGS.get(field) or suggest(field, fields)
            if not (owner and isinstance(part, Recipe))
            else f"it is an argument, as in {owner}({field} = ...)"
        )
        raise error("recipe", f"{show(type(part))} has no setting {field!r}", span, hint)
    if rest:
        if not isinstance(getattr(part, field), Frozen):
            raise error("recipe", f"{field} has no settings of its own", span)
        value = with_setting(getattr(part, field), rest, value, span)
    current = {name: Argument(getattr(part, name), span) for name in fields}
    return make_part(type(part), [], {**current, field: Argument(value, span)})


def _labels_in(field: str, value: Any) -> Iterable[Any]:
    if field == "whiten":
        return [value]
    return value if field in TAKE_LABELS and type(value) in (tuple, dict) else ()


def unknown_labels(settings: Iterable[tuple[str, Argument]], network: Network) -> Iterator[Diagnostic]:
    named = [
        (field, label, given.span)
        for field, given in settings
        for label in _labels_in(field, given.value)
        if label and type(label) is str and not (field in TAKE_KINDS and label in KINDS_OF_WEIGHT)
    ]
    if not named:
        return
    ops = ((layer, op_of(layer, network)) for layer in layers_of(network.body))
    layers = {layer.name: layer.path for layer, op in ops if op.parameters or op.buffers}
    known = dict.fromkeys(".".join(path[: end + 1]) for path in layers.values() for end in range(len(path)))
    for field, label, span in named:
        parts = label.split(".")
        # Which tensors a layer has is for PyTorch to say, when training starts.
        if label not in known and not any(".".join(parts[:end]) in layers for end in range(1, len(parts))):
            hint = suggest(label, known) or suggest(label, (name for name in known if "." not in name))
            message = f"{field} names {label!r}, but no layer with weights is called that"
            yield Diagnostic("unknown-label", message, span, hint)
