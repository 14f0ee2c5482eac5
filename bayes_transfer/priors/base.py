"""What every weight prior can do, once a subclass has said how it is fitted."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from bayes_transfer import storage
from bayes_transfer.data import validation
from bayes_transfer.estimator.base import Contents, Estimator
from bayes_transfer.inference.deferred import pm
from bayes_transfer.priors.conjugate import Conjugate
from bayes_transfer.priors.densities import Density, DiagonalStudent, Elliptical, Laplace
from bayes_transfer.runtime.types import Seed, TableLike

DIMS = ("base_class", "feature")
MAX_FACTOR_ELEMENTS = 2**27
_DENSITIES = {kind.__name__: kind for kind in (Elliptical, Laplace, DiagonalStudent)}


@dataclass(frozen=True)
class Learnt:
    """A fit's result. ``parameters`` are the arrays that the user is shown, by name."""

    density: Density
    parameters: xr.Dataset
    hyperprior: Conjugate | None = None
    weights: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    superclasses: np.ndarray | None = None


class WeightPrior(Estimator[Learnt]):
    """A distribution over a class's softmax weights, learnt from those of the base classes.

    Attributes
    ----------
    weights_ : ndarray
        The base weights, (base class, feature).
    parameters_ : xarray.Dataset
        What was learnt from them.
    model_ : pymc.Model
        The hyperprior, with the base weights observed.
    """

    def fit(self, weights: TableLike, superclasses: ArrayLike | None = None) -> Self:
        """Learn from one row of ``weights`` per base class, such as `softmax_weights` gives.

        ``superclasses`` names each row's group, for a mixture of known superclasses.
        """
        rows = read_weights(weights)
        groups = None if superclasses is None else validation.read_labels(superclasses, len(rows))
        learnt = self._learn(rows, groups)
        return self._adopt(replace(learnt, weights=rows, superclasses=groups))

    @property
    def weights_(self) -> np.ndarray:
        return self._state.weights

    @property
    def parameters_(self) -> xr.Dataset:
        return self._state.parameters

    @property
    def model_(self) -> pm.Model:
        with empty_model(self.weights_) as model:
            self._observe(self._state)
        return model

    def score_samples(self, weights: TableLike) -> np.ndarray:
        """The log density of each row of ``weights``, as the weights of a new class."""
        rows = validation.read_features(weights).values.astype(float)
        self._check_width(rows.shape[1], "The weights have")
        return self._state.density.log_density(rows)

    def score(self, weights: TableLike, superclasses: ArrayLike | None = None) -> float:
        """The mean of `score_samples`."""
        return float(self.score_samples(weights).mean())

    def sample(self, classes: int = 1, random_state: Seed = None) -> np.ndarray:
        """Draw the weights of new classes, (class, feature)."""
        classes = validation.positive_integer("classes", classes)
        return self._state.density.sample(classes, validation.random_generator(random_state))

    def summary(self) -> pd.DataFrame:
        """Per array of `parameters_`: its size and the range of its values."""
        table = {
            name: [array.size, *np.quantile(array, [0, 0.5, 1])]
            for name, array in self.parameters_.items()
        }
        columns = ["size", "min", "median", "max"]
        frame = pd.DataFrame.from_dict(table, orient="index", columns=columns)
        return frame.rename_axis("parameter")

    def set_params(self, **params: object) -> Self:
        """Change settings; a fitted prior is fitted again to the same weights."""
        if params and self.__sklearn_is_fitted__():
            changed = type(self)(**self.get_params()).set_params(**params)
            self._adopt(changed.fit(self.weights_, self._state.superclasses)._state)
        return super().set_params(**params)

    def __sklearn_clone__(self) -> Self:
        """A classifier's clone keeps its prior fitted: that was not learnt from the task."""
        return copy.copy(self)

    def _overview(self) -> tuple[str, pd.DataFrame | None]:
        classes, width = self.weights_.shape
        return f"Fitted to {classes} base classes of {width} features.", self.summary()

    def _learn(self, weights: np.ndarray, superclasses: np.ndarray | None) -> Learnt:
        raise NotImplementedError

    def _observe(self, learnt: Learnt) -> None:
        """Add the hyperprior and the observed ``weights`` to the current model."""
        raise NotImplementedError

    @property
    def _name(self) -> str:
        shown = [f"{k}={v!r}" for k, v in self.get_params().items() if isinstance(v, str | int)]
        return f"{type(self).__name__}({', '.join(shown)})"

    @property
    def _has_code(self) -> bool:
        """False only for a prior of the user's own that has come from a file."""
        return True

    def _for_features(self, width: int, weights: Callable[[], np.ndarray]) -> Self:
        """A copy for a classifier to keep, fitted to ``weights()`` unless it is fitted already."""
        prior = copy.copy(self) if self.__sklearn_is_fitted__() else copy.copy(self).fit(weights())
        prior._check_width(width, "X has")
        return prior

    def _check_width(self, width: int, subject: str) -> None:
        if width != self.weights_.shape[1]:
            raise ValueError(
                f"{subject} {width} features, but the prior was fitted to weights of shape "
                f"{self.weights_.shape} (base classes x features). Fit it to the weights of the "
                "backbone that makes these features, with one row per base class."
            )

    def _contents(self, data: bool) -> Contents:
        learnt, kind = self._state, type(self._state.density).__name__
        groups = {"base": storage.pack({"weights": learnt.weights})}
        if learnt.parameters:
            groups["parameters"] = learnt.parameters
        if kind in _DENSITIES:
            groups["density"] = storage.pack(learnt.density)
        if learnt.hyperprior is not None:
            groups["hyperprior"] = storage.pack(learnt.hyperprior)
        return {"density": kind, "superclasses": learnt.superclasses}, groups

    @classmethod
    def _fitted_from(cls, saved: storage.Saved) -> Learnt:
        settings, groups = saved.settings, saved.groups
        return Learnt(
            cls._density_from(saved),
            groups.get("parameters", xr.Dataset()),
            storage.unpack(Conjugate, groups["hyperprior"]) if "hyperprior" in groups else None,
            groups["base"]["weights"].to_numpy(),
            None if settings["superclasses"] is None else np.array(settings["superclasses"]),
        )

    @classmethod
    def _density_from(cls, saved: storage.Saved) -> Density:
        return storage.unpack(_DENSITIES[saved.settings["density"]], saved.groups["density"])


