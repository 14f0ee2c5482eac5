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

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, softmax

from bayes_transfer.data.tables.moments import Moments
from bayes_transfer.diagnostics.summaries import listed
from bayes_transfer.invariance.evidence import GaussianEvidence, set_columns, set_fits
from bayes_transfer.invariance.sets import masks
from bayes_transfer.regression.estimator import Candidate
from bayes_transfer.regression.model.families import Normal
from bayes_transfer.regression.model.families.additive import Additive
from bayes_transfer.regression.model.hierarchy import ALL_SLOPES, LEVEL, Hierarchy
from bayes_transfer.regression.model.specification import ROWS_PER_SLOPE, with_site_noise
from bayes_transfer.regression.preparation import Facts
from bayes_transfer.regression.variational.approximation import ROUGH, Approximation, Problem
from bayes_transfer.regression.variational.marginal import Conditional, Marginal

_MAX_ENUMERATED, _MAX_COLUMNS = 16, 64
# The rows' worth of ridge that keeps private slopes finite along what never varies.
_RIDGE = 0.05
# One proposal overlooks the differences that this many rows per task would not show.
_TOLERANT_ROWS = 100
_LEAST_PROBABILITY = 0.05
# With this many rows for each slope, its prior does not matter.
_AMPLE_ROWS = 300
# The median and the width of the log-normal priors of two scales that only a set's model has.
_PRIVATE_SCALE, _DRIFT_SCALE = (0.3, 1.0), (1.0, 0.3)


@dataclass(frozen=True)
class Sets:
    """Masks over the predictors that vary, the most probable first.

    ``drift`` is how far a task's regression on the set typically lies from the shared one, apart
    from its level, as a share of that regression's noise.
    """

    members: np.ndarray
    probability: np.ndarray
    drift: np.ndarray
    given: bool


def stack(
    problem: Problem, full: Approximation, facts: Facts, given: np.ndarray | None
) -> tuple[list[Candidate], Sets]:
    """The members and their sets.

    Effects need wide priors on the slopes. If learning the slopes' size predicts clearly better,
    such a model takes a share of the weight of all predictors.
    """
    members, schema = [], problem.labels.schema
    if problem.weights == "equal":  # Effects need equal weights, but a task's predictions do not.
        members.append(("all predictors", 0.0, full))
        full = (problem := replace(problem, weights="sites")).fit()
    sets, fits = _weigh_sets(problem, full, facts.counts.sum(axis=1), given)
    weight, others = float(sets.probability @ sets.members.all(axis=1)), []
    few = len(problem.rows) < _AMPLE_ROWS * full.regression.n_straight
    if weight and few and given is None and "slope_scale" not in full.regression.hierarchy.name:
        shrunk = replace(problem, shrunk=True).fit()
        gain = np.inf if _hardly_measured(problem) else shrunk.log_score() - full.log_score()
        if gain > 0.5:
            others.append(("all predictors, shrunk", weight * expit(gain / 2), shrunk))
            weight *= expit(-gain / 2)
    names = np.array(schema.names, object)[problem.design.terms.kept]
    for chosen, chance, fit in zip(sets.members, sets.probability, fits, strict=True):
        if fit is not full:
            others.append((f"shared set: {listed(names[chosen]) or 'no predictor'}", chance, fit))
    if weight or not members:
        members.append(("all predictors" + ", own noise" * len(members), weight, full))
    return members + others, sets


def _hardly_measured(problem: Problem) -> bool:
    """Whether a predictor of classes has values in few rows.

    Those rows then set how far all others' odds are flattened, which leave-one-out scores overlook.
    """
    terms = problem.design.terms
    counts = (~np.isnan(problem.rows.values[:, terms.kept])).sum(axis=0)
    return bool(problem.family.classes and counts.min() < ROWS_PER_SLOPE * terms.n_straight)


