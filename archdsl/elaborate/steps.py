"""Unrolls a network's steps into IR, following the one tensor that flows through them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from ..diagnostics import ArchError, Diagnostic, Span, error
from ..ir import MAIN, Group, Layer, Merge, Network, Output, Path, Shape, Step
from ..ir.lengths import Classes, has_classes, plain
from ..syntax import Node
from .arguments import checked_arguments, checked_scheme, output_arguments
from .budget import STEP_COST, LimitError
from .callees import callee_of, spread
from .expressions import Evaluator
from .findings import Findings
from .frames import Frame, Labelled
from .labels import LonePlace, Namespace, Place, check_label, find_inside, steps_inside
from .operators import items_of
from .tensors import LOST, Tensors
from .trail import Trail, Via
from .traps import misleading_branches, names_in, short_lived_lets
from .values import BROKEN, AlreadyReportedError, Argument, Definition, Partial, Scope, show
from .weights import check_aliases, share_weights


class Builder:
    def __init__(self, evaluator: Evaluator, findings: Findings, inputs: dict[str, Shape], is_stored: bool) -> None:
        """A spec that `is_stored` in a run has been trained as it is, so what only looks wrong can't stop it."""
        self.is_stored = is_stored
        self.current = 0
        self.inspected: set[int] = set()  # the nodes that have been searched for traps
        self.tensors = Tensors(list(inputs.values()), findings)
        self.evaluator, self.findings, self.budget = evaluator, findings, evaluator.budget
        self.inputs = {name: tensor for tensor, name in enumerate(inputs)}
        self.side_outputs: dict[str, int] = {}
        self.may_output = True
        evaluator.tensor = lambda token, scope: self.tensors[
            self._labelled(token, scope).output if token else self.current
        ]
        self.frame = Frame({}, "torch")
        self.trail = Trail()
        self.reusing = False
        self.until: Path | None = None  # the step after which the present call ends
        self.has_ended = False

    def network(self, definition: Definition, scope: Scope) -> Network:
        scope = Scope(scope.source, scope.parent, scope.names)
        if type(scope.names["input"]) is dict:
            scope.names["input"] = {name: self.tensors[tensor].lengths for name, tensor in self.inputs.items()}
        elif type(scope.names["input"]) is tuple:
            scope.names["input"] = self.tensors[0].lengths
        if type(scope.names.get("classes")) is int:
            scope.names["classes"] = Classes(scope.names["classes"])
        body = self._block(definition, scope, (), definition.span, False, self.inputs if len(self.inputs) > 1 else {})
        body = body.model_copy(update={"inputs": tuple(self.inputs.values())})
        outputs = {MAIN: body.output, **self.side_outputs}
        is_in_default = any(default and "classes" in names_in(default) for default in definition.parameters.values())
        network = Network(
            name=definition.name,
            inputs=self.inputs,
            outputs=outputs,
            shapes=tuple(self.tensors.shapes),
            body=body,
            computes_with_classes=self.evaluator.computes_with_classes or is_in_default,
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
        self._inspect(body, short_lived_lets(body, scope, self.trail.around_loop))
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
                notes = self.trail.notes() if problem.diagnostics else ()
                for found in problem.at(scope.span(node)).diagnostics:
                    self.budget.spend(100 * STEP_COST)  # finding a hint is slow
                    self.findings.add(found._replace(notes=found.notes + notes))
                if node.data not in ("let", "function", "expect", "init"):
                    self.current = LOST

    def _statement(self, node: Node, scope: Scope, place: Place) -> None:
        evaluate = self.evaluator.evaluate
        match node.data:
            case "let" | "function":
                self.evaluator.define(node, scope)
            case "expect":
                self.evaluator.expect(node.children[0], scope)
            case "init":
                self.frame.scheme = checked_scheme(plain(evaluate(node.children[0], scope)))
            case "chain":
                self._statements(node.children, scope, place)
            case "repeat":
                count = plain(self.evaluator.operand(node.children[0], scope))
                if type(count) is not int or count < 0:
                    raise error("type", f"repeat needs a whole number of 0 or more, but got {show(count)}")
                self.budget.spend(count)
                for turn in range(count):
                    with self.trail.through(Via({}, turn=turn + 1, around=scope)):
                        self._braces(node.children[1], scope, place)
            case "loop":
                target, items, body = node.children
                for item in items_of(self.budget.admit(evaluate(items, scope))):
                    inner = scope.child()
                    self.evaluator.unpack(target, item, inner)
                    with self.trail.through(Via(inner.names, around=scope)):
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

    def _output(self, node: Node, scope: Scope, place: Place) -> None:
        weight, when = output_arguments(*self.evaluator.arguments(node.children[0], scope))
        if self.trail.is_in_block or self.reusing or not self.may_output:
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
        return self.frame.find(self.evaluator.label(token, scope), self.budget)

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
        if self.current != LOST and self.tensors.modules_of(again) != self.tensors.modules_of(first.step):
            before, now = (self.tensors.shapes[step.inputs[0]] for step in (first.step, again))
            raise error("reuse", f"{first.step.path[-1]!r} was built for the input {before}, and doesn't fit {now}")
        return again.model_copy(update={"span": span})

    def _step(self, node: Node, scope: Scope, path: Path, around: Namespace | None) -> Step:
        """A step that takes a name. `around` is the scope of labels around it, or None if it has a label itself."""
        span, labelled = scope.span(node), around is None
        if node.data == "part":
            return self._part(node, scope, path, around)
        if node.data not in ("apply", "merge"):
            return self._group(node, scope, Place(path), span, labelled)
        call, branches = callee_of(node, scope, self.evaluator)
        if isinstance(call.target, Definition):
            return self._call(call.target, call.arguments, path, span, labelled)
        if not branches:
            return self._layer(call, (self.current,), path, span, labelled)
        self._inspect(node, misleading_branches(call.target.name, branches, scope))
        return self._merge(call, branches, scope, path, span, around)

    def _merge(
        self, call: Partial, nodes: list[Node], scope: Scope, path: Path, span: Span, around: Namespace | None
    ) -> Merge:
        turns = list(spread(nodes, scope, self.evaluator))
        if not turns:
            raise error("merge", f"{call.target.name} has no branches to join, as its comprehension is empty")
        start, labelled, labels = self.current, around is None, around or Namespace(path)
        names = Namespace(path) if around else labels
        branches = []
        for number, (node, turn) in enumerate(turns):
            with self.trail.through(Via(turn.names)) if turn is not scope else nullcontext():
                branches.append(self._branch(node, start, turn, names.claim(str(number)), labels))
            if self.has_ended:
                last = ".".join(self.until or ())
                raise error("until", f"the steps can't end at {last!r}, in a branch of this merge")
        layer = self._layer(call, tuple(branch.output for branch in branches), path, span, labelled)
        return Merge(**self._common(path, (start,), span, labelled), branches=tuple(branches), layer=layer)

    def _branch(self, node: Node, start: int, scope: Scope, path: Path, labels: Namespace) -> Step:
        self.current = start
        is_lone = node.data in ("apply", "merge", "part")
        group = self._group(node, scope, (LonePlace if is_lone else Place)(path, labels), scope.span(node), False)
        return group.steps[0] if is_lone and group.steps else group

    def _call(self, definition: Definition, given: dict[str, Argument], path: Path, span: Span, labelled: bool) -> Step:
        if definition.kind == "network" and "input" in definition.parameters:
            lengths = BROKEN if self.current == LOST else self.tensors[self.current].lengths
            given = {**given, "input": Argument(lengths, span)}
        scope = self.evaluator.enter(definition, given, span)
        with self.trail.through(Via(scope.names, definition.name, span)):
            return self._block(definition, scope, path, span, labelled, {})

    def _layer(self, call: Partial, inputs: tuple[int, ...], path: Path, span: Span, labelled: bool) -> Layer:
        kind = call.target
        assert isinstance(kind, type)
        arguments = checked_arguments(kind, call.arguments, self.frame.scheme)
        if not (kind.is_module or labelled):
            raise error("label", f"{kind.name} needs a label to be stored under", hint=f"write name: {kind.name}(...)")
        given = {name: argument.value for name, argument in call.arguments.items()}
        self.evaluator.computes_with_classes |= any(type(x) is tuple and has_classes(x) for x in given.values())
        layer = self.tensors.apply(
            kind, inputs, arguments, given, span, path=path, labelled=labelled, reused=self.reusing
        )
        self.current = layer.output
        return layer
