"""Descriptions of a table that predictions need, in a form that gives no row away.

A file without rows must predict as the live fit does. So the live fit uses these forms too.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayes_transfer.data.columns import FEWEST_ROWS, Schema
from bayes_transfer.data.tables.moments import sum_by
from bayes_transfer.regression.design.encoding import Encoding, informative
from bayes_transfer.regression.design.gaps import prior_rows, typical_weights


def too_few(count: np.ndarray) -> np.ndarray:
    """Whether there are rows, but not enough of them to be described."""
    return (count > 0) & (count < FEWEST_ROWS)


def rounded(values: np.ndarray, step: float | np.ndarray) -> np.ndarray:
    return np.round(values / step) * step


def rounded_distance(distance: np.ndarray) -> np.ndarray:
    """Round to a power of the fourth root of two, which moves a number by at most 9%."""
    return np.sign(distance) * 2 ** rounded(np.log2(np.abs(distance) + 1e-300), 1 / 4)


def usable(values: np.ndarray) -> np.ndarray:
    """Which columns vary, and have enough values for their mean and deviation to be kept."""
    return informative(values) & ((~np.isnan(values)).sum(axis=0) >= min(FEWEST_ROWS, len(values)))


def with_rounded_ranges(schema: Schema, measured: np.ndarray) -> Schema:
    """A range's ends are single rows' values. They are rounded to 8% to 20% of its width.

    ``measured`` is each column's number of values. One with too few keeps no range.
    """
    details = {}
    for name, facts, count in zip(schema.names, schema.details, measured, strict=True):
        if (ends := facts.get("range")) is None or facts.get("rounded"):
            continue
        if (most := (ends[1] - ends[0]) / 5) > 0:
            steps = np.array([1, 2, 5]) * 10 ** np.floor(np.log10(most))
            ends = rounded(np.array(ends), steps[steps <= most].max(initial=steps[0])).tolist()
        details[name] = {"range": None if count < FEWEST_ROWS else ends, "rounded": True}
    return schema.with_details(details)


def with_rare_values_rounded(values: np.ndarray) -> np.ndarray:
    """Where all but a few rows of a column share one value, its mean would give the others away.

    Their distance from that value is rounded to one digit, which leaves a 0 and a 1 as they are.
    """
    if not len(spiked := np.flatnonzero(too_few(unusual_rows(values)))):
        return values
    values = values.copy()
    for column in (values[:, j] for j in spiked):
        usual = np.nanmedian(column)
        rare = np.abs(column - usual) > 0
        column[rare] = usual + np.array([float(f"{x:.0e}") for x in column[rare] - usual])
    return values


def unusual_rows(values: np.ndarray) -> np.ndarray:
    """For each column, how many values differ from the median, or all if there are too few."""
    ordered, measured = np.sort(values, axis=0), (~np.isnan(values)).sum(axis=0)
    if not len(values):
        return measured
    median = ordered[measured // 2, np.arange(values.shape[1])]
    return np.where(too_few(measured), measured, (np.abs(values - median) > 0).sum(axis=0))


@dataclass(frozen=True)
class SiteMoments:
    """Each site's Gaussian for the terms, and how many rows stand behind its parts.

    Attributes
    ----------
    moments : each site's ``E[z z']``, for ``z = [1, terms]``
    sizes : each site's rows, or its individuals if they were measured repeatedly
    varying : site x predictor, the rows that a number's moments rest on, as `unusual_rows` counts
    levels : by predictor with levels or two values, each one's rows at each site
    """

    encoding: Encoding
    moments: np.ndarray
    sizes: np.ndarray
    varying: np.ndarray
    levels: dict[int, np.ndarray]

    @classmethod
    def of(
        cls,
        encoding: Encoding,
        schema: Schema,
        moments: np.ndarray,
        sizes: np.ndarray,
        measured: np.ndarray,
        unusual: np.ndarray,
    ) -> SiteMoments:
        """``measured`` and ``unusual`` count rows by site and predictor. Ranges are exact."""
        means = encoding.centre + encoding.scale * moments[:, 0, 1 : 1 + len(encoding.source)]
        levels = {}
        for j, (names, facts) in enumerate(zip(schema.levels, schema.details, strict=True)):
            if names or ("balance" in facts and facts.get("range")):
                low, high = (0, 1) if names else facts["range"]
                shares = (means[:, encoding.source == j] - low) / (high - low)
                shares = np.c_[1 - shares.sum(axis=1), shares][:, -len(names or "01") :]
                levels[j] = np.round(shares.clip(0) * measured[:, j, None])
        factor = np.array([bool(names) for names in schema.levels])
        return cls(encoding, moments, sizes, np.where(factor, measured, unusual), levels)

    def pooled(self, unit: np.ndarray) -> SiteMoments:
        """Pool the sites of each ``unit``, and leave out those of unit -1."""

        def total(values: np.ndarray) -> np.ndarray:
            return sum_by(unit[unit >= 0], values[unit >= 0], unit.max() + 1)

        weights = typical_weights(self.sizes)[:, None, None]
        levels = {j: total(counts) for j, counts in self.levels.items()}
        moments = total(weights * self.moments) / total(weights)
        return SiteMoments(self.encoding, moments, total(self.sizes), total(self.varying), levels)

    @property
    def as_one(self) -> SiteMoments:
        return self.pooled(np.zeros(len(self.sizes), int))

    @property
    def exposes_rows(self) -> bool:
        """Whether a site, or a predictor or a level at a site, has too few rows."""
        return bool(too_few(self.sizes).any() or self._thin.any())

    def shareable(self, by_site: bool) -> np.ndarray:
        """The moments of each site and of a new one, from which no row's values can be solved.

        What rests on too few rows is taken from the other sites, and a small site counts as a new
        one. The rest is rounded, so that no difference from a total of the whole table isolates a
        row. Unless ``by_site``, all sites get a new one's.
        """
        small = self.sizes < FEWEST_ROWS
        own = ~small & by_site
        unit = np.where(own, np.cumsum(own) - 1, own.sum())
        if self.sizes[small].sum() < FEWEST_ROWS and not small.all():
            unit[small] = -1
        units = self.pooled(unit)
        weights = np.bincount(unit[unit >= 0], typical_weights(self.sizes)[unit >= 0])
        moments = _coarsened(units._borrowed(weights), units.sizes, weights)
        new = np.average(moments, axis=0, weights=weights)
        return np.r_[np.where(own[:, None, None], moments[unit], new), new[None]]

    @cached_property
    def _rare(self) -> dict[int, np.ndarray]:
        return {j: too_few(n) | too_few(n.sum(axis=0)) for j, n in self.levels.items()}

    @cached_property
    def _thin(self) -> np.ndarray:
        """Site x predictor: whether it has too few values, or a level with too few rows."""
        thin = too_few(self.varying) | too_few(self.varying.sum(axis=0))
        for j, rare in self._rare.items():
            thin[:, j] |= rare.any(axis=1)
        return thin

    def _visible(self, site: int) -> np.ndarray:
        """The linear functions of ``z`` that enough rows stand behind, as the rows of a matrix.

        A rare level cannot be told from the commonest one by them.
        """
        owner, thin = np.r_[-1, self.encoding.owner], np.flatnonzero(self._thin[site])
        identity, rare = np.eye(len(owner)), self._rare
        parts = [identity[~np.isin(owner, thin)]]
        for j in rare.keys() & thin:
            if (counts := self.levels[j][site]).sum() >= FEWEST_ROWS and len(counts) > 2:
                own = identity[owner == j]
                indicators = np.r_[-own.sum(axis=0, keepdims=True), own][-len(counts) :]
                commonest = np.arange(len(counts)) == counts.argmax()
                parts.append(indicators[~rare[j][site] & ~commonest])
        return np.concatenate(parts)

    def _borrowed(self, weights: np.ndarray) -> np.ndarray:
        """Replace moments of too few rows by the other sites', or else by independence."""
        owner, thin, moments = np.r_[-1, self.encoding.owner], self._thin, self.moments.copy()
        everywhere = self.as_one._visible(0)
        for site in np.flatnonzero(thin.any(axis=1)).tolist():
            donors = weights * ~thin[:, thin[site]].any(axis=1)
            others = np.average(self.moments, axis=0, weights=donors if donors.any() else weights)
            independent = np.where(owner[:, None] == owner, others, np.outer(others[0], others[0]))
            others = _completed(others, everywhere, independent)
            moments[site] = _completed(self.moments[site], self._visible(site), others)
        return moments


