"""Cluster distorted images into kinds, by statistics that distortions change more than content.

Two groups of images are different kinds when their standardised measures lie apart by several times
both their own spread and that of the clean images. Content alone cannot move a group that far, so a
kind is one mechanism, or several that the measures cannot tell apart.
"""

from itertools import combinations

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor, nn
from torch.nn import functional as F

# The least standard deviation of a statistic, in case it is the same in every clean image.
_FLOOR = 0.01
# Two clusters are different kinds if they lie this many standard deviations apart.
_APART = 3.5
# A cluster with under 4% of the images must lie further off, since it may only be unusual content.
_RARE, _APART_IF_RARE = 0.04, 8.0
# k-means makes at most this many clusters, which are then merged; a kind has at least this size.
_INITIAL_CLUSTERS, _LEAST_IMAGES = 48, 12
_DEGREES_OF_FREEDOM = 4


def measures(x: Tensor) -> Tensor:
    """A row of statistics for each image: position, shape, colour, range and roughness.

    Position and shape are moments of the foreground, or ``ink``: the distance from the median grey.
    ``x`` is (image, channel, row, column), on the scale 0 to 1.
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


class Kinds(nn.Module):
    """A mixture of Student-t distributions over the measures, with a component for each kind."""

    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.register_buffer("centres", torch.zeros(count, size))
        self.register_buffer("whitening", torch.zeros(count, size, size))
        self.register_buffer("log_heights", torch.zeros(count))

    def fit(self, points: np.ndarray, kinds: np.ndarray) -> None:
        for kind in range(len(self.centres)):
            own = points[kinds == kind]
            ridge = 0.1 + points.shape[1] / len(own)
            spread = np.cov(own, rowvar=False, bias=True) + ridge * np.eye(points.shape[1])
            whitening = np.linalg.inv(np.linalg.cholesky(spread)).T
            self.centres[kind] = torch.tensor(own.mean(0))
            self.whitening[kind] = torch.tensor(whitening)
            self.log_heights[kind] = np.log(len(own)) + np.log(np.diag(whitening)).sum()

    def forward(self, points: Tensor) -> Tensor:
        """The probability of each kind: (image, kind)."""
        offsets = torch.einsum("nkd,kde->nke", points[:, None] - self.centres, self.whitening)
        return (self.log_heights + log_student(offsets)).softmax(1)


def log_student(points: Tensor) -> Tensor:
    """The log density, up to a constant, of a standard Student-t over the last axis."""
    nu = _DEGREES_OF_FREEDOM
    return -(nu + points.shape[-1]) / 2 * (points.square().sum(-1) / nu).log1p()


def find_kinds(points: np.ndarray, seed: int) -> np.ndarray:
    """Each point's kind, numbered from the commonest: k-means clusters, merged where close."""
    distinct = len(np.unique(points, axis=0))
    count = max(1, min(_INITIAL_CLUSTERS, len(points) // _LEAST_IMAGES, distinct))
    piece = KMeans(count, n_init=1, random_state=seed).fit_predict(points)
    groups = {i: np.flatnonzero(piece == i) for i in np.unique(piece)}

    def apart(a: int, b: int) -> float:
        """At least 1 if the two groups are to stay apart."""
        fewer = min(len(groups[a]), len(groups[b]))
        needed = _APART if fewer >= _RARE * len(points) else _APART_IF_RARE
        gap = _gap(points[groups[a]], points[groups[b]])
        return gap / needed if fewer >= _LEAST_IMAGES else gap / (gap + needed)

    gaps = {pair: apart(*pair) for pair in combinations(groups, 2)}
    while gaps and min(gaps.values()) < 1:
        a, b = min(gaps, key=gaps.__getitem__)
        groups[a] = np.concatenate([groups[a], groups.pop(b)])
        gaps = {pair: apart(*pair) if a in pair else gaps[pair] for pair in gaps if b not in pair}
    kinds = np.empty(len(points), int)
    for kind, rows in enumerate(sorted(groups.values(), key=len, reverse=True)):
        kinds[rows] = kind
    return kinds


def _gap(a: np.ndarray, b: np.ndarray) -> float:
    """The distance between two groups along their Fisher discriminant.

    The unit is their own standard deviation or the clean images' (which is 1), whichever is larger.
    """
    step = a.mean(0) - b.mean(0)
    within = sum(np.cov(part, rowvar=False, bias=True) for part in (a, b)) / 2
    line = np.linalg.solve(within + np.eye(len(step)), step)
    return float(line @ step / np.sqrt(np.max([line @ within @ line, line @ line, 1e-30])))
