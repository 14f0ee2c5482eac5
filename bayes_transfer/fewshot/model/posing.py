"""Encode examples as the data of `softmax_model`, by maps that are fixed before sampling."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import linalg, special, stats

from bayes_transfer.fewshot.centres import ridge
from bayes_transfer.fewshot.centres.descriptions import Described
from bayes_transfer.fewshot.centres.discriminant import Discriminant
from bayes_transfer.fewshot.centres.embedding import Embedding, unit_rows
from bayes_transfer.fewshot.centres.pool import Pool, with_pool
from bayes_transfer.fewshot.centres.scatter import principal_axes
from bayes_transfer.fewshot.centres.support import NoveltyScale, Support
from bayes_transfer.fewshot.model.builder import Environments, Rows, Task
from bayes_transfer.fewshot.model.hyperpriors import Hyperprior, shipped_priors
from bayes_transfer.fewshot.model.reduced import components_for
from bayes_transfer.fewshot.model.temperature import Marginal, TemperaturePrior, softening
from bayes_transfer.fewshot.shortcuts.discovery import Shortcuts
from bayes_transfer.inference.compiling.sizes import pad
from bayes_transfer.priors.base import WeightPrior
from bayes_transfer.priors.densities import Density, times_factor

# The random directions that stand in for all that the labelled rows do not span. The correlation of
# two new rows is then off by about one over the root of this number.
_SKETCHED = 15


@dataclass(frozen=True)
class EmbeddedInputs:
    """The map of the default model, which compares embedded rows with the class means.

    Attributes
    ----------
    basis : (feature, component), orthonormal where not zero, in the span of the labelled rows
    sketch : (feature, any), random directions. A row's part outside the basis is given to the model
        as a vector of the same length among them. Each row then has exactly the variance that all
        unseen directions would give it, and two rows have about their true correlation.
    averaged : the variance of deviations that a MAP fit has averaged out, which softens the rows
    descriptions : (class, feature), the direction of each class's description, if it has one
    """

    embedding: Embedding
    discriminant: Discriminant
    pool: Pool | None
    basis: np.ndarray
    sketch: np.ndarray
    averaged: float
    descriptions: np.ndarray | None = None

    def __call__(self, X: np.ndarray) -> dict[str, np.ndarray]:
        embedded = self.embedding(X.astype(float))
        rows = self.discriminant.centre(embedded)
        scores = plain = self.discriminant.centred_scores(rows)
        if self.pool is not None:
            scores = self.pool.scores(embedded, scores)
        design, squares = rows @ self.basis, np.vecdot(rows, rows)
        outside = rows @ self.sketch - design @ (self.basis.T @ self.sketch)
        length = np.sqrt(np.maximum(squares - np.vecdot(design, design), 0))[:, None]
        unseen = length * unit_rows(np.column_stack([np.full(len(X), 1e-12), outside]))
        soft = softening(self.averaged * squares)[:, None]
        data = {"scores": scores, "design": design, "unseen_design": unseen}
        return {name: x / soft for name, x in (data | self.described(rows, plain)).items()}

    def described(self, centred: np.ndarray, plain: np.ndarray) -> Rows:
        """What the whole of each description would add to the scores, if there are descriptions."""
        if self.descriptions is None:
            return {}
        left = 1 if self.pool is None else 1 - self.pool.clusters.share
        return {"described": left * (centred @ self.descriptions.T - plain)}


@dataclass(frozen=True)
class OldClasses:
    """A softmax layer, and where its classes come among all, old and new, in sorted order.

    To the model they are one outcome, the last: how they share it has no uncertainty.
    """

    weights: np.ndarray
    bias: np.ndarray
    positions: np.ndarray

    def rival(self, X: np.ndarray) -> np.ndarray:
        """(row, 1): the logit of "any old class", against new ones that have the mean bias."""
        logits = X @ self.weights.T + self.bias
        return special.logsumexp(logits, axis=1, keepdims=True) - self.bias.mean()

    def share_out(self, X: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Split the last outcome of ``probabilities`` (any, outcome, row) among the old classes."""
        classes = len(self.weights) + probabilities.shape[1] - 1
        result = np.empty((len(probabilities), classes, len(X)), probabilities.dtype)
        result[:, ~np.isin(np.arange(classes), self.positions)] = probabilities[:, :-1]
        shares = special.softmax(X @ self.weights.T + self.bias, axis=1)
        result[:, self.positions] = shares.T * probabilities[:, -1:]
        return result


