"""The cells of a spreadsheet, each with the type that it has there."""

import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import openpyxl
import pandas as pd
from openpyxl.utils import get_column_letter
from openpyxl.worksheet._read_only import ReadOnlyWorksheet
from python_calamine import CalamineWorkbook

from bayes_transfer.data.table_files import limits
from bayes_transfer.data.table_files.headers import LINES_SEARCHED, find_header

# Our marker for a formula that was never calculated, in the style of errors such as #DIV/0!.
NO_VALUE = "#FORMULA!"


def read_workbook(file: Path, required: Sequence[str], sheet: str | None) -> pd.DataFrame:
    """The cells under their header, indexed by the sheet's row numbers."""
    members = []
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            members = archive.namelist()
            limits.check_bytes(sum(member.file_size for member in archive.infolist()))
    content = file.read_bytes()
    try:
        with warnings.catch_warnings(action="ignore"):  # They concern styles.
            sheets = _sheets(content, "xl/workbook.xml" in members)
            names = [name for name in sheets if sheet in (None, name)]
            if len(names) > 1:
                names = [name for name in names if _has_table(sheets[name](), required)]
            rows = _filled(sheets[names[0]]()) if len(names) == 1 else None
    except Exception as error:  # The readers report damage through types of their own.
        raise ValueError(
            f"This is not a readable workbook ({error}). Unzip it if it is an archive, or save it "
            "again, without a password."
        ) from error
    if rows is None:
        raise ValueError(
            f"The workbook has the sheets {list(sheets)}. Name one with --sheet "
            "(--predict-sheet for a table to predict)."
        )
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
    padded = [row + [None] * (width - len(row)) for row in body.values()]
    cells = pd.DataFrame(padded, list(body), range(width), object).reindex(numbers)
    return cells.set_axis([*header, *[""] * width][:width], axis="columns")


def _filled(rows: Iterable[Sequence[object]]) -> dict[int, list[object]]:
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


def _has_table(rows: Iterable[Sequence[object]], required: Sequence[str]) -> bool:
    top = list(islice(rows, LINES_SEARCHED))
    header = find_header(top, required)[1] if _filled(top) else []
    return set(required) <= set(header) if required else sum(map(bool, header)) > 1


def _sheets(content: bytes, excel: bool) -> dict[str, Callable[[], Iterable[Sequence[object]]]]:
    """A reader of each sheet's rows.

    openpyxl reads .xlsx files, since it streams them and shows error cells; calamine reads others.
    """
    if excel:
        load = partial(openpyxl.load_workbook, read_only=True)
        typed, stored = (load(io.BytesIO(content), data_only=x).worksheets for x in (False, True))
        return {a.title: partial(_rows, a, b) for a, b in zip(typed, stored, strict=True)}
    book = CalamineWorkbook.from_filelike(io.BytesIO(content))
    return {name: partial(_calamine_rows, book, name) for name in book.sheet_names}


def _calamine_rows(book: CalamineWorkbook, name: str) -> Iterable[Sequence[object]]:
    return book.get_sheet_by_name(name).to_python(skip_empty_area=False)


def _rows(typed: ReadOnlyWorksheet, stored: ReadOnlyWorksheet) -> Iterator[list[object]]:
    """The cells as a spreadsheet shows them.

    ``typed`` has a sheet's formulas, and ``stored`` their results, which are read only if needed.
    """
    for sheet in (typed, stored):
        sheet.reset_dimensions()
    results = enumerate(stored.iter_rows(values_only=True))
    for number, row in enumerate(typed.iter_rows()):
        values = [cell.value for cell in row]
        if any(cell.data_type == "f" for cell in row):
            values = list(next(result for n, result in results if n == number))
        for place, cell in enumerate(row):
            # An empty result is stored like a missing one, so a formula with "" in it is excused.
            if cell.data_type == "f" and values[place] is None and '""' not in str(cell.value):
                values[place] = NO_VALUE
            elif type(values[place]) is int and re.fullmatch("00+", cell.number_format):
                values[place] = str(values[place]).zfill(len(cell.number_format))
        yield values
