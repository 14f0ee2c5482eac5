"""The variational posterior against the exact density of the model that it stands for.

The two have the same priors, so the ratio of their densities is the exact likelihood over the
quadratic one. Given the common coefficients and the spreads it factors by site, and so each site's
own coefficients are averaged out by themselves. Reweighting the draws by what is left shows how far
the exact posterior's means and standard deviations lie from theirs.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import logsumexp, softmax

from bayes_transfer.data.tables.moments import sum_by
from bayes_transfer.regression.design.matrix import Batch
from bayes_transfer.regression.model.families.base import Local
from bayes_transfer.regression.model.specification import Regression
from bayes_transfer.regression.variational.approximation import Approximation
from bayes_transfer.regression.variational.expansion import Estimate, quadrature
from bayes_transfer.regression.variational.marginal import (
    FURTHEST,
    Conditional,
    Marginal,
    Quadratic,
)

# A mean may be off by this many standard deviations, and a standard deviation by this share.
TOLERANCE = np.array([[0.2], [0.1]])
# The estimates must stay within this share of the tolerance. Importance sampling understates the
# errors, since the draws seldom reach where only the exact posterior has weight.
_MARGIN = 0.5
# The pairs of draws of each round. A round is the last if it settles the matter.
_ROUNDS = (64, 64, 128, 256, 512)
# The draws of each site's own coefficients for each of those, and the most rows times draws in all.
# Few inner draws can give a false miss, so the second stage confirms one before NUTS is run.
_STAGES = ((4, 2**24), (32, 2**28))
# The most numbers in one array.
_CELLS = 2**19
# The groups' spread is drawn this much too widely, so that the weights see its tails.
_WIDER = 1.5
_EVIDENCE_DRAWS = 256


@dataclass(frozen=True)
class Discrepancy:
    """The worst errors of a mean, in standard deviations, and of a standard deviation's log.

    A check is ``sharp`` if their own standard errors are within the tolerance.
    """

    shift: float
    width: float
    passed: bool
    sharp: bool

    @property
    def outcome(self) -> str:
        return "missed" if not self.passed else "passed" if self.sharp else "passed coarsely"


def check(
    fit: Approximation, positions: np.ndarray, rng: np.random.Generator, slack: float
) -> Discrepancy:
    """Check the slopes and the spreads, given the hyperparameters' drawn ``positions``.

    ``slack`` multiplies the tolerance.
    """
    positions, limit = np.concatenate(positions), slack * TOLERANCE
    # Errors lie mostly in the spreads' tails, so draws are taken from there more often.
    spreads = positions[:, np.char.endswith(fit.regression.hierarchy.name, "_spread")]
    squares = ((spreads - spreads.mean(axis=0)) / spreads.std(axis=0)) ** 2
    chances = softmax(np.log1p(squares.max(axis=1, initial=0) ** 1.5))
    for inner, budget in _STAGES[: 1 if fit.total else None]:
        parts = []
        for count in _ROUNDS[: 1 if fit.total else None]:
            chosen = rng.choice(len(positions), count, p=chances)
            drawn = _log_ratios(fit, positions[chosen], inner, rng)
            parts.append((*drawn, -np.log(chances[chosen])))
            ratios, values, of_groups, of_positions = map(np.concatenate, zip(*parts, strict=True))
            if not np.isfinite(ratios).all():
                return Discrepancy(np.inf, np.inf, False, True)
            errors, doubt = _errors(ratios, values, of_groups + of_positions)
            clear = (errors + 2 * doubt < limit).all() or (errors - 3 * doubt > limit).any()
            if clear or 2 * ratios.size * inner * len(fit.batch.x) > budget:
                break
        # The worst of many estimates is large by chance, so a miss must stand out from that.
        by_chance = np.sqrt(2 * np.log(errors.size + 2)) * 1.15 * doubt
        missed = (errors > np.maximum(_MARGIN * limit + doubt, by_chance)) | (doubt > 4 * limit)
        shift, width = errors.max(axis=1, initial=0).tolist()
        found = Discrepancy(shift, width, not missed.any(), bool((doubt < limit).all()))
        if found.passed:
            break
    return found


def log_evidence(fit: Approximation, rng: np.random.Generator) -> float:
    """The log marginal likelihood of the exact model's rows, given any earlier ones.

    It is found by importance sampling from the approximation.
    """
    regression, groups = fit.regression, fit.estimate.groups
    positions, logs = _quadratic_evidence(fit.conditional, rng)
    ratios, _, undone = _log_ratios(fit, positions, 2, rng)
    total = logsumexp(ratios + (logs + undone)[:, None]) - np.log(ratios.size)
    total -= fit.conditional.marginal.sites * np.log(2) * bool(len(regression.hierarchy.component))
    if groups is not None:
        total += np.linalg.slogdet(groups.covariance)[1].sum() / 2
        total += np.log(_WIDER / np.sqrt(groups.precision) / groups.prior[1])
    if (earlier := regression.earlier_rows) is not None:
        quadratic = Quadratic.of_rows(earlier, fit.conditional.marginal.quadratic.point)
        mode = Marginal(regression.hierarchy, quadratic).mode(np.zeros(positions.shape[1]))
        total -= logsumexp(_quadratic_evidence(mode, rng)[1]) - np.log(_EVIDENCE_DRAWS)
        total -= _of_earlier(earlier, quadratic.point[0])
    return float(np.nan_to_num(total, nan=-np.inf))


def _quadratic_evidence(
    mode: Conditional, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Positions near the mode, and log weights whose mean is the quadratic's evidence."""
    marginal, hierarchy = mode.marginal, mode.marginal.hierarchy
    white = rng.normal(size=(_EVIDENCE_DRAWS, mode.positions.shape[1]))
    root = np.linalg.cholesky(mode.curvature())
    positions = (mode.positions + white @ np.linalg.inv(root)).clip(-FURTHEST, FURTHEST)
    parts = np.array_split(positions, _EVIDENCE_DRAWS // 16)
    logs = np.concatenate([marginal.at(part).value for part in parts]) + (white**2).sum(axis=1) / 2

    # What those leave out, since it is the same in every draw.
    quadratic, step = marginal.quadratic, marginal.base - marginal.quadratic.point
    logs += np.vdot(step, quadratic.gradient - np.matvec(quadratic.information, step) / 2)
    if hierarchy.root is not None:
        logs -= np.log(hierarchy.root.diagonal()).sum()
    return positions, logs - np.log(root.diagonal()).sum()


def _of_earlier(rows: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """The log likelihood of `Regression.earlier_rows`, for coefficients on the last axis."""
    return -((rows[:, -1] - coefficients @ rows[:, :-1].T) ** 2).sum(axis=-1) / 2


def _errors(
    ratios: np.ndarray, values: np.ndarray, log_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The sizes of both errors (2 x quantity) and their standard errors, from weighted pairs.

    If a few draws would have all the weight, a root of the ratio is taken, and the errors under it
    are extrapolated.
    """

    def weights(root: float) -> np.ndarray:
        return ratios.size * softmax(log_weights[:, None] + ratios / root)[..., None]

    root, before = 1.0, weights(np.inf)
    while np.mean(weights(root) ** 2 / before) > 1.5 and root < 100:
        root *= 1.5
    centred = values - (before * values).mean(axis=(0, 1))
    z = centred / np.sqrt((before * centred**2).mean(axis=(0, 1)))
    terms = ((weights(root) - before) * [z, (z**2 - 1) / 2]).mean(axis=2)
    shift, square = terms.mean(axis=1)
    width = np.log(1 + 2 * square - shift**2 + 1e-9) / 2
    return root * np.abs([shift, width]), root * terms.std(axis=1) / np.sqrt(len(ratios))


def _log_ratios(
    fit: Approximation, positions: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """The log ratios in a pair of draws at each position, and their values of what is checked.

    Each has ``count`` draws of the sites' own coefficients. Spreads are checked as square
    roots, which neither of their tails dominates. The groups' spread is drawn too widely, and the
    last result is the log weight that undoes this.
    """
    marginal, total = fit.conditional.marginal, fit.total
    regression, hierarchy, quadratic = fit.regression, marginal.hierarchy, marginal.quadratic
    (sites, components, size), groups = marginal.cross.shape, fit.estimate.groups
    ratios, values, undone = [], [], []
    each = sites * (components + 2 * count) * (components + size)
    for part in np.array_split(positions, min(-(-len(positions) * each // 2**22), len(positions))):
        here, shared = marginal.at(part), rng.normal(size=(len(part), size - 1))
        noise = rng.normal(size=(count // 2, len(part), sites, components))
        inner = [*noise, *-noise][: count if components else 1]
        drawn = [here.draw(sign * shared, own) for own in inner for sign in (1, -1)]
        coefficients = np.hstack([hierarchy.by_site(c, own.swapaxes(0, 1)) for c, own in drawn]).mT
        logs, correction = here.logs[:, np.char.endswith(hierarchy.name, "_spread")], 0.0
        z = np.zeros(len(part))
        if groups is not None:  # The draws of their spread are normal, and not from its prior.
            z = rng.normal(0, _WIDER, len(part))
            logs = np.c_[logs, np.log(groups.spread) + z / np.sqrt(groups.precision)]
            correction = (z**2 - ((logs[:, -1] - groups.prior[0]) / groups.prior[1]) ** 2) / 2
        spread = None if groups is None else np.tile(np.exp(logs[:, -1]), len(drawn))
        of_rows = partial(_exact, regression, fit.estimate, coefficients, spread)
        step = coefficients - quadratic.point[..., None]
        slope = quadratic.gradient[..., None] - quadratic.information @ step / 2
        by_site = (total(of_rows) if total else of_rows(fit.batch)) - (step * slope).sum(axis=1)
        if regression.earlier_rows is not None:
            by_site[0] += _of_earlier(regression.earlier_rows, coefficients[0].T)
        averaged = logsumexp(by_site.reshape(sites, len(inner), 2, len(part)), axis=1)
        undone.append(((z / _WIDER) ** 2 - z**2) / 2)
        ratios.append((averaged.sum(axis=0) + correction).T)
        checked = [np.c_[c[:, regression.slopes], np.exp(logs / 2)] for c, _ in drawn[:2]]
        values.append(np.stack(checked, 1))
    return np.concatenate(ratios), np.concatenate(values), np.concatenate(undone)


def _exact(
    regression: Regression,
    estimate: Estimate,
    coefficients: np.ndarray,
    spread: np.ndarray | None,
    batch: Batch,
) -> np.ndarray:
    """Each site's log likelihood in each draw. Groups' intercepts are integrated by quadrature."""
    family, rows, groups = regression.family, batch.rows, estimate.groups

    def logs(local: Local) -> np.ndarray:
        return family.log_density(rows.target[:, None], *family.parameters(local))

    sums, width = np.empty(coefficients.shape[::2]), max(_CELLS // max(len(rows), 1), 4)
    for draws in (slice(i, i + width) for i in range(0, sums.shape[1], width)):
        own = np.ascontiguousarray(coefficients[..., draws])
        local = regression.local(batch, own)._replace(log_relative=None)
        if groups is None or spread is None:
            sums[:, draws] = sum_by(rows.site, logs(local), len(sums))
            continue
        centre = np.empty((*groups.mean.shape, own.shape[2]))
        for k, block in groups.blocks():
            moved = own[k] - estimate.mean[k, :, None]
            centre[block] = groups.mean[block, :, None] - groups.follows[block] @ moved
        (nodes, weights), heights = quadrature(regression.outputs, 5), []
        for node in nodes:
            effect = centre + (np.linalg.cholesky(groups.covariance) @ node)[..., None]
            prior = ((effect / spread[draws]) ** 2 / 2 + np.log(spread[draws])).sum(axis=1)
            linear = [x + effect[rows.group, j] for j, x in enumerate(local.linear)]
            by_group = sum_by(rows.group, logs(local._replace(linear=linear)), len(effect))
            heights.append(by_group - prior + node @ node / 2)
        integrals = logsumexp(heights, axis=0, b=weights[:, None, None])
        sums[:, draws] = sum_by(groups.site, integrals, len(sums))
    return sums
