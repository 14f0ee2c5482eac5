"""A prior that the user writes in PyMC."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr

from bayes_transfer import storage
from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.inference.sampling import sample
from bayes_transfer.priors import base
from bayes_transfer.priors.densities import add_rows

type Definition = Callable[[np.ndarray], pt.TensorVariable]


class CustomPrior(base.WeightPrior):
    """Any distribution of a class's weights that PyMC can express and differentiate.

    Parameters
    ----------
    define
        A function of the base weights (base class, feature). It runs inside a PyMC model that
        has the dimension ``"feature"``, may create hyperparameters there, and returns the
        ``.dist()`` of one class's weights: a vector, or a scalar that holds for every feature.
        `fit` sets the hyperparameters to their posterior mode. The function is not saved: after
        loading, hand it back with ``set_params(define=function)``.

    Examples
    --------
    >>> def heavy_tails(weights):
    ...     scale = pm.HalfNormal("scale", weights.std())
    ...     return pm.StudentT.dist(nu=4, mu=weights.mean(axis=0), sigma=scale)
    >>> prior = CustomPrior(heavy_tails).fit(softmax_weights("resnet18"))  # doctest: +SKIP
    """

    def __init__(self, define: Definition | None) -> None:
        self.define = define

    def _learn(self, weights: np.ndarray, superclasses: np.ndarray | None) -> base.Learnt:
        with base.empty_model(weights) as model:
            add_rows("weights", _row(self.define, weights), base.DIMS, weights)
        parameters = xr.Dataset()
        if model.free_RVs:
            mode = sample(model, inference="map")["posterior"].to_dataset()
            parameters = mode.isel(chain=0, draw=0, drop=True).astype(float).drop_attrs()
        return base.Learnt(UserDensity(self.define, weights, parameters), parameters)

    @property
    def _has_code(self) -> bool:
        return self.define is not None

    def _observe(self, learnt: base.Learnt) -> None:
        add_rows("weights", _row(self.define, learnt.weights), base.DIMS, learnt.weights)

    def _saved_parameters(self) -> dict[str, object]:
        return {"define": None}

    @classmethod
    def _density_from(cls, saved: storage.Saved) -> UserDensity:
        return UserDensity(None, saved.groups["base"]["weights"].to_numpy(), xr.Dataset())


@dataclass(eq=False)
class UserDensity:
    """The distribution that ``define`` returns, with its hyperparameters fixed."""

    define: Definition | None
    weights: np.ndarray
    parameters: xr.Dataset

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Leave the cached graph of `row` out of a pickle."""
        return type(self), (self.define, self.weights, self.parameters)

    @cached_property
    def row(self) -> pt.TensorVariable:
        from pytensor.graph.replace import graph_replace

        with base.empty_model(self.weights) as model:
            row = _row(self.define, self.weights)
        values = {
            v: pt.constant(self.parameters[v.name].values, dtype=v.dtype) for v in model.free_RVs
        }
        values |= {v: pt.constant(v.get_value()) for v in model.data_vars}
        return graph_replace(row, values, strict=False)

    @property
    def factor(self) -> np.ndarray:
        """Each feature's interquartile range, since its variance may not exist."""
        quartiles = np.quantile(self.sample(2000, np.random.default_rng(0)), [0.25, 0.75], axis=0)
        return quartiles[1] - quartiles[0]

    def log_density(self, weights: np.ndarray) -> np.ndarray:
        given = pt.matrix(shape=(None, weights.shape[1]))
        density = pm.logp(self.row, given).eval({given: weights}, mode="FAST_COMPILE")
        return density.reshape(len(weights), -1).sum(axis=1)

    def sample(self, classes: int, rng: np.random.Generator) -> np.ndarray:
        rows = pm.distributions.shape_utils.change_dist_size(self.row, classes, expand=True)
        return pm.draw(rows, random_seed=rng, mode="FAST_COMPILE")


def _row(define: Definition | None, weights: np.ndarray) -> pt.TensorVariable:
    """Run ``define`` in the current model, and check that it describes one row of weights."""
    if not callable(define):
        raise TypeError(
            f"define must be a function of the base weights; got {define!r}. A saved CustomPrior "
            "needs its function back: set_params(define=function), or on a classifier "
            "set_params(prior__define=function)."
        )
    row, model, width = define(weights.copy()), pm.modelcontext(None), weights.shape[1]
    operation = getattr(getattr(row, "owner", None), "op", None)
    if not hasattr(operation, "ndim_supp") or row in model.basic_RVs or row.dtype != "float64":
        raise TypeError(
            "define must return a continuous PyMC distribution without a name, such as "
            f"pm.Normal.dist(mu, sigma); got {row!r}."
        )
    shape = tuple(int(n) for n in row.shape.eval(mode="FAST_COMPILE"))
    if shape not in ((), (width,)):
        raise ValueError(
            f"define returned a distribution of shape {shape}, but one class has {width} weights. "
            f"Give it the shape ({width},), or make it a scalar."
        )
    return row if shape else pm.distributions.shape_utils.change_dist_size(row, width)
