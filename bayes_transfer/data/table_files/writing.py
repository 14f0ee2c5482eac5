"""Tables of results, in which names stay text and numbers are written out in full."""

import re
from datetime import date, time, timedelta
from pathlib import Path

import numpy as np
import pandas as pd

from bayes_transfer.runtime.files import PathLike, atomic_write, printable
from bayes_transfer.runtime.formats import SHEET

# Excel's limits on the rows below a header, and on the columns.
_WORKBOOK_SIZE = (1_048_575, 16_384)
# The characters that start a formula. Excel also takes their full-width forms in East Asia.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
_NEGATIVE = re.compile(r"-\d+([.,]\d+)?")


def write_table(table: pd.DataFrame, path: PathLike) -> None:
    """Write the columns as .xlsx, .parquet or .tsv by the suffix, or else as CSV."""
    suffix = Path(path).suffix.lower()
    with atomic_write(path) as scratch:
        if suffix == ".parquet":
            mixed = table.columns[table.dtypes == np.dtype(object)]
            table.astype(dict.fromkeys(mixed, "str")).to_parquet(scratch, index=False)
        elif suffix == ".xlsx":
            _write_workbook(table, scratch)
        else:
            separator = "\t" if suffix == ".tsv" else ","
            columns = [[*map(_field, [name, *column.tolist()])] for name, column in table.items()]
            text = "".join(f"{separator.join(row)}\n" for row in zip(*columns, strict=True))
            # Excel reads UTF-8 only after a byte-order mark, which plain ASCII can do without.
            scratch.write_bytes(printable(text).encode("ascii" if text.isascii() else "utf-8-sig"))


def rounded(interval: pd.DataFrame) -> pd.DataFrame:
    """Round each row to six significant digits, or to more if its interval needs them."""
    values = interval.to_numpy(float)
    with np.errstate(divide="ignore"):
        size, width = np.log10([np.abs(values).max(axis=1), np.ptp(values, axis=1)])
    decimals = np.maximum(5 - np.floor(size), np.where(np.isfinite(width), 2 - np.floor(width), 0))
    decimals = np.nan_to_num(decimals, posinf=0).clip(0, 300).astype(int).tolist()
    rows = [[round(x, n) for x in row] for row, n in zip(values.tolist(), decimals, strict=True)]
    return pd.DataFrame(rows, interval.index, interval.columns)


def _field(value: object) -> str:
    """Text is quoted, and gets an apostrophe if it would start a formula."""
    if pd.isna(value):
        return ""
    if isinstance(value, float):
        return np.format_float_positional(value + 0.0, trim="-")
    if isinstance(value, int):
        return str(value)
    text = str(value)
    risky = text.startswith(("\t", "\r")) or text.lstrip().startswith(_FORMULA_STARTS)
    guard = "'" if risky and not _NEGATIVE.fullmatch(text) else ""
    return '"' + guard + text.replace('"', '""') + '"'


def _write_workbook(table: pd.DataFrame, path: Path) -> None:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    if np.greater(table.shape, _WORKBOOK_SIZE).any():
        raise ValueError(f"A workbook cannot hold {table.shape} cells. Write a .csv file instead.")
    book = Workbook(write_only=True)
    sheet = book.create_sheet(SHEET)

    def cell(value: object) -> object:
        if pd.isna(value):
            return None
        dated = isinstance(value, date | time | timedelta) and not getattr(value, "tzinfo", None)
        if dated or isinstance(value, float) or (isinstance(value, int) and abs(value) < 1e15):
            return value
        text = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", printable(value)))
        text.data_type = "s"  # Otherwise text that starts with "=" becomes a formula.
        return text

    for row in [table.columns, *table.astype(object).itertuples(index=False)]:
        sheet.append([*map(cell, row)])
    book.save(path)
