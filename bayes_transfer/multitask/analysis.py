"""A fit from start to end: statistics by pattern, each set's prior, then the posterior."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.special import softmax

from bayes_transfer.data.tables.grouped import GroupedTable
from bayes_transfer.data.tables.moments import Moments
from bayes_transfer.inference.convergence import ConvergenceWarning
from bayes_transfer.multitask import sharing
from bayes_transfer.multitask.design import Design, reduce_table
from bayes_transfer.multitask.evidence import Prior, Priors, Shape, Tuned, tune
from bayes_transfer.multitask.fitted import Arrays, Fitted, Sets
from bayes_transfer.multitask.joint import Joint
from bayes_transfer.multitask.left_out import LeftOut
from bayes_transfer.multitask.likelihood import Estimate, Measurements, measure
from bayes_transfer.multitask.patterns import Completion, Patterns, complete_rows
from bayes_transfer.multitask.posterior import Posterior, Spectrum
from bayes_transfer.runtime.progress import progress

_ROUNDS = 25
# How far a round moves the coefficients at the most, in posterior standard deviations.
_SETTLED, _UNSETTLED = 0.15, 1.0
_LEAST_PROBABILITY = 0.05


def analyse(
    table: GroupedTable,
    given: np.ndarray | None,
    task_column: str | None,
    *,
    nonlinear: bool | str,
    rng: np.random.Generator,
    progressbar: bool,
    **options: Any,
) -> Fitted:
    """``given`` masks the invariant predictors, and ``options`` are those of `inference.fit`."""
    design, patterns, checked = reduce_table(table, nonlinear)
    joint = Joint.fit(patterns, len(table.groups))
    problem, near = pose(design, patterns, joint, progressbar)
    members = None if given is None else given[design.kept]
    candidates, chances = weigh_sets(problem, members, progressbar)
    spectra = [Spectrum.of(problem.seen, candidate.tuned) for candidate in candidates]
    posterior = Posterior.sample(spectra, chances, rng, progressbar=progressbar, **options)

    drawn, mean = posterior.coefficients(rng)
    for coefficients in (drawn, mean):
        coefficients *= design.unit
        coefficients[..., 0] += design.centre
    coords = {"task": table.groups, "term": design.names(table.schema)}
    idata = posterior.labelled(drawn, design.unit, coords)

    rows, order = complete_rows(design.rows(checked), checked.group, joint.predictors)
    arrays = Arrays(
        design=design,
        joint=joint,
        sets=Sets(
            np.array([c.members for c in candidates]),
            chances,
            np.array([c.drift for c in candidates]),
        ),
        priors=_stack(candidates),
        seen=patterns.seen(len(table.groups)),
        mean=mean,
        rows=np.c_[design.terms(checked.values), checked.target][order],
        task=checked.group[order],
        left_out=LeftOut.of(rows, near.weights(rows), posterior),
    )
    seed = int(rng.integers(2**31))
    return Fitted(table.schema, table.groups, task_column, given is not None, seed, arrays, idata)


def integrate(
    completion: Completion,
    joint: Joint,
    priors: Callable[[Measurements], Shape | Prior],
    progressbar: bool = False,
) -> tuple[Measurements, Tuned, Estimate]:
    """The likelihood with the gaps integrated out, the fit to it, and the estimate it is near."""
    estimate = Estimate.implied_by(joint.moments)
    for round_ in progress(range(_ROUNDS), "Integrating gaps", "round", progressbar):
        near, seen = estimate, measure(completion, estimate)
        tuned = tune(seen, priors(seen))
        estimate = tuned.estimate
        variance = np.maximum(estimate.covariance.diagonal(0, 1, 2), 1e-12)
        moved = (np.abs(estimate.mean - near.mean) / np.sqrt(variance)).max()
        if not completion.batches or (round_ and moved < _SETTLED):
            break
    if completion.batches and moved > _UNSETTLED:
        warnings.warn(
            "The likelihood of the rows with gaps did not settle, so the coefficients may be off "
            "by more than their intervals say. Leave out predictors that are nearly empty, or that "
            "nearly determine the target.",
            ConvergenceWarning,
            stacklevel=5,
        )
    return seen, tuned, near


def pose(
    design: Design, patterns: Patterns, joint: Joint, progressbar: bool = False
) -> tuple[sharing.Problem, Estimate]:
    """What all sets have in common, and the estimate near which the likelihood was taken."""
    tasks, unlabelled = len(joint.moments), patterns.missing[:, -1]
    labelled = patterns.select(~unlabelled)
    shape = partial(Shape.exchangeable, owner=design.encoding.owner, scale=design.scale)
    completion = labelled.complete(joint.predictors)
    seen, everything, near = integrate(completion, joint, shape, progressbar)

    grams = patterns.complete(joint.moments).gram(2 * patterns.task + unlabelled, 2 * tasks)
    counts = labelled.seen(tasks)
    worth = counts[:, 1:-1].mean(axis=1) / np.maximum(counts[:, 0], 1)
    moments = Moments(grams[::2], counts[:, 0]).scaled(worth)
    predictors = (grams[::2] + grams[1::2])[:, :-1, :-1]
    numeric = np.zeros(predictors.shape[1], bool)
    numeric[1 + np.flatnonzero(design.encoding.level < 0)] = True
    known = (seen, moments, predictors, numeric, design.scale)
    return sharing.Problem(*known, shape(seen), everything), near


def weigh_sets(
    problem: sharing.Problem, given: np.ndarray | None, progressbar: bool = False
) -> tuple[list[sharing.Candidate], np.ndarray]:
    """The sets that matter, the most probable first, and their probabilities."""
    sets = sharing.propose(problem) if given is None else [given]
    candidates = [
        sharing.candidate(problem, members)
        for members in progress(sets, "Weighing sets", "set", progressbar)
    ]
    chances = softmax([c.log_prior + c.tuned.evidence for c in candidates])
    kept = [i for i in np.argsort(-chances, kind="stable") if chances[i] >= _LEAST_PROBABILITY]
    return [candidates[i] for i in kept], chances[kept] / chances[kept].sum()


def _stack(candidates: list[sharing.Candidate]) -> Priors:
    priors = [vars(candidate.tuned.prior) for candidate in candidates]
    stacked = {name: np.array([prior[name] for prior in priors]) for name in priors[0]}
    return Priors(**stacked, probability=softmax([c.log_prior for c in candidates]))
