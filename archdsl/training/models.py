"""The model that a run trains: its first weights, its frozen parts, and its fast path."""

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..diagnostics import error
from ..fastpath import disagreement, fast_path_of, optimized
from ..ir import Network, layers_of, unused_layers
from ..ir.recipe import KINDS_OF_WEIGHT
from ..runs.record import Settings
from ..runtime import build
from . import pretrained
from .checking import to_check_on
from .distributed import Distributed
from .fitting import Plan
from .hardware import cause
from .own_module import TrainerCall, trainer_call_of
from .parts import enter_training, freeze, require_labels
from .placement import place
from .progress import Display
from .request import Request
from .whitening import whitening_layer

COPIES_TO_TRAIN = 4  # the weights, their gradients, the optimiser's state and a copy to check the fast path on


def first_model(request: Request, plan: Plan, on_cpu: bool) -> tuple[nn.Module, list[str]]:
    """The model before its first step, and what to tell the user of its pretrained weights."""
    recipe, model, network = plan.settings.recipe, request.module, None
    if isinstance(model, torch.jit.ScriptModule) or (model is not None and any(map(is_lazy, model.parameters()))):
        raise error("argument", "train takes a plain nn.Module whose weights exist, and no scripted or lazy one")
    if model is None:
        model = build(network := plan.program.network, COPIES_TO_TRAIN if on_cpu else 1)
    require_labels(recipe.freeze, model, "freeze")
    for setting in ("lr_scale", "no_decay", "optimizers"):
        require_labels(getattr(recipe, setting), model, setting, also=KINDS_OF_WEIGHT)
    if recipe.whiten:
        whitening_layer(model, recipe.whiten)
    remarks = pretrained.load_all(model, network, plan.sources, request.reset, plan.settings.classes)
    if network:
        _require_loaded(model, network)
    return model, remarks


def _require_loaded(model: nn.Module, network: Network) -> None:
    for layer in layers_of(network.body):
        if layer.op == "loaded" and model.get_buffer(layer.name).isnan().any():
            hint = "give --pretrained the state_dict of the model that it was imported from"
            raise error("weights", f"the spec has no values for {layer.name}, which is not trained", layer.span, hint)


def _idle_layers(network: Network, uses_every_output: bool) -> set[str]:
    """Weights that no output depends on get no gradient, which DistributedDataParallel would wait for."""
    sides = [side.step.output for side in network.side_outputs if side.weight or uses_every_output]
    unused = {layer.output: layer.name for layer in unused_layers(network, [network.body.output, *sides])}
    return {*unused.values()} - {layer.name for layer in layers_of(network.body) if layer.output not in unused}


def placed(model: nn.Module, network: Network | None, settings: Settings, distributed: Distributed) -> nn.Module:
    """On its device and in training mode, but still plain. A user's own module has no `network`."""
    recipe = settings.recipe
    if recipe.batch < distributed.size:
        raise error("recipe", f"a batch of {recipe.batch} can't be shared among {distributed.size} processes")
    freeze(model, [*recipe.frozen(), *(_idle_layers(network, settings.has_own_loss) if network else ())])
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise error("recipe", "there is nothing to train: the network has no weights, or all are frozen")
    model = place(model, distributed.device, settings.optimize and network is not None)
    if network is None and not fast_path_of(model):
        TrainerCall(model)
    enter_training(model, recipe.freeze)
    return model


def sped_up(
    model: nn.Module, network: Network | None, settings: Settings, distributed: Distributed, batch: int
) -> nn.Module:
    """`batch` is the number of samples in a full forward pass."""
    # The fast path has no kernels for Apple's GPUs, which also get channels-last weights wrong.
    if not settings.optimize or distributed.device.type == "mps":
        return model
    if network:
        return optimized(model, network, replayed=distributed.can_capture and not settings.has_own_loss)
    if call := trainer_call_of(model):
        call.batch, call.enabled = batch, True
    return model


def is_fast(model: nn.Module) -> bool:
    path, call = fast_path_of(model), trainer_call_of(model)
    return path.is_in_use() if path else bool(call and call.enabled)


def verify(model: nn.Module, sample: tuple[Tensor, ...], display: Display) -> None:
    """Switch the fast path off unless it computes what the plain module does."""
    path = fast_path_of(model) or trainer_call_of(model)
    if not (path and path.enabled):
        return
    try:
        if isinstance(path, TrainerCall):
            problem = path.disagreement(to_check_on(sample))
        elif not (problem := disagreement(model, *to_check_on(sample))):
            path.applies(model, *sample)  # settles which path this batch size takes
        if not problem:
            return
        verdict = f"disagrees with the plain module ({problem})"
    except Exception as failure:
        if "more than 1 value per channel" in str(failure):
            raise error("recipe", "a batch norm in this network needs a batch of 2 or more in each process") from None
        verdict = f"failed its check ({cause(failure)})"
    display.say(f"warning: the fast path {verdict}, so the plain one is used")
    path.enabled = False
