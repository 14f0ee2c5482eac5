"""Draws that need no inference: from a model's prior, and of new rows given posterior draws.

They come from PyMC's own functions, run in NumPy: compiling would take longer than they do.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import xarray as xr

from bayes_transfer.data.validation import positive_integer
from bayes_transfer.inference.deferred import pm

PRIOR_DRAWS = 500


def prior_predictive(
    model: pm.Model, draws: int, rng: np.random.Generator | int, names: Sequence[str] | None = None
) -> xr.DataTree:
    """``prior``, ``prior_predictive`` and ``observed_data``, perhaps of some variables only."""
    with _quietly() as settings:
        return pm.sample_prior_predictive(
            positive_integer("draws", draws), model, names, random_seed=rng, **settings
        )


def prior_groups(model: pm.Model, posterior: xr.Dataset, seed: int) -> dict[str, xr.Dataset]:
    """``prior`` and ``log_prior``, which ArviZ compares with the posterior and perturbs it by.

    A variable's log prior is summed over its elements. A flat prior has no draws to give.
    """
    from pytensor.graph.replace import vectorize_graph

    free = [variable for variable in model.free_RVs if variable.name in posterior]
    values = [variable.type() for variable in model.free_RVs]
    by_variable = dict(zip(model.free_RVs, values, strict=True))
    terms = [pm.logp(v, by_variable[v], warn_rvs=False).sum() for v in free]
    drawn = {by_variable[v]: pm.math.as_tensor(posterior[v.name].to_numpy()) for v in free}
    groups = {}
    with _quietly() as settings:
        if len(free) == len(values):
            terms = vectorize_graph(pm.pytensorf.replace_vars_in_graphs(terms, by_variable), drawn)
            logs = pm.compile([], terms, **settings["compile_kwargs"])()
            named = {v.name: (("chain", "draw"), x) for v, x in zip(free, logs, strict=True)}
            groups["log_prior"] = xr.Dataset(named, posterior[["chain", "draw"]].coords)
    if not any(isinstance(v.owner.op, pm.Flat.rv_type | pm.HalfFlat.rv_type) for v in free):
        names = [str(name) for name in posterior if name in model.named_vars]
        groups["prior"] = prior_predictive(model, PRIOR_DRAWS, seed, names)["prior"].to_dataset()
    return groups


def evaluate(
    model: pm.Model,
    posterior: xr.Dataset,
    names: Sequence[str],
    data: Mapping[str, np.ndarray],
    rng: np.random.Generator | int,
) -> dict[str, np.ndarray]:
    """Draws (draw, ...) of the named variables, after ``pm.set_data`` has changed ``model``.

    This is how an estimator predicts from a model that the user has changed. A variable with an
    element for each row is drawn anew, since the fitted ones belong to other rows.
    """
    pm.set_data({name: data[name] for name in data if name in model.named_vars}, model=model)
    rows = {model.named_vars_to_dims.get(name, [None])[0] for name in data if name in model}
    kept = [
        variable.name
        for variable in model.free_RVs
        if not (rows - {None}) & set(model.named_vars_to_dims.get(variable.name, ()))
    ]
    with _quietly() as settings:
        drawn = pm.sample_posterior_predictive(
            posterior[kept],
            model,
            var_names=list(names),
            freeze_vars=kept,
            random_seed=rng,
            progressbar=False,
            return_inferencedata=False,
            **settings,
        )
    return {name: drawn[name].reshape(-1, *drawn[name].shape[2:]) for name in names}


def evenly_spaced(total: int, most: int) -> np.ndarray:
    """The positions of at most so many of ``total`` draws."""
    return np.linspace(0, total - 1, min(most, total)).astype(int)


def thinned(posterior: xr.Dataset, most: int) -> xr.Dataset:
    """At most so many evenly spaced draws, as one chain."""
    chains, draws = posterior.sizes["chain"], posterior.sizes["draw"]
    chosen = evenly_spaced(chains * draws, most)
    chain, draw = (xr.Variable("draw", index) for index in np.divmod(chosen, draws))
    picked = posterior.drop_vars(["chain", "draw"]).isel(chain=chain, draw=draw)
    return picked.expand_dims(chain=[0]).assign_coords(draw=np.arange(len(chosen)))


@contextmanager
def _quietly() -> Iterator[dict[str, dict]]:
    """Silence PyMC's log, and give the arguments that keep it from compiling."""
    from pytensor.compile.mode import Mode

    logger = logging.getLogger("pymc")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield {"compile_kwargs": {"mode": Mode("py", "fast_compile")}}
    finally:
        logger.setLevel(level)
