"""The one base: a fit is one record, which is shown, saved and restored."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
import xarray as xr
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from bayes_transfer import storage
from bayes_transfer.runtime.estimators import Displayed, Routed
from bayes_transfer.runtime.files import PathLike
from bayes_transfer.runtime.notices import warn

type Contents = tuple[dict[str, Any], dict[str, xr.Dataset]]


class Estimator[Fitted](Routed, Displayed, BaseEstimator):
    """Holds a whole fit in one record, so that a fit that fails leaves the last one as it was.

    A subclass ends ``fit`` with `_adopt`, and says how the record goes into a file and comes back
    with `_contents` and `_fitted_from`.
    """

    _fitted: Fitted
    _saved_with_data = False

    def save(self, path: PathLike, *, data: bool | None = None) -> None:
        """Write the fit to one netCDF file without code, which `bayes_transfer.load` restores.

        A table's rows, thumbnails and file names are left out unless ``data`` is true, or the fit
        was loaded from a file that held them. It then warns, and ``data=False`` drops them.
        """
        if data is None and self._saved_with_data:
            warn(
                f"This fit was loaded with its training data, so {path} holds them too. Leave them "
                "out with save(path, data=False), or with --drop-data.",
            )
        storage.write(path, self._to_saved(self._saved_with_data if data is None else data))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what is cached: a `pm.Model` survives neither pickling nor a deep copy."""
        return {k: {} if k == "_cache" else v for k, v in super().__getstate__().items()}

    def _contents(self, data: bool) -> Contents:
        """The fit as JSON settings and groups of arrays, all of which its schema lists.

        What prediction uses is stored as computed, so that no later release can alter a fit.
        """
        raise NotImplementedError

    @classmethod
    def _fitted_from(cls, saved: storage.Saved) -> Fitted:
        raise NotImplementedError

    def _adopt(self, fitted: Fitted) -> Self:
        """Take on a fit. Subclasses extend this to set their public attributes."""
        self._fitted, self._saved_with_data = fitted, False
        self._cache: dict[str, Any] = {}
        return self

    def _name_features(self, names: Sequence[Hashable] | np.ndarray | None, named: bool) -> None:
        """Set scikit-learn's attributes of the input; without ``names`` it was no table."""
        for attribute in ("n_features_in_", "feature_names_in_"):
            self.__dict__.pop(attribute, None)
        if names is not None:
            self.n_features_in_ = len(names)
            if named and all(isinstance(name, str) for name in names):
                self.feature_names_in_ = np.array(names, dtype=object)

    @property
    def _state(self) -> Fitted:
        check_is_fitted(self)
        return self._fitted

    def _cached[T](self, name: str, make: Callable[[Fitted], T]) -> T:
        fitted = self._state
        if name not in self._cache:
            self._cache[name] = make(fitted)
        return self._cache[name]

    @classmethod
    def _ours(cls) -> type[Estimator]:
        """The class that a file names and has the parameters of, even for a user's subclass."""
        return next(kind for kind in cls.__mro__ if kind.__module__.startswith("bayes_transfer."))

    def _to_saved(self, data: bool) -> storage.Saved:
        settings, groups = self._contents(data)
        header = {"parameters": self._saved_parameters(), "data": data}
        return storage.Saved(self._ours().__name__, header | settings, groups)

    def _saved_parameters(self) -> dict[str, Any]:
        """The constructor's arguments as JSON, less those that belong to one machine.

        A ``random_state`` that is no number has been used up.
        """
        given = {name: getattr(self, name) for name in self._ours()._get_param_names()}
        seeded = isinstance(given.get("random_state"), Integral)
        dropped = {"device", "checkpoint"} | (set() if seeded else {"random_state"})
        return {name: None if name in dropped else value for name, value in given.items()}

    @classmethod
    def _parameters_from(cls, saved: storage.Saved) -> dict[str, Any]:
        """The inverse of `_saved_parameters`."""
        return dict(saved.settings["parameters"])

    @classmethod
    def _restore(cls, saved: storage.Saved) -> Self:
        restored = cls(**cls._parameters_from(saved))._adopt(cls._fitted_from(saved))
        restored._saved_with_data = saved.settings.get("data", False)
        return restored
