"""Holds an imported spec against its model, before anyone sees it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ...comparing import Pass, Results, lasting_difference, outputs_of, results_of
from ...diagnostics import ArchError, error
from ...elaborate import Sources, elaborate
from ...elaborate.sources import MAX_BYTES
from ...ir import MAIN, Network
from ...runtime import build
from .running import Shapes, borrowed, example

TOLERANCE = 1e-3
# Large gradients show a backward pass that clips them.
GAIN = 2.0**12


def network_of(text: str, **parameters: Any) -> Network:
    path = Path("imported.arch")
    return elaborate(Sources(path, texts={path: text}), parameters).network


class _WithoutWeights(TorchFunctionMode):
    """Modules built under this have their constants, but their layers' weights take no memory and no time."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return func(*args, **{**(kwargs or {}), **({"device": "meta"} if func is torch.empty else {})})


class _FixedDraws(TorchDispatchMode):
    """Makes random numbers the same for two modules, in whatever order and layout they draw them.

    A random mask keeps everything, so its rate shows in how the rest is scaled up.
    """

    def __init__(self, keeps_high: bool) -> None:
        super().__init__()
        self.uniform = 0.9999 if keeps_high else 0.0001

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name == "native_dropout" and args[2]:
            return args[0] / (1 - args[1]), torch.ones_like(args[0], dtype=torch.bool)
        result = func(*args, **(kwargs or {}))
        if name in ("bernoulli", "bernoulli_"):
            result.fill_(1)
        elif name in ("rand", "rand_like", "uniform_"):
            result.fill_(self.uniform)
        elif name in ("randn", "randn_like", "normal_"):
            mean, std = (*args[1:], *(0.0, 1.0)[len(args) - 1 :]) if name == "normal_" else (0.0, 1.0)
            result.copy_(mean + std * torch.arange(result.numel()).cos().view(result.shape))
        return result


class _Probe(nn.Module):
    """A module whose outputs are numbered as the model's, and whose inputs have gradients."""

    def __init__(self, model: nn.Module, inputs: Sequence[Tensor], order: Sequence[str]) -> None:
        super().__init__()
        self.model, self.order = model, order
        self.input = nn.ParameterList(map(torch.zeros_like, inputs))

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        returned = self.model(*(x + zero for x, zero in zip(inputs, self.input, strict=True)))
        if self.order and isinstance(returned, dict):
            returned = [returned[key] for key in self.order if key in returned]
        return [GAIN * y for y in outputs_of(returned).values() if y is not None]


def _pass(module: nn.Module, names: dict[str, str], order: Sequence[str] = ()) -> Pass:
    """`names` has the name under which each key of the state_dict is compared."""

    def run(inputs: Sequence[Tensor]) -> Results:
        results = {}
        for name, tensor in results_of(_Probe(module, inputs, order), inputs).items():
            words, is_stored, key = name.partition("model.")
            if not is_stored or key in names:
                results[words + names.get(key, "")] = tensor
        return results

    return run


def _shake(model: nn.Module) -> None:
    """Fresh weights hide much: heads start at zero, and norms change nothing."""
    generator = torch.Generator().manual_seed(0)
    for tensor in dict.fromkeys(model.state_dict(keep_vars=True).values()):
        is_real = isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel()
        if is_real and (tensor.dim() < 2 or tensor.min() == tensor.max()):
            change = 0.1 * torch.randn(tensor.shape, generator=generator).to(tensor)
            tensor.data = tensor.data + (change.abs() if tensor.dim() < 2 else change)  # a variance must stay positive


def _require_same_keys(ours: nn.Module, model: nn.Module) -> None:
    own, theirs = (
        {key: getattr(tensor, "shape", "not a tensor") for key, tensor in module.state_dict().items()}
        for module in (ours, model)
    )
    for key in {**theirs, **own}:
        if theirs.get(key) != own.get(key):
            raise error("import", f"can't keep the key {key} of the state_dict as the model stores it")


