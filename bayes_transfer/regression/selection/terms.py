"""Which curves and interactions the data support, each under a shrinkage prior."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
from scipy.special import logsumexp

from bayes_transfer.data.tables.moments import within
from bayes_transfer.regression.design.matrix import Design
from bayes_transfer.regression.design.terms import BEND, PRODUCT, SURFACE, Terms
from bayes_transfer.regression.model.specification import PRIORS
from bayes_transfer.regression.selection.family import influence_on_slopes
from bayes_transfer.regression.variational.approximation import ROUGH, Approximation, Problem
from bayes_transfer.regression.variational.expansion import Block

type Pair = tuple[int, int, int]

# The log Bayes factor that a curve needs. An interaction also pays for being one of many.
_EVIDENCE = 2.0
# The most columns that one round weighs, and that all curves and interactions may have.
_WEIGHED, _MAX_BASIS = 240, 200
_SCREENED_PREDICTORS, _ROUNDS = 40, 2
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(15)


def select_terms(
    problem: Problem, nonlinear: bool | str, interactions: Sequence[tuple[int, int]] | None
) -> tuple[Terms, Approximation]:
    """Add to straight terms. ``interactions`` are pairs of predictors, or None to search.

    What a round of the search adds must lower the squared error of rows that are left out.
    """
    terms, values = problem.design.terms, problem.rows.values
    if nonlinear:
        terms = terms.with_margins(values)
    if nonlinear and nonlinear != "auto":
        terms = terms.with_curves(values)
    named = [(a, b, kind) for a, b in interactions or () for kind in (PRODUCT, SURFACE)]
    pairs = [pair for pair in named if pair[2] == PRODUCT or nonlinear != "auto"]
    bent = set(terms.encoding.owner[terms.n_straight - 1 :].tolist())
    curved = problem.design.terms.with_curves(values) if nonlinear == "auto" else None
    curves = np.nan_to_num(curved.design(values)) if curved else None

    def fit(terms: Terms) -> tuple[Terms, Approximation]:
        terms, design = terms.with_pairs(values, pairs), problem.design
        if terms.n_main != design.joint.moments.shape[1]:
            design = Design.learn(terms, problem.rows, design.sites)
        return terms, replace(problem, design=replace(design, terms=terms)).fit(tolerance=ROUGH)

    terms, current = fit(terms)
    for _ in range(_ROUNDS):
        blocks: dict[int | Pair, tuple[np.ndarray, float]] = {}
        if curved is not None and curves is not None:
            owner = np.where(curved.block < 0, -1, np.r_[-1, curved.parents[:, 0]])
            for j in sorted(set(owner.tolist()) - bent - {-1}):
                blocks[j] = curves[:, owner == j], _EVIDENCE
            blocks = dict(sorted(blocks.items(), key=lambda b: -_score(current, b[1][0]))[:30])
        main = terms.encoding.terms(values[:, terms.kept])
        proposed, price = _promising(terms, current, main) if interactions is None else (named, 0.0)
        width = 0
        for pair in (pair for pair in proposed if pair not in pairs):
            x = terms.interaction(main, *pair)
            if x.size and width + x.shape[1] <= _WEIGHED and not np.isnan(x).all():
                blocks[pair] = np.nan_to_num(x - np.nanmean(x, axis=0)), _EVIDENCE + price
                width += x.shape[1]
        if not (chosen := _forward(current, blocks, _room(terms, current))):
            break
        bent |= {key for key in chosen if isinstance(key, int)}
        pairs += [key for key in chosen if isinstance(key, tuple)]
        richer = fit(terms.with_curves(values, bent))
        if not richer[1].errors().sum() < current.errors().sum():
            break
        terms, current = richer
    return terms, current


def with_bends(terms: Terms, fit: Approximation) -> Terms:
    """Give a bend to each straight line whose slope within sites is two standard errors from 0.

    A curvature that is too slight to be selected still moves the change over one unit by a share
    of the slope. For a clear slope that exceeds its standard error, so the model must allow for it.
    Where a long tail carries the slope, or a number differs mostly between sites, the rows tell
    too little of a bend within sites, and the effect remains that of the line.
    """
    source, scores = terms.encoding.source, _slope_scores(fit)
    curved = terms.encoding.owner[len(source) :]
    clear = [j for j in np.argsort(-scores, kind="stable") if scores[j] > 2]
    lines = [j for j in source[clear].tolist() if str(j) in terms.margins and j not in curved]
    values, site = fit.batch.rows.values, fit.batch.rows.site
    main = terms.encoding.terms(values[:, terms.kept])

    def variance_added(j: int) -> float:
        """What a bend adds to a line's variance within sites, over a short or a long step."""
        bend = terms.interaction(main, j, j, BEND)
        changes = [(terms.interaction(main + h, j, j, BEND) - bend) / h for h in (0.01, 1)]
        known = ~np.isnan(bend[:, 0])
        variance = within(bend[known], site[known]).var() + 1e-12
        return max(np.nanmean(change) ** 2 for change in changes) / variance

    lines = [j for j in lines if variance_added(j) < 1][: _room(terms, fit)]
    return terms.with_pairs(values, [*terms.pairs.tolist(), *((j, j, BEND) for j in sorted(lines))])


