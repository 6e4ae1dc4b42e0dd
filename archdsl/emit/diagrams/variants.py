"""Telling apart the calls of a block, so that one name never stands for two different things."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from string import ascii_uppercase

from ...ir import Group, walk
from .wiring import Wiring


def arguments_text(call: Group, names: Iterable[str]) -> list[str]:
    values = {name: call.arguments[name] for name in names if name in call.arguments}
    return [f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}" for name, value in values.items()]


class Variants:
    """Calls with the same ops, connected alike, are one variant. A block with several has a letter for each."""

    def __init__(self, wiring: Wiring, root: Group) -> None:
        self.wiring = wiring
        self.calls: dict[str, list[Group]] = defaultdict(list)  # of each block
        self.uses: dict[str, list[Group]] = {}  # of each variant
        self._names: dict[int, str] = {}
        self._varying: dict[str, list[str]] = {}
        for step in walk(root):
            if type(step) is Group and step.block and step is not root:
                self.calls[step.block].append(step)
        for block, calls in self.calls.items():
            first = calls[0].arguments
            names = dict.fromkeys(name for call in calls for name in call.arguments)
            self._varying[block] = [
                name for name in names if any(c.arguments.get(name) != first.get(name) for c in calls)
            ]
            variants = self._variants(calls)
            for index, uses in enumerate(variants):
                letter = ascii_uppercase[index] if index < len(ascii_uppercase) else index + 1
                name = f"{block} {letter}" if len(variants) > 1 else block
                self.uses[name] = uses
                self._names.update((id(call), name) for call in uses)

    def _variants(self, calls: list[Group]) -> list[list[Group]]:
        forms = [self.form(call) for call in calls]
        seen: dict[Hashable, Hashable] = {}
        # Numbers may differ within a variant only as far as the arguments and the input that are shown explain them.
        is_explained = all(
            seen.setdefault((structure, *self._arguments(call), self.wiring.shape_text(call.inputs[0])), captions)
            == captions
            for call, (structure, captions) in zip(calls, forms, strict=True)
        )
        variants = defaultdict(list)
        for call, form in zip(calls, forms, strict=True):
            variants[form[0] if is_explained else form].append(call)
        return list(variants.values())

    def form(self, group: Group) -> tuple[Hashable, Hashable]:
        """Its structure, and its layers' captions."""
        layers, output = self.wiring.layers(group), self.wiring.source(group.output)
        tapped = set(self.wiring.leaving(layers)) - {output}
        ops = tuple((layer.op, layer.output == output, layer.output in tapped) for layer in layers)
        return (ops, self.wiring.pattern(layers)), tuple(self.wiring.ops[layer.output].caption() for layer in layers)

    def _arguments(self, call: Group) -> list[str]:
        return arguments_text(call, self._varying[str(call.block)])

    def name(self, call: Group) -> str:
        return self._names[id(call)]

    def caption(self, call: Group) -> str:
        """Its variant, with the arguments that differ among the block's calls."""
        arguments = ", ".join(self._arguments(call))
        return f"{self.name(call)} ({arguments})" if arguments else self.name(call)
