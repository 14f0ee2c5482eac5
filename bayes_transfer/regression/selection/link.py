"""The choice between the identity and the log link, and the doubt that it leaves about effects."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from bayes_transfer.regression.design.disclosure import rounded_distance
from bayes_transfer.regression.design.observations import Observations
from bayes_transfer.regression.design.terms import BEND, Terms
from bayes_transfer.regression.model.families import Family, NegativeBinomial, Normal, Poisson
from bayes_transfer.regression.model.specification import ROWS_PER_SLOPE
from bayes_transfer.regression.selection.family import (
    Posed,
    agrees_with_least_squares,
    for_amounts,
    with_family,
)
from bayes_transfer.regression.variational.approximation import Approximation, Problem
from bayes_transfer.regression.variational.expansion import locate

# A log link must remove at least this share of the squared error.
_LEAST_GAIN = 0.01
_AVERAGED_ROWS = 1000


def choose(straight: Problem, select: Callable[[Problem], Posed]) -> tuple[Posed, np.ndarray]:
    """``straight`` has the `first_family`, and ``select`` adds curves and interactions to it.

    A log link must predict held-out rows better than the identity, and agree with it on effects.
    One that loses may still be the truth, since a few large outcomes rule the squared error. The
    second result is then, by straight column, how far it would move each slope, times the root of
    the chance that it is the better link: the root mean square move in an average of both models.
    """
    identity, none = select(straight), np.zeros(straight.design.terms.n_straight)
    if (kind := _with_log_link(fit := identity[1])) is None:
        return identity, none
    logged = select(with_family(straight, kind))
    other = logged[1]
    gains, y = fit.errors() - other.errors(), fit.batch.rows.target
    expected = other.regression.family.mean(other.expansion.left_out())
    relative = _z_score(gains / (expected + y.mean() / 10) ** 2)
    if _wins(other, fit, gains, relative) and agrees_with_least_squares(other):
        return logged, none
    chance = other.settled * ndtr(min(relative, _z_score(gains) + 2))
    return identity, np.sqrt(chance) * (_slopes(*logged) - _slopes(*identity))


def error_term(moves: np.ndarray, terms: Terms, fit: Approximation) -> np.ndarray:
    """The ``moves`` from `choose` as the weights of one error, or of none if they are too slight.

    As in `with_bends`, a number with neither a curve nor a bend keeps the effect of its line.
    """
    bent = np.r_[terms.encoding.owner[len(moves) - 1 :], terms.pairs[terms.pairs[:, 2] == BEND, 0]]
    moves = moves * np.r_[False, np.isin(terms.encoding.source, bent)]
    # Half a standard deviation would widen an interval by about a tenth.
    slight = np.abs(moves) <= np.linalg.norm(fit.conditional.root[0][:, : len(moves)], axis=0) / 2
    return np.zeros((0, 0)) if slight.all() else rounded_distance(moves)[:, None]


def _with_log_link(fit: Approximation) -> type[Family] | None:
    """The family of counts or amounts that suits the target of a normal fit, if any does."""
    y = fit.batch.rows.target
    if not isinstance(fit.regression.family, Normal) or y.min() < 0:
        return None
    if Poisson.accepts(y).all() and y.min() < 100 and fit.errors().mean() > 0.8 * y.mean():
        return NegativeBinomial
    # A few zeros are nearly separable, so a hurdle's logistic regression could not be fitted.
    few = 0 < np.sum(y == 0) < ROWS_PER_SLOPE * fit.regression.n_straight
    return None if few else for_amounts(y)


def _wins(logged: Approximation, plain: Approximation, gains: np.ndarray, relative: float) -> bool:
    """Whether the log link's ``gains`` in squared error suffice.

    A tie is broken by the z-score of its ``relative`` gains, or for counts by the likelihood.
    """
    doubt, least = gains.std() / np.sqrt(len(gains)), _LEAST_GAIN * plain.errors().mean()
    needed = max(doubt, least)
    if isinstance(logged.regression.family, NegativeBinomial):
        needed = -min(needed, 2 * least) if logged.log_score() > plain.log_score() else needed
    if doubt > least and relative > 1:
        needed = min(needed, -min(doubt, 10 * least))
    return bool(gains.mean() > needed)


def _z_score(gains: np.ndarray) -> float:
    return float(gains.mean() / (gains.std() + 1e-300) * np.sqrt(len(gains)))


def _slopes(problem: Problem, fit: Approximation) -> np.ndarray:
    """By straight column, the slope of the line that would give each number its fitted effect.

    Links differ in how the mean bends along a number, so a factor or an indicator gets zero.
    """
    terms, rows = problem.design.terms, fit.batch.rows.spaced(_AVERAGED_ROWS)

    def mean(rows: Observations) -> float:
        local = locate(fit.regression, problem.design.batch(rows), fit.estimate)[0]
        return fit.regression.family.mean(local).mean()

    slopes, start = np.zeros(terms.n_straight), mean(rows)
    for column, j in enumerate(terms.kept[terms.encoding.source]):
        known = ~np.isnan(rows.values[:, j])
        if terms.encoding.level[column] < 0 and len(np.unique(rows.values[known, j])) > 2:
            scale, values = terms.encoding.scale[column], rows.values.copy()
            values[:, j] += (step := min(scale, 1))
            change = (mean(replace(rows, values=values)) - start) / known.mean()
            slopes[1 + column] = change * scale / step
    return slopes
