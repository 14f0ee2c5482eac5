"""What the estimators of grouped tables share: their fitted state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from bayes_transfer.data.tables.columns import Schema
from bayes_transfer.runtime.display import Displayed


class TableEstimator[Fitted](Displayed, BaseEstimator):
    """Holds a whole fit in one record. ``_cache`` is for what is made from it on demand."""

    def __getstate__(self) -> dict[str, Any]:
        return {k: {} if k == "_cache" else v for k, v in super().__getstate__().items()}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _keep(self, fitted: Fitted, schema: Schema | None) -> None:
        """Replace the last fit in one step, so that one that fails leaves it whole."""
        self._fitted = fitted
        self._cache: dict[str, Any] = {}
        for name in ("n_features_in_", "feature_names_in_"):
            self.__dict__.pop(name, None)
        if schema is not None:
            self.n_features_in_ = len(schema.names)
            if schema.named and all(isinstance(name, str) for name in schema.names):
                self.feature_names_in_ = np.array(schema.names, dtype=object)

    @property
    def _state(self) -> Fitted:
        check_is_fitted(self)
        return self._fitted

    @property
    def _kind(self) -> str:
        """The class that a file names: ours, even if a user has subclassed it."""
        ours = (
            kind for kind in type(self).__mro__ if kind.__module__.startswith("bayes_transfer.")
        )
        return next(ours).__name__

    def _cached[T](self, name: str, make: Callable[[Fitted], T]) -> T:
        fitted = self._state
        if name not in self._cache:
            self._cache[name] = make(fitted)
        return self._cache[name]
