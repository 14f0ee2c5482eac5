"""The quadratic that stands for the log likelihood of any family.

Each row's gradient is averaged over the posterior of its linear predictors, and its curvature is
the Fisher information. Iterating gives a Gaussian variational approximation, which unlike the
Laplace approximation finds the mean of a skewed posterior, such as that of a site without events.
"""

from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple, Self

import numpy as np

from bayes_transfer.data.tables.moments import sum_by
from bayes_transfer.regression.design.matrix import Batch
from bayes_transfer.regression.model.families import Family
from bayes_transfer.regression.model.families.base import Local, Tensor
from bayes_transfer.regression.model.specification import Regression
from bayes_transfer.regression.variational.groups import GroupEffects, GroupLikelihood
from bayes_transfer.regression.variational.marginal import Quadratic

# The step of the finite differences, in units of the noise.
_STEP = 1e-5


@dataclass(frozen=True)
class Estimate:
    """The mean and covariance of each site's coefficients, and the groups' intercepts."""

    mean: np.ndarray
    covariance: np.ndarray
    groups: GroupEffects | None = None


class Block(NamedTuple):
    """One of a row's quantities changes by ``x`` times the coefficients from ``start`` on."""

    quantity: int
    x: np.ndarray
    start: int

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.x.shape[1])


