"""Dates that are written as text."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

_ISO = (
    r"\d{4}[-/]\d\d?[-/]\d\d?(?:[T ].*)?|\d{4}\.\d\d?\.\d\d?|(?:1[89]|20)\d\d[-/](?:0[1-9]|1[0-2])"
)
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\\.?"
_TIME = r"(?:,? \d\d?:\d\d(?::\d\d(?:\.\d+)?)? ?(?:[ap]m)?)?"
_WORDED = (
    rf"(?:\d\d?[- ]?{_MONTH}|{_MONTH} \d\d?),?[- ]?(?:\d\d|\d{{4}}){_TIME}"
    rf"|(?:{_MONTH}[- ]|(?:0?[1-9]|1[0-2])/)(?:1[89]|20)\d\d"
)
_LOCAL = r"\d\d?[-/.]\d\d?[-/.](?:\d\d|\d{4})(?:,? .*)?"


def is_date(cells: pd.Series) -> pd.Series:
    """Whether each cell is written like a date."""
    return cells.str.fullmatch(f"(?:{_ISO}|{_WORDED}|{_LOCAL})", case=False)


def parse_dates(
    cells: pd.Series, fitted: dict[str, Any], day_first: bool | None, where: Callable[[Any], str]
) -> tuple[pd.Series, dict[str, Any]]:
    """The moments of cells that are all `is_date`, and the order of day and month, if they show it.

    ``fitted`` is how the column was written in the training table; ``where`` describes a cell.
    """
    dates, written = pd.Series(pd.NaT, cells.index, "datetime64[us, UTC]"), {}
    iso, local = cells.str.fullmatch(f"(?:{_ISO})"), cells.str.fullmatch(_LOCAL)
    if iso.any():
        plain = cells[iso].str.replace(r"^(\d+)[/.](\d+)[/.]", r"\1-\2-", regex=True)
        dates[iso] = _moments(plain, "ISO8601")
    if (rest := ~local & dates.isna()).any():
        dates[rest] = _moments(cells[rest], "mixed")
    if local.any():
        parts = cells[local].str.extract(r"^(\d+).(\d+).(\d+),?(.*)$")
        clock = parts[3].str.strip().replace("", "0:00")
        times = _moments("2000-01-01 " + pd.Series(clock.unique(), clock.unique()), "mixed")
        offset = clock.map(times - pd.Timestamp("2000-01-01", tz="UTC"))
        year = parts[2].astype(int)
        year += np.where(parts[2].str.len() > 2, 0, np.where(year < 69, 2000, 1900))
        readings = {
            first: _moments(year.astype(str) + "-" + parts[m] + "-" + parts[1 - m], "%Y-%m-%d")
            + offset
            for first, m in ((True, 1), (False, 0))
        }
        possible = [first for first, reading in readings.items() if reading.notna().all()]
        order = day_first
        if order is None:
            order = possible[0] if len(possible) == 1 else fitted.get("day_first")
        if order is None and possible and (differs := readings[True] != readings[False]).any():
            raise ValueError(
                f"{where(differs.idxmax())} is ambiguous. Say which comes first with --day-first "
                "or --month-first, or write the dates as YYYY-MM-DD."
            )
        if order is not None:
            written["day_first"] = order
        dates[local] = readings[max(readings, key=lambda k: (k == order, readings[k].count()))]
    if dates.isna().any():
        raise ValueError(
            f"{where(dates.isna().idxmax())} is an impossible date. Correct it, or write the dates "
            "as YYYY-MM-DD."
        )
    short = ~iso & ~cells.str.contains(r"\d{4}")
    if short.any():
        dates[short] = _with_century(dates[short], fitted.get("years"), where)
    return dates, written


def _moments(cells: pd.Series, form: str) -> pd.Series:
    return pd.to_datetime(cells, format=form, errors="coerce", utc=True).dt.as_unit("us")


def _with_century(
    dates: pd.Series, years: list[int] | None, where: Callable[[Any], str]
) -> pd.Series:
    """A year of two digits is the one nearest the training years, or else one since 1969."""
    options = dates.dt.year.to_numpy()[:, None] % 100 + np.array([1900, 2000])
    if years:
        distance = np.maximum(np.maximum(years[0] - options, options - years[1]), 0)
        year, doubtful = options[:, 0] + 100 * distance.argmin(axis=1), np.ptp(distance, 1) < 20
    else:
        year = np.where(options[:, 0] < 1969, options[:, 1], options[:, 0])
        doubtful = year > pd.Timestamp.now().year
    if doubtful.any():
        raise ValueError(
            f"{where(dates.index[doubtful.argmax()])} does not say which century it is in. Write "
            "the years with four digits."
        )
    shifts = year - dates.dt.year
    return pd.concat([part + pd.DateOffset(years=int(n)) for n, part in dates.groupby(shifts)])
