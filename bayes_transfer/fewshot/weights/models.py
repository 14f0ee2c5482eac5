"""The reduced models of a few-shot task under each kind of weight prior.

Each samples ``standard`` (class, coordinate): the deviations in the coordinates that the prior's
`Problem` chose, in which ``design`` (example, coordinate) gives the features. `model.reduced`
describes the other data and ``terms``.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from bayes_transfer.fewshot.model import reduced
from bayes_transfer.fewshot.model.builder import Tensors
from bayes_transfer.fewshot.model.reduced import Terms
from bayes_transfer.fewshot.model.temperature import Array, transported
from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.priors.densities import Density, add_rows

DIMS = ("class", "coordinate")


def reduced_model(
    deviations: Callable[[Tensors], pt.TensorVariable],
    terms: Terms,
    arrays: Mapping[str, np.ndarray],
) -> pm.Model:
    """``deviations(data)`` adds ``standard`` to the model, and returns the deviations."""
    shape = len(arrays["offsets"]), arrays["design"].shape[1]
    with pm.Model(coords=dict(zip(DIMS, map(range, shape), strict=True)), model=None) as model:
        data = reduced.as_data(arrays)
        reduced.observe(deviations(data) @ data["design"].T, terms, data)
    return model


@dataclass(frozen=True)
class Unreduced:
    """Builds the model under any ``density``. Equal builders share one compilation."""

    density: Density

    def __call__(self, terms: Terms, **arrays: np.ndarray) -> pm.Model:
        return reduced_model(lambda _: add_rows("standard", self.density.row, DIMS), terms, arrays)


def gaussian_model(terms: Terms, **arrays: np.ndarray) -> pm.Model:
    """``standard ~ Normal(0, 1)``."""
    return reduced_model(lambda _: pm.Normal("standard", dims=DIMS), terms, arrays)


def student_model(terms: Terms, **arrays: np.ndarray) -> pm.Model:
    """Each class's ``standard`` is a spherical multivariate Student-t."""

    def deviations(data: Tensors) -> pt.TensorVariable:
        standard, degrees = pm.Flat("standard", dims=DIMS), data["degrees"]
        squares, width = pt.sqr(standard).sum(axis=1), arrays["design"].shape[1]
        pm.Potential("student", -(degrees + width) / 2 * pt.log1p(squares / degrees))
        return standard

    return reduced_model(deviations, terms, arrays)


def diagonal_student_model(terms: Terms, **arrays: np.ndarray) -> pm.Model:
    """``standard ~ StudentT``, each element by itself."""
    return reduced_model(
        lambda data: pm.StudentT("standard", data["degrees"], sigma=1, dims=DIMS), terms, arrays
    )


def laplace_model(terms: Terms, **arrays: np.ndarray) -> pm.Model:
    """Laplace(0, 1) weights, as the same quantile of ``standard ~ Normal(0, 1)``.

    NUTS is then spared the kink of the Laplace density in each of thousands of dimensions.
    """

    def deviations(_: Tensors) -> pt.TensorVariable:
        standard = pm.Normal("standard", dims=DIMS)
        sign = pt.switch(standard < 0, -1.0, 1.0)
        return -sign * pt.log(pt.erfc(sign * standard / np.sqrt(2)))

    return reduced_model(deviations, terms, arrays)


def mixture_model(terms: Terms, **arrays: np.ndarray) -> pm.Model:
    """Each class's ``standard`` is a mixture of Gaussians, with the assignment summed out.

    ``factors`` are the Cholesky factors of their covariances, and ``whiteners`` their inverses.
    """

    def deviations(data: Tensors) -> pt.TensorVariable:
        standard = pm.Flat("standard", dims=DIMS)
        pm.Potential("mixture", pt.logsumexp(_assignments(standard, data, pt)[1], axis=1))
        return standard

    return reduced_model(deviations, terms, arrays)


def jump_between_modes(
    key: jax.Array, position: jax.Array, data: Mapping[str, jax.Array], _: object
) -> jax.Array:
    """A move between the modes of `mixture_model` that leaves its posterior unchanged.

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
    """Each class in each Gaussian's standard coordinates, and the log odds of that Gaussian."""
    whiteners = data["whiteners"]
    white = (whiteners * (standard[:, None, None] - data["means"][:, None])).sum(axis=-1)
    log_scale = xp.log(xp.diagonal(whiteners, axis1=1, axis2=2))
    return white, data["log_proportions"] + (log_scale - white**2 / 2).sum(axis=-1)
