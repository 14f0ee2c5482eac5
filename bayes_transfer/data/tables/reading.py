"""Read a table however it was saved: delimited text, a spreadsheet or Parquet."""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from bayes_transfer.data.tables.cells import interpret
from bayes_transfer.data.tables.columns import check_distinct, label
from bayes_transfer.runtime.files import PathLike

# In order of preference: a comma may also be a decimal mark.
_SEPARATORS = "\t;|,"
_LINES_INSPECTED = 200
_SPREADSHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_TOTAL = re.compile(r"(grand )?totals?:?|sum|summe|gesamt|average|mean", re.IGNORECASE)

type _Lines = list[tuple[int, list[str]]]


def read_table(
    path: PathLike,
    *,
    required: Sequence[str] = (),
    only: bool = False,
    ignored: Collection[str] = (),
    text: Collection[str] = (),
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """The table, indexed by its rows' line numbers in the file (from 1 for Parquet).

    The content decides the format, not the suffix. Titles above the header, empty rows, repeated
    headers and an unnamed first column of row numbers are passed over.

    Parameters
    ----------
    required, only, ignored
        Columns that must be there; whether to read no others; and columns not to read.
    text
        Columns of names, which stay as they are written, "NA" included.
    decimal
        "." or ",", for a file in which that is ambiguous.
    encoding
        Of a text file that is not in UTF-8, UTF-16 or Windows' Western European code page.
    sheet
        Of a workbook that has several.
    """
    file = Path(path).expanduser()
    if not file.exists():
        raise FileNotFoundError(f"There is no file {path}. Check the path.")
    if decimal not in (None, ".", ","):
        raise ValueError(f"The decimal mark must be '.' or ','; got {decimal!r}.")
    content = b"PAR1" if file.is_dir() else file.read_bytes()
    try:
        if content.startswith(b"PAR1"):
            return _choose(_parquet(file), required, only, ignored)
        if content.startswith(_SPREADSHEETS):
            lines, separator = _spreadsheet(content, sheet), ","
        else:
            lines, separator = _delimited(_decode(content, encoding), required)
        cells = _choose(_below_header(lines, required), required, only, ignored)
        return interpret(cells, text, decimal, separator)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _parquet(file: Path) -> pd.DataFrame:
    try:
        table = pd.read_parquet(file)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"This is not a readable Parquet file or folder ({error}). Save or copy it again."
        ) from error
    table = table.reset_index(drop=not any(table.index.names))
    return table.set_axis(pd.RangeIndex(1, len(table) + 1)).rename(columns=label)


def _spreadsheet(content: bytes, sheet: str | None) -> _Lines:
    options: dict[str, Any] = {"header": None, "dtype": object, "na_filter": False}
    try:
        sheets = pd.read_excel(io.BytesIO(content), None, engine="calamine", **options)
    except Exception as error:  # The reader reports damage through types of its own.
        raise ValueError(
            f"This is not a readable workbook ({error}). Unzip it if it is an archive, or save it "
            "again, without a password."
        ) from error
    if sheet is None:  # A sheet of one column is a cover or notes.
        sheets = {name: cells for name, cells in sheets.items() if min(cells.shape) > 1} or sheets
    if sheet not in sheets and (sheet is not None or len(sheets) > 1):
        raise ValueError(f"The workbook has the sheets {list(sheets)}. Name one with --sheet.")
    cells = next(iter(sheets.values())) if sheet is None else sheets[sheet]
    return [(i + 1, [*map(label, row)]) for i, row in enumerate(cells.to_numpy().tolist())]


def _decode(content: bytes, encoding: str | None) -> str:
    try:
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError("This gzip file is truncated or damaged. Copy it again.") from error
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for name in [encoding] if encoding else ["utf-16"] if wide else ["utf-8", "cp1252"]:
        try:
            if "\0" not in (decoded := content.decode(name)):
                return decoded.removeprefix("\ufeff").rstrip("\x1a")
        except (UnicodeError, LookupError):
            continue
    raise ValueError(
        f"This is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}, a workbook or "
        "Parquet. Save it as CSV in UTF-8, or name its encoding with --encoding."
    )


