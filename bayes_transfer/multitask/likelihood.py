"""What each task's labelled rows say about its regression, in a size that does not grow with them.

With its gaps integrated out, a row has ``y ~ Normal(x b, noise² + b' C b)``, where ``x`` holds the
gaps' expectations and ``C`` their covariance. Without gaps that is exactly a set of `Measurements`.
With them, it is replaced by the measurements that have its gradient and its Fisher information
near an estimate.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from bayes_transfer.multitask.patterns import Completion, gram_by, sum_by, times_by

# Per row, for a target whose noise is about one. They keep an exact fit from having no noise.
_NO_INFORMATION = 1e-10
_LEAST_VARIANCE = 1e-6


@dataclass(frozen=True)
class Measurements:
    """In each task, ``values ~ Normal(rows @ b, sqrt(u))`` and ``squares ~ v chi²(spare)``.

    Only ``rank`` of a task's rows are real. The others, and their values, are zero. The variances
    are ``[u, v] = share * noise² + fixed``, in which ``fixed`` is due to gaps.
    """

    rows: np.ndarray
    values: np.ndarray
    rank: np.ndarray
    squares: np.ndarray
    spare: np.ndarray
    share: np.ndarray
    fixed: np.ndarray

    @classmethod
    def of(cls, gram: np.ndarray, count: np.ndarray) -> Measurements:
        """From each task's cross-products of ``[1, terms, y]``."""
        sizes, directions = np.linalg.eigh(gram[:, :-1, :-1])
        real = sizes > _NO_INFORMATION * (sizes[:, -1:] + 1)
        lengths = np.sqrt(np.where(real, sizes, 1))
        values = real * np.vecmat(gram[:, :-1, -1], directions) / lengths
        spare = np.maximum(count - real.sum(axis=1), 0.0)
        squares = np.maximum(gram[:, -1, -1] - (values**2).sum(axis=1), _LEAST_VARIANCE * spare)
        rows = (real * lengths)[:, :, None] * directions.mT
        share = np.ones((2, len(count)))
        return cls(rows, values, real.sum(axis=1), squares * (spare > 0), spare, share, 0 * share)

    def variances(self, noise: np.ndarray) -> np.ndarray:
        return self.share * noise**2 + self.fixed

    def own_noise(self) -> tuple[np.ndarray, np.ndarray]:
        """Roughly, the log noise that each task's residuals suggest, and its precision."""
        total = (self.squares + 1e-9) / (self.spare + 1e-9)
        own = np.maximum(total - self.fixed[1], self.share[1] * total / 4)
        return np.log(own / self.share[1]) / 2, 2 * self.spare * (own / (own + self.fixed[1])) ** 2


@dataclass(frozen=True)
class Estimate:
    """Each task's coefficients, as a mean and a covariance, and its noise."""

    mean: np.ndarray
    covariance: np.ndarray
    noise: np.ndarray

    @classmethod
    def implied_by(cls, moments: np.ndarray) -> Estimate:
        """The regression of the last column on the others, in each task's Gaussian."""
        last = np.linalg.inv(moments)[:, -1]
        certain = np.zeros_like(moments[:, :-1, :-1])
        return cls(-last[:, :-1] / last[:, -1:], certain, last[:, -1] ** -0.5)

    def weights(self, completion: Completion) -> np.ndarray:
        """The share of each pattern's variance that is noise, and not due to its gaps."""
        products = self.covariance + self.mean[:, :, None] * self.mean[:, None]
        variance = self.noise[completion.patterns.task] ** 2
        return variance / (variance + completion.variance(products))


def measure(completion: Completion, near: Estimate) -> Measurements:
    """The likelihood of labelled rows whose predictors were completed, ``near`` an estimate."""
    patterns, rows, tasks = completion.patterns, completion.filled, len(near.noise)
    task, count, owner = patterns.task, patterns.count, patterns.owner
    weight, noise, labelled = near.weights(completion), near.noise, sum_by(task, count, tasks)
    gram = gram_by(task[owner], rows * np.sqrt(weight[owner, None]), tasks)
    if not completion.batches:
        return Measurements.of(gram, labelled)

    # A pattern's mean square measures its variance, and so the coefficients of its gaps. What a
    # change of the noise could explain as well is taken out of those measurements.
    x = rows[:, :-1]
    squares = (rows[:, -1] - np.vecdot(x, near.mean[task[owner]])) ** 2
    squares += np.vecdot(times_by(task[owner], x, near.covariance), x)
    excess = weight * np.bincount(owner, squares) / noise[task] ** 2 - count
    slopes = (weight * np.sqrt(2 * count) / noise[task])[:, None] * completion.times(near.mean)
    values = noise[task] * excess / np.sqrt(2 * count) + np.vecdot(slopes, near.mean[task])
    extra = gram_by(task, np.c_[weight * np.sqrt(count), slopes, values], tasks)
    information = extra[:, 0, 0] + 1e-300
    gram += extra[:, 1:, 1:] - extra[:, 1:, :1] * extra[:, :1, 1:] / information[:, None, None]
    measured = Measurements.of(gram, labelled)

    # A row's variance follows the noise in proportion to its weight. The residuals get the degrees
    # of freedom and the share that give their weighted squares the right mean and variance.
    inverse = (measured.rows / ((measured.rows**2).sum(axis=2, keepdims=True) + 1e-300)).mT
    twice, thrice = (gram_by(task[owner], rows * weight[owner, None] ** p, tasks) for p in (1, 1.5))
    follows, again = (inverse.mT @ g[:, :-1, :-1] @ inverse for g in (twice, thrice))
    absorbed = follows.trace(0, 1, 2)
    first = sum_by(task, weight * count, tasks) - absorbed
    second = information - 2 * again.trace(0, 1, 2) + (follows**2).sum(axis=(1, 2))
    usable = (measured.spare > 0) & (first > 1e-9) & (second > 1e-12)
    of_residuals = np.where(usable, second / np.maximum(first, 1e-9), 1)
    share = np.array([absorbed / np.maximum(measured.rank, 1), of_residuals]).clip(1e-9, 1)
    line = np.c_[np.matvec(inverse, measured.values), -np.ones(tasks)]
    spare = usable * first / share[1]
    squares = usable * np.vecdot(line, np.matvec(twice, line)) / share[1]
    return replace(
        measured,
        squares=np.maximum(squares, _LEAST_VARIANCE * spare),
        spare=spare,
        share=share,
        fixed=(1 - share) * noise**2,
    )
