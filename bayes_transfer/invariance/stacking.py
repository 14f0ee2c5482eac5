"""The members of the stack, and their weights from how they do in left-out environments."""

from dataclasses import replace
from itertools import product

import numpy as np
from scipy.special import gammaln, logsumexp, softmax

from bayes_transfer.diagnostics.summaries import listed
from bayes_transfer.invariance.extrapolation import Extrapolation
from bayes_transfer.invariance.verdict import Findings, Search
from bayes_transfer.regression.design.observations import Observations
from bayes_transfer.regression.estimator import Candidate
from bayes_transfer.regression.model.families import Normal
from bayes_transfer.regression.model.hierarchy import LEVEL
from bayes_transfer.regression.model.specification import PRIORS
from bayes_transfer.regression.selection.family import with_family
from bayes_transfer.regression.variational.approximation import Approximation, Problem
from bayes_transfer.regression.variational.expansion import Estimate, locate, widened

ALL, SETS, POOLED, STRAIGHT = "all predictors", "invariant set", "pooled", "pooled straight lines"
# An exact set predicts alone once the median environment has this many rows. With fewer, it may
# have passed by luck.
_FIRM_ROWS = 250
# No set is favoured if it has this many times the error of all predictors in every environment.
_BEATEN = 1.5
# The Dirichlet prior of the weights. It favours an exact set if three environments clearly agree
# on it, or if the slopes that the other members share are in conflict.
_PRIOR = {SETS: 0.2, ALL: 1.0, POOLED: 1.2, STRAIGHT: 1.0}
_PRIOR_FOR_SETS = {SETS: 5.0, ALL: 0.1, POOLED: 1.5, STRAIGHT: 0.3}
_CLEAR_ROWS, _CLEAR_P_VALUE = 60, 0.02
# An approximate set's log error in left-out environments is at most this much above the stack's.
_MAX_REGRET = 0.15
# At most so many sets are members, and a member with less weight than this is not worth sampling.
_MOST_SETS, _LEAST_WEIGHT = 3, 0.04
_STEPS, _SCORED_ROWS = 20, 6000
# How many independent observations a left-out environment's log error counts for, halved.
_SHARPNESS = 1.5
# An environment with this many rows counts half.
_FEW_ROWS = 10
_GRID = np.linspace(-5, 5, 401)


def stack(search: Search, found: Findings, least_squares: bool) -> tuple[list[Candidate], Findings]:
    """The members, and the findings with their final verdict.

    With ``least_squares``, the pooled straight lines have an identity link even if the rest do not.
    """
    problem, terms = search.problem, search.problem.design.terms
    masks, chances = found.sets.leading(_MOST_SETS)
    likely = chances >= min(_LEAST_WEIGHT, chances[0])
    sets = [search.fit(chosen) for chosen in masks[likely]]
    chances = chances[likely] / chances[likely].sum()
    counts = np.bincount(problem.rows.site, minlength=problem.design.sites)
    rows = problem.rows.thinned(_SCORED_ROWS)
    of_sets = np.tensordot(chances, [_residuals(problem, fit, rows) for fit in sets], 1)
    residuals = [of_sets, _residuals(problem, search.full, rows)]
    errors = _products(residuals, rows).diagonal(0, 1, 2)
    beaten = (errors[:, 0] > _BEATEN * errors[:, 1]).all()
    holds = found.exact and not (search.uninformative or beaten)
    others, weights = {ALL: search.full}, {SETS: 1.0, ALL: 0.0}
    if not (holds and np.median(counts) >= _FIRM_ROWS):
        pooled = plain = replace(problem, weights="equal", variation="none")
        if least_squares and problem.family.link == "log":
            plain = with_family(pooled, Normal)
        columns = terms.columns(np.ones(len(terms.kept), bool))
        others[POOLED] = pooled.fit(columns)
        if plain is not pooled or (terms.block[columns] >= 0).any():
            others[STRAIGHT] = plain.fit(columns[terms.block[columns] < 0])
        residuals += [_residuals(problem, fit, rows) for fit in [*others.values()][1:]]
        products = _products(residuals, rows)
        tested = len(counts) > 2 and np.median(counts) >= _CLEAR_ROWS
        favoured = holds and (search.conflict or (tested and found.check.p_value > _CLEAR_P_VALUE))
        priors = _PRIOR_FOR_SETS if favoured else _PRIOR
        prior = np.array([priors[name] for name in (SETS, *others)])
        shares = posterior_weights(products, prior, counts[counts > 0])
        weights = dict(zip((SETS, *others), shares.tolist(), strict=True))
        alone, stacked = _log_errors(products, np.array([np.eye(len(shares))[0], shares]))
        if found.verdict == "approximate" and np.mean(alone - stacked) > _MAX_REGRET:
            found = replace(found, verdict="none")

    names = np.array(problem.labels.schema.names, object)[found.searched]
    members = []
    for chosen, chance, fit in zip(masks[likely], chances, sets, strict=True):
        if fit is search.full:
            weights[ALL] += weights[SETS] * chance
        else:
            name = f"{SETS}: {listed(names[chosen]) or 'no predictor'}"
            members.append((name, weights[SETS] * chance, fit))
    for name in others.keys() - {ALL}:
        others[name] = _with_new_level(others[name])
    members = [(name, weights[name], fit) for name, fit in others.items()] + members
    members = [members[0], *(member for member in members[1:] if member[1] >= _LEAST_WEIGHT)]
    total = sum(weight for _, weight, _ in members)
    if found.verdict == "none":  # The sets' posterior assumed that one holds.
        found = replace(found, sets=replace(found.sets, roles=search.whole.slope_roles()))
    found = replace(found, extrapolation=_extrapolation(search, found))
    return [(name, weight / total, fit) for name, weight, fit in members], found


