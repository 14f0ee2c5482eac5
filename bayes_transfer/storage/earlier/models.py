"""The PyMC models of fits in files of formats 1 and 2. Their priors must stay as they are."""

from __future__ import annotations

import numpy as np

from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.regression.design.observations import Observations
from bayes_transfer.regression.results.fitted import Fitted
from bayes_transfer.storage.earlier.frozen import Frozen


def frozen_model(fitted: Fitted[object], frozen: Frozen) -> pm.Model:
    """The model that the saved posterior was drawn from, on the rows that the file holds."""
    old, role, width = frozen.training, fitted.labels.role, frozen.mean.shape[1]
    x, site, y = (old.x, old.site, old.target) if old else (np.zeros((0, width)), [], [])
    rows = Observations.of(x, np.asarray(site, int))
    terms = fitted.idata["posterior"]["term"].to_numpy().tolist()
    with pm.Model(coords={"row": range(len(x)), "term": terms, role: fitted.labels.sites}) as model:
        build = _tasks if role == "task" else _environments
        build(fitted, rows, np.asarray(y, float), **frozen.constants)
    return model


def _environments(
    fitted: Fitted[object], rows: Observations, y: np.ndarray, **given: np.ndarray
) -> None:
    unit, width = given["unit"], 2.5 * given["scale"]
    x = pm.Data("terms", rows.values[:, 1:][:, given["modelled"]], dims=("row", "term"))
    site = pm.Data("row_environment", rows.site, dims="row")
    intercepts = pm.Normal(
        "environment_intercept",
        pm.Normal("intercept", given["centre"], width),
        pm.LogNormal("intercept_spread", np.log(0.25 * unit), 1.2),
        dims="environment",
    )
    slopes = pm.Normal(
        "environment_slope",
        pm.Normal("slope", 0, width, dims="term"),
        pm.LogNormal("slope_spread", np.log(0.07 * unit), 1),
        dims=("environment", "term"),
    )
    mean = intercepts[site] + (x * slopes[site]).sum(axis=1)
    if fitted.classes is not None:
        pm.Bernoulli("y", logit_p=mean, observed=y, dims="row")
    elif np.isinf(given["degrees"]):
        pm.Normal("y", mean, _noise("environment", unit, 0.15)[site], observed=y, dims="row")
    else:
        noise = _noise("environment", unit, 0.15)[site]
        pm.StudentT("y", nu=given["degrees"], mu=mean, sigma=noise, observed=y, dims="row")


def _tasks(fitted: Fitted[object], rows: Observations, y: np.ndarray, **given: np.ndarray) -> None:
    chosen = pm.Categorical("set", given["probability"]) if len(given["size"]) > 1 else 0
    size, root = (
        pt.as_tensor(given["unit"] * np.linalg.cholesky(given[name]))[chosen]
        for name in ("size", "covariance")
    )
    first = np.eye(rows.values.shape[1])[0]
    common = pm.MvNormal("common", 0 * first, chol=size, dims="term")
    noise = _noise("task", given["unit"], 0.25)
    distance = 0.5 + pm.LogNormal("departure", np.log(0.5), 1.1, dims="task")
    coefficient = pm.MvNormal(
        "coefficient",
        given["centre"] * first + (pt.as_tensor(given["mapping"])[chosen] * common).sum(axis=2),
        chol=(pm.LogNormal("spread", 0, 0.3) * distance)[:, None, None] * root,
        dims=("task", "term"),
    )
    batch = fitted.design.completed(rows, rows.values.copy(), None)
    x, site = (
        pm.Data("terms", batch.x, dims=("row", "term")),
        pm.Data("row_task", rows.site, dims="row"),
    )
    variance = noise[site] ** 2
    if gaps := batch.gaps:
        pattern, *columns = gaps.entries.T
        one, other = (coefficient[gaps.pattern_site[pattern], column] for column in columns)
        totals = pt.zeros(len(gaps.pattern_site))[pattern].inc(gaps.covariance * one * other)
        variance += totals[gaps.pattern]
    pm.Normal("y", (x * coefficient[site]).sum(axis=1), pt.sqrt(variance), observed=y, dims="row")


def _noise(role: str, unit: np.ndarray, spread: float) -> pt.TensorVariable:
    typical = pt.log(pm.LogNormal("noise", np.log(unit), 1))
    width = pm.LogNormal("noise_spread", np.log(spread), 0.8)
    return pm.LogNormal(f"{role}_noise", typical, width, dims=role)
