"""Fit the hierarchical prior's top level on episodes drawn from labelled feature sets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special
from sklearn.utils.extmath import randomized_svd

from bayes_transfer.fewshot.embedding import Embedding
from bayes_transfer.fewshot.priors import Hyperprior
from bayes_transfer.fewshot.support import Support

# Examples per class of the episodes. One-shot tasks come twice: there the prior is all there is.
DESIGNS = (
    *([1] * ways for ways in (2, 3, 5, 5, 10, 20)),
    *([2] * 5, [3] * 3, [5] * 2, [5] * 5, [5] * 10, [5] * 20, [12] * 2, [12] * 5),
    *([12, 1, 1, 1, 1], [10, 6, 3, 2, 1]),
)
_QUERIES_PER_CLASS = 4
_QUERIES_SCORED = 40
_LOG_TEMPERATURES = np.linspace(np.log(0.5), np.log(600), 56)


@dataclass(frozen=True)
class FeatureSet:
    """Labelled features; ``groups`` joins classes that are hard to tell apart."""

    X: np.ndarray
    labels: np.ndarray
    groups: np.ndarray | None = None

    def levels(self) -> list[FeatureSet]:
        """This set, and the harder one whose classes are its groups."""
        return [self] if self.groups is None else [self, FeatureSet(self.X, self.groups)]

    def halves(self) -> list[FeatureSet]:
        """Two sets that share no class, and no group."""
        groups = self.groups
        units = np.unique(self.labels if groups is None else groups, return_inverse=True)[1]
        return [
            FeatureSet(self.X[rows], self.labels[rows], None if groups is None else groups[rows])
            for rows in (units % 2 == 0, units % 2 == 1)
        ]


@dataclass(frozen=True)
class Episode:
    """One task, evaluated at each temperature of a grid."""

    geometry: np.ndarray
    support_log_likelihood: np.ndarray
    query_probability: np.ndarray
    one_shot_strangeness: np.ndarray


def fit_nuisance(sets: Sequence[FeatureSet], directions: int, floor: float) -> np.ndarray:
    """The rows that make `Embedding` whiten by the within-class covariance plus ``floor``.

    The covariance is the mean over ``sets``, each scaled to an average variance of one.
    """
    residuals = []
    for data in sets:
        rows = Embedding.fit(data.X)(data.X)
        for label in np.unique(data.labels):
            rows[data.labels == label] -= rows[data.labels == label].mean(axis=0)
        residuals.append(rows / np.sqrt(np.square(rows).sum() * len(sets) / rows.shape[1]))
    _, lengths, vectors = randomized_svd(np.concatenate(residuals), directions, random_state=0)
    removed = 1 - (1 + lengths**2 / floor) ** -0.5
    return vectors * np.sqrt(removed)[:, None]


def episodes(
    data: FeatureSet, nuisance: np.ndarray | None, repeats: int, rng: np.random.Generator
) -> Iterator[Episode]:
    """``repeats`` episodes of each design that ``data`` has classes enough for."""
    temperatures = np.exp(_LOG_TEMPERATURES)[:, None, None]

    def log_probability(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return special.log_softmax(logits, axis=-1)[:, np.arange(len(labels)), labels]

    for shots in DESIGNS * repeats:
        classes = np.unique(data.labels)
        if data.groups is not None and len(shots) <= 5 and rng.random() < 0.25:
            classes = np.unique(data.labels[data.groups == rng.choice(data.groups)])
        if len(classes) < len(shots):
            continue
        chosen = rng.choice(classes, len(shots), replace=False)
        members = [rng.permutation(np.flatnonzero(data.labels == label)) for label in chosen]
        X = data.X[np.concatenate([rows[:n] for rows, n in zip(members, shots, strict=True)])]
        support = Support.fit(
            X, np.repeat(np.arange(len(shots)), shots), Embedding.fit(X, nuisance)
        )

        picked = np.resize(rng.permutation(len(shots) * _QUERIES_PER_CLASS), _QUERIES_SCORED)
        queries = np.concatenate([rows[-_QUERIES_PER_CLASS:] for rows in members])[picked]
        embedded = support.embedding(data.X[queries])
        scores = support.discriminant.scores(embedded)
        yield Episode(
            support.geometry(),
            log_probability(temperatures * support.scores + np.log(shots), support.labels).sum(
                axis=1
            ),
            np.exp(log_probability(temperatures * scores, picked // _QUERIES_PER_CLASS)),
            support.strangeness(embedded, support.discriminant) if max(shots) == 1 else np.zeros(0),
        )


def fit_hyperprior(drawn: Sequence[Episode], temperature_sd: float, penalty: float) -> Hyperprior:
    """Maximise the queries' posterior predictive likelihood, the temperature summed on its grid.

    ``penalty`` is a ridge on the coefficients of the standardised geometry.
    """
    geometry = np.stack([episode.geometry for episode in drawn])
    likelihood = np.stack([episode.support_log_likelihood for episode in drawn])
    probability = np.stack([episode.query_probability for episode in drawn]) + 1e-12
    shift, scale = geometry.mean(axis=0), geometry.std(axis=0)
    shift[0], scale[scale < 1e-9] = 0, 1
    standard = (geometry - shift) / scale

    def loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        distance = (_LOG_TEMPERATURES - (standard @ coefficients)[:, None]) / temperature_sd
        posterior = special.softmax(likelihood - distance**2 / 2, axis=1)
        predictive = np.einsum("et,etq->eq", posterior, probability)
        after_query = (
            posterior * np.einsum("etq,eq->et", probability, 1 / predictive) / _QUERIES_SCORED
        )
        slope = ((posterior - after_query) * distance).sum(axis=1) / temperature_sd
        penalised = np.append(0, coefficients[1:])
        value = -np.log(predictive).mean() + penalty * penalised @ penalised
        return value, slope @ standard / len(drawn) + 2 * penalty * penalised

    start = np.append(np.log(10), np.zeros(geometry.shape[1] - 1))
    coefficients = optimize.minimize(loss, start, jac=True, method="L-BFGS-B").x / scale
    coefficients[0] -= coefficients @ shift
    strangeness = np.concatenate([episode.one_shot_strangeness for episode in drawn])
    return Hyperprior(
        coefficients.round(4).tolist(),
        temperature_sd,
        round(float(strangeness.mean()), 4),
        round(float(strangeness.std()), 4),
    )


def simulate(width: int, rng: np.random.Generator) -> FeatureSet:
    """Gaussian classes of random difficulty, from spherical to strongly correlated."""
    labels = np.repeat(np.arange(10), 16)
    spectrum = np.arange(1, width + 1) ** -rng.uniform(0, 0.7)
    spectrum /= np.sqrt(np.sum(spectrum**2))
    # Scaled so that difficulty does not depend on the effective dimension.
    separation = np.exp(rng.uniform(np.log(1.2), np.log(4))) * np.sum(spectrum**4) ** 0.25
    directions = spectrum if rng.random() < 0.7 else np.full(width, width**-0.5)
    means = separation * directions * rng.normal(size=(10, width))
    X = means[labels] + spectrum * rng.normal(size=(len(labels), width))
    return FeatureSet(X @ np.linalg.qr(rng.normal(size=(width, width)))[0], labels)
