"""Runs a flat graph by the plan for its inputs' signature, unless PyTorch alone has proved faster on that."""

import copy
import hashlib
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.nn.modules import module as torch_module

from ..kernels.cpu import target
from ..kernels.cpu.memory import Pool
from . import tuning
from .cpu.partition import partition
from .cuda_graph import warm_replay
from .graph import PINNED, copied
from .passes import PASSES
from .plan import Plan

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
FAST, PLAIN = "fast", "plain"
MOST_PLANS = 16

T = TypeVar("T")

# One for all runners, since those of a snapshot pack its weights into the same memory.
_planning = threading.RLock()


def is_eager() -> bool:
    """Whether nothing is tracing, transforming or watching the ops, as it could not see into the kernels."""
    return not (
        torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch.autograd.forward_ad._current_level >= 0
        or any(getattr(torch_module, f"_global{hook}") for hook in HOOKS)
    )


def signature(x: Any) -> Any:
    if type(x) is nn.Parameter or type(x) is Tensor:
        return (x.shape, x.stride(), x.dtype, x.device, x.requires_grad) if x.layout is torch.strided else id(x)
    return x if type(x) is int else type(x)


def with_latest(table: dict[Any, T], key: Any, value: T) -> dict[Any, T]:
    """A copy with one more entry and only the latest others, as other threads may be reading the old one."""
    return dict([*table.items(), (key, value)][-MOST_PLANS:])


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _node_by_node(plan: Plan, *inputs: Any) -> Any:
    return plan(inputs)


class Runner:
    def __init__(self, graph: fx.Graph, plain: Callable[..., Any] | None = None, replayed: bool = False) -> None:
        """`plain` is what runs otherwise, if that isn't the graph itself. `replayed` is as in `optimized`."""
        self.graph, self.replayed = graph, replayed
        self.plain = plain or partial(_node_by_node, Plan.node_by_node(graph))
        self.constants = frozenset[int]()  # the ids of the inputs that never change
        self.plans: dict[Any, Plan | None] = {}  # None where the plain path is faster
        self._pools: dict[int, Pool] = {}
        self._cpu_graph: fx.Graph | None = None

    def key(self, inputs: Sequence[Any], device: torch.device) -> Any:
        modes = (
            torch.is_grad_enabled(),
            tuning.precision(device),
            torch.get_num_threads(),
            device.type == "cpu" and target.current(),
        )
        return modes, *map(signature, inputs)

    def run(self, inputs: Sequence[Any], device: torch.device, always: bool = False) -> tuple[bool, Any]:
        """Whether the fast path has run, and its outputs. With `always`, it does so from now on, untimed."""
        key = self.key(inputs, device)
        if plan := self.plans.get(key):
            return True, plan(inputs)
        if not (always or self.is_faster(inputs, device, key)):
            return False, None
        if plan := self.plans.get(key):
            return True, plan(inputs)
        plan, outputs = self._planned(inputs, device)
        self._keep(key, plan)
        return True, outputs

    def is_faster(self, inputs: Sequence[Any], device: torch.device, key: Any) -> bool:
        if key in self.plans:
            return self.plans.get(key) is not None
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False
        timed: list[Plan] = []

        def trials() -> tuning.Trials:
            given = self._for_rehearsal(inputs)
            with torch.set_grad_enabled(torch.is_grad_enabled()):
                timed.append(self._planned(given, device)[0])
            if timed[0].is_surely_faster or not timed[0].regions:
                return {FAST if timed[0].regions else PLAIN: lambda: None}
            plain = partial(self.plain, *given)
            leaves = [x for x in given if isinstance(x, Tensor)]
            steps = {
                name: tuning.with_backward(run, leaves)
                for name, run in {PLAIN: plain, FAST: partial(timed[0], given)}.items()
            }
            return (
                {name: warm_replay(step, leaves[0]) for name, step in steps.items()}
                if self.replayed and torch.is_grad_enabled()
                else steps
            )

        is_faster = tuning.choose(self._name(inputs, key[0]), device, trials) == FAST
        if timed or not is_faster:
            self._keep(key, timed[0] if is_faster else None)
        return is_faster

    def _keep(self, key: Any, plan: Plan | None) -> None:
        with _planning:
            self.plans = with_latest(self.plans, key, plan)

    def _name(self, inputs: Sequence[Any], modes: Any) -> str:
        """Inputs within an octave of each other share a verdict."""
        tensors = [(tuning.power_of_two(x.numel()), x.requires_grad) for x in inputs if isinstance(x, Tensor)]
        digest = hashlib.sha256(repr(([node.name for node in self.graph.nodes], tensors)).encode()).hexdigest()
        return f"network {digest[:16]}, {modes[:2]}, {modes[3] and modes[3].name}, replayed {self.replayed}"

    def _for_rehearsal(self, inputs: Sequence[Any]) -> list[Any]:
        """The same weights, and copies of whatever a run may change."""

        def stand_in(node: fx.Node, x: Any) -> Any:
            if isinstance(x, nn.Module):
                return copy.deepcopy(x, {id(weight): weight for weight in x.parameters()})
            if not isinstance(x, Tensor) or (id(x) in self.constants and not node.meta.get(PINNED)):
                return x
            if isinstance(x, nn.Parameter) and not node.meta.get(PINNED):
                return x.detach().requires_grad_(x.requires_grad)
            return x.detach().requires_grad_(x.requires_grad).clone()

        return list(map(stand_in, self.graph.find_nodes(op="placeholder"), inputs))

    def _planned(self, inputs: Sequence[Any], device: torch.device) -> tuple[Plan, Any]:
        with _planning:
            if _is_gpu(device):
                from .cuda.passes import plan_for

                plan = plan_for(copied(self.graph), inputs)
                return plan, plan(inputs)
            if self._cpu_graph is None:
                self._cpu_graph = copied(self.graph)
                for rewrite in PASSES:
                    rewrite(self._cpu_graph)
            pinned = {
                id(x)
                for node, x in zip(self.graph.find_nodes(op="placeholder"), inputs, strict=True)
                if node.meta.get(PINNED)
            }
            return partition(self._cpu_graph, inputs, self._pools, self.constants - pinned)
