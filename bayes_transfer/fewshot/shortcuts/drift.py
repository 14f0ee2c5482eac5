"""Directions in which the differences between classes change with the environment.

They catch shortcuts that come in degrees, or that look different in each environment.
"""

from __future__ import annotations

import numpy as np
from scipy import linalg

from bayes_transfer.fewshot.centres.scatter import group_means, within
from bayes_transfer.fewshot.shortcuts.search import Scatter, levelled

# A direction must stand `_THRESHOLD` standard deviations above the largest that noise gives, in so
# many simulations of the noise.
_SIMULATIONS, _THRESHOLD = 40, 4.0
# The ridge with which the within-class scatter is whitened, in units of its total variance.
_RIDGE = 2.0
# These bound the time on large tasks.
_MAX_AXES, _MAX_CELLS = 256, 400


def find_drifts(
    rows: np.ndarray, labels: np.ndarray, environment: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's position along such directions, and the share of each that is not noise."""
    space = levelled(rows, labels)
    scatter = Scatter.of(space, labels)
    lengths = scatter.lengths[:_MAX_AXES]
    whitening = scatter.right[:, :_MAX_AXES] / np.sqrt(lengths**2 + _RIDGE * scatter.unit)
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
