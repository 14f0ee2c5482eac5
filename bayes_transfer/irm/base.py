"""What the estimators of this package share: their fitted state, and its file."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags

from bayes_transfer import storage
from bayes_transfer.data.columns import Schema
from bayes_transfer.estimator.base import Contents, Estimator
from bayes_transfer.irm.inputs import Examples, Layout
from bayes_transfer.regression.design.disclosure import with_rounded_ranges
from bayes_transfer.runtime.types import ImagesLike, TableLike


@dataclass(frozen=True)
class Fitted:
    """A fit: how inputs become rows, and each estimator's own ``arrays`` and JSON ``facts``."""

    schema: Schema | None
    layout: Layout
    environments: list[str]
    arrays: dict[str, np.ndarray]
    facts: dict[str, Any]

    @classmethod
    def of(cls, examples: Examples, arrays: dict[str, np.ndarray], **facts: object) -> Fitted:
        return cls(examples.schema, examples.layout, examples.environments, arrays, facts)


class EnvironmentEstimator(Estimator[Fitted]):
    """An estimator that is fitted with ``environment``."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _contents(self, data: bool) -> Contents:
        fitted, schema = self._state, self._state.schema
        if schema is not None and not data:  # A loaded fit's ranges may not be rounded yet.
            schema = with_rounded_ranges(schema, np.full(len(schema.names), np.inf))
        settings = {
            "schema": schema and vars(schema),
            "environments": fitted.environments,
            "facts": fitted.facts,
        }
        groups = {"layout": storage.pack(fitted.layout), "arrays": storage.pack(fitted.arrays)}
        return settings, groups

    @classmethod
    def _parameters_from(cls, saved: storage.Saved) -> dict[str, Any]:
        given = super()._parameters_from(saved)
        return {k: tuple(v) if isinstance(v, list) else v for k, v in given.items()}

    @classmethod
    def _fitted_from(cls, saved: storage.Saved) -> Fitted:
        settings = saved.settings
        return Fitted(
            settings["schema"] and Schema(**settings["schema"]),
            storage.unpack(Layout, saved.groups["layout"]),
            settings["environments"],
            storage.unpack(dict[str, np.ndarray], saved.groups["arrays"]),
            settings["facts"],
        )

    def _adopt(self, fitted: Fitted) -> Self:
        schema = fitted.schema
        self._name_features(schema.names if schema else None, bool(schema and schema.named))
        self.environments_ = list(fitted.environments)
        return super()._adopt(fitted)

    def _rows(self, X: TableLike | ImagesLike, progressbar: bool = False) -> np.ndarray:
        return self._state.layout.rows(X, self._state.schema, type(self).__name__, progressbar)
