"""Failures that a run must outlive. Each test runs on a CPU with stand-in graphs, and on a GPU with real ones."""

import itertools
import weakref
from functools import partial
from types import SimpleNamespace

import fake_cuda
import pytest
import torch
from comparing import gap
from photos import TINY, make_folder, make_scenes, make_table
from test_resume import stop_at

import archdsl
from archdsl import ArchError
from archdsl.fastpath import fast_path_of, tuning
from archdsl.training import evaluation, ladder, loop, models, step
from archdsl.training.checking import CHECKED_IMAGES

# 24 training images, so each of the two epochs has three full batches and a short one.
FULL_STEPS = 6


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def rig(request, spec, tmp_path, monkeypatch, capsys):
    """A tiny run. Its "fast path" is only a switch, so that every rung must give the very same weights."""
    device, job = request.param, (spec(TINY), make_folder(tmp_path / "colours", 10))
    path, replays = SimpleNamespace(enabled=True, is_nearly_whole=lambda: False), []
    mended = fake_cuda.install(monkeypatch) if device == "cpu" else None
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    monkeypatch.setattr(models, "optimized", lambda model, *arguments, **options: model)
    monkeypatch.setattr(ladder, "fast_path_of", lambda model: path)
    monkeypatch.setattr(loop.Trainer, "_report", lambda trainer, is_best: trainer.run.write_metrics(trainer.history))
    monkeypatch.setattr(ladder.gc, "collect", lambda: None)  # slow, and a dropped graph must go without it

    def train(optimizer="sgd(0.05, 0.9)", precision="float32", data=job[1], **options):
        path.enabled = True
        replays.clear()
        recipe = {"train.optimizer": optimizer, "train.schedule": "one_cycle", "train.clip": 5, "train.average": 0.5}
        return archdsl.train(job[0], data, epochs=2, device=device, precision=precision, set=recipe, **options)

    def eager(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(ladder.Ladder, "step", lambda self, *batch, is_full: self._whole_step(*batch))
            patch.setattr(ladder.Ladder, "consider_compiling", lambda *arguments, **options: None)
            return train(*arguments, **options)

    def after_forward(action):
        """Calls `action` when a step has already moved its running statistics and its totals, and drawn its masks."""
        loss = step.Step._loss

        def patched(work, batch):
            result = loss(work, batch)
            changed = action(result, len(batch.labels))
            return result if changed is None else changed

        monkeypatch.setattr(step.Step, "_loss", patched)

    def is_capturing():
        return fake_cuda.Graph.capturing if device == "cpu" else torch.cuda.is_current_stream_capturing()

    def warnings():
        return [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]

    def assert_same(run, expected):
        assert run.is_finished()
        assert gap(run.weights().values(), expected.weights().values()) <= (0 if device == "cpu" else 1e-4)
        for key in ("train_loss", "test_loss"):
            assert run.metrics()[-1][key] == pytest.approx(expected.metrics()[-1][key], rel=1e-4)

    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield SimpleNamespace(**locals())


def run_out_of_memory(device):
    torch.empty(2**50, dtype=torch.uint8, device=device)


@pytest.mark.parametrize("optimizer", ["sgd(0.05, 0.9)", "adamw"])
def test_captured_steps_equal_eager_ones_and_resume(rig, monkeypatch, optimizer):
    expected = rig.eager(optimizer)
    rig.assert_same(rig.train(optimizer), expected)
    assert len(rig.replays) == FULL_STEPS + 1  # and one for the check
    stop_at(monkeypatch, (2,))  # so that it resumes at the short batch
    with pytest.raises(KeyboardInterrupt):
        rig.train(optimizer, out="stopped")
    rig.assert_same(archdsl.resume("stopped", device=rig.device), expected)
    assert not rig.warnings()


@pytest.mark.parametrize("task", ["segmentation", "multilabel", "regression"])
def test_every_task_is_captured(rig, task, tmp_path):
    path, data = rig.job[0], make_table(tmp_path / "table", task, 30)
    if task == "segmentation":
        path.write_text(
            TINY.replace(" -> maxpool(2)", "")
            .replace(" -> global_avgpool", "")
            .replace("linear(classes)", "conv(classes, 1)")
        )
        data = make_scenes(tmp_path / "scenes", 30, [(8, 8)])
    expected = rig.eager("adamw", data=data)
    rig.assert_same(rig.train("adamw", data=data), expected)
    assert len(rig.replays) == FULL_STEPS + 1 and not rig.warnings()


def test_a_capture_that_fails_with_our_kernels_goes_on_with_pytorchs(rig):
    expected = rig.eager()
    rig.after_forward(lambda loss, size: loss + 0 * loss.item() if rig.path.enabled else None)
    rig.assert_same(rig.train(), expected)
    (warning,) = rig.warnings()
    assert "captur" in warning and warning.endswith("going on with PyTorch's kernels in a CUDA graph")
    assert len(rig.replays) == FULL_STEPS + 1
    assert rig.device == "cuda" or rig.mended == ["generator", "pool"]


def test_a_step_that_no_graph_can_hold_runs_eagerly(rig):
    expected = rig.eager("adamw")
    rig.after_forward(lambda loss, size: loss + 0 * loss.item())
    rig.assert_same(rig.train("adamw"), expected)
    assert rig.warnings()[1].endswith("going on with archdsl's kernels and no graph")
    assert not rig.replays


def test_a_capture_that_fails_between_unscaling_and_updating(rig, monkeypatch):
    expected, clip = rig.eager(precision="fp16"), torch.nn.utils.clip_grad_norm_

    def failing(*arguments):
        if rig.is_capturing():
            raise RuntimeError("no")
        clip(*arguments)

    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", failing)
    rig.assert_same(rig.train(precision="fp16"), expected)
    assert len(rig.warnings()) == 2


def test_a_graph_that_computes_something_else_is_not_trusted(rig):
    expected = rig.eager()
    rig.after_forward(lambda loss, size: loss * 1.5 if rig.is_capturing() else None)
    rig.assert_same(rig.train(), expected)
    assert ["weights differ from an eager step's" in line for line in rig.warnings()] == [True, True]


@pytest.mark.parametrize("failing_call", [0, 4, 5], ids=["warming up", "first short batch", "last step"])
def test_a_kernel_that_fails(rig, failing_call):
    expected, calls = rig.eager(), itertools.count()

    def launch_kernel(gradient):
        raise RuntimeError("Triton Error [CUDA]: invalid argument\nand more lines")

    def break_backward(loss, size):
        if next(calls) >= failing_call and rig.path.enabled:
            loss.register_hook(launch_kernel)

    rig.after_forward(break_backward)
    rig.assert_same(rig.train(), expected)
    assert rig.warnings() == [
        "warning: archdsl's kernels in a CUDA graph failed (Triton Error [CUDA]: invalid argument); "
        "going on with PyTorch's kernels in a CUDA graph"
    ]


@pytest.mark.parametrize("where", ["last batch", "scoring"])
def test_no_memory_beside_the_graph(rig, monkeypatch, where):
    expected, graphs, capture = rig.eager(), weakref.WeakSet(), ladder.CudaGraph.capture
    monkeypatch.setattr(ladder.CudaGraph, "capture", lambda graph, *batch: (capture(graph, *batch), graphs.add(graph)))

    def allocate():
        if graphs:
            run_out_of_memory(rig.device)

    if where == "scoring":
        score = evaluation.Scorer.score
        monkeypatch.setattr(evaluation.Scorer, "score", lambda *arguments: allocate() or score(*arguments))
    else:
        rig.after_forward(lambda loss, size: allocate() if size < 7 else None)
    rig.assert_same(rig.train(), expected)
    assert rig.warnings() == [
        "warning: archdsl's kernels in a CUDA graph failed (out of memory); going on with archdsl's kernels and no graph"
    ]


def test_a_failure_on_every_rung_is_reported_once(rig):
    rig.after_forward(lambda loss, size: run_out_of_memory(rig.device))
    with pytest.raises(ArchError, match="out of memory with a batch of 7"):
        rig.train()
    assert not rig.warnings()


def test_a_gpu_that_takes_no_more_work_gets_a_message(rig):
    def crash(loss, size):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered\nadvice on debugging")

    rig.after_forward(crash)
    with pytest.raises(ArchError, match=r"the GPU failed \(CUDA error: an illegal memory access was encountered\)"):
        rig.train()


def test_a_kernel_that_fails_in_the_first_check(rig, monkeypatch):
    expected = rig.eager()
    monkeypatch.setattr(models, "fast_path_of", lambda model: rig.path)
    monkeypatch.setattr(models, "disagreement", lambda *arguments: 1 / 0)
    rig.path.is_in_use = lambda: rig.path.enabled
    rig.assert_same(rig.train(), expected)
    assert rig.warnings() == ["warning: the fast path failed its check (division by zero), so the plain one is used"]


@pytest.fixture
def compiler(rig, monkeypatch, tmp_path):
    """A stand-in for torch.compile, and a clock on which a step takes `usual` seconds without it, or `compiled`."""
    fake = SimpleNamespace(usual=1000.0, compiled=500.0, sizes=[], built=0, fails=False, is_wrong=False)

    def compile(model, **options):
        def forward(x):
            fake.sizes.append(len(x))
            y = model(x)
            if fake.fails:
                raise RuntimeError("no C++ compiler")
            return 1.1 * y - 0.1 * y.detach() if fake.is_wrong else y

        fake.built += 1
        return forward

    def seconds(work, device):
        work()
        return fake.usual if rig.path.enabled else fake.compiled

    remembered = {}

    def choose(key, device, trials):
        if key not in remembered:
            (remembered[key],) = trials()
        return remembered[key]

    monkeypatch.setattr(torch, "compile", compile)
    monkeypatch.setattr(tuning, "seconds", seconds)
    monkeypatch.setattr(tuning, "choose", choose)
    monkeypatch.setattr(ladder, "LONG_RUN_STEPS", 8)
    return fake


@pytest.mark.parametrize(
    ("usual", "compiled", "is_timed", "is_used"),
    [(1000, 500, True, True), (1000, 990, True, False), (1000, 2000, True, False), (10, 1, False, False)],
)
def test_compiling_is_timed_in_a_long_run_and_kept_if_faster(rig, compiler, capsys, usual, compiled, is_timed, is_used):
    expected = rig.eager("adamw")
    compiler.usual, compiler.compiled = usual, compiled
    rig.assert_same(rig.train("adamw"), expected)
    assert ("using torch.compile in a CUDA graph" in capsys.readouterr().err) == is_used
    assert set(compiler.sizes) - {CHECKED_IMAGES} == (
        {7} if is_timed else set()
    )  # a short batch or scoring would compile again
    compiler.built = 0
    rig.train("adamw")
    assert "timing" not in capsys.readouterr().err
    assert compiler.built == is_used


@pytest.mark.parametrize(
    ("fault", "cause"), [("fails", "no C++ compiler)"), ("is_wrong", "it disagrees with the plain")]
)
def test_a_compiler_that_fails_or_gives_wrong_gradients_costs_one_line(rig, compiler, fault, cause):
    expected = rig.eager()
    setattr(compiler, fault, True)
    rig.assert_same(rig.train(), expected)
    (warning,) = rig.warnings()
    assert warning.startswith(f"warning: torch.compile is left out ({cause}")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_really_compiled_run_equals_a_plain_one_and_resumes(net, tmp_path, monkeypatch, capsys, device):
    steps = "conv(4, 3, bias = false) -> batchnorm -> relu -> global_avgpool -> linear(3)"
    job = net(steps, "3x8x8"), make_folder(tmp_path / "colours", 10)
    options = {
        "epochs": 2,
        "batch": 7,
        "device": device,
        "precision": "float32",
        "set": {"train.optimizer": "sgd(0.05, 0.9)"},
    }
    expected, graphs, timed = archdsl.train(*job, optimize=False, **options), [], ladder.Ladder._seconds
    # Inductor would take a CPU a quarter of a minute.
    backend = torch._dynamo.lookup_backend("aot_eager" if device == "cpu" else "inductor")
    counting = partial(torch.compile, backend=lambda graph, inputs, **_: graphs.append(graph) or backend(graph, inputs))
    monkeypatch.setattr(torch, "compile", counting)
    monkeypatch.setattr(ladder, "LONG_RUN_STEPS", 0)
    monkeypatch.setattr(
        ladder.Ladder,
        "_seconds",
        lambda self, rung, batch: timed(self, rung, batch) + 1e3 * (rung.kernels != ladder.COMPILED),
    )
    monkeypatch.setattr(models, "optimized", lambda model, *arguments, **options: model)
    monkeypatch.setattr(loop.Trainer, "_report", lambda trainer, is_best: trainer.run.write_metrics(trainer.history))
    choices = {}
    monkeypatch.setattr(
        tuning, "choose", lambda key, device, trials: choices.get(key) or choices.setdefault(key, *trials())
    )
    stop_at(monkeypatch, (2,))
    with pytest.raises(KeyboardInterrupt):
        archdsl.train(*job, out="stopped", **options)
    run = archdsl.resume("stopped", device=device)
    assert gap(run.weights().values(), expected.weights().values()) < (1e-5 if device == "cpu" else 1e-2)
    printed = capsys.readouterr().err
    assert (printed.count("timing torch.compile"), printed.count("using torch.compile")) == (1, 2)
    assert "warning" not in printed
    assert len(graphs) == 2  # one of them for the check


def test_the_real_fast_path_is_switched_off_when_it_fails(spec, tmp_path, always_fast, monkeypatch, capsys):
    job, loss, switches = (spec(TINY), make_folder(tmp_path / "colours", 10)), step.Step._loss, []
    options = {"epochs": 1, "device": "cpu", "precision": "float32"}
    expected = archdsl.train(*job, optimize=False, **options)

    def failing(work, batch):
        result = loss(work, batch)
        switches.append(fast_path_of(work.module).enabled)
        if len(switches) == 3:
            raise RuntimeError("a kernel broke")
        return result

    monkeypatch.setattr(step.Step, "_loss", failing)
    assert gap(archdsl.train(*job, **options).weights().values(), expected.weights().values()) < 1e-4
    assert switches == [True, True, True, False, False]
    assert "(a kernel broke); going on with PyTorch's kernels\n" in capsys.readouterr().err
