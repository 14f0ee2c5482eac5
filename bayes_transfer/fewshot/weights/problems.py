"""The coordinates in which the weights are inferred, for each kind of prior density."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
from scipy import linalg, special

from bayes_transfer.fewshot.model.builder import Rows
from bayes_transfer.fewshot.weights import models
from bayes_transfer.fewshot.weights.point_estimates import lasso_weights
from bayes_transfer.inference.deferred import pm
from bayes_transfer.priors.densities import (
    Density,
    DiagonalStudent,
    Elliptical,
    Laplace,
    times_factor,
)
from bayes_transfer.runtime.notices import warn


@dataclass(frozen=True)
class Problem:
    """A task in the coordinates in which it is inferred.

    Attributes
    ----------
    build, data : one of the reduced `models`, and its data
    weights : maps draws of that model's ``standard`` to draws of the weights (draw, class, feature)
    jump, starts, mode : as in `Recipe`
    """

    build: Callable[..., pm.Model]
    data: Rows
    weights: Callable[[np.ndarray, np.random.Generator], np.ndarray]
    jump: Callable[..., jax.Array] | None = None
    starts: tuple[np.ndarray, ...] = ()
    mode: np.ndarray | None = None


def problem_for(density: Density, rows: Rows, point: bool) -> Problem:
    """The problem of a task's ``rows``. With ``point``, its mode gives the MAP weights."""
    if isinstance(density, Elliptical):
        return _in_span(density, rows, point)
    if isinstance(density, Laplace):
        return _by_quantiles(density, rows, point)
    if isinstance(density, DiagonalStudent):
        data = _data(rows, rows["design"] * density.scale, density.location)
        data["degrees"] = np.array(density.degrees)
        return Problem(
            models.diagonal_student_model, data, lambda z, _: density.location + density.scale * z
        )
    data = _data(rows, rows["design"], np.zeros(rows["design"].shape[1]))
    return Problem(models.Unreduced(density), data, lambda standard, _: standard)


def _by_quantiles(density: Laplace, rows: Rows, point: bool) -> Problem:
    """Sample standard normals, each of which stands for the Laplace weight at its quantile."""
    data = _data(rows, rows["design"] * density.scale, density.location)

    def weights(standard: np.ndarray, _: np.random.Generator) -> np.ndarray:
        quantiles = np.copysign(-np.log(2) - special.log_ndtr(-np.abs(standard)), standard)
        return density.location + density.scale * quantiles

    if not point:
        return Problem(models.laplace_model, data, weights)
    offsets, classes = _with_rivals(data["offsets"], rows)[None], len(data["offsets"])
    mode = lasso_weights(data["design"][None], rows["labels"], offsets, classes).ravel()
    if not mode.any() and np.ptp(data["offsets"] - data["offsets"][0], axis=1).max() < 1e-9:
        warn(
            "The examples are too few to move any weight off the Laplace prior's peak, so MAP "
            "cannot tell the classes apart. Use inference='nuts', or a Gaussian prior."
        )
    standard = np.copysign(special.ndtri_exp(-np.abs(mode) - np.log(2)), mode)
    return Problem(models.laplace_model, data, weights, mode=standard)


