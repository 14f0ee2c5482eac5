"""The posterior predictive of rows that may have gaps: means, intervals and simulations."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import xarray as xr
from scipy import special

from bayes_transfer.multitask.fitted import Fitted
from bayes_transfer.multitask.patterns import complete_rows, times_by

_INTERVAL_DRAWS = 500
_CELLS = 2**23


def chunks(rows: int, cells_per_row: int) -> Iterator[np.ndarray]:
    """The positions of the rows, a few at a time, so that memory stays bounded."""
    step = max(1, _CELLS // cells_per_row)
    return (np.arange(start, min(start + step, rows)) for start in range(0, rows, step))


def expected(fitted: Fitted, terms: np.ndarray, task: np.ndarray) -> np.ndarray:
    """The mean target of rows ``[1, terms]``."""
    arrays, mean = fitted.arrays, np.empty(len(terms))
    for chunk in chunks(len(terms), terms.shape[1] ** 2):
        rows, order = complete_rows(terms[chunk], task[chunk], arrays.joint.predictors)
        mean[chunk[order]] = np.vecdot(rows.filled, arrays.mean[task[chunk[order]]])
    return mean


def normals(
    fitted: Fitted, terms: np.ndarray, task: np.ndarray, most: int | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Chunks of rows: their positions, and the target's mean and deviation (row x draw)."""
    coefficients, noise = fitted.draws(most)
    if most:  # A few draws would otherwise shift an interval away from its mean.
        coefficients = coefficients + (fitted.arrays.mean - coefficients.mean(axis=2))[..., None]
    for chunk in chunks(len(terms), coefficients[0].size):
        rows, order = complete_rows(terms[chunk], task[chunk], fitted.arrays.joint.predictors)
        patterns = rows.patterns
        variance = noise[patterns.task] ** 2
        for alike, places, _, covariance in rows.batches:
            slopes = coefficients[patterns.task[alike, None], places]
            variance[alike] += (slopes * (covariance @ slopes)).sum(axis=1)
        mean = times_by(patterns.task[patterns.owner], rows.filled, coefficients)
        yield chunk[order], mean, np.sqrt(variance)[patterns.owner]


def interval(fitted: Fitted, terms: np.ndarray, task: np.ndarray, prob: float) -> np.ndarray:
    """The mean, and the ends of the central interval, as three rows."""
    found, tail = np.empty((3, len(terms))), (1 - prob) / 2
    for rows, mean, deviation in normals(fitted, terms, task, _INTERVAL_DRAWS):
        centre = mean.mean(axis=1)
        mean -= centre[:, None]
        lower, upper = (sign * quantile(sign * mean, deviation, tail) for sign in (1, -1))
        found[:, rows] = centre, centre + lower, centre + upper
    return found


def quantile(mean: np.ndarray, deviation: np.ndarray, tail: float) -> np.ndarray:
    """Of each row's equal mixture of normals, by Newton's method inside a shrinking bracket."""
    score = special.ndtri(tail)
    ends = mean + score * deviation
    low, high = ends.min(axis=1), ends.max(axis=1)
    width = np.sqrt(mean.var(axis=1) + (deviation**2).mean(axis=1))
    guess, active = (mean.mean(axis=1) + score * width).clip(low, high), np.arange(len(mean))
    for _ in range(60):
        here = guess[active]
        z = (here[:, None] - mean[active]) / deviation[active]
        # On the probit scale the distribution function is nearly straight.
        probit = special.ndtri(special.ndtr(z).mean(axis=1))
        low[active] = np.where(probit < score, here, low[active])
        high[active] = np.where(probit < score, high[active], here)
        with np.errstate(all="ignore"):
            slope = (np.exp((probit[:, None] ** 2 - z**2) / 2) / deviation[active]).mean(axis=1)
            moved = here + (score - probit) / slope
        inside = (low[active] <= moved) & (moved <= high[active])
        guess[active] = np.where(inside, moved, (low + high)[active] / 2)
        active = active[np.abs(guess[active] - here) > 1e-4 * width[active]]
        if not len(active):
            break
    return guess


def simulate(
    fitted: Fitted, terms: np.ndarray, task: np.ndarray, rng: np.random.Generator
) -> xr.Dataset:
    """A target ``y`` for each row and posterior draw."""
    values = np.empty((fitted.idata["posterior"]["noise"].size, len(terms)))
    for rows, mean, deviation in normals(fitted, terms, task):
        values[:, rows] = rng.normal(mean, deviation).T
    return _by_draw(fitted, values, task)


def log_likelihood(fitted: Fitted) -> xr.Dataset:
    """Of each checked row's target, with its gaps integrated out."""
    checked, task = fitted.arrays.rows, fitted.arrays.task
    values = np.empty((fitted.idata["posterior"]["noise"].size, len(task)), np.float32)
    for rows, mean, deviation in normals(fitted, checked[:, :-1], task):
        z = (checked[rows, -1:] - mean) / deviation
        values[:, rows] = (-(z**2) / 2 - np.log(deviation * np.sqrt(2 * np.pi))).T
    return _by_draw(fitted, values, task)


def row_coords(fitted: Fitted, task: np.ndarray) -> dict[str, object]:
    """The rows' numbers, and each one's task as ``task_name``."""
    return {"row": np.arange(len(task)), "task_name": ("row", np.array(fitted.tasks)[task])}


def _by_draw(fitted: Fitted, values: np.ndarray, task: np.ndarray) -> xr.Dataset:
    like = fitted.idata["posterior"]["noise"]
    y = (("chain", "draw", "row"), values.reshape(*like.shape, len(task)))
    return xr.Dataset({"y": y}, {**like.coords, **row_coords(fitted, task)})
