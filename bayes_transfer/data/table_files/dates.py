"""Dates that are written as text."""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from bayes_transfer.data.columns import SuspectDataWarning, Written
from bayes_transfer.runtime.notices import warn

_YEAR = r"(?:1[89]|20)\d\d"
_ISO = rf"\d{{4}}[-/]\d\d?[-/]\d\d?(?:[T ].*)?|\d{{4}}\.\d\d?\.\d\d?|{_YEAR}[-/](?:0[1-9]|1[0-2])"
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\\.?"
_TIME = r"(?:,? \d\d?:\d\d(?::\d\d(?:\.\d+)?)? ?(?:[ap]m)?)?"
_WORDED = (
    rf"(?:\d\d?[- ]?{_MONTH}|{_MONTH} \d\d?),?[- ]?(?:\d\d|\d{{4}}){_TIME}"
    rf"|(?:{_MONTH}[- ]|(?:0?[1-9]|1[0-2])/){_YEAR}"
)
_LOCAL = r"\d\d?[-/.]\d\d?[-/.](?:\d\d|\d{4})(?:,? .*)?"
_QUARTER = r"(?:(?:q|qtr|quarter) ?[1-4]|[1-4](?:st|nd|rd|th)? ?(?:q|qtr|quarter))"
_QUARTERS = rf"{_YEAR}[-/.:_ ]*{_QUARTER}|{_QUARTER}[-/.,_ ]*{_YEAR}|(?:q[1-4][-/' ]+|[1-4]q'?)\d\d"
# Periods that are not read: 2020-W05, H1 2020, FY21 Q3, and Jan-20, which may be a day or a year.
PERIODS = (
    rf"(?i:{_YEAR}[- ]?[hstw]\d\d?|[hstw]\d\d?[-/ ]{_YEAR}|fy ?\d+\W*q\d|q\d\W*fy ?\d+"
    rf"|{_MONTH}[-' ]\d\d|\d\d?-{_MONTH})"
)


def is_date(cells: pd.Series) -> pd.Series:
    """Whether each cell is written like a date."""
    return cells.str.fullmatch(f"(?:{_ISO}|{_WORDED}|{_LOCAL}|{_QUARTERS})", case=False)


def are_seasons(cells: pd.Series) -> bool:
    """Whether most of these distinct cells name two successive years, as 2001-02 does."""
    pairs = cells[cells.str.fullmatch(rf"{_YEAR}[-/](?:\d\d){{1,2}}")]
    follow = sum((int(cell[:4]) + 1) % 100 == int(cell[-2:]) for cell in pairs)
    return follow > max(len(cells) / 2, 1)


def parse_dates(
    cells: pd.Series,
    day_first: bool | None,
    fitted: Written,
    years: list[int],
    where: Callable[[int], str],
) -> tuple[pd.Series, Written]:
    """Parse cells that are all `is_date`. Also returns the order of day and month, if it is known.

    ``fitted`` is how the column was written in the training table, and ``years`` are its first and
    last there, if there was one. ``where`` describes a cell, by its index, for messages.
    """
    if (codes := cells.str.contains(r"^(?:[^:]*[-/ .])?(?:9999|000[01])\b")).any():
        message = f"{where(codes.idxmax())} is a code for a missing date, and is treated as one."
        warn(message, SuspectDataWarning)
    cells = cells[~codes]
    if (quarters := cells.str.fullmatch(f"(?:{_QUARTERS})", case=False)).any():
        cells = cells.mask(quarters, cells[quarters].map(_first_day))
    dates, written = pd.Series(pd.NaT, cells.index, "datetime64[us, UTC]"), Written()
    iso, local = cells.str.fullmatch(f"(?:{_ISO})"), cells.str.fullmatch(_LOCAL)
    plain = cells[iso].str.replace(r"^(\d+)[/.](\d+)[/.]", r"\1-\2-", regex=True)
    dates[iso] = _moments(plain, "ISO8601")
    if (rest := ~local & dates.isna()).any():
        dates[rest] = _moments(cells[rest], "mixed")
    if local.any():  # Dates such as 01/02/2024 are read in both orders, to see which is possible.
        parts = cells[local].str.extract(r"^(\d+).(\d+).(\d+),?(.*)$")
        clock = parts[3].str.strip().replace("", "0:00")
        times = _moments("2000-01-01 " + pd.Series(clock.unique(), clock.unique()), "mixed")
        offset = clock.map(times - pd.Timestamp("2000-01-01", tz="UTC"))
        year = parts[2].where(parts[2].str.len() > 2, "20" + parts[2])
        readings = {
            first: _moments(year + "-" + parts[m] + "-" + parts[1 - m], "%Y-%m-%d") + offset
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
    if (short := ~iso & ~cells.str.contains(r"\d{4}")).any():
        dates[short] = _with_century(dates[short], years, where)
    return dates, written


def _first_day(cell: str) -> str:
    """A quarter as its first day, with the year's digits as they were."""
    quarter, year = sorted(re.findall(rf"{_YEAR}|\d\d$|\d", cell), key=len)
    return f"1 {('Jan', 'Apr', 'Jul', 'Oct')[int(quarter) - 1]} {year}"


def _moments(cells: pd.Series, form: str) -> pd.Series:
    return pd.to_datetime(cells, format=form, errors="coerce", utc=True).dt.as_unit("us")


def _with_century(dates: pd.Series, years: list[int], where: Callable[[int], str]) -> pd.Series:
    """Put two-digit years in the century nearest the training ``years``, or else after 1968."""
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
