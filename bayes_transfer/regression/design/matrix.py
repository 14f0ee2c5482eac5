"""From rows to a design matrix, with each missing value replaced by its distribution."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from bayes_transfer.data.columns import FEWEST_ROWS
from bayes_transfer.regression.design.disclosure import SiteMoments, with_rare_values_rounded
from bayes_transfer.regression.design.gaps import Joint, Patterns, complete_rows, typical_weights
from bayes_transfer.regression.design.observations import Observations
from bayes_transfer.regression.design.terms import ERROR, FAR, MEAN, Terms

_ROWS_WITH_GAPS = 20_000


@dataclass(frozen=True)
class Gaps:
    """The covariance C of each row's missing terms, given its other terms.

    Rows of one site with the same terms missing share a *pattern*. Each of ``entries`` is a pattern
    and two columns, whose covariance is in ``covariance``.
    """

    pattern: np.ndarray
    pattern_site: np.ndarray
    entries: np.ndarray
    covariance: np.ndarray

    def __bool__(self) -> bool:
        return len(self.covariance) > 0

    def variance(self, products: np.ndarray) -> np.ndarray:
        """``E[b' C b]`` for each row, given each site's ``E[b b']``."""
        pattern, first, second = self.entries.T
        parts = self.covariance * products[self.pattern_site[pattern], first, second]
        return np.bincount(pattern, parts, len(self.pattern_site))[self.pattern]

    def times(self, coefficients: np.ndarray) -> np.ndarray:
        """``C b`` for each row, given each site's ``b``."""
        (pattern, first, second), width = self.entries.T, coefficients.shape[1]
        parts = self.covariance * coefficients[self.pattern_site[pattern], second]
        total = np.bincount(pattern * width + first, parts, len(self.pattern_site) * width)
        return total.reshape(-1, width)[self.pattern]

    def drawn_variance(self, coefficients: np.ndarray) -> np.ndarray:
        """``b' C b`` (row x draw), given draws of ``b`` (site x column x draw)."""
        (pattern, first, second), (sites, width, draws) = self.entries.T, coefficients.shape
        flat, start = coefficients.reshape(-1, draws), self.pattern_site * width
        cells, cell = np.unique(pattern * width + first, return_inverse=True)
        places, shape = (cell, start[pattern] + second), (len(cells), sites * width)
        parts = sparse.csr_array((self.covariance, places), shape) @ flat
        parts *= flat[start[cells // width] + cells % width]
        places, shape = (cells // width, np.arange(len(cells))), (len(start), len(cells))
        return (sparse.csr_array((np.ones(len(cells)), places), shape) @ parts)[self.pattern]


@dataclass(frozen=True)
class Batch:
    """``rows`` as a design ``x`` of some columns, with expectations in its gaps."""

    rows: Observations
    x: np.ndarray
    gaps: Gaps

    @cached_property
    def sites(self) -> list[tuple[int, np.ndarray | slice]]:
        """Each site that occurs, with the index of its rows."""
        site = self.rows.site
        found, starts, counts = np.unique(site, return_index=True, return_counts=True)
        if (np.diff(site) < 0).any():
            return [(k, np.flatnonzero(site == k)) for k in found]
        return [(k, slice(i, i + n)) for k, i, n in zip(found, starts, counts, strict=True)]

    def times(self, by_site: np.ndarray, x: np.ndarray | None = None) -> np.ndarray:
        """Each row of the design, or of ``x``, times its site's matrix."""
        x = self.x if x is None else x
        product = np.empty((len(x), *by_site.shape[2:]))
        for k, rows in self.sites:
            product[rows] = x[rows] @ by_site[k]
        return product


@dataclass(frozen=True)
class Design:
    """``joint`` is a Gaussian for the main terms at each site, and last at a new one.

    If it is exact, it serves the training rows only, and a ``shareable`` one serves all others.
    """

    terms: Terms
    joint: Joint
    shareable: Joint | None = None

    @classmethod
    def learn(cls, terms: Terms, rows: Observations, sites: int) -> Design:
        """The target takes part, since whether a value is missing may depend on it."""
        if np.isnan(rows.values[:, terms.kept]).any():
            rows = rows.thinned(_ROWS_WITH_GAPS)
        target = (rows.target - np.nanmean(rows.target)) / (np.nanstd(rows.target) or 1)
        main = terms.encoding.terms(with_rare_values_rounded(rows.values[:, terms.kept]))
        main[:, np.isnan(main).all(axis=0)] = 0
        columns = np.c_[np.ones(len(rows)), main, target.clip(-6, 6)]
        joint = Joint.fit(Patterns.of(columns, rows.site), sites)
        counts = np.bincount(rows.site, minlength=sites)
        moments, variance = joint.moments[:, :-1, :-1], joint.mean_variance[:, :-1]
        new = np.average(moments, axis=0, weights=typical_weights(counts))
        return cls(terms, Joint(np.r_[moments, new[None]], np.pad(variance, [(0, 1), (0, 0)])))

    def with_shareable(self, moments: SiteMoments, by_site: bool) -> Design:
        """A site that gets a new one's Gaussian has the doubt about its mean in that already."""
        own = np.r_[moments.sizes >= FEWEST_ROWS, False] & by_site
        variance = self.joint.mean_variance * own[:, None]
        return replace(self, shareable=Joint(moments.shareable(by_site), variance))

    @property
    def for_new_rows(self) -> Design:
        terms = replace(self.terms, far=self.terms.far.shareable)
        return Design(terms, self.shareable or self.joint)

    @property
    def sites(self) -> int:
        return len(self.joint.moments) - 1

    def batch(self, rows: Observations, columns: np.ndarray | None = None) -> Batch:
        """Gaps are filled from the chosen ``columns`` alone.

        An interaction with a missing predictor is taken to be independent of the rest of its row.
        """
        return self.completed(rows, self.terms.design(rows.values), columns)

    def completed(self, rows: Observations, x: np.ndarray, columns: np.ndarray | None) -> Batch:
        """`batch`, given the rows' whole design, which it overwrites."""
        terms = self.terms
        columns = np.arange(x.shape[1]) if columns is None else columns
        x, kinds = x if len(columns) == x.shape[1] else x[:, columns], terms.block[columns]
        if FAR in kinds and len(x):
            x[:, kinds == FAR] = rows.far[:, np.isin(np.flatnonzero(terms.block == FAR), columns)]
        x[:, kinds < FAR] = 0
        batch = self._filled(rows, x, columns)
        if MEAN in kinds:
            main = batch.x[:, : terms.n_main]
            batch.x[:, kinds == MEAN] = terms.means.values(main, rows.site, self.joint.moments)
        if ERROR in kinds and self.shareable is not None:
            seen = rows.site[:, None] < self.sites
            batch.x[:, kinds == ERROR] = batch.x[:, : len(terms.errors)] @ terms.errors * seen
        return batch

    def _filled(self, rows: Observations, x: np.ndarray, columns: np.ndarray) -> Batch:
        terms = self.terms
        pattern, missing = np.zeros(len(x), int), np.isnan(x)
        if not missing.any():
            none = np.zeros((0, 3), int)
            return Batch(rows, x, Gaps(pattern, np.zeros(1, int), none, np.zeros(0)))
        main = columns[columns < terms.n_main]
        present, site = np.unique(rows.site, return_inverse=True)
        moments = self.joint.moments[np.ix_(present, main, main)]
        completion, order = complete_rows(x[:, : len(main)], site, moments)
        x[order, : len(main)], pattern[order] = completion.filled, completion.patterns.owner
        example = np.unique(pattern, return_index=True)[1]
        which, joint = np.nonzero(missing[example, len(main) :])
        entries = [np.c_[which, joint + len(main), joint + len(main)]]
        values = [terms.variance[columns[joint + len(main)] - terms.n_main]]
        for patterns, _, (_, *cells), covariance in completion.blocks:
            index = np.broadcast_arrays(patterns[:, None, None], *cells)
            entries.append(np.stack(index, axis=-1).reshape(-1, 3))
            values.append(covariance.ravel())
        gaps = Gaps(pattern, rows.site[example], np.concatenate(entries), np.concatenate(values))
        return Batch(rows, np.nan_to_num(x, copy=False), gaps)
