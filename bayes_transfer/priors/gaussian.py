"""The Gaussian prior, by each of the thesis's three ways of treating its parameters."""

from dataclasses import replace

import numpy as np
import xarray as xr
from scipy import linalg, optimize

from bayes_transfer.data.validation import one_of
from bayes_transfer.priors import base, conjugate
from bayes_transfer.priors.conjugate import Conjugate
from bayes_transfer.priors.densities import (
    Density,
    DiagonalStudent,
    Elliptical,
    add_rows,
    log_kernel,
)

# The hyperprior of the mean is vague: it counts as a hundredth of one base class.
_MEAN_WEIGHT = 0.01
_FOLDS = 5


class GaussianPrior(base.WeightPrior):
    """Every class's weights are ``Normal(mean, covariance)``: equations (4.10) to (4.12).

    Parameters
    ----------
    covariance
        ``"isotropic"``, ``"diagonal"`` or ``"full"``.
    estimate
        ``"mle"``: maximum likelihood. ``"map"``: the mode under a normal-inverse-Wishart
        hyperprior. ``"integrated"``: the average over that posterior, which is a Student-t. The
        hyperprior is centred on the weights' mean and on an isotropic covariance; its size and
        strength are chosen by five-fold cross-validation on the base weights.

    Examples
    --------
    >>> prior = GaussianPrior("full", "integrated").fit(softmax_weights())  # doctest: +SKIP
    >>> FewShotClassifier("resnet18", prior=prior).fit("photos/labelled")  # doctest: +SKIP
    """

    def __init__(self, covariance: str = "isotropic", estimate: str = "mle") -> None:
        self.covariance = covariance
        self.estimate = estimate

    def _learn(self, weights: np.ndarray, superclasses: np.ndarray | None) -> base.Learnt:
        covariance = one_of("covariance", self.covariance, conjugate.COVARIANCES)
        estimate = one_of("estimate", self.estimate, ("mle", "map", "integrated"))
        count, width = weights.shape
        base.check_size(1, width, covariance)
        hyperprior, degrees = None, np.inf
        if estimate == "mle":
            mean, variance = maximum_likelihood(weights, np.ones(count), covariance)
        else:
            hyperprior = _cross_validate(weights, covariance, estimate)
            mean, scatter = hyperprior.update(weights, np.ones(count), covariance)
            degrees, divisor = _degrees_and_divisor(hyperprior, count, covariance, estimate)
            variance = scatter / divisor

        factor = conjugate.factor_of(variance)
        density: Density = Elliptical(np.zeros(1), mean[None], factor[None], degrees)
        if covariance == "diagonal" and estimate == "integrated":
            density = DiagonalStudent(mean, factor, degrees)
        parameters = describe(mean[None], factor[None], covariance).isel(gaussian=0)
        if np.isfinite(degrees):
            parameters["freedom"] = degrees
        return base.Learnt(density, parameters, hyperprior)

    def _observe(self, learnt: base.Learnt) -> None:
        mean, factor = learnt.parameters["mean"].to_numpy(), learnt.density.factor
        row = conjugate.gaussian(learnt.hyperprior, self.covariance, mean, factor)
        add_rows("weights", row, base.DIMS, learnt.weights)


def maximum_likelihood(
    weights: np.ndarray, shares: np.ndarray, covariance: str, whose: str = "the weights"
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of rows that count by their ``shares``."""
    if covariance == "full":
        base.check_full_covariance(weights[shares > 1e-3], whose)
    mean = shares @ weights / shares.sum()
    scatter = conjugate.block_scatter((weights - mean) * np.sqrt(shares)[:, None], covariance)
    return mean, scatter / (shares.sum() * (len(mean) if covariance == "isotropic" else 1))


def describe(means: np.ndarray, factors: np.ndarray, covariance: str) -> xr.Dataset:
    """The parameters of several Gaussians, labelled. For a Student-t, ``sd`` is its scale."""
    dims = ("gaussian", "feature")
    parameters = xr.Dataset({"mean": (dims, means)})
    if covariance == "full":
        parameters["sd"] = (dims, np.linalg.norm(factors, axis=2))
        return parameters.assign(covariance=((*dims, "other_feature"), factors @ factors.mT))
    return parameters.assign(
        sd=(dims, factors) if covariance == "diagonal" else (dims[0], factors[:, 0])
    )


def _degrees_and_divisor(
    hyperprior: Conjugate, count: int, covariance: str, estimate: str
) -> tuple[float, float]:
    """A new row's degrees of freedom, and what divides the scatter to give its scale matrix."""
    width = len(hyperprior.centre)
    if estimate == "map":
        return np.inf, hyperprior.mode_divisor(count, width, covariance)
    degrees = hyperprior.degrees + count * (width if covariance == "isotropic" else 1)
    return degrees, degrees / (1 + 1 / (hyperprior.mean_weight + count))


def _cross_validate(weights: np.ndarray, covariance: str, estimate: str) -> Conjugate:
    """The hyperprior under which held-out base weights are most probable."""
    count, width = weights.shape
    variance, folds = weights.var(axis=0).mean(), []
    # The folds follow from the rows' content, so their order does not matter.
    fold = np.argsort(np.argsort(np.abs(weights).sum(axis=1))) % _FOLDS
    for k in np.unique(fold):
        mean = weights[fold != k].mean(axis=0)
        scatter = conjugate.block_scatter(weights[fold != k] - mean, covariance)
        held_out = weights[fold == k] - mean
        if covariance == "full":  # Adding a multiple of I leaves the eigenvectors as they are.
            scatter, axes = linalg.eigh(scatter)
            held_out = held_out @ axes
        folds.append((np.sum(fold != k), np.maximum(scatter, 0), np.square(held_out)))

    def hyperprior(logs: np.ndarray) -> Conjugate:
        degrees, size = np.exp(logs)
        return Conjugate(weights.mean(axis=0), _MEAN_WEIGHT, degrees, degrees * size * variance)

    def loss(logs: np.ndarray) -> float:
        candidate, total = hyperprior(logs), 0.0
        for n, scatter, squares in folds:
            degrees, divisor = _degrees_and_divisor(candidate, n, covariance, estimate)
            variances = (scatter + candidate.scatter) / divisor
            if covariance == "diagonal":
                kernel = log_kernel(squares / variances, 1, degrees)
            else:
                kernel = log_kernel(squares @ (1 / variances), width, degrees)
            total += len(squares) * np.log(variances).sum() / 2 - kernel.sum()
        return total / count

    bounds = [(np.log(3), np.log(1e5)), (-8, 8)]
    best = optimize.minimize(loss, [np.log(count), 0], method="L-BFGS-B", bounds=bounds, tol=1e-8)
    found = hyperprior(best.x)
    return replace(found, degrees=float(round(found.degrees)))  # PyMC's Wishart takes integers.
