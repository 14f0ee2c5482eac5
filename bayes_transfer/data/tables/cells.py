"""From a table's cells as text to columns of numbers, dates and names."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection

import numpy as np
import pandas as pd

_GAPS = [
    "na",
    "n/a",
    "#n/a",
    "<na>",
    "nan",
    "null",
    "none",
    "?",
    "-",
    "--",
    ".",
    "\u2013",
    "\u2014",
]
_TRUTHS = {"true": 1.0, "false": 0.0}
_SPACES = " '\u00a0\u202f\u2019"
_UNITS = "[$€£¥%]"
_ISO_DATE = r"\d{4}[-/]\d\d?[-/]\d\d?(?:[T ].*)?"
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_WORDED_DATE = rf"(?:\d\d?[- ]{_MONTH}|{_MONTH} \d\d?),?[- ](?:\d\d|\d{{4}})"
_LOCAL_DATE = r"\d\d?[-/.]\d\d?[-/.](?:\d\d|\d{4})(?: .*)?"


def interpret(
    cells: pd.DataFrame, text: Collection[str], decimal: str | None, separator: str
) -> pd.DataFrame:
    """Give each column its type. Its index, the line numbers, is quoted in messages.

    A column is numeric if nearly all its cells are; a stray word in it is then an error. The words
    that mark gaps in numeric columns do so in the other columns too, except those in ``text``.
    """
    columns = {str(name): column.mask(column == "") for name, column in cells.items()}
    bare = {name: _bare(column) for name, column in columns.items() if name not in text}
    numeric = {name: fits for name in bare if (fits := _styles(bare[name])) is not None}
    gaps = {word for name in numeric for word in columns[name].drop(bare[name].index).dropna()}
    # A column that only one decimal mark can read settles the others.
    settled = {fits.all().idxmax() for fits in numeric.values() if fits.all().sum() == 1}
    if decimal is None and (len(settled) == 1 or separator != ";"):
        decimal = str(settled.pop()) if len(settled) == 1 else "."
    for name, column in columns.items():
        if name in numeric:
            values = _numbers(column, bare[name], numeric[name], decimal)
            columns[name] = values.reindex(cells.index)
        elif name not in text:
            columns[name] = _dates_or_names(column.mask(column.isin(gaps)))
        if columns[name].dtype == column.dtype:
            _warn_of_respellings(columns[name])
    return pd.DataFrame(columns, cells.index)


def _bare(column: pd.Series) -> pd.Series:
    """The cells that are not gaps, without units and with plain, leading minus signs."""
    cells = column.dropna().str.normalize("NFKC")
    cells = cells[~cells.str.lower().isin(_GAPS)].str.replace("\u2212", "-")
    cells = cells.str.replace(f"[{_SPACES}]?{_UNITS}[{_SPACES}]?", "", regex=True)
    cells = cells.str.replace(r"^([\d.,]*[.,]\d+)-$", r"-\1", regex=True)
    return cells.str.replace(r"^\((.*)\)$", r"-\1", regex=True)


def _styles(bare: pd.Series) -> pd.DataFrame | None:
    """Whether each cell is a number under each decimal mark; None if the column is not numeric."""

    def pattern(mark: str, thousands: str) -> str:
        whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{thousands}{_SPACES}]\d{{3}})+)"
        return rf"[+-]?(?:(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?|[iI]nf)"

    fits = pd.DataFrame({m: bare.str.fullmatch(pattern(m, t)) for m, t in (".,", ",.")})
    number = fits.any(axis=1)
    # Codes such as 1, 2, 3 and "4+" are names.
    measured = bare[number].nunique() > 5 * bare[~number].nunique() and number.mean() > 0.5
    return fits if number.all() or measured else None


def _numbers(
    column: pd.Series, bare: pd.Series, fits: pd.DataFrame, decimal: str | None
) -> pd.Series:
    def parse(mark: str) -> pd.Series:
        digits = bare.str.replace(f"[{_SPACES}{'.,'.replace(mark, '')}]", "", regex=True)
        return digits.str.replace(",", ".").astype(float)

    marks = [mark for mark in ".," if fits[mark].all()]
    if not marks:
        line = (~fits[fits.sum().idxmax()]).idxmax()
        raise ValueError(
            f"The column {column.name!r} holds numbers, but line {line} has {column[line]!r}. "
            "Write it like the others, or leave the cell empty if the value is missing."
        )
    values = parse(decimal if decimal in marks else marks[0])
    if decimal is None and len(marks) == 2 and (differs := values != parse(",")).any():
        raise ValueError(
            f"{column[differs.idxmax()]!r} in the column {column.name!r}, line {differs.idxmax()}, "
            "may have a decimal mark or a thousands separator. Name the mark with --decimal."
        )
    return values / np.where(column[bare.index].str.contains("%"), 100, 1)


def _warn_of_respellings(column: pd.Series) -> None:
    names = column.dropna().drop_duplicates()
    folded = names.str.normalize("NFKC").str.casefold().str.rstrip(".")
    if (alike := folded[folded.duplicated(keep=False)].sort_values(kind="stable")).size:
        first, second = alike.index[:2]
        warnings.warn(
            f"The column {column.name!r} has {names[first]!r} on line {first} and "
            f"{names[second]!r} on line {second}. They count as different; spell them alike if "
            "they are the same.",
            stacklevel=4,
        )


def _dates_or_names(column: pd.Series) -> pd.Series:
    cells = column.dropna()
    if cells.str.lower().isin(list(_TRUTHS)).all():
        return column.str.lower().map(_TRUTHS).astype("boolean")
    if cells.str.fullmatch(_ISO_DATE).all():
        orders = ["ISO8601"]
        column = column.str.replace("/", "-")
    elif cells.str.fullmatch(_WORDED_DATE, case=False).all():
        orders = ["mixed"]
    elif cells.str.fullmatch(_LOCAL_DATE).all():
        column = column.str.replace(r"^(\d+)[-.](\d+)[-.]", r"\1/\2/", regex=True)
        parts = re.split("[ :]", first := column[cells.index[0]])
        year = "%Y" if len(parts[0].split("/")[2]) == 4 else "%y"
        time = ["", " %H:%M", " %H:%M:%S"][min(first.count(":"), 2)]
        orders = [f"%d/%m/{year}{time}", f"%m/%d/{year}{time}"]
    else:
        return column
    readings = [pd.to_datetime(column, format=o, errors="coerce", utc=True) for o in orders]
    whole = [dates for dates in readings if dates.count() == len(cells)]
    if not whole or not whole[0].equals(whole[-1]):
        line = (readings[0] != readings[-1])[cells.index].idxmax()
        raise ValueError(
            f"The date {cells[line]!r} in the column {column.name!r}, line {line}, is ambiguous or "
            "impossible. Write the dates as YYYY-MM-DD, or leave the column out."
        )
    return whole[0]
