"""Reading the outputs of steps inside a network, whether or not they are modules of their own."""

from collections import Counter
from collections.abc import Sequence

from torch import nn

from ..diagnostics import error, suggest
from ..emit.pytorch import helpers_for, pytorch_source
from ..emit.pytorch.printing import layer_code, literal, submodule
from ..ir import MAIN, Network, Output, Step, layers_of, unused_layers, walk
from ..ops import op_of
from ..runtime import run_source
from ..support.garbage import uncollected

TEMPLATE = """{plain}

{helpers}


class {name}({name}):
    def forward(self, {inputs}):
        {body}
"""


def find_steps(network: Network, names: Sequence[str]) -> dict[str, Step]:
    """By path, in execution order. A name is a path, or else stands for every step with that label, block or op."""
    steps: dict[str, Step] = {}
    uses = Counter[str]()
    every = (step for step in walk(network.body) if step.path and type(step) is not Output)
    # A merge and the layer that ends it have one path and one output.
    distinct = {(step.name, step.output): step for step in every}
    for step in sorted(distinct.values(), key=lambda step: step.output):
        uses[step.name] += 1
        steps[f"{step.name}#{uses[step.name]}" if uses[step.name] > 1 else step.name] = step
    steps[MAIN if MAIN not in steps else ""] = network.body

    def kind(step: Step) -> str | None:
        return getattr(step, "block", None) or getattr(step, "op", None)

    if not names:
        raise error("argument", "name at least one step")
    chosen: set[str] = set()
    for name in names:
        labelled = [key for key, step in steps.items() if step.labelled and step.name.endswith(f".{name}")]
        found = [name] if name in steps else labelled or [key for key, step in steps.items() if kind(step) == name]
        if not found:
            labels = [step.path[-1] for step in steps.values() if step.labelled]
            hint = suggest(str(name), [*dict.fromkeys([*labels, *filter(None, map(kind, steps.values()))]), *steps])
            raise error("unknown-label", f"{network.name} has no step {name!r}", hint=hint or suggest("", labels))
        chosen.update(found)
    return {key: step for key, step in steps.items() if key in chosen}


@uncollected()
def tapped(model: nn.Module, network: Network, steps: dict[str, Step]) -> nn.Module:
    """Turn `model`, built from `network`, into one that returns these outputs and runs only what they need."""
    wanted = [step.output for step in steps.values()]
    unused = {layer.output for layer in unused_layers(network, wanted)}
    layers = [layer for layer in layers_of(network.body) if layer.output not in unused]
    reads = Counter([*wanted, *(tensor for layer in layers for tensor in layer.inputs)])
    # All at once, since an input may itself be called t1.
    lines = [", ".join(f"t{tensor}" for tensor in network.inputs.values()) + " = " + ", ".join(network.inputs)]
    for layer in layers:
        inputs = [f"t{tensor}" for tensor in layer.inputs]
        lines.append(f"t{layer.output} = {layer_code(op_of(layer, network), layer.path, inputs, submodule)}")
        reads.subtract(layer.inputs)
        lines += [f"del t{tensor}" for tensor in dict.fromkeys(layer.inputs) if not reads[tensor]]
    lines.append("return {" + ", ".join(f"{literal(key)}: t{step.output}" for key, step in steps.items()) + "}")
    parts = {"plain": pytorch_source(network), "helpers": helpers_for("\n".join(lines[:-1]))}
    source = TEMPLATE.format(
        **parts, name=network.name, inputs=", ".join(network.inputs), body="\n        ".join(lines)
    )
    model.__class__ = getattr(run_source(source), network.name)
    return model
