"""The cells of a spreadsheet, each with the type that it has there."""

from __future__ import annotations

import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
import pandas as pd
from openpyxl.utils import get_column_letter
from python_calamine import CalamineWorkbook

from bayes_transfer.data.tables import limits
from bayes_transfer.data.tables.headers import LINES_SEARCHED, find_header

type _Sheets = dict[str, Callable[[], Iterable[Sequence[Any]]]]

# What stands in a cell whose formula was never calculated, beside errors such as #DIV/0!.
NO_VALUE = "#FORMULA!"


def read_workbook(file: Path, required: Sequence[str], sheet: str | None) -> pd.DataFrame:
    """The cells under their header, indexed by the sheet's row numbers."""
    with _opened(file) as sheets:
        name = _choose(sheets, required, sheet)
        rows = _filled(sheets[name]())
    top = range(min(rows, default=1), min(rows, default=1) + LINES_SEARCHED)
    start, header = find_header([rows.get(number, ()) for number in top], required)
    body = {n: row for n, row in rows.items() if n > top[start] and row != rows[top[start]]}
    last, width = max(body, default=0), max(map(len, rows.values()))
    if last * width > limits.MAX_WORKBOOK_CELLS:
        widest = max(rows, key=lambda number: len(rows[number]))
        raise ValueError(
            f"The sheet reaches down to row {last:,} and across to the cell "
            f"{get_column_letter(width)}{widest}, beyond the limit of "
            f"{limits.MAX_WORKBOOK_CELLS:,} cells. Clear stray cells, or save it as CSV."
        )
    repeated = [n for n in rows if n > top[start] and n not in body]
    numbers = pd.RangeIndex(top[start] + 1, max(last, top[start]) + 1).difference(repeated)
    cells = pd.DataFrame(
        [row + [None] * (width - len(row)) for row in body.values()],
        list(body),
        range(width),
        object,
    ).reindex(numbers)
    if cells.isna().any(axis=None):
        with _opened(file, formulas=True) as sheets:
            for number, row in _filled(sheets[name]()).items():
                for place, cell in enumerate(row[:width] if number in numbers else ()):
                    if _is_formula(cell) and pd.isna(cells.at[number, place]):
                        cells.at[number, place] = NO_VALUE
    return cells.set_axis([*header, *[""] * width][:width], axis="columns")


def _is_formula(cell: Any) -> bool:
    """One that could give empty text may have done so, which is stored as no value is."""
    return isinstance(cell, str) and cell.startswith("=") and '""' not in cell


def _filled(rows: Iterable[Sequence[Any]]) -> dict[int, list[Any]]:
    """The rows that hold anything, by number, up to their last cell that does."""
    filled, count = {}, 0
    for number, row in enumerate(rows, 1):
        cells = [None if isinstance(x, str) and not x.strip() else x for x in row]
        while cells and cells[-1] is None:
            cells.pop()
        if cells:
            filled[number] = cells
        if (count := count + len(cells)) > limits.MAX_WORKBOOK_CELLS:
            break
    return filled


def _choose(sheets: _Sheets, required: Sequence[str], sheet: str | None) -> str:
    """The sheet that was named, or the only one that has the required columns."""

    def has_table(name: str) -> bool:
        top = list(islice(sheets[name](), LINES_SEARCHED))
        if not _filled(top):
            return False
        header = find_header(top, required)[1]
        return set(required) <= set(header) if required else sum(map(bool, header)) > 1

    if sheet is None:
        found = list(sheets) if len(sheets) == 1 else [*filter(has_table, sheets)]
        sheet = found[0] if len(found) == 1 else None
    if sheet is None or sheet not in sheets:
        raise _Refusal(
            f"The workbook has the sheets {list(sheets)}. Name one with --sheet "
            "(--predict-sheet for a table to predict)."
        )
    return sheet


class _Refusal(ValueError):
    """A fault that is no damage to the file."""


@contextmanager
def _opened(file: Path, formulas: bool = False) -> Iterator[_Sheets]:
    """Each sheet's rows. openpyxl streams Excel's own format, and alone reports errors in it."""
    names = []
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
            limits.check_bytes(sum(member.file_size for member in archive.infolist()))
    try:
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))  # They concern styles.
            stream = stack.enter_context(file.open("rb"))
            if "xl/workbook.xml" in names:
                book = openpyxl.load_workbook(stream, read_only=True, data_only=not formulas)
                for sheet in stack.enter_context(closing(book)).worksheets:
                    sheet.reset_dimensions()
                yield {s.title: partial(s.iter_rows, values_only=True) for s in book.worksheets}
            else:
                other = CalamineWorkbook.from_filelike(stream)

                def rows(name: str) -> Any:
                    return [] if formulas else other.get_sheet_by_name(name).to_python(False)

                yield {name: partial(rows, name) for name in other.sheet_names}
    except _Refusal:
        raise
    except Exception as error:  # The readers report damage through types of their own.
        raise ValueError(
            f"This is not a readable workbook ({error}). Unzip it if it is an archive, or save it "
            "again, without a password."
        ) from error
