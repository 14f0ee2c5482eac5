"""From a table's values to a design matrix: standardised numbers, indicators and curves."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from scipy.interpolate import CubicSpline

from bayes_transfer.data.columns import FEWEST_ROWS, Schema
from bayes_transfer.regression.design.gaps import Joint, Patterns, complete_rows

# A number with fewer distinct values than this gets no spline.
_MIN_DISTINCT = 6
_GAUSSIAN_ROWS = 20_000


@dataclass(frozen=True)
class Encoding:
    """The design is ``[1, straight columns, curves]``, in which all but the first are *terms*.

    A number, or a factor with two levels, gives one standardised column. Any other factor gives a
    centred indicator for each level, so that none is privileged as the reference.

    Attributes
    ----------
    source, level : per straight column, its predictor and the level that it indicates, or -1
    centre, scale : per straight column
    curves : by the position of a straight column, its knots beside each curve's values at them
    mean, precision : of the terms, from which gaps are filled
    """

    source: np.ndarray
    level: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    curves: dict[str, np.ndarray]
    mean: np.ndarray
    precision: np.ndarray

    @classmethod
    def learn(cls, values: np.ndarray, schema: Schema) -> Encoding:
        """The straight columns of predictors that are all `informative`. See `with_gaps`."""
        pairs = [
            (j, level)
            for j, levels in enumerate(schema.levels)
            for level in (range(len(levels)) if levels and len(levels) > 2 else [-1])
        ]
        source, level = np.array(pairs).T
        raw = _indicators(values, source, level)
        scale = np.where(level < 0, np.nanstd(raw, axis=0), 1.0)
        return cls(source, level, np.nanmean(raw, axis=0), scale, {}, np.zeros(0), np.zeros((0, 0)))

    def with_curves(
        self, values: np.ndarray, predictors: Collection[int] | None = None
    ) -> Encoding:
        """Add splines for these predictors, by default all, where they have enough values."""
        straight, curves = self._straight(values), {}
        for column in np.flatnonzero(self.level < 0):
            wanted = predictors is None or self.source[column] in predictors
            if wanted and (table := spline_table(straight[:, column])) is not None:
                curves[str(column)] = table
        return replace(self, curves=curves)

    def with_gaps(self, values: np.ndarray) -> Encoding:
        """Learn how the terms go together, which `design` needs to fill gaps."""
        terms = self.terms(values[:: -(-len(values) // _GAUSSIAN_ROWS)])
        patterns = Patterns.of(np.c_[np.ones(len(terms)), terms], np.zeros(len(terms), int))
        return self.with_moments(Joint.fit(patterns, 1).moments[0])

    def with_moments(self, moments: np.ndarray) -> Encoding:
        return replace(self, mean=moments[0, 1:], precision=np.linalg.inv(moments)[1:, 1:])

    @property
    def moments(self) -> np.ndarray:
        """``E[z z']``, for ``z = [1, terms]``."""
        mean = np.r_[1, self.mean]
        return np.outer(mean, mean) + np.pad(np.linalg.inv(self.precision), (1, 0))

    @property
    def owner(self) -> np.ndarray:
        """The predictor of each term."""
        bent = [self.source[column] for column, table in self._tables() for _ in table.T[1:]]
        return np.r_[self.source, bent].astype(int)

    def without_first_levels(self) -> Encoding:
        """Make each factor's first level the reference, so that slopes are identified."""
        kept = self.level != 0
        parts = {name: getattr(self, name)[kept] for name in ("source", "level", "centre", "scale")}
        return replace(self, **parts)

    def names(self, schema: Schema) -> list[str]:
        """The name of each term: ``age``, ``sex[male]``, ``age[curve 1]``."""
        straight = [
            f"{schema.names[j]}[{levels[level]}]"
            if (levels := schema.levels[j])
            else schema.names[j]
            for j, level in zip(self.source, self.level, strict=True)
        ]
        bent = [
            f"{straight[column]}[curve {i}]"
            for column, table in self._tables()
            for i in range(1, table.shape[1])
        ]
        return [*map(str, straight), *bent]

    def terms(self, values: np.ndarray) -> np.ndarray:
        """Row x term, with NaN wherever the predictor is missing."""
        straight = self._straight(values)
        bent = [spline(table, straight[:, column]) for column, table in self._tables()]
        return np.hstack([straight, *bent])

    def design(self, terms: np.ndarray) -> np.ndarray:
        """A column of ones beside the terms, with their gaps filled."""
        design = np.c_[np.ones(len(terms)), terms]
        if np.isnan(terms).any():
            completion, order = complete_rows(design, np.zeros(len(terms), int), self.moments[None])
            design[order] = completion.filled
        return design

    def _straight(self, values: np.ndarray) -> np.ndarray:
        return (_indicators(values, self.source, self.level) - self.centre) / self.scale

    def _tables(self) -> list[tuple[int, np.ndarray]]:
        return [(column, self.curves[str(column)]) for column in sorted(map(int, self.curves))]


def informative(values: np.ndarray) -> np.ndarray:
    """Which columns vary by more than rounding."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    return high - low > 1e-13 * np.maximum(np.abs(low), np.abs(high))


def quantiles(x: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """One that is the value of fewer than five rows is rounded, by up to 1/8 of the nearest gap."""
    found = np.quantile(x, levels, method="nearest")
    gaps = np.abs(found[:, None] - np.r_[found, np.median(x)])
    steps = 2 ** np.floor(np.log2(np.where(gaps > 0, gaps, np.ptp(x) or 1).min(axis=1) / 4))
    shared = np.array([np.count_nonzero(x == value) for value in found]) >= FEWEST_ROWS
    return np.where(shared, found, (np.floor(found / steps) + 0.5) * steps)


def _indicators(values: np.ndarray, source: np.ndarray, level: np.ndarray) -> np.ndarray:
    raw = values[:, source]
    return np.where((level < 0) | np.isnan(raw), raw, raw == level) if level.max() >= 0 else raw


def spline_table(x: np.ndarray) -> np.ndarray | None:
    """Natural cubic splines that are uncorrelated with each other and with a straight line.

    They come in order of wiggliness, with standard deviations 1/2, 1/3, ..., so that one prior
    scale for all coefficients prefers smooth curves.
    """
    x = x[~np.isnan(x)]
    tail = np.clip(5 / len(x), 0.001, 0.01)
    count = 5 if len(x) < 500 else 6 if len(x) < 2500 else 8
    spacing = (1 - np.cos(np.linspace(0, np.pi, count))) / 2
    knots = np.unique(quantiles(x, np.clip(spacing, tail, 1 - tail)))
    x = np.clip(x, knots[0], knots[-1])
    if len(knots) < 3 or len(np.unique(x)) < max(_MIN_DISTINCT, len(knots)):
        return None
    polynomials = np.polynomial.legendre.legvander(np.linspace(-1, 1, len(knots)), len(knots) - 1)
    polynomials[:, 1] = knots
    triangle = np.linalg.qr(spline(np.c_[knots, polynomials], x) / np.sqrt(len(x)), mode="r")
    if np.abs(triangle.diagonal()).min() < 1e-6:
        return None
    orthonormal = polynomials @ np.linalg.inv(triangle) * np.sign(triangle.diagonal())
    return np.c_[knots, orthonormal[:, 2:] / np.arange(2, len(knots))]


def spline(table: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Beyond the outer knots a curve stays level, and only the straight term goes on."""
    knots = table[:, 0]
    return CubicSpline(knots, table[:, 1:], bc_type="natural")(np.clip(x, knots[0], knots[-1]))
