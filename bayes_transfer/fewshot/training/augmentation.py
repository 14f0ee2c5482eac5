"""The thesis's data augmentation (section B.2), on whole batches."""

from __future__ import annotations

import torch

_JITTER = 0.25
_LIGHTING = 0.03


def augment(pixels: torch.Tensor) -> torch.Tensor:
    """Flip, shift and recolour images (image, 3, side, side) whose values lie from 0 to 1."""
    n, _, side, _ = pixels.shape
    device, margin = pixels.device, round(side * 8 / 84)

    places = torch.arange(side, device=device) + torch.randint(2 * margin + 1, (2, n, 1)).to(device)
    flipped = torch.rand(n, 1).to(device) < 0.5
    rows, columns = places[0], torch.where(flipped, places[1].flip(1), places[1])
    framed = torch.nn.functional.pad(pixels, [margin] * 4, value=0.5).permute(0, 2, 3, 1)
    each = torch.arange(n, device=device)[:, None, None]
    pixels = framed[each, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)

    brightness, contrast, saturation = 1 + _JITTER * (2 * torch.rand(3, n, 1, 1, 1).to(device) - 1)
    pixels = torch.lerp(pixels.mean(dim=1, keepdim=True), pixels, saturation)
    pixels = torch.lerp(pixels.mean(dim=(1, 2, 3), keepdim=True), pixels, contrast)
    return (brightness * pixels + _LIGHTING * torch.randn(n, 3, 1, 1).to(device)).clamp_(0, 1)
