"""The user's priors on the reduced model, where it can take them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import lru_cache

import numpy as np
from scipy import special
from scipy.interpolate import PchipInterpolator

from bayes_transfer.inference.changes import Changes, Priors
from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.regression.model.builder import TermPrior, common_variables
from bayes_transfer.regression.model.hierarchy import NONE, Hierarchy
from bayes_transfer.regression.variational.approximation import Approximation

# Whether a model has these depends on its rows, so a prior for one that it lacks is no mistake.
SOMETIMES = ("noise_spread", "gain_spread", "site_mean_scale")
_CONJUGATE = {"identity": "Normal", "log": "LogNormal"}


@dataclass(frozen=True)
class _Reshaped(Hierarchy):
    """Some hyperparameters are other functions of their standard normal positions."""

    quantiles: dict[str, PchipInterpolator] = field(default_factory=dict)

    def logs(self, position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logs, slopes = super().logs(position)
        slopes = np.broadcast_to(slopes, logs.shape).copy()
        for name, quantile in self.quantiles.items():
            places = self.variables[name]
            inside = position[..., places].clip(*quantile.x[[0, -1]])
            logs[..., places] = quantile(inside)
            slopes[..., places] = quantile(inside, 1) * (inside == position[..., places])
        return logs, slopes


def with_priors(
    fit: Approximation, priors: Priors, terms: Mapping[str, TermPrior], strict: bool
) -> Approximation | None:
    """The fit under these priors, or None if only the PyMC model can take them, or refuse them.

    A hyperparameter may have any prior for one positive number. Coefficients must stay normal, and
    the noise log-normal.
    """
    if not priors:
        return fit
    regression, hierarchy, quantiles = fit.regression, fit.regression.hierarchy, {}
    variables = {variable.name: variable for variable in common_variables(regression)}
    mean, deviation = hierarchy.mean.copy(), hierarchy.deviation.copy()
    shrunk_by = hierarchy.shrunk_by.copy()
    for name, prior in priors.items():
        kind, values = _form(prior) if isinstance(prior, pt.TensorVariable) else (None, [])
        if name in hierarchy.variables:
            if kind is None or prior.ndim or (quantile := _log_quantile(prior)) is None:
                return None
            quantiles[name] = quantile
        elif name in terms:
            if kind != "Normal" or prior.ndim:
                return None
            place, scale = 1 + terms[name].position, terms[name].scale
            mean[place], deviation[place] = values[0] * scale, values[1] * scale
            shrunk_by[place] = NONE
        elif name in variables:
            places = variables[name].places
            conjugate = kind == _CONJUGATE.get(variables[name].link, "")
            if not conjugate or prior.type.shape not in ((), places.shape):
                return None
            mean[places], deviation[places], shrunk_by[places] = *values, NONE
        elif name.startswith(("group_", "offset")) or (strict and name not in SOMETIMES):
            return None
    parts = {part.name: getattr(hierarchy, part.name) for part in fields(Hierarchy)}
    parts |= {"mean": mean, "deviation": deviation, "shrunk_by": shrunk_by}
    return fit.refined(_Reshaped(**parts, quantiles=quantiles))


def are_conjugate(priors: Priors | None) -> bool:
    """Whether `with_priors` can be expected to take them, which needs no fit to tell."""
    return all(
        str(name).endswith(("_spread", "_scale", "departure")) != (name == "group_spread")
        or (isinstance(prior, pt.TensorVariable) and _form(prior)[0] in _CONJUGATE.values())
        for name, prior in (priors or {}).items()
    )


@lru_cache(maxsize=32)
def _form(prior: pt.TensorVariable) -> tuple[str | None, list]:
    """The name and the parameters of one of PyMC's own distributions, made with ``.dist``."""
    from pymc.logprob.abstract import MeasurableOp

    if prior.owner is None or not isinstance(prior.owner.op, MeasurableOp):
        return None, []
    return Changes({"": prior}).to_json()["priors"].get("", (None, []))


@lru_cache(maxsize=32)
def _log_quantile(prior: pt.TensorVariable) -> PchipInterpolator | None:
    """Map a standard normal to the log of a positive prior, by integrating its density."""
    from pytensor.compile.mode import Mode

    low, high = -60.0, 60.0
    for _ in range(3):  # Each grid finds the range for a finer one.
        edges = np.linspace(low, high, 4001)
        middles = (edges[1:] + edges[:-1]) / 2
        with np.errstate(all="ignore"):
            logs = pm.logp(prior, np.exp(middles)).eval(mode=Mode("py", "fast_compile")) + middles
        mass = np.exp(np.nan_to_num(logs, nan=-np.inf)) * (edges[1] - edges[0])
        if not 0 < mass.sum() < np.inf or prior.dtype[0] != "f":
            return None
        scores = special.ndtri(np.r_[0, mass.cumsum() / mass.sum()].clip(1e-15, 1 - 1e-15))
        first, last = np.searchsorted(scores, [-6.5, 6.5])
        low, high = edges[max(first - 1, 0)], edges[min(last, len(edges) - 1)]
    knots = np.linspace(-6, 6, 61)
    whole = abs(mass.sum() - 1) < 0.01
    return PchipInterpolator(knots, np.interp(knots, scores, edges)) if whole else None
