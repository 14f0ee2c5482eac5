"""What every Bayesian estimator adds: a PyMC model that the user can see and change."""

from __future__ import annotations

from dataclasses import KW_ONLY, replace
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import pandas as pd
import xarray as xr

from bayes_transfer import storage
from bayes_transfer.data import validation
from bayes_transfer.estimator.base import Estimator
from bayes_transfer.inference import forward
from bayes_transfer.inference.changes import Changes, ModelChange, Priors, describe
from bayes_transfer.inference.compiling import devices
from bayes_transfer.inference.deferred import pm
from bayes_transfer.inference.options import Options
from bayes_transfer.inference.sampling import METHODS
from bayes_transfer.runtime.estimators import with_constructor
from bayes_transfer.runtime.types import Seed


class Posterior(Protocol):
    """What the base reads of a fit. ``seed`` fixes whatever is drawn after it."""

    @property
    def idata(self) -> xr.DataTree: ...

    @property
    def seed(self) -> int: ...


@with_constructor
class BayesianEstimator[Fitted: Posterior](Estimator[Fitted]):
    """A subclass has these fields as parameters, which `FewShotClassifier` documents.

    Its ``fit`` reads `_options` and `_requested_changes`, and passes the latter to `_adopt`.
    """

    _: KW_ONLY
    priors: Priors | None = None
    model: ModelChange | None = None
    inference: str = "auto"
    draws: int = 1000
    tune: int | None = None
    chains: int | None = None
    target_accept: float | None = None
    device: str | None = None
    progressbar: bool = True
    random_state: Seed = None
    _methods: ClassVar[tuple[str, ...]] = ("auto", *METHODS)

    @property
    def model_(self) -> pm.Model:
        """The PyMC model that `idata_` was drawn from, with ``priors`` and ``model`` applied.

        Predictions use a copy, so ``pm.set_data`` on this one leaves them as they are.
        """
        return self._cached("model", lambda _: self._new_model())

    @property
    def idata_(self) -> xr.DataTree:
        """The posterior with its prior, likelihood and predictive groups, for ArviZ."""
        return self._cached("idata", self._with_all_groups)

    def _default_model(self, fitted: Fitted) -> pm.Model:
        """A new copy of the fit's model, as it is before the user's changes."""
        raise NotImplementedError

    def _row_groups(self, fitted: Fitted) -> dict[str, xr.Dataset]:
        """The groups of `idata_` that are made when it is first read."""
        return {}

    def _adopt(self, fitted: Fitted, changes: Changes | None = None) -> Self:
        self._fitted_changes = changes or Changes()
        return super()._adopt(fitted)

    def _requested_changes(self) -> Changes:
        """Those of the parameters, for a new fit. A loaded fit must first get back what it lost."""
        if self.__sklearn_is_fitted__():
            self._changes.check_whole()
        return Changes.of(self.priors, self.model)

    @property
    def _changes(self) -> Changes:
        """Those of the present fit. What its file could not hold is taken from the parameters."""
        _ = self._state
        return self._fitted_changes.completed_by(self.priors, self.model)

    @property
    def _has_model(self) -> bool:
        """Whether the model can be built, which after loading may take the user's code."""
        return not self._changes.lost

    def _new_model(self) -> pm.Model:
        return self._changes.apply(self._default_model(self._state))

    def _options(self, omit: tuple[str, ...] = ()) -> Options:
        """The parameters of inference, checked."""
        validation.one_of("inference", self.inference, self._methods)
        device = devices.for_sampling(self.device)
        settings = self.draws, self.tune, self.chains, self.target_accept
        return Options(self.inference, *settings, device, self.progressbar, omit)

    def _generator(self, random_state: Seed = None) -> np.random.Generator:
        """By default, draws that are made after a fit follow from its seed."""
        seed = self._state.seed + 1 if random_state is None else random_state
        return validation.random_generator(seed)

    def _with_all_groups(self, fitted: Fitted) -> xr.DataTree:
        groups = {name: node.to_dataset() for name, node in fitted.idata.children.items()}
        if not self._changes.lost:
            groups |= self._row_groups(fitted)
        if self._has_model:
            groups |= forward.prior_groups(self._new_model(), groups["posterior"], fitted.seed)
        return xr.DataTree.from_dict(groups)

    def _tables(self) -> list[pd.DataFrame]:
        return [describe(self.model_)] if self._has_model else []

    def _saved_parameters(self) -> dict[str, Any]:
        return super()._saved_parameters() | {"priors": None, "model": None}

    def _to_saved(self, data: bool) -> storage.Saved:
        saved = super()._to_saved(data)
        return replace(saved, settings=saved.settings | {"changes": self._changes.to_json()})

    @classmethod
    def _restore(cls, saved: storage.Saved) -> Self:
        restored, changes = super()._restore(saved), Changes.from_json(saved.settings["changes"])
        restored._fitted_changes, restored.priors = changes, dict(changes.priors) or None
        return restored
