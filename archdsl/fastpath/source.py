"""A rewritten graph as Python source: a subclass of the plain network with a flat `forward`."""

from collections import Counter

from ..emit.pytorch import helpers_for, pytorch_source
from ..emit.pytorch.printing import layer_code
from ..ir import MAIN, Layer, Network, Path
from .graph import Graph, Node
from .rewrites import rewrite

# These also return their input, for its later readers to use. The gradient of those readers then arrives as an
# argument of the backward pass, which adds it while it writes its own: autograd would take another pass to add them.
PASS_INPUT_ON = ("convolve", "norm_act", "max_pool")

TEMPLATE = """{plain}

from archdsl.fastpath import fused
{helpers}


{functions}


class {name}({name}):
    def forward(self, {inputs}):
        if torch.compiler.is_compiling() or not self._fast_path.applies(self, {inputs}):
            return super().forward({inputs})
        return self._fast_path.run(self, {inputs})
"""


class FastSource:
    def __init__(self, network: Network) -> None:
        self.paths: dict[Path, int] = {}  # the modules in `m`
        self.called: set[Path] = set()  # those that run as themselves
        graph = Graph(network, training=True)
        self.rewrites = rewrite(graph)
        functions = [self._function("in_training", graph, network), "in_eval = in_training"]
        if any(side.only_in_training for side in network.side_outputs):
            rewrite(graph := Graph(network, training=False))
            functions[1] = self._function("in_eval", graph, network)
        code = "\n\n\n".join(functions)
        parts = {"plain": pytorch_source(network), "helpers": helpers_for(f"{code}\ntorch"), "functions": code}
        self.text = TEMPLATE.format(**parts, name=network.name, inputs=", ".join(network.inputs))

    def _function(self, name: str, graph: Graph, network: Network) -> str:
        nodes = list(graph.nodes())
        reads = Counter([*graph.results.values(), *(tensor for node in nodes for tensor in node.inputs)])
        lines, runs = [], set()
        for node in nodes:
            reads.subtract(node.inputs)
            run = f"run{node.options['run']}" if "run" in node.options else None
            if run and run not in runs:
                runs.add(run)
                lines.append(f"{run} = fused.DenseRun()")
            passes = node.kind in PASS_INPUT_ON and len(node.inputs) == 1 and reads[node.inputs[0]] > 0
            targets = f"t{node.output}, t{node.inputs[0]}" if passes else f"t{node.output}"
            lines.append(f"{targets} = {self._call(node, passes)}")
            # Dropping names as they die keeps inference's memory to what is live.
            dead = [f"t{tensor}" for tensor in dict.fromkeys(node.inputs) if not reads[tensor]]
            dead += [run] if run and "goes_on" not in node.options else []
            lines += [f"del {', '.join(dead)}"] if dead else []
        results = {key: f"t{tensor}.contiguous()" for key, tensor in graph.results.items()}
        by_key = ", ".join(f"{key!r}: {value}" for key, value in results.items())
        lines.append(f"return {{{by_key}}}" if len(results) > 1 else f"return {results[MAIN]}")
        inputs = ", ".join(f"t{tensor}" for tensor in network.inputs.values())
        return "\n    ".join([f"def {name}(root, m, {inputs}):", *lines])

    def _module(self, path: Path) -> str:
        return f"m[{self.paths.setdefault(path, len(self.paths))}]" if path else "root"

    def _value(self, value: object) -> str:
        if isinstance(value, list):
            return f"({''.join(f'{self._value(item)}, ' for item in value)})"
        return self._module(value.path) if isinstance(value, Layer) else repr(value)

    def _call(self, node: Node, passes: bool) -> str:
        inputs = [f"t{tensor}" for tensor in node.inputs]
        if node.layer:
            if node.op.is_module and node.op.expression(*inputs) is None:
                self.called.add(node.layer.path)
            return layer_code(node.op, node.layer.path, inputs, self._module)
        for name, value in {**node.options, "passes": passes}.items():
            if name == "run":
                inputs.append(f"run=run{value}")
            elif value:
                inputs.append(f"{name}={self._value(value)}")
        return f"fused.{node.kind}({', '.join(inputs)})"
