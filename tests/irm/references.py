"""The penalty as the slides define it, by automatic differentiation."""

import torch
from torch.nn import functional

RISKS = {
    "squared": functional.mse_loss,
    "binary": functional.binary_cross_entropy_with_logits,
    "multiclass": functional.cross_entropy,
}


def double_backward(outputs, targets, *, loss):
    scale = torch.ones((), dtype=outputs.dtype, requires_grad=True)
    (slope,) = torch.autograd.grad(RISKS[loss](scale * outputs, targets), scale, create_graph=True)
    return slope.square()


def batch(loss, rows, seed, dtype=torch.float64):
    """Outputs that need a gradient, and their targets."""
    generator = torch.Generator().manual_seed(seed)
    outputs, targets = torch.randn(
        2, rows, 4 if loss == "multiclass" else 1, generator=generator, dtype=dtype
    )
    if loss != "squared":
        targets = targets.argmax(1) if loss == "multiclass" else (targets > 0).to(dtype)
    return outputs.clone().requires_grad_(), targets
