"""A stretch of known nodes as one autograd function, which runs one program forward and one backward."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.autograd import Function
from torch.utils._pytree import tree_flatten, tree_unflatten

from ...kernels.cpu import memory
from ...kernels.cpu.formulas import View
from ...kernels.cpu.program import Buffer
from ..graph import Values, arguments_of, call
from .expressions import dependencies
from .values import Shape, Trace, Value, dense_strides, lies_in, order_of, with_last


class _Layout(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: torch.dtype

    @classmethod
    def usual(cls, shape: Shape, strides: Shape, dtype: torch.dtype) -> "_Layout":
        """The stride of an axis of length 1 means nothing, but an odd one misleads PyTorch's batch norm."""
        for order in (range(len(shape)), with_last(1, len(shape))) if len(shape) > 1 else ():
            if lies_in(shape, strides, order):
                return cls(shape, dense_strides(shape, order), dtype)
        return cls(shape, strides, dtype)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")

    def of(self, x: Tensor) -> Tensor:
        """`x` as a kernel may read it, which checks no bounds."""
        if x.shape != self.shape or not x.is_cpu:
            raise RuntimeError(f"a tensor of shape {self.shape} has been replaced since the forward pass")
        if x.stride() == self.strides or lies_in(self.shape, x.stride(), order_of(self.strides)):
            return x if x.dtype is self.dtype else self.empty().copy_(x)
        return self.empty().copy_(x)


class _Input(NamedTuple):
    node: fx.Node
    layout: _Layout
    needs_gradient: bool


