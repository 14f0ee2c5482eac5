"""The columns of a table of predictors: which are numbers, which are factors, and their values."""

from __future__ import annotations

import unicodedata
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

MAX_PREDICTORS = 20_000
MAX_LEVELS = 200
# Text with more distinct numbers than this is a measurement, not a list of codes.
_MAX_CODES = 31
_NUMBERS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}


@dataclass(frozen=True)
class Schema:
    """The predictors' names and each factor's levels (None for numbers).

    ``named`` says if the names came with the table, so that later ones are matched by them.
    """

    names: list[Any]
    levels: list[list[str] | None]
    named: bool

    @classmethod
    def of(cls, X: pd.DataFrame, levels: Mapping[Any, Collection[str]], named: bool) -> Schema:
        """The schema of ``X``, whose factors have the given ``levels``."""
        for name, found in levels.items():
            _check_levels(name, found, isinstance(X[name].dtype, pd.CategoricalDtype))
        ordered = [sort_labels(levels[name]) if name in levels else None for name in X.columns]
        return cls(X.columns.tolist(), ordered, named)

    def select(self, positions: Iterable[int]) -> Schema:
        """The schema of some of the predictors."""
        chosen = list(positions)
        return Schema([self.names[j] for j in chosen], [self.levels[j] for j in chosen], self.named)

    def match(self, X: Any, estimator: str) -> pd.DataFrame:
        """A new table under this schema's names: by name if both have names, else by position."""
        frame, named = as_frame(X)
        if named and self.named:
            if missing := [name for name in self.names if name not in frame.columns]:
                raise ValueError(
                    f"X lacks the columns {missing[:10]}, which were there in fit; it has "
                    f"{frame.columns[:20].tolist()}. Pass the same columns, in any order. One "
                    "that was not measured may be filled with NaN."
                )
            return frame
        if frame.shape[1] != len(self.names):
            raise ValueError(
                f"X has {frame.shape[1]} features, but {estimator} is expecting "
                f"{len(self.names)} features as input. Pass the same columns as in fit."
            )
        return frame.set_axis(self.names, axis="columns")

    def values(self, X: pd.DataFrame) -> np.ndarray:
        """Numbers (row x predictor): a factor's are positions among its levels; gaps are NaN."""
        values = np.empty((len(X), len(self.names)), order="F")
        for j, (name, levels) in enumerate(zip(self.names, self.levels, strict=True)):
            column = X[name]
            if levels is None:
                values[:, j] = numbers(column, f"The column {name!r}")
                continue
            values[:, j], unseen = positions(column, levels)
            if unseen:
                warnings.warn(
                    f"The column {name!r} holds {unseen[:10]}, which did not occur in fit. They "
                    f"are treated as missing. The known levels are {levels[:20]}.",
                    stacklevel=2,
                )
        return values


def as_frame(X: Any) -> tuple[pd.DataFrame, bool]:
    """``X`` as a DataFrame, and whether its columns have names. An array's become x0, x1, ..."""
    if sparse.issparse(X):
        raise TypeError("Sparse predictors are not supported. Convert them with X.toarray().")
    if is_dask(X):
        X = X.compute()
    elif hasattr(type(X), "to_pandas"):  # xarray, Polars and Arrow.
        X = X.to_pandas()
    if not isinstance(X, pd.DataFrame):
        values = np.asarray(X, dtype=object if isinstance(X, list | tuple) else None)
        if values.ndim != 2:
            raise ValueError(
                f"X must be a 2-D table of rows by predictors; got shape {values.shape}. Reshape "
                "your data with X.reshape(-1, 1) for one predictor, or X.to_frame() for a Series."
            )
        frame = pd.DataFrame(values, columns=[f"x{j}" for j in range(values.shape[1])])
        return frame, False
    check_distinct(X.columns)
    if not all(isinstance(name, str | int) for name in X.columns.tolist()):
        X = X.set_axis([str(name) for name in X.columns], axis="columns")
    return X, not X.columns.equals(pd.RangeIndex(X.shape[1]))


