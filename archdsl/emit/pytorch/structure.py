"""Decides what each step becomes: a module, part of an `nn.Sequential`, or lines of a `forward`."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import groupby, pairwise

from ...ir import Group, Layer, Merge, Network, Output, Path, Step, layers_of, steps_of, walk
from ...ops import OPS, op_of
from ...ops.code import Call
from ...support.folding import counter_of
from .class_count import class_count
from .forward import Forward
from .members import APPEND, Members
from .printing import attribute, literal
from .statements import Statement

# So many steps of a loop, with a counter in their labels, are registered in a loop too.
LONG_LOOP = 5
ATTENDED = ("query", "key", "value", "bias", "mask")


class Instance(Call):
    """One use of a generated class. Its `head` and `parts` are filled in once all uses of the class are known."""

    def __init__(self, step: Step, name: str, members: Members, forward: Forward) -> None:
        super().__init__(name)
        self.step, self.name, self.forward = step, name, forward
        self.members, self.is_sequential = members.statements, members.is_sequential


def place_of(step: Step) -> Hashable:
    """Equal for the steps that one piece of the spec gave rise to."""
    return step.span.source.name, step.span.start, step.span.end


class Structure:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.instances: list[Instance] = []  # inner ones first
        self.steps: dict[Call, Step] = {}  # that each module stands for
        every = list(walk(network.body))
        self.readers = Counter(tensor for step in every for tensor in _reads(step))
        self.stages = _stages(every)
        # A merge is written the same way in every use: as lines, if a branch ever has a label that lies outside it.
        self.open = {place_of(step) for step in every if type(step) is Merge and not _is_separable(step)}
        attending = (step for step in every if type(step) is Layer and step.op == "attend")
        self.roles = {tensor: role for step in attending for tensor, role in zip(step.inputs, ATTENDED, strict=False)}
        self.first_uses: dict[Path, Step] = {}
        self.class_count = class_count(network)
        self.root = self._instance(network.body, network.name)

    def _is_closed(self, step: Step) -> bool:
        """Whether `step` can be an ordinary module: one tensor in, one out, and all its weights under its own name."""
        if isinstance(step, Layer):
            return not step.follows_sizes
        return _is_separable(step) and self._ends(step) == (step.inputs[:1], (step.output,))

    def _ends(self, step: Step) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The tensors that `step` needs from outside, and those of its own that are needed there."""
        if isinstance(step, Layer):
            return step.inputs, (step.output,)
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
        for position, step in enumerate(group.steps):
            if step.path != (*group.path, str(position)) or step.inputs != (tensor,) or not self._is_module(step):
                return False
            tensor = step.output
        return tensor == group.output and self._only_feed_each_other(group.steps)

    def _only_feed_each_other(self, steps: tuple[Step, ...]) -> bool:
        return all(
            self.readers[step.output] in (1, sum(_reads(each).count(step.output) for each in walk(following)))
            for step, following in pairwise(steps)
        )

    def _is_module(self, step: Step) -> bool:
        """Whether a step without a label is better as a module than as lines of the `forward` around it."""
        if step.reused or place_of(step) in self.open or not self._is_closed(step):
            return False
        if not isinstance(step, Merge):
            return not isinstance(step, Layer) or OPS[step.op].is_module
        braces = [branch for branch in step.branches if isinstance(branch, Group) and not branch.block]
        has_class = getattr(OPS[step.layer.op], "class_name", None) is not None
        return has_class and all(map(self._is_module, step.branches)) and all(map(self._is_chain, braces))

    def _module(self, step: Step, before: Step | None = None) -> Call:
        """The constructor call of a step that follows `before`."""
        call: Call
        if isinstance(step, Layer) and not step.follows_sizes:
            op = op_of(step, self.network)
            call = (self._may_overwrite(step, before) and op.module_in_place()) or op.module()
            if self.class_count:
                self.class_count.mark(step.output, call)
        elif isinstance(step, Merge) and self._is_module(step):
            join = op_of(step.layer, self.network).module()
            call = Call(join.head, *map(self._module, step.branches), *join.parts)
        elif isinstance(step, Group) and not step.block and place_of(step) not in self.stages and self._is_chain(step):
            call = Call("nn.Sequential", *map(self._module, step.steps, (None, *step.steps)))
        else:
            call = self._instance(step, getattr(step, "block", None) or self._class_name(step))
        self.steps[call] = step
        return call

    def _class_name(self, step: Step) -> str:
        if not step.labelled:
            return "Stage" if place_of(step) in self.stages else "Group"
        name = re.sub(r"[\W\d_]", "", step.path[-1].title())
        return name if len(name) > 1 else f"Group{name}"

    def _may_overwrite(self, layer: Layer, before: Step | None) -> bool:
        if not isinstance(before, Layer) or before.labelled or before.output != layer.inputs[0]:
            return False
        return self.readers[before.output] == 1 and op_of(before, self.network).output_is_scratch

    def _instance(self, step: Step, name: str) -> Instance:
        members, is_root = Members(), step is self.network.body
        statements = list(self._inline(step, len(step.path), members))
        if is_root:
            sources, results = {tensor: name for name, tensor in self.network.inputs.items()}, (step.output,)
        else:
            inputs, results = self._ends(step)  # type: ignore[assignment]
            sources = {tensor: f"x{number}" if number > 1 else "x" for number, tensor in enumerate(inputs, 1)}
        forward = Forward(statements, sources, results)
        # A module that someone adds to a network with labels must not become one of its steps.
        if members.is_sequential and not (is_root and any(member.kind != APPEND for member in members.statements)):
            forward = forward.inheriting(members.counts[()])
        self.instances.append(Instance(step, name, members, forward))
        return self.instances[-1]

    def _inline(self, outer: Step, depth: int, members: Members) -> Iterator[Statement]:
        """The statements that run the steps inside `outer`. Adds the modules that they call to `members`."""
        steps = (outer,) if isinstance(outer, Layer) else steps_of(outer)
        is_body = isinstance(outer, Group) and len(outer.path) == depth
        numbered = self._numbered(outer) if isinstance(outer, Group) and is_body else 0
        looped = self._looped(outer) if is_body else set()
        for position, step in enumerate(steps):
            if isinstance(step, Output):
                store = Statement(_escaped(f"outputs[{literal(step.key)}]") + " = {0}", (step.step.output,), ())
                for statement in (*self._inline(step, depth, members), store):
                    yield statement._replace(only_in_training=step.only_in_training)
                continue
            path = step.path[depth:]
            label = step.path[-1] if step.labelled else self.roles.get(step.output)
            is_join = step is outer or (isinstance(outer, Merge) and step is outer.layer)
            # What could be a line of `forward` is a module all the same, if that keeps the numbers in step.
            fills_in = position < numbered and members.comes_next(path) and self._is_module(step)
            if isinstance(step, Layer) and (is_join or not (step.labelled or fills_in)):
                template = op_of(step, self.network).expression(*_fields(step.inputs))
                if template is not None:
                    yield Statement(template, step.inputs, (step.output,), (label,))
                    continue
            if not (members.holds(path) if step.reused else fills_in or self._is_call(step)):
                yield from self._inline(step, depth, members)
                continue
            if not step.reused:
                call = self._module(step, steps[position - 1] if position and fills_in else None)
                members.add(path, call, place_of(step), position in looped)
                self.first_uses[step.path] = step
            yield self._call(step, path, members)

    def _is_call(self, step: Step) -> bool:
        if isinstance(step, Layer) or getattr(step, "block", None):
            return True
        if step.labelled:
            return self._is_closed(step) or (_is_separable(step) and self._has_state(step))
        if place_of(step) in self.stages and _is_separable(step):
            return True
        return self._is_module(step) and self._has_state(step)

    def _call(self, step: Step, path: Path, members: Members) -> Statement:
        inputs, outputs = self._ends(step)
        named = [step] if len(outputs) == 1 else list(walk(step))[:0:-1]
        label_of = {each.output: each.path[-1] for each in named if each.labelled}
        labels = tuple(map(label_of.get, outputs))
        if isinstance(step, Layer) and not OPS[step.op].is_module:
            stored = _escaped(attribute(members.reach(path[:-1]), path[-1]))
            return Statement(op_of(step, self.network).use(stored, "{0}"), inputs, outputs, labels)
        template = f"{_escaped(members.reach(path))}({', '.join(_fields(inputs))})"
        is_last = len(path) == len(inputs) == len(outputs) == 1 and not step.reused
        comment = step.op if isinstance(step, Layer) and not step.labelled else ""
        return Statement(template, inputs, outputs, labels, members.counts[()] - 1 if is_last else None, comment)

    def _numbered(self, group: Group) -> int:
        """How many of its first steps are best kept as modules: up to the last that must be one and has no label."""
        if self._is_chain(group):
            return len(group.steps)
        for position, step in reversed(list(enumerate(group.steps))):
            if not (step.labelled or isinstance(step, Output)) and self._is_module(step) and self._has_state(step):
                end = position + 1
                while end < len(group.steps) and group.steps[end].inputs == (group.steps[end - 1].output,):
                    end += 1
                return end if not any(step.labelled for step in group.steps[:end]) else position
        return 0

    def _looped(self, group: Step) -> set[int]:
        """The positions of the labelled steps that a loop would register as well."""
        found, steps = set[int](), steps_of(group)
        for _, run in groupby(range(len(steps)), lambda position: place_of(steps[position])):
            positions = list(run)
            turns = steps[positions[0] : positions[-1] + 1]
            is_long = len(turns) >= LONG_LOOP or (len(turns) == len(steps) and place_of(group) in self.stages)
            is_counted = is_long and all(step.labelled and counter_of(step.path[-1]) for step in turns)
            if is_counted and self._only_feed_each_other(turns):
                found.update(positions)
        return found

    def _has_state(self, step: Step) -> bool:
        return any(op_of(layer, self.network).expression(*_fields(layer.inputs)) is None for layer in layers_of(step))