class Region:
    """The program's tensors are, in order: the inputs, the outputs, their gradients, and the inputs' gradients."""

    def __init__(
        self, trace: Trace, nodes: list[fx.Node], live: list[fx.Node], values: Values, pool: memory.Pool
    ) -> None:
        """`nodes` have been lowered into `values`, and later nodes read the `live` ones."""
        self.nodes, self.live, self.pool, self.algorithms = nodes, live, pool, trace.tape.schedule.algorithms
        inside = set(nodes)
        self.reads = list({each: None for node in nodes for each in node.all_input_nodes if each not in inside})
        owners = {id(values[node]): node for node in self.reads}
        self.written = {owners[key] for key in trace.written}
        self.inputs = [
            _Input(
                owners[id(x)],
                _Layout.usual(tuple(x.shape), dense_strides(x.shape, order), x.dtype),
                bool(leaf.depends_on),
            )
            for x, order, leaf in trace.inputs.values()
        ]
        # What the graph's own inputs are like is part of the plan's key. The rest is checked in each call.
        self.checked = [each for each in self.inputs if each.node.op != "placeholder"]
        self.numbers = {node: values[node] for node in self.reads if isinstance(values[node], int | float)}
        results, self.structure = tree_flatten([values[node] for node in live])
        self.outputs = [_Layout.usual(y.shape, y.strides, y.dtype) for y in results]
        self.depends_on = [dependencies(y.pieces) for y in results]
        self.trains, self.is_mixed = any(self.depends_on), trace.is_mixed
        self.gradients = self._schedule(trace, results)
        (setup, self.forward, self.backward), self.kept_size = trace.tape.schedule.program().finish()
        self.saved = [index for index in self.backward.tensors if index < len(self.inputs)]
        if setup.steps:
            setup([each.layout.of(values[each.node]) for each in self.inputs])
        # The plan's key also holds the strides of the graph's own inputs, so those that fit now always will.
        fitting = {
            index
            for index, (node, layout, _) in enumerate(self.inputs)
            if node.op == "placeholder" and lies_in(layout.shape, values[node].stride(), order_of(layout.strides))
        }
        self.read_forward = [index for index in self.forward.tensors if index < len(self.inputs)]
        self.converted = [index for index in self.read_forward if index not in fitting]

    def _schedule(self, trace: Trace, results: list[Value]) -> list[int]:
        """Returns which inputs get a gradient."""
        tape, inputs, outputs = trace.tape, len(self.inputs), len(results)
        for index, y in enumerate(results, inputs):
            # The backward pass never reads these, so the caller may change them in place.
            tape.write(y.pieces, Buffer(y.extent, y.dtype, index))
        tape.schedule.begin_backward()
        for index, y in enumerate(results, inputs + outputs):
            tape.add_gradients(y.pieces, tape.schedule.leaf(View(Buffer(y.extent, y.dtype, index)), y.extent))
        tape.run_backward()
        found = []
        for index, (x, _, leaf) in enumerate(trace.inputs.values()):
            if gradient := tape.gradient_of(leaf):
                found.append(index)
                number, own = inputs + 2 * outputs + index, gradient.stored and gradient.stored.view.buffer
                if own and own.tensor is None and (own.extent, own.dtype) == (leaf.extent, x.dtype):
                    own.tensor = number
                else:
                    tape.write([gradient], Buffer(leaf.extent, x.dtype, number))
        return found

    def __call__(self, values: dict[fx.Node, Any]) -> None:
        if not self._fits(values):
            values.update(zip(self.live, self.by_pytorch({node: values[node] for node in self.reads}), strict=True))
            return
        if self.trains:
            inputs = [values[each.node] for each in self.inputs]
            outputs = _Fused.apply(self, {node: values[node] for node in self.reads}, *inputs)
        else:
            inputs = [None] * len(self.inputs)  # a snapshot's packed weights are not read again
            for index in self.read_forward:
                inputs[index] = values[self.inputs[index].node]
            outputs = self.run_forward(inputs, None)[1]
        values.update(zip(self.live, tree_unflatten(outputs, self.structure), strict=True))

    def _fits(self, values: Values) -> bool:
        for node, layout, needs_gradient in self.checked:
            x = values[node]
            if (
                type(x) not in (Tensor, torch.nn.Parameter)
                or not x.is_cpu
                or x.shape != layout.shape
                or x.dtype is not layout.dtype
            ):
                return False
            if x.requires_grad and torch.is_grad_enabled() and not needs_gradient:
                return False
        return all(values[node] == number for node, number in self.numbers.items())

    def by_pytorch(self, values: dict[fx.Node, Any]) -> list[Any]:
        for node in self.nodes:
            values[node] = call(node, *arguments_of(node, values))
        return [values[node] for node in self.live]

    def run_forward(self, inputs: Sequence[Tensor], kept: Tensor | None) -> tuple[list[Tensor], list[Tensor]]:
        """The inputs as the kernels read them, and the outputs."""
        dense = list(inputs)
        for index in self.converted:
            dense[index] = self.inputs[index].layout.of(dense[index])
        outputs = [layout.empty() for layout in self.outputs]
        self.forward([*dense, *outputs], kept)
        return dense, outputs

    def run_backward(self, saved: Sequence[Tensor], arriving: Sequence[Tensor | None]) -> list[Tensor | None]:
        tensors: list[Any] = [None] * (len(self.inputs) + len(self.outputs))
        for index, x in zip(self.saved, saved[1:], strict=True):
            tensors[index] = self.inputs[index].layout.of(x)
        reached = 0
        for layout, gradient, depends_on in zip(self.outputs, arriving, self.depends_on, strict=True):
            tensors.append(layout.empty().zero_() if gradient is None else layout.of(gradient))
            reached |= 0 if gradient is None else depends_on
        gradients: list[Tensor | None] = [None] * len(self.inputs)
        for index in self.gradients:
            gradients[index] = self.inputs[index].layout.empty()
        self.backward([*tensors, *gradients], saved[0].contiguous())
        # A weight that only unused outputs depend on has no gradient, and an optimiser then leaves it alone.
        return [gradient if reached >> index & 1 else None for index, gradient in enumerate(gradients)]

    def backward_by_pytorch(self, values: Values, arriving: Sequence[Tensor | None]) -> list[Tensor | None]:
        """For what the kernels can't do: gradients that have gradients, or that come in a batch."""
        is_differentiable = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast("cpu", torch.bfloat16, self.is_mixed):
            # Through views, since one input may be computed from another outside the region.
            inputs = {
                each.node: values[each.node].view_as(values[each.node]) for each in self.inputs if each.needs_gradient
            }
            results = tree_flatten(
                self.by_pytorch({**values, **inputs, **{node: values[node].clone() for node in self.written}})
            )[0]
        ends, given = zip(
            *((y, g) for y, g in zip(results, arriving, strict=True) if g is not None and y.requires_grad), strict=True
        )
        gradients = torch.autograd.grad(
            ends, list(inputs.values()), given, create_graph=is_differentiable, allow_unused=True
        )
        found = dict(zip(inputs, gradients, strict=True))
        return [found.pop(each.node, None) for each in self.inputs]


def _is_plain(gradient: Tensor | None) -> bool:
    return gradient is None or (
        type(gradient) is Tensor and torch._C._has_storage(gradient) and gradient.layout is torch.strided
    )


class _Fused(Function):
    @staticmethod
    def forward(ctx: Any, region: Region, values: Values, *inputs: Tensor) -> Any:
        kept = region.pool.lend(region.kept_size)
        dense, outputs = region.run_forward(inputs, kept)
        ctx.save_for_backward(kept, *(dense[index] for index in region.saved))
        ctx.region, ctx.values = region, values
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(y for y, depends_on in zip(outputs, region.depends_on, strict=True) if not depends_on)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *arriving: Tensor | None) -> Any:
        saved, values = ctx.saved_tensors, ctx.values
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.values = None
        if all(gradient is None for gradient in arriving):
            return (None,) * len(ctx.needs_input_grad)
        if torch.is_grad_enabled() or not all(map(_is_plain, arriving)):
            return None, None, *ctx.region.backward_by_pytorch(values, arriving)
        return None, None, *ctx.region.run_backward(saved, arriving)
