"""The GPU kernels without a GPU. Each check needs a process of its own, as Triton fixes its mode on import."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")


def run(check, **variables):
    result = subprocess.run(
        [sys.executable, __file__, check], env=os.environ | variables, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr


def test_the_kernels_equal_plain_pytorch_in_the_interpreter():
    run("interpret", TRITON_INTERPRET="1")


def test_a_dense_step_reads_many_pieces_of_mixed_types_where_they_lie():
    run("interpret_pieces", TRITON_INTERPRET="1")


@pytest.mark.cuda
@pytest.mark.parametrize("last", [False, True], ids=["current GPU", "another GPU"])
def test_a_dense_step_on_a_gpu(last):
    import torch

    if last and torch.cuda.device_count() == 1:
        pytest.skip("needs two GPUs")
    check_pieces(torch.device("cuda", torch.cuda.device_count() - 1 if last else 0))


def test_the_kernels_compile_for_a_gpu():
    run("compile_for_h100")


def use_gpu_kernels():
    from archdsl.fastpath import runner

    runner._is_gpu = runner.Runner.is_faster = lambda *arguments: True


def interpret():
    import torch
    from comparing import assert_matches_plain, gap
    from random_specs import random_spec
    from test_fast_path import pair

    import archdsl

    use_gpu_kernels()
    cases = [("expnet", {"input": (3, 10, 10), "depth": 0.2, "growth": 22})]
    for seed in range(12):
        Path(f"{seed}.arch").write_text(random_spec(seed))
        cases.append((f"{seed}.arch", {}))
    for name, parameters in cases:
        fast, plain = pair(name, **parameters)
        x = torch.randn(3, *archdsl.analyze(name, **parameters).input)
        assert_matches_plain(fast, plain, x)
        assert name != "expnet" or all(kind in archdsl.explain(fast) for kind in ("dense run", "weighted merge"))
        assert_matches_plain(fast.eval(), plain.eval(), x)
        with torch.autocast("cpu", torch.float16):
            mixed = fast(x)
        mixed.sum().backward()
        assert gap([mixed], [plain(x)]) < 0.05


def check_pieces(device):
    """More pieces than one launch takes, some wider than a tile, against autograd on their concatenation."""
    from unittest import mock

    import torch
    import torch.nn.functional as F

    from archdsl.kernels import triton as gpu

    torch.manual_seed(0)
    for widths in ([40, *[8] * 18], [3, 33, 1, 12]):
        maps = [torch.randn(2, 9, 8, width, device=device).permute(0, 3, 1, 2) for width in widths]
        maps[1] = maps[1].half()
        leaves = [piece.detach().float().requires_grad_() for piece in maps]
        norm = torch.nn.BatchNorm2d(sum(widths), device=device)
        torch.nn.init.normal_(norm.weight)
        torch.nn.init.normal_(norm.bias)
        expected = F.relu(norm(torch.cat(leaves, 1)))
        dy, rows = torch.randn_like(expected), 2 * 9 * 8
        gradients = torch.autograd.grad(expected, [norm.weight, norm.bias, *leaves], dy)
        moments = [gpu.measure(piece) for piece in maps]
        table = gpu.coefficients(
            gpu.Norm(norm.running_mean, norm.running_var, True, 0.1, norm.eps),
            norm.weight.detach(),
            norm.bias.detach(),
            torch.cat(moments),
            rows,
        )
        buffer, stages = table.new_empty((rows + 2) * sum(widths)), gpu.Stages(relu=True)
        with mock.patch.object(torch, "cat", None):
            y = gpu.project(maps, table, stages, None, None)
            found = gpu.project_backward(dy, maps, table, True, stages, None, False, buffer, False)[:2]
        for own, leaf, moment in zip(buffer.split([(rows + 2) * w for w in widths]), leaves, moments, strict=True):
            found.append(gpu.finish(own, leaf.detach(), moment))
        torch.testing.assert_close([y, *found], [expected, *gradients], rtol=1e-4, atol=1e-4)
    x = 1000 + torch.randn(9, 16, 16, 3, device=device).permute(0, 3, 1, 2)
    x[0, :, 0, 0] = 0  # a dead pixel
    torch.testing.assert_close(gpu.measure(x)[:, 1], x.double().var((0, 2, 3), False).float(), rtol=1e-5, atol=0)


def interpret_pieces():
    check_pieces("cpu")


def compile_for_h100():
    from contextlib import contextmanager
    from types import SimpleNamespace

    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    import archdsl

    target = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    launch, compiled, devices = triton.JITFunction.run, {}, []

    @contextmanager
    def device_of(tensor):
        devices.append(tensor.device)
        yield
        devices.pop()

    torch.cuda.device_of = device_of

    def only_compile(kernel, *arguments, grid, warmup, **keywords):
        assert devices, f"{kernel.__name__} is launched on the current device"
        compiled[kernel.__name__] = code = launch(kernel, *arguments, grid=grid, warmup=True, **keywords).asm
        assert code["cubin"]

    triton.JITFunction.run = only_compile
    use_gpu_kernels()
    model = archdsl.load("expnet", input=(3, 8, 8), depth=0.2, growth=16, optimize=True)
    for mixed in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            y = model.train(mixed)(torch.randn(2, 3, 8, 8))
        y.sum().backward()
    assert len(compiled) == 10
    # Choosing among the pieces must not cost the compiler what it knows of their alignment.
    for name in ("_activate", "_activate_backward"):
        assert not re.search(r"ld\.global\.b(16|32)", compiled[name]["ptx"])


if __name__ == "__main__":
    globals()[sys.argv[1]]()
