"""Least squares on many subsets of the predictors, from one pass over the rows.

`LeastSquares` gives their fits, `Moments` the union of their prediction intervals (3.2.6.3), and
`TargetRule` their fits for one known environment.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import linalg, stats

from bayes_transfer.data.validation import standardise
from bayes_transfer.invariance.classical.base import COLLINEAR, Line
from bayes_transfer.runtime.progress import progress

_BATCH = 4096
# The most sets that are handled one at a time, each with a solution of its own.
MAX_SETS = 2**16
FOLDS = 5

type _Gaussian = tuple[np.ndarray, np.ndarray]  # A mean and a covariance.


@dataclass(frozen=True)
class Fits:
    """One fit per row of ``masks`` (set, predictor).

    The residuals of a fit are ``columns @ weights[i]``: its weights are minus its slopes, then 1
    for the target. ``variances`` (set, probe) is the sampling variance of ``probe @ slopes`` per
    unit of noise variance.
    """

    masks: np.ndarray
    weights: np.ndarray
    variances: np.ndarray


class LeastSquares:
    """Regressions of the last of ``columns``, which are standardised, on subsets of the others.

    A set with a constant or redundant predictor repeats a smaller set, and is never returned.
    ``probes`` (probe, predictor) are the combinations of slopes whose variance is wanted.
    """

    def __init__(self, columns: np.ndarray, probes: np.ndarray) -> None:
        self.root = np.linalg.qr(columns - columns.mean(axis=0), mode="r")
        self.probes = np.pad(probes, ((0, 0), (0, 1)))
        self.least_square = COLLINEAR * len(columns)
        self.n_predictors = columns.shape[1] - 1

    def all_subsets(self, progressbar: bool = False) -> Iterator[Fits]:
        """Every subset, in batches.

        This is modified Gram-Schmidt, branching at each predictor on whether it is in the set. For
        each undecided column, a state holds its residual, the weights that form that residual, and
        the probes of those weights. Sets with a common prefix share that work.
        """
        p = self.n_predictors
        state = np.concatenate([self.root, np.eye(p + 1), self.probes]).T
        empty = np.zeros((1, p), bool), np.zeros((1, len(self.probes)))
        with progress(None, "Testing sets", "set", progressbar, total=2**p) as bar:
            for fits in self._branch(state[None], *empty):
                bar.update(len(fits.masks))
                yield fits

    def _branch(
        self, state: np.ndarray, masks: np.ndarray, variances: np.ndarray
    ) -> Iterator[Fits]:
        top, p = len(self.root), self.n_predictors
        if state.shape[1] == 1:
            yield Fits(masks, state[:, 0, top : top + p + 1], variances)
            return
        squares = np.square(state[:, 0, :top]).sum(axis=1)
        new = squares > self.least_square
        unit, rest = state[new, 0] / np.sqrt(squares[new, None]), state[new, 1:]
        rest -= np.einsum("sct,st->sc", rest[..., :top], unit[:, :top])[..., None] * unit[:, None]
        larger = masks[new] | (np.arange(p) == p + 1 - state.shape[1])
        state, masks = np.concatenate([state[:, 1:], rest]), np.concatenate([masks, larger])
        variances = np.concatenate([variances, variances[new] + unit[:, top + p + 1 :] ** 2])
        for start in range(0, len(state), _BATCH):
            part = slice(start, start + _BATCH)
            yield from self._branch(state[part], masks[part], variances[part])

    def around(self, mask: np.ndarray) -> Fits:
        """The set ``mask``, then every set with one predictor more or one fewer."""
        p, inside = self.n_predictors, np.flatnonzero(mask)
        basis, triangle = np.linalg.qr(self.root[:, inside])
        inverse = linalg.solve_triangular(triangle, np.eye(len(inside)))
        projections = basis.T @ self.root
        residuals = self.root - basis @ projections
        # Row j: the weights of the part of column j that the rest of the set does not explain,
        # up to a factor. Adding j takes that direction out of the residual; dropping j restores it.
        directions = np.eye(p + 1)
        directions[:, inside] -= (inverse @ projections).T
        directions[np.ix_(inside, inside)] = inverse @ inverse.T
        residuals[:, inside] = basis @ inverse.T
        squares = np.square(residuals).sum(axis=0)
        flips = np.flatnonzero(mask | (squares[:p] > self.least_square))

        norms, signs = np.sqrt(squares[flips, None]), np.where(mask[flips, None], -1, 1)
        units = directions[flips] / norms
        target = np.where(mask[flips], self.root[:, [p]], residuals[:, [p]])
        steps = np.sum(residuals[:, flips] * target, axis=0)[:, None] / norms
        variance = np.square(self.probes[:, inside] @ inverse).sum(axis=1)
        return Fits(
            np.vstack([mask, mask ^ (flips[:, None] == np.arange(p))]),
            np.vstack([directions[p], directions[p] - signs * steps * units]),
            np.vstack([variance, variance + signs * np.square(units @ self.probes.T)]),
        )


class Moments:
    """The cross-products of the standardised ``[X, y]``, which determine every set's fit."""

    def __init__(self, X: np.ndarray, y: np.ndarray) -> None:
        scaled, self.centre, self.scale = standardise(np.c_[X, y])
        self.rows, self.products = len(y), scaled.T @ scaled

    def union(self, masks: np.ndarray, X: np.ndarray, prob: float) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest ends of Student's prediction intervals of the sets ``masks``."""
        if len(masks) > MAX_SETS:
            raise ValueError(
                f"{len(masks):,} sets were accepted, and the limit for their union is "
                f"{MAX_SETS:,}. Fit again with screen=16."
            )
        scaled = (X - self.centre[:-1]) / self.scale[:-1]
        lower, upper = np.full(len(X), np.inf), np.full(len(X), -np.inf)
        for used in map(np.flatnonzero, masks):
            variances, axes = np.linalg.eigh(self.products[np.ix_(used, used)])
            kept = variances > COLLINEAR * self.rows
            whitening = axes[:, kept] / np.sqrt(variances[kept])
            slopes, new = self.products[-1, used] @ whitening, scaled[:, used] @ whitening
            half = np.inf
            if (degrees := self.rows - 1 - kept.sum()) > 0:
                noise = max(self.products[-1, -1] - slopes @ slopes, 0) / degrees
                spread = np.sqrt(noise * (1 + 1 / self.rows + np.square(new).sum(axis=1)))
                half = stats.t.ppf((1 + prob) / 2, degrees) * spread
            mean = new @ slopes
            lower, upper = np.minimum(lower, mean - half), np.maximum(upper, mean + half)
        return lower * self.scale[-1] + self.centre[-1], upper * self.scale[-1] + self.centre[-1]


