"""From two columns to the standardised rows, with ties broken, that every method works on."""

import numpy as np
import pandas as pd

from bayes_transfer.data.columns import numbers
from bayes_transfer.data.pairing import paired
from bayes_transfer.data.tables.suspects import plausible
from bayes_transfer.regression.design.encoding import informative
from bayes_transfer.runtime.notices import warn
from bayes_transfer.runtime.types import ColumnLike

LEAST_ROWS = 20
# Larger samples are thinned. The calibration saw none, and in them any misfit looks decisive.
MOST_ROWS = 3000
# Ties are jittered over at least this many standard deviations, so that their density is bounded.
_LEAST_CELL = 0.02
# Standardised values are rounded to float32's precision, which removes the trace of their units.
_GRID = 2.0**-24


def read_pair(
    x: ColumnLike, y: ColumnLike, names: tuple[str, str], screen: bool = False
) -> np.ndarray:
    """The complete rows, as (2, row). ``screen`` leaves out rows of sums and coded values too."""
    y = paired(y, x, "y")
    columns = [_column(values, name) for values, name in zip((x, y), names, strict=True)]
    if len(columns[0]) != len(columns[1]):
        raise ValueError(
            f"{names[0]} has {len(columns[0]):,} values and {names[1]} has {len(columns[1]):,}. "
            "Give one of each per row."
        )
    pair = np.array(columns)
    if screen and pair.size:
        rows = x.index if isinstance(x, pd.Series) else None
        pair = plausible(pd.DataFrame(pair.T, rows, names)).to_numpy().T
    complete = ~np.isnan(pair).any(axis=0)
    if complete.sum() < LEAST_ROWS:
        raise ValueError(
            f"Only {complete.sum()} row(s) have both values, and a direction needs at least "
            f"{LEAST_ROWS}. Collect more: it often takes hundreds."
        )
    if not complete.all():
        warn(f"{(~complete).sum():,} row(s) lack a value, and are left out.")
    pair = pair[:, complete]
    if not (varies := informative(pair.T)).all():
        raise ValueError(
            f"{names[varies.argmin()]} has the same value in every row, so it shows neither a "
            "cause nor an effect. Pass two things that vary."
        )
    return pair


def prepare(pair: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, bool]:
    """A canonical form of the pair, whatever its units and the order of its rows or variables.

    Also gives whether the two changed places.
    """
    pair = np.array([_canonical(values) for values in pair])
    first, second = (np.sort(values).tolist() for values in pair)
    if first == second:
        first, second = (rows[1, np.lexsort(rows[::-1])].tolist() for rows in (pair, pair[::-1]))
    if swapped := second < first:
        pair = pair[::-1]
    pair = pair[:, np.lexsort(pair)[rng.permutation(pair.shape[1])[:MOST_ROWS]]]
    return np.array([standardised(_untied(values, rng)) for values in pair]), swapped


def standardised(values: np.ndarray) -> np.ndarray:
    """Mean 0 and standard deviation 1 along the last axis. A constant becomes zero."""
    centred = values - values.mean(axis=-1, keepdims=True)
    scale = centred.std(axis=-1, keepdims=True)
    return centred / np.where(scale > 0, scale, 1)


def _column(values: ColumnLike, name: str) -> np.ndarray:
    if not isinstance(values, pd.Series):
        values = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
        if values.ndim == 0 or values.shape[1:] not in ((), (1,)):
            raise ValueError(
                f"{name} must be one column of numbers; got shape {values.shape}. For images or "
                "words, pass a proxy, such as proxy=bt.causal.Patches()."
            )
        values = pd.Series(values.ravel())
    return numbers(values, name)


def _canonical(values: np.ndarray) -> np.ndarray:
    """The values standardised and rounded, with their sign chosen to skew them to the right."""
    order = np.argsort(values)
    scaled = np.empty(len(values))
    scaled[order] = standardised(values[order] / np.abs(values).max())
    sign = -1 if np.mean(scaled[order] ** 3) < -1e-9 else 1
    return np.round(sign * scaled / _GRID) * _GRID


def _untied(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Jitter tied values uniformly over the interval that they were presumably rounded from."""
    levels, level, counts = np.unique(values, return_inverse=True, return_counts=True)
    gaps = np.diff(levels) if len(levels) > 1 else np.ones(1)
    cell = np.maximum(np.minimum(np.r_[gaps[0], gaps], np.r_[gaps, gaps[-1]]), _LEAST_CELL)
    width = (cell[: len(levels)] * (counts > 1))[level]
    return values + width * rng.uniform(-0.5, 0.5, len(values))