@dataclass(frozen=True)
class LinearInputs:
    """The map under a weight prior, where the logits are linear in the untransformed features.

    A class's weights are ``shift + temperature * centre + deviation``, each (class, feature).
    All classes share the ``intercept``, so it matters only beside ``old`` ones.
    """

    shift: np.ndarray
    centre: np.ndarray | None = None
    intercept: float = 0.0
    old: OldClasses | None = None

    def __call__(self, X: np.ndarray) -> dict[str, np.ndarray]:
        X = X.astype(float)
        rows = {"design": X, "offsets": X @ self.shift.T + self.intercept}
        if self.centre is not None:
            rows["scores"] = X @ self.centre.T
        return rows if self.old is None else rows | {"rivals": self.old.rival(X)}


@dataclass(frozen=True)
class Posed:
    """A task that is ready to be fitted, with what was estimated on the way.

    ``inputs`` encodes new rows in the same way. ``marginal`` approximates the posterior of the
    temperature, and tells the sampler where to look.
    """

    task: Task
    inputs: EmbeddedInputs | LinearInputs
    marginal: Marginal | None = None
    prior: WeightPrior | None = None
    support: Support | None = None
    novelty: NoveltyScale | None = None
    shortcuts: Shortcuts | None = None

    def with_shortcuts(self, found: Shortcuts) -> Self:
        """Add the terms by which environments and shortcuts explain the training labels."""
        term, rows = Environments.of(found, self.task.rows["labels"])
        task = replace(self.task, rows=self.task.rows | rows, environments=term)
        return replace(self, task=task, shortcuts=found)


def hierarchical(
    X: np.ndarray,
    support: Support,
    hyperprior: Hyperprior,
    unlabelled: np.ndarray | None,
    point: bool,
    shots: np.ndarray | None = None,
    described: Described | None = None,
) -> Posed:
    """The default model, whose weights are centred on the class means.

    ``shots`` is how many examples each class mean is worth, if fewer than its independent ones.
    For a ``point`` estimate the deviations are averaged out.
    """
    labels, groups = support.labels, support.groups
    plain = support.scores * groups.discount(labels)
    support = replace(support, scores=plain)
    pool, pooled, further = None, 0.0, described.geometry() if described else np.zeros(0)
    if unlabelled is not None:
        median = float(hyperprior.median_temperature(np.r_[support.geometry(), further]))
        pool, support = with_pool(X, support, unlabelled, median, described)
        pooled = pool.clusters.share
    prior = hyperprior.temperature(np.r_[support.geometry(pooled), further], groups.held_out)
    scores, worth = support.scores, np.zeros(1)
    if described:
        added = (1 - pooled) * (described.scores(support.rows, plain) - plain)
        support, worth = replace(support, scores=scores + added), described.worth()
    marginal = _marginal(support, prior, support.scores)

    # If features are Normal(mean, I / t), the weights t * mean have a variance of t / n. A pool
    # that takes over all of the scores is worth one more example of each class.
    own = groups.shots(labels, scores.shape[1])
    shots = np.minimum(own, np.inf if shots is None else shots) + pooled + worth
    variances = hyperprior.deviation * marginal.typical / shots
    variance, weighted = variances.mean(), support.rows * np.sqrt(groups.weight)[:, None]
    spanning = weighted if len(X) else support.discriminant.weights
    components = min(components_for(len(shots), len(X)), *spanning.shape)
    basis = principal_basis(spanning, 1 if point else components)
    fixed = support.embedding, support.discriminant, pool, basis, random_sketch(spanning)
    directions, trust = (described.directions, described.trust) if described else (None, None)
    inputs = EmbeddedInputs(*fixed, variance * point, directions)

    prior, marginal = _beside_deviations(prior, marginal, variance)
    design, squares = support.rows @ basis, np.vecdot(support.rows, support.rows)
    left_out = squares if point else np.maximum(squares - np.vecdot(design, design), 0)
    soft = softening(variance * left_out)[:, None]
    terms = {"scores": scores} | inputs.described(support.rows, plain)
    rows = _labelled(support, prior, {name: values / soft for name, values in terms.items()})
    if point:
        marginal = _marginal(support, prior, support.scores / soft)
        return Posed(Task(rows, prior, trust=trust), inputs, marginal, support=support)
    rows |= {"design": design, "unseen_design": np.zeros((len(X), inputs.sketch.shape[1] + 1))}
    loadings = loadings_for(np.sqrt(variances), weighted, labels)
    return Posed(Task(rows, prior, loadings, trust=trust), inputs, marginal, support=support)


