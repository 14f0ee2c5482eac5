"""The labelled examples under the fit: ArviZ's groups, held-out predictions, and shortcuts."""

from __future__ import annotations

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import xarray as xr

from bayes_transfer.fewshot import fitting
from bayes_transfer.fewshot.fitted import Fitted
from bayes_transfer.fewshot.model.builder import ROW_DIMS, Rows
from bayes_transfer.fewshot.model.predictive import Head, Predictive
from bayes_transfer.fewshot.weights.problems import problem_for
from bayes_transfer.inference import forward
from bayes_transfer.inference.deferred import pm
from bayes_transfer.labels.categorical import choose

# So many float32 numbers take half a GiB.
_MAX_WHOLE = 2**27


def whole_posterior(fitted: Fitted) -> xr.Dataset:
    """The posterior with every draw's deviations on all features, if they fit in `_MAX_WHOLE`."""
    posterior, kept = fitted.idata["posterior"].to_dataset(), fitted.arrays.deviations
    runs = posterior.sizes["chain"], posterior.sizes["draw"]
    if kept is None or fitted.prior is None or np.prod(runs) * kept[0].size > _MAX_WHOLE:
        return posterior
    standard = posterior["standard"].to_numpy().reshape(-1, *posterior["standard"].shape[2:])
    rng = np.random.default_rng(fitted.seed)
    _, complete = problem_for(fitted.prior._state.density, fitted.arrays.task.rows, point=False)
    whole = fitting.whole_deviations(complete, standard, kept.shape[2], rng)
    whole[forward.evenly_spaced(len(whole), len(kept))] = kept
    dims = ("chain", "draw", "class", "component")
    return posterior.assign(deviation=(dims, whole.reshape(*runs, *kept.shape[1:])))


def constant_data(fitted: Fitted) -> xr.Dataset:
    task = fitted.arrays.task
    data = {name: (ROW_DIMS[name], values) for name, values in task.rows.items()}
    if task.loadings is not None:
        data["loadings"] = ("class", "contrast"), task.loadings
    return xr.Dataset(data, {dim: list(labels) for dim, labels in fitted.coords.items()})


def replicate(
    fitted: Fitted, posterior: xr.Dataset, model: pm.Model | None, rng: np.random.Generator
) -> xr.Dataset:
    """Replicate the training labels under every draw: by ``model``, or without one by `Head`."""
    if fitted.arrays.deviations is not None and "deviation" not in posterior:
        posterior = fitted.predictive_draws()
    task, runs = fitted.arrays.task, (posterior.sizes["chain"], posterior.sizes["draw"])
    if model is not None:
        labels = forward.evaluate(model, posterior, ["label"], {}, rng)["label"].astype(np.int16)
    else:
        step = max(2**22 // max(task.rows["offsets"].size, 1), 1)
        starts = product(range(runs[0]), range(0, runs[1], step))
        parts = (posterior.isel(chain=[chain], draw=slice(i, i + step)) for chain, i in starts)
        drawn = (Head.of(part, task.loadings)(task.rows) for part in parts)
        labels = np.concatenate([choose(each, rng.random(each[:, 0].shape)) for each in drawn])
    return label_draws(labels.reshape(*runs, len(fitted.samples)), fitted.samples)


def held_out(fitted: Fitted, predictive: Predictive) -> tuple[np.ndarray, np.ndarray]:
    """The labelled rows that were held out in turn, and their cross-validated probabilities.

    The deviations were fitted to these rows' labels, so draws of the prior take their place.
    """
    rows = fitted.arrays.task.rows
    if "scores" not in rows:
        return np.zeros(0, int), np.zeros((0, len(fitted.classes)))

    def inputs(positions: np.ndarray) -> Rows:
        data: Rows = {
            name: rows[name][positions] for name in ("scores", "described") if name in rows
        }
        if "unseen_design" in rows:
            data["unseen_design"] = np.zeros_like(rows["unseen_design"][positions])
            data["unseen_design"][:, -1] = np.linalg.norm(rows["design"][positions], axis=1)
        return data

    positions = np.flatnonzero(fitted.support.held_out)
    return positions, replace(predictive, inputs=inputs).mean(positions)


def by_class(fitted: Fitted, predictive: Predictive, shares: np.ndarray | None) -> pd.DataFrame:
    """See `FewShotClassifier.summary`."""
    labels, (rows, probabilities) = fitted.arrays.labels, held_out(fitted, predictive)
    counts = {
        "examples": np.bincount(labels, minlength=len(fitted.classes)),
        "independent": fitted.support.groups.shots(labels, len(fitted.classes)).astype(int),
        "frequency": np.nan if shares is None else shares,
    }
    if "description_share" in (posterior := fitted.idata["posterior"].dataset):
        counts["description_share"] = posterior["description_share"].to_numpy().mean(axis=(0, 1))
    measured = {
        "held_out_accuracy": probabilities.argmax(axis=1) == labels[rows],
        "held_out_probability": probabilities[np.arange(len(rows)), labels[rows]],
    }
    means = pd.DataFrame(measured, dtype=float).groupby(labels[rows]).mean()
    return pd.DataFrame(counts).join(means).set_axis(pd.Index(fitted.classes, name="class"))


def shortcuts(fitted: Fitted) -> xr.Dataset:
    """See `FewShotClassifier.shortcuts_`."""
    found, shape = fitted.arrays.shortcuts, (len(fitted.environments), len(fitted.classes))
    if found is None:
        raise AttributeError("Only a fit with `environment` looks for shortcuts. Pass one to fit.")
    cell = np.ravel_multi_index((found.environment, fitted.arrays.labels), shape)
    means = pd.DataFrame(found.presence).groupby(cell).mean()
    rates = np.array(means.reindex(range(np.prod(shape))))  # NaN where a cell has no example.
    return xr.Dataset(
        {
            "probability": ("shortcut", found.probability.copy()),
            "rate": (("shortcut", "environment", "class"), rates.T.reshape(len(rates.T), *shape)),
            "presence": (("shortcut", "sample"), found.presence.T.copy()),
        },
        {
            "shortcut": np.arange(len(found.probability)),
            "environment": list(fitted.environments),
            "class": fitted.classes,
            "sample": fitted.samples,
        },
    )


def label_draws(positions: np.ndarray, examples: np.ndarray) -> xr.Dataset:
    chains, draws, _ = positions.shape
    coords = {"chain": np.arange(chains), "draw": np.arange(draws), "example": examples}
    return xr.Dataset({"label": (tuple(coords), positions)}, coords)
