"""The cells of a CSV file or other delimited text."""

import codecs
import csv
import io
import re
from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import clevercsv
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bayes_transfer.data.table_files import limits
from bayes_transfer.data.table_files.headers import LINES_SEARCHED, find_header
from bayes_transfer.data.text import decode, opened

_SEPARATORS = ["\t", ";", "|", ","]
_SAMPLE_CHARACTERS = 2000


def read_delimited(
    file: Path, required: Sequence[str], encoding: str | None, separator: str | None
) -> tuple[pd.DataFrame, str, str]:
    """The cells as text under their header, indexed by line, the encoding and the separator.

    Blank lines, comments and repeated headers are left out, but rows of empty cells are not.
    """
    content, encoding = _utf8(file, encoding)
    top = [line.decode() for line in islice(io.BytesIO(content), LINES_SEARCHED)]
    separator = "\t" if separator in ("tab", "\\t") else separator or _separator(top, required)
    if len(separator.encode()) != 1:
        raise ValueError(f"--separator is {separator!r}. Give one character, or the word tab.")
    try:
        rows = [
            next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in top
        ]
        start = find_header(rows, required)[0]
        # A name may hold a line break.
        reader = csv.reader(top[start:], delimiter=separator, skipinitialspace=True)
        header = find_header([next(reader)], required)[1]
    except csv.Error as error:
        raise ValueError(f"The header cannot be read ({error}). Check --separator.") from error
    above = start + reader.line_num
    limits.check_cells(content.count(b"\n"), len(header))
    body = pa.py_buffer(content)[sum(len(line.encode()) for line in top[:above]) :]
    if not body.size:
        return pd.DataFrame(columns=header), encoding, separator
    # A trailing separator may end the header and not the rows, or the rows and not the header.
    width = len(next((row for row in rows[above:] if len(row) > 1), header))
    if not any(header[width:]) and not any(any(row[len(header) :]) for row in rows[above:]):
        header = [*header, *[""] * width][:width]
    quoted = b'"' in content
    table, lines = _parse(body, len(header), separator, above, quoted)

    while not header[-1] and table.column(len(header) - 1).null_count == len(table):
        header.pop()
    cells = table.select(range(len(header))).to_pandas().set_axis(lines)
    if quoted and f'{separator} "'.encode() in content:
        cells = cells.apply(lambda column: column.str.replace(r'^ +"(.*)"$', r"\1", regex=True))
    # Drop repeated headers, blank lines and comments, all of which show in the first column.
    first = cells.iloc[:, 0]
    doubtful = first.isna() | (first == rows[start][0]) | first.str.startswith("#")
    if len(header) > 1 and doubtful.any():
        suspects = cells[doubtful]
        repeated = (suspects.fillna("") == [*rows[start], *header][: len(header)]).all(axis=1)
        lone = suspects.index[suspects.iloc[:, 1:].isna().all(axis=1)]
        text = content.split(b"\n") if len(lone) else []
        notes = [line for line in lone if text[line - 1].strip(b" ")[:1] in (b"", b"#")]
        cells = cells.drop(suspects.index[repeated].union(notes))
    return cells.set_axis(header, axis=1), encoding, separator


def _utf8(file: Path, encoding: str | None) -> tuple[bytes, str]:
    """The file's text as UTF-8 bytes with Unix line ends, and the encoding that it had."""
    # The first pass keeps nothing, so that a file beyond the limit takes no memory.
    with opened(file) as stream:
        size = sum(map(len, islice(iter(partial(stream.read, 2**20), b""), limits.MAX_MIB + 1)))
    limits.check_bytes(size)
    try:
        with opened(file) as stream:
            text, encoding = decode(raw := stream.read(size), encoding)
        if "\0" in text:
            raise UnicodeError("it holds a NUL")
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"The file is not text ({error}). Name its encoding with --encoding, such as cp1250, "
            "cp1251, shift_jis, mac_roman or utf-16-le."
        ) from error
    raw = raw.removeprefix(codecs.BOM_UTF8) if encoding == "utf-8" else text.encode()
    if b"\r" in raw:
        raw = raw.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return raw.rstrip(b"\x1a\n") + b"\n" if raw.endswith((b"\x1a", b"\n\n")) else raw, encoding


def _separator(top: list[str], required: Sequence[str]) -> str:
    """The separator that CleverCSV finds, from the line with most ``required`` names onwards."""
    mentions = [sum(name in line for name in required) for line in top]
    lines = top[mentions.index(max(mentions)) :] if any(mentions) else top
    if any(mentions) and lines[0].strip('" \n') in required:  # Its only column may hold prose.
        return ","
    sample = "\n".join(line.rstrip("\n")[:_SAMPLE_CHARACTERS] for line in lines[:10])
    header = lines[0] if any(mentions) and len(required) > 1 else sample
    if len(present := [mark for mark in _SEPARATORS if mark in header]) > 1:
        dialect = clevercsv.Detector().detect(sample, delimiters=present)
        present = [dialect.delimiter] if dialect and dialect.delimiter else present
    return present[0] if present else ","


def _parse(
    body: pa.Buffer, width: int, separator: str, above: int, quoted: bool
) -> tuple[pa.Table, pd.Index]:
    """The rows of ``width`` cells, and the line on which each begins."""
    skipped, ragged = [], []

    def handle(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(f" \t{separator}")[:1] in ("", "#") and separator not in row.text[:1]:
            skipped.append(row.number - 1)
            return "skip"
        ragged.append(row)
        return "error"

    names = [str(position) for position in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            body,
            pyarrow.csv.ReadOptions(use_threads=False, column_names=names, block_size=2**21),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=quoted,
                ignore_empty_lines=False,
                invalid_row_handler=handle,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
    except pa.ArrowInvalid as error:
        if not ragged:
            raise ValueError(
                "A row runs on for megabytes. Look for a quotation mark that is not closed."
            ) from error
        raise ValueError(
            f"Line {above + ragged[0].number} has {ragged[0].actual_columns} cell(s), but the "
            f"header on line {above} has {width}: {ragged[0].text[:60]!r}. Remove the line if it "
            "is a note; put quotes around a value that holds the separator, and close every "
            f"quotation mark; or, if the separator is not {separator!r}, pass --separator."
        ) from error
    lines = pd.RangeIndex(above + 1, above + 1 + len(table) + len(skipped))
    lines = lines.delete(skipped) if skipped else lines
    if quoted:
        counts = (pc.count_substring(column, "\n").fill_null(0) for column in table.columns)
        if np.any(breaks := sum(count.to_numpy() for count in counts)):
            lines = lines + (np.cumsum(breaks) - breaks)
            rows = np.flatnonzero(breaks)
            _refuse_swallowed_rows(table.take(rows), lines[rows], separator)
    return table, lines


def _refuse_swallowed_rows(rows: pa.Table, lines: pd.Index, separator: str) -> None:
    """Refuse a cell that holds whole rows of data, as happens after an unclosed quotation mark."""
    for column in rows.columns:
        for line, cell in zip(lines, column.to_pylist(), strict=True):
            breaks = len(re.findall(r"\n[^\n]", cell or ""))
            if breaks and cell.count(separator) >= breaks * max(rows.num_columns - 1, 1):
                values = re.split(f"[\n{re.escape(separator)}]", cell)
                if any(re.fullmatch(r"\s*[-+]?\d[\d.,]*\s*", value) for value in values):
                    raise ValueError(
                        f"A quotation mark on line {line} is not closed there, and takes in the "
                        f'{breaks:,} row(s) below it. Remove it, or write the cell as "a ""b"" c".'
                    )