def _delimited(content: str, required: Sequence[str]) -> tuple[_Lines, str]:
    """The cells under the separator that gives most lines one width, and that separator."""

    def parse(separator: str, most: int | None = None) -> _Lines:
        # The lines that are added stay empty, unless an open quotation takes them in.
        stream = io.StringIO(f"{content}\n\n\n", newline=None)
        reader, lines = csv.reader(stream, delimiter=separator, skipinitialspace=True), []
        try:
            for row in reader:
                lines.append((reader.line_num, [cell.strip() for cell in row]))
                if len(lines) == most:
                    break
        except csv.Error as error:
            if most is None:
                raise ValueError(
                    f"Cannot read beyond line {lines[-1][0] if lines else 0} ({error}). Look for "
                    "a quotation mark that is not closed."
                ) from error
        if most is None and lines[-1][1]:
            raise ValueError(
                f"A quotation mark on line {lines[-2][0] + 1 if lines[1:] else 1} is not closed. "
                "Close it, or remove it."
            )
        return lines

    def regularity(separator: str) -> tuple[bool, int]:
        rows = [row for _, row in parse(separator, _LINES_INSPECTED) if len(row) > 1 and any(row)]
        named = any(set(required) <= {*map(label, row)} for row in rows)
        return named, max(Counter(map(len, rows)).values(), default=0)

    declared = re.match(r'sep=([^"\r\n])\r?\n', content)
    separator = declared[1] if declared else max(_SEPARATORS, key=regularity)
    return parse(separator)[bool(declared) :], separator


def _below_header(lines: _Lines, required: Sequence[str]) -> pd.DataFrame:
    """The cells as text, under the first line that has most required names or else looks full."""
    lines = [(number, row) for number, row in lines if any(row)]
    if not lines:
        raise ValueError("The file is empty. Give a table with a header and rows.")
    top = [{label(cell) for cell in row} - {""} for _, row in lines[:_LINES_INSPECTED]]
    filled = [sum(map(bool, row)) for _, row in lines[:_LINES_INSPECTED]]
    full = [i for i, count in enumerate(filled) if count > 0.7 * max(filled)]
    matches = [len(names.intersection(required)) for names in top]
    named = [i for i, count in enumerate(matches) if 0 < count == max(matches)]
    start = min(set(named) & set(full) or named or full)
    header = [label(name) for name in lines[start][1]]
    body = [(number, row) for number, row in lines[start + 1 :] if row != lines[start][1]]
    body = [(n, row) for n, row in body if not (row[0].startswith("#") and not any(row[1:]))]
    if not body:
        raise ValueError("There are no rows below the header. Give a table with data.")
    last = next(filter(None, body[-1][1]))
    if _TOTAL.fullmatch(last) and not any(last in row for _, row in body[:-1]):
        raise ValueError(f"Line {body[-1][0]} is a row of totals ({last!r}), not data. Remove it.")

    width = max(i for i, name in enumerate(header) if name) + 1
    for number, row in body:
        if len(row) < width or any(row[width:]):
            raise ValueError(
                f"Line {number} has {len(row)} cell(s), but the header on line {lines[start][0]} "
                f"names {width}. Remove the line if it is a note; put quotes around a value that "
                "holds the separator; give every column a name."
            )
    cells = pd.DataFrame([row[:width] for _, row in body], [n for n, _ in body], dtype="str")
    for position, name in enumerate(header[:width]):
        if not name or re.fullmatch(r"Unnamed: \d+", name):
            if any(header[:position]) and (cells[position] != "").any():
                raise ValueError(f"Column {position + 1} has values but no name. Give it one.")
            del cells[position]
    return cells.rename(columns=dict(enumerate(header)))


def _choose(
    table: pd.DataFrame, required: Sequence[str], only: bool, ignored: Collection[str]
) -> pd.DataFrame:
    if missing := [name for name in (*required, *ignored) if name not in table.columns]:
        raise ValueError(
            f"There is no column {missing[0]!r}. The columns are {table.columns[:40].tolist()}. "
            "Check the spelling and the capitals."
        )
    table = table.loc[:, table.columns.isin(required) if only else ~table.columns.isin(ignored)]
    check_distinct(table.columns)
    return table
