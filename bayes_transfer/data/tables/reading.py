"""Read a table however it was saved: delimited text, a spreadsheet or Parquet."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.dataset

from bayes_transfer.data.tables import limits
from bayes_transfer.data.tables.cells import Conventions, interpret
from bayes_transfer.data.tables.columns import check_distinct, label
from bayes_transfer.data.tables.delimited import read_delimited
from bayes_transfer.data.tables.headers import find_header
from bayes_transfer.data.tables.workbooks import read_workbook
from bayes_transfer.runtime.files import PathLike

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@dataclass(frozen=True)
class TableFile:
    """A file's cells as they are written, indexed by line number (from 1 for Parquet).

    ``conventions`` is None for Parquet, whose columns have their types already. ``encoding`` is
    None for Parquet and for workbooks.
    """

    path: PathLike
    cells: pd.DataFrame
    conventions: Conventions | None
    encoding: str | None = None

    @classmethod
    def open(
        cls,
        path: PathLike,
        required: Sequence[str] = (),
        *,
        decimal: str | None = None,
        day_first: bool | None = None,
        encoding: str | None = None,
        separator: str | None = None,
        sheet: str | None = None,
    ) -> TableFile:
        """Read the cells below the line that has the ``required`` names.

        Rows of empty cells stay, unless they end the file.

        Parameters
        ----------
        decimal, day_first
            The decimal mark and the order of a date, for a file in which they are ambiguous.
        encoding
            Of text that is in neither UTF-8 nor Windows-1252 and has no byte-order mark.
        separator
            Of text whose separator is not found correctly.
        sheet
            Of a workbook in which several sheets have the required columns.
        """
        file = Path(path).expanduser()
        if not file.exists():
            raise FileNotFoundError(f"There is no file {path}. Check the path.")
        if decimal not in (None, ".", ","):
            raise ValueError(f"The decimal mark must be '.' or ','; got {decimal!r}.")
        start = b"PAR1"
        if not file.is_dir():
            with file.open("rb") as stream:
                start = stream.read(4)
        with _naming(path):
            if start == b"PAR1":
                cells, encoding = _parquet(file, required), None
            elif start in _WORKBOOKS:
                cells, encoding, separator = read_workbook(file, required, sheet), None, None
            else:
                cells, encoding, separator = read_delimited(file, required, encoding, separator)
            if missing := [name for name in required if name not in cells.columns]:
                remedy = ", or name the separator with --separator" * (cells.shape[1] == 1)
                raise ValueError(
                    f"There is no column {missing[0]!r}. The columns are "
                    f"{cells.columns[:40].tolist()}. Check the spelling{remedy}."
                )
            found = cls(
                path,
                cells,
                None if start == b"PAR1" else Conventions(decimal, day_first, separator),
                encoding,
            )
            if not len(filled := np.flatnonzero(found.filled)):
                raise ValueError("There are no rows below the header. Give a table with data.")
        whole = filled[-1] + 1 == len(cells)
        return found if whole else replace(found, cells=cells.iloc[: filled[-1] + 1])

    @cached_property
    def filled(self) -> np.ndarray:
        """Whether each row holds anything."""
        filled = np.zeros(len(self.cells), bool)
        for _, column in self.cells.items():
            blank = column.str.isspace() if column.dtype == "str" else False
            filled |= (column.notna() & ~np.asarray(blank)).to_numpy()
            if filled.all():
                break
        return filled

    @property
    def names(self) -> list[str]:
        """The columns that have a name. Only row numbers, to the left of them, may have none."""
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

    def table(self, names: Collection[str], **kinds: Any) -> pd.DataFrame:
        """These columns of the rows that are `filled`, with the types that `interpret` gives."""
        cells, filled = self.cells.loc[:, self.cells.columns.isin(names)], self.filled
        cells = cells if filled.all() else cells[filled]
        with _naming(self.path):
            check_distinct(cells.columns)
            if self.conventions is None:
                return cells.astype(dict.fromkeys(kinds.get("categorical", ()), "category"))
            return interpret(cells, self.conventions, **kinds)

    def others(self, names: Collection[str]) -> pd.DataFrame:
        """``row``, which counts from 1, and the columns apart from ``names``, as they are written.

        A column without a name is called ``index``, unless it is empty.
        """
        columns: dict[str, Any] = {"row": np.arange(1, len(self.cells) + 1)}
        for name, column in self.cells.items():
            if name not in names and (name or column.notna().any()):
                name = name or "index"
                while name in columns:
                    name += "_input"
                typed = column.dtype == object
                columns[name] = column.map(_as_written, na_action="ignore") if typed else column
        return pd.DataFrame(columns, self.cells.index)


def read_table(
    path: PathLike,
    *,
    required: Sequence[str] = (),
    only: bool = False,
    text: Collection[str] = (),
    **options: Any,
) -> pd.DataFrame:
    """The table without its empty rows, indexed by line number.

    Parameters
    ----------
    required, only
        Columns that must be there, and whether to read no others.
    text
        Columns of names, which stay as they are written, "NA" included.
    options
        Those of `TableFile.open`.
    """
    file = TableFile.open(path, required, **options)
    return file.table(required if only else file.names, text=text)


def _as_written(cell: Any) -> str:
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
