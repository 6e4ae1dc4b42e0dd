"""An expression for each setting, given its value in every row: a literal, a parameter, or a loop's variable."""

from collections import Counter
from collections.abc import Iterator, Mapping
from math import isclose
from typing import Any

from ...ops.code import REQUIRED, fresh_name, is_plain_name
from .class_count import CLASSES
from .printing import Code, Text, literal
from .templates import Row, Value

FACTORS = range(2, 9)
DIVISORS = (2, 4, 8, 16, 32)
SHORTEST_PROGRESSION = 5
Column = Mapping[Row, Any]


def needs_classes(value: Any) -> bool:
    return any(map(needs_classes, value)) if type(value) is tuple else getattr(value, "needs_classes", False)


def _same(a: Any, b: Any) -> bool:
    return type(a) is type(b) and a == b


def _is_constant(values: list[Any]) -> bool:
    return all(_same(value, values[0]) for value in values)


def _fresh(name: str, taken: set[str]) -> str:
    return fresh_name(name.lstrip("_") if is_plain_name(name.lstrip("_")) else "value", taken)


def _operand(text: str) -> str:
    return f"({text})" if " if " in text or " + " in text or " and " in text or text.startswith("lambda") else text


class Scope:
    """Where everything is known, as in the top class."""

    depth = 0  # of loops

    def __init__(self, taken: set[str]) -> None:
        self.taken = taken

    def expression(self, value: Value, is_minor: bool = False) -> str:
        """A value that `is_minor` should rather be worked out from another than name a parameter."""
        return literal(next(iter(value.column.values())))


class ClassScope(Scope):
    """Gives a class the parameters that its uses need. `known` has what the spec calls their arguments."""

    def __init__(self, taken: set[str], uses: int, known: dict[str, Column]) -> None:
        super().__init__(set(taken))
        self.uses = uses
        self.parameters: dict[str, Value] = {}
        self.known = {_fresh(name, self.taken): column for name, column in known.items()}
        self.products = Counter[str]()  # how often each is written
        self.locals: dict[str, str] = {}
        self.skips_minor = True  # until every other value has been seen

    def expression(self, value: Value, is_minor: bool = False) -> str:
        values = list(value.column.values())
        is_partial = len(values) < self.uses
        if self.skips_minor and (is_minor or is_partial):
            return ""
        if all(each is CLASSES for each in values):
            self._declare(CLASSES, value._replace(column=dict.fromkeys(range(self.uses), CLASSES)))
            return CLASSES
        is_fixed = _is_constant(values) and not needs_classes(values[0])
        if is_fixed and not value.is_width:
            # Among a few of the uses, a stride may be constant by chance.
            own = self.parameters.get(value.name)
            return value.name if own and is_partial and _fits(value.column, own.column) else literal(values[0])
        columns = {name: own.column for name, own in self.parameters.items()}
        columns |= {name: column for name, column in self.known.items() if name not in columns}
        names = sorted(columns, key=lambda name: not (name in value.name or value.name in name))
        for template, used in _formulas(value, {name: columns[name] for name in names}, is_fixed):
            for name in used:
                if name not in self.parameters or (name == value.name and self.parameters[name].default is REQUIRED):
                    self._declare(name, (value if template == "{}" else Value(name, {}))._replace(column=columns[name]))
            formula = template.format(*used)
            if template == "{} * {}" and not (self.skips_minor or is_partial):
                self.products[formula] += 1
            return self.locals.get(formula, formula)
        if is_fixed:
            return literal(values[0])
        is_second_width = value.is_width and value.name in self.taken and value.name != "in_channels"
        name = _fresh("hidden" if is_second_width else value.name, self.taken)
        self._declare(name, value)
        return name

    def name_products(self) -> None:
        self.locals = {formula: fresh_name("hidden", self.taken) for formula, n in self.products.items() if n > 2}

    def _declare(self, name: str, value: Value) -> None:
        values = list(value.column.values())
        usual = Counter(values).most_common(1)[0][0]
        if isinstance(usual, Code):
            default = REQUIRED if needs_classes(usual) else usual
        elif any(_same(each, value.default) for each in values) and not (value.is_width and value.default != 1):
            default = value.default
        else:
            default = REQUIRED
        if len(values) < self.uses and default is REQUIRED:
            default = None
        self.parameters[name] = value._replace(name=name, default=default)

    def signature(self) -> list[Value]:
        order = {name: position for position, name in enumerate(self.known)}
        return sorted(
            self.parameters.values(), key=lambda own: (own.default is not REQUIRED, order.get(own.name, len(order)))
        )


def _fits(column: Column, other: Column, compute: Any = lambda x: x) -> bool:
    return all(row in other and _same(value, compute(other[row])) for row, value in column.items())


Formulas = Iterator[tuple[str, tuple[str, ...]]]  # each a template, and the names that go into it


def _formulas(value: Value, columns: dict[str, Column], is_fixed: bool) -> Formulas:
    """Ways to work the value out from named columns, best first: as the spec most likely did."""
    column, kinds = value.column, {type(each) for each in value.column.values()}
    yield from (("{}", (name,)) for name, other in columns.items() if _fits(column, other))
    whole = {name: other for name, other in columns.items() if all(type(each) is int for each in other.values())}
    if kinds == {bool}:
        yield from _conditions(column, columns)
    elif kinds == {int} and value.is_width:
        yield from _widths(column, whole, is_fixed)
    elif kinds == {int} and value.name == "padding":
        yield from _paddings(column, whole)


