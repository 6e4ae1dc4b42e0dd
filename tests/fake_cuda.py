"""CUDA graphs on a CPU. Like a real one, a graph holds ops, addresses and Python's numbers, and runs no Python."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from archdsl.training.distributed import Distributed
from archdsl.training.optimizer import Optimizer


class Graph(TorchDispatchMode):
    capturing = False

    def capture_begin(self, pool, capture_error_mode):
        self.calls, self.is_valid = [], True
        Graph.capturing = True
        self.__enter__()

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            self.is_valid = False
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        result = op(*arguments, **keywords or {})
        if op.namespace == "aten":
            # Aliases, so that autograd may still take the tensors themselves for its own.
            self.calls.append(
                (
                    op,
                    *tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, keywords or {}, result)),
                )
            )
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        Graph.capturing = False
        if not self.is_valid:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    @torch.no_grad()
    def replay(self):
        for op, arguments, keywords, held in self.calls:
            for old, new in zip(tree_leaves(held), tree_leaves(op(*arguments, **keywords)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def install(monkeypatch):
    """Make the trainer capture its steps. Returns what was done to clean up after failed captures."""
    mended = []
    stream = SimpleNamespace(wait_stream=lambda other: None)
    generator = SimpleNamespace(clone_state=lambda: "generator", graphsafe_set_state=mended.append)
    fakes = {
        "CUDAGraph": Graph,
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": nullcontext,
        "synchronize": lambda: None,
        "graph_pool_handle": lambda: "pool",
        "current_device": lambda: 0,
        "default_generators": [generator],
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda index, pool: None, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_releasePool", lambda index, pool: mended.append(pool), raising=False)
    monkeypatch.setattr(
        Distributed, "can_capture", property(lambda self: True, lambda self, value: None), raising=False
    )
    make = Optimizer.__init__

    def with_tensor_rates(optimizer, *arguments, **options):
        """As on a GPU. A graph would hold a float for good."""
        make(optimizer, *arguments, **options)
        for group in optimizer.torch.param_groups:
            group["lr"] = torch.tensor(group["lr"])

    monkeypatch.setattr(Optimizer, "__init__", with_tensor_rates)
    return mended