def check_distinct(names: pd.Index) -> None:
    """Refuse columns that share a name."""
    if repeated := names[names.duplicated()].unique().tolist():
        raise ValueError(f"The column names {repeated[:10]} occur twice. Rename them.")


def is_dask(table: Any) -> bool:
    """Whether ``table`` is a Dask DataFrame or Series."""
    return hasattr(type(table), "map_partitions")


def is_factor(column: pd.Series) -> bool:
    """Whether a column holds categories: it is categorical, or text."""
    if column.dtype == object:
        dated = {"date", "datetime"}
        return not len(column) or pd.api.types.infer_dtype(column) not in _NUMBERS | dated
    return column.dtype.kind not in "biufcmM"


def numbers(column: pd.Series, subject: str) -> np.ndarray:
    """A column as floats, with NaN for gaps. Dates and durations are counted in days."""
    if column.dtype == object and pd.api.types.infer_dtype(column) in ("date", "datetime"):
        column = pd.to_datetime(column, utc=True)
    if column.dtype.kind == "c":
        raise ValueError(f"Complex data not supported. {subject} must hold real numbers.")
    if column.dtype.kind == "M":
        column = pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")
    if column.dtype.kind == "m":
        column = column / pd.Timedelta(days=1)
    if column.dtype.kind not in "biuf":
        converted = pd.to_numeric(column.astype(object), errors="coerce")
        if (text := (converted.isna() & column.notna()).to_numpy()).any():
            row = text.argmax()
            raise ValueError(
                f"{subject} must be numeric, but row {column.index[row]} holds "
                f"{column.iloc[row]!r}. Use numbers, with NaN or an empty cell for a missing one."
            )
        column = converted
    values = column.to_numpy(dtype=float, na_value=np.nan)
    if (infinite := np.abs(values) > 1e150).any():
        raise ValueError(
            f"{subject} is infinite, or too large to square, in row "
            f"{column.index[infinite.argmax()]}. Correct it, or make it NaN if it is unknown."
        )
    return values


def label(value: Any) -> str:
    """The text by which a category is matched: 7, 7.0 and "7" are one."""
    if isinstance(value, Real) and not isinstance(value, bool) and float(value).is_integer():
        return str(int(value))  # type: ignore[call-overload]
    return unicodedata.normalize("NFC", str(value)).replace("\u00a0", " ").strip()


def factorize(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's position among the labels that occur, or -1 for a gap, and those labels."""
    codes, found = pd.factorize(column)
    merged, labels = pd.factorize(np.array([label(value) or None for value in found], object))
    return np.append(merged, -1)[codes], list(labels)


def positions(column: pd.Series, levels: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Each row's position among ``levels``, NaN if it has none, and the labels not among them."""
    codes, labels = factorize(column)
    known = {level: float(i) for i, level in enumerate(levels)}
    places = np.array([*(known.get(name, np.nan) for name in labels), np.nan])
    return places[codes], [name for name in labels if name not in known]


def sort_labels(labels: Iterable[str]) -> list[str]:
    """In numerical order if they are all numbers, else alphabetically."""
    ordered = sorted(labels)
    try:
        return sorted(ordered, key=float)
    except ValueError:
        return ordered


def _check_levels(name: Any, levels: Collection[str], declared: bool) -> None:
    text = pd.Series(sorted(levels), dtype=object)
    numeric = pd.to_numeric(text.str.replace(",", "."), errors="coerce").notna()
    if not declared and numeric.sum() > _MAX_CODES and numeric.mean() > 0.5:
        examples = (text if numeric.all() else text[~numeric])[:3].tolist()
        raise ValueError(
            f"The column {name!r} holds numbers stored as text, with entries such as {examples}. "
            "Convert it with pd.to_numeric, or with astype('category') if they are codes."
        )
    if len(levels) > MAX_LEVELS:
        raise ValueError(
            f"The column {name!r} has more than {MAX_LEVELS} categories, the limit. Leave it out "
            "if it is an identifier, or merge its rare categories."
        )
