"""Read a table however it was saved: delimited text, a spreadsheet or Parquet."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.dataset
from numpy.typing import ArrayLike

from bayes_transfer.data.columns import (
    SuspectDataWarning,
    as_categorical,
    check_distinct,
    factorize,
    label,
    without,
)
from bayes_transfer.data.table_files import limits
from bayes_transfer.data.table_files.cells import GAP_WORDS, Column, Conventions, interpret
from bayes_transfer.data.table_files.dates import is_date
from bayes_transfer.data.table_files.delimited import read_delimited
from bayes_transfer.data.table_files.headers import find_header
from bayes_transfer.data.table_files.workbooks import read_workbook
from bayes_transfer.data.tables.missing import Codes, blank
from bayes_transfer.data.tables.screening import summary_rows
from bayes_transfer.runtime.files import PathLike
from bayes_transfer.runtime.notices import warn

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# Codes that would be damaged if they were written as numbers: 007, +4179, 12E3, long identifiers.
_CODE = r" *(?:[0+]\d+|\d+[eE]\d+|\d{12,}|-?[iI]nf\w*) *"


@dataclass(frozen=True)
class TableFile:
    """A file's cells as they are written, indexed by line number (from 1 for Parquet).

    ``conventions`` is None for Parquet, whose columns have their types already, and ``encoding`` is
    None for Parquet and workbooks. ``notes`` are the lines that `screened` found to be no data,
    and ``missing`` are each column's codes for a missing value.
    """

    path: PathLike
    cells: pd.DataFrame
    conventions: Conventions | None
    encoding: str | None = None
    notes: Sequence[int] = ()
    missing: Codes = field(default_factory=dict)

    @classmethod
    def open(
        cls,
        path: PathLike,
        required: Sequence[str] = (),
        *,
        encoding: str | None = None,
        sheet: str | None = None,
        **given: Any,
    ) -> TableFile:
        """Read the cells below the line that has the ``required`` names.

        Rows of empty cells stay, unless they end the file. ``encoding``, ``sheet`` and the
        `Conventions` that are ``given`` settle what the file leaves open.
        """
        file, conventions, start = Path(path).expanduser(), Conventions(**given), b"PAR1"
        if not file.exists():
            raise FileNotFoundError(f"There is no file {path}. Check the path.")
        if not file.is_dir():
            with file.open("rb") as stream:
                start = stream.read(4)
        with _naming(path):
            if start == b"PAR1":
                found = cls(path, _parquet(file, required), None)
            elif start in _WORKBOOKS:
                cells = read_workbook(file, required, sheet)
                found = cls(path, cells, replace(conventions, separator=None))
            else:
                cells, name, mark = read_delimited(file, required, encoding, conventions.separator)
                found = cls(path, cells, replace(conventions, separator=mark), name)
            cells = found.cells
            if missing := [name for name in required if name not in cells.columns]:
                remedy = ", or name the separator with --separator" * (cells.shape[1] == 1)
                raise ValueError(
                    f"There is no column {missing[0]!r}. The columns are "
                    f"{cells.columns[:40].tolist()}. Check the spelling{remedy}."
                )
            if not len(filled := np.flatnonzero(found.filled)):
                raise ValueError("There are no rows below the header. Give a table with data.")
        whole = filled[-1] + 1 == len(cells)
        return found if whole else replace(found, cells=cells.iloc[: filled[-1] + 1])

    @cached_property
    def filled(self) -> np.ndarray:
        """Whether each row holds any cell and is not among the ``notes``."""
        filled = np.zeros(len(self.cells), bool)
        for _, column in self.cells.items():
            blank = column.str.isspace() if column.dtype == "str" else False
            filled |= (column.notna() & ~np.asarray(blank)).to_numpy()
            if filled.all():
                break
        return filled & ~self.cells.index.isin(self.notes)

    def screened(
        self, site: str | None = None, known: Collection[str] = (), statistics: bool = True
    ) -> TableFile:
        """This file with a row of units, and any rows of summary ``statistics``, marked as notes.

        They must be found before the columns are typed, since their words would make numbers text.
        ``site`` is the column of groups. A first row with a ``known`` level is data, and not units.
        """
        cells = self._without_codes(self.cells[self.filled])
        labels = cells.loc[:, cells.columns == site]
        cells = cells.loc[:, cells.columns != site].iloc[:, :50]
        cells = cells if self.conventions else cells.select_dtypes(["integer", "floating", "str"])
        values = cells.apply(lambda x: x if x.dtype.kind in "iuf" else Column(x).any_numbers())
        values = values.to_numpy(float, na_value=np.nan)
        numeric = np.isfinite(values).sum(axis=0) >= np.isinf(values).sum(axis=0).clip(1)
        values = values[:, numeric]
        if labels.empty:  # A column of repeated names serves as well.
            labels = cells.loc[:, ~numeric].loc[:, lambda names: 2 * names.nunique() <= len(names)]
        group = np.zeros(len(cells), int) if labels.empty else factorize(labels.iloc[:, 0])[0]
        first = cells.iloc[0].map(label, na_action="ignore").astype("str")
        words = numeric & first.notna() & ~first.str.lower().isin(GAP_WORDS)
        data = np.isfinite(values[0]).any() or (is_date(first) | first.isin(known)).any()
        units = int(words.any() and not data and (labels.empty or group[0] not in group[1:]))
        group[np.isinf(values).any(axis=1)], values[np.isinf(values)] = -1, np.nan
        rows = units + summary_rows(values[units:], group[units:]) if statistics else []
        found = cells.index[rows].tolist()
        notes = {"units": cells.index[:units].tolist(), "statistics of other rows": found}
        for kind, lines in notes.items():
            if lines:
                message = f"{self.path}: The line(s) {lines[:20]} hold {kind}, and are left out."
                warn(message, SuspectDataWarning)
        return replace(self, notes=notes["units"] + found)

    @property
    def names(self) -> list[str]:
        """The columns that have a name. Unnamed ones must be empty, or row numbers at the left."""
        names = []
        for position, name in enumerate(self.cells.columns):
            if name and not re.fullmatch(r"Unnamed: \d+", name):
                names.append(name)
            elif (
                names
                and (cells := self.cells.iloc[:, position].dropna().astype(str).str.strip()).any()
            ):
                raise ValueError(
                    f"{self.path}: Column {position + 1} has values but no name, such as on line "
                    f"{(cells != '').idxmax()}. Give it a name, or clear it."
                )
        return names

    def table(self, names: Collection[str] | None = None, **kinds: Any) -> pd.DataFrame:
        """The `filled` rows of these columns, or of all, typed by `interpret` given ``kinds``."""
        names = self.names if names is None else names
        cells, filled = self.cells.loc[:, self.cells.columns.isin(names)], self.filled
        cells = cells if filled.all() else cells[filled]
        with _naming(self.path):
            check_distinct(cells.columns)
            if self.conventions is None:
                cells, declared = blank(cells, self.missing), kinds.get("categorical", ())
                return cells.assign(**{name: as_categorical(cells[name]) for name in declared})
            table = interpret(self._without_codes(cells), self.conventions, **kinds)
            return blank(table, self.missing)

    def _without_codes(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Blank the missing-value codes as written, before they affect a column's type or unit."""
        cells = cells.copy(deep=False)
        for j, (name, column) in enumerate(cells.items()):
            if (codes := self.missing.get(name)) and column.dtype == "str":
                cells.isetitem(j, column.mask(column.str.strip().isin(codes)))
            elif codes:
                cells.isetitem(j, without(column, codes))
        return cells

    def others(self, names: Collection[str], typed: bool = False) -> pd.DataFrame:
        """``row``, which counts from 1, and the columns apart from ``names``.

        They are as written, or ``typed`` for a format that tells numbers from text. A column
        without a name is called ``index``, unless it is empty.
        """
        columns: dict[str, ArrayLike] = {"row": np.arange(1, len(self.cells) + 1)}
        for name, column in self.cells.items():
            if name not in names and (name or column.notna().any()):
                name = name or "index"
                while name in columns:
                    name += "_input"
                if column.dtype == object and not typed:
                    column = column.map(_as_written, na_action="ignore")
                columns[name] = self._typed(column) if typed else column
        return pd.DataFrame(columns, self.cells.index)

    def beside(self, results: pd.DataFrame, out: Path, used: Collection[str] = ()) -> pd.DataFrame:
        """The `others` than ``used``, followed by ``results``, which are indexed by line."""
        results = results.astype(dict.fromkeys(results.select_dtypes(bool), "boolean"))
        own = self.others(used, typed=out.suffix.lower() in (".xlsx", ".parquet"))
        own = own.rename(columns=lambda x: f"{x}_input" if x in results else x)
        return pd.concat([own, results.reindex(own.index)], axis="columns")

    def _typed(self, cells: pd.Series) -> pd.Series:
        """Text becomes numbers if all of it is plain numbers. Other cells keep their types."""
        if self.encoding and self.conventions and not cells.str.fullmatch(_CODE).any():
            with suppress(ValueError), warnings.catch_warnings(action="ignore"):
                table = interpret(cells[self.filled].to_frame("x"), self.conventions)
                if table.attrs["written"].get("x", {}).get("unit") == "" and table["x"].count():
                    cells = table["x"].astype(object).combine_first(cells[~self.filled])
        return cells.infer_objects().convert_dtypes(convert_string=False)


def _as_written(cell: object) -> str:
    return label(cell).removesuffix(" 00:00:00")


@contextmanager
def _naming(path: PathLike) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _parquet(file: Path, required: Sequence[str]) -> pd.DataFrame:
    try:
        dataset = pyarrow.dataset.dataset(file, format="parquet", partitioning="hive")
        limits.check_cells(dataset.count_rows(), len(dataset.schema))
        table = dataset.to_table().to_pandas()
    except (OSError, pyarrow.ArrowException) as error:
        raise ValueError(
            f"This is not a readable Parquet file or folder ({error}). Save or copy it again."
        ) from error
    table = table.reset_index(drop=not any(table.index.names))
    names = find_header([table.columns], required)[1]
    return table.set_axis(pd.RangeIndex(1, len(table) + 1)).set_axis(names, axis="columns")
