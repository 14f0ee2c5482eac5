"""Cluster distorted images into kinds, without labels and without the experts.

Two groups of images are different kinds when their standardised measures lie apart by several times
both their own spread and that of the clean images. Content alone cannot move a group that far, so a
kind is one mechanism, or several that the measures cannot tell apart.
"""

from __future__ import annotations

from itertools import combinations

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor, nn

# Two clusters are different kinds if they lie this many standard deviations apart.
_APART = 3.5
# A cluster with under 4% of the images must lie further off, since it may only be unusual content.
_RARE, _APART_IF_RARE = 0.04, 8.0
# k-means makes at most this many clusters, which are then merged; a kind has at least this size.
_INITIAL_CLUSTERS, _LEAST_IMAGES = 48, 12
_DEGREES_OF_FREEDOM = 4


class Kinds(nn.Module):
    """A mixture of Student-t distributions over the measures, with a component for each kind."""

    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.register_buffer("centres", torch.zeros(count, size))
        self.register_buffer("whitening", torch.zeros(count, size, size))
        self.register_buffer("log_heights", torch.zeros(count))

    def __len__(self) -> int:
        return len(self.centres)

    def fit(self, points: np.ndarray, kinds: np.ndarray) -> None:
        for kind in range(len(self)):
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
