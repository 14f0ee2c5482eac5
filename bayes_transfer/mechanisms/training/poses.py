"""Affine warps, called poses, that a review tries because gradient descent would not find them."""

from __future__ import annotations

import math
from functools import cache
from itertools import product

import torch
from torch import Tensor

from bayes_transfer.mechanisms.networks.light import LightExperts


@cache
def squares() -> Tensor:
    """(pose, 3, 3): the identity, then the mirrors and quarter turns."""
    return torch.stack([pose(*square) for square in product((0, 90, 180, 270), (1, -1))])


@cache
def table() -> Tensor:
    """(pose, 3, 3): the mirrors and quarter turns, then smaller turns, zooms and shifts."""
    turns = [pose(degrees) for degrees in (-35, 35)]
    zooms = [pose(zoom=zoom) for zoom in (0.7, 1.4)]
    shifts = [pose(x=x, y=y) for x, y in product((-0.2, 0, 0.2), repeat=2) if x or y]
    return torch.stack([*squares()[1:], *turns, *zooms, *shifts])


def candidates(warp: Tensor, ink: Tensor, clean_ink: Tensor) -> tuple[Tensor, Tensor]:
    """Warps to try in place of ``warp``, and a weight for the gain of each.

    They are ``warp`` with each pose of the `table`, and each of the `squares` with the shift that
    brings the centre of the ``ink`` to its place in clean images. Symmetric content can make a
    mirror or a quarter turn look nearly right, so these must gain more than the others.
    """
    centred = squares().to(warp.device, copy=True)
    centred[:, :2, 2] = ink - centred[:, :2, :2] @ clean_ink
    warps = torch.cat([warp @ table().to(warp.device), centred])
    upright = (warps[:, 0, 0] > 0.4) & (warps[:, 1, 1] > 0.4)
    return warps, torch.where(upright, 1.0, 0.7)


def at_random(experts: LightExperts, images: Tensor) -> Tensor:
    """Each image in a random pose from the `table`."""
    chosen = table()[torch.randint(len(table()), (len(images),))]
    return experts.warp(images, chosen.to(images.device))


def pose(
    degrees: float = 0, mirror: int = 1, zoom: float = 1, x: float = 0, y: float = 0
) -> Tensor:
    """The 3 x 3 matrix of a mirroring, a rotation, a zoom and a shift."""
    cos, sin = (zoom * f(math.radians(degrees)) for f in (math.cos, math.sin))
    return torch.tensor([[mirror * cos, -sin, x], [mirror * sin, cos, y], [0, 0, 1]])
