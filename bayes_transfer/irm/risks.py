"""Each environment's risk under linear coefficients: its minimax, and the solutions of Theorem 4.

``w`` is a solution if ``w @ gradient_e(w) = 0`` for every environment. The representation behind it
censors the span of those gradients, so its rank is the number of predictors less that span's
dimension. Independent gradients give a continuum of solutions that tell nothing. Those of a higher
rank are isolated, and are listed here: for each number of censored directions, they are the spans
outside which all environments have the same least-squares fit.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy import linalg, optimize, special, stats

from bayes_transfer.data.tables.moments import RANK_TOLERANCE, Moments
from bayes_transfer.runtime.progress import progress

# Added to the whitened moments, so that each environment's are invertible.
_RIDGE = 1e-9
MAX_CENSORED = 6
_STARTS = 24
# A likelihood-ratio statistic below this is zero up to rounding error.
_EXACT = 1e-3


@dataclass(frozen=True)
class Risks:
    """Means of ``x x'``, ``x y`` and ``y^2``, and the count of rows, with environments first."""

    xx: np.ndarray
    xy: np.ndarray
    yy: np.ndarray
    count: np.ndarray

    @classmethod
    def of(cls, X: np.ndarray, y: np.ndarray, environment: np.ndarray) -> Risks:
        moments = Moments.of(X, y, environment, environment.max() + 1)
        means = moments.gram / moments.count[:, None, None]
        return cls(means[:, :-1, :-1], means[:, :-1, -1], means[:, -1, -1], moments.count)

    def __call__(self, w: np.ndarray) -> np.ndarray:
        """Each environment's risk, at one ``w`` for all or at one ``w`` for each."""
        return np.vecdot(w, np.matvec(self.xx, w) - 2 * self.xy) + self.yy

    def gradients(self, w: np.ndarray) -> np.ndarray:
        return 2 * (self.xx @ w - self.xy)

    def whitened(self) -> tuple[Risks, np.ndarray]:
        """The same in a basis where the average ``xx`` is the identity, and that basis.

        Directions in which no row varies are left out.
        """
        variance, axes = np.linalg.eigh(self.xx.mean(axis=0))
        spanned = variance > RANK_TOLERANCE**2 * variance[-1]
        basis = axes[:, spanned] / np.sqrt(variance[spanned])
        xx = basis.T @ self.xx @ basis + _RIDGE * np.eye(basis.shape[1])
        return Risks(xx, self.xy @ basis, self.yy + _RIDGE, self.count), basis

    @cached_property
    def inverse(self) -> np.ndarray:
        return np.linalg.inv(self.xx)

    @cached_property
    def own(self) -> np.ndarray:
        """Each environment's own least-squares coefficients."""
        return np.linalg.solve(self.xx, self.xy[..., None])[..., 0]