def _extrapolation(search: Search, found: Findings) -> Extrapolation:
    """Where no set holds, no predictor counts as invariant or as unstable."""
    design = search.problem.design
    invariant, unstable = np.zeros((2, len(design.terms.kept)), bool)
    if found.verdict != "none":
        invariant[search.searched] = found.sets.members[0]
    # Two environments can agree on a poor set by chance, so the rest is not set aside for it.
    if found.verdict != "none" and design.sites > 2:
        unstable[search.searched] = ~found.sets.members[0] & (found.sets.roles[:, 2] > 0.5)
    return Extrapolation.learn(design, search.problem.rows, invariant, unstable)


def _with_new_level(pooled: Approximation) -> Approximation:
    """A pooled regression in which a new environment has an intercept of its own.

    The prior of its spread is the posterior given how far each environment's level lies from a
    pooled fit to the others. A log link gets none, since the spread would raise its means.
    """
    if pooled.regression.family.link == "log":
        return pooled
    regression, quadratic = pooled.regression, pooled.conditional.marginal.quadratic
    levels = np.arange(regression.outputs) * regression.width
    moved = pooled.common + pooled.conditional.without_each_site() - quadratic.point
    scores = (quadratic.gradient - np.matvec(quadratic.information, moved))[:, levels].ravel()
    precisions = quadratic.information[:, levels, levels].ravel()
    median, width = PRIORS["intercept_spread"]
    logs = np.log(median * regression.unit) + width * _GRID
    variances = np.exp(2 * logs)[:, None]
    growth = 1 + variances * precisions
    heights = (scores**2 * variances / growth - np.log(growth)).sum(axis=1) - _GRID**2
    chances = softmax(heights / 2)
    centre = chances @ logs
    prior = np.exp(centre), np.sqrt(chances @ (logs - centre) ** 2 + 1e-4)

    hierarchy = regression.hierarchy.with_variable("intercept_spread", prior)
    loadings = np.zeros((len(moved), len(levels), moved.shape[1]))
    loadings[-1] = np.eye(moved.shape[1])[levels]
    names = [f"(intercept){f', {name}' * (len(levels) > 1)}" for name in regression.family.outputs]
    return pooled.refined(hierarchy.with_components(names, loadings, LEVEL, "intercept_spread"))


def _residuals(problem: Problem, fit: Approximation, rows: Observations) -> np.ndarray:
    """Each row's residual, as if its environment were new to a fit to the others."""
    regression, estimate = fit.regression, fit.estimate
    mean = estimate.mean[-1] + fit.conditional.without_each_site()
    new = Estimate(mean, np.broadcast_to(estimate.covariance[-1], estimate.covariance.shape))
    batch = problem.design.batch(rows.at(problem.design.sites), regression.columns)
    local, covariance = locate(regression, replace(batch, rows=rows), new)
    if estimate.groups is not None:
        covariance += estimate.groups.spread**2 * np.eye(regression.outputs)
    expected = regression.family.mean(widened(local, covariance))
    classes = np.arange(regression.family.classes)
    return (rows.target[:, None] == classes if len(classes) else rows.target) - expected


def _products(residuals: list[np.ndarray], rows: Observations) -> np.ndarray:
    """Environment x member x member, the mean products of the members' residuals."""
    own = (np.array([x[rows.site == e].ravel() for x in residuals]) for e in np.unique(rows.site))
    return np.array([x @ x.T / x.shape[1] for x in own])


def _log_errors(products: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Weighting x environment, from each environment's mean products of the members' residuals."""
    return np.log(np.einsum("bi,eij,bj->be", weights, products, weights, optimize=True) + 1e-300)


def posterior_weights(products: np.ndarray, prior: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The posterior mean of the weights, which have a Dirichlet ``prior``.

    A handful of environments cannot pin down the best weights, so this averages rather than picks.
    The loss is half the mean log error, which the typical environment decides, and half the log
    mean error, which the worst ones do.
    """
    heads = np.array([*product(range(_STEPS + 1), repeat=len(prior) - 1)])
    grid = np.c_[heads, _STEPS - heads.sum(axis=1)]
    grid = grid[grid[:, -1] >= 0]
    heights = (gammaln(grid + prior) - gammaln(grid + 1)).sum(axis=1)
    logs, shares = _log_errors(products, grid / _STEPS), counts / (counts + _FEW_ROWS)
    overall = logsumexp(logs, axis=1, b=shares) * shares.sum()
    heights -= _SHARPNESS * (logs @ shares + overall) / 2
    return softmax(heights) @ grid / _STEPS
