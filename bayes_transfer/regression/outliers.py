"""Wild cells: single values that are so far from all others that they must be mistakes."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from bayes_transfer.data.tables.columns import Schema
from bayes_transfer.regression.design.observations import Observations

# A column has at most this many wild values at each end. More are part of its distribution.
MOST = 3
_LEAST_ROWS = 30


@dataclass(frozen=True)
class Screen:
    """What a fit sets aside.

    Attributes
    ----------
    low, high : for each predictor and then the target, the limits beyond which a value is wild
    positions : of the rows whose target is wild given their predictors
    """

    low: np.ndarray
    high: np.ndarray
    positions: np.ndarray

    @classmethod
    def of(cls, rows: Observations, schema: Schema, numeric_target: bool) -> Screen:
        numeric = [levels is None for levels in schema.levels] + [numeric_target]
        limits = np.tile([-np.inf, np.inf], (len(numeric), 1))
        for j in np.flatnonzero(numeric):
            column = rows.values[:, j] if j < len(schema.levels) else rows.target / rows.exposure
            limits[j] = -_limit(-column, rows.site), _limit(column, rows.site)
        return cls(limits[:, 0], limits[:, 1], np.zeros(0, int))

    def wild(self, rows: Observations) -> np.ndarray:
        """Row x [predictors, target]."""
        cells = np.c_[rows.values, rows.target / rows.exposure]
        wild = (cells < self.low) | (cells > self.high)
        wild[:, -1] |= np.isin(rows.position, self.positions)
        return wild

    def cleaned(self, rows: Observations) -> Observations:
        """With the wild values missing."""
        if not (wild := self.wild(rows)).any():
            return rows
        values = np.where(wild[:, :-1], np.nan, rows.values)
        return replace(rows, values=values, target=np.where(wild[:, -1], np.nan, rows.target))


def _limit(column: np.ndarray, site: np.ndarray) -> float:
    """Above what a column's values are wild, or infinity.

    The gap below a wild value exceeds the range of all the rest by half, and by much more if the
    rest takes few values. A skewed column has such gaps by nature, so there it must also stand
    out among the logarithms. A value that its whole site shares is no mistake.
    """
    values = np.sort(column[~np.isnan(column)])
    for count in range(min(MOST, len(values) // _LEAST_ROWS), 0, -1):
        rest, value = values[count:-count], values[-count]
        gap, extent = value - rest[-1], rest[-1] - rest[0]
        if not 0 < extent < gap / (1.5 if np.count_nonzero(np.diff(rest)) >= 10 else 5):
            continue
        if rest[0] >= 0 and np.log(value / rest[-1]) < 0.3 * np.log(rest[-1] / rest[rest > 0][0]):
            continue
        if (column[np.isin(site, site[column >= value])] < value).any():
            return float(value - gap / 2)
    return np.inf
