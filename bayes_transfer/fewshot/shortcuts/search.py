"""Look for what might be shortcuts: traits, and drifts.

An image has or lacks a trait, whatever its class. The model is ``row = mean[class] + effect * trait
+ noise``, where ``trait`` is 0 or 1 with a probability that depends on the class. It has many
modes, so expectation-maximisation starts from many places at once. Each row is judged by a ridge
regression that was fitted without it, since with more features than rows any split at all would
otherwise look real.

A drift is a direction in which the differences between classes change with the environment. Drifts
catch shortcuts that come in degrees, or that look different in each environment.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import linalg, special

from bayes_transfer.fewshot.centres.embedding import unit_rows
from bayes_transfer.fewshot.centres.scatter import group_means, principal_axes, within

# A trait with this much `Candidates.gain` leaves no doubt about which rows have it.
CLEAR = 0.6
# The odds in ``models/generic/constants.toml`` are fitted to a search with the next five settings.
_ROUNDS = 20
_RIDGE = 0.7
# Classes may differ along a trait's direction for other reasons, so this share of their difference
# is not put down to the trait.
_SLACK = 0.5
# Exceptions to a class's usual look have at least the rate `_RAREST`. They are about as common in
# one class as in another, so their rates are shrunk by `_POOLING` towards the mean.
_RAREST, _POOLING = 0.04, 0.7

# A drift must stand `_THRESHOLD` standard deviations above the largest that noise gives, in so many
# simulations of the noise.
_SIMULATIONS, _THRESHOLD = 40, 4.0
# The ridge with which `find_drifts` whitens the scatter, in units of its total variance.
_DRIFT_RIDGE = 2.0
# These bound its time on large tasks.
_MAX_AXES, _MAX_CELLS = 256, 400


@dataclass(frozen=True)
class Candidates:
    """``presence`` (row, candidate) is the probability that a row has the trait.

    ``gain`` is the log-likelihood per row of two clusters over one, along the trait's direction.
    """

    presence: np.ndarray
    gain: np.ndarray


@dataclass(frozen=True)
class Scatter:
    """The leading principal axes of the variation within classes.

    Attributes
    ----------
    means : (class, feature), about their own mean
    left, lengths, right : the singular value decomposition of the rows less their class means
    unit : the mean squared length of those rows
    """

    means: np.ndarray
    left: np.ndarray
    lengths: np.ndarray
    right: np.ndarray
    unit: float

    @classmethod
    def of(cls, rows: np.ndarray, labels: np.ndarray) -> Self:
        means, residuals = group_means(rows, labels), within(rows, labels)
        lengths, right = principal_axes(residuals, 1e-10, most=512)
        unit = np.square(residuals).sum() / len(rows)
        return cls(means - means.mean(axis=0), residuals @ right / lengths, lengths, right, unit)


def levelled(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Scale the columns towards equal variance within classes, and to a total variance of one.

    A shortcut often excites a few features that are otherwise quiet.
    """
    variance = within(rows, labels).var(axis=0)
    scale = variance + variance.mean()
    return rows / np.sqrt(scale * np.sum(variance / scale))


def find_traits(rows: np.ndarray, labels: np.ndarray, cues: np.ndarray) -> Candidates:
    """Distinct traits that go with the class, the clearest first.

    ``cues`` (row, any) are measurements in which traits are expected to show; there may be none.
    """
    scale = np.sqrt(within(rows, labels).var(axis=0).sum())
    space = np.c_[levelled(rows, labels), cues / scale]
    scatter, counts = Scatter.of(space, labels), np.bincount(labels)[:, None]
    squares = scatter.lengths[:, None] ** 2
    shrinkage = squares / (squares + _RIDGE * scatter.unit)
    leverage = scatter.left**2 @ shrinkage / (1 - 1 / np.maximum(counts, 2)[labels])
    leverage = np.minimum(leverage, 0.95)
    class_axes = scatter.means @ scatter.right / scatter.lengths

    presence = _starts(scatter, labels, cues.shape[1])
    for _ in range(_ROUNDS):
        exceptions = within(presence, labels)
        weights = shrinkage * (scatter.left.T @ exceptions)
        held_out = (scatter.left @ weights - leverage * exceptions) / (1 - leverage)
        presence, gain = _split(within(held_out, labels), class_axes @ weights, presence, labels)
    return _distinct(presence, gain, labels)


def _starts(scatter: Scatter, labels: np.ndarray, cues: int) -> np.ndarray:
    """Random starts for EM: some classes have the trait, but for their rows that look unlike them.

    They are drawn in the features' space, so the rows' order and the classes' names do not matter.
    """
    classes, width = scatter.means.shape
    rng, count = np.random.default_rng(0), min(64 * classes, 320)
    heights = scatter.means @ rng.normal(size=(width, count))
    sides = np.where(np.arange(count) % 2, heights == heights.max(axis=0), heights > 0)
    contrasts = scatter.means.T @ (sides - sides.mean(axis=0))
    lengths = scatter.lengths[:, None]
    ridges = _RIDGE * scatter.unit * np.exp(rng.uniform(0, 5, count))
    resemblance = lengths / (lengths**2 + ridges) * (scatter.right.T @ contrasts)

    directions = rng.normal(size=(width, count))
    if cues:
        directions[:-cues, ::3] = 0
        directions[-cues:, ::3] = contrasts[-cues:, ::3] * directions[-cues:, ::3] ** 4
    detour = unit_rows((lengths * (scatter.right.T @ directions)).T).T
    mixed = unit_rows(resemblance.T).T + rng.exponential(size=count) * detour
    scores = scatter.left @ unit_rows(mixed.T).T * np.sqrt(len(labels))
    return special.expit(3 * (scores + 2 * sides[labels] - 1))


