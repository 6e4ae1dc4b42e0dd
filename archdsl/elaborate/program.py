"""The whole of elaboration: a spec and the user's overrides in, a network and its recipe out."""

from collections.abc import Mapping
from itertools import islice
from os import PathLike
from typing import Any, NamedTuple

from ..diagnostics import ArchError, Diagnostic, Source, Span, error, suggest
from ..ir import Network, Shape
from ..ir.recipe import TEXT_SETTINGS, Recipe
from ..ops.code import HELPERS, RESERVED, is_plain_name
from ..support.garbage import uncollected
from ..syntax import parse_expression
from .budget import LimitError
from .expressions import Evaluator
from .findings import MAX_DIAGNOSTICS, Findings
from .inputs import inputs_of, misordered, smallest_input
from .modules import Modules
from .names import undefined_names
from .recipes import listing_choices, make_part, naming_parts, setting_called, unknown_labels, with_parts, with_setting
from .sources import BUNDLED, Sources
from .steps import Builder
from .values import BROKEN, AlreadyReportedError, Argument, Definition, Scope, match_arguments

RECIPE_PREFIX = "train."
# Finding the smallest input takes up to 30 more passes, which only a spec of ordinary size gets.
MOST_WORK_TO_SEARCH = 50_000


class Expression(str):
    """An override written in the spec language, as `--set` gives it."""


class Program(NamedTuple):
    network: Network
    recipe: Recipe
    arguments: dict[str, Any]  # the value of each of the network's parameters
    overrides: dict[str, Expression]  # what the user set, in a form that can be stored
    warnings: tuple[Diagnostic, ...]
    sources: Sources
    recipe_errors: tuple[Diagnostic, ...] = ()  # what `train` would refuse, though the network itself is sound
    bundled_settings: frozenset[str] = frozenset()  # those of the recipe that come from a bundled spec
    own_settings: frozenset[str] = frozenset()  # those that come from the user's own


@uncollected()
def elaborate(
    spec: str | PathLike[str] | Sources,
    overrides: Mapping[str, Any] | None = None,
    network: str | None = None,
    implied: Mapping[str, Any] | None = None,
    data: str | None = None,
    assumed: Mapping[str, Any] | None = None,
) -> Program:
    """Raises `ArchError` with every error found.

    `overrides` set parameters and, with names that start with `train.`, the recipe. `implied` values come from
    the data set called `data`: they give way to overrides, and the network needn't have such parameters.
    `assumed` values stand in only where there is neither an override nor a default.
    """
    sources = spec if isinstance(spec, Sources) else Sources(spec)

    def attempt(more: Mapping[str, Any]) -> _Elaboration:
        work = _Elaboration(sources)
        work.attempt({**(overrides or {}), **more}, network, implied or {}, data, assumed or {})
        return work

    work = attempt({})
    if work.program:
        return work.program
    found = work.diagnostics
    if work.is_too_small() and work.input and work.evaluator.budget.work < MOST_WORK_TO_SEARCH:
        smallest = smallest_input(work.input, lambda dims: not attempt({"input": dims}).is_too_small())
        hint = smallest and f"the smallest input that works is {smallest}"
        found = tuple(each._replace(hint=hint or each.hint) if each.code == "too-small" else each for each in found)
    raise ArchError(*found)


