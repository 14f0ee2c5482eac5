"""The varying-coefficient model in PyMC: as it is defined, and as it is sampled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import linalg

from bayes_transfer.invariance.hierarchy import COEFFICIENT_SCALE, PRIORS, Conditional, Spectrum


def varying_model(
    terms: np.ndarray,
    target: np.ndarray,
    environment: np.ndarray,
    *,
    term_names: Sequence[str],
    environment_names: Sequence[Any],
    centre: float = 0.0,
    scale: float = 1.0,
    unit: float = 1.0,
    degrees: float = np.inf,
    binary: bool = False,
) -> pm.Model:
    """A regression whose coefficients and noise differ between environments::

        intercept ~ Normal(centre, 2.5 scale)      intercept_spread ~ LogNormal(0.25 unit, 1.2)
        slope     ~ Normal(0, 2.5 scale)           slope_spread     ~ LogNormal(0.07 unit, 1)
        noise     ~ LogNormal(unit, 1)             noise_spread     ~ LogNormal(0.15, 0.8)

        environment_intercept[e] ~ Normal(intercept, intercept_spread)
        environment_slope[e]     ~ Normal(slope, slope_spread)
        environment_noise[e]     ~ LogNormal(noise, noise_spread)

        y ~ StudentT(degrees, environment_intercept[e] + terms @ environment_slope[e],
                     environment_noise[e])

    Log-normals are given by their medians. ``terms`` (row x term) are standardised, ``centre`` and
    ``scale`` are the target's, and ``unit`` is the size of the noise within environments. A
    ``binary`` target is Bernoulli with that logit, and has no noise.
    """
    coords = {"row": np.arange(len(target)), "term": term_names, "environment": environment_names}
    with pm.Model(coords=coords) as model:
        x = pm.Data("terms", terms, dims=("row", "term"))
        e = pm.Data("row_environment", environment, dims="row")
        intercept = pm.Normal("intercept", centre, COEFFICIENT_SCALE * scale)
        slope = pm.Normal("slope", 0, COEFFICIENT_SCALE * scale, dims="term")
        intercepts = pm.Normal(
            "environment_intercept", intercept, _scale("intercept_spread", unit), dims="environment"
        )
        slopes = pm.Normal(
            "environment_slope", slope, _scale("slope_spread", unit), dims=("environment", "term")
        )
        mean = intercepts[e] + (x * slopes[e]).sum(axis=1)
        if binary:
            pm.Bernoulli("y", logit_p=mean, observed=target, dims="row")
            return model
        noise = pm.LogNormal(
            "environment_noise",
            pt.log(_scale("noise", unit)),
            _scale("noise_spread"),
            dims="environment",
        )
        if np.isinf(degrees):
            pm.Normal("y", mean, noise[e], observed=target, dims="row")
        else:
            pm.StudentT("y", nu=degrees, mu=mean, sigma=noise[e], observed=target, dims="row")
    return model


def reduced_model(**data: np.ndarray) -> pm.Model:
    """`varying_model` with ``unit=1``, and the environments' coefficients integrated out.

    ``data`` is what `reduced_data` returns. The sampler moves standardised steps about an
    approximate conditional mean. That is an exact change of variables, which takes away the
    funnels between the spreads and what they govern.
    """
    groups, terms = data["slopes"].shape
    with pm.Model(check_bounds=False) as model:
        given = {name: pm.Data(name, values) for name, values in data.items()}
        spectrum = Spectrum(*(given.get(name) for name in Spectrum._fields))
        noise = pt.exp(given["noisy"] * _log_noise(spectrum, groups))
        seen = spectrum.measurements(_scale("intercept_spread"), _scale("slope_spread"), noise)

        rows, values = given["rows"], given["values"]
        weights = pt.concatenate([seen.precision.ravel(), 1 / seen.variance, given["prior"]])
        curvature = weights @ given["rows_squared"]
        white = pm.Flat("white", shape=terms + 1)
        step = pm.Deterministic(
            "step", (weights * values) @ rows / curvature + white / pt.sqrt(curvature)
        )

        residuals = values - rows @ step
        slopes = residuals[: groups * terms].reshape((groups, terms))
        correction = ((seen.leverage - given["leverage"]) * slopes).sum(axis=1)
        levels = residuals[groups * terms : groups * (terms + 1)] + correction
        misfit = (
            (seen.precision * slopes**2 + pt.log(seen.inflation)).sum()
            + (levels**2 / seen.variance + pt.log(seen.variance)).sum()
            + (given["prior"] * residuals[groups * (terms + 1) :] ** 2 + pt.log(curvature)).sum()
        )
        pm.Potential("coefficient_density", -misfit / 2)
    return model


def reduced_data(
    spectrum: Spectrum, spreads: np.ndarray, noise: np.ndarray | None, scale: float
) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """The data of `reduced_model`, and the terms of ``coefficients = start + basis @ step``.

    ``spreads`` and ``noise`` are guesses, which affect only the sampler's speed. A ``noise`` of
    None is known to be one. The basis keeps the steps roughly uncorrelated as the spreads change.
    ``rows`` and ``values`` stack all measurements of the step: slopes, levels and the prior.
    """
    groups, terms = spectrum.slopes.shape
    guess = np.ones(groups) if noise is None else noise
    narrow, here, wide = (
        Conditional.of(spectrum, spreads * factors, guess, scale)
        for factors in ([1 / 20, 1 / 1.5], [1, 1], [8, 1.5])
    )
    start, basis = here.mean, linalg.eigh(wide.precision, narrow.precision)[1]
    seen = spectrum.measurements(spreads[0], spreads[1], guess)
    rows = np.block(
        [
            [np.zeros((groups * terms, 1)), spectrum.directions.reshape(-1, terms)],
            [np.ones((groups, 1)), np.vecmat(seen.leverage, spectrum.directions)],
            [np.eye(terms + 1)],
        ]
    )
    data = spectrum._asdict() | {
        "rows": rows @ basis,
        "rows_squared": (rows @ basis) ** 2,
        "values": np.r_[spectrum.slopes.ravel(), seen.level, np.zeros(terms + 1)] - rows @ start,
        "leverage": seen.leverage,
        "prior": np.full(terms + 1, scale**-2.0),
        "noisy": np.array(float(noise is not None)),
    }
    del data["directions"]
    if noise is None:
        data |= dict.fromkeys(("squares", "spare", "used"), np.zeros(groups))
    return data, start, basis


def _scale(name: str, unit: float = 1.0) -> pt.TensorVariable:
    median, width = PRIORS[name]
    return pm.LogNormal(name, np.log(median * unit), width)


def _log_noise(spectrum: Spectrum, groups: int) -> pt.TensorVariable:
    """Each environment's log noise, standardised by a normal approximation."""
    spread, width = _scale("noise_spread"), PRIORS["noise"][1]
    measured = pt.log((spectrum.squares + 1e-3) / (spectrum.spare + 1e-3)) / 2
    information = 2 * spectrum.spare
    between = information / (1 + information * spread**2)
    total = between.sum() + width**-2
    typical = (between * measured).sum() / total + pm.Flat("white_noise") / pt.sqrt(total)
    own = information + spread**-2
    logs = (information * measured + typical / spread**2) / own
    logs += pm.Flat("white_environment_noise", shape=groups) / pt.sqrt(own)
    pm.Deterministic("noise", pt.exp(typical))
    pm.Deterministic("environment_noise", pt.exp(logs))

    prior = ((logs - typical) / spread) ** 2 / 2 + pt.log(spread)
    misfit = (spectrum.spare + spectrum.used) * logs + spectrum.squares * pt.exp(-2 * logs) / 2
    jacobian = -(pt.log(own).sum() + pt.log(total)) / 2
    pm.Potential("noise_density", jacobian - (prior + misfit).sum() - (typical / width) ** 2 / 2)
    return logs
