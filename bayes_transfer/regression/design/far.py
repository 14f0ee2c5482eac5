"""Far values of a predictor: typing errors, codes such as 0 or 999, and real extremes.

They keep their leverage only if their outcomes lie on the line through the other rows. Otherwise
the value counts as missing, and its rows get a level of their own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import stats

from bayes_transfer.data.columns import FEWEST_ROWS, Schema
from bayes_transfer.data.tables.moments import within
from bayes_transfer.regression.design.encoding import Encoding
from bayes_transfer.regression.design.observations import Observations

# In standard deviations of the other values: the gap that sets values apart, and how far from
# their mean such values must lie, unless they are a spike.
_GAP, _DISTANCE = 0.75, 5.0
# The prior log odds that far values lie on the line. Those that continue a long tail probably do.
_IN_TAIL, _APART = 3.0, -1.0
# `bounded` follows a line beyond its values by about this many times their range.
_FURTHEST = 10
_LEAST_ROWS, _MOST_RARE_LEVELS = 20, 30


@dataclass(frozen=True)
class FarValues:
    """Clusters of far values that are not on their predictor's line.

    Attributes
    ----------
    predictor, low, high : each one's position in the schema, and an interval that holds it
    rare : whether it has too few rows to be shared, or to predict others from
    level : whether it has a level. A rare one whose outcomes are ordinary needs none.
    reach : for each predictor in the schema, the ends beyond which its line is not followed
    """

    predictor: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    low: np.ndarray = field(default_factory=lambda: np.zeros(0))
    high: np.ndarray = field(default_factory=lambda: np.zeros(0))
    rare: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    level: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    reach: np.ndarray = field(default_factory=lambda: np.zeros((2, 0)))

    @property
    def shareable(self) -> Self:
        """Leave out the rare values, which no new row is matched with."""
        low, high = np.where(self.rare, np.nan, [self.low, self.high])
        return replace(self, low=low, high=high)

    def bounded(self, values: np.ndarray) -> Self:
        """Stop following each line far beyond these values, where a log link would explode."""
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        width = 2.0 ** np.ceil(np.log2(np.where(high > low, high - low, np.nan)))
        low, high = np.floor(low / width) - _FURTHEST, np.ceil(high / width) + _FURTHEST
        reach = np.fmax(self.reach[0], low * width), np.fmin(self.reach[1], high * width)
        return replace(self, reach=np.array(reach))

    def with_level(self, predictor: int, value: float) -> Self:
        """Give the rows with this value a level of their own."""
        more = {"predictor": predictor, "low": value, "high": value, "rare": False, "level": True}
        return replace(self, **{k: np.append(getattr(self, k), x) for k, x in more.items()})

    def found(self, values: np.ndarray) -> np.ndarray:
        """Row x cluster."""
        own = values[:, self.predictor]
        return (self.low <= own) & (own <= self.high)

    def applied(self, rows: Observations) -> Observations:
        """Make far values missing, mark their levels, and hold other values within `reach`."""
        if not self.reach.size:
            return rows
        found, values = self.found(rows.values), rows.values.clip(*self.reach)
        row, cluster = np.nonzero(found)
        values[row, self.predictor[cluster]] = np.nan
        return replace(rows, values=values, far=found[:, self.level])

    def names(self, schema: Schema) -> list[str]:
        """The name of each cluster, such as ``chol = 0``."""
        names, clusters = [], zip(self.predictor, self.low, self.high, self.rare, strict=True)
        for i, (j, low, high, rare) in enumerate(clusters, 1):
            if levels := schema.levels[j]:
                value = f"[{(levels + schema.details[j]['added'])[int(low)]}]"
            else:
                value = f" = {low:.10g}" + f" to {high:.10g}" * bool(low < high)
            names.append(f"{schema.names[j]}{f', far value {i}' if rare else value}")
        return names


class Cluster(NamedTuple):
    """Far values that lie together, at these ``rows``.

    The other values' ends may be rounded to ``step``. New values within ``margin`` belong to it.
    """

    predictor: int
    rows: np.ndarray
    in_tail: bool
    step: float
    margin: float


def clusters(rows: Observations, schema: Schema) -> list[Cluster]:
    """Find the far values of each number that varies within sites, from its values alone."""
    found, starts = [], np.unique(rows.site, return_index=True)[1]
    varies = (np.fmax.reduceat(rows.values, starts) > np.fmin.reduceat(rows.values, starts)).any(0)
    for j in np.flatnonzero(varies & [levels is None for levels in schema.levels]).tolist():
        column = rows.values[:, j].copy()
        ends: dict[int, list[Cluster]] = {}
        # The upper end is looked at again once the lower's far values no longer widen the rest.
        for side in (1, -1, 1):
            if not ends.get(side) and (side not in ends or ends[-side]):
                ends[side] = [Cluster(j, *x) for x in _above(side * column, rows.site)]
            for cluster in ends[side]:
                column[cluster.rows] = np.nan
        found += ends[1] + ends[-1]
    return found


def without(values: np.ndarray, found: list[Cluster]) -> np.ndarray:
    """Replace the values of these clusters by NaN."""
    values = values.copy() if found else values
    for cluster in found:
        values[cluster.rows, cluster.predictor] = np.nan
    return values


def weigh(
    rows: Observations, schema: Schema, kept: np.ndarray, found: list[Cluster], classes: int
) -> FarValues:
    """Those of the clusters ``found`` whose outcomes are more probably off the line than on it."""
    short = ordinary = np.zeros(0, bool)
    if found := [cluster for cluster in found if cluster.predictor in kept]:
        on_line, usual, free, short = _evidence(rows, schema, kept, found, classes)
        prior = np.where([cluster.in_tail for cluster in found], _IN_TAIL, _APART)
        apart = np.flatnonzero(on_line + prior < np.logaddexp(usual, free) - np.log(2))
        found, short, ordinary = [found[i] for i in apart], short[apart], (usual > free)[apart]
    rest, ends = without(rows.values, found), []
    reach = np.tile([[-np.inf], [np.inf]], len(schema.names))
    for (j, places, _, step, margin), falls_short in zip(found, short, strict=True):
        values = rows.values[places, j]
        exact = len(places) < FEWEST_ROWS or not np.ptp(values)
        widened = _outwards(np.add.outer(values, [-margin, margin]), margin)
        ends.append((values.min(), values.max()) if exact else widened)
        if falls_short:
            side = int(values[0] > np.nanmedian(rest[:, j]))
            reach[side, j] = _outwards(rest[:, j], step)[side]
    rare = np.array([len(cluster.rows) < FEWEST_ROWS for cluster in found], bool)
    needed = rare & ~ordinary & (not classes)
    level = ~rare | (needed & (needed.cumsum() <= _MOST_RARE_LEVELS))
    low, high = np.reshape(ends, (-1, 2)).T
    return FarValues(np.array([c.predictor for c in found], int), low, high, rare, level, reach)


def _outwards(values: np.ndarray, step: float) -> tuple[float, float]:
    return np.floor(np.nanmin(values) / step) * step, np.ceil(np.nanmax(values) / step) * step


def _above(column: np.ndarray, site: np.ndarray) -> Iterator[tuple[np.ndarray, bool, float, float]]:
    """The clusters above the lowest gap that sets far values apart from the rest."""
    values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    if (total := counts.sum()) < _LEAST_ROWS or len(values) < 3:
        return
    # Entry i describes the values up to and including the i-th, and the gap above them.
    below, distinct, shifted = counts.cumsum()[:-1], np.arange(1, len(values)), values - values[0]
    mean = (counts * shifted).cumsum()[:-1] / below
    deviation = np.sqrt(((counts * shifted**2).cumsum()[:-1] / below - mean**2).clip(0))
    above, kinds, gaps = total - below, len(values) - distinct, np.diff(values)
    distance = (shifted[1:] - mean) / np.where(deviation > 0, deviation, np.inf)
    # A spike is zero or the commonest value beside a continuous scale, or is alone with its sign.
    commonest = np.maximum.accumulate(counts)[:-1]
    spike = (distinct >= 20) & ((above / kinds > commonest) | (values[1:] == 0))
    spike |= (values[:-1] <= 0) & (values[1:] > 0)
    spike &= (kinds <= 3) & (above >= FEWEST_ROWS)
    # Many values can be far only if they are few rows, and most rows only if they are very far.
    most = np.where(distance > 3 * _DISTANCE, total, total / 2)
    most = np.where(kinds > 3, max(total / 10, 3), most)
    apart = (gaps > _GAP * deviation) & (gaps * (distinct - 1) > 1.5 * shifted[:-1])
    apart &= (above <= most) & ((distance > _DISTANCE) | (spike & (above <= total / 3)))
    # What the line is drawn through must be more than one value and a few exceptions.
    apart &= below - commonest >= np.minimum(above, below / 2).clip(FEWEST_ROWS)
    for cut in np.flatnonzero(apart):
        outside = column > values[cut]
        # A site that lies elsewhere as a whole has its own intercept, and so no leverage.
        if not spike[cut] and not np.isin(site[column <= values[cut]], site[outside]).any():
            continue
        # Far values lie together if their gaps are small beside their distance.
        parted = gaps[cut + 1 :] > (shifted[cut + 1 : -1] - mean[cut]) / 3
        ends, in_tail = np.r_[cut, cut + 1 + np.flatnonzero(parted)], not spike[cut]
        for last, top in zip(ends, [*ends[1:], len(values) - 1], strict=True):
            # In a long tail, each value is less than three times as far out as the one before.
            in_tail &= shifted[last + 1] - mean[cut] < 3 * (shifted[last] - mean[cut])
            room = min(gaps[last], shifted[top] - mean[cut]) / 8 if top - last > 3 else 0
            step, margin = 2 ** np.floor(np.log2([deviation[cut] / 2, room or deviation[cut] / 8]))
            rows = np.flatnonzero((column > values[last]) & (column <= values[top]))
            yield rows, in_tail, step, margin
        return


def _evidence(
    rows: Observations, schema: Schema, kept: np.ndarray, found: list[Cluster], classes: int
) -> tuple[np.ndarray, ...]:
    """The log likelihood of each cluster's level under three hypotheses, by least squares.

    They are that it is on the line, that its outcomes are ordinary as under a mistake, and that it
    may be anywhere. The last result says whether it falls short of the line by more than half.
    """
    rest = without(rows.values, found)[:, kept]
    encoding = Encoding.learn(rest, schema.select(kept)).without_first_levels()
    own = np.searchsorted(encoding.source, np.searchsorted(kept, [c.predictor for c in found]))
    distance = np.array([rows.values[c.rows, c.predictor].mean() for c in found])
    distance = (distance - encoding.centre[own]) / encoding.scale[own]
    levels = np.zeros((len(rows), len(found)))
    for i, cluster in enumerate(found):
        levels[cluster.rows, i] = 1
    known = ~np.isnan(rows.target)
    y = (rows.target / rows.exposure)[known, None]
    y = 1.0 * (y == np.arange(1, classes)) if classes else y
    x = np.c_[np.nan_to_num(encoding.terms(rest)), levels][known]
    spare, scale = len(y) - x.shape[1] - len(np.unique(rows.site[known])), y.var(axis=0)
    bounds = np.array([y.min(axis=0), y.max(axis=0)]) - y.mean(axis=0)
    x, y = within(x, rows.site[known]), within(y, rows.site[known])
    inverse = np.linalg.inv(x.T @ x + 1e-6 * np.eye(x.shape[1]))
    fitted = inverse @ (x.T @ y)
    noise = ((y - x @ fitted) ** 2).sum(axis=0) / max(spare, 1) + 1e-10 * scale + 1e-300
    places, count = np.arange(-len(found), 0), levels.sum(axis=0)[:, None]
    level, line = fitted[places], fitted[own] * distance[:, None]
    error = inverse[places, places, None] * noise
    of_line = (distance**2 * inverse[own, own] - 2 * distance * inverse[own, places])[:, None]
    of_line = of_line * noise
    if len(np.unique(rows.target[known])) == 2 or classes:  # A probability's line flattens.
        line = line.clip(*bounds)
    # The noise in a long tail may grow with the mean.
    of_line = of_line + np.array([[c.in_tail] for c in found]) * (line / 4) ** 2

    def log_density(residual: np.ndarray, variance: np.ndarray) -> np.ndarray:
        return stats.t.logpdf(residual, 3 + count, scale=np.sqrt(variance)).sum(axis=1)

    return (
        log_density(level - line, np.maximum(error + of_line, 1e-6 * error)),
        log_density(level, error + fitted[own] ** 2 / count),
        log_density(level, error + line**2 + scale),
        (level * line).sum(axis=1) < (line**2).sum(axis=1) / 2,
    )
