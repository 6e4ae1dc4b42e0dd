"""Unrolls a network's steps into IR, following the one tensor that flows through them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..diagnostics import ArchError, Diagnostic, Span, error, suggest
from ..ir import MAIN, Group, Layer, Merge, Network, Output, Path, Shape, Step, layers_of
from ..ops import OPS, MergeOp, Op
from ..ops.arguments import SCHEMES, rule_of
from ..syntax import Node
from .budget import MAX_VALUES, STEP_COST, LimitError, over_limit
from .expressions import Evaluator
from .findings import Findings
from .labels import LonePlace, Namespace, Place, check_label
from .operators import items_of
from .values import (
    BROKEN,
    AlreadyReportedError,
    Argument,
    Builtin,
    Definition,
    Partial,
    Scope,
    is_step,
    match_arguments,
    show,
)

# The number of the current tensor after a step has failed.
LOST = -1
LONGEST_TRAIL = 8


class Labelled(NamedTuple):
    """A labelled step, with what it takes to apply it again."""

    output: int
    step: Step | None = None
    node: Node | None = None
    scope: Scope | None = None
    scheme: str = "torch"


class Via(NamedTuple):
    """A turn of a loop, or with a `block`, a call."""

    values: dict[str, Any]
    block: str | None = None
    span: Span | None = None
    turn: int = 0


class Frame:
    """The state of one call of a block."""

    def __init__(self, labels: dict[str, Labelled], scheme: str) -> None:
        self.labels, self.scheme = labels, scheme


class Builder:
    def __init__(self, evaluator: Evaluator, findings: Findings, inputs: dict[str, Shape]) -> None:
        self.evaluator, self.findings, self.budget = evaluator, findings, evaluator.budget
        self.shapes = list(inputs.values())
        self.inputs = {name: tensor for tensor, name in enumerate(inputs)}
        self.side_outputs: dict[str, int] = {}
        self.may_output = True
        evaluator.shape_of = lambda token, scope: self._shape_of(self._labelled(token, scope).output)
        self.frame = Frame({}, "torch")
        self.trail: list[Via] = []
        self.reusing = False
        self.move_to(0)

    def move_to(self, tensor: int) -> None:
        self.current = tensor
        self.evaluator.shape = BROKEN if tensor == LOST else self.shapes[tensor]

    def _shape_of(self, tensor: int) -> Shape:
        if tensor == LOST:
            raise AlreadyReportedError
        return self.shapes[tensor]

    def network(self, definition: Definition, scope: Scope) -> Network:
        body = self._block(definition, scope, (), definition.span, False, self.inputs if len(self.inputs) > 1 else {})
        body = body.model_copy(update={"inputs": tuple(self.inputs.values())})
        outputs = {MAIN: body.output, **self.side_outputs}
        return Network(name=definition.name, inputs=self.inputs, outputs=outputs, shapes=tuple(self.shapes), body=body)

    def _block(
        self, definition: Definition, scope: Scope, path: Path, span: Span, labelled: bool, inputs: dict[str, int]
    ) -> Group:
        """Run a block's body in `scope`, which holds its arguments."""
        numbers = {name: value for name, value in scope.names.items() if type(value) in (int, float)}
        scheme = "torch" if definition.kind == "network" else self.frame.scheme
        with self._in_frame(
            Frame({name: Labelled(tensor) for name, tensor in {"in": self.current, **inputs}.items()}, scheme)
        ):
            return self._group(
                definition.body, scope, Place(path), span, labelled, block=definition.name, arguments=numbers
            )

    @contextmanager
    def _in_frame(self, frame: Frame) -> Iterator[None]:
        outer, self.frame = self.frame, frame
        try:
            yield
        finally:
            self.frame = outer

    def _common(self, path: Path, inputs: tuple[int, ...], span: Span, labelled: bool) -> dict[str, Any]:
        return dict(path=path, inputs=inputs, output=self.current, span=span, labelled=labelled, reused=self.reusing)  # noqa: C408

    def _group(self, node: Node, scope: Scope, place: Place, span: Span, labelled: bool, **extra: Any) -> Group:
        start = self.current
        with self.budget.nested():
            self._statements(node.children if node.data == "body" else [node], scope.child(), place)
        return Group(**self._common(place.positions.path, (start,), span, labelled), steps=tuple(place.steps), **extra)

    def _statements(self, nodes: list[Node], scope: Scope, place: Place) -> None:
        for node in nodes:
            try:
                self.budget.spend(STEP_COST)
                self._statement(node, scope, place)
            except LimitError as problem:
                raise problem.at(scope.span(node)) from None
            except ArchError as problem:
                notes = self._trail() if problem.diagnostics else ()
                for found in problem.at(scope.span(node)).diagnostics:
                    self.budget.spend(100 * STEP_COST)  # finding a hint is slow
                    self.findings.add(found._replace(notes=found.notes + notes))
                if node.data not in ("let", "function", "expect", "init"):
                    self.move_to(LOST)

    def _trail(self) -> tuple[str, ...]:
        """How elaboration came to be here: the loops and block calls, innermost first."""
        notes = []
        for entry in self.trail[: -LONGEST_TRAIL - 1 : -1]:
            values = ", ".join(f"{name} = {show(value, 40)}" for name, value in entry.values.items())
            notes.append(
                f"in {entry.block}({values}), called at {entry.span}".replace("()", "")
                if entry.block
                else f"with {values}"
                if values
                else f"in turn {entry.turn} of repeat"
            )
        return (*notes, *["..."] * (len(self.trail) > LONGEST_TRAIL))

    @contextmanager
    def _via(self, entry: Via) -> Iterator[None]:
        self.trail.append(entry)
        try:
            yield
        finally:
            self.trail.pop()

    def _statement(self, node: Node, scope: Scope, place: Place) -> None:
        evaluate = self.evaluator.evaluate
        match node.data:
            case "let" | "function":
                self.evaluator.define(node, scope)
            case "expect":
                self._expect(node.children[0], scope)
            case "init":
                scheme = evaluate(node.children[0], scope)
                if scheme not in SCHEMES:
                    raise error(
                        "argument", f"there is no init scheme {show(scheme)}", hint=suggest(str(scheme), SCHEMES)
                    )
                self.frame.scheme = scheme
            case "chain":
                self._statements(node.children, scope, place)
            case "repeat":
                count = evaluate(node.children[0], scope)
                if type(count) is not int or count < 0:
                    raise error("type", f"repeat needs a whole number of 0 or more, but got {show(count)}")
                self.budget.spend(count)
                for turn in range(count):
                    with self._via(Via({}, turn=turn + 1)):
                        self._statements(node.children[1].children, scope.child(), place)
            case "loop":
                target, items, body = node.children
                for item in items_of(self.budget.admit(evaluate(items, scope))):
                    inner = scope.child()
                    self.evaluator.unpack(target, item, inner)
                    with self._via(Via(inner.names)):
                        self._statements(body.children, inner.child(), place)
            case "choice":
                taken = node.children[1 if evaluate(node.children[0], scope) else 2]
                if taken is not None:
                    self._statements(taken.children if taken.data == "body" else [taken], scope.child(), place)
            case "reference":
                self.move_to(self._labelled(node.children[0], scope).output)
            case "reuse":
                place.steps.append(self._reuse(self._labelled(node.children[0], scope), scope.span(node)))
            case "output":
                self._output(node, scope, place)
            case "labelled":
                self._label(node, scope, place)
            case _:
                place.steps.append(self._step(node, scope, place.claim(), place.labels))

    def _expect(self, condition: Node, scope: Scope) -> None:
        if self.evaluator.evaluate(condition, scope):
            return
        sides = condition.children[::2] if condition.data == "comparison" else []
        values = [
            (scope.span(side).text, show(self.evaluator.evaluate(side, scope))) for side in sides if side.data != "size"
        ]
        found = " and ".join(f"{text} is {value}" for text, value in values if text != value)
        span = scope.span(condition)
        raise error("expect", f"expected {span.text}" + (f", but {found}" if found else ""), span)

    def _output(self, node: Node, scope: Scope, place: Place) -> None:
        given = match_arguments("output", ["weight", "when"], *self.evaluator.arguments(node.children[0], scope))
        weight = given["weight"].value if "weight" in given else 1
        when = given["when"].value if "when" in given else "always"
        if type(weight) not in (int, float) or weight < 0 or when not in ("always", "train"):
            raise error("argument", "an output takes a weight of 0 or more, and when = 'train' or 'always'")
        if any(entry.block for entry in self.trail) or self.reusing or not self.may_output:
            raise error("output", "a side output must stand in the network itself, not in a block or another output")
        start, self.may_output = self.current, False
        # Nothing outside may depend on steps that don't always run.
        with self._in_frame(Frame(dict(self.frame.labels), self.frame.scheme) if when == "train" else self.frame):
            try:
                self._label(node.children[1], scope, place)
            finally:
                self.may_output = True
        step = place.steps.pop()
        if step.name == MAIN:
            raise error("label", f"{MAIN!r} is the name of the main output")
        self.side_outputs[step.name] = step.output
        self.move_to(start)
        own: dict[str, Any] = {"step": step, "key": step.name, "weight": weight, "only_in_training": when == "train"}
        place.steps.append(Output(**self._common(step.path, (start,), scope.span(node), False), **own))

    def _label(self, node: Node, scope: Scope, place: Place) -> None:
        token, inner = node.children
        label, scheme = self.evaluator.label(token, scope), self.frame.scheme
        try:
            parts = tuple(label.split(".")) if token.type == "LABEL" else (label,)
            for part in parts:
                check_label(part)
            path = place.claim(parts)
        except ArchError as problem:
            self.frame.labels[label] = Labelled(LOST)
            raise problem.at(scope.span(token)) from None
        # A reuse must see today's values, whatever a later `let` rebinds.
        frozen = Scope(scope.source, scope.parent, scope.names)
        try:
            step = self._step(inner, scope, path, None)
        except ArchError:
            self.frame.labels[label] = Labelled(LOST)
            raise
        place.steps.append(step)
        self.frame.labels[label] = Labelled(self.current, step, inner, frozen, scheme)

    def _labelled(self, token: Any, scope: Scope) -> Labelled:
        label = self.evaluator.label(token, scope)
        if label not in self.frame.labels:
            if "in" not in self.frame.labels:
                raise error("reuse", f"this step can't be reused, because it refers to {label!r} outside itself")
            hint = suggest(label, self.frame.labels)
            raise error("unknown-label", f"no earlier step in this block is labelled {label!r}", hint=hint)
        return self.frame.labels[label]

    def _reuse(self, first: Labelled, span: Span) -> Step:
        if LOST in (first.output, self.current):
            raise AlreadyReportedError
        if first.step is None or first.node is None or first.scope is None:
            raise error("reuse", "only a step can be reused, and this is an input")
        was_reusing, self.reusing = self.reusing, True
        try:
            with self._in_frame(Frame({}, first.scheme)):
                again = self._step(first.node, first.scope, first.step.path, None)
        finally:
            self.reusing = was_reusing
        if self.current != LOST and self._modules(again) != self._modules(first.step):
            before, now = (self.shapes[step.inputs[0]] for step in (first.step, again))
            raise error("reuse", f"{first.step.path[-1]!r} was built for the input {before}, and doesn't fit {now}")
        return again.model_copy(update={"span": span})

    def _modules(self, step: Step) -> list[Any]:
        """What decides whether two steps can be the same module."""
        return [
            (layer.path, self._op(OPS[layer.op], layer.inputs, layer.arguments).module().key())
            for layer in layers_of(step)
        ]

    def _step(self, node: Node, scope: Scope, path: Path, around: Namespace | None) -> Step:
        """A step that takes a name. `around` is the scope of labels around it, or None if it has a label itself."""
        span, labelled = scope.span(node), around is None
        if node.data not in ("apply", "merge"):
            return self._group(node, scope, Place(path), span, labelled)
        callee, *rest = node.children
        arguments = rest.pop(0) if rest and rest[0].data == "arguments" else None
        value = self.evaluator.evaluate(callee, scope)
        if isinstance(value, Definition) and value.kind == "function" and arguments:
            value, arguments = self.evaluator.evaluate(Node("call", [callee, arguments], node.meta), scope), None
        if isinstance(value, Builtin):  # `abs` and `sum` are functions in an expression, and ops here
            value = OPS.get(value.name, value)
        if not is_step(value):
            hint = "the parameter hides the op of that name: rename it" if scope.span(callee).text in OPS else None
            raise error("type", f"a step must be an op or a block, but this is {show(value)}", scope.span(callee), hint)
        target = value.target if isinstance(value, Partial) else value
        is_merge = isinstance(target, type) and issubclass(target, MergeOp)
        if is_merge and not rest:
            raise error(
                "merge",
                f"{target.name} needs branches to join",
                hint=f"they go in square brackets: {target.name} [identity, ...]",
            )
        if node.data == "merge" and not is_merge:
            merges = ", ".join(name for name, op in OPS.items() if issubclass(op, MergeOp))
            raise error("merge", f"{target.name} doesn't join branches", scope.span(callee), f"these do: {merges}")
        given = self.evaluator.supply(value, arguments, scope).arguments
        if isinstance(target, Definition):
            return self._call(target, given, path, span, labelled)
        if not is_merge:
            return self._layer(Partial(target, given), (self.current,), path, span, labelled)
        start, labels = self.current, around or Namespace(path)
        names = Namespace(path) if around else labels
        branches = [self._branch(branch, start, scope, names.claim(str(i)), labels) for i, branch in enumerate(rest)]
        layer = self._layer(Partial(target, given), tuple(branch.output for branch in branches), path, span, labelled)
        return Merge(**self._common(path, (start,), span, labelled), branches=tuple(branches), layer=layer)

    def _branch(self, node: Node, start: int, scope: Scope, path: Path, labels: Namespace) -> Step:
        self.move_to(start)
        is_lone = node.data in ("apply", "merge")
        group = self._group(node, scope, (LonePlace if is_lone else Place)(path, labels), scope.span(node), False)
        return group.steps[0] if is_lone and group.steps else group

    def _call(self, definition: Definition, given: dict[str, Argument], path: Path, span: Span, labelled: bool) -> Step:
        if definition.kind == "network" and "input" in definition.parameters:
            given = {
                **given,
                "input": Argument(BROKEN if self.current == LOST else self.shapes[self.current].dims, span),
            }
        scope = self.evaluator.enter(definition, given, span)
        with self._via(Via(scope.names, definition.name, span)):
            return self._block(definition, scope, path, span, labelled, {})

    def _layer(self, call: Partial, inputs: tuple[int, ...], path: Path, span: Span, labelled: bool) -> Layer:
        kind = call.target
        assert isinstance(kind, type)
        arguments = {name: argument.value for name, argument in call.arguments.items()}
        for name, parameter in kind.signature().items():
            rule = rule_of(parameter.annotation)
            if name not in arguments and parameter.default is parameter.empty:
                raise error("argument", f"{kind.name} needs the argument {name!r}")
            if name in arguments and not rule.accepts(arguments[name]):
                value, where = call.arguments[name]
                hint = "use // or round() to get a whole number" if type(value) is float and value >= 1 else None
                if type(value) is int and value > 1 and name in ("bias", "momentum"):
                    hint = f"input widths are inferred, so {kind.name} takes no such argument"
                raise error("argument", f"{name} must be {rule.description}, but got {show(value)}", where, hint)
        if not (kind.is_module or labelled):
            raise error("label", f"{kind.name} needs a label to be stored under", hint=f"write name: {kind.name}(...)")
        if self.frame.scheme in getattr(kind, "schemes", ()):
            arguments.setdefault("init", self.frame.scheme)
        if LOST in inputs:
            raise AlreadyReportedError
        op = self._op(kind, inputs, arguments)
        if max(op.shape.values, op.parameters, op.buffers) > MAX_VALUES:
            raise over_limit(f"this {kind.name} would hold more than the limit of {MAX_VALUES:,} values")
        if op.warning:
            self.findings.add(Diagnostic(kind.name, op.warning, span, severity="warning"))
        self.shapes.append(op.shape)
        self.move_to(len(self.shapes) - 1)
        return Layer(**self._common(path, inputs, span, labelled), op=kind.name, arguments=arguments)

    def _op(self, kind: type[Op], inputs: tuple[int, ...], arguments: dict[str, Any]) -> Op:
        return kind.on([self.shapes[tensor] for tensor in inputs], arguments)