def empty_model(weights: np.ndarray) -> pm.Model:
    """A model that has only the dimensions `DIMS` of these base weights."""
    return pm.Model(coords=dict(zip(DIMS, map(range, weights.shape), strict=True)), model=None)


def read_weights(weights: TableLike) -> np.ndarray:
    """Check the base weights, and return a copy in float64."""
    if np.ndim(weights) != 2:
        raise ValueError(
            "The base weights must be a matrix with one row per base class; got "
            f"{type(weights).__name__} of shape {np.shape(weights)}. "
            "For those of a backbone, pass bt.fewshot.softmax_weights(backbone)."
        )
    rows = validation.read_features(weights).values.astype(float, order="C")
    if len(rows) < 3 or not np.ptp(rows, axis=0).any():
        raise ValueError(
            f"A prior needs the differing weights of at least 3 base classes; got {len(rows)} "
            f"row(s), {len(np.unique(rows, axis=0))} of them distinct. Pass one row per base class."
        )
    return rows


def check_full_covariance(rows: np.ndarray, whose: str = "the weights") -> None:
    """Refuse weights whose maximum-likelihood covariance is singular."""
    classes, width = rows.shape
    if classes <= width:
        cause = f"needs more base classes than features, but {whose} have {classes} and {width}"
    elif (rank := np.linalg.matrix_rank(rows - rows.mean(axis=0), rtol=1e-6)) < width:
        cause = f"is singular, since {whose} vary along only {rank} of their {width} features"
    else:
        return
    raise ValueError(
        f"A full covariance by maximum likelihood {cause}. Use estimate='map', whose hyperprior "
        "fills the gap, or covariance='diagonal' or 'isotropic'."
    )


def check_size(gaussians: int, width: int, covariance: str) -> None:
    """Refuse covariance matrices that would take more than a GiB."""
    if covariance == "full" and gaussians * width**2 > MAX_FACTOR_ELEMENTS:
        raise ValueError(
            f"{gaussians} full covariance(s) of {width:,} features exceed the limit of "
            f"{MAX_FACTOR_ELEMENTS:,} numbers. Use covariance='diagonal' or 'isotropic'."
        )
