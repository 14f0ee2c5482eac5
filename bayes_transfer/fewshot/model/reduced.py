"""`softmax_model` in the form that is quickest to sample. Tests hold the two together.

Logits lie class by class, the temperature is sampled through a map that makes its posterior nearly
standard normal, and what the likelihood cannot see is drawn afterwards. The default model's arrays
are padded to a few standard sizes, so that one more photo or class seldom needs a new compilation.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from bayes_transfer.fewshot.model.builder import Task, Tensors, description_share, environment_term
from bayes_transfer.fewshot.model.temperature import Marginal, log_prior, transported
from bayes_transfer.inference.compiling.sizes import pad, standard_size
from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.inference.options import Recipe

# The logit of a class that is only padding.
_ABSENT = -1e4


def default_model(**arrays: np.ndarray) -> pm.Model:
    """The model whose deviations are Gaussian or, if there are no ``loadings``, averaged out."""
    with pm.Model(check_bounds=False) as model:
        data, deviations = as_data(arrays), 0
        if "loadings" in data:
            model.add_coord("component", range(arrays["design"].shape[1]))
            model.add_coord("contrast", range(arrays["loadings"].shape[1]))
            weights = data["loadings"] @ pm.Normal("deviation", dims=("component", "contrast")).T
            deviations = weights @ data["design"].T
        observe(deviations, data)
    return model


def redraw_temperature(
    key: jax.Array, position: jax.Array, data: Mapping[str, jax.Array], log_density: Callable
) -> jax.Array:
    """A Gibbs step for `default_model`'s temperature, on a grid that holds its present value.

    With few or doubtful labels it has a second mode near zero, and trajectories seldom cross.
    """
    index = data["design"].shape[1] * data["loadings"].shape[1]
    grid = (position[index] + jnp.arange(8) + 4) % 8 - 4
    candidates = jnp.tile(position, (8, 1)).at[:, index].set(grid)
    densities = jax.vmap(log_density, (0, None))(candidates, data)
    chosen = candidates[jax.random.categorical(key, jnp.nan_to_num(densities, nan=-jnp.inf))]
    return jnp.where(abs(position[index]) < 4, chosen, position)


def as_data(arrays: Mapping[str, np.ndarray]) -> Tensors:
    return {name: pm.Data(name, values) for name, values in arrays.items()}


def observe(deviations: pt.TensorVariable, data: Tensors) -> None:
    """Add the likelihood, whose logits (class, example) get each further term that has ``data``."""
    from pytensor.gradient import disconnected_grad

    logits = deviations + data["offsets"]
    if "transport" in data:
        log, slope = transported(pm.Flat("normal"), data["transport"], pt)
        location, scale, null, null_location = (data["temperature_prior"][i] for i in range(4))
        prior = log_prior(log, location, scale, null, null_location, pt)
        pm.Potential("prior", prior + slope)
        scores = data["scores"] + (_described(data) if "described" in data else 0)
        logits += pm.Deterministic("temperature", pt.exp(log)) * scores
    if "membership" in data:
        logits += environment_term(data).T
    if "rivals" in data:
        logits = pt.concatenate([logits, data["rivals"]])
    logits -= disconnected_grad(logits.max(axis=0))
    own = (logits * data["indicators"]).sum(axis=0) - pt.log(pt.exp(logits).sum(axis=0))
    pm.modelcontext(None).add_coord("example", range(len(data["labels"].get_value())))
    observed = {"observed": data["labels"], "dims": "example", "dtype": "int64"}
    pm.CustomDist("label", data["weight"] * own, logp=lambda _, own: own, **observed)


def _described(data: Tensors) -> pt.TensorVariable:
    """The trust has a map of its own, and the agreements enter by their likelihood ratios."""
    logit, slope = transported(pm.Flat("trust_normal"), data["trust_transport"], pt)
    prior = -(((logit - data["trust_prior"][0]) / data["trust_prior"][1]) ** 2) / 2
    ratios = pt.softplus(logit + data["trust_terms"][0]) - pt.softplus(logit)
    pm.Potential("agreements", prior + slope + ratios.sum())
    pm.Deterministic("trust", pt.sigmoid(logit))
    pm.modelcontext(None).add_coord("class", range(len(data["described"].get_value())))
    return description_share(logit, data["trust_terms"])[:, None] * data["described"]


def recipe_of(task: Task, marginal: Marginal | None, own: Recipe | None = None) -> Recipe:
    """Add the task's data to a weight prior's ``own`` recipe, or give them to `default_model`."""
    rows = task.rows
    (examples, classes), labels = rows["offsets"].shape, rows["labels"]
    padded = own is None and task.environments is None and "rivals" not in rows
    sizes = (standard_size(classes), standard_size(examples)) if padded else (classes, examples)
    outcomes = sizes[0] + (rows["rivals"].shape[1] if "rivals" in rows else 0)
    data = {
        "offsets": pad(rows["offsets"].T, *sizes, fill=_ABSENT),
        "labels": pad(labels, sizes[1]),
        "weight": pad(rows.get("weight", np.ones(examples)), sizes[1]),
    }
    data["offsets"][0, examples:] = 0
    data["indicators"] = (data["labels"] == np.arange(outcomes)[:, None]).astype(float)
    if task.temperature is not None and marginal is not None:
        data["scores"] = pad(rows["scores"].T, *sizes)
        data["temperature_prior"] = task.temperature.as_array()
        data["transport"] = marginal.transport()
    if (trust := task.trust) is not None:
        data["described"] = pad(rows["described"].T, *sizes)
        data["trust_prior"] = np.array([trust.location, trust.scale])
        data["trust_terms"] = pad(trust.terms(), 3, sizes[0])
        data["trust_transport"] = Marginal(*trust.log_density()).transport()
    if task.loadings is not None:
        width = rows["design"].shape[1]
        width = min(components_for(*sizes), standard_size(width)) if padded else width
        data["design"] = pad(rows["design"], sizes[1], width)
        data["loadings"] = pad(task.loadings, sizes[0], sizes[0] - 1)
    if task.environments is not None:
        data |= task.environments.data(rows)
    if "rivals" in rows:
        data["rivals"] = rows["rivals"].T
    return replace(own, data={**data, **own.data}) if own else Recipe(default_model, data)


def components_for(classes: int, examples: int) -> int:
    """How many of the labelled rows' principal directions the default model samples, at most.

    The data say little about the others, which keep their prior. The centre uses every direction.
    """
    return min(standard_size(examples), max(2048 // (standard_size(classes) - 1), 4), 64)
