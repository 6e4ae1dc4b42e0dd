"""A rewritten graph as Python source: a subclass of the plain network with a flat `forward`."""

from collections import Counter

from ..emit.pytorch import helpers_for, pytorch_source
from ..ir import Layer, Network, Path
from .graph import Graph, Node

# These also return their input, for its later readers to use. The gradient of those readers then arrives as an
# argument of the backward pass, which adds it while it writes its own: autograd would take another pass to add them.
PASS_INPUT_ON = ("convolve", "norm_act", "max_pool")

TEMPLATE = """{plain}

from archdsl.optimize import fused
{helpers}


def fast_forward(m, t0):
{body}


class {name}({name}):
    def forward(self, x):
        if torch.compiler.is_compiling() or not self._fast_path.applies(self, x):
            return super().forward(x)
        return self._fast_path.run(x)
"""


class FastSource:
    def __init__(self, network: Network, graph: Graph) -> None:
        self.paths: dict[Path, int] = {}  # the modules in `m`
        self.called: set[Path] = set()  # those that run as themselves
        nodes = list(graph.nodes())
        reads = Counter([graph.result, *(tensor for node in nodes for tensor in node.inputs)])
        lines = []
        for node in nodes:
            reads.subtract(node.inputs)
            if "run" in node.options and f"run{node.options['run']} = fused.DenseRun()" not in lines:
                lines.append(f"run{node.options['run']} = fused.DenseRun()")
            passes = node.kind in PASS_INPUT_ON and len(node.inputs) == 1 and reads[node.inputs[0]] > 0
            targets = f"t{node.output}, t{node.inputs[0]}" if passes else f"t{node.output}"
            lines.append(f"{targets} = {self._call(node, passes)}")
            # Dropping names as they die keeps inference's memory to what is live.
            dead = [f"t{tensor}" for tensor in dict.fromkeys(node.inputs) if not reads[tensor]]
            dead += [f"run{node.options['run']}"] if "run" in node.options and "goes_on" not in node.options else []
            lines += [f"del {', '.join(dead)}"] if dead else []
        body = "\n".join(f"    {line}" for line in [*lines, f"return t{graph.result}"])
        helpers = helpers_for(f"def _():\n{body}\n    torch")
        self.text = TEMPLATE.format(plain=pytorch_source(network), helpers=helpers, body=body, name=network.name)

    def _module(self, layer: Layer) -> str:
        return f"m[{self.paths.setdefault(layer.path, len(self.paths))}]"

    def _value(self, value: object) -> str:
        if isinstance(value, list):
            return f"({''.join(f'{self._value(item)}, ' for item in value)})"
        return self._module(value) if isinstance(value, Layer) else repr(value)

    def _call(self, node: Node, passes: bool) -> str:
        inputs = [f"t{tensor}" for tensor in node.inputs]
        if node.layer:
            if expression := node.op.expression(*inputs):
                return expression
            self.called.add(node.layer.path)
            return f"{self._module(node.layer)}({inputs[0]})"
        for name, value in {**node.options, "passes": passes}.items():
            if name == "run":
                inputs.append(f"run=run{value}")
            elif value:
                inputs.append(f"{name}={self._value(value)}")
        return f"fused.{node.kind}({', '.join(inputs)})"
