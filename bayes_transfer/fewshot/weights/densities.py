"""What a fitted prior says of a new class's weights, and the task that it then poses."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from scipy import special, stats

from bayes_transfer.fewshot.point_estimates import lasso_weights
from bayes_transfer.fewshot.weights import models
from bayes_transfer.inference.deferred import pm

type Rows = Mapping[str, np.ndarray]


def reduced_data(rows: Rows, design: np.ndarray, centre: np.ndarray) -> dict[str, np.ndarray]:
    """The data of a reduced model whose weights are measured from ``centre``."""
    return {"design": design, "offsets": rows["offsets"].T + rows["design"] @ centre}


@dataclass(frozen=True)
class Problem:
    """A task in the coordinates in which it is inferred.

    Attributes
    ----------
    data : for the density's ``build``
    weights : from draws of ``standard`` to those of the weights, both (draw, class, ...)
    jump, starts, mode : as in `Recipe`
    """

    data: dict[str, np.ndarray]
    weights: Callable[[np.ndarray, np.random.Generator], np.ndarray]
    jump: Callable[..., Any] | None = None
    starts: Sequence[np.ndarray] = ()
    mode: np.ndarray | None = None


class Density(Protocol):
    """The distribution of one class's weights: p(w | base weights), equation (4.9)."""

    @property
    def build(self) -> Callable[..., pm.Model]:
        """The function that makes a task's reduced model from a `Problem`'s data."""

    @property
    def row(self) -> Any:
        """The same distribution as a PyMC ``.dist``."""

    @property
    def factor(self) -> np.ndarray:
        """Its Cholesky factor or, as a vector, its features' scales; up to a constant."""

    def log_density(self, weights: np.ndarray) -> np.ndarray:
        """Of each row of (class, feature)."""

    def sample(self, classes: int, rng: np.random.Generator) -> np.ndarray:
        """(class, feature)."""

    def pose(self, rows: Rows, point: bool) -> Problem:
        """The task of these `Task.rows`; with ``point``, its mode gives the likeliest weights."""


def with_rivals(logits: np.ndarray, rows: Rows) -> np.ndarray:
    """(outcome, example), from the logits (class, example)."""
    return np.concatenate([logits, rows["rivals"].T]) if "rivals" in rows else logits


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

    @property
    def row(self) -> Any:
        return pm.Laplace.dist(self.location, self.scale)

    @property
    def factor(self) -> np.ndarray:
        return self.scale

    def log_density(self, weights: np.ndarray) -> np.ndarray:
        return -(np.abs(weights - self.location) / self.scale + np.log(2 * self.scale)).sum(axis=1)

    def sample(self, classes: int, rng: np.random.Generator) -> np.ndarray:
        return rng.laplace(self.location, self.scale, (classes, len(self.scale)))

    def pose(self, rows: Rows, point: bool) -> Problem:
        data = reduced_data(rows, rows["design"] * self.scale, self.location)

        def weights(standard: np.ndarray, _: np.random.Generator) -> np.ndarray:
            return self.location + self.scale * laplace_quantile(standard)

        if not point:
            return Problem(data, weights)
        offsets, classes = with_rivals(data["offsets"], rows)[None], len(data["offsets"])
        mode = lasso_weights(data["design"][None], rows["labels"], offsets, classes).ravel()
        if not mode.any() and np.ptp(data["offsets"] - data["offsets"][0], axis=1).max() < 1e-9:
            warnings.warn(
                "The examples are too few to move any weight off the Laplace prior's peak, so MAP "
                "cannot tell the classes apart. Use inference='nuts', or a Gaussian prior.",
                stacklevel=7,
            )
        standard = np.copysign(special.ndtri_exp(-np.abs(mode) - np.log(2)), mode)
        return Problem(data, weights, mode=standard)


@dataclass(frozen=True)
class DiagonalStudent:
    """Independent Student-t distributions."""

    location: np.ndarray
    scale: np.ndarray
    degrees: float = field(metadata={"stored": "freedom"})

    @property
    def build(self) -> Callable[..., pm.Model]:
        return models.diagonal_student_model

    @property
    def row(self) -> Any:
        return pm.StudentT.dist(self.degrees, mu=self.location, sigma=self.scale)

    @property
    def factor(self) -> np.ndarray:
        return self.scale

    def log_density(self, weights: np.ndarray) -> np.ndarray:
        return stats.t.logpdf(weights, self.degrees, self.location, self.scale).sum(axis=1)

    def sample(self, classes: int, rng: np.random.Generator) -> np.ndarray:
        return self.location + self.scale * rng.standard_t(self.degrees, (classes, len(self.scale)))

    def pose(self, rows: Rows, point: bool) -> Problem:
        data = reduced_data(rows, rows["design"] * self.scale, self.location)
        data["degrees"] = np.array(self.degrees)
        return Problem(data, lambda standard, _: self.location + self.scale * standard)
