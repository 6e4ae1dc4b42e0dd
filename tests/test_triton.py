"""The GPU kernels without a GPU. Each check needs a process of its own, as Triton fixes its mode on import."""

import os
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


def test_the_kernels_compile_for_a_gpu():
    run("compile_for_h100")


def use_gpu_kernels():
    import torch

    from archdsl.fastpath.module import FastPath

    torch.Tensor.is_cpu = False
    FastPath.applies = lambda *arguments: True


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
        assert_matches_plain(fast.eval(), plain.eval(), x)
        with torch.autocast("cpu", torch.float16):
            mixed = fast(x)
        mixed.sum().backward()
        assert gap([mixed], [plain(x)]) < 0.05


def compile_for_h100():
    from types import SimpleNamespace

    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    import archdsl

    target = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    launch, compiled = triton.JITFunction.run, set()

    def only_compile(kernel, *arguments, grid, warmup, **keywords):
        assert launch(kernel, *arguments, grid=grid, warmup=True, **keywords).asm["cubin"]
        compiled.add(kernel.__name__)

    triton.JITFunction.run = only_compile
    use_gpu_kernels()
    model = archdsl.load("expnet", input=(3, 8, 8), depth=0.2, growth=16, optimize=True)
    for mixed in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            y = model.train(mixed)(torch.randn(2, 3, 8, 8))
        y.sum().backward()
    assert len(compiled) == 10


if __name__ == "__main__":
    globals()[sys.argv[1]]()
