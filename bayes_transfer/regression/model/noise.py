"""What is estimated of the noise before sampling: how its size varies, and its shape."""

import numpy as np
from scipy import special, stats

from bayes_transfer.data.columns import FEWEST_ROWS
from bayes_transfer.data.tables.moments import within
from bayes_transfer.regression.design.disclosure import rounded, unusual_rows
from bayes_transfer.regression.model.families.additive import SCORES
from bayes_transfer.regression.model.families.base import NUMPY, Namespace, Tensor

# The scoring steps of the gamma regression.
_STEPS = 8
# The prior standard deviation of a column's effect on the log variance.
_WIDTH = 0.7
# A residual counts for at most five standard deviations, so that no single one sets the weights.
_LARGEST_SQUARE = 25
# The level of the tests that noise differs between sites, and that it is not normal.
_LEVEL = 0.01


def trend(x: Tensor, index: np.ndarray, xp: Namespace = NUMPY) -> Tensor:
    """The log of each row's relative noise. It is bounded, so that far rows have a finite noise."""
    return 2 * xp.tanh(x @ index / 2)


def variance_index(x: np.ndarray, residuals: np.ndarray, site: np.ndarray) -> np.ndarray:
    """The weights of `trend`, from a gamma regression of the squared residuals within sites.

    It keeps the columns that are two standard errors from zero, whatever the noise's kurtosis.
    """
    index, squares = np.zeros(x.shape[1]), residuals**2 / (np.mean(residuals**2) + 1e-300)
    used = np.flatnonzero(unusual_rows(x[:: 1 + len(x) // 5000]) >= FEWEST_ROWS)
    for _ in range(2):
        index[:], centred = 0, within(x[:, used], site)
        gram = centred.T @ centred
        for _ in range(_STEPS):
            ratios = squares * np.exp(-2 * trend(x, index))
            ratios /= ratios.mean() + 1e-300
            ratios /= ((np.bincount(site, ratios) + 10) / (np.bincount(site) + 10))[site]
            ratios = ratios.clip(max=_LARGEST_SQUARE)
            dispersion = max(ratios.var(), 2)
            inverse = np.linalg.inv(gram / dispersion + np.eye(len(used)) / _WIDTH**2)
            step = inverse @ (centred.T @ ratios / dispersion - 2 * index[used] / _WIDTH**2)
            index[used] += step / 2 / max(np.abs(centred @ step).max(initial=0) / 2, 1)
        if not len(used := used[2 * np.abs(index[used]) > 2 * np.sqrt(inverse.diagonal())]):
            return 0 * index
    for _ in range(_STEPS):  # So that the relative variance is one on average.
        index[0] -= np.log(np.exp(2 * trend(x, index)).mean()) / 2
    return rounded(index, 1 / 64)


def is_at_every_site(y: np.ndarray, site: np.ndarray) -> bool:
    """A site whose target is constant would have no noise, and so an infinite weight."""
    varies = np.bincount(site, within(y, site) ** 2) > 1e-20 * len(y) * y.var()
    return bool((varies | (np.bincount(site) < FEWEST_ROWS)).all())


def may_differ_by_site(residuals: np.ndarray, site: np.ndarray) -> bool:
    """Whether sites may be weighted by a noise of their own.

    Under heavy tails, one large residual would make its site look noisy, and so be discounted along
    with it. The difference must then pass Koenker's test, which allows for the tails.
    """
    squares = (residuals / (residuals.std() + 1e-300))[:, None] ** 2
    if np.mean(squares**2) < 6:  # The kurtosis of a Laplace distribution.
        return True
    explained = 1 - within(squares, site).var() / squares.var()
    return bool(stats.chi2.sf(len(site) * explained, len(np.unique(site)) - 1) < _LEVEL)


def shape(residuals: np.ndarray) -> tuple[float, ...]:
    """The quantiles at `SCORES` of noise like these standardised residuals, or none if normal.

    They pass through the means of runs of at least five residuals, and so give none away.
    """
    count = len(residuals)
    if count < 6 * FEWEST_ROWS or not stats.jarque_bera(residuals).pvalue < _LEVEL:
        return ()
    scores = special.ndtri((np.arange(count) + 0.5) / count)
    starts = [0]
    for start in np.searchsorted(scores, SCORES[::2] + 0.25):
        if starts[-1] + FEWEST_ROWS <= start <= count - FEWEST_ROWS:
            starts.append(int(start))
    sizes = np.diff(starts, append=count)
    knots, means = (np.add.reduceat(x, starts) / sizes for x in (scores, np.sort(residuals)))
    low, high = (np.diff(means) / np.diff(knots))[[0, -1]]
    quantiles = np.interp(SCORES, knots, means)
    quantiles += low * (SCORES - knots[0]).clip(max=0) + high * (SCORES - knots[-1]).clip(min=0)
    return tuple(rounded(quantiles, 1 / 256).tolist())
