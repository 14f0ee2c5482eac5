"""What the labelled examples say before sampling: held-out scores, geometry and what is novel."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from scipy import stats
from scipy.spatial.distance import cdist

from bayes_transfer.fewshot.centres.discriminant import Discriminant
from bayes_transfer.fewshot.centres.embedding import Embedding, unit_rows
from bayes_transfer.fewshot.centres.groups import Groups
from bayes_transfer.fewshot.centres.scatter import effective_dimension, group_means
from bayes_transfer.runtime.workers import threads

_COVARIATES = 12


@dataclass(frozen=True)
class Strangeness:
    """The log squared distance to the nearest class mean; for an embedding, less its best score."""

    means: np.ndarray
    counts: np.ndarray
    spread: float

    @classmethod
    def fit(cls, rows: np.ndarray, labels: np.ndarray, directional: bool) -> Self:
        rows = unit_rows(rows) if directional else rows
        counts = np.bincount(labels)
        means = group_means(rows, labels)
        return cls(means, counts, rows.var(axis=0, ddof=len(rows) > 1).sum() or 1.0)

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
    def fit(cls, held_out: np.ndarray, prior_mean: float, prior_sd: float) -> Self:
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


@dataclass(frozen=True)
class Support:
    """The labelled examples, summarised.

    Attributes
    ----------
    rows : (sample, feature), embedded and centred
    scores : (sample, class), from a fit without the row's fold wherever it has one
    held_out_strangeness : the strangeness of the rows that are held out, under the same fits
    kept : the share of the rows' variance that removing the nuisance directions left
    """

    embedding: Embedding
    discriminant: Discriminant
    strangeness: Strangeness
    labels: np.ndarray
    rows: np.ndarray
    groups: Groups
    scores: np.ndarray
    held_out_strangeness: np.ndarray
    kept: float

    @classmethod
    def fit(
        cls,
        X: np.ndarray,
        labels: np.ndarray,
        embedding: Embedding,
        named: np.ndarray | None = None,
        shift: np.ndarray | float = 0.0,
    ) -> Self:
        """``named`` is as in `Groups.find`, and ``shift`` as in `Discriminant.fit`."""
        whole, directional = embedding.whole(X), embedding.directional
        rows = embedding.without_nuisance(whole)
        groups = Groups.find(rows, labels, directional, named)
        full, scores, others = held_out_fits(rows, labels, groups, directional, shift=shift)
        strange, first = np.zeros(len(rows)), groups.first
        for out, without in zip(groups.splits(), others, strict=True):
            rest = Strangeness.fit(rows[~out], labels[~out], directional)
            strange[out] = rest(rows[out], without)
        variance = whole[first].var(axis=0).sum()
        return cls(
            embedding,
            full,
            Strangeness.fit(rows, labels, directional),
            labels,
            rows=full.centre(rows),
            groups=groups,
            scores=scores,
            held_out_strangeness=strange[groups.fold >= 0],
            kept=rows[first].var(axis=0).sum() / variance if variance else 1.0,
        )

    @classmethod
    def empty(cls, embedding: Embedding) -> Self:
        """That of no example at all."""
        rows, none, one = np.zeros((0, len(embedding.column_scale))), np.zeros(0, int), np.ones(())
        discriminant = Discriminant(True, rows.sum(axis=0), one, rows, none, np.nan * one, one)
        summaries = embedding, discriminant, Strangeness(rows, none, 1.0)
        return cls(
            *summaries, none, rows, Groups(1.0 * none, none, none > 0), rows[:, :0], none, 1.0
        )

    @property
    def held_out(self) -> np.ndarray:
        return self.groups.fold >= 0

    def geometry(self, pooled: float = 0.0) -> np.ndarray:
        if not len(self.rows):
            return np.eye(_COVARIATES)[0]
        rows, labels = self.rows[self.groups.first], self.labels[self.groups.first]
        labels = np.unique(labels, return_inverse=True)[1]  # A described class may have no row.
        return geometry(rows, labels, self.discriminant, self.kept, rows.shape[1], pooled)


def held_out_fits(
    rows: np.ndarray,
    labels: np.ndarray,
    groups: Groups,
    directional: bool,
    width: int | None = None,
    shift: np.ndarray | float = 0.0,
) -> tuple[Discriminant, np.ndarray, list[Discriminant]]:
    """The fit to all rows; each row's scores from the fit without its fold; and those fits."""
    weight = groups.weight
    full = Discriminant.fit(rows, labels, weight, directional, width, shift)
    scores = full.scores(rows)

    def without(out: np.ndarray) -> Discriminant:
        rest = rows[..., ~out, :], labels[~out], weight[~out]
        other = Discriminant.fit(*rest, directional, width, shift)
        scores[..., out, :] = other.scores(rows[..., out, :])
        return other

    with threads() as pool:
        return full, scores, list(pool.map(without, groups.splits()))


def geometry(
    rows: np.ndarray,
    labels: np.ndarray,
    discriminant: Discriminant,
    kept: float | np.ndarray,
    width: int,
    pooled: float = 0.0,
) -> np.ndarray:
    """The covariates from which the temperature's prior is predicted, on the last axis.

    ``pooled`` is the share of the scores that unlabelled examples have taken over.
    """
    counts, within = np.bincount(labels), discriminant.within
    one_shot = np.isnan(within)
    # The classes of an embedding look alike if they lie close together on its sphere.
    spread = np.clip(discriminant.radius, 0.15, 1) if discriminant.directional else 1.0
    covariates = np.broadcast_arrays(
        1,
        np.log(len(counts)),
        np.mean(1 / counts),
        np.log(effective_dimension(rows, width)),
        np.where(one_shot, 0, np.log(np.maximum(within, 1e-3))),
        np.log(discriminant.gain),
        one_shot,
        np.log(kept),
        np.log(spread) * one_shot,
        np.log(spread) * ~one_shot,
        pooled * one_shot,
        pooled * ~one_shot,
    )
    return np.stack(covariates, axis=-1)
