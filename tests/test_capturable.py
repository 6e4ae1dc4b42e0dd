"""Whole steps on the meta device, which shows without a GPU what a CUDA graph could not hold."""

import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from archdsl.data.augment import Pipeline
from archdsl.data.samples import Samples
from archdsl.data.survey import FACTS
from archdsl.data.transforms import divided
from archdsl.elaborate import bundled_specs, elaborate
from archdsl.ir.recipe import Preprocessing
from archdsl.runs.record import Outputs, Settings
from archdsl.runtime import build
from archdsl.tasks import TASKS
from archdsl.training import step
from archdsl.training.distributed import Distributed
from archdsl.training.fitting import takes_one_image
from archdsl.training.optimizer import Optimizer

META = torch.device("meta")
EVERYTHING = {
    "train.augment": "[random_resized_crop, flip, vertical_flip, translate(2, 'reflect'), translate(2), cutout(4), mixup, cutmix]",
    "train.clip": 1,
    "train.accumulate": 2,
    "train.label_smoothing": 0.1,
}


class OnlyOnDevice(TorchDispatchMode):
    """Fails on an op that touches a CPU tensor. A meta tensor has no values, so reading one fails by itself."""

    def __init__(self):
        super().__init__()
        self.ops = set()

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        self.ops.add(name := op.overloadpacket.__name__)
        # These work in place, and have no meta kernel.
        is_skipped = name.startswith(("_fused_sgd", "_fused_adam", "_amp_"))
        result = (arguments[0] if op._schema.returns else None) if is_skipped else op(*arguments, **keywords or {})
        for leaf in tree_leaves((arguments, keywords, result)):
            assert not isinstance(leaf, torch.Tensor) or leaf.is_meta, f"{op} has a tensor on the CPU"
        return result


class NoLiterals(TorchFunctionMode):
    """On a GPU these copy from the CPU, but on the meta device they don't."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor):
            assert isinstance(arguments[-1], torch.Tensor), f"{function.__name__} makes its values on the CPU"
        return function(*arguments, **keywords or {})


@pytest.fixture(autouse=True)
def meta_as_cuda(monkeypatch):
    monkeypatch.setattr(step, "autocast", lambda device, precision: nullcontext())  # meta has none
    monkeypatch.setattr(sys.modules["torch.optim.optimizer"], "_get_fused_kernels_supported_devices", lambda: ["meta"])


def take_steps(program, precision="float32", change=lambda model: None, task=None):
    network, recipe = program.network, program.recipe
    with META:
        model = build(network)
    change(model)
    optimizer = Optimizer(model, recipe, fused=True)
    for group in optimizer.torch.param_groups:
        group["lr"] = torch.tensor(group["lr"], device=META)
    channels, height, width = network.input_shape.dims
    how = Preprocessing(input=(channels, height, width), fit=recipe.preprocess)
    in_batches = divided(recipe.augment, Samples([], np.zeros(0), facts=np.zeros(0, FACTS)), how)[1]
    pipeline = Pipeline(how, META, in_batches)
    side_weights = {side.key: side.weight for side in network.side_outputs if side.weight}
    classes, *size = network.output_shape.dims
    task = task or ("segmentation" if size else "classification")
    names, ones = tuple(map(str, range(classes))), (1.0,) * classes
    settings = Settings.model_construct(classes=names, recipe=recipe, digests={})
    outputs = Outputs(class_weights=ones, mean=ones, std=ones)
    chosen = TASKS[task](settings, outputs, META, side_weights)
    work = step.Step(model, optimizer, pipeline, chosen, precision, Distributed(META))
    images = torch.empty(4, height, width, channels, dtype=torch.uint8, device=META)
    shape, dtype = {"classification": ((), torch.long), "segmentation": (size, torch.uint8)}.get(
        task, ([classes], None)
    )
    labels, draws = (
        torch.empty(4, *shape, dtype=dtype, device=META),
        pipeline.draw(np.arange(4), np.random.default_rng(0)).to(META),
    )
    with NoLiterals(), OnlyOnDevice() as watch:
        work.backward(images, labels, draws, 4)
        assert any(parameter.grad is not None for parameter in model.parameters())
        work.update()
    assert watch.ops & {"_fused_sgd_", "_fused_adamw_", "_foreach_sub_"}


@pytest.mark.parametrize("name", [name for name in bundled_specs() if name != "blocks"])
def test_a_bundled_spec_stays_on_the_device(name):
    program = elaborate(name)
    if not takes_one_image(program.network) or name == "vae":
        pytest.skip("it needs a loss of the user's own, which is never captured")
    take_steps(program)


@pytest.mark.parametrize(
    ("optimizer", "precision"),
    [
        *((optimizer, precision) for optimizer in ("sgd(0.1, 0.9)", "adamw") for precision in ("float32", "fp16")),
        ("lamb", "float32"),
        ("muon(weight_decay = 0.1, fixed_norm = true)", "float32"),
    ],
)
def test_every_setting_stays_on_the_device(optimizer, precision):
    take_steps(elaborate("lenet", {**EVERYTHING, "train.optimizer": optimizer}), precision)


@pytest.mark.parametrize(
    ("task", "loss"), [(task.name, loss().kind) for task in TASKS.values() for loss in task.known_losses]
)
def test_every_loss_of_every_task_stays_on_the_device(net, task, loss):
    path = net("conv(3, 1)" if task == "segmentation" else "flatten -> linear(3)")
    take_steps(elaborate(path, {**EVERYTHING, "train.loss": loss}), task=task)


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_a_threshold_on_mixed_targets_stays_on_the_device(net, task):
    take_steps(elaborate(net("flatten -> linear(3)"), {**EVERYTHING, "train.loss": "bce(0.2)"}), task=task)


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda y: y * y.max().item(), "cannot be called on meta"),
        (lambda y: y[y.sum(1) > 0], "nonzero"),
        (lambda y: y * torch.rand(()), "on the CPU"),
        (lambda y: y + torch.tensor([1.0], device=y.device), "on the CPU"),
    ],
)
def test_the_check_finds_what_it_looks_for(hook, message):
    with pytest.raises((RuntimeError, AssertionError), match=message):
        take_steps(elaborate("lenet"), change=lambda model: model.register_forward_hook(lambda _, x, y: hook(y)))
