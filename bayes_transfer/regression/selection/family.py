"""Choose the family by leave-one-out log score, and find the targets that no family explains."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import special

from bayes_transfer.regression.design.observations import Observations
from bayes_transfer.regression.model.families import Family, Kinds, Skewed
from bayes_transfer.regression.model.families.base import Local
from bayes_transfer.regression.outliers import MOST
from bayes_transfer.regression.variational.approximation import ROUGH, Approximation, Problem
from bayes_transfer.regression.variational.expansion import locate, widened

_ROWS = 3000
# A later family must gain this much in total log score, beyond its margin for each row.
_GAIN = 2.0
# The normal score beyond which a residual is wild: one row in 25 million lies there by chance.
# A mixture that was needed for the other rows may understate the tail, and is allowed more.
_WILD, _WILD_IN_MIXTURE = 5.5, 7.5


def choose_family(
    problem: Problem, kinds: Kinds, columns: np.ndarray | None = None
) -> tuple[Approximation, dict[str, float]]:
    """The best family's fit to a sample of the rows, and each one's mean log score there."""
    rows, sample = problem.rows, problem.thinned(_ROWS)
    rounded, count = any(kind.discrete for kind in kinds), len(sample.rows)
    best, needed, scores = None, -np.inf, {}
    for kind in kinds:
        family = kind.of(rows.target, rows.exposure, problem.family.classes)
        fit = replace(sample, family=family).fit(columns, tolerance=ROUGH)
        logs = _log_scores(family, sample.rows.target, fit.expansion.left_out(), rounded)
        scores[kind.name] = score = float(np.nan_to_num(logs.mean(), nan=-np.inf))
        if best is None or (fit.settled and score - kind.margin > needed):
            best, needed = fit, score - kind.margin + _GAIN / count
    assert best is not None
    return best, scores


def suspects(fit: Approximation) -> np.ndarray:
    """Which of the fit's rows are wild, if only a few are. Many would be a heavy tail."""
    family, target = fit.regression.family, fit.batch.rows.target
    wild = _is_wild(family, target, fit.expansion.left_out()) & (
        family.noisy or family.link == "log"
    )
    return wild & (wild.sum() <= min(MOST, len(wild) // 30))


def confirmed(fit: Approximation, problem: Problem, rows: Observations) -> np.ndarray:
    """Which of these rows are wild under a fit that has not seen them."""
    regression, groups = fit.regression, fit.estimate.groups
    batch = problem.design.batch(rows, regression.columns)
    local, covariance = locate(regression, batch, replace(fit.estimate, groups=None))
    covariance += 0 if groups is None else groups.spread**2 * np.eye(regression.outputs)
    wild = _is_wild(regression.family, rows.target, widened(local, covariance))
    return wild | ~regression.family.in_support(rows.target)


def _is_wild(family: Family, y: np.ndarray, local: Local) -> np.ndarray:
    parameters = family.parameters(local)
    at_most = np.where(y >= family.upper, 1, family.cdf(y, *parameters))
    limit = _WILD_IN_MIXTURE if isinstance(family, Skewed) else _WILD
    return np.minimum(at_most, 1 - family.below(y, *parameters)) < special.ndtr(-limit)


def _log_scores(family: Family, y: np.ndarray, local: Local, rounded: bool) -> np.ndarray:
    """To compete with counts, a density is scored by the probability of rounding to the target."""
    parameters = family.parameters(local)
    logs = family.log_density(y, *parameters)
    if rounded and not family.discrete:
        mass = family.cdf(y + 0.5, *parameters) - family.below(y - 0.5, *parameters)
        logs = np.where(mass > 1e-10, np.log(np.maximum(mass, 1e-10)), logs)
    return logs
