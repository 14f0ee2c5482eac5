"""Exact answers and exact posteriors, made without the package."""

import numpy as np
import xarray as xr
from scipy import special, stats


def next_study(log_likelihood, mean_prior, spread_prior, grid):
    """The density of a next study's value on ``grid``, by quadrature over the mean and the spread.

    ``log_likelihood(mean, spread)`` takes a column of means and a row of spreads.
    """
    mean, spread = grid[:, None], spread_prior.ppf((np.arange(200) + 0.5) / 200)[None]
    weights = special.softmax(log_likelihood(mean, spread) + mean_prior.logpdf(mean))
    step, offsets = grid[1] - grid[0], np.arange(-len(grid), len(grid)) + 0.5
    kernels = np.diff(stats.norm.cdf(step * offsets[:, None], 0, spread), axis=0)
    pairs = zip(weights.T, kernels.T, strict=True)
    return sum(np.convolve(weight, kernel, "valid") for weight, kernel in pairs) / step


def normal_likelihood(estimates, errors):
    def log_likelihood(mean, spread):
        pairs = zip(estimates, errors, strict=True)
        return sum(stats.norm.logpdf(y, mean, np.hypot(spread, sd)) for y, sd in pairs)

    return log_likelihood


def count_likelihood(probabilities, grid):
    """From each study's probability of its count, at each true value on ``grid``."""
    edges = np.r_[-np.inf, (grid[1:] + grid[:-1]) / 2, np.inf]

    def log_likelihood(mean, spread):
        def given(one):
            cells = np.diff(special.ndtr((edges - mean) / one))
            return np.log(cells @ probabilities.T + 1e-300).sum(axis=1)

        return np.column_stack([given(one) for one in spread[0]])

    return log_likelihood


def binomial_likelihood(events, n, grid):
    pairs = np.broadcast(events, n)
    return count_likelihood(
        np.array([stats.binom.pmf(*x, special.expit(grid)) for x in pairs]), grid
    )


def quantiles(density, grid, levels):
    return np.interp(levels, np.cumsum(density) / density.sum(), grid + (grid[1] - grid[0]) / 2)


def fit_of(coords=None, **draws):
    """A fit with a posterior alone. A variable with a second axis has the first of ``coords``."""
    dims = ("chain", "draw", *(coords or ()))
    arrays = {k: (dims[: x.ndim + 1], x.reshape(2, -1, *x.shape[1:])) for k, x in draws.items()}
    return xr.DataTree.from_dict({"posterior": xr.Dataset(arrays, coords)})


def regression_fit(rng, x, y):
    """The exact posterior of a line, under flat priors on its coefficients and on log sigma."""
    X = np.c_[np.ones(len(x)), x]
    inverse = np.linalg.inv(X.T @ X)
    best = inverse @ X.T @ y
    sigma = np.sqrt(np.square(y - X @ best).sum() / rng.chisquare(len(y) - 2, 4000))
    b = best + sigma[:, None] * rng.normal(size=(4000, 2)) @ np.linalg.cholesky(inverse).T
    return fit_of({"term": ["one", "age"]}, b=b, sigma=sigma)


def regression_rows(rng, rows, level, slope, sigma=2.0):
    """Ages far from zero, and outcomes whose mean at the age of 50 is ``level``."""
    age = rng.normal(50, 5, rows)
    return age, rng.normal(level + slope * (age - 50), sigma)