def with_inferred_scale(
    X: np.ndarray, support: Support, weight_prior: WeightPrior, point: bool
) -> Posed:
    """A weight prior plus a ridge regression of the labels, whose scale is the temperature."""
    labels, groups, density = support.labels, support.groups, weight_prior._state.density
    centre, scores = ridge.held_out_fits(times_factor(X, density.factor), labels, groups)
    geometry = ridge.geometry(groups.shots(labels))
    hyperprior = shipped_priors(None).linear
    assert hyperprior is not None
    prior = hyperprior.temperature(geometry, groups.held_out)
    marginal = _marginal(support, prior, scores)
    if not point:
        variance = _logit_variance(X, density, groups.shots(labels))
        prior, marginal = _beside_deviations(prior, marginal, variance)
    rows = _labelled(support, prior, {"scores": scores}) | ({} if point else {"design": X})
    shift = np.zeros((len(centre), 1)) + point * weight_prior.weights_.mean(axis=0)
    inputs = LinearInputs(shift, times_factor(centre, density.factor.T))
    return Posed(Task(rows, prior), inputs, marginal, weight_prior, support)


def literal(X: np.ndarray, labels: np.ndarray, prior: WeightPrior, inputs: LinearInputs) -> Posed:
    """The thesis's model: the weights less ``inputs.shift`` follow the prior as it was fitted."""
    rows = inputs(X) | {"labels": labels}
    if inputs.old is None:
        rows["offsets"] += np.log(np.bincount(labels))
    return Posed(Task(rows), inputs, prior=prior)


def _beside_deviations(
    prior: TemperaturePrior, marginal: Marginal, variance: float
) -> tuple[TemperaturePrior, Marginal]:
    """Averaging over deviations softens the scores, so the temperature is higher beside them."""
    factor = float(softening(variance))
    return prior.times(factor), replace(marginal, grid=marginal.grid + np.log(factor))


def _logit_variance(X: np.ndarray, density: Density, shots: np.ndarray) -> float:
    """The variance that the deviations leave in a logit. The examples narrow what all rows share.

    It comes from quartiles, since a prior's own variance may not exist.
    """
    logits = X @ density.sample(200, np.random.default_rng(0)).T
    shared = logits.mean(axis=0)
    own, shared = (stats.iqr(x, axis=-1, scale="normal") ** 2 for x in (logits - shared, shared))
    return own.mean() + shared * np.mean(1 / shots)


def _labelled(support: Support, prior: TemperaturePrior, terms: Rows) -> Rows:
    """The labelled rows' data, with the ``terms`` that the temperature multiplies.

    A row that is not held out agrees with its centre whatever the classes are, which is no
    evidence about the temperature. So its scores join the offsets, at the prior's median.
    """
    held_out, weight = support.held_out[:, None], support.groups.weight
    offsets = _log_shots(support) + ~held_out * np.exp(prior.location) * terms["scores"]
    rows = {name: held_out * values for name, values in terms.items()}
    rows |= {"offsets": offsets, "labels": support.labels}
    return rows | ({"weight": weight} if (weight < 1).any() else {})


def _marginal(support: Support, prior: TemperaturePrior, scores: np.ndarray) -> Marginal:
    offsets = _log_shots(support)[None]
    return Marginal.of(prior, scores, offsets, support.labels, support.groups.held_out)


def _log_shots(support: Support) -> np.ndarray:
    """A class without examples is all but ruled out among them."""
    return np.log(np.maximum(support.groups.shots(support.labels, support.scores.shape[1]), 1e-12))


def principal_basis(rows: np.ndarray, components: int) -> np.ndarray:
    """(feature, component): the leading principal directions of ``rows``, or zeros past its rank.

    Their signs follow from the data, so a seed's result does not depend on the order of the rows.
    """
    axes = principal_axes(rows, 1e-12, components)[1]
    signs = np.where(_sizes(rows) @ rows @ axes >= 0, 1.0, -1.0)
    return pad(axes * signs, rows.shape[1], components)


def random_sketch(rows: np.ndarray) -> np.ndarray:
    """Random directions (feature, any), assigned to the columns by content and not by place."""
    place = np.argsort(np.argsort(_sizes(rows) @ np.abs(rows), kind="stable"))
    return np.random.default_rng(0).normal(size=(rows.shape[1], _SKETCHED))[place]


def loadings_for(sd: np.ndarray, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(class, contrast): a factor of the covariance of independent weights, less their mean.

    The contrasts take the classes in an order that does not depend on their names.
    """
    rank = np.argsort(np.argsort(np.bincount(labels, _sizes(rows), len(sd)), kind="stable"))
    contrasts = linalg.helmert(len(sd)).T[rank]
    return contrasts @ np.linalg.cholesky(contrasts.T * sd**2 @ contrasts)


def _sizes(rows: np.ndarray) -> np.ndarray:
    """A key that orders rows by their content. Its second term tells a row from its negative."""
    return np.abs(rows).sum(axis=1) + np.abs(rows - rows.min(initial=np.inf)).sum(axis=1)