def _weigh_sets(
    problem: Problem, full: Approximation, rows: np.ndarray, given: np.ndarray | None
) -> tuple[Sets, list[Approximation]]:
    """The sets that matter, and the fit under each. ``rows`` counts all rows of each task."""
    additive = isinstance(problem.family, Normal | Additive) and problem.family.continuous
    additive = additive and problem.design.terms.n_main <= _MAX_COLUMNS
    everything = np.ones(len(problem.design.terms.kept), bool)
    proposed = [everything if given is None else given]
    if given is None and additive:
        proposed += _propose(problem, full)
    found = []
    for chosen in {chosen.tobytes(): chosen for chosen in proposed}.values():
        hierarchy, evidence, shared = full.regression.hierarchy, full.conditional.value[0], full
        if not chosen.all():
            shared = problem.fit(problem.design.terms.columns(chosen), tolerance=ROUGH)
            if additive:
                hierarchy, evidence = _tied(problem, full, shared, rows)
            else:
                moved = np.isin(hierarchy.predictor, [LEVEL, *np.flatnonzero(~chosen)])
                hierarchy = replace(hierarchy, loadings=hierarchy.loadings * moved[:, None])
            # Half the prior is on the set of all predictors, and the other sets share the rest.
            evidence -= len(chosen) * np.log(2)
        found.append((chosen, _drift(problem, shared), hierarchy, evidence))
    chances = softmax([evidence for *_, evidence in found])
    kept = [i for i in np.argsort(-chances, kind="stable") if chances[i] >= _LEAST_PROBABILITY]
    members, drifts, hierarchies, _ = zip(*(found[i] for i in kept), strict=True)
    fits = [
        full if chosen.all() else full.refined(hierarchy)
        for chosen, hierarchy in zip(members, hierarchies, strict=True)
    ]
    chances = chances[kept] / chances[kept].sum()
    return Sets(np.array(members), chances, np.array(drifts), given is not None), fits


def _propose(problem: Problem, full: Approximation) -> list[np.ndarray]:
    """The few sets whose slopes and noise agree best."""
    x, parents = set_columns(problem, full, np.arange(len(problem.design.terms.kept)))
    moments = set_fits(full, x, parents, np.ones(len(x), bool)).moments
    if (usable := moments.count >= 2).sum() < 2:
        return []
    moments = Moments(moments.gram[usable], moments.count[usable])
    gram = np.pad(moments.centred().gram, [(0, 0), (1, 0), (1, 0)])
    gram[:, 0, 0] = moments.count
    levelled = Moments(gram, moments.count).settled()
    tolerant = levelled.scaled(1 / (1 + moments.count / _TOLERANT_ROWS))
    found = _best_sets(GaussianEvidence.default(levelled, parents), 2)
    found += _best_sets(GaussianEvidence.default(tolerant, parents), 1)
    return [chosen for chosen in found if chosen.any()]


def _best_sets(evidence: GaussianEvidence, count: int) -> list[np.ndarray]:
    """Rank sets by the Bayes factor of one regression over one for each task."""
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


