"""Checks on the plain numeric samples and group labels that statistical tests take."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import pandas as pd

from bayes_transfer.data.columns import encode
from bayes_transfer.runtime.types import ColumnLike, TableLike


def read_numbers(name: str, values: TableLike | ColumnLike) -> np.ndarray:
    """Finite float64 numbers as (row, column); a vector becomes one column."""
    if values is None:
        raise ValueError(f"This requires {name} to be passed, but the target {name} is None.")
    array = np.asarray(values)
    if array.ndim not in (1, 2) or array.size == 0:
        raise ValueError(f"{name} must be a vector or a table of numbers; got shape {array.shape}.")
    array = array.reshape(len(array), -1)
    if array.dtype.kind == "O" and not any(isinstance(x, str) for x in array.flat):
        try:
            array = np.where(pd.isna(array), np.nan, array).astype(float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be numeric: {error}. Convert it to numbers.") from error
    if array.dtype.kind not in "biuf":
        example = next((x for x in array.flat if isinstance(x, str)), array.flat[0])
        raise ValueError(
            f"{name} must be numeric, but holds values such as '{example}'. Convert it to numbers."
        )
    array = array.astype(float, copy=False)
    if (bad := np.flatnonzero(~np.isfinite(array).all(axis=1))).size:
        raise ValueError(
            f"{name} holds NaN or infinite values in rows {bad[:10].tolist()}. "
            "Remove or fill those rows."
        )
    return array


def read_target(y: ColumnLike, n_rows: int) -> np.ndarray:
    """One finite number for each row, as a vector."""
    target = read_numbers("y", y)
    if target.shape != (n_rows, 1):
        raise ValueError(
            f"y must hold one number for each of the {n_rows} rows of X; got shape {target.shape}."
        )
    return target[:, 0]


def read_groups(name: str, labels: ColumnLike, n_rows: int) -> tuple[np.ndarray, list[Hashable]]:
    """Each row's group as a position in the list of labels, and that list, in order of appearance.

    There must be at least two groups, and some group must have more than one row.
    """
    if isinstance(labels, str) or not (np.iterable(labels) or hasattr(labels, "__array__")):
        raise ValueError(
            f"{name} must hold one label per row, such as {name}=table['site']; got {labels!r}."
        )
    given = np.asarray(labels, dtype=object)
    if given.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"{name} must hold one label for each of the {n_rows} rows; got shape {given.shape}."
        )
    declared = isinstance(getattr(labels, "dtype", None), pd.CategoricalDtype)
    column = pd.Series(given.reshape(-1), dtype="category" if declared else object)
    codes = encode(column, name)[0]
    if (absent := np.flatnonzero(codes < 0)).size:
        raise ValueError(
            f"{name} has no label in rows {absent[:10].tolist()}. Label or remove those rows. "
            "If one is called 'NA', read the file with keep_default_na=False."
        )
    codes = pd.factorize(codes)[0]
    first = given.reshape(-1)[np.unique(codes, return_index=True)[1]]
    names = [value.strip() if isinstance(value, str) else value for value in first]
    if len(names) < 2:
        raise ValueError(
            f"{name} has the single value {names[0]!r} in all {n_rows} sample(s), so there is "
            "nothing to compare. Give rows from at least two."
        )
    if len(names) == n_rows:
        raise ValueError(
            f"{name} differs in every row. Give labels that rows share, such as a site or a year."
        )
    return codes, names


def standardise(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Columns at mean 0 and deviation 1, with their means and scales. Constants become zeros."""
    centre = values.mean(axis=0, dtype=float)
    centred = values - centre
    scale = np.sqrt(np.einsum("ij,ij->j", centred, centred) / len(values))
    constant = np.ptp(values, axis=0) <= 1e-14 * np.abs(centre)
    centred[:, constant], scale[constant] = 0, 1
    centred /= scale
    return centred, centre, scale
