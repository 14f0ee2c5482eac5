"""The multi-task model in PyMC: as it is defined, and as it is sampled."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_transfer.multitask.evidence import (
    DEPARTURE,
    LEAST_DEPARTURE,
    NOISE,
    NOISE_SPREAD,
    Priors,
)
from bayes_transfer.multitask.patterns import Completion

SPREAD = (1.0, 0.3)


def multitask_model(
    rows: Completion,
    priors: Priors,
    *,
    task_names: Sequence[str],
    term_names: Sequence[str],
    centre: float = 0.0,
    unit: float = 1.0,
) -> pm.Model:
    """A regression for each task, tied to the others by an invariant set::

        set    ~ Categorical(probabilities)     spread       ~ LogNormal(1, 0.3)
        common ~ MvNormal(0, size[set])         noise_spread ~ LogNormal(0.25, 0.8)
        noise  ~ LogNormal(unit, 1)

        departure[k]   ~ LogNormal(0.5, 1.1)
        task_noise[k]  ~ LogNormal(noise, noise_spread)
        coefficient[k] ~ MvNormal(mapping[set, k] @ common,
                                  (spread (0.5 + departure[k]))² covariance[set, k])

        y ~ Normal(x @ coefficient[k], sqrt(task_noise[k]² + coefficient[k]' C coefficient[k]))

    Log-normals are given by their medians. A row's gaps are integrated out: ``x`` holds their
    expectations, and ``C`` their covariance, which depends only on the task and the pattern. The
    last column of ``rows`` is the target. ``priors`` has a leading axis of sets, as `sharing`
    makes them, for a target that was shifted by ``centre`` and divided by ``unit``. With one set
    there is no variable ``set``.
    """
    patterns, sets = rows.patterns, len(priors.size)
    coords = {"row": np.arange(len(rows.filled)), "task": task_names, "term": term_names}
    with pm.Model(coords=coords) as model:
        chosen = pm.Categorical("set", priors.probability) if sets > 1 else 0
        size, root = (
            pt.as_tensor(unit * np.linalg.cholesky(covariance))[chosen]
            for covariance in (priors.size, priors.covariance)
        )
        mapping = pt.as_tensor(priors.mapping)[chosen]
        common = pm.MvNormal("common", np.zeros(len(term_names)), chol=size, dims="term")
        typical = pt.log(_log_normal("noise", NOISE, unit))
        noise_spread = _log_normal("noise_spread", NOISE_SPREAD)
        noise = pm.LogNormal("task_noise", typical, noise_spread, dims="task")
        coefficient = pm.MvNormal(
            "coefficient",
            centre * np.eye(len(term_names))[0] + (mapping * common).sum(axis=2),
            chol=_stretch(dims="task")[:, None, None] * root,
            dims=("task", "term"),
        )

        x = pm.Data("terms", rows.filled[:, :-1], dims=("row", "term"))
        task = pm.Data("row_task", patterns.task[patterns.owner], dims="row")
        places, covariance = rows.padded()
        slopes = coefficient[patterns.task[:, None], places]
        unknown = (slopes[:, :, None] * covariance * slopes[:, None]).sum(axis=(1, 2))
        deviation = pt.sqrt(noise[task] ** 2 + unknown[patterns.owner])
        mean = (x * coefficient[task]).sum(axis=1)
        pm.Normal("y", mean, deviation, observed=rows.filled[:, -1], dims="row")
    return model


def reduced_model(**data: np.ndarray) -> pm.Model:
    """`multitask_model` for one set, with ``unit=1`` and the tasks' coefficients integrated out.

    ``data`` comes from `Spectrum.data`, and its size depends on neither rows nor patterns. The
    sampler moves standardised distances from approximate conditional means. That is an exact change
    of variables, which takes away the funnels between the spreads and what they govern.
    """
    tasks, terms = data["sizes"].shape
    with pm.Model(check_bounds=False) as model:
        given = {name: pm.Data(name, values) for name, values in data.items()}
        noise = _noise(given["own_log_noise"], given["information"], tasks)
        variances = given["share"] * noise**2 + given["fixed"]
        variance = variances[0][:, None] + _stretch(shape=tasks)[:, None] ** 2 * given["sizes"]

        rows, values = given["rows"], given["values"]
        weights = pt.concatenate([1 / variance.ravel(), np.ones(terms)])
        curvature = weights @ given["rows_squared"]
        white = pm.Flat("white", shape=terms)
        step = pm.Deterministic(
            "step", (weights * values) @ rows / curvature + white / pt.sqrt(curvature)
        )
        misfit = (
            (weights * (values - rows @ step) ** 2).sum()
            + pt.log(variance).sum()
            + (given["degrees"] * pt.log(variances)).sum()
            + (given["squares"] / variances[1]).sum()
            + pt.log(curvature).sum()
        )
        pm.Potential("likelihood", -misfit / 2)
    return model


def _log_normal(
    name: str, prior: tuple[float, float], unit: float = 1.0, **shape: object
) -> pt.TensorVariable:
    return pm.LogNormal(name, np.log(prior[0] * unit), prior[1], **shape)


def _stretch(**shape: object) -> pt.TensorVariable:
    departure = _log_normal("departure", DEPARTURE, 1.0, **shape)
    return _log_normal("spread", SPREAD) * (LEAST_DEPARTURE + departure)


def _noise(
    measured: pt.TensorVariable, information: pt.TensorVariable, tasks: int
) -> pt.TensorVariable:
    """The tasks' noises with their prior, each log placed near what its residuals say."""
    between = _log_normal("noise_spread", NOISE_SPREAD) ** 2
    trust = information * between / (1 + information * between)
    white = pm.Flat("white_noise", shape=1 + tasks)

    precision = trust.sum() / between + NOISE[1] ** -2
    typical = (trust * measured).sum() / between / precision + white[0] / pt.sqrt(precision)
    left = 1 / (1 + information * between)
    distance = trust * (measured - typical) + white[1:] * pt.sqrt(left * between)
    misfit = (distance**2 / between - pt.log(left)).sum() + (typical / NOISE[1]) ** 2
    pm.Potential("noise_prior", -(misfit + pt.log(precision)) / 2)
    pm.Deterministic("noise", pt.exp(typical))
    return pm.Deterministic("task_noise", pt.exp(typical + distance))
