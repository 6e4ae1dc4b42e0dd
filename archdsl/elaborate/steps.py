"""Unrolls a network's steps into IR, following the one tensor that flows through them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from ..diagnostics import ArchError, Diagnostic, Span, error, suggest
from ..ir import MAIN, Group, Layer, Merge, Network, Output, Path, Shape, Step, layers_of
from ..ir.lengths import Classes, is_measured, plain
from ..ops import OPS, MergeOp, Op
from ..syntax import Node
from .arguments import checked_arguments, checked_scheme
from .budget import MAX_VALUES, STEP_COST, LimitError, over_limit
from .expressions import Evaluator
from .findings import Findings
from .labels import LonePlace, Namespace, Place, check_label, find_inside, steps_inside
from .lengths import Lengths, bound
from .operators import items_of
from .traps import misleading_branches, short_lived_lets
from .values import (
    BROKEN,
    AlreadyReportedError,
    Argument,
    Builtin,
    Definition,
    Partial,
    Scope,
    Tensor,
    is_step,
    match_arguments,
    show,
)
from .weights import check_aliases, share_weights

# The number of the current tensor after a step has failed.
LOST = -1
LONGEST_TRAIL = 8


class Labelled(NamedTuple):
    """A labelled step, with what it takes to apply it again."""

    output: int
    step: Step | None = None
    node: Node | None = None
    scope: Scope | None = None
    scheme: Any = "torch"


class Via(NamedTuple):
    """A turn of a loop, or with a `block`, a call."""

    values: dict[str, Any]
    block: str | None = None
    span: Span | None = None
    turn: int = 0
    around: Scope | None = None  # the scope outside a loop


class Frame:
    """The state of one call of a block."""

    def __init__(self, labels: dict[str, Labelled], scheme: Any) -> None:
        self.labels, self.scheme = labels, scheme


class Builder:
    def __init__(self, evaluator: Evaluator, findings: Findings, inputs: dict[str, Shape], is_stored: bool) -> None:
        """A spec that `is_stored` in a run has been trained as it is, so what only looks wrong can't stop it."""
        self.is_stored = is_stored
        self.current = 0
        self.inspected: set[int] = set()  # the nodes that have been searched for traps
        self.lengths = Lengths(list(inputs.values()))
        self.evaluator, self.findings, self.budget = evaluator, findings, evaluator.budget
        self.shapes = list(inputs.values())
        self.inputs = {name: tensor for tensor, name in enumerate(inputs)}
        self.side_outputs: dict[str, int] = {}
        self.may_output = True
        evaluator.tensor = lambda token, scope: self._tensor(
            self._labelled(token, scope).output if token else self.current
        )
        self.frame = Frame({}, "torch")
        self.trail: list[Via] = []
        self.reusing = False
        self.until: Path | None = None  # the step after which the present call ends
        self.has_ended = False

    def _tensor(self, tensor: int) -> Tensor:
        if tensor == LOST:
            raise AlreadyReportedError
        return Tensor(self.shapes[tensor], self.lengths.of(tensor, self.shapes[tensor]))

    def network(self, definition: Definition, scope: Scope) -> Network:
        scope = Scope(scope.source, scope.parent, scope.names)
        if type(scope.names["input"]) is dict:
            scope.names["input"] = {name: self._tensor(tensor).lengths for name, tensor in self.inputs.items()}
        elif type(scope.names["input"]) is tuple:
            scope.names["input"] = self._tensor(0).lengths
        if type(scope.names.get("classes")) is int:
            scope.names["classes"] = Classes(scope.names["classes"])
        body = self._block(definition, scope, (), definition.span, False, self.inputs if len(self.inputs) > 1 else {})
        body = body.model_copy(update={"inputs": tuple(self.inputs.values())})
        outputs = {MAIN: body.output, **self.side_outputs}
        network = Network(
            name=definition.name, inputs=self.inputs, outputs=outputs, shapes=tuple(self.shapes), body=body
        )
        share_weights(network)
        check_aliases(network)
        return network

    def _block(
        self, definition: Definition, scope: Scope, path: Path, span: Span, labelled: bool, inputs: dict[str, int]
    ) -> Group:
        """Run a block's body in `scope`, which holds its arguments."""
        numbers = {name: plain(value) for name, value in scope.names.items() if type(plain(value)) in (int, float)}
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
            if node.data == "body" and "block" not in extra:
                self._braces(node, scope, place)
            else:
                self._statements(node.children if node.data == "body" else [node], scope.child(), place)
        return Group(**self._common(place.positions.path, (start,), span, labelled), steps=tuple(place.steps), **extra)

    def _braces(self, body: Node, scope: Scope, place: Place) -> None:
        self._inspect(body, short_lived_lets(body, scope, self.trail[-1].around if self.trail else None))
        self._statements(body.children, scope.child(), place)

    def _inspect(self, node: Node, traps: Iterable[Diagnostic]) -> None:
        if id(node) not in self.inspected:
            self.inspected.add(id(node))
            for trap in traps:
                self.findings.add(trap._replace(severity="warning") if self.is_stored else trap)

    def _statements(self, nodes: list[Node], scope: Scope, place: Place) -> None:
        for node in nodes:
            if self.has_ended:
                return
            try:
                self.budget.spend(STEP_COST)
                self._statement(node, scope, place)
                self.has_ended |= bool(place.steps) and place.steps[-1].path == self.until
            except LimitError as problem:
                raise problem.at(scope.span(node)) from None
            except ArchError as problem:
                notes = self._trail() if problem.diagnostics else ()
                for found in problem.at(scope.span(node)).diagnostics:
                    self.budget.spend(100 * STEP_COST)  # finding a hint is slow
                    self.findings.add(found._replace(notes=found.notes + notes))
                if node.data not in ("let", "function", "expect", "init"):
                    self.current = LOST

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
                self.frame.scheme = checked_scheme(plain(evaluate(node.children[0], scope)))
            case "chain":
                self._statements(node.children, scope, place)
            case "repeat":
                count = plain(evaluate(node.children[0], scope))
                if type(count) is not int or count < 0:
                    raise error("type", f"repeat needs a whole number of 0 or more, but got {show(count)}")
                self.budget.spend(count)
                for turn in range(count):
                    with self._via(Via({}, turn=turn + 1, around=scope)):
                        self._braces(node.children[1], scope, place)
            case "loop":
                target, items, body = node.children
                for item in items_of(self.budget.admit(evaluate(items, scope))):
                    inner = scope.child()
                    self.evaluator.unpack(target, item, inner)
                    with self._via(Via(inner.names, around=scope)):
                        self._braces(body, inner, place)
            case "choice":
                taken = node.children[1 if evaluate(node.children[0], scope) else 2]
                if taken is not None and taken.data == "body":
                    self._braces(taken, scope, place)
                elif taken is not None:
                    self._statements([taken], scope, place)
            case "reference":
                self.current = self._labelled(node.children[0], scope).output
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
        weight = plain(given["weight"].value) if "weight" in given else 1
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
        self.current = start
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
            if inner := self._inside(label):
                return inner
            hint = suggest(label, self.frame.labels)
            raise error("unknown-label", f"no earlier step in this block is labelled {label!r}", hint=hint)
        return self.frame.labels[label]

    def _inside(self, label: str) -> Labelled | None:
        """For `encoder.layer3`, that step of the one labelled `encoder`."""
        parts = label.split(".")
        end = next((end for end in reversed(range(1, len(parts))) if ".".join(parts[:end]) in self.frame.labels), 0)
        if not end:
            return None
        outer = self.frame.labels[".".join(parts[:end])]
        if outer.output == LOST:
            raise AlreadyReportedError
        steps = steps_inside(outer.step, self.budget) if outer.step else {}
        return Labelled(find_inside(steps, ".".join(parts[end:]), ".".join(parts[:end])).output)

    def _part(self, node: Node, scope: Scope, path: Path, around: Namespace | None) -> Step:
        """A call that ends after one of its steps."""
        call, token = node.children
        label, before = self.evaluator.label(token, scope), (self.until, self.has_ended)
        self.until = (*path, *label.split("."))
        try:
            step, has_ended = self._step(call, scope, path, around), self.has_ended
        finally:
            self.until, self.has_ended = before
        if not has_ended and self.current != LOST:
            try:
                find_inside(steps_inside(step, self.budget), label, scope.span(call.children[0]).text)
            except ArchError as problem:
                raise problem.at(scope.span(token)) from None
        return step

    def _reuse(self, first: Labelled, span: Span) -> Step:
        if LOST in (first.output, self.current):
            raise AlreadyReportedError
        if first.step is None or first.node is None or first.scope is None:
            raise error(
                "reuse", "only a step that this block labels can be reused, and not an input or a step inside another"
            )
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
        numbers: dict[int, int] = {}

        def key(layer: Layer) -> Any:
            wiring = [numbers.setdefault(tensor, len(numbers)) for tensor in (*layer.inputs, layer.output)]
            op = self._op(OPS[layer.op], layer.inputs, layer.arguments)
            return layer.path, wiring, op.expression(*map(str, wiring)) if layer.follows_sizes else op.module().key()

        return list(map(key, layers_of(step)))

    def _step(self, node: Node, scope: Scope, path: Path, around: Namespace | None) -> Step:
        """A step that takes a name. `around` is the scope of labels around it, or None if it has a label itself."""
        span, labelled = scope.span(node), around is None
        if node.data == "part":
            return self._part(node, scope, path, around)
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
        self._inspect(node, misleading_branches(target.name, rest, scope))
        start, labels = self.current, around or Namespace(path)
        names = Namespace(path) if around else labels
        branches = []
        for number, (branch, turn) in enumerate(list(self._spread(rest, scope))):
            with self._via(Via(turn.names)) if turn is not scope else nullcontext():
                branches.append(self._branch(branch, start, turn, names.claim(str(number)), labels))
            if self.has_ended:
                raise error(
                    "until", f"the steps can't end at {'.'.join(self.until or ())!r}, in a branch of this merge"
                )
        if not branches:
            raise error("merge", f"{target.name} has no branches to join, as its comprehension is empty")
        layer = self._layer(Partial(target, given), tuple(branch.output for branch in branches), path, span, labelled)
        return Merge(**self._common(path, (start,), span, labelled), branches=tuple(branches), layer=layer)

    def _spread(self, branches: list[Node], scope: Scope) -> Iterator[tuple[Node, Scope]]:
        for node in branches:
            if node.data == "branches":
                yield from ((node.children[0], turn) for turn in self.evaluator.turns(node.children[1:], scope))
            else:
                yield node, scope

    def _branch(self, node: Node, start: int, scope: Scope, path: Path, labels: Namespace) -> Step:
        self.current = start
        is_lone = node.data in ("apply", "merge", "part")
        group = self._group(node, scope, (LonePlace if is_lone else Place)(path, labels), scope.span(node), False)
        return group.steps[0] if is_lone and group.steps else group

    def _call(self, definition: Definition, given: dict[str, Argument], path: Path, span: Span, labelled: bool) -> Step:
        if definition.kind == "network" and "input" in definition.parameters:
            given = {
                **given,
                "input": Argument(BROKEN if self.current == LOST else self._tensor(self.current).lengths, span),
            }
        scope = self.evaluator.enter(definition, given, span)
        with self._via(Via(scope.names, definition.name, span)):
            return self._block(definition, scope, path, span, labelled, {})

    def _layer(self, call: Partial, inputs: tuple[int, ...], path: Path, span: Span, labelled: bool) -> Layer:
        kind = call.target
        assert isinstance(kind, type)
        arguments = checked_arguments(kind, call.arguments, self.frame.scheme)
        if not (kind.is_module or labelled):
            raise error("label", f"{kind.name} needs a label to be stored under", hint=f"write name: {kind.name}(...)")
        if LOST in inputs:
            raise AlreadyReportedError
        op = self._op(kind, inputs, arguments)
        given = {name: argument.value for name, argument in call.arguments.items()}
        sources = list(inputs)
        # A tensor with a fixed number of values can't be reshaped to follow anything.
        may_follow = () if op.regroups and inputs[0] in self.lengths.fixed else kind.follows_sizes
        followed = {name: bound(given[name], sources) for name in may_follow if is_measured(given.get(name))}
        if max(op.shape.values, op.parameters, op.buffers) > MAX_VALUES:
            raise over_limit(f"this {kind.name} would hold more than the limit of {MAX_VALUES:,} values")
        # After a reshape, which axes are spatial is only a guess.
        if op.warning and (kind.name != "linear" or self.lengths.loose_channels.isdisjoint(inputs)):
            self.findings.add(Diagnostic(kind.name, op.warning, span, severity="warning"))
        self.shapes.append(op.shape)
        self.current = len(self.shapes) - 1
        self.lengths.add(self.current, op, sources, self.shapes[inputs[0]])
        return Layer(
            **self._common(path, tuple(sources), span, labelled),
            op=kind.name,
            arguments=arguments | followed,
            follows_sizes=bool(followed),
            takes_classes=tuple(name for name, value in given.items() if isinstance(value, Classes)),
        )

    def _op(self, kind: type[Op], inputs: tuple[int, ...], arguments: dict[str, Any]) -> Op:
        return kind.on([self.shapes[tensor] for tensor in inputs], arguments)
