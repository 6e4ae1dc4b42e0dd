"""Random sequences of ordinary uses, on a plain module and its optimised twin. A failure shrinks to its shortest form."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from comparing import shake
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

import archdsl
from archdsl.comparing import differences, outputs_of

# Smooth activations, so that rounding flips nothing and every step can be held to a tight tolerance.
SPEC = """network Net(input = 3x8x8) {
    stem: conv(8, 3, padding = 1) -> norm: batchnorm -> act: silu
    output side: { bn: batchnorm -> global_avgpool }
    add [identity, mid: conv(8, 1) -> tanh] -> global_avgpool -> head: linear(3)
}"""
LAYERS = st.sampled_from(["stem", "norm", "act", "side.bn", "head"])


def images(batch, side, seed=0):
    return torch.randn(batch, 3, side, side, generator=torch.Generator().manual_seed(seed))


def infer(model, batch, side, mode):
    with mode():
        return outputs_of(model(images(batch, side)))


def train(model, batch, side, key):
    model.zero_grad()
    x = images(batch, side).requires_grad_()
    model(x)[key].sin().sum().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    return {"x": x.grad, **{name: weight.grad for name, weight in model.named_parameters()}}


def serve(model):
    def call(seed):
        with torch.no_grad():
            return model(images(2, 8, seed))["output"]

    model.eval()
    with ThreadPoolExecutor(3) as pool:
        return {"outputs": torch.cat(list(pool.map(call, range(9))))}


def hook(model, name):
    seen = vars(model).setdefault("seen", [])
    handle = model.get_submodule(name).register_forward_hook(lambda module, inputs, y: seen.append(len(y)) or 2 * y)
    vars(model).setdefault("handles", []).append(handle)


def unhook(model):
    for handle in vars(model).pop("handles", []):
        handle.remove()


def set_mode(model, name, training):
    model.get_submodule(name).train(training)


def freeze(model, name, frozen):
    model.get_submodule(name).requires_grad_(not frozen)


EDITS = {
    "write through .data": lambda model: model.head.weight.data.neg_(),
    "swap .data": lambda model: setattr(model.head.weight, "data", model.head.weight.data.mT.contiguous().mT * 0.9),
    "new weight": lambda model: setattr(model.head, "weight", nn.Parameter(model.head.weight.detach().flip(0))),
    "no bias": lambda model: setattr(model.stem, "bias", None),
    "no shift": lambda model: setattr(model.norm, "bias", None),
    "no scale": lambda model: setattr(model.norm, "weight", None),
    "no counter": lambda model: setattr(model.norm, "num_batches_tracked", None),
    "no statistics": lambda model: [setattr(model.norm, name, None) for name in ("running_mean", "running_var")],
    "a bias again": lambda model: setattr(model.norm, "bias", nn.Parameter(torch.ones(8))),
    "new statistics": lambda model: setattr(model.side.bn, "running_var", torch.full((16,), 2.0)[::2]),
    "momentum": lambda model: setattr(model.side.bn, "momentum", None),
    "padding": lambda model: setattr(model.stem, "padding", (2, 2)),
    "another activation": lambda model: setattr(model, "act", nn.GELU()),
    "channels-last": lambda model: model.to(memory_format=torch.channels_last),
    "prune": lambda model: prune.remove(prune.l1_unstructured(model.head, "weight", 0.3), "weight"),
    "reload": lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
}


def edit(model, name):
    EDITS[name](model)


SIZES = st.sampled_from([2, 5]), st.sampled_from([5, 8])
USES = st.one_of(
    st.tuples(st.just(infer), *SIZES, st.sampled_from([torch.no_grad, torch.inference_mode, torch.enable_grad])),
    st.tuples(st.just(train), *SIZES, st.sampled_from(["output", "side"])),
    st.tuples(st.just(edit), st.sampled_from(list(EDITS))),
    st.tuples(st.sampled_from([serve, unhook])),
    st.tuples(st.just(hook), LAYERS),
    st.tuples(st.sampled_from([set_mode, freeze]), LAYERS | st.just(""), st.booleans()),
)


@pytest.mark.parametrize(("front_end", "examples"), [("spec", 40), ("any module", 6)])
def test_a_plain_and_an_optimised_twin_agree(spec, always_fast, front_end, examples):
    path = spec(SPEC)

    @settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(st.lists(USES, min_size=4, max_size=10))
    def check(uses):
        torch.manual_seed(0)
        plain = shake(archdsl.load(path))
        fast = archdsl.load(path, optimize=True) if front_end == "spec" else archdsl.optimize(archdsl.load(path))
        fast.load_state_dict(plain.state_dict())
        first = last = (train, 2, 8, "output")
        for use, *arguments in (first, *uses, last):
            found, expected = ({**(use(model, *arguments) or {}), **model.state_dict()} for model in (fast, plain))
            assert not differences(found, expected, 1e-4, dict.fromkeys(expected, 1e-4))
            assert vars(fast).get("seen") == vars(plain).get("seen")

    check()