def _completed(own: np.ndarray, visible: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The Gaussian that is ``own`` in the ``visible`` functions, and ``other`` given those."""
    regression = np.linalg.solve(visible @ other @ visible.T, visible @ other).T @ visible
    return other + regression @ (own - other) @ regression.T


def _coarsened(moments: np.ndarray, sizes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Round means and roots of covariances, in a basis where the average covariance is white.

    The sites' totals together are then off by as much as a few rows would move them. Large sites
    bear most of that, and a small one's total is rounded to half a row. So the error is of order
    1 / n, against a sampling error of order 1 / sqrt(n). The basis keeps nearly collinear terms
    so, and the roots keep the covariances positive.
    """
    means = moments[:, 0, 1:]
    covariances = moments[:, 1:, 1:] - means[:, :, None] * means[:, None]
    average, width = np.average(covariances, axis=0, weights=weights), means.shape[1]
    logs = np.log(average.diagonal())
    stretch = np.exp((rounded(logs, FEWEST_ROWS / sizes.sum()) - logs) / 2)
    basis = _root(average * np.outer(stretch, stretch))
    white, identity = np.linalg.inv(basis), np.eye(width)
    rows = np.maximum(FEWEST_ROWS * sizes / np.linalg.norm(sizes), 1 / 2)
    means = rounded(means @ white, (rows / sizes)[:, None]) @ basis
    steps = (rows / 2 / (sizes + prior_rows(width)))[:, None, None]
    roots = (identity + rounded(_root(white @ covariances @ white) - identity, steps)) @ basis
    means = np.c_[np.ones(len(means)), means]
    return means[:, :, None] * means[:, None] + np.pad(roots.mT @ roots, [(0, 0), (1, 0), (1, 0)])


def _root(matrices: np.ndarray) -> np.ndarray:
    """The symmetric square roots."""
    values, vectors = np.linalg.eigh(matrices)
    return vectors * np.sqrt(values.clip(1e-12))[..., None, :] @ vectors.mT
