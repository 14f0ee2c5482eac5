"""What a fitted prior says of a new class's weights, and the task that it then poses."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import special, stats

from bayes_transfer.fewshot.point_estimates import lasso_weights
from bayes_transfer.fewshot.weights import models
from bayes_transfer.inference.deferred import pm


@dataclass(frozen=True)
class Examples:
    """Labelled rows ``X``, with the other arguments that `models` describes."""

    X: np.ndarray
    offsets: np.ndarray
    rivals: np.ndarray
    labels: np.ndarray

    def data(self, design: np.ndarray, centre: np.ndarray) -> dict[str, np.ndarray]:
        """The data of a model whose weights are measured from ``centre``."""
        offsets = self.offsets + (self.X @ centre)[:, None]
        return {"design": design, "offsets": offsets, "rivals": self.rivals, "labels": self.labels}


@dataclass(frozen=True)
class Problem:
    """A task in the coordinates in which it is inferred.

    Attributes
    ----------
    data : for the density's ``build``
    weights : from draws of ``standard`` to those of the weights, both (draw, class, ...)
    leap : see `CompiledModel`
    starts : where to look for the mode, if the initial point is not enough
    mode : its position, if it is known already
    """

    data: dict[str, np.ndarray]
    weights: Callable[[np.ndarray, np.random.Generator], np.ndarray]
    leap: Callable[..., np.ndarray] | None = None
    starts: Sequence[np.ndarray] = ()
    mode: np.ndarray | None = None


class Density(Protocol):
    """The distribution of one class's weights: p(w | base weights), equation (4.9)."""

    @property
    def build(self) -> Callable[..., pm.Model]:
        """The function that makes a task's model from a `Problem`'s data."""

    def log_density(self, weights: np.ndarray) -> np.ndarray:
        """Of each row of (class, feature)."""

    def sample(self, classes: int, rng: np.random.Generator) -> np.ndarray:
        """(class, feature)."""

    def pose(self, examples: Examples, point: bool) -> Problem:
        """The task; with ``point``, such that its mode gives the most probable weights."""


def laplace_quantile(standard: np.ndarray) -> np.ndarray:
    """The Laplace(0, 1) values at the same quantiles as standard normal ones."""
    return np.copysign(-np.log(2) - special.log_ndtr(-np.abs(standard)), standard)


@dataclass(frozen=True)
class Laplace:
    """Independent Laplace distributions."""

    location: np.ndarray
    scale: np.ndarray

    @property
    def build(self) -> Callable[..., pm.Model]:
        return models.laplace_model

    def log_density(self, weights: np.ndarray) -> np.ndarray:
        return -(np.abs(weights - self.location) / self.scale + np.log(2 * self.scale)).sum(axis=1)

    def sample(self, classes: int, rng: np.random.Generator) -> np.ndarray:
        return rng.laplace(self.location, self.scale, (classes, len(self.scale)))

    def pose(self, examples: Examples, point: bool) -> Problem:
        data = examples.data(examples.X * self.scale, self.location)

        def weights(standard: np.ndarray, _: np.random.Generator) -> np.ndarray:
            return self.location + self.scale * laplace_quantile(standard)

        if not point:
            return Problem(data, weights)
        offsets = np.column_stack([data["offsets"], examples.rivals]).T[None]
        mode = lasso_weights(
            data["design"][None], examples.labels, offsets, examples.offsets.shape[1]
        ).ravel()
        if not mode.any():
            warnings.warn(
                "The examples are too few to move any weight off the Laplace prior's peak, so MAP "
                "cannot tell the classes apart. Use inference='nuts', or a Gaussian prior.",
                stacklevel=5,
            )
        standard = np.copysign(special.ndtri_exp(-np.abs(mode) - np.log(2)), mode)
        return Problem(data, weights, mode=standard)


@dataclass(frozen=True)
class DiagonalStudent:
    """Independent Student-t distributions."""

    location: np.ndarray
    scale: np.ndarray
    freedom: float

    @property
    def build(self) -> Callable[..., pm.Model]:
        return models.diagonal_student_model

    def log_density(self, weights: np.ndarray) -> np.ndarray:
        return stats.t.logpdf(weights, self.freedom, self.location, self.scale).sum(axis=1)

    def sample(self, classes: int, rng: np.random.Generator) -> np.ndarray:
        return self.location + self.scale * rng.standard_t(self.freedom, (classes, len(self.scale)))

    def pose(self, examples: Examples, point: bool) -> Problem:
        data = examples.data(examples.X * self.scale, self.location)
        data["freedom"] = np.array(self.freedom)
        return Problem(data, lambda standard, _: self.location + self.scale * standard)