@dataclass(frozen=True)
class Expansion:
    """The rows' log likelihoods near an estimate.

    A row's *quantities* are its linear predictors, its log noise, the shapes and, if there are
    missing values, the variances that they add.

    Attributes
    ----------
    local, covariance : the quantities at the estimate, and the linear predictors' covariance
    gradient, information : by row, in the quantities
    blocks : how the quantities depend on the coefficients
    """

    batch: Batch
    estimate: Estimate
    local: Local
    covariance: np.ndarray
    gradient: np.ndarray
    information: np.ndarray
    blocks: list[Block]

    @classmethod
    def of(cls, regression: Regression, batch: Batch, estimate: Estimate) -> Self:
        family, outputs, ones = regression.family, regression.outputs, batch.x[:, :1]
        local, covariance = locate(regression, batch, estimate)
        blocks = [Block(j, batch.x, j * regression.width) for j in range(outputs)]
        if family.noisy:
            noise = np.c_[ones, regression.trend(batch.x)]
            blocks.append(Block(outputs, noise, regression.n_linear))
        for start in range(regression.first_shape, estimate.mean.shape[1]):
            blocks.append(Block(len(blocks), ones, start))
        for own in map(regression.output, range(outputs) if batch.gaps else ()):
            slope_of_variance = 2 * batch.gaps.times(estimate.mean[:, own])
            blocks.append(Block(len(blocks), slope_of_variance, own.start))
        averaged, level = local, regression.n_linear
        # The mean precision is that of a log noise less its variance, while that is small.
        if family.noisy and not family.censored:
            variance = estimate.covariance[batch.rows.site, level, level]
            averaged = local._replace(log_noise=local.log_noise - variance.clip(0, 0.1))
        gradient, information = derivatives(
            family, batch.rows.target, averaged, covariance, regression.unit, len(blocks)
        )
        if family.noisy:  # As in REML, a row informs the noise by one less its leverage.
            leverage = (covariance * information[:, :outputs, :outputs]).sum(axis=(1, 2))
            left = np.sqrt(np.maximum(1 - leverage, 0.1))[:, None]
            information[:, outputs] *= left
            information[:, :, outputs] *= left
        return cls(batch, estimate, local, covariance, gradient, information, blocks)

    def quadratic(self) -> tuple[Quadratic, GroupLikelihood | None]:
        """Summed by site, with the groups' intercepts integrated out."""
        point, groups = self.estimate.mean, self.estimate.groups
        size = max(block.columns.stop for block in self.blocks)
        information, gradient = np.zeros((len(point), size, size)), np.zeros((len(point), size))
        blocks = sorted(self.blocks, key=lambda block: -block.x.shape[1])
        for i, block in enumerate(blocks):  # Each pair once, with the narrower one weighted.
            weights = self.information[:, block.quantity]
            parts = [weights[:, other.quantity, None] * other.x for other in blocks[i:]]
            right = np.hstack([*parts, self.gradient[:, block.quantity, None]])
            sums = np.zeros((len(point), block.x.shape[1], right.shape[1]))
            for k, rows in self.batch.sites:
                sums[k] = block.x[rows].T @ right[rows]
            *products, slope = np.split(sums, np.cumsum([part.shape[1] for part in parts]), axis=2)
            gradient[:, block.columns] += slope[..., 0]
            for other, product in zip(blocks[i:], products, strict=True):
                information[:, block.columns, other.columns] += product
                if other is not block:
                    information[:, other.columns, block.columns] += product.mT
        quadratic = Quadratic(information, gradient, point)
        if groups is None:
            return quadratic, None
        outputs, precision = len(self.local.linear), groups.spread**-2
        by_group = partial(sum_by, self.batch.rows.group, groups=len(groups.site))
        cross = np.zeros((len(groups.site), outputs, size))
        for j in range(outputs):
            for block in blocks:
                weighted = self.information[:, j, block.quantity, None] * block.x
                cross[:, j, block.columns] += by_group(weighted)
        own = by_group(self.information[:, :outputs, :outputs]) + precision * np.eye(outputs)
        slope = by_group(self.gradient[:, :outputs]) - precision * groups.mean
        likelihood = GroupLikelihood(groups, cross, slope, np.linalg.inv(own))
        return likelihood.integrated(quadratic), likelihood

    def left_out(self) -> Local:
        """Each row's quantities under a fit to the other rows, by one Newton step."""
        outputs = len(self.local.linear)
        leverage = self.covariance @ self.information[:, :outputs, :outputs]
        total = np.maximum(leverage.trace(0, 1, 2) / 0.995, 1)[:, None, None]
        covariance = np.linalg.solve(np.eye(outputs) - leverage / total, self.covariance)
        moved = np.matvec(covariance, self.gradient[:, :outputs])
        linear = [own - moved[:, j] for j, own in enumerate(self.local.linear)]
        local, first = self.local._replace(linear=linear), self.blocks[outputs - 1].columns.stop

        # The noise and the shapes too, or else a family would gain by having more of them.
        if rest := [block for block in self.blocks if block.start >= first]:
            pulls = np.hstack([self.gradient[:, block.quantity, None] * block.x for block in rest])
            steps = self.batch.times(self.estimate.covariance[:, first:, first:], pulls)
            shifts = [
                np.vecdot(block.x, steps[:, block.start - first :][:, : block.x.shape[1]])
                for block in rest
            ]
            values = [local.log_noise, *local.shapes][-len(rest) :]
            values = [x - shift.clip(-1, 1) for x, shift in zip(values, shifts, strict=True)]
            log_noise, *shapes = [local.log_noise, *values][-1 - len(local.shapes) :]
            local = local._replace(log_noise=log_noise, shapes=shapes)
        return widened(local, covariance)


def locate(regression: Regression, batch: Batch, estimate: Estimate) -> tuple[Local, np.ndarray]:
    """The rows' quantities at the estimate's mean, and their linear predictors' covariance."""
    mean, outputs, x = estimate.mean, range(regression.outputs), batch.x
    own = [regression.output(j) for j in outputs]
    linear = [batch.times(mean[:, columns]) for columns in own]
    variance = [np.zeros(len(x)) for _ in outputs]
    for j, columns in enumerate(own if batch.gaps else ()):
        products = mean[:, columns, None] * mean[:, None, columns]
        variance[j] = batch.gaps.variance(estimate.covariance[:, columns, columns] + products)
    covariance = np.zeros((len(x), len(outputs), len(outputs)))
    if (groups := estimate.groups) is None:
        for j in outputs:
            product = batch.times(estimate.covariance[:, own[j], own[0].start : own[j].stop])
            for i in range(j + 1):
                covariance[:, i, j] = covariance[:, j, i] = np.vecdot(product[:, own[i]], x)
    else:
        group = batch.rows.group
        designs = [-groups.follows[group, j] for j in outputs]
        for j in outputs:
            designs[j][:, own[j]] += x
            linear[j] = linear[j] + groups.mean[group, j]
            product = batch.times(estimate.covariance, designs[j])
            for i in range(j + 1):
                covariance[:, i, j] = covariance[:, j, i] = np.vecdot(product, designs[i])
        covariance += groups.covariance[group]
    log_noise = np.zeros(len(x))
    if regression.family.noisy:
        level, trend = mean[batch.rows.site, regression.n_linear : regression.first_shape].T
        log_noise = level + trend * regression.trend(x)
    shapes = list(mean[-1, regression.first_shape :])
    exposure, relative = batch.rows.exposure, regression.log_relative(x)
    return Local(linear, variance, log_noise, shapes, exposure, log_relative=relative), covariance