def _in_span(density: Elliptical, rows: Rows, point: bool) -> Problem:
    """Sample only the weights' projection on the span of the labelled rows.

    That is all that the likelihood sees, and its prior ``seen`` is of the same family, so the
    reduction is exact. `_complete` then draws the rest from its prior given the projection.
    """
    gaussians, width = density.means.shape
    shares = special.softmax(density.log_proportions)
    centre = shares @ density.means
    basis = linalg.svd(rows["design"], full_matrices=False)[2]
    roots = (times_factor(basis, factor) for factor in density.factors)
    covariances = np.stack([root @ root.T for root in roots])
    # Coordinates in which the average Gaussian is white and the design's columns orthogonal.
    average = np.linalg.cholesky(np.tensordot(shares, covariances, 1))
    design = rows["design"] @ basis.T @ average
    rotation = linalg.svd(design, full_matrices=False)[2]
    change = rotation @ np.linalg.inv(average)
    design, projection = design @ rotation.T, change @ basis
    factors = np.linalg.cholesky(change @ covariances @ change.T)
    seen = replace(density, means=(density.means - centre) @ projection.T, factors=factors)

    if point:
        # At the mode the unseen part sits at its peak, instead of being integrated out.
        heights = seen.log_proportions + seen.log_volumes - density.log_volumes
        seen = replace(seen, log_proportions=special.log_softmax(heights))
        if np.isfinite(density.degrees):
            seen = replace(seen, degrees=density.degrees + width - len(basis))
            shrink = np.sqrt(density.degrees / seen.degrees)
            design, projection = design * shrink, projection / shrink
    data = _data(rows, design, centre)
    weights = partial(_complete, density, seen, projection, centre, point)
    if np.isfinite(seen.degrees):
        data["degrees"] = np.array(seen.degrees)
        return Problem(models.student_model, data, weights)
    if gaussians == 1:
        return Problem(models.gaussian_model, data, weights)
    data |= {
        "log_proportions": seen.log_proportions,
        "means": seen.means,
        "whiteners": np.tril(np.linalg.inv(factors)),
        "factors": factors,
    }
    starts = _starts(seen, data, rows)
    return Problem(models.mixture_model, data, weights, models.jump_between_modes, starts)


def _complete(
    density: Elliptical,
    seen: Elliptical,
    projection: np.ndarray,
    centre: np.ndarray,
    point: bool,
    standard: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Weights given that ``projection @ (weights - centre) = standard``, by Matheron's rule."""
    rows = standard.reshape(-1, len(projection)).astype(float)
    odds = seen.log_joint(rows)
    chosen = (odds if point else odds + rng.gumbel(size=odds.shape)).argmax(axis=1)
    weights = np.zeros((len(rows), len(centre)))
    if not point:
        rng.standard_normal(out=weights)
        if np.isfinite(density.degrees):
            chi_square = rng.chisquare(density.degrees + len(projection), (len(rows), 1))
            weights *= np.sqrt((density.degrees + seen.squared_distances(rows)) / chi_square)
    for k in np.unique(chosen):
        own, root = chosen == k, times_factor(projection, density.factors[k])
        gap = rows[own] - projection @ (density.means[k] - centre) - weights[own] @ root.T
        white = weights[own] + gap @ linalg.solve(root @ root.T, root, assume_a="pos")
        weights[own] = density.means[k] + times_factor(white, density.factors[k].T)
    return weights.reshape(*standard.shape[:2], -1)


def _starts(seen: Elliptical, data: Rows, rows: Rows) -> tuple[np.ndarray, ...]:
    """Where to look for a mixture's mode: with each class on the Gaussian that its examples
    favour, and with all classes together on each of the three highest peaks."""
    classes = len(data["offsets"])
    heights = seen.log_proportions - seen.log_volumes
    probabilities = special.softmax(_with_rivals(data["offsets"], rows).T, axis=1)
    residuals = (rows["labels"][:, None] == np.arange(classes)) - probabilities[:, :classes]
    favoured = (heights + residuals.T @ data["design"] @ seen.means.T).argmax(axis=1)
    shared = [np.full(classes, k) for k in np.argsort(-heights)[:3]]
    return tuple(seen.means[assignment].ravel() for assignment in (favoured, *shared))


def _data(rows: Rows, design: np.ndarray, centre: np.ndarray) -> Rows:
    """The data of a reduced model whose weights are measured from ``centre``."""
    return {"design": design, "offsets": rows["offsets"].T + rows["design"] @ centre}


def _with_rivals(logits: np.ndarray, rows: Rows) -> np.ndarray:
    """Append to ``logits`` (class, example) those of the outcomes whose weights are fixed."""
    return np.concatenate([logits, rows["rivals"].T]) if "rivals" in rows else logits
