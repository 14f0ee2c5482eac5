"""What the estimators of this package share: their fitted state, and its file."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bayes_transfer import storage
from bayes_transfer.data.tables.columns import Schema
from bayes_transfer.estimator import TableEstimator
from bayes_transfer.irm.inputs import Examples, Layout
from bayes_transfer.runtime.files import PathLike
from bayes_transfer.runtime.routing import Routed


@dataclass(frozen=True)
class Fitted:
    """``arrays`` and ``facts`` (for JSON) are each estimator's own."""

    schema: Schema | None
    layout: Layout
    environments: list[str]
    arrays: dict[str, np.ndarray]
    facts: dict[str, Any]

    @classmethod
    def of(cls, examples: Examples, arrays: dict[str, np.ndarray], **facts: Any) -> Fitted:
        return cls(examples.schema, examples.layout, examples.environments, arrays, facts)


class EnvironmentEstimator(Routed, TableEstimator[Fitted]):
    """An estimator that is fitted with ``environment``."""

    def save(self, path: PathLike) -> None:
        """Write the fit to one netCDF file that `bayes_transfer.load` restores."""
        fitted, parameters = self._state, storage.parameters(self)
        for name in {"device", "checkpoint"} & set(parameters):  # These belong to one machine.
            parameters[name] = None
        settings = {
            "parameters": parameters,
            "schema": fitted.schema and vars(fitted.schema),
            "environments": fitted.environments,
            "facts": fitted.facts,
        }
        groups = {"layout": storage.pack(fitted.layout), "arrays": storage.pack(fitted.arrays)}
        storage.write(path, storage.Saved(self._kind, settings, groups))

    @classmethod
    def _restore(cls, saved: storage.Saved) -> Self:
        settings = saved.settings
        given = {
            k: tuple(v) if isinstance(v, list) else v for k, v in settings["parameters"].items()
        }
        fitted = Fitted(
            settings["schema"] and Schema(**settings["schema"]),
            storage.unpack(Layout, saved.groups["layout"]),
            settings["environments"],
            storage.unpack(dict[str, np.ndarray], saved.groups["arrays"]),
            settings["facts"],
        )
        return cls(**given)._adopt(fitted)

    def _adopt(self, fitted: Fitted) -> Self:
        self._keep(fitted, fitted.schema)
        self.environments_ = list(fitted.environments)
        return self

    def _rows(self, X: Any, progressbar: bool = False) -> np.ndarray:
        return self._state.layout.rows(X, self._state.schema, type(self).__name__, progressbar)
