"""The reduced model of a few-shot task under each kind of weight prior.

It samples ``standard`` (class, coordinate): the deviations in coordinates that suit the prior, in
which ``design`` (example, coordinate) gives the features. `model.reduced` describes the other data.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg, special

from bayes_transfer.fewshot.model import reduced
from bayes_transfer.fewshot.model.builder import Rows
from bayes_transfer.fewshot.model.temperature import Array, transported
from bayes_transfer.fewshot.weights.point_estimates import lasso_weights
from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.inference.options import Recipe
from bayes_transfer.priors.densities import (
    Density,
    DiagonalStudent,
    Elliptical,
    Laplace,
    add_rows,
    times_factor,
)
from bayes_transfer.runtime.notices import warn

# Maps draws of ``standard`` to draws of the weights (draw, class, feature).
type Completion = Callable[[np.ndarray, np.random.Generator], np.ndarray]
# The recipe still lacks the data that `reduced.recipe_of` adds.
type Problem = tuple[Recipe, Completion]

DIMS = ("class", "coordinate")


def problem_for(density: Density, rows: Rows, point: bool) -> Problem:
    """The problem of a task's ``rows``. With ``point``, its mode gives the MAP weights."""
    if isinstance(density, Elliptical):
        return _in_span(density, rows, point)
    if isinstance(density, Laplace):
        return _by_quantiles(density, rows, point)
    if isinstance(density, DiagonalStudent):
        data = _data(rows, rows["design"] * density.scale, density.location)
        data["degrees"] = np.array(density.degrees)
        recipe = Recipe(weights_model, data, {"prior": "diagonal student"})
        return recipe, lambda standard, _: density.location + density.scale * standard
    data = _data(rows, rows["design"], np.zeros(rows["design"].shape[1]))
    return Recipe(_Unreduced(density), data), lambda standard, _: standard


def weights_model(prior: str | Density, **arrays: np.ndarray) -> pm.Model:
    """The model in which ``standard`` follows a named kind of ``prior``, or any density."""
    shape = len(arrays["offsets"]), arrays["design"].shape[1]
    with pm.Model(coords=dict(zip(DIMS, map(range, shape), strict=True)), model=None) as model:
        data = reduced.as_data(arrays)
        if not isinstance(prior, str):
            deviations = add_rows("standard", prior.row, DIMS)
        elif prior == "gaussian":
            deviations = pm.Normal("standard", dims=DIMS)
        elif prior == "diagonal student":  # Each element by itself.
            deviations = pm.StudentT("standard", data["degrees"], sigma=1, dims=DIMS)
        elif prior == "student":  # Each class's is a spherical multivariate Student-t.
            deviations, degrees = pm.Flat("standard", dims=DIMS), data["degrees"]
            squares = pt.sqr(deviations).sum(axis=1)
            pm.Potential("student", -(degrees + shape[1]) / 2 * pt.log1p(squares / degrees))
        elif prior == "mixture":  # Of Gaussians, with each class's assignment summed out.
            deviations = pm.Flat("standard", dims=DIMS)
            pm.Potential("mixture", pt.logsumexp(_assignments(deviations, data, pt)[1], axis=1))
        elif prior == "laplace":  # See `_by_quantiles`.
            standard = pm.Normal("standard", dims=DIMS)
            sign = pt.switch(standard < 0, -1.0, 1.0)
            deviations = -sign * pt.log(pt.erfc(sign * standard / np.sqrt(2)))
        reduced.observe(deviations @ data["design"].T, data)
    return model


@dataclass(frozen=True)
class _Unreduced:
    """Builds the model under any ``density``. Equal builders share one compilation."""

    density: Density

    def __call__(self, **arrays: np.ndarray) -> pm.Model:
        return weights_model(self.density, **arrays)