class _Elaboration:
    def __init__(self, sources: Sources) -> None:
        self.sources, self.evaluator, self.findings = sources, Evaluator(), Findings()
        self.modules = Modules(sources, self.evaluator, self.findings)
        self.overrides: dict[str, Expression] = {}
        self.given_settings: dict[str, Argument] = {}  # the overrides of the recipe
        self.bundled_settings: frozenset[str] = frozenset()
        self.own_settings: frozenset[str] = frozenset()
        self.program: Program | None = None
        self.diagnostics: tuple[Diagnostic, ...] = ()
        self.input: Shape | None = None  # if there is just one

    def attempt(self, *request: Any) -> None:
        program, failure = None, tuple[Diagnostic, ...]()
        try:
            with self.findings.collecting():
                program = self.run(*request)
        except LimitError as problem:
            failure = problem.diagnostics
        except RecursionError:
            failure = (
                Diagnostic("limit", "an expression in this spec nests too deeply", Span(self.sources.main, 0, 0)),
            )
        self.diagnostics = (*self.findings.found.values(), *failure)
        self.program = None if any(found.severity == "error" for found in self.diagnostics) else program

    def is_too_small(self) -> bool:
        return any(found.code == "too-small" for found in self.diagnostics)

    def run(
        self,
        overrides: Mapping[str, Any],
        name: str | None,
        implied: Mapping[str, Any],
        data: str | None,
        assumed: Mapping[str, Any],
    ) -> Program:
        main = self.modules.load(self.sources.main)
        if not (name or self.modules.networks[main.source.name]):
            self._warn_of_names(main)
        definition = self._choose(main, name)
        if not is_plain_name(definition.name) or definition.name in RESERVED or definition.name in HELPERS:
            message = f"the generated PyTorch code can't have a class called {definition.name!r}"
            raise error("reserved", message, definition.span, "give the network another name, in ASCII letters")
        # An override may use the names of the spec's own file and of the files that its network comes from.
        files = [*(ancestor.scope for ancestor in definition.lineage()), main]
        scope = main.child({name: value for file in files for name, value in file.names.items()})

        recipe = None
        with self.findings.collecting():
            recipe = self._recipe(definition, data, overrides, with_parts(scope))
        given = {
            name: self._override(name, value, scope, _wants_text(definition, name))
            for name, value in overrides.items()
            if not name.startswith(RECIPE_PREFIX)
        }
        for name, argument in given.items():
            if name not in definition.parameters and (setting := setting_called(name, recipe or Recipe())):
                hint = f"for the recipe's, write {RECIPE_PREFIX}{setting}"
                raise error("argument", f"{definition.name} has no argument {name!r}", argument.span, hint)
        defaults = {name for name, default in definition.parameters.items() if default} | {*definition.presets}
        implied = {**{name: value for name, value in assumed.items() if name not in defaults}, **implied}
        arguments = {name: Argument(value, definition.span) for name, value in implied.items()}
        arguments |= match_arguments(definition.name, [*dict.fromkeys([*definition.parameters, "input"])], [], given)
        if "input" not in {*arguments, *defaults}:
            hint = f"write network {definition.name}(input = 3x32x32), or pass --input 3x32x32"
            raise error("input", f"{definition.name} doesn't say what its input is", definition.span, hint)
        inner = self.evaluator.enter(definition, arguments, definition.span)
        if "input" in arguments:
            inner.names["input"] = arguments["input"].value
        given_at = arguments.get("input") or definition.presets.get("input")
        span = given_at.span if given_at else definition.scope.span(definition.parameters["input"])
        inputs = inputs_of(inner.names["input"], span)
        for warning in misordered(inputs, span):
            self.findings.add(warning)
        self.input = inputs.get("x") if len(inputs) == 1 else None
        network = Builder(self.evaluator, self.findings, inputs, self.sources.is_stored).network(definition, inner)
        if recipe is None:
            raise AlreadyReportedError
        self._warn_of_names(main)
        warnings = tuple(self.findings.found.values())
        unknown = self._unknown_labels(definition, network, self.given_settings)
        settings = self.bundled_settings, self.own_settings
        return Program(network, recipe, inner.names, self.overrides, warnings, self.sources, unknown, *settings)

    def _unknown_labels(
        self, definition: Definition, network: Network, overrides: Mapping[str, Argument]
    ) -> tuple[Diagnostic, ...]:
        """In the settings that hold on any data set."""
        if any(found.severity == "error" for found in self.findings.found.values()):
            return ()
        in_force: dict[tuple[str | None, str], Argument] = {}
        for ancestor in definition.lineage():
            for (owner, data), settings in self.modules.settings.items():
                in_force |= {(data, field): given for field, given in settings.items() if owner is ancestor}
        kept = [(field, given) for (_, field), given in in_force.items() if field not in overrides]
        return tuple(unknown_labels([*kept, *overrides.items()], network))

    def _warn_of_names(self, main: Scope) -> None:
        if all(found.severity != "error" for found in self.findings.found.values()):
            for warning in islice(undefined_names(main, Evaluator()), MAX_DIAGNOSTICS):
                self.findings.add(warning)

    def _choose(self, main: Scope, name: str | None) -> Definition:
        declared = self.modules.networks[main.source.name]
        if name is None and not declared:
            hint = "a spec needs one, such as: network Net(input = 3x32x32) { ... }"
            raise error("library" if main.names else "no-network", f"{main.source.name} declares no network", hint=hint)
        name = name or declared[-1]
        chosen = main.names.get(name)
        if chosen is BROKEN:
            raise AlreadyReportedError
        if not (isinstance(chosen, Definition) and chosen.kind == "network"):
            raise error("no-network", f"{main.source.name} has no network {name!r}", hint=suggest(name, declared))
        return chosen

    def _recipe(self, definition: Definition, data: str | None, overrides: Mapping[str, Any], scope: Scope) -> Recipe:
        for settings in self.modules.settings.values():
            for field, argument in settings.items():
                with self.findings.collecting():
                    with_setting(Recipe(), [field], *argument)
        merged: dict[str, Argument] = {}
        for on in dict.fromkeys([None, data]):
            for ancestor in definition.lineage():
                merged |= self.modules.settings.get((ancestor, on), {})
        bundled = (field for field, given in merged.items() if given.span.source.name.startswith(str(BUNDLED)))
        self.bundled_settings = frozenset(field for field in bundled if RECIPE_PREFIX + field not in overrides)
        self.own_settings = frozenset(merged) - self.bundled_settings
        try:
            recipe = make_part(Recipe, [], merged)
        except ArchError:
            raise AlreadyReportedError from None
        for name, value in overrides.items():
            if name.startswith(RECIPE_PREFIX):
                path = name.split(".")[1:]
                with listing_choices(path[-1]):
                    given = self._override(name, value, scope, path[-1] in TEXT_SETTINGS)
                recipe, self.given_settings[".".join(path)] = with_setting(recipe, path, *given), given
        return recipe

    def _override(self, name: str, value: Any, scope: Scope, wants_text: bool) -> Argument:
        """The value of an override. A string is an expression, unless the parameter itself holds text."""
        is_expression = isinstance(value, Expression) or (isinstance(value, str) and not wants_text)
        if (
            is_expression
            and wants_text
            and value.isidentifier()
            and not any(value in s.names for s in scope.outwards())
        ):
            # The shell has taken the quotes off `--set scheme='xavier'`.
            is_expression, value = value.lower() == "none" and not name.startswith(RECIPE_PREFIX), str(value)
        source = Source(f"<{name}>", str(value) if is_expression else repr(_from_python(value)))
        self.overrides[name] = Expression(source.text)
        node = parse_expression(source)
        if name.startswith(RECIPE_PREFIX):
            node = naming_parts(node, name.removeprefix(RECIPE_PREFIX))
        value = self.evaluator.evaluate(node, Scope(source, scope))
        return Argument(value, Span(source, 0, len(source.text)))


def _wants_text(definition: Definition, name: str) -> bool:
    if name in definition.presets:
        return type(definition.presets[name].value) is str
    default = definition.parameters.get(name)
    return default is not None and default.data == "string"


def _from_python(value: Any) -> Any:
    """A Python argument as a value of the language."""
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays, and tensors
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return tuple(map(_from_python, value))
    if isinstance(value, Mapping):
        return {key: _from_python(item) for key, item in value.items()}
    if value is None or type(value) in (bool, int, float, str):
        return value
    hint = 'name an op or a block by its text, as in unit="FeaPro1"'
    raise error("type", f"a spec can't take a Python {type(value).__name__}", hint=hint)
