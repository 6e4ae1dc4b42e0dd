"""Comparing two modules that should compute the same thing."""

import copy

import torch


def gap(found, expected):
    """The relative error of some tensors, taken together."""
    found, expected = (
        torch.cat([t.detach().cpu().double().flatten() for t in ts] + [torch.zeros(1)]) for ts in (found, expected)
    )
    return float((found - expected).norm() / expected.norm().clamp(min=1e-3))


def step_results(model, x):
    """The output, every gradient and the buffers after one forward and backward pass."""
    model.zero_grad()
    x = x.clone().requires_grad_()
    y = model(x)
    y.backward(torch.arange(y.numel(), device=y.device).cos().view_as(y).to(y.dtype))
    return [y], [x.grad, *(p.grad for p in model.parameters() if p.grad is not None)], list(model.buffers())


def shake(model):
    """Moves the batch norms off their defaults, behind which a fault could hide."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.dim() == 1 and tensor.is_floating_point():
                tensor.mul_(1 + torch.rand_like(tensor)).add_(
                    0 if "running_var" in name else 0.2 * torch.randn_like(tensor)
                )
    return model


def assert_matches_plain(fast, plain, x):
    """`fast` may be only a few times further from float64 than `plain` itself is in float32."""
    # About one case in 300 has a ReLU input so near zero that rounding flips it. Unlike a fault, that doesn't repeat.
    for nudged in (x, x + 0.1 * x.roll(1, 0), x - 0.1 * x.roll(1, 0)):
        exact = step_results(copy.deepcopy(plain).cpu().double(), nudged.cpu().double())
        results = zip(step_results(fast, nudged), step_results(plain, nudged), exact, strict=True)
        outputs, gradients, buffers = (
            gap(found, right) - 10 * gap(rounded, right) for found, rounded, right in results
        )
        assert outputs < 1e-4
        assert buffers < 1e-4
        if gradients < 1e-4:
            break
    assert gradients < 1e-4