def _tied(
    problem: Problem, full: Approximation, shared: Approximation, rows: np.ndarray
) -> tuple[Hierarchy, float]:
    """The prior under the set that ``shared`` was fitted to, and its log evidence."""
    terms = problem.design.terms
    regression = full.regression
    quadratic = full.conditional.marginal.quadratic
    size, main = len(regression.hierarchy.mean), terms.n_main
    own = shared.regression.columns[shared.regression.columns < main]
    picks, inside = np.eye(size)[own], np.isin(np.arange(size), shared.regression.columns)
    # The prior is saved with the fit, so it is made of moments that may be shared.
    grams = problem.design.for_new_rows.joint.moments * np.append(rows, rows.mean())[:, None, None]
    labelled = np.bincount(problem.rows.site, minlength=len(grams))

    noise, variance = (
        np.exp(2 * x.estimate.mean[:, x.regression.n_linear]) for x in (full, shared)
    )
    left = np.minimum(noise / variance, 1)
    explained = (variance * np.maximum(1 - left, 0.05))[:, None, None]
    mapping = np.where(inside, left[:, None], 1)[:, :, None] * np.eye(size)
    hierarchy = replace(regression.hierarchy, mapping=mapping)
    start = Marginal(hierarchy, quadratic).at(full.conditional.positions)
    slopes = start.common[0] * (np.arange(size) < regression.width) * (np.arange(size) > 0)
    loadings = np.repeat(hierarchy.loadings, len(grams), axis=0)
    loadings[:, hierarchy.predictor == ALL_SLOPES] = (mapping @ slopes)[:, None]
    hierarchy = replace(hierarchy, loadings=loadings)

    error = left * np.minimum(np.sqrt(2 / (np.maximum(labelled - main, 0) + 2)), 1 - left)
    unsure = error[:, None, None] * (shared.conditional.common[0, : len(own)] @ picks)
    hierarchy = hierarchy.with_components(["(share)"], unsure, ALL_SLOPES)
    if len(free := np.setdiff1d(1 + np.flatnonzero(terms.encoding.level < 0), own)):
        precision = np.linalg.inv(grams + _RIDGE * np.eye(main))[:, free[:, None], free]
        precision *= explained * np.maximum(grams[:, :1, :1] - main, 1) / len(free)
        private = np.linalg.cholesky(precision).mT @ np.eye(size)[free]
        hierarchy = hierarchy.with_variable("private_scale", _PRIVATE_SCALE)
        names = ["(private)"] * len(free)
        hierarchy = hierarchy.with_components(names, private, ALL_SLOPES, "private_scale")
    first = Marginal(hierarchy, quadratic).mode(np.zeros(len(hierarchy.name)), tolerance=0.01)

    # Condition on the tasks' regressions implying the shared one, up to ``slack``.
    inverse = np.linalg.inv(grams[:, own[:, None], own] + 1e-4 * np.eye(len(own)))
    implied = np.where(inside, picks, inverse @ grams[:, own] @ np.eye(main, size))
    slack = _covariance(shared.conditional)[:, : len(own), : len(own)] + explained * inverse
    covariance = _covariance(first)
    cross = implied @ covariance
    gain = np.linalg.solve(cross @ implied.mT + slack, cross).mT
    kept = np.eye(size) - gain @ implied
    values, vectors = np.linalg.eigh(kept @ covariance @ kept.mT + gain @ slack @ gain.mT)
    rank = min(main + 1, regression.width)
    roots = (vectors * np.sqrt(np.maximum(values, 0))[:, None]).mT[:, -rank:]

    tied = _with_roots(regression.hierarchy, kept @ mapping + gain @ picks, roots)
    final = Marginal(tied, quadratic).mode(np.zeros(len(tied.name)), tolerance=0.01)
    fixed = first.positions[0, ~np.isin(hierarchy.name, tied.name)]
    return tied, float(final.value[0] - fixed @ fixed / 2)


def _with_roots(before: Hierarchy, mapping: np.ndarray, roots: np.ndarray) -> Hierarchy:
    """The prior ``before``, with the tasks' coefficients departing along ``roots``."""
    tied = Hierarchy.of(before.mean, before.deviation)
    for name in ("slope_scale", "basis_scale", "site_mean_scale", "noise_spread", "departure"):
        if len(places := before.places(name)):
            prior = before.median[places[0]], before.width[places[0]]
            tied = tied.with_variable(name, prior, before.label[places].tolist())
    tied = replace(tied.with_variable("drift_scale", _DRIFT_SCALE), shrunk_by=before.shrunk_by)
    names = [f"direction {i + 1}" for i in range(roots.shape[1])]
    tied = tied.with_components(names, roots, ALL_SLOPES, "drift_scale")
    if (noise := before.loadings[:, ~before.distant]).size:
        tied = with_site_noise(tied, noise)
    return replace(tied, mapping=mapping)


def _covariance(mode: Conditional) -> np.ndarray:
    """The prior covariance of the coefficients of a task at a distance of one."""
    hierarchy = mode.marginal.hierarchy
    scale = np.exp(hierarchy.incidence[1] @ mode.logs[0]) * hierarchy.distant
    loadings = scale[:, None] * hierarchy.loadings
    return loadings.mT @ loadings


def _drift(problem: Problem, fit: Approximation) -> float:
    columns = fit.regression.columns[fit.regression.columns < problem.design.terms.n_main]
    moments = problem.design.joint.moments[:-1, columns[:, None], columns]
    scatter = moments - moments[:, :, :1] * moments[:, :1]
    covariance = _covariance(fit.conditional)[:, : len(columns), : len(columns)]
    noise = 1 / np.median(fit.expansion.information[:, 0, 0].clip(1e-300))
    return float(np.sqrt((covariance * scatter).sum(axis=(1, 2)).mean() / noise))
