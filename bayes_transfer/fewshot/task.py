"""A prior met with the labelled examples: the model's data, and how new rows give theirs."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from bayes_transfer.fewshot.inputs import (
    EmbeddedInputs,
    LinearInputs,
    loadings_for,
    principal_basis,
    random_sketch,
)
from bayes_transfer.fewshot.models import Task
from bayes_transfer.fewshot.pool import with_pool
from bayes_transfer.fewshot.priors import Hyperprior, shipped_priors
from bayes_transfer.fewshot.reduced import components_for
from bayes_transfer.fewshot.support import Support
from bayes_transfer.fewshot.temperature import Marginal, softening
from bayes_transfer.fewshot.weights import centres
from bayes_transfer.fewshot.weights.base import WeightPrior


@dataclass(frozen=True)
class Posed:
    """A task that is ready to be fitted. ``marginal`` approximates its temperature's posterior."""

    task: Task
    inputs: EmbeddedInputs | LinearInputs
    marginal: Marginal | None = None
    prior: WeightPrior | None = None


def hierarchical(
    X: np.ndarray,
    support: Support,
    hyperprior: Hyperprior,
    unlabelled: np.ndarray,
    point: bool,
    shots: np.ndarray | None = None,
) -> tuple[Posed, Support]:
    """The default model, and the support as the ``unlabelled`` rows, if any, have changed it.

    ``shots`` is how many examples each class mean is worth, if fewer than its independent ones.
    For a ``point`` estimate the deviations are averaged out.
    """
    pool, pooled, labels = None, 0.0, support.labels
    if len(unlabelled):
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
        return Posed(Task(rows, prior), inputs, Marginal.of(prior, *given)), support
    rows |= {"design": design, "unseen_design": np.zeros((len(X), inputs.sketch.shape[1] + 1))}
    loadings = loadings_for(np.sqrt(variances), weighted, labels)
    return Posed(Task(rows, prior, loadings), inputs, marginal), support


def with_inferred_scale(
    X: np.ndarray, support: Support, weight_prior: WeightPrior, point: bool
) -> Posed:
    """Weights that reach out from the prior's, along the directions that the examples favour."""
    labels, groups, density = support.labels, support.groups, weight_prior._state.density
    centre, scores = centres.held_out_fits(centres.whitened(X, density.factor), labels, groups)
    geometry = centres.geometry(groups.shots(labels))
    hyperprior = shipped_priors(None).linear
    assert hyperprior is not None
    prior = hyperprior.temperature(geometry, groups.held_out)
    rows = _labelled(support) | {"scores": scores} | ({} if point else {"design": X})
    marginal = Marginal.of(prior, scores, rows["offsets"], labels, groups.weight)
    shift = np.zeros((len(centre), 1)) + point * weight_prior.weights_.mean(axis=0)
    inputs = LinearInputs(shift, centres.whitened(centre, density.factor.T))
    return Posed(Task(rows, prior), inputs, marginal, weight_prior)


def literal(X: np.ndarray, labels: np.ndarray, prior: WeightPrior, inputs: LinearInputs) -> Posed:
    """The thesis's model: the weights less ``inputs.shift`` follow the prior as it was fitted."""
    rows = inputs(X) | {"labels": labels}
    if inputs.old is None:
        rows["offsets"] += np.log(np.bincount(labels))
    return Posed(Task(rows), inputs, prior=prior)


def _labelled(support: Support) -> dict[str, np.ndarray]:
    labels, weight = support.labels, support.groups.weight
    offsets = np.tile(np.log(support.groups.shots(labels)), (len(labels), 1))
    return {"offsets": offsets, "labels": labels} | ({"weight": weight} if weight.min() < 1 else {})
