"""What each task's labelled rows say about its regression, in a size that does not grow with them.

With its gaps integrated out, a row has ``y ~ Normal(x b, noise² + b' C b)``, where ``x`` holds the
gaps' expectations and ``C`` their covariance. Without gaps that is exactly a set of `Measurements`.
With them, it is replaced by the measurements that have its gradient and its Fisher information.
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
    """In each task, ``values ~ Normal(rows @ b, noise)`` and ``squares ~ noise² chi²(spare)``.

    Only ``rank`` of a task's rows are real. The others, and their values, are zero.
    """

    rows: np.ndarray
    values: np.ndarray
    rank: np.ndarray
    squares: np.ndarray
    spare: np.ndarray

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
        return cls(rows, values, real.sum(axis=1), squares * (spare > 0), spare)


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

    # The residual sum of squares is then chosen to give the noise its true gradient.
    misfit = ((measured.values - np.matvec(measured.rows, near.mean)) ** 2).sum(axis=1)
    misfit += ((measured.rows @ near.covariance) * measured.rows).sum(axis=(1, 2))
    spare = measured.spare * information / np.maximum(labelled, 1)
    left = noise**2 * (spare + sum_by(task, weight * excess, tasks) + measured.rank) - misfit
    least = spare * np.maximum(noise**2 / 4, _LEAST_VARIANCE)
    return replace(measured, squares=np.maximum(left, least) * (spare > 0), spare=spare)