def _conditions(column: Column, columns: dict[str, Column]) -> Formulas:
    for name, other in columns.items():
        kinds = {type(each) for each in other.values()}
        if kinds == {bool} and _fits(column, other, lambda x: not x):
            yield "not {}", (name,)
        # A stride often comes with a change of shape, but is seldom the whole reason for a step.
        if kinds <= {int, float} and name != "stride" and min(other.values()) in (0, 1):
            for least in (0, 1):
                if _fits(column, other, lambda x, least=least: x > least):
                    yield f"{{}} > {least}", (name,)


def _paddings(column: Column, whole: dict[str, Column]) -> Formulas:
    for name, other in whole.items():
        if _fits(column, other, lambda x: x // 2):
            yield "{} // 2", (name,)
        for scale, scales in whole.items():
            if _fits(column, {row: other[row] // 2 * scales[row] for row in other if row in scales}):
                yield "{} // 2 * {}", (name, scale)


def _widths(column: Column, whole: dict[str, Column], is_fixed: bool) -> Formulas:
    for name, other in whole.items():
        for factor, factors in whole.items():
            is_factor = factor != name and 0 < max(factors.values()) <= max(FACTORS) and len({*factors.values()}) > 1
            if is_factor and _fits(column, {row: other[row] * factors[row] for row in other if row in factors}):
                yield "{} * {}", (factor, name)
    for name, other in whole.items():
        if max(other.values()) >= max(FACTORS):
            yield from ((f"{n} * {{}}", (name,)) for n in FACTORS if _fits(column, other, lambda x, n=n: n * x))
        if not is_fixed:
            yield from ((f"{{}} // {n}", (name,)) for n in DIVISORS if _fits(column, other, lambda x, n=n: x // n))


class LoopScope(Scope):
    """Inside a loop, whose rows are the outer rows, each with a turn."""

    def __init__(self, outer: Scope, counts: dict[Row, int], has_table: bool = False) -> None:
        """If it `has_table`, whatever varies goes in there."""
        super().__init__(set(outer.taken))
        self.outer, self.counts, self.depth = outer, counts, outer.depth + 1
        self.counter = fresh_name("ijk"[min(outer.depth, 2)], self.taken)
        self.has_table, self.is_counted = has_table, False
        self.variables: dict[str, dict[Row, list[Any]]] = {}

    def expression(self, value: Value, is_minor: bool = False) -> str:
        series: dict[Row, list[Any]] = {}
        for (row, _), each in value.column.items():
            if row not in series:
                series[row] = [value.column.get((row, turn), each) for turn in range(self.counts[row])]

        def outer(column: dict[Row, Any], is_minor: bool = is_minor, **changes: Any) -> str:
            return self.outer.expression(value._replace(column=column, **changes), is_minor)

        firsts = {row: values[0] for row, values in series.items()}
        if all(map(_is_constant, series.values())):
            return outer(firsts)
        longer = {row: values for row, values in series.items() if len(values) > 1}
        if not self.has_table and all(_is_constant(values[1:]) for values in longer.values()):
            self.is_counted = True
            first, rest = (
                outer(firsts),
                outer({row: values[1] for row, values in longer.items()}, True, name=f"later_{value.name}"),
            )
            plain = {("False", "True"): f"{self.counter} > 0", ("True", "False"): f"{self.counter} == 0"}
            if rest == "False" and first != "True":
                return f"{_operand(first)} and {self.counter} == 0"
            return plain.get((first, rest)) or f"{_operand(first)} if {self.counter} == 0 else {_operand(rest)}"
        steps = {row: _step(values) for row, values in longer.items()}
        is_regular = len(set(self.counts.values())) > 1 or max(self.counts.values()) >= SHORTEST_PROGRESSION
        if not self.has_table and None not in steps.values() and (is_regular or value.name == "number"):
            self.is_counted = True
            steps = dict.fromkeys(series, next(iter(steps.values()))) | steps
            first, step = outer(firsts), outer(steps, True, name=f"{value.name}_step", default=REQUIRED)
            rise = self.counter if step == "1" else f"{self.counter} * {_operand(step)}"
            return rise if first in ("0", "0.0") else f"{_operand(first)} + {rise}"
        for name, other in self.variables.items():
            if repr(other) == repr(series):
                return name
        self.variables[name := _fresh(value.name, self.taken)] = series
        return name

    def clause(self) -> Text:
        """`for ... in ...`. It can be written only once the body has been."""
        if not self.variables:
            depth = self.outer.expression(Value("depth", self.counts))
            return Text(f"for {self.counter if self.is_counted else '_'} in range({depth})")
        names, tables = list(self.variables), {}
        for row, count in self.counts.items():
            columns = [series.get(row, [None] * count) for series in self.variables.values()]
            tables[row] = tuple(columns[0] if len(columns) == 1 else zip(*columns, strict=True))
        items = Text(self.outer.expression(Value(f"{names[0]}s" if len(names) == 1 else "rows", tables)))
        if items.head == literal(table := next(iter(tables.values()))):
            items = Text("", [Text(literal(entry)) for entry in table], brackets="[]")
        targets = ", ".join(names)
        if not self.is_counted:
            return items._replace(head=f"for {targets} in {items.head}")
        return Text(f"for {self.counter}, {f'({targets})' if len(names) > 1 else targets} in enumerate", [items])


def _step(values: list[Any]) -> float | None:
    """By how much they rise each time, if that is always the same."""
    if all(type(value) is int for value in values):
        step = values[1] - values[0]
        return step if values == [values[0] + turn * step for turn in range(len(values))] else None
    if not all(type(value) is float for value in values):
        return None
    step = float(f"{(values[-1] - values[0]) / (len(values) - 1):.13g}")
    return step if all(isclose(x, values[0] + turn * step, rel_tol=1e-12) for turn, x in enumerate(values)) else None
