"""Find the texts in a list, an array or a Series, and name those that are empty."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import regex
import xarray as xr

from bayes_transfer.data.columns import SuspectDataWarning, is_dask, label
from bayes_transfer.runtime.notices import warn

_BLANK = regex.compile(r"[\s\p{Cc}\p{Cf}]*")


@dataclass(frozen=True)
class Gaps:
    """Some samples were empty. ``kept`` are the positions of the others among all ``names``.

    ``rows`` stands for all of them when labels are paired with them.
    """

    rows: pd.Series | range
    names: np.ndarray
    kept: np.ndarray

    def without(self, values: Any, what: str) -> Any:
        """Of one value for each sample, those of the kept ones."""
        if len(values) != len(self.names):
            raise ValueError(
                f"{what} has {len(values):,} entries, but there are {len(self.names):,} texts. "
                "Give it one for each, the empty ones included."
            )
        if isinstance(values, list | tuple | range):
            return [values[row] for row in self.kept]
        return getattr(values, "iloc", values)[self.kept]

    def spread(self, result: Any) -> Any:
        """A result for the kept samples, with NaN, None or False for each empty one."""
        if isinstance(result, xr.Dataset):
            return result.map(self.spread, keep_attrs=True)
        if not isinstance(result, xr.DataArray):
            return self._filled(result, 0)
        values = self._filled(result.to_numpy(), result.dims.index("sample"))
        coords = {**result.drop_vars("sample").coords, "sample": self.names}
        return xr.DataArray(values, coords, result.dims, result.name, result.attrs)

    def _filled(self, values: np.ndarray, axis: int) -> np.ndarray:
        absent = {"f": np.nan, "b": False}.get(values.dtype.kind)
        shape = (*values.shape[:axis], len(self.names), *values.shape[axis + 1 :])
        whole = np.full(shape, absent, object if absent is None else values.dtype)
        whole.swapaxes(0, axis)[self.kept] = values.swapaxes(0, axis)
        return whole


@dataclass(frozen=True)
class TextSet:
    """The texts that are not empty, named by their positions or by the ``index`` of a Series."""

    sources: Sequence[str]
    names: np.ndarray
    index: pd.Index | None = None
    gaps: Gaps | None = None

    def __len__(self) -> int:
        return len(self.sources)


def is_texts(X: Any) -> bool:
    """Whether ``X`` holds strings, as one column, and is so no table of features."""
    if isinstance(X, str | TextSet | Iterator):
        return True
    if np.iterable(X) and getattr(X, "shape", (0,))[1:] in ((), (1,)):
        return any(isinstance(item, str) for item in _column(X))
    return False


def find_texts(texts: Any) -> TextSet:
    """A number among the texts is read as it would be written."""
    if isinstance(texts, TextSet):
        return texts
    if isinstance(texts, Mapping | set) or not np.iterable(texts):
        raise TypeError(
            f"Texts must be a list, an array or a Series of strings; got {type(texts).__name__}."
        )
    column = _column([texts] if isinstance(texts, str) else texts)
    index = column.index if isinstance(column, pd.Series) else None
    sources = [_text(item, row) for row, item in enumerate(column)]
    names = np.arange(len(sources)) if index is None else index.to_flat_index().to_numpy()
    kept = np.flatnonzero([not _BLANK.fullmatch(text) for text in sources])
    if not len(kept):
        raise ValueError(f"None of the {len(sources):,} texts holds anything. Pass some that do.")
    if len(kept) == len(sources):
        return TextSet(sources, names, index)
    empty = np.delete(names, kept).tolist()
    warn(
        f"{len(empty):,} of the {len(names):,} texts are empty or missing: rows "
        f"{', '.join(map(str, empty[:20]))}{' and more' * (len(empty) > 20)}. They get no "
        "prediction, and are left out of fits and counts.",
        SuspectDataWarning,
    )
    gaps = Gaps(range(len(names)) if index is None else pd.Series(0, index), names, kept)
    return TextSet([sources[row] for row in kept], names[kept], None, gaps)


def _column(X: Any) -> Any:
    X = X.compute() if is_dask(X) else X.to_pandas() if isinstance(X, xr.DataArray) else X
    if getattr(X, "shape", ())[1:] == (1,):
        return X.iloc[:, 0] if isinstance(X, pd.DataFrame) else np.asarray(X)[:, 0]
    return X


def _text(item: object, row: int) -> str:
    if isinstance(item, str):
        return unicodedata.normalize("NFC", item.encode(errors="replace").decode().strip())
    if pd.isna(item) is True:
        return ""
    if isinstance(item, Number | np.generic) and not isinstance(item, bytes):
        return label(item)
    raise TypeError(f"Text {row} is of the type {type(item).__name__}. Convert it to a string.")
