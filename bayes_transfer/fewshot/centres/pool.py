"""What unlabelled rows add to the centre of the hierarchical prior.

They show where the classes lie thickest. Rows are whitened a little and drawn towards their
neighbours; the class means then take in the unlabelled rows, each by its probability; and the
scores under those means are blended with the ones that the labelled rows gave alone.
"""

import hashlib
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from bayes_transfer.backbones import zoo
from bayes_transfer.fewshot.centres.descriptions import Described
from bayes_transfer.fewshot.centres.discriminant import Discriminant
from bayes_transfer.fewshot.centres.embedding import unit_rows
from bayes_transfer.fewshot.centres.scatter import principal_axes
from bayes_transfer.fewshot.centres.support import Support

# Of a larger pool, only a part is used: time grows with the square of its size.
MAX_POOL = 4096
# The steps of soft k-means. `Blend` was fitted given this constant and the next.
_ROUNDS = 2
# In the mean that serves as the origin, each class's labelled rows count as this many rows.
_ORIGIN_WEIGHT = 3


@dataclass(frozen=True)
class Blend:
    """The method's constants, as ``python -m models.blend`` fits them on episodes.

    Attributes
    ----------
    knee, rise, fall : a principal axis of variance ``v`` is scaled by
        ``(v / (v + knee * sum(v^2)))^rise * v^-fall``
    reach, sharpness : how far a row moves towards its neighbours, and how near they must be
    label_weight : the unlabelled rows that a labelled one is worth in a class mean
    assignment, anchoring : the weights of the new and the labelled scores in sharing out the pool
    overshoot : how far the weights go beyond the new means, away from the labelled rows
    gain : the log of the new scores' temperature is this times (1, log temperature, log classes)
    trust : the logit of their share is this times (1, log rows per class, log shots, log classes,
        unevenness of the pool's predicted classes)
    """

    knee: float
    rise: float
    fall: float
    reach: float
    sharpness: float
    label_weight: float
    assignment: float
    anchoring: float
    overshoot: float
    gain: tuple[float, ...]
    trust: tuple[float, ...]


@dataclass(frozen=True)
class Neighbourhood:
    """A label-free map of embedded rows to unit vectors that cluster more tightly.

    Rows are measured from ``origin``. A table's rows get ``lift`` as one more column, so that
    directions still tell near from far.
    """

    origin: np.ndarray
    lift: float
    projection: np.ndarray
    anchors: np.ndarray
    reach: float
    sharpness: float

    @classmethod
    def fit(
        cls, rows: np.ndarray, labels: np.ndarray, pool: np.ndarray, directional: bool, blend: Blend
    ) -> Self:
        counts, every = np.bincount(labels), np.concatenate([rows, pool])
        weights = np.append(_ORIGIN_WEIGHT / counts[labels], np.ones(len(pool)))
        origin = weights @ every / weights.sum()
        lift = 0.0 if directional else np.sqrt(np.square(every - origin).sum(axis=1).mean())
        directions = _directions(every, origin, lift)
        lengths, axes = principal_axes(directions, 1e-9)
        variance = lengths**2 / (lengths @ lengths)
        knee = blend.knee * variance @ variance
        projection = axes * (variance / (variance + knee)) ** blend.rise * variance**-blend.fall
        anchors = unit_rows(directions @ projection)
        return cls(origin, lift, projection, anchors, blend.reach, blend.sharpness)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        rows = unit_rows(_directions(rows, self.origin, self.lift) @ self.projection)
        for start in range(0, len(rows), 512):
            part = rows[start : start + 512]
            similarity = part @ self.anchors.T
            similarity[similarity > 1 - 1e-9] = -10  # A row is not its own neighbour.
            neighbours = special.softmax(self.sharpness * similarity, axis=1) @ self.anchors
            part += self.reach * (neighbours - part)
        return unit_rows(rows)