def _stages(steps: list[Step]) -> set[Hashable]:
    """The places of the braces that a loop makes several of, and that hold a loop over blocks themselves."""

    def repeated(step: Step) -> list[Step]:
        inner = steps_of(step) if type(step) is Group else ()
        counts = Counter(map(place_of, inner))
        return [each for each in inner if counts[place_of(each)] > 1 and type(each) is Group and not each.reused]

    loops = {id(step): repeated(step) for step in steps}
    stages = [inner for step in steps for inner in loops[id(step)] if not getattr(inner, "block", None)]
    return {place_of(stage) for stage in stages if loops[id(stage)]}


def _is_separable(step: Step) -> bool:
    """Whether all the weights that it uses are under its own name, and it has no side output."""
    inner = list(walk(step))
    own = {each.path for each in inner if each.reused == step.reused}
    return all(
        each.path[: len(step.path)] == step.path and each.path in own and type(each) is not Output for each in inner
    )


def _fields(inputs: tuple[int, ...]) -> list[str]:
    return [f"{{{index}}}" for index in range(len(inputs))]


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _reads(step: Step) -> tuple[int, ...]:
    """The tensors that `step` itself needs: a layer's inputs, or an output that a group takes from further back."""
    if isinstance(step, Layer):
        return step.inputs
    if isinstance(step, Output):
        return step.step.output, step.output
    inner = steps_of(step)
    return () if step.output == (inner[-1].output if inner else None) else (step.output,)
