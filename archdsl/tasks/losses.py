"""Losses that more than one task has. Each gives a value for every element, and leaves the averaging to the task."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ir.recipe import Bce, Focal, Loss


def _focus(plain: Tensor, loss: Focal) -> Tensor:
    """(1 - p) ** gamma, from the cross-entropy -log(p). At 0 the gradient would be infinite for a gamma under 1."""
    return (-torch.expm1(-plain)).clamp(min=1e-12) ** loss.gamma


def binary(scores: Tensor, targets: Tensor, loss: Loss, smoothing: float) -> Tensor:
    values = F.binary_cross_entropy_with_logits(scores, targets * (1 - smoothing) + smoothing / 2, reduction="none")
    if isinstance(loss, Focal):
        return values * _focus(F.binary_cross_entropy_with_logits(scores, targets, reduction="none"), loss)
    return values


def present(flags: Tensor, own_share: Tensor, threshold: float) -> Tensor:
    """For images that were mixed with the ones before them: 1 for each class with more than `threshold` of the mix."""
    return (torch.lerp(flags.roll(1, 0), flags, own_share[:, None]) > threshold).float()


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """Along axis 1. F.one_hot would read the labels on the host."""
    return labels[:, None] == torch.arange(classes, device=labels.device).view(-1, *[1] * (labels.dim() - 1))


def is_one_against_rest(loss: Loss, classes: int) -> bool:
    """For two classes, binary cross-entropy is the ordinary one."""
    return isinstance(loss, Bce) and classes > 2


def categorical(scores: Tensor, labels: Tensor, loss: Loss, smoothing: float) -> Tensor:
    """The classes are along axis 1 of `scores`."""
    if is_one_against_rest(loss, scores.shape[1]):
        return binary(scores, one_hot(labels, scores.shape[1]).float(), loss, smoothing).sum(1)
    values = F.cross_entropy(scores, labels, reduction="none", label_smoothing=smoothing)
    if isinstance(loss, Focal):
        return values * _focus(F.cross_entropy(scores, labels, reduction="none"), loss)
    return values
