"""The PyMC models of a few-shot task under a weight prior: equation (4.5) of the thesis.

Each samples ``standard`` (class, component), the weights in the coordinates that the prior's
`Density` chose. Arguments shared by the builders:

design : (example, component)
    The features in those coordinates.
offsets : (example, class)
    The rest of the logits: those of the prior's mean, and the log of each class's count.
rivals : (example, rival)
    The logits of classes whose weights are fixed; they come after the others. Often there are none.
labels : (example,)
    Positions among the classes and rivals.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayes_transfer.inference.deferred import pm, pt

DIMS = ("class", "component")
type Coords = Mapping[str, Any] | None


def gaussian_model(coords: Coords = None, **task: np.ndarray) -> pm.Model:
    """``standard ~ Normal(0, 1)``."""
    with empty_model(task, coords) as model:
        observe(pm.Normal("standard", dims=DIMS), task)
    return model


def student_model(freedom: np.ndarray, coords: Coords = None, **task: np.ndarray) -> pm.Model:
    """Each class's ``standard`` is a spherical multivariate Student-t."""

    def log_density(value: Any, freedom: Any, mean: Any) -> Any:
        size = mean.shape[-1]
        constant = pt.gammaln((freedom + size) / 2) - pt.gammaln(freedom / 2)
        squares = pt.sqr(value - mean).sum(axis=-1)
        return (
            constant
            - (size * pt.log(np.pi * freedom) + (freedom + size) * pt.log1p(squares / freedom)) / 2
        )

    def draw(freedom: Any, mean: Any, rng: np.random.Generator, size: Any) -> np.ndarray:
        spread = np.sqrt(freedom / rng.chisquare(freedom, size))
        return mean + spread[..., None] * rng.normal(size=(*size, mean.shape[-1]))

    with empty_model(task, coords) as model:
        # pm.MvStudentT would solve with the identity matrix at every step.
        parameters = pm.Data("freedom", freedom), np.zeros(task["design"].shape[1])
        observe(_vectors(parameters, log_density, draw, "(),(r)->(r)", task), task)
    return model


def diagonal_student_model(
    freedom: np.ndarray, coords: Coords = None, **task: np.ndarray
) -> pm.Model:
    """``standard ~ StudentT(freedom)``, each element by itself."""
    with empty_model(task, coords) as model:
        observe(pm.StudentT("standard", pm.Data("freedom", freedom), sigma=1, dims=DIMS), task)
    return model


def laplace_model(coords: Coords = None, **task: np.ndarray) -> pm.Model:
    """Laplace(0, 1) weights, as the same quantile of ``standard ~ Normal(0, 1)``.

    NUTS is then spared the kink of the Laplace density in each of thousands of dimensions.
    """
    with empty_model(task, coords) as model:
        standard = pm.Normal("standard", dims=DIMS)
        sign = pt.switch(standard < 0, -1.0, 1.0)
        observe(-sign * pt.log(pt.erfc(sign * standard / np.sqrt(2))), task)
    return model


def mixture_model(
    log_proportions: np.ndarray,
    means: np.ndarray,
    whiteners: np.ndarray,
    factors: np.ndarray,
    coords: Coords = None,
    **task: np.ndarray,
) -> pm.Model:
    """Each class's ``standard`` is a mixture of Gaussians, with the assignment summed out.

    ``factors`` are the Cholesky factors of their covariances, and ``whiteners`` their inverses.
    """

    def log_density(value: Any, log_proportions: Any, means: Any, whiteners: Any, _: Any) -> Any:
        white = (whiteners * (value[..., None, None, :] - means[..., None, :])).sum(axis=-1)
        log_scale = pt.log(pt.diagonal(whiteners, axis1=-2, axis2=-1) / np.sqrt(2 * np.pi))
        return pt.logsumexp(log_proportions + (log_scale - white**2 / 2).sum(axis=-1), axis=-1)

    def draw(*parameters: np.ndarray, rng: np.random.Generator, size: Any) -> np.ndarray:
        shapes = (log_proportions.shape, means.shape, whiteners.shape, factors.shape)
        shares, centres, _, roots = map(np.reshape, parameters, shapes)
        chosen = rng.choice(len(shares), size, p=np.exp(shares))
        return (
            centres[chosen] + (roots[chosen] @ rng.normal(size=(*size, means.shape[1], 1)))[..., 0]
        )

    with empty_model(task, coords) as model:
        parameters = (
            pm.Data("log_proportions", log_proportions),
            pm.Data("means", means),
            pm.Data("whiteners", whiteners),
            pm.Data("factors", factors),
        )
        signature = "(k),(k,r),(k,r,r),(k,r,r)->(r)"
        observe(_vectors(parameters, log_density, draw, signature, task), task)
    return model


