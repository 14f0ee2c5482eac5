"""Warps that gradients cannot reach from the identity, or reach slowly, for a review to try."""

from __future__ import annotations

import math
from functools import cache
from itertools import product

import torch
from torch import Tensor

from bayes_transfer.mechanisms.light import LightExperts


@cache
def squares() -> Tensor:
    """(pose, 3, 3): the identity, then the mirrors and quarter turns."""
    return torch.stack([_pose(*square) for square in product((0, 90, 180, 270), (1, -1))])


@cache
def table() -> Tensor:
    """(pose, 3, 3): the mirrors and quarter turns, then smaller turns, zooms and shifts."""
    turns = [_pose(degrees) for degrees in (-35, 35)]
    zooms = [_pose(zoom=zoom) for zoom in (0.7, 1.4)]
    shifts = [_pose(x=x, y=y) for x, y in product((-0.2, 0, 0.2), repeat=2) if x or y]
    return torch.stack([*squares()[1:], *turns, *zooms, *shifts])


def at_random(experts: LightExperts, images: Tensor) -> Tensor:
    chosen = table()[torch.randint(len(table()), (len(images),))]
    return experts.warp(images, chosen.to(images.device))


def _pose(
    degrees: float = 0, mirror: int = 1, zoom: float = 1, x: float = 0, y: float = 0
) -> Tensor:
    cos, sin = (zoom * f(math.radians(degrees)) for f in (math.cos, math.sin))
    return torch.tensor([[mirror * cos, -sin, x], [mirror * sin, cos, y], [0, 0, 1]])