@contextmanager
def _twinned(model: nn.Module, ours: nn.Module, training: bool, shaken: bool) -> Iterator[None]:
    """Both modules in one mode, with the same tensors, and training the same ones."""
    with borrowed(model, training):
        if shaken:
            _shake(model)
        state = model.state_dict(keep_vars=True)
        own = ours.state_dict()  # which has masks and counts as floats
        shared = {key: (x if x.is_floating_point() else x.to(own[key].dtype)).detach() for key, x in state.items()}
        ours.load_state_dict(shared, assign=True)
        like = example(model, {"x": ()}, 1)[0]
        for key, tensor in ours.to(like).train(training).state_dict(keep_vars=True).items():
            if isinstance(state[key], nn.Parameter):
                state[key].requires_grad_(tensor.requires_grad)
        if shaken and not training:  # signals die out without batch statistics
            for module in (*model.modules(), *ours.modules()):
                module.training = isinstance(module, nn.modules.batchnorm._BatchNorm)
        with torch.set_grad_enabled(training):
            yield


def _custom_backward(model: nn.Module, inputs: Sequence[Tensor]) -> str | None:
    """The names of the model's own autograd functions."""
    outputs = outputs_of(model(*(x.clone().requires_grad_().clone() for x in inputs)))
    pending, seen = [y.grad_fn for y in outputs.values() if y is not None], set()
    while pending:
        if (node := pending.pop()) and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    names = {type(node).__name__ for node in seen if isinstance(node, torch.autograd.function.BackwardCFunction)}
    return " or ".join(sorted(name.removesuffix("Backward") for name in names)) or None


class Comparison:
    """A spec beside its model. `sides` are its side outputs in the model's order. For `keeps_high`, see `Flow`."""

    def __init__(self, text: str, model: nn.Module, sides: Sequence[str], keeps_high: bool) -> None:
        if len(text.encode()) > MAX_BYTES:
            message = f"the model's constants would take its spec past the limit of {MAX_BYTES:,} bytes"
            raise error("import", message, hint="register the largest as persistent buffers, which a checkpoint holds")
        try:
            network = network_of(text)
        except ArchError as problem:
            first = problem.diagnostics[0]
            step = f", at `{first.span.source_line.strip()[:200]}`" if first.span else ""
            raise error("import", f"can't express the model's hierarchy: {first.message}{step}") from None
        with _WithoutWeights(), torch.random.fork_rng(devices=[]):
            self.ours = build(network)
        self.model, self.keeps_high = model, keeps_high
        _require_same_keys(self.ours, model)
        buffers = dict(self.ours.named_buffers())
        first_keys: dict[Tensor, str] = {}
        state = model.state_dict(keep_vars=True)
        names = {key: first_keys.setdefault(tensor, key) for key, tensor in state.items()}
        # The spec has a frozen parameter as a buffer.
        names = {
            key: name for key, name in names.items() if not (key in buffers and isinstance(state[key], nn.Parameter))
        }
        self.passes = _pass(self.ours, names, [MAIN, *sides]), _pass(model, names)

    def _difference(self, inputs: Sequence[Tensor]) -> str | None:
        try:
            with _FixedDraws(self.keeps_high):
                return lasting_difference(*self.passes, inputs, TOLERANCE)
        except (RuntimeError, ValueError, IndexError, AssertionError) as problem:
            return f"one of them raises {type(problem).__name__}: {problem}"

    def difference_at(self, shapes: Shapes) -> str | None:
        """Of the outputs alone."""
        with _twinned(self.model, self.ours, training=False, shaken=True):
            return self._difference(example(self.model, shapes, 2))

    def require_equal(self, shapes: Shapes) -> None:
        for batch, training, shaken in ((1, False, False), (2, False, True), (3, True, True)):
            inputs = example(self.model, shapes, batch)
            with _twinned(self.model, self.ours, training, shaken):
                if not (difference := self._difference(inputs)):
                    continue
                hint = (
                    "it may change a tensor through a view, depend on the batch size, or take other steps in eval mode"
                )
                if difference.startswith("the gradient"):
                    functions = _custom_backward(self.model, inputs) or "a hook"
                    hint = f"a spec has only autograd's own gradients, and {functions} may change them"
                mode = "training" if training else "eval mode"
                message = f"the model's trace differs from the model in {mode} at batch {batch}: {difference}"
                raise error("import", message, hint=hint)
