"""Summary statistics of an image, which distortions change more than content does.

Images are tensors (image, channel, row, column) on the scale 0 to 1.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# The least standard deviation of a statistic, in case it is the same in every clean image.
_FLOOR = 0.01


def measures(x: Tensor) -> Tensor:
    """A row of statistics for each image: position, shape, colour, range and roughness.

    Position and shape are moments of the foreground, or ``ink``: the distance from the median grey.
    """
    grey = x.mean(1)
    ordered = grey.flatten(1).sort().values
    levels = ordered[:, [round(share * (ordered.shape[1] - 1)) for share in (0.02, 0.5, 0.98)]]
    ink = (grey - levels[:, 1, None, None]).abs() + 1e-4
    ink = ink / ink.sum((1, 2), keepdim=True)
    sides = [torch.linspace(-1, 1, side, device=x.device) for side in grey.shape[1:]]
    u, v = torch.meshgrid(sides, indexing="ij")
    powers = torch.stack([u, v, u * u, v * v, u * v])
    row, column, uu, vv, uv = torch.einsum("nhw,mhw->mn", ink, powers)
    tall, wide = (uu - row**2 + 1e-3).sqrt(), (vv - column**2 + 1e-3).sqrt()
    shape = [tall.log(), wide.log(), (uv - row * column) / (tall * wide)]
    variance = grey.var((1, 2)) + 1e-4
    roughness = [
        (grey.diff(order, axis).square().mean((1, 2)) / variance + 1e-2).log()
        for order in (1, 2)
        for axis in (1, 2)
    ]
    brightest, spread = F.avg_pool2d(x, 2).amax((2, 3)), (x.var((2, 3)) + 1e-4).log()
    colour = [x.mean((2, 3)), brightest.diff(dim=1), spread.diff(dim=1)]
    return torch.column_stack([column, row, *shape, *colour, levels, variance.log(), *roughness])


class Standardised(nn.Module):
    """The `measures`, with mean 0 and covariance about I on the clean images."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.size = measures(torch.zeros(1, channels, 4, 4)).shape[1]
        self.register_buffer("centre", torch.zeros(self.size))
        self.register_buffer("whitening", torch.eye(self.size))

    def fit(self, clean: Tensor) -> None:
        """Whiten on uint8 ``clean`` images, shrinking the covariance more if they are few."""
        values = torch.cat([measures(batch / 255) for batch in clean.split(256)]).double()
        spread = values.T.cov(correction=0)
        spread += torch.diag(_FLOOR**2 + (0.05 + self.size / len(values) / 2) * spread.diag())
        self.centre.copy_(values.mean(0))
        self.whitening.copy_(torch.linalg.cholesky(spread).inverse().T)

    def ink(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The ink's mean centre (across, down) and log size, in these images and the clean ones."""
        return measures(images)[:, :4].mean(0), self.centre[:4]

    def forward(self, images: Tensor) -> Tensor:
        return (measures(images) - self.centre) @ self.whitening


class Appearance:
    """A Gaussian model of thumbnails of uint8 ``clean`` images, as a check on the discriminator.

    Unlike the discriminator, it is too simple to overfit.
    """

    def __init__(self, clean: Tensor) -> None:
        rows = torch.cat([self._coarse(batch / 255) for batch in clean.split(256)])
        spread = rows.T.cov(correction=0)
        ridge = (0.1 + len(spread) / len(rows) / 2) * spread.diag().mean() + _FLOOR**2
        self.centre = rows.mean(0)
        self.whitening = torch.linalg.cholesky(spread + ridge * torch.eye(len(spread))).inverse().T

    def __call__(self, images: Tensor) -> Tensor:
        """Higher for images that look more like the clean ones."""
        white = (self._coarse(images.cpu()) - self.centre) @ self.whitening
        return -white.square().mean(1).add(_FLOOR).log().to(images)

    @staticmethod
    def _coarse(images: Tensor) -> Tensor:
        sides = [min(side, 16) for side in images.shape[2:]]
        return F.adaptive_avg_pool2d(images.mean(1), sides).flatten(1).double()