class TargetRule:
    """Regressions for the ``target`` rows that borrow only (X_S, y) from the others (3.3.2.1).

    Equation (3.20) treats the other predictors of the other rows as missing. That pattern is
    monotone, so the maximum that the thesis reaches by EM has a closed form: the law of (X_S, y)
    from all rows, times the regression of the other predictors on (X_S, y) in the target rows.
    """

    def __init__(self, X: np.ndarray, y: np.ndarray, target: np.ndarray) -> None:
        self.columns, self.centre, self.scale = standardise(np.c_[X, y])
        self.target = target

    def fit(self, mask: np.ndarray) -> Line:
        """The line for the target environment if ``mask`` is the invariant set."""
        line = _conditional_mean(_moments(self.columns), _moments(self.columns[self.target]), mask)
        slopes = line.slopes * self.scale[-1] / self.scale[:-1]
        intercept = self.centre[-1] + self.scale[-1] * line.intercept - slopes @ self.centre[:-1]
        return Line(slopes, float(intercept))

    def errors(self, masks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Each set's squared error on the target rows, by five-fold cross-validation."""
        if len(masks) > MAX_SETS:
            raise ValueError(
                f"{len(masks):,} sets were accepted, and at most {MAX_SETS:,} are cross-validated "
                "for target_environment. Pass screen=16 or less."
            )
        totals = np.zeros(len(masks))
        for fold in np.array_split(rng.permutation(np.flatnonzero(self.target)), FOLDS):
            kept, held = np.isin(np.arange(len(self.target)), fold, invert=True), self.columns[fold]
            pooled, own = _moments(self.columns[kept]), _moments(self.columns[kept & self.target])
            for i, mask in enumerate(masks):
                predicted = _conditional_mean(pooled, own, mask).predict(held[:, :-1])
                totals[i] += np.square(held[:, -1] - predicted).sum()
        return totals / self.target.sum() * self.scale[-1] ** 2


def _moments(columns: np.ndarray) -> _Gaussian:
    return columns.mean(axis=0), np.cov(columns, rowvar=False, ddof=0)


def _conditional_mean(pooled: _Gaussian, own: _Gaussian, mask: np.ndarray) -> Line:
    """The regression of y on X that the moments of all rows and of the target rows imply."""
    shared = np.append(mask, True)
    block = np.ix_(shared, shared)
    # Every column regressed on (X_S, y) in the target rows; those regress on themselves.
    loadings = np.linalg.lstsq(own[1][block], own[1][shared], COLLINEAR)[0].T
    loadings[shared] = np.eye(shared.sum())
    mean = own[0] + loadings @ (pooled[0] - own[0])[shared]
    covariance = own[1] + loadings @ (pooled[1] - own[1])[block] @ loadings.T
    slopes = np.linalg.lstsq(covariance[:-1, :-1], covariance[:-1, -1], COLLINEAR)[0]
    return Line(slopes, mean[-1] - slopes @ mean[:-1])
