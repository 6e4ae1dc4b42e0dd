"""Decides what each step becomes: a module, part of an `nn.Sequential`, or lines of a `forward`."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ...ir import Group, Layer, Merge, Network, Output, Path, Step, layers_of, steps_of, walk
from ...ops import OPS, op_of
from ...ops.code import Call
from .forward import Statement, forward_lines
from .printing import attribute, literal, submodule

# An empty module that only gives the steps under it their names.
HOLDER = "nn.Module"


class Instance(Call):
    """One use of a generated class. Its `head` and `parts` are filled in once all uses of the class are known."""

    def __init__(self, step: Step, name: str, members: list["Member"], forward: list[str] | None) -> None:
        super().__init__(name)
        self.step, self.name, self.members = step, name, members
        self.forward = forward  # None for a subclass of nn.Sequential


class Member(NamedTuple):
    path: Path  # relative to the class
    call: Call


class Structure:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.instances: list[Instance] = []  # inner ones first
        self.shapes: dict[Call, str] = {}  # of the calls that change the shape
        self.readers = Counter(tensor for step in walk(network.body) for tensor in _reads(step))
        self.labels = {step.output: step.path[-1] for step in walk(network.body) if step.labelled}
        self.first_uses: dict[Path, Step] = {}
        self.root = self._instance(network.body, network.name)

    def _is_closed(self, step: Step) -> bool:
        """Whether `step` can be a module: one tensor in, one out, and all its weights under its own name."""
        if isinstance(step, Layer):
            return not step.follows_sizes
        return _is_separable(step) and self._ends(step) == (step.inputs[:1], (step.output,))

    def _ends(self, step: Step) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The tensors that `step` needs from outside, and those of its own that are needed there."""
        layers = list(layers_of(step))
        reads = Counter(tensor for each in walk(step) for tensor in _reads(each))
        made = dict.fromkeys(layer.output for layer in layers)
        inputs = sorted((tensor for tensor in reads if tensor not in made), key=lambda x: x != step.inputs[0])
        if step.reused and (first := self.first_uses.get(step.path)):
            now = {old.output: new.output for old, new in zip(layers_of(first), layers, strict=True)}
            return tuple(inputs), tuple(now.get(tensor, step.output) for tensor in self._ends(first)[1])
        outputs = [tensor for tensor in made if reads[tensor] < self.readers[tensor] or tensor == step.output]
        return tuple(inputs), tuple(outputs or [step.output])

    def _is_chain(self, group: Group) -> bool:
        tensor = group.inputs[0]
        if any(self.readers[step.output] > 1 for step in group.steps[:-1]) and not self._is_closed(group):
            return False
        for position, step in enumerate(group.steps):
            if step.path != (*group.path, str(position)) or step.inputs != (tensor,) or not self._is_module(step):
                return False
            tensor = step.output
        return tensor == group.output

    def _is_module(self, step: Step) -> bool:
        """Whether a step without a label is better as a module than as lines of the `forward` around it."""
        if step.reused or not self._is_closed(step):
            return False
        if not isinstance(step, Merge):
            return not isinstance(step, Layer) or OPS[step.op].is_module
        braces = [branch for branch in step.branches if isinstance(branch, Group) and not branch.block]
        has_class = getattr(OPS[step.layer.op], "class_name", None) is not None
        return has_class and all(map(self._is_module, step.branches)) and all(map(self._is_chain, braces))

    def _module(self, step: Step, before: Step | None = None) -> Call:
        """The constructor call of a closed step that follows `before`."""
        call: Call
        if isinstance(step, Layer) and not step.follows_sizes:
            op = op_of(step, self.network)
            call = (self._may_overwrite(step, before) and op.module_in_place()) or op.module()
        elif isinstance(step, Merge) and self._is_module(step):
            join = op_of(step.layer, self.network).module()
            call = Call(join.head, *map(self._module, step.branches), *join.parts)
        elif isinstance(step, Group) and not step.block and self._is_chain(step):
            call = Call("nn.Sequential", *self._chain(step))
        else:
            label = step.path[-1] if step.labelled else "Group"
            call = self._instance(step, getattr(step, "block", None) or label.title().replace("_", ""))
        before_shape, shape = (self.network.shapes[tensor] for tensor in (step.inputs[0], step.output))
        if shape.dims != before_shape.dims:
            self.shapes[call] = f"{shape} values" if shape.rank == 1 else str(shape)
        return call

    def _may_overwrite(self, layer: Layer, before: Step | None) -> bool:
        if not isinstance(before, Layer) or before.labelled or before.output != layer.inputs[0]:
            return False
        return self.readers[before.output] == 1 and op_of(before, self.network).output_is_scratch

    def _chain(self, group: Group) -> list[Call]:
        return list(map(self._module, group.steps, (None, *group.steps)))

    def _instance(self, step: Step, name: str) -> Instance:
        if isinstance(step, Group) and step.steps and len(step.inputs) == 1 and self._is_chain(step):
            instance = Instance(step, name, [Member((), call) for call in self._chain(step)], None)
        else:
            members: dict[Path, Call] = {}
            statements = list(self._inline(step, len(step.path), members))
            if step is self.network.body:
                sources, results = {tensor: name for name, tensor in self.network.inputs.items()}, (step.output,)
            else:
                inputs, results = self._ends(step)
                sources = {tensor: f"x{number}" if number > 1 else "x" for number, tensor in enumerate(inputs, 1)}
            forward = forward_lines(statements, sources, results)
            instance = Instance(step, name, [Member(*member) for member in members.items()], forward)
        self.instances.append(instance)
        return instance

    def _inline(self, outer: Step, depth: int, members: dict[Path, Call]) -> Iterator[Statement]:
        """The statements that run the steps inside `outer`. Adds the modules that they call to `members`."""
        for step in [outer] if isinstance(outer, Layer) else steps_of(outer):
            if isinstance(step, Output):
                store = Statement(_escaped(f"outputs[{literal(step.key)}]") + " = {0}", (step.step.output,), ())
                for statement in (*self._inline(step, depth, members), store):
                    yield statement._replace(only_in_training=step.only_in_training)
                continue
            path = step.path[depth:]
            label = step.path[-1] if step.labelled else None
            is_join = step is outer or (isinstance(outer, Merge) and step is outer.layer)
            if isinstance(step, Layer) and (is_join or not step.labelled):
                op = op_of(step, self.network)
                template = op.expression(*(f"{{{index}}}" for index in range(len(step.inputs))))
                if template is not None:
                    yield Statement(template, step.inputs, (step.output,), (label,))
                    continue
            if step.reused:  # written out only if its first use was
                is_call = any(_is_real(members.get(path[:end])) for end in range(1, len(path) + 1))
            elif step.labelled or isinstance(step, Layer) or getattr(step, "block", None):
                is_whole = isinstance(step, Layer) or getattr(step, "block", None) or self._has_state(step)
                is_call = self._is_closed(step) or bool(is_whole and _is_separable(step))
            else:
                is_call = self._is_module(step) and self._has_state(step)
            if not is_call:
                yield from self._inline(step, depth, members)
                continue
            if not step.reused:
                for end in range(1, len(path)):
                    members.setdefault(path[:end], Call(HOLDER))
                members[path] = self._module(step)
                self.first_uses[step.path] = step
            inputs, outputs = self._ends(step)
            template = _escaped(submodule(path)) + f"({', '.join(f'{{{index}}}' for index in range(len(inputs)))})"
            if isinstance(step, Layer) and not OPS[step.op].is_module:
                template = op_of(step, self.network).use(_escaped(attribute(submodule(path[:-1]), path[-1])), "{0}")
            labels = tuple(self.labels.get(tensor) for tensor in outputs) if len(outputs) > 1 else (label,)
            yield Statement(template, inputs, outputs, labels)

    def _has_state(self, step: Step) -> bool:
        return any(op_of(layer, self.network).expression(*map(str, layer.inputs)) is None for layer in layers_of(step))


def _is_separable(step: Step) -> bool:
    """Whether all the weights that it uses are under its own name, and it has no side output."""
    inner = list(walk(step))
    own = {each.path for each in inner if each.reused == step.reused}
    return all(
        each.path[: len(step.path)] == step.path and each.path in own and type(each) is not Output for each in inner
    )


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _is_real(member: Call | None) -> bool:
    return member is not None and member.head != HOLDER


def _reads(step: Step) -> tuple[int, ...]:
    """The tensors that `step` itself needs: a layer's inputs, or an output that a group takes from further back."""
    if isinstance(step, Layer):
        return step.inputs
    if isinstance(step, Output):
        return step.step.output, step.output
    inner = steps_of(step)
    return () if step.output == (inner[-1].output if inner else None) else (step.output,)
