"""Tests that residuals have one distribution in every environment, for many fits at once.

Each test takes `Residuals`, the fits' weights and ``excess``: how much the fits' own sampling error
adds to the expected sum of squares between environments, in units of the noise variance. It returns
a statistic, which grows with the evidence against a fit, and a p-value.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy import special

from bayes_transfer.diagnostics.hypothesis_tests import compare_groups

type Outcomes = tuple[np.ndarray, np.ndarray]
type Test = Callable[[Residuals, np.ndarray, np.ndarray | float], Outcomes]

# Residuals are computed in blocks of sets by rows that fit in the processor's cache.
_BLOCK_ROWS = 512
_BLOCK_VALUES = 2**16


def f_ratio(means: np.ndarray, squares: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """One-way F ratios from group ``means`` (variable, group) and each one's sum of squares."""
    n, groups = counts.sum(), len(counts)
    between = np.square(means - (means @ counts / n)[:, None]) @ counts
    # The floor keeps a variable that is constant but for rounding at a ratio near zero.
    within = np.maximum(squares - np.square(means) @ counts, 1e-6 * squares)
    return between * (n - groups) / np.maximum(within * (groups - 1), 1e-200)


def f_pvalue(ratio: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The upper tail probability of `f_ratio` in groups of these sizes."""
    return special.fdtrc(len(counts) - 1, counts.sum() - len(counts), ratio)


def robust(residuals: Residuals, weights: np.ndarray, excess: np.ndarray | float) -> Outcomes:
    """Analyses of variance of the residuals and of their sizes, with Bonferroni's correction.

    Sizes are distances to the pooled mean. Under invariance they have one distribution in all
    environments whatever the noise, which Levene's distances to each environment's mean do not.
    """
    counts, means = residuals.counts, residuals.means(weights)
    means -= (means @ counts / counts.sum())[:, None]
    squares = residuals.squares(weights).sum(axis=1) + np.square(means) @ counts
    location = f_ratio(means, squares, counts) / (1 + excess / (len(counts) - 1))
    ratio = np.maximum(location, f_ratio(residuals.distances(weights, means), squares, counts))
    return ratio, np.minimum(2 * f_pvalue(ratio, counts), 1)


def levene(residuals: Residuals, weights: np.ndarray, excess: np.ndarray | float) -> Outcomes:
    """Levene's test of equal variances."""
    squares = residuals.squares(weights)
    distances = residuals.distances(weights, np.zeros_like(squares))
    ratio = f_ratio(distances, squares.sum(axis=1), residuals.counts)
    return ratio, f_pvalue(ratio, residuals.counts)


def hsic(residuals: Residuals, weights: np.ndarray, excess: np.ndarray | float) -> Outcomes:
    """The D-sample test of section 3.1.2.3."""
    found = np.array(
        [compare_groups(residuals.columns @ w[:, None], residuals.codes, None) for w in weights]
    )
    return found[:, 0], found[:, 1]


def gaussian(residuals: Residuals, weights: np.ndarray, excess: np.ndarray | float) -> Outcomes:
    """Welch's t test and the F test of each environment against the rest, as in ICP's method II.

    The Bonferroni factor is 2 (D - 1), as in causalicp.
    """
    n, means, squares = residuals.counts, residuals.means(weights), residuals.squares(weights)
    m = n.sum() - n
    means -= (means @ n / n.sum())[:, None]
    gaps = means * n.sum() / m
    total = squares.sum(axis=1) + np.square(means) @ n
    own = np.maximum(squares / (n - 1), 1e-100)
    rest = np.maximum((total[:, None] - squares - gaps**2 * n * m / n.sum()) / (m - 1), 1e-100)

    variance = own / n + rest / m
    degrees = variance**2 / ((own / n) ** 2 / (n - 1) + (rest / m) ** 2 / (m - 1))
    t = np.abs(gaps) / np.sqrt(variance)
    larger = own > rest
    ratio = np.where(larger, own / rest, rest / own)
    tail = special.fdtrc(np.where(larger, n, m) - 1, np.where(larger, m, n) - 1, ratio)
    smallest = 2 * np.minimum(special.stdtr(degrees, -t), np.minimum(tail, 1 - tail)).min(axis=1)
    z = np.maximum(t, np.log(ratio) / np.sqrt(2 / (n - 1) + 2 / (m - 1)))
    return z.max(axis=1), np.minimum(smallest * 2 * (len(n) - 1), 1)


TESTS: dict[str, Test] = {"robust": robust, "levene": levene, "hsic": hsic, "gaussian": gaussian}


class Residuals:
    """The residuals ``columns @ w`` for each row ``w`` of a ``weights`` matrix (set, column).

    Every summary is (set, environment). Means and squares come from each environment's QR factor
    and cost nothing per row; absolute values need a pass over the rows.
    """

    def __init__(self, columns: np.ndarray, codes: np.ndarray) -> None:
        self.columns, self.codes, self.counts = columns, codes, np.bincount(codes)
        parts = np.split(columns[np.argsort(codes, kind="stable")], self.counts.cumsum()[:-1])
        self.centres = np.array([part.mean(axis=0) for part in parts])
        self._factors = [np.linalg.qr(part - part.mean(axis=0)) for part in parts]

    def means(self, weights: np.ndarray) -> np.ndarray:
        return weights @ self.centres.T

    def squares(self, weights: np.ndarray) -> np.ndarray:
        """Sums of squares about each environment's own mean."""
        rotated = (weights @ root.T for _, root in self._factors)
        return np.column_stack([np.einsum("ij,ij->i", part, part) for part in rotated])

    def distances(self, weights: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Means of ``abs(residual - its environment's mean + offset)``.

        They are computed in an orthonormal basis, which avoids cancellation, so float32 keeps about
        six digits however well the fit explains the target.
        """
        totals = np.zeros(offsets.shape)
        for k, (_, root) in enumerate(self._factors):
            rotated = np.column_stack([weights @ root.T, offsets[:, k]]).astype(np.float32)
            for block in self._blocks[k]:
                ones, step = np.ones(block.shape[1], np.float32), _BLOCK_VALUES // block.shape[1]
                for start in range(0, len(rotated), step):
                    values = rotated[start : start + step] @ block
                    totals[start : start + step, k] += np.abs(values, out=values) @ ones
        return totals / self.counts

    @cached_property
    def _blocks(self) -> list[list[np.ndarray]]:
        return [
            [
                np.ascontiguousarray(np.c_[rows, np.ones(len(rows))].T, np.float32)
                for rows in np.array_split(basis, -(-len(basis) // _BLOCK_ROWS))
            ]
            for basis, _ in self._factors
        ]
