"""The Laplace prior, whose MAP weights are sparse."""

import numpy as np
import xarray as xr

from bayes_transfer.data.validation import one_of
from bayes_transfer.inference.deferred import pm
from bayes_transfer.priors import base
from bayes_transfer.priors.conjugate import VARIANCE_FLOOR
from bayes_transfer.priors.densities import Laplace


class LaplacePrior(base.WeightPrior):
    """Every weight is ``Laplace(location, scale)``, both by maximum likelihood.

    Parameters
    ----------
    covariance
        ``"diagonal"``: a location and a scale per feature. ``"isotropic"``: one of each for all.
    """

    def __init__(self, covariance: str = "diagonal") -> None:
        self.covariance = covariance

    def _learn(self, weights: np.ndarray, superclasses: np.ndarray | None) -> base.Learnt:
        diagonal = one_of("covariance", self.covariance, ("isotropic", "diagonal")) == "diagonal"
        axis, dims = (0, "feature") if diagonal else (None, ())
        location = np.median(weights, axis=axis)
        scale = np.abs(weights - location).mean(axis=axis)
        scale = np.maximum(scale, np.sqrt(VARIANCE_FLOOR) * scale.mean())
        ones = np.ones(weights.shape[1])
        parameters = xr.Dataset({"location": (dims, location), "scale": (dims, scale)})
        return base.Learnt(Laplace(location * ones, scale * ones), parameters)

    def _observe(self, learnt: base.Learnt) -> None:
        location, scale = (
            flat(name, dims=learnt.parameters[name].dims, initval=learnt.parameters[name].values)
            for name, flat in (("location", pm.Flat), ("scale", pm.HalfFlat))
        )
        pm.Laplace("weights", location, scale, observed=learnt.weights, dims=base.DIMS)
