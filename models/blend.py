"""Fit the constants of `centres.pool.Blend` on episodes: ``python -m models.blend IMAGES``."""

from __future__ import annotations

from dataclasses import astuple, dataclass, fields
from pathlib import Path

import numpy as np
import typer
from scipy import special
from threadpoolctl import threadpool_limits

from bayes_transfer.fewshot.centres.embedding import Embedding
from bayes_transfer.fewshot.centres.pool import Blend, Clusters, Neighbourhood
from bayes_transfer.fewshot.centres.support import Support
from bayes_transfer.fewshot.model.hyperpriors import ShippedPriors, shipped_priors
from models.build import fitting_features
from models.fitting import FeatureSet
from models.image_sets import STAMPS

_START = Blend(
    0.3, 0.7, 0.3, 0.7, 9.0, 3.0, 5.0, 0.2, 0.2, (1.0, 0.2, 0.3), (-0.5, 0.8, -1, 0.5, -6)
)
_SCALES = Blend(0.1, 0.4, 0.2, 0.2, 4.0, 2.0, 2.0, 0.3, 0.3, (0.4, 0.2, 0.2), (1, 0.5, 0.7, 0.5, 5))
# The first so many constants belong to the neighbourhood.
_MAPPING = 5
_QUERIES = 3


@dataclass(frozen=True)
class Episode:
    """Embedded rows in a basis of their span: labelled, then the pool, then some outside it.

    ``truth`` and ``scores`` are of all but the labelled ones; a stranger's class is -1.
    """

    rows: np.ndarray
    labels: np.ndarray
    pool: int
    truth: np.ndarray
    scores: np.ndarray
    temperature: float

    def mapped(self, blend: Blend) -> np.ndarray:
        rows, pool, _ = self._parts(self.rows)
        return Neighbourhood.fit(rows, self.labels, pool, True, blend)(self.rows)

    def loss(self, mapped: np.ndarray, blend: Blend) -> float:
        """The log loss on the pool, and half that on the rows outside it."""
        rows, pool, _ = self._parts(mapped)
        scores = self.scores[: self.pool]
        clusters = Clusters.fit(rows, self.labels, pool, scores, self.temperature, blend)
        logits = self.temperature * clusters.scores(mapped[len(rows) :], self.scores)
        each = -special.log_softmax(logits, axis=1)[np.arange(len(logits)), self.truth]
        return each[: self.pool][self.truth[: self.pool] >= 0].mean() + each[self.pool :].mean() / 2

    def _parts(self, rows: np.ndarray) -> list[np.ndarray]:
        return np.split(rows, np.cumsum([len(self.labels), self.pool]))


def draw(sets: list[FeatureSet], priors: ShippedPriors, rng: np.random.Generator) -> Episode:
    """A task whose pool may be small, uneven, or partly of other classes."""
    concentration = rng.choice([1e4, 1e4, 2, 0.5, 0.2])
    # Only large classes can fill most of a pool.
    depth = np.array([len(data.labels) / len(np.unique(data.labels)) for data in sets])
    data = sets[rng.choice(len(sets), p=special.softmax(np.log(depth) * (1 + (concentration < 1))))]
    classes = rng.permutation(np.unique(data.labels))
    ways = min(int(rng.choice([2, 3, 5, 5, 5, 10])), len(classes))
    shots, size = rng.choice([1, 1, 1, 1, 2, 3, 5, 10]), ways * rng.choice([2, 8, 15, 15, 25])
    members = [rng.permutation(np.flatnonzero(data.labels == c)) for c in classes[:ways]]
    shares = rng.dirichlet(np.full(ways, concentration))
    others = np.isin(data.labels, classes[ways : ways + rng.choice([1, 5, 30])])
    strangers = rng.permutation(np.flatnonzero(others))[
        : int(size * rng.choice([0, 0, 0, 0.2, 0.7]))
    ]
    counts = rng.multinomial(size - len(strangers), shares)
    groups = [m[shots:-_QUERIES][:n] for m, n in zip(members, counts, strict=True)]
    groups += [strangers, *(m[-_QUERIES:] for m in members)]
    truth = np.repeat([*range(ways), -1, *range(ways)], [len(group) for group in groups])

    X, labels = data.X[np.concatenate([m[:shots] for m in members])], np.arange(ways).repeat(shots)
    support = Support.fit(X, labels, Embedding.fit(X, priors.nuisance))
    rows = support.embedding(np.concatenate([X, data.X[np.concatenate(groups)]]))
    return Episode(
        np.linalg.qr(rows.T, mode="r").T,
        labels,
        len(truth) - ways * _QUERIES,
        truth,
        support.discriminant.scores(rows[len(X) :]),
        float(priors.embeddings.median_temperature(support.geometry())),
    )


def main(images: Path, stamps: Path = STAMPS, steps: int = 150, batch: int = 48) -> None:
    """Print the constants that Adam finds on resnet18's features, with and without its card."""
    rng = np.random.default_rng(0)
    sets = [
        level for s in fitting_features("resnet18", images, stamps).values() for level in s.levels()
    ]
    sets = [data for data in sets if len(np.unique(data.labels)) > 5 and data.later is None]
    priors = [shipped_priors("resnet18"), shipped_priors(None)]
    position, scales = (np.hstack(astuple(blend)) for blend in (_START, _SCALES))
    first, second = np.zeros((2, len(position)))
    with threadpool_limits(1):
        for step in range(1, steps + 1):
            drawn = (draw(sets, priors[i % 2], rng) for i in range(batch))
            gradient = np.mean([_gradient(episode, position, scales) for episode in drawn], axis=0)
            first += 0.1 * (gradient - first)
            second += 0.01 * (gradient**2 - second)
            direction = first / (1 - 0.9**step) / np.sqrt(second / (1 - 0.99**step))
            position -= 0.08 * (1 - step / steps) * scales * direction
            position[:_MAPPING] = np.maximum(position[:_MAPPING], 0.01)
    print(
        *(f"{k} = {np.array(v).tolist()}" for k, v in vars(_blend(position.round(2))).items()),
        sep="\n",
    )


def _gradient(episode: Episode, position: np.ndarray, scales: np.ndarray) -> np.ndarray:
    mapped = episode.mapped(_blend(position))
    moved = [_blend(position + step) for step in np.diag(1e-4 * scales)]
    losses = [
        episode.loss(episode.mapped(blend) if i < _MAPPING else mapped, blend)
        for i, blend in enumerate(moved)
    ]
    return (np.array(losses) - episode.loss(mapped, _blend(position))) / 1e-4


def _blend(position: np.ndarray) -> Blend:
    values, scalars = position.tolist(), len(fields(Blend)) - 2
    gain, trust = np.split(position[scalars:], [len(_START.gain)])
    return Blend(*values[:scalars], tuple(gain.tolist()), tuple(trust.tolist()))  # type: ignore[call-arg]


if __name__ == "__main__":
    typer.run(main)
