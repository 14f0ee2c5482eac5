"""Encode the labelled examples as the data of `softmax_model`, under each kind of prior."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from bayes_transfer.fewshot.centres.novelty import NoveltyScale
from bayes_transfer.fewshot.centres.pool import with_pool
from bayes_transfer.fewshot.centres.support import Support
from bayes_transfer.fewshot.model.builder import Rows, Task
from bayes_transfer.fewshot.model.environments import Environments
from bayes_transfer.fewshot.model.hyperpriors import Hyperprior, shipped_priors
from bayes_transfer.fewshot.model.inputs import (
    EmbeddedInputs,
    LinearInputs,
    loadings_for,
    principal_basis,
    random_sketch,
)
from bayes_transfer.fewshot.model.reduced import components_for
from bayes_transfer.fewshot.model.temperature import Marginal, softening
from bayes_transfer.fewshot.shortcuts.discovery import Shortcuts
from bayes_transfer.fewshot.weights import ridge
from bayes_transfer.priors.base import WeightPrior
from bayes_transfer.priors.densities import times_factor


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

    def with_shortcuts(self, found: Shortcuts) -> Posed:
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
) -> Posed:
    """The default model, whose weights are centred on the class means.

    ``shots`` is how many examples each class mean is worth, if fewer than its independent ones.
    For a ``point`` estimate the deviations are averaged out.
    """
    pool, pooled, labels = None, 0.0, support.labels
    if unlabelled is not None:
        median = float(hyperprior.median_temperature(support.geometry()))
        pool, support = with_pool(X, support, unlabelled, median)
        pooled = pool.clusters.share
    prior = hyperprior.temperature(support.geometry(pooled), support.groups.held_out)
    scores, rows = support.scores, _labelled(support)
    marginal = Marginal.of(prior, scores, rows["offsets"], labels, support.groups.weight)

    # If features are Normal(mean, I / t), the weights t * mean have a variance of t / n. A pool
    # that takes over all of the scores is worth one more example of each class.
    shots = np.minimum(support.groups.shots(labels), np.inf if shots is None else shots) + pooled
    variances = hyperprior.deviation * marginal.typical / shots
    variance, weighted = variances.mean(), support.rows * np.sqrt(support.groups.weight)[:, None]
    components = min(components_for(len(shots), len(X)), *weighted.shape)
    basis = principal_basis(weighted, 1 if point else components)
    fixed = support.embedding, support.discriminant, pool, basis, random_sketch(weighted)
    inputs = EmbeddedInputs(*fixed, averaged=variance * point)

    # Averaging over the deviations softens the scores, so the temperature is higher beside them.
    factor = float(softening(variance))
    prior, marginal = prior.times(factor), replace(marginal, grid=marginal.grid + np.log(factor))
    design, squares = support.rows @ basis, np.vecdot(support.rows, support.rows)
    left_out = squares if point else np.maximum(squares - np.vecdot(design, design), 0)
    rows["scores"] = scores / softening(variance * left_out)[:, None]
    if point:
        given = rows["scores"], rows["offsets"], labels, support.groups.weight
        return Posed(Task(rows, prior), inputs, Marginal.of(prior, *given), support=support)
    rows |= {"design": design, "unseen_design": np.zeros((len(X), inputs.sketch.shape[1] + 1))}
    loadings = loadings_for(np.sqrt(variances), weighted, labels)
    return Posed(Task(rows, prior, loadings), inputs, marginal, support=support)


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
    rows = _labelled(support) | {"scores": scores} | ({} if point else {"design": X})
    marginal = Marginal.of(prior, scores, rows["offsets"], labels, groups.weight)
    shift = np.zeros((len(centre), 1)) + point * weight_prior.weights_.mean(axis=0)
    inputs = LinearInputs(shift, times_factor(centre, density.factor.T))
    return Posed(Task(rows, prior), inputs, marginal, weight_prior, support)


def literal(X: np.ndarray, labels: np.ndarray, prior: WeightPrior, inputs: LinearInputs) -> Posed:
    """The thesis's model: the weights less ``inputs.shift`` follow the prior as it was fitted."""
    rows = inputs(X) | {"labels": labels}
    if inputs.old is None:
        rows["offsets"] += np.log(np.bincount(labels))
    return Posed(Task(rows), inputs, prior=prior)


def _labelled(support: Support) -> Rows:
    labels, weight = support.labels, support.groups.weight
    offsets = np.tile(np.log(support.groups.shots(labels)), (len(labels), 1))
    return {"offsets": offsets, "labels": labels} | ({"weight": weight} if weight.min() < 1 else {})