def leap_between_modes(key: jax.Array, position: jax.Array, data: Mapping[str, Any]) -> jax.Array:
    """A move between the modes of `mixture_model` that leaves its posterior unchanged.

    Draw each class's assignment given its weights, and hold the weights fixed in that Gaussian's
    own standard coordinates. Only the proportions and the likelihood then tell assignments apart,
    however far apart the Gaussians lie, so each class draws a new one. Last, all classes try a
    common relabelling, since a softmax cannot see a shift of them all.
    """
    means, whiteners, shares = data["means"], data["whiteners"], data["log_proportions"]
    standard = position.reshape(-1, means.shape[1])
    classes, examples = jnp.arange(len(standard)), jnp.arange(len(data["labels"]))
    keys = jax.random.split(key, 4)
    first, second = jax.random.gumbel(keys[0], (2, len(classes), len(means)))

    white = (whiteners * (standard[:, None, None] - means[:, None])).sum(axis=-1)
    log_scale = jnp.log(jnp.diagonal(whiteners, axis1=1, axis2=2))
    chosen = (shares + (log_scale - white**2 / 2).sum(axis=-1) + first).argmax(axis=1)
    # (class, Gaussian, component) and (class, Gaussian, example)
    places = means + (data["factors"] * white[classes, chosen][:, None, None]).sum(axis=-1)
    logits = (places[:, :, None] * data["design"]).sum(axis=-1) + data["offsets"].T[:, None]

    def log_weight(assignment: jax.Array) -> jax.Array:
        every = jnp.concatenate([logits[classes, assignment], data["rivals"].T])
        likelihood = jax.nn.log_softmax(every, axis=0)[data["labels"], examples]
        return shares[assignment].sum() + likelihood.sum()

    def redraw(c: jax.Array, assignment: jax.Array) -> jax.Array:
        weights = jax.vmap(lambda k: log_weight(assignment.at[c].set(k)))(jnp.arange(len(means)))
        return assignment.at[c].set((weights + second[c]).argmax())

    chosen = jax.lax.fori_loop(0, len(classes), redraw, chosen)
    other = jax.random.permutation(keys[1], len(means))[chosen]
    accepted = log_weight(other) - log_weight(chosen) > jnp.log(jax.random.uniform(keys[2]))
    return places[classes, jnp.where(accepted, other, chosen)].ravel()


def empty_model(task: Mapping[str, np.ndarray], coords: Coords) -> pm.Model:
    """A model with the dimensions of ``task``."""
    (examples, components), classes = task["design"].shape, task["offsets"].shape[1]
    sizes = {"example": examples, "component": components, "class": classes}
    return pm.Model(coords={**{dim: np.arange(n) for dim, n in sizes.items()}, **(coords or {})})


def observe(weights: Any, task: Mapping[str, np.ndarray]) -> None:
    """Add the softmax likelihood to the current model."""
    design = pm.Data("design", task["design"], dims=("example", "component"))
    logits = design @ weights.T + pm.Data("offsets", task["offsets"], dims=("example", "class"))
    rivals = pm.Data("rivals", task["rivals"], dims=("example", "rival"))
    if task["rivals"].size:
        logits = pt.concatenate([logits, rivals], axis=1)
    observed = pm.Data("labels", task["labels"], dims="example")
    pm.Categorical("label", logit_p=logits, observed=observed, dims="example")


def _vectors(
    parameters: tuple[Any, ...],
    log_density: Any,
    draw: Any,
    signature: str,
    task: Mapping[str, np.ndarray],
) -> Any:
    shape = (task["offsets"].shape[1], task["design"].shape[1])
    return pm.CustomDist(
        "standard",
        *parameters,
        logp=log_density,
        random=draw,
        signature=signature,
        shape=shape,
        dims=DIMS,
        support_point=lambda *_: pt.zeros(shape),
    )
