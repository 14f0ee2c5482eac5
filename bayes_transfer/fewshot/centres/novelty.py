"""How unusual an image is for every one of the classes."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from scipy import stats
from scipy.spatial.distance import cdist

from bayes_transfer.fewshot.centres.discriminant import Discriminant
from bayes_transfer.fewshot.centres.embedding import unit_rows
from bayes_transfer.fewshot.centres.scatter import group_means


@dataclass(frozen=True)
class Strangeness:
    """The log squared distance to the nearest class mean; for an embedding, less its best score."""

    means: np.ndarray
    counts: np.ndarray
    spread: float

    @classmethod
    def fit(cls, rows: np.ndarray, labels: np.ndarray, directional: bool) -> Strangeness:
        rows = unit_rows(rows) if directional else rows
        counts = np.bincount(labels)
        means = group_means(rows, labels)
        return cls(means, counts, rows.var(axis=0, ddof=1).sum() or 1.0)

    def __call__(self, rows: np.ndarray, discriminant: Discriminant) -> np.ndarray:
        directional = discriminant.directional
        squared = cdist(unit_rows(rows) if directional else rows, self.means, "sqeuclidean")
        # A mean of n examples is itself off by 1 / n of the within-class variance.
        nearest = (squared / (1 + 1 / self.counts)).min(axis=1) / self.spread
        best = discriminant.scores(rows).max(axis=1) if directional else 0
        return np.log(nearest + 1e-4) - best


@dataclass(frozen=True)
class NoveltyScale:
    """The Student-t distribution of the strangeness of images that do belong to a class."""

    location: float
    scale: float
    degrees: float = field(metadata={"stored": "freedom"})

    @classmethod
    def fit(cls, held_out: np.ndarray, prior_mean: float, prior_sd: float) -> NoveltyScale:
        """Update a weak normal-inverse-gamma prior with the strangeness of held-out examples."""
        mean_weight, variance_weight = 0.5, 4
        n = len(held_out)
        location = (held_out.sum() + mean_weight * prior_mean) / (n + mean_weight)
        squares = np.square(held_out - location).sum() + mean_weight * (location - prior_mean) ** 2
        # With no example held out, the scale comes to `prior_sd`.
        squares += variance_weight * prior_sd**2 / (1 + 1 / mean_weight)
        variance = squares / (n + variance_weight) * (1 + 1 / (n + mean_weight))
        return cls(location, np.sqrt(variance), n + variance_weight)

    def __call__(self, strangeness: np.ndarray) -> np.ndarray:
        """The share of the classes' own images expected to be less strange."""
        return stats.t.cdf(strangeness, self.degrees, self.location, self.scale)