def _split(
    scores: np.ndarray, class_scores: np.ndarray, presence: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """One EM step for a mixture of two normals, on the scores of the rows and of their classes."""
    counts = np.bincount(labels)[:, None]
    shares, rates = counts / len(labels), group_means(presence, labels)
    overall = presence.mean(axis=0)
    levels, leaning = class_scores - (shares * class_scores).sum(axis=0), rates - overall
    between = (shares * leaning * levels).sum(axis=0)
    gap = (presence * scores).mean(axis=0) + (1 - _SLACK) * between
    gap /= overall * (1 - overall) - _SLACK * (shares * leaning**2).sum(axis=0) + 1e-9
    gap = np.maximum(gap, 1e-9)
    position = scores + (levels - _SLACK * (levels - gap * leaning))[labels] + gap * overall
    variance = (presence * (position - gap) ** 2 + (1 - presence) * position**2).mean(axis=0)
    variance += 1e-4 * gap**2

    prior = np.clip((rates * counts + 1) / (counts + 2), _RAREST, 1 - _RAREST)
    usual = np.minimum(prior, 1 - prior).mean(axis=0)
    prior += _POOLING * (np.where(prior > 0.5, 1 - usual, usual) - prior)
    has = np.log(prior)[labels] - (position - gap) ** 2 / (2 * variance)
    lacks = np.log1p(-prior)[labels] - position**2 / (2 * variance)
    gain = np.logaddexp(has, lacks).mean(axis=0)
    gain += (1 + np.log((scores.var(axis=0) + 1e-30) / variance)) / 2
    return special.expit(has - lacks), gain


def _distinct(presence: np.ndarray, gain: np.ndarray, labels: np.ndarray) -> Candidates:
    """The best of the candidates that go with the class and have exceptions, without repeats."""
    rates, exceptions = group_means(presence, labels), within(presence, labels)
    usable = (np.ptp(rates, axis=0) > 0.3) & (np.square(exceptions).sum(axis=0) > 1)
    patterns = unit_rows(exceptions.T)
    kept: list[int] = []
    for j in np.argsort(-gain, kind="stable"):
        if usable[j] and (np.abs(patterns[kept] @ patterns[j]) < 0.9).all():
            kept.append(j)
    kept = kept[: 4 * len(rates)]
    return Candidates(presence[:, kept], gain[kept])


def find_drifts(
    rows: np.ndarray, labels: np.ndarray, environment: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's position along the drifts, and the share of each that is not noise."""
    space = levelled(rows, labels)
    scatter = Scatter.of(space, labels)
    lengths = scatter.lengths[:_MAX_AXES]
    whitening = scatter.right[:, :_MAX_AXES] / np.sqrt(lengths**2 + _DRIFT_RIDGE * scatter.unit)
    whitened = (space - space.mean(axis=0)) @ whitening

    _, cell, counts = np.unique(
        np.c_[labels, environment], axis=0, return_inverse=True, return_counts=True
    )
    contrasts = _interactions(labels, environment, cell, counts)
    degrees = len(rows) - len(counts)
    if not contrasts.size or degrees < 8:
        return rows[:, :0], np.zeros(0)
    _, sizes, directions = linalg.svd(contrasts @ group_means(whitened, cell), full_matrices=False)

    # Flipping the signs of residuals keeps each cell's own spread. The order of the rows is taken
    # from their content, so that shuffling them changes nothing.
    residuals = within(whitened, cell) * np.sqrt(counts / np.maximum(counts - 1, 1))[cell, None]
    spread = np.sqrt(np.square(within(whitened, cell)).sum(axis=0) / degrees)
    residuals[counts[cell] == 1] = within(whitened, labels)[counts[cell] == 1] * np.sqrt(2)
    rng, rank = np.random.default_rng(0), np.argsort(np.argsort(space.sum(axis=1), kind="stable"))
    chance = np.empty(_SIMULATIONS)
    for i in range(_SIMULATIONS):
        flipped = residuals * rng.choice([-1, 1], len(rows))[rank, None]
        chance[i] = linalg.svdvals(contrasts @ group_means(flipped, cell))[0]
    real = (sizes > chance.mean() + _THRESHOLD * chance.std()) & (sizes > 4 * spread.max())
    return whitened @ directions[real].T, 1 - np.mean(chance**2) / sizes[real] ** 2


def _interactions(
    labels: np.ndarray, environment: np.ndarray, cell: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Contrasts (contrast, cell) of the cell means, free of main effects and of unit variance.

    Only the largest cells take part, if there are very many.
    """
    used = np.argsort(-counts, kind="stable")[:_MAX_CELLS]
    first = np.unique(cell, return_index=True)[1][used]
    effects = [group[first, None] == np.unique(group[first]) for group in (labels, environment)]
    weights = np.sqrt(counts[used])
    basis = linalg.null_space(np.hstack(effects).T * weights).T
    contrasts = np.zeros((len(basis), len(counts)))
    contrasts[:, used] = basis * weights
    return contrasts
