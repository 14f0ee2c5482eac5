"""CSV files in which names stay text."""

from __future__ import annotations

import csv

import pandas as pd

from bayes_transfer.runtime.files import PathLike, atomic_write, printable

# With their full-width forms, which Excel also takes in East Asian locales.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def write_csv(table: pd.DataFrame, path: PathLike) -> None:
    """Write ``table`` without its index. Text that would start a formula gets an apostrophe."""
    safe = table.map(_as_text).rename(columns=_as_text)
    text = printable(safe.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"))
    with atomic_write(path) as scratch:
        # Excel reads UTF-8 only after a byte-order mark, which plain ASCII can do without.
        scratch.write_bytes(text.encode("ascii" if text.isascii() else "utf-8-sig"))


def _as_text(value: object) -> object:
    if isinstance(value, str) and (
        value.startswith(("\t", "\r")) or value.lstrip().startswith(_FORMULA_STARTS)
    ):
        return f"'{value}"
    return value