def _slope_scores(fit: Approximation) -> np.ndarray:
    """Each straight term's slope within sites, in standard errors."""
    gradient, weights = (x[:, 0] for x in _working(fit))
    influence = influence_on_slopes(fit, weights, np.arange(1, fit.regression.n_straight))
    slopes = (weights * fit.expansion.local.linear[0] + gradient) @ influence
    return np.abs(slopes) / np.sqrt(weights @ influence**2 + 1e-300)


def _room(terms: Terms, fit: Approximation) -> int:
    """How many more columns the curves and interactions may have."""
    most = min(_MAX_BASIS // fit.regression.outputs, len(fit.batch.rows) // 3)
    return max(most - int((terms.block >= 0).sum()), 0)


def _score(fit: Approximation, x: np.ndarray) -> float:
    """The sum of the columns' squared score statistics, less its expectation."""
    gradient, weights = _working(fit)
    return float(((x.T @ gradient) ** 2 / ((x**2).T @ weights + 1e-300) - 1).sum())


def _working(fit: Approximation) -> tuple[np.ndarray, np.ndarray]:
    outputs, expansion = fit.regression.outputs, fit.expansion
    return expansion.gradient[:, :outputs], expansion.information.diagonal(0, 1, 2)[:, :outputs]


def _promising(terms: Terms, fit: Approximation, main: np.ndarray) -> tuple[list[Pair], float]:
    """Interactions in the order of their score statistics, and the log of their number."""
    sizes = np.abs(fit.common[: fit.regression.n_linear]).reshape(fit.regression.outputs, -1)
    strength = np.bincount(terms.encoding.owner, sizes.sum(axis=0)[1 : terms.n_main])
    predictors = np.sort(np.argsort(-strength, kind="stable")[:_SCREENED_PREDICTORS]).tolist()
    scores: dict[Pair, float] = {}
    for kind in (PRODUCT, SURFACE) if terms.margins else (PRODUCT,):
        margins = [np.nan_to_num(terms.margin(main, j, kind)) for j in predictors]
        x = np.hstack(margins)
        x -= x.mean(axis=0)
        squares = sum(
            (x.T * gradient @ x) ** 2 / (x.T**2 * weights @ x**2 + 1e-300) - 1
            for gradient, weights in zip(*(part.T for part in _working(fit)), strict=True)
        )
        widths = np.array([margin.shape[1] for margin in margins])
        starts = np.cumsum(widths) - widths
        totals = np.add.reduceat(np.add.reduceat(squares, starts, 0), starts, 1)
        totals /= np.sqrt(np.outer(widths, widths))
        for a, b in combinations(range(len(predictors)), 2):
            scores[predictors[a], predictors[b], kind] = totals[a, b]
    ranked = sorted(scores, key=lambda pair: -scores[pair])
    return [pair for pair in ranked[:40] if scores[pair] > 0], float(np.log(len(scores) or 1))


def _forward[Key](
    fit: Approximation, blocks: dict[Key, tuple[np.ndarray, float]], room: int
) -> list[Key]:
    """Forward selection among ``blocks``, which are columns and the log Bayes factor they need."""
    if not blocks:
        return []
    regression, expansion = fit.regression, fit.expansion
    x, outputs = np.hstack([x for x, _ in blocks.values()]), range(regression.outputs)
    owner = np.repeat(np.arange(len(blocks)), [x.shape[1] for x, _ in blocks.values()])
    owner, size = np.tile(owner, len(outputs)), fit.estimate.mean.shape[1]
    added = [Block(j, x, size + j * x.shape[1]) for j in outputs]
    quadratic = replace(expansion, blocks=[*expansion.blocks, *added]).quadratic()[0]

    # What the rows say about the new coefficients, with all present ones integrated out.
    mean, own, inherited = fit.conditional.sites()
    cross = quadratic.information[:, :size, size:]
    shared = (inherited.mT @ cross).sum(axis=0)
    precisions = quadratic.information[:, size:, size:] - cross.mT @ own @ cross
    shifts = quadratic.gradient[:, size:] - np.vecmat(mean - quadratic.point, cross)
    precision, shift = precisions.sum(axis=0) - shared.T @ shared, shifts.sum(axis=0)

    # Where the rows that a block rests on vary more than the likelihood allows, they count less.
    gradient, weights = _working(fit)
    expected, seen = (np.bincount(owner, (w.T @ x**2).ravel()) for w in (weights, gradient**2))
    inflation = np.maximum(seen / (expected + 1e-300), 1)

    median, width = PRIORS["basis_scale"]
    scales = median * np.sqrt(regression.unit * regression.family.scale) * np.exp(width * _NODES)
    left, chosen = dict(enumerate(blocks)), []
    while left:
        found = {}
        for i, key in left.items():
            values, vectors = np.linalg.eigh(precision[np.ix_(owner == i, owner == i)])
            growth = 1 + np.outer(scales**2, np.maximum(values, 0) / inflation[i])
            explained = np.outer(scales, shift[owner == i] @ vectors / inflation[i]) ** 2 / growth
            logs = (explained - np.log(growth)).sum(axis=1) / 2 + np.log(_WEIGHTS / _WEIGHTS.sum())
            found[i] = logsumexp(logs) - blocks[key][1], scales[logs.argmax()]
        best = max(found, key=lambda i: found[i][0])
        if found[best][0] < 0:
            break
        key, own = left.pop(best), owner == best
        left = {i: other for i, other in left.items() if found[i][0] > -4 - blocks[other][1]}
        ridge = np.eye(own.sum()) / found[best][1] ** 2
        by_site = precisions[:, own][:, :, own], shifts[:, own]
        holds = isinstance(key, int) or _held_out_gain(*by_site, ridge) > -1
        if holds and own.sum() <= room * len(outputs):
            inner = precision[np.ix_(own, own)] + ridge
            shifts = shifts - precisions[:, :, own] @ np.linalg.solve(inner, shift[own])
            gain = np.linalg.solve(inner, precision[own]).T
            shift, precision = shift - gain @ shift[own], precision - gain @ precision[own]
            room -= own.sum() // len(outputs)
            chosen.append(key)
    return chosen


def _held_out_gain(precisions: np.ndarray, shifts: np.ndarray, ridge: np.ndarray) -> float:
    """The log likelihood that an interaction adds at each site when estimated from the others.

    Rows that depend on each other can give strong evidence for one that holds nowhere else.
    """
    others = precisions.sum(axis=0) - precisions + ridge
    estimates = np.linalg.solve(others, (shifts.sum(axis=0) - shifts)[..., None])[..., 0]
    return float(np.vdot(estimates, shifts - np.matvec(precisions, estimates) / 2))
