"""Getting batches and models onto a device."""

import copy
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from archdsl.data import transfer
from archdsl.training import placement

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("device", DEVICES)
def test_batches_arrive_whole_and_in_order(device):
    batches = [(torch.full((256, 1024), float(number)), {"size": number}) for number in range(20)]
    busy, sums = torch.ones(2048 if device == "cuda" else 2, 2048, device=device), []
    for images, rest in transfer.copied_ahead(batches, torch.device(device)):
        busy @ busy.T  # so that Python runs ahead, and frees each batch before it is read
        sums.append(images.mean() + rest["size"])
    assert torch.stack(sums).tolist() == list(range(0, 40, 2))


def test_a_copy_is_pinned_runs_beside_the_step_before_and_is_waited_for(monkeypatch):
    log, device = [], torch.device("cuda")

    def record_event():
        last = log[-1]
        return SimpleNamespace(synchronize=lambda: log.append(f"python waits for {last}"))

    working = SimpleNamespace(wait_stream=lambda other: log.append(f"wait for {other}"), record_event=record_event)

    @contextmanager
    def stream(name):
        log.append(f"enter {name}")
        yield
        log.append("leave")

    monkeypatch.setattr(transfer, "_copy_stream", lambda device: "side")
    monkeypatch.setattr(torch.cuda, "stream", stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: working)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: log.append("pin") or x)
    monkeypatch.setattr(torch.Tensor, "to", lambda x, to, non_blocking: log.append(f"copy {non_blocking}") or x)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda x, user: log.append(f"keep {user is working}"))
    for batch in transfer.copied_ahead(torch.arange(3), device):
        log.append(f"step {int(batch)}")
    one = ["enter side", "pin", "copy True", "leave", "wait for side", "keep True"]
    assert log == [*one, "step 0", *one, "step 1", "python waits for step 0", *one, "step 2"]


class OwnPool(nn.Module):
    def forward(self, x):
        return F.avg_pool2d(x, 3, 1, 1)


def pooling_model(is_own=False):
    torch.manual_seed(0)
    pool = OwnPool() if is_own else nn.AvgPool2d(3, 1, 1)
    return nn.Sequential(nn.Conv2d(3, 4, 3), pool, nn.Conv2d(4, 4, 1), nn.AvgPool2d(2))


def first_gradient(model, x):
    return torch.autograd.grad(model(x).square().sum(), model[0].weight)[0].cpu()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_own", [False, True])
def test_a_padded_average_pool_gets_right_gradients(monkeypatch, device, is_own):
    model, x, pool = pooling_model(is_own), torch.randn(2, 3, 8, 8), F.avg_pool2d
    expected = first_gradient(model, x)
    x = x.to(device, memory_format=torch.channels_last)

    def faulty(x, kernel, stride, padding, *rest):
        y = pool(x, kernel, stride, padding, *rest)
        if padding and not x.is_contiguous():
            y.register_hook(lambda gradient: gradient.roll((1, 1), (2, 3)))
        return y

    if device == "cpu":
        assert not placement.place(copy.deepcopy(model), x.device, True)[1]._forward_pre_hooks
        monkeypatch.setattr(F, "avg_pool2d", faulty)
        assert not torch.allclose(first_gradient(model, x), expected, rtol=1e-2)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = first_gradient(placement.place(model, x.device, True), x)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_a_pool_that_inductor_gets_wrong_is_not_compiled():
    assert placement.compiles_correctly(pooling_model(), torch.device("cpu"))
    assert not placement.compiles_correctly(nn.Sequential(nn.AvgPool2d(2, ceil_mode=True)), torch.device("cpu"))