def minimax(risks: Risks, baselines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ``w`` that minimises ``max(risks(w) - baselines)``, and its mixture of environments.

    The maximum is approached through ever sharper soft maxima. Their gradient is that of a mixture
    of the risks with softmax weights, so the weights are the Karush-Kuhn-Tucker multipliers.
    """

    def value(w: np.ndarray, sharpness: float) -> tuple[float, np.ndarray]:
        excess = sharpness * (risks(w) - baselines)
        return special.logsumexp(excess) / sharpness, special.softmax(excess) @ risks.gradients(w)

    def hessian(w: np.ndarray, sharpness: float) -> np.ndarray:
        weights, gradients = special.softmax(sharpness * (risks(w) - baselines)), risks.gradients(w)
        gradients -= weights @ gradients
        spread = sharpness * gradients.T * weights @ gradients
        return 2 * np.tensordot(weights, risks.xx, 1) + spread

    w, scale = risks.xy.mean(axis=0), 1.0
    for sharpness in 10.0 ** np.arange(7):
        scale = sharpness / max(risks(w).max(), 1e-6)
        options = {"gtol": 1e-10}
        w = optimize.minimize(value, w, (scale,), "trust-exact", True, hessian, options=options).x
    return w, special.softmax(scale * (risks(w) - baselines))


@dataclass(frozen=True)
class Solution:
    """``censored`` (predictor, direction) is orthonormal, and orthogonal to ``w``."""

    w: np.ndarray
    censored: np.ndarray
    statistic: float
    pvalue: float

    @property
    def rank(self) -> int:
        return len(self.w) - self.censored.shape[1]


def enumerate_solutions(risks: Risks, level: float) -> list[Solution]:
    """The solutions that a test at ``level`` accepts, by falling rank and then by rising risk.

    ``risks`` are whitened. Zero is always a solution, and is left out. If the test rejects all
    others, the one that it rejects least is returned.
    """
    environments, width = risks.xy.shape
    guesses, found, tried = _guesses(risks), list[Solution](), list[Solution]()
    counts = range(min(environments, width, MAX_CENSORED + 1))
    for censored in progress(counts, "Solving", "rank", True):
        polished = [_polish(risks, start) for start in _starts(risks, guesses, censored)]
        useful = [s for s in polished if not _same(risks, s.w, 0, level)]
        tried += useful
        merged = _merge(risks, [s for s in useful if s.pvalue > level], level)
        new = [s for s in merged if not any(_same(risks, s.w, old.w, level) for old in found)]
        found += sorted(new, key=lambda solution: risks(solution.w).mean())
    return found or sorted(tried, key=lambda s: (-s.pvalue, s.statistic))[:1]


def pair_roots(xx: np.ndarray, xy: np.ndarray) -> np.ndarray:
    """All solutions, real or complex, at which the gradients of two environments are parallel.

    In a basis where ``xx`` is the identity and ``diag(a)``, they are the stationary points
    ``w = (t * b0 + b1) / (t + a)`` of a mixture, at which ``sum(w * (b1 - a * b0) / (t + a))`` is
    zero. The zeros of that rational function of ``t`` are the eigenvalues of a matrix pencil.
    """
    a, basis = linalg.eigh(xx[1], xx[0])
    b0, b1 = xy @ basis
    gap, n = b1 - a * b0, len(a)
    pencil = np.zeros((2 * n + 1, 2 * n + 1))
    pencil[:-1, :-1] = np.eye(2 * n, k=-n) - np.diag(np.tile(a, 2))
    pencil[:n, -1], pencil[-1, :-1] = 1, np.r_[b0 * gap, gap**2]
    t = linalg.eigvals(pencil, np.diag(np.r_[np.ones(2 * n), 0]))
    t = t[np.isfinite(t), None]
    with np.errstate(all="ignore"):
        roots = (t * b0 + b1) / (t + a)
    return roots[np.isfinite(roots).all(axis=1)] @ basis.T


def _guesses(risks: Risks) -> np.ndarray:
    """Starting coefficients: a solution must also be one for any two mixtures of environments."""
    rng, environments = np.random.default_rng(0), len(risks.count)
    mixtures = [np.eye(2)] if environments == 2 else rng.dirichlet([0.3] * environments, (8, 2))
    roots = [pair_roots(np.tensordot(m, risks.xx, 1), m @ risks.xy).real for m in mixtures]
    return np.unique(np.concatenate([*roots, risks.own[:_STARTS]]), axis=0)


def _starts(risks: Risks, guesses: np.ndarray, censored: int) -> list[np.ndarray]:
    """Starting spans: the leading directions of the gradients at the most promising guesses."""
    if not censored:
        return [guesses[:0].T]
    spans = [linalg.svd(risks.gradients(w), full_matrices=False)[2][:censored].T for w in guesses]
    if len(risks.count) == 2:
        return spans
    return sorted(spans, key=lambda span: _likelihood_ratio(risks, span)[0])[:_STARTS]


def _likelihood_ratio(risks: Risks, censored: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """The likelihood ratio of separate fits to a common one, with a variance per environment.

    Returns twice its log, the gradient of that in ``censored``, and the common fit.
    """

    def restrict(inverse: np.ndarray, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Least squares orthogonal to ``censored``, and its Lagrange multipliers."""
        leverage = inverse @ censored
        multipliers = np.linalg.solve(censored.T @ leverage, (free @ censored)[..., None])[..., 0]
        return free - np.matvec(leverage, multipliers), multipliers

    each, multipliers = restrict(risks.inverse, risks.own)
    errors = least = np.maximum(risks(each), 1e-12)
    for _ in range(4):
        inverse = np.linalg.inv(np.tensordot(risks.count / errors, risks.xx, 1))
        w, multiplier = restrict(inverse, inverse @ (risks.count / errors @ risks.xy))
        errors = np.maximum(risks(w), least)
    gradient = 2 * (np.outer(w, multiplier) - each.T * (risks.count / least) @ multipliers)
    return risks.count @ np.log(errors / least), gradient, w


def _polish(risks: Risks, start: np.ndarray) -> Solution:
    """The solution at the local minimum of the likelihood ratio nearest to the span ``start``."""

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        span, triangle = np.linalg.qr(flat.reshape(start.shape))
        statistic, gradient, _ = _likelihood_ratio(risks, span)
        return statistic, np.linalg.solve(triangle, gradient.T).T.ravel()

    if start.size:
        best = optimize.minimize(objective, start.ravel(), jac=True, options={"maxiter": 150})
        start = np.linalg.qr(best.x.reshape(start.shape))[0]
    return _judge(risks, start)


def _judge(risks: Risks, censored: np.ndarray) -> Solution:
    """The common fit outside the span ``censored``, with the p-value of its chi-squared test."""
    statistic, _, w = _likelihood_ratio(risks, censored)
    width, count = censored.shape
    degrees = max((width - count) * (len(risks.count) - 1 - count), 1)
    # Bartlett's correction, for environments with few rows for their predictors.
    shrunk = statistic * np.mean(1 - (width / 2 + 1) / risks.count)
    return Solution(w, censored, statistic, stats.chi2.sf(shrunk, degrees))


def _merge(risks: Risks, solutions: list[Solution], level: float) -> list[Solution]:
    """Merge any two solutions whose midpoint also passes the test.

    Where ellipsoids touch, as in the slides' example, noise splits the point in two, each off by
    the fourth root of the noise's variance. The point between them is far closer.
    """
    kept: list[Solution] = []
    for solution in sorted(solutions, key=lambda s: s.statistic):
        if not any(np.abs(solution.w - other.w).max() < 1e-3 for other in kept):
            kept.append(solution)
    alive = dict(enumerate(kept))
    for i, j in combinations(range(len(kept)), 2):
        if i in alive and j in alive:
            both = np.c_[alive[i].censored, alive[j].censored]
            middle = _judge(risks, linalg.svd(both)[0][:, : both.shape[1] // 2])
            if middle.pvalue > level:
                exact = max(alive[i].statistic, alive.pop(j).statistic) < _EXACT
                alive[i] = middle if exact else alive[i]
    return list(alive.values())


def _same(risks: Risks, w: np.ndarray, other: np.ndarray | float, level: float) -> bool:
    """Whether two sets of coefficients are within sampling error of each other."""
    distance = risks.count / np.maximum(risks(w), 1e-12) @ (risks.xx @ (w - other) @ (w - other))
    return bool(stats.chi2.sf(distance, len(w)) > level)
