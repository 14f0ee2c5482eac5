"""The parts of a fit that have a value per row: the PyMC model, its likelihood, simulations.

They are large and seldom needed, so they are made on demand and not saved.
"""

from __future__ import annotations

import numpy as np
import pymc as pm
import xarray as xr
from scipy import stats
from scipy.special import expit

from bayes_transfer.invariance.fitted import Fitted
from bayes_transfer.invariance.models import varying_model
from bayes_transfer.invariance.predictive import standard_noise


def model(fitted: Fitted) -> pm.Model:
    """The varying-coefficient model on the rows that were kept."""
    arrays, rows = fitted.arrays, fitted.arrays.rows
    return varying_model(
        rows.values[:, 1:][:, arrays.modelled],
        rows.target,
        rows.group,
        term_names=fitted.idata["posterior"]["term"].to_numpy().tolist(),
        environment_names=fitted.environments,
        centre=arrays.centre,
        scale=arrays.scale,
        unit=arrays.unit,
        degrees=arrays.degrees,
        binary=fitted.classes is not None,
    )


def complete(fitted: Fitted) -> xr.DataTree:
    """The posterior with its ``log_likelihood``, predictive and data groups."""
    rows, (mean, noise) = fitted.arrays.rows, _parameters(fitted)
    if noise is None:
        density = -np.logaddexp(0, mean * (1 - 2 * rows.target))
    else:
        density = stats.t.logpdf((rows.target - mean) / noise, fitted.arrays.degrees) - np.log(
            noise
        )
    simulated = replicate(fitted, np.random.default_rng(fitted.seed + 1))
    nodes = {**fitted.idata.children, **simulated.children}
    labels = np.array(fitted.environments)[rows.group]
    return xr.DataTree.from_dict(
        {name: node.to_dataset() for name, node in nodes.items()}
        | {
            "log_likelihood": _labelled(fitted, density.astype(np.float32)),
            "constant_data": xr.Dataset(
                {"row_environment_name": ("row", labels)}, {"row": np.arange(len(labels))}
            ),
        }
    )


def replicate(fitted: Fitted, rng: np.random.Generator) -> xr.DataTree:
    """The kept rows' targets, simulated in their own environments and as observed."""
    mean, noise = _parameters(fitted)
    target = fitted.arrays.rows.target
    if noise is None:
        simulated, target = _bernoulli(mean, rng), target.astype(int)
    else:
        simulated = mean + noise * standard_noise(fitted.arrays.degrees, mean.shape, rng)
    observed = xr.Dataset({"y": ("row", target.copy())}, {"row": np.arange(len(target))})
    return xr.DataTree.from_dict(
        {"posterior_predictive": _labelled(fitted, simulated), "observed_data": observed}
    )


def simulate(
    fitted: Fitted, design: np.ndarray, unknown: np.ndarray, rng: np.random.Generator
) -> xr.DataTree:
    """Targets of new rows, at a new environment in each draw."""
    sizes = fitted.idata["posterior"].sizes
    values = new_targets(fitted, design, unknown, sizes["chain"] * sizes["draw"], rng)
    return xr.DataTree.from_dict({"posterior_predictive": _labelled(fitted, values)})


def new_targets(
    fitted: Fitted, design: np.ndarray, unknown: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """The same as an array, draw x row."""
    values = fitted.arrays.predictive.simulate(design, unknown, count, fitted.arrays.degrees, rng)
    return values if fitted.classes is None else _bernoulli(values, rng)


def _bernoulli(logits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (rng.random(logits.shape) < expit(logits)).astype(np.int8)


def _parameters(fitted: Fitted) -> tuple[np.ndarray, np.ndarray | None]:
    """Each kept row's mean or logit, and its noise, as draw x row."""
    posterior, rows = fitted.idata["posterior"], fitted.arrays.rows

    def draws(name: str) -> np.ndarray:
        return np.concatenate(posterior[name].to_numpy())

    terms, slopes = rows.values[:, 1:][:, fitted.arrays.modelled], draws("environment_slope")
    mean = draws("environment_intercept")[:, rows.group]
    for e in range(len(fitted.environments)):
        mean[:, rows.group == e] += slopes[:, e] @ terms[rows.group == e].T
    return mean, draws("environment_noise")[:, rows.group] if fitted.classes is None else None


def _labelled(fitted: Fitted, values: np.ndarray) -> xr.Dataset:
    sizes = fitted.idata["posterior"].sizes
    shape = {"chain": sizes["chain"], "draw": sizes["draw"], "row": values.shape[1]}
    return xr.Dataset(
        {"y": (tuple(shape), values.reshape(*shape.values()))},
        {name: np.arange(size) for name, size in shape.items()},
    )