@dataclass(frozen=True)
class Clusters:
    """Class weights in a `Neighbourhood`, and the ``share`` of the scores that they take over."""

    weights: np.ndarray
    share: float

    @classmethod
    def fit(
        cls,
        rows: np.ndarray,
        labels: np.ndarray,
        pool: np.ndarray,
        pool_scores: np.ndarray,
        temperature: float,
        blend: Blend,
    ) -> Self:
        """Soft k-means on mapped rows. The scores and temperature come from the labels alone."""
        counts = np.bincount(labels)
        classes, logits = len(counts), temperature * pool_scores
        sums = (labels == np.arange(classes)[:, None]) @ rows
        means = unit_rows(sums)
        for _ in range(_ROUNDS):
            odds = blend.assignment * pool @ means.T + blend.anchoring * logits
            means = unit_rows(blend.label_weight * sums + special.softmax(odds, axis=1).T @ pool)

        # Clusters mislead where one class fills the pool, for it is then split between several.
        predicted = special.softmax(logits, axis=1).mean(axis=0)
        unevenness = 1 - special.entr(predicted).sum() / np.log(classes)
        sizes = np.log([len(pool) / classes, 1 / np.mean(1 / counts), classes])
        share = special.expit(np.dot(blend.trust, [1, *sizes, unevenness]))
        gain = np.exp(np.dot(blend.gain, [1, np.log(temperature), np.log(classes)])) / temperature
        return cls(gain * (means - blend.overshoot * unit_rows(sums)), float(share))

    def scores(self, mapped: np.ndarray, labelled_scores: np.ndarray) -> np.ndarray:
        """(row, class), on the scale of ``labelled_scores``."""
        return self.share * mapped @ self.weights.T + (1 - self.share) * labelled_scores


@dataclass(frozen=True)
class Pool:
    """All that prediction needs of the unlabelled rows."""

    neighbourhood: Neighbourhood
    clusters: Clusters

    def scores(self, embedded: np.ndarray, labelled_scores: np.ndarray) -> np.ndarray:
        return self.clusters.scores(self.neighbourhood(embedded), labelled_scores)


def with_pool(
    X: np.ndarray,
    support: Support,
    unlabelled: np.ndarray,
    temperature: float,
    described: Described | None = None,
) -> tuple[Pool, Support]:
    """Fit the pool, and cross-validate the support's scores again with it.

    Each group of labelled rows is represented by one of them.
    """
    blend, labels, groups = Blend(**zoo.constants()["blend"]), support.labels, support.groups
    rows, pool = support.embedding(X), support.embedding(unlabelled.astype(float))
    directional, first = support.embedding.directional, groups.first
    neighbourhood = Neighbourhood.fit(rows[first], labels[first], pool, directional, blend)
    mapped, mapped_pool = neighbourhood(rows), neighbourhood(pool)

    def clusters(kept: np.ndarray) -> Clusters:
        plain = Discriminant.fit(rows[kept], labels[kept], groups.weight[kept], directional)
        guess = plain.scores(pool)
        guess = described.scores(plain.centre(pool), guess) if described else guess
        given = mapped[kept & first], labels[kept & first], mapped_pool, guess
        return Clusters.fit(*given, temperature, blend)

    full = clusters(np.ones(len(rows), bool))
    scores = full.scores(mapped, support.scores)
    for out in groups.splits():
        scores[out] = clusters(~out).scores(mapped[out], support.scores[out])
    return Pool(neighbourhood, full), replace(support, scores=scores)


def distinct_rows(pool: np.ndarray, labelled: np.ndarray, most: int) -> np.ndarray:
    """The positions of at ``most`` so many distinct rows that are not labelled.

    They are chosen by their digests, which is as good as at random but ignores the pool's order.
    """
    seen = {_digest(row) for row in labelled}
    first = {_digest(pool[i]): i for i in reversed(range(len(pool)))}
    rows = np.array([first[digest] for digest in sorted(first.keys() - seen)], int)
    return np.sort(rows[:most])


def _digest(row: np.ndarray) -> bytes:
    return hashlib.sha256(row.astype("<f4").tobytes()).digest()


def _directions(rows: np.ndarray, origin: np.ndarray, lift: float) -> np.ndarray:
    return unit_rows(np.column_stack([rows - origin, np.full(len(rows), lift)]))
