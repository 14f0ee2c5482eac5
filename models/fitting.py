"""Fit the hierarchical prior's top level on episodes drawn from labelled feature sets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize, special
from sklearn.utils.extmath import randomized_svd

from bayes_transfer.fewshot.centres import ridge
from bayes_transfer.fewshot.centres.descriptions import Described, DescriptionPrior
from bayes_transfer.fewshot.centres.embedding import Embedding
from bayes_transfer.fewshot.centres.pool import with_pool
from bayes_transfer.fewshot.centres.support import Support
from bayes_transfer.fewshot.model.hyperpriors import Hyperprior, testable
from bayes_transfer.fewshot.model.temperature import NULL, log_prior

# Examples per class of the episodes. One-shot tasks come twice: there the prior is all there is.
DESIGNS = (
    *([1] * ways for ways in (2, 3, 5, 5, 10, 20)),
    *([2] * 5, [3] * 3, [5] * 2, [5] * 5, [5] * 10, [5] * 20, [12] * 2, [12] * 5),
    [15] * 10,
    *([12, 1, 1, 1, 1], [10, 6, 3, 2, 1]),
)
# With descriptions, some classes or all may have no example.
_DESCRIBED = ([0] * 2, [0] * 5, [0] * 10, [5, 0], [5, 5, 5, 0, 0], [1, 1, 1, 1, 0])
# The share of tasks whose descriptions are mixed up.
_MISLEADING = 0.15
# The share of tasks whose labels are shuffled, among those with examples enough to show it.
_MEANINGLESS = 0.15
_QUERIES_PER_CLASS = 4
_QUERIES_SCORED = 40
_LOG_TEMPERATURES = np.linspace(-3.5, 6.5, 67)


@dataclass(frozen=True)
class FeatureSet:
    """Labelled features; ``groups`` joins classes that are hard to tell apart.

    Where ``later`` marks the rows of a second occasion, those are the ones to classify.
    ``names`` holds the features of each class's name, if those mean something.
    """

    X: np.ndarray
    labels: np.ndarray
    groups: np.ndarray | None = None
    later: np.ndarray | None = None
    names: Mapping[object, np.ndarray] | None = None

    def levels(self) -> list[FeatureSet]:
        """This set, and the harder one whose classes are its groups."""
        return (
            [self]
            if self.groups is None or self.later is not None
            else [self, FeatureSet(self.X, self.groups)]
        )

    def halves(self) -> list[FeatureSet]:
        """Two sets that share no class, and no group."""
        groups = self.groups
        units = np.unique(self.labels if groups is None else groups, return_inverse=True)[1]
        return [
            replace(
                self,
                X=self.X[rows],
                labels=self.labels[rows],
                groups=None if groups is None else groups[rows],
            )
            for rows in (units % 2 == 0, units % 2 == 1)
        ]


@dataclass(frozen=True)
class Episode:
    """One task, evaluated at each temperature of a grid."""

    geometry: np.ndarray
    testable: float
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
    data: FeatureSet,
    nuisance: np.ndarray | None,
    repeats: int,
    rng: np.random.Generator,
    pooled_with: Hyperprior | None = None,
    linear: bool = False,
    descriptions: DescriptionPrior | None = None,
) -> Iterator[Episode]:
    """``repeats`` episodes of each design that ``data`` has classes enough for.

    With the hyperprior ``pooled_with``, other rows of the same classes are given as unlabelled.
    With ``linear``, the scores are those of a weight prior whose scale is inferred. With a prior
    for ``descriptions``, the classes' names are given as such.
    """
    temperatures = np.exp(_LOG_TEMPERATURES).astype("f4")[:, None, None]

    def log_probability(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return special.log_softmax(logits, axis=1)[:, labels, np.arange(len(labels))]

    for shots in (DESIGNS + _DESCRIBED * bool(descriptions and not pooled_with)) * repeats:
        classes = np.unique(data.labels)
        if data.groups is not None and rng.random() < (0.25 if data.later is None else 0.5):
            alike = np.unique(data.labels[data.groups == rng.choice(data.groups)])
            classes = alike if len(alike) >= len(shots) else classes
        if len(classes) < len(shots):
            continue
        later = np.zeros(len(data.X), bool) if data.later is None else data.later
        classes = rng.choice(classes, len(shots), False)
        own = [np.flatnonzero(data.labels == c) for c in classes]
        members = [rows[np.argsort(later[rows] + rng.random(len(rows)))] for rows in own]
        if min(shots) >= 5 and rng.random() < _MEANINGLESS:
            mixed = rng.permutation(np.concatenate(members))
            members = np.split(mixed, np.cumsum([len(rows) for rows in members[:-1]]))
        X = data.X[np.concatenate([rows[:n] for rows, n in zip(members, shots, strict=True)])]
        labels = np.repeat(np.arange(len(shots)), shots)
        described, further = None, np.zeros(0)
        if descriptions and data.names:
            misleading = min(shots) and rng.random() < _MISLEADING
            vectors = np.array([data.names[c] for c in np.roll(classes, int(misleading))])
            embedding = Embedding.fit(np.r_[X, vectors], nuisance)
            described, support = Described.fit(X, labels, embedding, None, vectors, descriptions)
            further = described.geometry()
        else:
            support = Support.fit(X, labels, Embedding.fit(X, nuisance))
        support = replace(support, scores=support.scores * support.groups.discount(labels))

        picked = np.resize(rng.permutation(len(shots) * _QUERIES_PER_CLASS), _QUERIES_SCORED)
        queries = data.X[np.concatenate([rows[-_QUERIES_PER_CLASS:] for rows in members])[picked]]
        embedded, geometry = support.embedding(queries), np.r_[support.geometry(), further]
        scores, held_out = support.discriminant.scores(embedded), support.scores
        if described:
            scores = described.scores(support.discriminant.centre(embedded), scores)
            held_out = described.scores(support.rows, held_out)
        if pooled_with is not None:
            rest = [
                rows[n:][-rng.integers(5, 16) :] for rows, n in zip(members, shots, strict=True)
            ]
            median = float(pooled_with.median_temperature(geometry))
            unlabelled = data.X[np.concatenate(rest)]
            pool, helped = with_pool(X, support, unlabelled, median, described)
            held_out = helped.scores + (1 - pool.clusters.share) * (held_out - support.scores)
            scores = pool.scores(embedded, scores)
            geometry = np.r_[support.geometry(pool.clusters.share), further]
        elif linear:
            centre, held_out = ridge.held_out_fits(X, labels, support.groups)
            scores, geometry = queries @ centre.T, ridge.geometry(support.groups.shots(labels))
        offsets = np.log(support.groups.shots(labels, len(shots)) + 1e-12, dtype="f4")[:, None]
        likelihood = log_probability(temperatures * held_out.T.astype("f4") + offsets, labels)
        yield Episode(
            geometry,
            testable(support.groups.held_out),
            likelihood @ support.groups.held_out,
            np.exp(
                log_probability(temperatures * scores.T.astype("f4"), picked // _QUERIES_PER_CLASS)
            ),
            support.strangeness(embedded, support.discriminant) if max(shots) == 1 else np.zeros(0),
        )


def fit_hyperprior(
    drawn: Sequence[Episode], sd: float, null: float, deviation: float, penalty: float
) -> Hyperprior:
    """Maximise the queries' posterior predictive likelihood, the temperature summed on its grid.

    ``penalty`` is a ridge on the coefficients of the standardised geometry. The other arguments
    are fields of the result that the recipe sets.
    """
    geometry = np.stack([episode.geometry for episode in drawn])
    nulls = null * np.array([[episode.testable] for episode in drawn])
    likelihood = np.stack([episode.support_log_likelihood for episode in drawn])
    probability = np.stack([episode.query_probability for episode in drawn]) + np.float32(1e-12)
    shift, scale = geometry.mean(axis=0), geometry.std(axis=0)
    shift[0], scale[scale < 1e-9] = 0, 1
    standard = (geometry - shift) / scale

    def log_posterior(location: np.ndarray) -> np.ndarray:
        return likelihood + log_prior(_LOG_TEMPERATURES, location[:, None], sd, nulls, NULL[0], np)

    def loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        location = standard @ coefficients
        posterior = special.softmax(logs := log_posterior(location), axis=1)
        predictive = np.vecmat(posterior.astype("f4"), probability).astype(float)
        after_query = posterior * np.matvec(probability, 1 / predictive) / _QUERIES_SCORED
        slopes = np.vecdot(posterior - after_query, log_posterior(location + 1e-4) - logs) / 1e-4
        penalised = coefficients * (np.arange(len(scale)) > 0)
        value = -np.log(predictive).mean() + penalty * np.square(penalised).sum()
        return value, slopes @ standard / len(drawn) + 2 * penalty * penalised

    start = np.log(10) * (np.arange(len(scale)) == 0)
    found = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-7})
    median = found.x / scale
    median[0] -= median @ shift
    strangeness = np.concatenate([episode.one_shot_strangeness for episode in drawn])
    moments = strangeness.mean(), strangeness.std()
    return Hyperprior(median.round(4), sd, null, deviation, *moments)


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
