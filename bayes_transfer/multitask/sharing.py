"""The prior that an invariant set puts on each task's regression on all the predictors.

Let S be the set with the intercept, N the rest, and ``y = x_S a + e`` the shared regression. Two
things follow for a task's own coefficients ``b``.

- They imply the shared ones: ``b_S + G b_N = a``, where ``G`` regresses ``x_N`` on ``x_S`` in that
  task. This is Proposition 17 of the thesis. ``G`` needs no labels, so unlabelled rows sharpen it.
- If N depends on S only through the target, ``b_S = c a``, where ``c`` is the share of the variance
  of ``e`` that N leaves unexplained. Each predictor's own spread says how nearly that holds for it.

The prior is centred on the second, and conditioned on the first, which is allowed to be off by
the drift of ``a`` between tasks and the sampling error of ``G``. The coefficients ``b_N`` are
private: they are free to be large along whatever hardly varies in their task.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from bayes_transfer.data.tables.moments import Moments
from bayes_transfer.invariance.gaussian import GaussianEvidence
from bayes_transfer.invariance.sets import masks
from bayes_transfer.multitask.evidence import Prior, Shape, Tuned, tune
from bayes_transfer.multitask.likelihood import Measurements

_MAX_ENUMERATED = 16
_RIDGE = 0.05
# One proposal overlooks the differences that this many rows per task would not show.
_TOLERANT_ROWS = 100


@dataclass(frozen=True)
class Problem:
    """What the priors of all sets are made from.

    Attributes
    ----------
    seen : the likelihood
    labelled : the expected cross-products of the labelled rows, and what they are worth in rows
    predictors : those of ``[1, terms]`` in all rows
    numeric : which of those are numbers, not indicators or curves
    scale : the target's standard deviation
    shape, everything : the priors and the fit in which all predictors are shared
    """

    seen: Measurements
    labelled: Moments
    predictors: np.ndarray
    numeric: np.ndarray
    scale: float
    shape: Shape
    everything: Tuned


@dataclass(frozen=True)
class Candidate:
    """A set, as a mask over the predictors, and the fit under it.

    ``drift`` is how far a task's regression on the set typically lies from the shared one, apart
    from its level, as a share of that regression's noise. ``log_prior`` is that of the set and
    of the spreads that were tuned for it.
    """

    members: np.ndarray
    tuned: Tuned
    drift: float
    log_prior: float


def propose(problem: Problem) -> list[np.ndarray]:
    """All the predictors, and the few smaller sets whose slopes and noise agree best."""
    moments, owner = problem.labelled, problem.shape.owner
    found = [np.ones(owner.max() + 1, bool)]
    if (usable := moments.count >= 2).sum() >= 2:
        moments = Moments(moments.gram[usable], moments.count[usable])
        gram = np.pad(moments.centred().gram, [(0, 0), (1, 0), (1, 0)])
        gram[:, 0, 0] = moments.count
        levelled = Moments(gram, moments.count).settled()
        tolerant = levelled.scaled(1 / (1 + moments.count / _TOLERANT_ROWS))
        found += _best_sets(GaussianEvidence.default(levelled, owner), 2)
        found += _best_sets(GaussianEvidence.default(tolerant, owner), 1)
    return list({chosen.tobytes(): chosen for chosen in found if chosen.any()}.values())


def _best_sets(evidence: GaussianEvidence, count: int) -> list[np.ndarray]:
    """By the Bayes factor of one regression over one for each task."""
    size = evidence.predictors
    if size <= _MAX_ENUMERATED and evidence.enumerable:
        shared, separate = evidence.everything()
        return list(masks(np.argsort(separate - shared, kind="stable")[:count], size))

    def loss(chosen: np.ndarray) -> float:
        return evidence.separate(chosen) - evidence.shared(chosen)

    # Backward elimination, in longer strides the more predictors there are.
    path, single = [np.ones(size, bool)], np.eye(size, dtype=bool)
    while len(left := np.flatnonzero(path[-1])) > 1:
        ranked = sorted(left, key=lambda j: loss(path[-1] & ~single[j]))
        for j in ranked[: int(np.ceil(len(left) * min(size / 150, 0.5)))]:
            path.append(path[-1] & ~single[j])
    return sorted(path, key=loss)[:count]


def candidate(problem: Problem, members: np.ndarray) -> Candidate:
    """Tune the prior of one set."""
    shape, everything, moments = problem.shape, problem.everything, problem.labelled
    inside = np.r_[True, members[shape.owner]]
    if members.all():
        drift = _drift(everything, problem.predictors)
        return Candidate(members, everything, drift, everything.log_prior)
    seen = Measurements.of(moments.select(inside[1:]).gram, moments.count)
    shared = tune(seen, Shape.exchangeable(seen, shape.owner[inside[1:]], problem.scale))
    picks = np.eye(len(inside))[inside]

    variance = shared.estimate.noise**2
    left = np.minimum(everything.estimate.noise**2 / variance, 1)
    left_error = left * np.minimum(np.sqrt(2 / (problem.seen.spare + 2)), 1 - left)
    wobble = left_error[:, None] * (shared.common @ picks)
    mapping = np.where(inside, left[:, None], 1)[:, :, None] * np.eye(len(inside))
    explained = (variance * np.maximum(1 - left, 0.05))[:, None, None]
    centred = replace(
        shape,
        mapping=mapping,
        private=explained * _per_variance(problem.predictors, ~inside & problem.numeric),
        known=wobble[:, :, None] * wobble[:, None],
    )
    first = tune(problem.seen, centred.along(problem.seen, problem.scale))

    gram = picks @ problem.predictors
    inverse = np.linalg.inv(gram @ picks.T + 1e-4 * np.eye(len(picks)))
    implied = np.where(inside, picks, inverse @ gram)
    slack = shared.prior.covariance + explained * inverse
    final = tune(problem.seen, _conditioned(first.prior, implied, picks, slack))
    # Half the prior is on the set of all predictors, and the other sets share the rest equally.
    log_prior = first.log_prior - len(members) * np.log(2)
    return Candidate(members, final, _drift(shared, gram @ picks.T), log_prior)


def _per_variance(gram: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """The covariance of ``chosen`` coefficients that adds a variance of one to the predictions."""
    width = len(chosen)
    precision = np.linalg.inv(gram + _RIDGE * np.eye(width)) * np.outer(chosen, chosen)
    return precision * np.maximum(gram[:, :1, :1] - width, 1) / max(chosen.sum(), 1)


def _conditioned(prior: Prior, implied: np.ndarray, picks: np.ndarray, slack: np.ndarray) -> Prior:
    """The prior given that ``implied @ b - picks @ common``, plus Normal(0, slack), is zero."""
    cross = implied @ prior.covariance
    gain = np.linalg.solve(cross @ implied.mT + slack, cross).mT
    kept = np.eye(picks.shape[1]) - gain @ implied
    covariance = kept @ prior.covariance @ kept.mT + gain @ slack @ gain.mT
    return Prior(prior.size, kept @ prior.mapping + gain @ picks, (covariance + covariance.mT) / 2)


def _drift(tuned: Tuned, gram: np.ndarray) -> float:
    scatter = Moments(gram, gram[:, 0, 0]).centred().gram / gram[:, :1, :1]
    variance = (tuned.prior.covariance[:, 1:, 1:] * scatter).sum(axis=(1, 2))
    return float(np.sqrt(variance.mean() / np.mean(tuned.estimate.noise**2)))
