"""Every candidate of the registry, on every target that this CPU runs, against PyTorch in float64."""

import ctypes
import random
import re

import pytest
import torch
import torch.nn.functional as F
from filelock import FileLock

from archdsl.fastpath import tuning
from archdsl.fastpath.cpu.choosing import trial
from archdsl.kernels.cpu import formulas, jit, memory, ports, registry, schemes, target, threads, tiles
from archdsl.kernels.cpu.activations import ACTIVATIONS
from archdsl.kernels.cpu.formulas import Output, Term, View, load
from archdsl.kernels.cpu.implementations import depthwise
from archdsl.kernels.cpu.implementations.pytorch import as_weights
from archdsl.kernels.cpu.matmul import matmul
from archdsl.kernels.cpu.ports import Formula, run_pass
from archdsl.kernels.cpu.program import Buffer, Extent, Program
from archdsl.kernels.cpu.registry import Problem, Sweep
from archdsl.kernels.cpu.sliding import Columns

TARGETS = [each for each in target.runnable() if each is not target.AVX512 or each is target.runnable()[0]]


def sweep(size, taps=1, stride=1, padding=0, dilation=1, after=None):
    padded = size + padding + (padding if after is None else after)
    return Sweep(size, (padded - (taps - 1) * dilation - 1) // stride + 1, taps, stride, padding, dilation)


def square(images, inputs, outputs, size, *window, groups=1, **more):
    return Problem(
        images, inputs, outputs, sweep(size, *window, **more), sweep(size + (size > 2), *window, **more), groups
    )


PROBLEMS = {
    "pointwise": square(3, 37, 83, 9),
    "wide linear": Problem(1, 333, 270, Sweep(1, 1), Sweep(1101, 1101)),
    "one channel": square(2, 1, 1, 5, 3, 1, 1),
    "strided pointwise": square(2, 20, 40, 7, 1, 2),
    "padded pointwise": square(2, 5, 6, 4, 1, 1, 1),
    "3x3": square(5, 37, 83, 9, 3, 1, 1),
    "wide 3x3": square(7, 140, 75, 18, 3, 1, 1),
    "unpadded 3x3": square(2, 17, 9, 6, 3),
    "2x2 maps": square(9, 170, 150, 2, 3, 1, 1),
    "1x1 maps": square(9, 40, 20, 1, 3, 1, 1),
    "stem": square(2, 3, 24, 21, 7, 2, 3),
    "patches": square(2, 3, 20, 9, 4, 4),
    "strided": square(3, 100, 110, 8, 3, 2, 1),
    "uneven padding": square(2, 18, 18, 8, 3, 2, 0, after=1),
    "dilated": square(2, 19, 21, 9, 3, 2, 4, 4),
    "1x7": Problem(2, 20, 24, sweep(5), sweep(11, 7, 1, 3)),
    "grouped": square(2, 48, 72, 7, 3, 1, 1, groups=3),
    "narrow groups": square(2, 64, 64, 7, 3, 2, 1, groups=16),
    "narrow groups, stride 1": square(2, 48, 48, 6, 3, 1, 1, groups=6),
    "depthwise": square(3, 70, 70, 13, 3, 1, 1, groups=70),
    "strided depthwise": square(2, 24, 24, 14, 5, 2, 2, groups=24),
    "dilated depthwise": square(2, 9, 9, 10, 3, 2, 1, 2, groups=9),
    "padded depthwise": square(3, 5, 5, 4, 1, 1, 2, groups=5),
    "large depthwise": square(2, 20, 20, 5, 7, 1, 3, groups=20),
}
# Each direction forward, and backward with both gradients or that of the weights alone.
PASSES = [
    (transposed, *wants) for transposed in (False, True) for wants in ((True, False), (True, True), (False, True))
]


def exact(problem, source, weights, other):
    """The target and the weights' gradient, from conv2d and autograd."""
    down, across = problem.down, problem.across
    before, after = (other, source) if problem.transposed else (source, other)
    x = before.double().unflatten(1, (down.inputs, across.inputs)).permute(0, 3, 1, 2).requires_grad_()
    weights = weights.double().requires_grad_()
    padded = F.pad(x, (across.padding, across.padding + across.extent, down.padding, down.padding + down.extent))
    y = F.conv2d(
        padded, weights, None, (down.stride, across.stride), 0, (down.dilation, across.dilation), problem.groups
    )
    y = y[..., : down.outputs, : across.outputs].flatten(2).mT
    dx, gradient = torch.autograd.grad(y, (x, weights), after.double())
    return dx.flatten(2).mT if problem.transposed else y.detach(), gradient


def errors(problem, algorithm):
    torch.manual_seed(0)
    dtype, count = torch.bfloat16 if problem.bf16 else torch.float32, torch.Size(problem.weight_shape).numel()
    source, other, out = (torch.randn(problem.extents[side]).to(dtype) for side in (0, 1, 1))
    tensors = [source, torch.randn(1, 1, count), out.fill_(torch.nan), other, torch.full((1, 1, count), torch.nan)]
    run = trial(problem, algorithm, tensors)
    memory.workspace(2**23)[: 2**23].fill_(255)  # NaN, so that nothing may count on what was there
    run()
    expected = exact(problem, source, as_weights(tensors[1], problem), other)
    pairs = zip((out, as_weights(tensors[4], problem)), expected, (problem.has_target, problem.has_other), strict=True)
    return [float((found - right).norm() / right.norm()) for found, right, wanted in pairs if wanted]


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("cpu", TARGETS, ids=lambda each: each.name)
def test_every_candidate_conforms(cpu, name, monkeypatch):
    monkeypatch.setattr(ports, "WORTH_INLINING", 0)
    chance = random.Random(name)
    with target.targeting(cpu):
        for transposed, has_target, has_other in PASSES:
            for bf16 in (False, True) if has_target else (False,):
                problem = PROBLEMS[name]._replace(transposed=transposed, has_target=has_target, has_other=has_other)
                problem = problem._replace(bf16=bf16, channels_last=chance.random() < 0.4)
                found = registry.candidates(problem)
                assert len(found) > 1
                for candidate, algorithm in found.items():
                    if candidate != registry.PYTORCH or cpu is TARGETS[0]:
                        assert all(error < (6e-3 if bf16 else 3e-6) for error in errors(problem, algorithm)), (
                            candidate,
                            problem,
                            errors(problem, algorithm),
                        )


SETTINGS = {"pow": [(2,), (3,), (-1,), (0.5,), (1.7,), (0,)], "clamp_min": [(0.25,)], "gelu": [("none",), ("tanh",)]}


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("cpu", TARGETS, ids=lambda each: each.name)
def test_every_activation_conforms(cpu, name):
    sizes = torch.logspace(-12, 1.9, 300)
    x = torch.cat([sizes, -sizes, torch.linspace(-8, 8, 401), torch.tensor([0, 3, -3, 6, 1e30, -1e30, torch.nan])])
    function = getattr(F, name, None) or getattr(torch, name)
    for settings in SETTINGS.get(name, [tuple(ACTIVATIONS[name].settings.values())]):
        exact = x.double().requires_grad_()
        y = function(exact, **dict(zip(ACTIVATIONS[name].settings, settings, strict=True)))
        (slope,) = torch.autograd.grad(y.sum(), exact)
        tensors = [x, torch.empty_like(x), torch.empty_like(x)]
        given, value, gradient = (Buffer(Extent(1, 1, len(x)), tensor=index) for index in range(3))
        applied = Term("apply", (load(given),), (name, *settings))
        operands = Term("constant", (), 1.0), applied if ACTIVATIONS[name].from_output else load(given)
        outputs = (
            Output("store", applied, View(value)),
            Output("store", Term("gradient", operands, applied.detail), View(gradient)),
        )
        with target.targeting(cpu):
            program = Program()
            run_pass(program.forward, None, [Formula(given.extent, list(outputs))])
            program.finish()[0][1](tensors)
        usual = x.abs() < 1e20  # the huge ones may give the nearest float or infinity, but never NaN or zero
        torch.testing.assert_close(tensors[1][usual], y.float()[usual], rtol=2e-5, atol=5e-7, equal_nan=True)
        torch.testing.assert_close(tensors[2][usual], slope.float()[usual], rtol=2e-5, atol=2e-6, equal_nan=True)
        torch.testing.assert_close(
            tensors[1][~usual].clamp(-1e3, 1e3),
            y.float()[~usual].clamp(-1e3, 1e3),
            rtol=1e-4,
            atol=1e-6,
            equal_nan=True,
        )


def innermost_loops(assembly):
    """The instructions between a label and a jump back to it, with no other such loop between."""
    labels = {found[1]: found.start() for found in re.finditer(r"^(\.LBB\w+):", assembly, re.MULTILINE)}
    jumps = re.finditer(r"\t(?:b\.\w+|cbn?z|b)\t.*(\.LBB\w+)\n", assembly)
    loops = {(labels[jump[1]], jump.end()) for jump in jumps if labels[jump[1]] < jump.start()}
    for start, end in loops:
        if not any(start <= first and last <= end for first, last in loops - {(start, end)}):
            yield assembly[start:end]


def test_kernels_for_aarch64_are_vectorised():
    normalised = ("load", (), ("row", torch.float32, False)), ("load", (), ("never", torch.float32, False))
    steps = *normalised, ("mul", (0, 1), None), ("add", (2, 1), None), ("apply", (3,), ("silu",))
    with target.targeting(target.NEON):
        routines = {
            "matmul": matmul.assembly(bf16=False),
            "winograd": tiles.spread_inputs.assembly(scheme=schemes.WINOGRAD_4),
            "depthwise": depthwise._line.assembly(columns=Columns(3, 1, 1, 8, True), has_target=True, has_other=True),
            "formula": formulas._formula.assembly(form=formulas.Form(steps, (("block", 4, None),))),
        }
    for name, assembly in routines.items():
        assert any(re.search(r"\tfmla\tv\d+\.4s", loop) for loop in innermost_loops(assembly)), name
        assert not re.search(r"\tf(madd|msub|mul|add|sub|div)\ts\d", assembly), name


def test_kernels_run_without_openmp(monkeypatch):
    monkeypatch.setattr(threads, "_openmp", lambda: None)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        problem = PROBLEMS["wide 3x3"]._replace(transposed=True, has_other=True)
        assert all(max(errors(problem, algorithm)) < 3e-6 for algorithm in registry.candidates(problem).values())
    finally:
        torch.set_num_threads(before)


def doubled_by_a_new_routine():
    """Through the disk cache, as in a new process."""

    def double(values: jit.Floats) -> None:
        values[0] = values[0] * 2

    x = torch.ones(1)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(jit.Routine(double)())(x.data_ptr())
    return x.item()


@pytest.mark.parametrize("damage", ["empty", "cut short", "a flipped bit", "another kernel", "a folder", "no folder"])
def test_a_bad_cache_neither_stops_a_kernel_nor_changes_it(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("ARCHDSL_CACHE", str(tmp_path / "cache"))
    assert doubled_by_a_new_routine() == 2
    (file,) = tmp_path.glob("cache/*/double_*")
    content = file.read_bytes()
    if damage == "another kernel":
        jit.Routine(matmul.function)(bf16=False)
        file.write_bytes(next(tmp_path.glob("cache/*/matmul_*")).read_bytes())
    elif damage == "a folder":  # so it can be neither read nor written
        file.unlink()
        file.mkdir()
    elif damage == "no folder":
        monkeypatch.setenv("ARCHDSL_CACHE", str(file))
    else:
        flipped = bytes(byte ^ (index == 100) for index, byte in enumerate(content))
        file.write_bytes({"empty": b"", "cut short": content[:-9], "a flipped bit": flipped}[damage])
    assert doubled_by_a_new_routine() == 2
    assert "folder" in damage or file.read_bytes() == content


@pytest.mark.parametrize("text", ["", "[1]", '{"key, 1 threads": ["gone", 1], "key, 2 threads": 7}', "\0\xff"])
def test_damaged_choices_are_timed_again(tmp_path, monkeypatch, text):
    (tmp_path / "plans.json").write_text(text, encoding="latin-1")
    monkeypatch.setattr(tuning, "_file", lambda device: tmp_path / "plans.json")
    monkeypatch.setattr(tuning, "choices", tuning._stored)
    monkeypatch.setattr(tuning, "LOCK_SECONDS", 0.01)
    with FileLock(tmp_path / "plans.lock"):  # as if another process had hung while it wrote
        assert tuning.choose("key", torch.device("cpu"), lambda: {"only": print}) == "only"
