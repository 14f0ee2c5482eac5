"""A pandas or Dask table, its target and its sites, as a list of partitions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.utils.validation import column_or_1d

from bayes_transfer.data import columns
from bayes_transfer.data.columns import is_dask
from bayes_transfer.data.pairing import by_index, paired
from bayes_transfer.runtime.types import ColumnLike, TableLike

if TYPE_CHECKING:
    import dask.dataframe as dd
    from dask.delayed import Delayed

# A partition in memory, or the Dask task that makes one.
type Partition = Part | Delayed


class Part(NamedTuple):
    """One partition, as it was given."""

    X: pd.DataFrame
    y: pd.Series
    site: pd.Series


@dataclass(frozen=True)
class Rows:
    """Rows as numbers: the predictors' `Schema.values`, the target, and the site's position.

    ``extras`` is indexed by each row's position in the table. It holds the row's ``label`` in the
    user's index, and any further columns that a fit takes, such as the exposure.
    """

    values: np.ndarray
    target: np.ndarray
    site: np.ndarray
    extras: pd.DataFrame

    def __getitem__(self, rows: np.ndarray) -> Rows:
        return Rows(self.values[rows], self.target[rows], self.site[rows], self.extras.iloc[rows])


def split(
    X: TableLike, y: ColumnLike, site: ColumnLike, role: str
) -> tuple[list[Partition], pd.DataFrame, bool]:
    """The partitions, a frame with the predictors' dtypes, and whether they have names."""
    if y is None:
        raise ValueError("fit requires y to be passed, but the target y is None.")
    if site is None:
        raise ValueError(
            f"`{role}` is needed: it says where each row comes from. Pass one label per row, or "
            f"the name of a column of X, as in fit(X, y, {role}=table['site'])."
        )
    frame, named = columns.as_frame(X._meta if is_dask(X) else X)
    given = {"y": y, role: site}
    taken = [value for value in given.values() if isinstance(value, str)]
    if unknown := [name for name in taken if name not in frame.columns]:
        raise ValueError(
            f"X has no column {unknown[0]!r}. Its columns are {frame.columns[:30].tolist()}."
        )
    predictors = frame.drop(columns=taken)
    if is_dask(X):
        return _dask_parts(X, given), predictors, named
    target, labels = (per_row(frame, paired(value, X, name), name) for name, value in given.items())
    return [Part(predictors, target, labels)], predictors, named


def _dask_parts(X: dd.DataFrame | dd.Series, given: dict[str, Any]) -> list[Partition]:
    import dask

    for name, value in given.items():
        if not isinstance(value, str) and getattr(value, "npartitions", 0) != X.npartitions:
            raise TypeError(
                f"X is a Dask DataFrame, so {name} must be the name of one of its columns, or a "
                "Dask Series with the same partitions."
            )
    # Optimising collections one by one can give them different partitions.
    alone = all(isinstance(value, str) for value in given.values())
    pieces = [
        [value] * X.npartitions if isinstance(value, str) else value.to_delayed(False)
        for value in given.values()
    ]
    return [
        dask.delayed(_part)(piece, dict(zip(given, values, strict=True)))
        for piece, *values in zip(X.to_delayed(alone), *pieces, strict=False)
    ]


def _part(piece: pd.DataFrame, given: dict[str, str | pd.Series]) -> Part:
    taken = [value for value in given.values() if isinstance(value, str)]
    y, site = (
        piece[value] if isinstance(value, str) else by_index(value, piece.index, name, strict=True)
        for name, value in given.items()
    )
    return Part(piece.drop(columns=taken), per_row(piece, y, "y"), site)


def per_row(X: pd.DataFrame, value: ColumnLike, name: str) -> pd.Series:
    """A column of ``X``, or values that are `paired` with its rows already, under its index."""
    if isinstance(value, str):
        if value not in X.columns:
            raise ValueError(f"X has no column {value!r}. It has {X.columns[:30].tolist()}.")
        return X[value]
    if isinstance(value, pd.DataFrame) and value.shape[1] == 1:
        value = value.iloc[:, 0]
    if not isinstance(value, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        value = np.asarray(value, dtype=object if isinstance(value, list | tuple) else None)
        value = column_or_1d(value, warn=True) if value.shape[1:] == (1,) else value
    if value.shape != (len(X),):
        raise ValueError(
            f"{name} must hold one value for each of the {len(X):,} rows of X; got shape "
            f"{value.shape}."
        )
    return pd.Series(value).set_axis(X.index)


def whole_column(X: TableLike, value: ColumnLike, name: str) -> pd.Series:
    """The argument ``name`` of a fit as a Series in memory, even if ``X`` is a Dask DataFrame."""
    if is_dask(X):
        if isinstance(value, str) and value in X.columns:
            return X[value].compute()
        raise TypeError(f"X is a Dask DataFrame, so {name} must be the name of one of its columns.")
    return per_row(columns.as_frame(X)[0], paired(value, X, name), name)


def change_parts(
    function: Callable[..., Any], parts: Sequence[Partition], *more: Sequence[object]
) -> list[Partition]:
    """As `map_parts`, but the results are new partitions, which stay with Dask's workers."""
    if not isinstance(parts[0], Part):
        import dask

        function = dask.delayed(function)
    return [function(*arguments) for arguments in zip(parts, *more, strict=True)]


def map_parts[T](
    function: Callable[..., T], parts: Sequence[Partition], *more: Sequence[object]
) -> list[T]:
    """``function`` of each partition and its items of ``more``, computed where it lies."""
    results: list[Any] = change_parts(function, parts, *more)
    if isinstance(parts[0], Part):
        return results
    import dask

    return list(dask.compute(*results))
