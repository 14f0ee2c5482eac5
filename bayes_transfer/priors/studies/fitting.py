"""The posterior of the hierarchical model, and the draws of a next study that follow from it."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from bayes_transfer.diagnostics.summaries import listed
from bayes_transfer.inference.changes import Changes, Priors
from bayes_transfer.inference.compiling.sizes import pad, standard_size
from bayes_transfer.inference.deferred import pm
from bayes_transfer.inference.options import Options, Recipe
from bayes_transfer.inference.sampling import infer
from bayes_transfer.priors.studies.model import PRIOR_NAMES, build_model, model_data
from bayes_transfer.priors.studies.reading import Studies
from bayes_transfer.priors.studies.variables import element_names

# Up to this many elements, compiling for another number of studies costs more than padding them.
_PADDED_WIDTH = 4
_NEXT_STUDIES = 20_000


def read_priors(priors: Priors | None) -> Changes:
    """Check the names of the user's priors for the hierarchical model."""
    changes = Changes.of(priors, None)
    if unknown := [name for name in changes.priors if name not in PRIOR_NAMES]:
        raise ValueError(
            f"priors names {unknown}, which the model does not have. It takes "
            f"{list(PRIOR_NAMES)}: the studies' mean, and the standard deviation between them."
        )
    return changes


def check_bounded(studies: Studies, changes: Changes) -> None:
    """Refuse counts that bound the mean on one side only, unless the user's prior bounds it."""
    if not (counts := studies.counts) or "mean" in changes.priors:
        return
    if not counts.events.any() or (counts.binomial and (counts.events == counts.totals).all()):
        which, side = ("nothing but", "high") if counts.events.any() else ("no", "low")
        raise ValueError(
            f"The studies {listed(studies.names)} have {which} events, so they cannot say how "
            f"{side} the rate is. Say what you believe of the mean log odds or log rate, as in "
            "priors={'mean': pm.Normal.dist(centre, 2)}."
        )


def plain_model(studies: Studies, changes: Changes) -> pm.Model:
    """The model as the user sees it, with its labels."""
    if changes.lost:
        raise ValueError(
            "This prior was learnt with a distribution in priors= that a file cannot hold, since "
            "it is code. To see or refit its model, call learn_prior again. All else still works."
        )
    data = model_data(studies.estimates, studies.covariances)
    del data["geometry"]
    data |= studies.counts.data if studies.counts else {}
    coords = {"study": studies.names, "element": element_names(studies.variables)}
    return build_model(**data, priors=changes.priors, coords=coords)


def recipes(studies: Studies, changes: Changes) -> Callable[[dict[str, np.ndarray]], Recipe]:
    """From `model_data` to the model that is sampled. Equal priors share a compilation."""
    if changes:
        plain_model(studies, changes)  # This refuses what is no distribution of the right shape.
    if (form := changes.to_json())["lost"]:
        return partial(Recipe, partial(build_model, priors=changes.priors))
    return partial(Recipe, _with_priors, settings={"form": json.dumps(form)})


def _with_priors(form: str, **data: Any) -> pm.Model:
    return build_model(**data, priors=Changes.from_json(json.loads(form)).priors)


def sample_studies(
    recipe: Callable[[dict[str, np.ndarray]], Recipe],
    studies: Studies,
    options: Options,
    rng: np.random.Generator,
) -> xr.DataTree:
    """The posterior and the sampler's statistics, checked for convergence."""
    estimates, covariances = studies.estimates, studies.covariances
    data, (count, width) = model_data(estimates, covariances), estimates.shape
    centre, unit = data["centre"], data["unit"]
    if width <= _PADDED_WIDTH:  # A study of so vast a variance says nothing.
        data["estimates"] = centre + pad(estimates - centre, standard_size(count))
        data["covariances"] = pad(covariances, standard_size(count))
        data["covariances"][count:] = 1e16 * unit @ unit.T
    if studies.counts:
        data |= {name: pad(x, standard_size(count)) for name, x in studies.counts.data.items()}
    noise = rng.normal(size=(2, 2000, width))
    guide = {
        "mean": centre + noise[0] @ unit.T / np.sqrt(count),
        "spread": np.linalg.norm(unit, axis=1) * np.exp(noise[1] - 1),
    }
    options = replace(options, omit=("estimate",), guide=guide)
    idata = infer(recipe(data), options, rng)
    posterior = idata["posterior"].to_dataset()
    if (posterior["spread"] < 0).any():
        raise ValueError(
            "The prior of 'spread' allows negative values, but it is a standard deviation. Use one "
            "such as pm.HalfNormal.dist(1)."
        )
    posterior = posterior.drop_vars(["white_mean", "white_below"], errors="ignore")
    return xr.DataTree.from_dict({"posterior": posterior, "sample_stats": idata["sample_stats"]})


def next_studies(idata: xr.DataTree, rng: np.random.Generator) -> np.ndarray:
    """The true values of new studies, as (study, element). Each posterior draw gives several."""
    draws = {name: np.concatenate(x.to_numpy()) for name, x in idata["posterior"].data_vars.items()}
    count, width = draws["mean"].shape
    noise = rng.normal(size=(count, -(-_NEXT_STUDIES // (2 * count)), width))
    if width > 1:
        values, axes = np.linalg.eigh(draws["correlation"])
        noise = noise * np.sqrt(np.maximum(values, 0))[:, None] @ axes.mT
    deviations = draws["spread"][:, None] * np.concatenate([noise, -noise], axis=1)
    return (draws["mean"][:, None] + deviations).reshape(-1, width)