def widened(local: Local, covariance: np.ndarray) -> Local:
    """Add the posterior variance of the linear predictors to the rows' own."""
    added = np.maximum(covariance.diagonal(0, 1, 2), 0).T
    return local._replace(variance=[a + b for a, b in zip(local.variance, added, strict=True)])


def derivatives(
    family: Family, y: np.ndarray, local: Local, covariance: np.ndarray, unit: float, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The gradient and information in the first ``count`` quantities, by finite differences."""
    outputs = len(local.linear)
    nodes, weights = quadrature(outputs, 3 if family.noisy else 7)
    jitter = (1e-9 * unit) ** 2 + 1e-9 * np.abs(covariance.trace(0, 1, 2))[:, None, None]
    if outputs == 1:
        root = np.sqrt(np.abs(covariance))
    else:
        root = np.linalg.cholesky(covariance + jitter * np.eye(outputs))
    linear = [own + nodes @ root[:, j].T for j, own in enumerate(local.linear)]
    noise = [local.log_noise] * family.noisy
    values = [*linear, *noise, *local.shapes, *local.variance]
    units = [unit] * outputs + [1.0] * (len(values) - 2 * outputs) + [unit**2] * outputs

    def evaluate(values: list[Tensor]) -> tuple[tuple[Tensor, ...], np.ndarray]:
        log_noise = values[outputs] if noise else 0.0
        shapes = values[outputs + len(noise) : -outputs]
        moved = Local(values[:outputs], values[-outputs:], log_noise, shapes, local.exposure)
        parameters = family.parameters(moved)
        return parameters, family.log_density(y, *parameters)

    # With noise the information hardly varies between the nodes, and the central one serves.
    used = slice(len(nodes) // 2, len(nodes) // 2 + 1) if family.noisy else slice(None)
    shares = weights[used] / weights[used].sum() if outputs == 1 or not noise else np.ones(1)

    def at_nodes(value: Tensor) -> np.ndarray:
        return np.broadcast_to(value, linear[0].shape)[used]

    parameters, logs = evaluate(values)
    gradient = np.empty((count, len(y)))
    jacobian = np.empty((len(parameters), count, len(shares), len(y)))
    for i in range(count):
        shifted = values[i] + _STEP * units[i]
        step = shifted - values[i]
        moved, moved_logs = evaluate([*values[:i], shifted, *values[i + 1 :]])
        gradient[i] = weights @ ((moved_logs - logs) / step)
        for a, (after, before) in enumerate(zip(moved, parameters, strict=True)):
            jacobian[a, i] = at_nodes((after - before) / step)
    weighted = np.zeros_like(jacobian)
    for (a, b), entry in family.information(y, *map(at_nodes, parameters)).items():
        entry = entry * shares[:, None]
        weighted[a] += entry * jacobian[b]
        if a != b:
            weighted[b] += entry * jacobian[a]
    return gradient.T, np.einsum("aimn,ajmn->ijn", jacobian, weighted).transpose(2, 0, 1).copy()


@cache
def quadrature(dimensions: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """A quadrature rule for a standard normal, with the origin in the middle."""
    if dimensions == 1:
        nodes, weights = np.polynomial.hermite_e.hermegauss(count)
        return nodes[:, None], weights / weights.sum()
    reach = max(dimensions, 3)
    axes, each = np.sqrt(reach) * np.eye(dimensions), np.full(dimensions, 0.5 / reach)
    return np.r_[-axes, 0 * axes[:1], axes], np.r_[each, 1 - dimensions / reach, each]
