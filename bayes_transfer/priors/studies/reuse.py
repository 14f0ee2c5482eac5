"""What a study says by itself, when its fit used a learnt prior."""

import numpy as np
import xarray as xr

# A model that uses a learnt prior has a free variable whose name starts with the first of these.
# The gradient of the prior's log density has that name followed by the second.
MARK, SCORE = "learnt_prior_", "_score"
# Draws cannot tell a smaller share of the posterior's precision from none.
_LEAST_SHARE = 0.02


def used_learnt_prior(posterior: xr.Dataset) -> bool:
    """Whether the model of this posterior had a learnt prior's variables."""
    return any(MARK in str(name) for name in posterior.data_vars)


def without_prior(
    posterior: xr.Dataset, draws: np.ndarray, study: str
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and covariance that ``draws`` (draw, element) would have had under a flat prior.

    Take coordinates ``z`` in which the prior's variable has mean 0 and covariance I. By Stein's
    identity, the gradient of the log posterior has mean 0 and covariance -I with ``z``. Less the
    prior's gradient, that gives the slope and the curvature of the log likelihood, whatever the
    prior's shape. Given ``z``, no other variable depends on the prior: they follow by regression.
    """
    marked = {str(name).removesuffix(SCORE) for name in posterior.data_vars if MARK in str(name)}
    names = sorted(name for name in marked if not name.endswith("__"))
    if missing := [n for name in names for n in (name, name + SCORE) if n not in posterior]:
        raise ValueError(
            f"{study} used a learnt prior, whose studies would be counted twice. Taking it out "
            f"needs {missing} in the posterior. Keep all of the fit's variables, or fit that study "
            "with a vague prior."
        )
    white, score = (
        np.hstack([pooled(posterior[name + end]) for name in names]) for end in ("", SCORE)
    )
    root = np.linalg.cholesky(np.atleast_2d(np.cov(white, rowvar=False)))
    z, score = np.linalg.solve(root, (white - white.mean(axis=0)).T).T, score @ root
    cross = z.T @ score / (len(z) - 1)
    shares, axes = np.linalg.eigh(np.eye(len(root)) + (cross + cross.T) / 2)
    covariance = axes / np.maximum(shares, _LEAST_SHARE) @ axes.T
    mean = draws.mean(axis=0)
    slopes = (draws - mean).T @ z / (len(z) - 1)
    gained = slopes @ (covariance - np.eye(len(root))) @ slopes.T
    return mean - slopes @ covariance @ score.mean(axis=0), np.cov(draws, rowvar=False) + gained


def pooled(draws: xr.DataArray) -> np.ndarray:
    """The draws of all chains along one first axis."""
    values = draws.transpose("chain", "draw", ...).to_numpy()
    return values.reshape(-1, *values.shape[2:]).astype(float)
