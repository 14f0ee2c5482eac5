"""What the classical estimators share: reading their input, and linear prediction."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import gen_batches
from sklearn.utils.validation import check_is_fitted, column_or_1d

from bayes_transfer.data.columns import SuspectDataWarning
from bayes_transfer.data.pairing import paired
from bayes_transfer.data.tables.suspects import plausible
from bayes_transfer.data.validation import read_features, read_groups, read_target, standardise
from bayes_transfer.runtime.estimators import Displayed, Routed
from bayes_transfer.runtime.notices import warn
from bayes_transfer.runtime.types import ColumnLike, TableLike

# A standardised column is collinear with others if its residual variance given them is below this.
COLLINEAR = 1e-12
_BATCH = 8192


class NoInvariantSetWarning(UserWarning):
    """The test rejected every set of predictors that was tried."""


@dataclass(frozen=True)
class Line:
    """The prediction ``X @ slopes + intercept``."""

    slopes: np.ndarray
    intercept: float

    def predict(self, X: np.ndarray) -> np.ndarray:
        return X @ self.slopes + self.intercept


@dataclass(frozen=True)
class FeatureLine:
    """A `Line` on nonlinear ``features`` of the standardised predictors."""

    centre: np.ndarray
    scale: np.ndarray
    features: Callable[[np.ndarray], np.ndarray]
    line: Line

    def predict(self, X: np.ndarray) -> np.ndarray:
        scaled, predicted = (X - self.centre) / self.scale, np.empty(len(X))
        for rows in gen_batches(len(X), _BATCH) if len(X) else ():
            predicted[rows] = self.line.predict(self.features(scaled[rows]))
        return predicted


class Predictor(Protocol):
    """Any fitted model."""

    def predict(self, X: np.ndarray) -> np.ndarray: ...


def fit_line(
    X: np.ndarray,
    y: np.ndarray,
    used: np.ndarray | slice = slice(None),
    weights: np.ndarray | None = None,
) -> Line:
    """Least squares on the ``used`` columns, in any units. Collinear columns share their slope."""
    scaled, centre, scale = standardise(X[:, used])
    offset, mean = np.average(scaled, 0, weights) if scaled.size else 0, np.average(y, 0, weights)
    root = np.ones(len(y)) if weights is None else np.sqrt(weights)
    solution = np.linalg.lstsq((scaled - offset) * root[:, None], (y - mean) * root, COLLINEAR**0.5)
    slopes = np.zeros(X.shape[1])
    slopes[used] = solution[0] / scale
    return Line(slopes, float(mean - (centre + offset * scale) @ slopes[used]))


class TableRegressor(RegressorMixin, Routed, Displayed, BaseEstimator):
    """A regressor on numeric tables, whose named columns are matched by name."""

    def predict(self, X: TableLike) -> np.ndarray:
        """The predicted target for each row of ``X``."""
        check_is_fitted(self)
        return self._fitted.predict(self._read_new(X))

    def score(self, X: TableLike, y: ColumnLike, sample_weight: ColumnLike = None) -> float:
        """The coefficient of determination. A pandas ``y`` is paired with ``X`` by its index."""
        return super().score(X, paired(y, X, "y"), paired(sample_weight, X, "sample_weight"))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    def _overview(self) -> tuple[str, pd.DataFrame | None]:
        if not isinstance(self._fitted, Line):
            return f"A nonlinear fit to {self.n_features_in_:,} predictor(s).", None
        slopes = self.coef_[self.coef_ != 0].to_frame("coefficient")
        text = f"A linear fit on {len(slopes):,} of {self.n_features_in_:,} predictor(s)"
        return f"{text}, with intercept {self.intercept_:.3g}.", slopes if len(slopes) else None

    def _read(self, X: TableLike, y: ColumnLike) -> tuple[np.ndarray, np.ndarray]:
        """The training rows, for a method that ignores where they come from."""
        values, target = self._numbers(X, y)
        kept = self._screen(X, values, target)
        return values[kept], target[kept]

    def _read_grouped(
        self,
        X: TableLike,
        y: ColumnLike,
        groups: ColumnLike,
        role: str = "environment",
        unlabelled: np.ndarray | bool = False,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[Hashable]]:
        """The training rows, each one's group as a position, and the groups' names.

        The target comes back as NaN in the rows that are marked as ``unlabelled``.
        """
        groups = paired(groups, X, role)
        values, target = self._numbers(X, y)
        target = np.where(unlabelled, np.nan, target)
        codes, names = read_groups(role, groups, len(target))
        kept = self._screen(X, values, target, np.array(list(map(str, names)), object)[codes])
        if isinstance(kept, slice):
            return values, target, codes, names
        codes, left = read_groups(role, codes[kept], len(kept))
        return values[kept], target[kept], codes, [names[code] for code in np.array(left)]

    def _screen(
        self, X: TableLike, values: np.ndarray, target: np.ndarray, groups: np.ndarray | None = None
    ) -> np.ndarray | slice:
        """The rows to fit: those that are not totals of others and hold no missing-value code."""
        names = [*self._names(), "y"]
        names[-1] += " (the target)" * (names.count("y") > 1)
        index = X.index if isinstance(X, pd.DataFrame) and X.index.is_unique else None
        table = pd.DataFrame(np.c_[values, target], index, names, copy=False)
        screened = plausible(table, groups)
        self._codes = {names.index(k): v for k, v in screened.attrs["codes"].items()}
        if len(screened) == len(table) and not self._codes:
            return slice(None)
        rows = table.index.get_indexer(screened.index)
        coded = (screened.isna().to_numpy() & table.notna().to_numpy()[rows]).any(axis=1)
        if coded.any():
            message = f"{coded.sum():,} row(s) with such a code are left out of the fit."
            warn(message, SuspectDataWarning)
        return rows[~coded]

    def _numbers(self, X: TableLike, y: ColumnLike) -> tuple[np.ndarray, np.ndarray]:
        """Validate the training table, and forget any earlier fit."""
        for name in [name for name in vars(self) if name.endswith("_") or name == "_fitted"]:
            delattr(self, name)
        table = read_features(X)
        target = read_target(paired(y, X, "y"), len(table))
        if np.asarray(y).ndim == 2:  # scikit-learn's contract asks for a warning.
            column_or_1d(target[:, None], warn=True)
        self.n_features_in_ = table.values.shape[1]
        if table.columns is not None:
            self.feature_names_in_ = table.columns
        return table.values.astype(float, copy=False), target

    def _read_new(self, X: TableLike) -> np.ndarray:
        """The rows to predict, with their columns in the order of the fit."""
        values = read_features(X, getattr(self, "feature_names_in_", None)).values
        if values.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {values.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input. Pass the columns that it was fitted on."
            )
        for column, name in enumerate(self._names() if self._codes else ()):
            if (coded := np.isin(values[:, column], self._codes.get(column, []))).any():
                raise ValueError(
                    f"The column {name!r} holds {values[coded.argmax(), column]:.10g} in row "
                    f"{coded.argmax()}, which was a code for a missing value in training. Remove "
                    "or fill such rows."
                )
        return values.astype(float, copy=False)

    def _names(self) -> pd.Index:
        """The predictors' names; the columns of an array are known by position."""
        return pd.Index(getattr(self, "feature_names_in_", range(self.n_features_in_)))

    def _keep(self, fitted: Predictor) -> Self:
        """Complete a fit."""
        self._fitted = fitted
        if isinstance(fitted, Line):
            self.coef_, self.intercept_ = pd.Series(fitted.slopes, self._names()), fitted.intercept
        return self