def _by_quantiles(density: Laplace, rows: Rows, point: bool) -> Problem:
    """Sample standard normals, each of which stands for the Laplace weight at its quantile.

    NUTS is then spared the kink of the Laplace density in each of thousands of dimensions.
    """
    data = _data(rows, rows["design"] * density.scale, density.location)
    recipe = Recipe(weights_model, data, {"prior": "laplace"})

    def weights(standard: np.ndarray, _: np.random.Generator) -> np.ndarray:
        quantiles = np.copysign(-np.log(2) - special.log_ndtr(-np.abs(standard)), standard)
        return density.location + density.scale * quantiles

    if not point:
        return recipe, weights
    offsets, classes = _with_rivals(data["offsets"], rows)[None], len(data["offsets"])
    mode = lasso_weights(data["design"][None], rows["labels"], offsets, classes).ravel()
    if not mode.any() and np.ptp(data["offsets"] - data["offsets"][0], axis=1).max() < 1e-9:
        warn(
            "The examples are too few to move any weight off the Laplace prior's peak, so MAP "
            "cannot tell the classes apart. Use inference='nuts', or a Gaussian prior."
        )
    standard = np.copysign(special.ndtri_exp(-np.abs(mode) - np.log(2)), mode)
    return replace(recipe, mode=standard), weights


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
        return Recipe(weights_model, data, {"prior": "student"}), weights
    if gaussians == 1:
        return Recipe(weights_model, data, {"prior": "gaussian"}), weights
    data |= {
        "log_proportions": seen.log_proportions,
        "means": seen.means,
        "whiteners": np.tril(np.linalg.inv(factors)),
        "factors": factors,
    }
    recipe = Recipe(weights_model, data, {"prior": "mixture"}, jump=jump_between_modes)
    return replace(recipe, starts=_starts(seen, data, rows)), weights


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


def jump_between_modes(
    key: jax.Array, position: jax.Array, data: Mapping[str, jax.Array], _: object
) -> jax.Array:
    """A move between the modes of a mixture's model that leaves its posterior unchanged.

    Draw each class's assignment given its weights, and hold the weights fixed in that Gaussian's
    own standard coordinates. Only the proportions and the likelihood then tell assignments apart,
    however far apart the Gaussians lie, so each class draws a new one. Last, all classes try a
    common relabelling, since a softmax cannot see a shift of them all.
    """
    means, shares, fixed = data["means"], data["log_proportions"], data["offsets"]
    standard, rest = jnp.split(position, [len(fixed) * means.shape[1]])
    if rest.size:  # What follows the weights is the temperature.
        fixed += jnp.exp(transported(rest[0], data["transport"], jnp)[0]) * data["scores"]
    classes, keys = jnp.arange(len(fixed)), jax.random.split(key, 4)
    first, second = jax.random.gumbel(keys[0], (2, len(classes), len(means)))

    white, odds = _assignments(standard.reshape(len(fixed), -1), data, jnp)
    chosen = (odds + first).argmax(axis=1)
    # (class, Gaussian, coordinate) and (class, Gaussian, example)
    places = means + (data["factors"] * white[classes, chosen][:, None, None]).sum(axis=-1)
    logits = (places[:, :, None] * data["design"]).sum(axis=-1) + fixed[:, None]

    def log_weight(assignment: jax.Array) -> jax.Array:
        every = jnp.concatenate([logits[classes, assignment], data.get("rivals", fixed[:0])])
        likelihood = jax.nn.log_softmax(every, axis=0) * data["indicators"] * data["weight"]
        return shares[assignment].sum() + likelihood.sum()

    def redraw(c: jax.Array, assignment: jax.Array) -> jax.Array:
        weights = jax.vmap(lambda k: log_weight(assignment.at[c].set(k)))(jnp.arange(len(means)))
        return assignment.at[c].set((weights + second[c]).argmax())

    chosen = jax.lax.fori_loop(0, len(classes), redraw, chosen)
    other = jax.random.permutation(keys[1], len(means))[chosen]
    accepted = log_weight(other) - log_weight(chosen) > jnp.log(jax.random.uniform(keys[2]))
    return jnp.append(places[classes, jnp.where(accepted, other, chosen)], rest)


def _assignments(standard: Array, data: Mapping[str, Array], xp: ModuleType) -> tuple[Array, Array]:
    """Each class in each Gaussian's standard coordinates, and the log odds of that Gaussian.

    The ``whiteners`` invert the ``factors``, which are the Cholesky factors of the covariances.
    """
    whiteners = data["whiteners"]
    white = (whiteners * (standard[:, None, None] - data["means"][:, None])).sum(axis=-1)
    log_scale = xp.log(xp.diagonal(whiteners, axis1=1, axis2=2))
    return white, data["log_proportions"] + (log_scale - white**2 / 2).sum(axis=-1)
