"""From a table's cells to columns of numbers, dates and names.

A cell that has a type, as in a workbook, keeps it. Text is read by the conventions that the table
itself shows, else by those of the table that was fitted, and is refused where neither settles it.
"""

from __future__ import annotations

import datetime
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayes_transfer.data.tables.columns import Schema, label
from bayes_transfer.data.tables.dates import is_date, parse_dates
from bayes_transfer.data.tables.plain import Plain
from bayes_transfer.data.tables.quantities import HOURS, NUMBER_START, Quantities
from bayes_transfer.data.tables.workbooks import NO_VALUE

_GAPS = ["na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "--", *"?-.\u2013\u2014"]
_TRUTHS = {"true": True, "false": False}
_ERROR = r"#(?:[A-Z/0]+[!?]|#+)"
# Measurements and times in forms that are not read: 6.1mmHg, EUR 6.10, 120/80, 5'11", 2020-Q1.
_MEASURED = (
    r"(?:[A-Z]{3} |[~≈<>≤≥]=? ?)?[-+]?\d+"
    r"(?:[.,]\d+ ?(?:[^-\d\s.,t\x{2013}].*)?|[/']\d+\"?| ?[a-z]+)"
    r"|(?:19|20)\d\d[- ]?[QW]\d\d?|Q\d[- /]?\d{2,4}|[A-Z][a-z]{2}-\d\d"
    r"|.*\b\d\d?(?:\.|[a-z]{2})?,? (?:\pL+\.? )?(?:19|20)\d\d"
)
# The cells that are tried first, so that a long column of words is not taken apart in full.
_PROBE = 2000


@dataclass(frozen=True)
class Conventions:
    """What the user said of a file, and its separator. None leaves a matter to the cells."""

    decimal: str | None = None
    day_first: bool | None = None
    separator: str | None = None


def interpret(
    cells: pd.DataFrame,
    conventions: Conventions,
    text: Collection[str] = (),
    categorical: Collection[str] = (),
    fitted: Schema | None = None,
) -> pd.DataFrame:
    """Give each column its type. The index, the line numbers, is quoted in messages.

    A column is numeric if nearly all its cells are; a stray word in it is then an error. The words
    that mark gaps in numeric columns do so in the other columns too, except those in ``text``.
    ``attrs["written"]`` records each column's conventions, which a fit keeps in its `Schema`.
    """
    known = {} if fitted is None else {str(name): j for j, name in enumerate(fitted.names)}
    columns, levels = {}, {}
    for name, column in cells.items():
        facts: dict[str, Any] = {}
        if fitted is not None and name in known:
            levels[name], facts = fitted.levels[known[name]], fitted.details[known[name]]
        columns[name] = _Column(column, facts)
    names = {name for name in columns if name in text or name in categorical or levels.get(name)}
    numeric = [c for name, c in columns.items() if name not in names and c.is_numeric]
    gaps = {word for column in numeric for word in column.gap_words}
    shown = {mark for column in numeric for mark in column.shown_mark}

    result, written = {}, {}
    for name, column in columns.items():
        facts = {}
        if name in names:
            own = column.gap_words if column.is_coded or levels.get(name) else gaps
            values = column.names(() if name in text else set(own) - set(levels.get(name) or ()))
            values = values.astype("category") if name in categorical else values
        elif column.is_numeric:
            values, facts = column.numbers(conventions, shown)
        elif column.is_dated:
            values, facts = column.dates(conventions.day_first)
        elif (values := column.truths()) is None:
            values = column.names(gaps)
            column.check_names()
        if name in levels and name not in names:
            column.check_kind(values)
        result[name], written[name] = values, facts
    table = pd.DataFrame(result, cells.index, copy=False)
    table.attrs["written"] = _Shared({name: facts for name, facts in written.items() if facts})
    return table


class _Shared(dict):
    """pandas copies ``attrs`` with each column that is taken, which is slow in a wide table."""

    def __deepcopy__(self, memo: Any) -> _Shared:
        return self


class _Column:
    """One column's cells. All but plain numbers are read through their distinct values."""

    def __init__(self, cells: pd.Series, fitted: Mapping[str, Any]) -> None:
        self.cells, self.fitted = cells, fitted

    @cached_property
    def plain(self) -> Plain | None:
        """The column as numbers, if the fast path can read it."""
        return None if self.cells.dtype == object else Plain.of(pa.array(self.cells), _GAPS)

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, pd.Series]:
        top = self.cells.iloc[:_PROBE]
        if len(top) == _PROBE and top.is_unique and not self.cells.hasnans:  # Identifiers.
            return np.arange(len(self.cells)), self.cells.reset_index(drop=True)
        codes, found = pd.factorize(self.cells)
        return codes, pd.Series(found)

    @cached_property
    def _written(self) -> pd.Series:
        """The distinct cells that are text, by their position among all distinct cells."""
        found = self._distinct[1]
        if found.dtype == object:
            found = found[[isinstance(cell, str) for cell in found]].astype("str")
        found = found.str.strip()
        marked = found[found.str.startswith("#")]
        if len(marked) and (errors := marked.str.fullmatch(_ERROR)).any():
            place = self._where(errors.idxmax())
            if found[errors.idxmax()] == NO_VALUE:
                raise ValueError(
                    f"{place.replace(repr(NO_VALUE), 'The formula')} has no stored value. Open the "
                    "workbook in a spreadsheet program and save it."
                )
            raise ValueError(f"{place} is a spreadsheet's error. Correct it, or empty the cell.")
        return found

    @cached_property
    def _text(self) -> pd.Series:
        short = self._written[self._written.str.len() < 5]
        gaps = short.index[short.str.lower().isin([*_GAPS, ""])]
        return self._written.drop(gaps) if len(gaps) else self._written

    @cached_property
    def _typed(self) -> pd.Series:
        found = self._distinct[1]
        return (
            found.drop(self._written.index) if found.dtype == object else found[:0].astype(object)
        )

    @cached_property
    def _quantities(self) -> Quantities:
        return Quantities.of(self._text)

    @cached_property
    def _typed_dates(self) -> np.ndarray:
        return np.array([isinstance(cell, datetime.date) for cell in self._typed], bool)

    @property
    def gap_words(self) -> list[str]:
        """The words in this column that can mean "missing"."""
        return self.plain.gap_words if self.plain else self._written.drop(self._text.index).tolist()

    @property
    def is_coded(self) -> bool:
        """Whether all cells but the gaps are numbers."""
        return bool(self.plain or (self.is_numeric and self._quantities.numeric.all()))

    @cached_property
    def is_numeric(self) -> bool:
        """Whether the column is meant as numbers. Codes such as 1, 2, 3 and "4+" are names."""
        if self.plain:
            return True
        if self.is_dated:
            return False
        if not len(self._typed) and not self._text[:_PROBE].str.match(NUMBER_START).any():
            return not len(self._text)
        numeric, units = self._quantities.numeric, self._quantities.units
        numbers, words = numeric.sum() + len(self._typed), (~numeric).sum()
        if not words:  # A few values in several units, such as "1 week" and "1 year", are names.
            return numbers > 5 or units[~units.isin(["", "%"])].nunique() < 2
        codes = self._distinct[0]
        share = np.isin(codes, numeric.index[~numeric]).sum() / (codes >= 0).sum()
        bounds = self._text[~numeric].str.fullmatch(r"[<>≤≥]=? ?(?:[\d.,]+|LO[DQ])").all()
        fractions = (self._quantities.digits[numeric].str.contains(r"[.,]\d*[1-9]")).any() or any(
            isinstance(cell, float) and cell % 1 for cell in self._typed
        )
        return bool((numbers > 5 * words and (share < 0.5 or bounds)) or (fractions and bounds))

    @cached_property
    def is_dated(self) -> bool:
        """Whether the column is meant as dates."""
        top = self._text[:200]
        alike = top.str.contains(r"\d\W|\W\d|^\d").any() and is_date(top).mean() > 0.5
        return bool(alike or self._typed_dates.any())

    @property
    def shown_mark(self) -> list[str]:
        """The decimal mark, if only one can read this column."""
        if self.plain:
            return [] if self.plain.doubtful else list(self.plain.mark)
        return self._quantities.marks if len(self._quantities.marks) == 1 else []

    def numbers(self, conventions: Conventions, shown: set[str]) -> tuple[pd.Series, dict]:
        """The values and how they are written. ``shown`` are the marks that any column needs."""
        table_mark = conventions.decimal or (next(iter(shown)) if len(shown) == 1 else None)
        plain = self.plain
        written = self.fitted.get("written", {})
        point_groups = written.get("thousands") and written.get("decimal") == ","
        likely = table_mark or ("." if conventions.separator == "," and not point_groups else None)
        if plain and (not plain.doubtful or plain.mark == likely):
            facts = {"decimal": plain.mark or table_mark, "unit": self._as_fitted("")}
            return pd.Series(plain.values, self.cells.index, copy=False), facts
        found = self._quantities
        if not found.marks:
            odd = (~found.fits[found.fits.sum().idxmax()]).idxmax()
            raise ValueError(
                f"The column {self.cells.name!r} holds numbers, but line {self._line(odd)} has "
                f"{self._text[odd]!r}. Write it like the others, leave the cell empty if the value "
                "is missing, or name the column in --categorical if it holds codes."
            )
        mark = found.marks[0] if len(found.marks) == 1 else table_mark
        if mark is None and (found.has(".") | found.has(",")).any():
            mark = self._assumed_mark(conventions.separator)
        clock = [isinstance(cell, datetime.time | datetime.timedelta) for cell in self._typed]
        units = pd.Series(np.where(clock, HOURS, ""), self._typed.index, "str")
        unit = self._unit(pd.concat([found.units, units]))
        thousands = bool(mark and found.has(".,".replace(mark, "")).any())
        typed = self._typed.map(_number).astype(float)
        numbers = self._spread(pd.concat([found.values(mark or "."), typed]))
        return numbers, {"decimal": mark, "unit": unit, "thousands": thousands}

    def _assumed_mark(self, separator: str | None) -> str:
        """The mark of cells such as 1.234 or 3,801, in a table whose other cells do not show it."""
        points, commas = self._quantities.has("."), self._quantities.has(",")
        written = self.fitted.get("written", {})
        mark = written.get("decimal")
        if separator == "," and not commas.any():
            if not (mark == "," and written.get("thousands")):
                return "."
        elif mark:
            if written.get("thousands") or not (commas if mark == "." else points).any():
                return mark
        elif separator != ";" and not commas.any():
            return "."
        raise ValueError(
            f"{self._where((points | commas).idxmax())} may have a decimal mark or a thousands "
            "separator. Name the decimal mark with --decimal."
        )

    def _unit(self, units: pd.Series) -> str:
        """The one unit of all cells. Only a currency may be left off some of them."""
        stated = units[units != ""]
        unit = stated.mode()[0] if len(stated) else ""
        if (odd := (stated if unit in [*"$€£¥₹"] else units) != unit).any():
            usual = self._distinct[1][(units == unit).idxmax()]
            raise ValueError(
                f"{self._where(odd.idxmax())} is not written like the others, such as {usual!r}. "
                "Give all its numbers in one unit, or name it in --categorical if it holds codes."
            )
        return self._as_fitted(unit)

    def _as_fitted(self, unit: str) -> str:
        before = self.fitted.get("written", {}).get("unit", unit)
        bare = self.cells.dtype == object and not len(self._text)
        if unit != before and self.cells.notna().any() and (unit or (before == "%" and not bare)):
            raise ValueError(
                f"The column {self.cells.name!r} is written {_in(unit)}, but was written "
                f"{_in(before)} in the table that was fitted. Write it in the same way."
            )
        return unit

    def dates(self, day_first: bool | None) -> tuple[pd.Series, dict]:
        """The moments and how they are written."""
        odd = [*self._text.index[~is_date(self._text)], *self._typed.index[~self._typed_dates]]
        if odd:
            raise ValueError(
                f"{self._where(min(odd))} is no date, as the other cells are. Write it as "
                "YYYY-MM-DD, or leave the cell empty if the date is missing."
            )
        fitted = dict(self.fitted.get("written", {}))
        if self.fitted.get("dates") and self.fitted.get("range"):
            fitted["years"] = [int(1970 + days / 365.25) for days in self.fitted["range"]]
        parsed, facts = parse_dates(self._text, fitted, day_first, self._where)
        typed = pd.to_datetime(self._typed, utc=True).dt.as_unit("us")
        return self._spread(pd.concat([parsed, typed])), facts

    def truths(self) -> pd.Series | None:
        """The column as True and False, if it holds nothing else."""
        if len(self._text) > 20:
            return None
        words = pd.concat([self._text, self._typed.map(str).astype("str")]).str.lower()
        if not words.isin(list(_TRUTHS)).all():
            return None
        return self._spread(words.map(_TRUTHS).astype("boolean"))

    def names(self, gaps: Collection[str]) -> pd.Series:
        """The cells as text, without the words in ``gaps``."""
        names = self._written[~self._written.isin([*gaps, ""])]
        if len(names) == len(self._distinct[1]) and names.equals(self._distinct[1]):
            return self.cells.astype("str")
        return self._spread(pd.concat([names, self._typed.map(label).astype("str")]))

    def check_names(self) -> None:
        """Refuse many names that are written like measurements or dates."""
        top = self._text[:200]
        if len(top) >= 10 and top.str.contains(r"\d").any():
            alike = np.array(pc.match_substring_regex(pa.array(top), f"^(?:{_MEASURED})$"))
            if alike.mean() > 0.8:
                raise ValueError(
                    f"{self._where(top.index[alike.argmax()])} looks like a measurement or a date, "
                    "in a form that cannot be read. Write plain numbers or YYYY-MM-DD, or name the "
                    "column in --categorical or --ignore."
                )

    def check_kind(self, values: pd.Series) -> None:
        """Refuse a column that is not of the kind that it was in the table that was fitted."""
        dates = self.fitted.get("dates")
        allowed = "biufM" if dates is None else "M" if dates else "biuf"
        if values.dtype.kind not in allowed and values.notna().any():
            odd = self._text.index[~self._quantities.numeric] if not self.plain else []
            place = odd[0] if len(odd) else self._distinct[0][values.notna().argmax()]
            raise ValueError(
                f"{self._where(place)} is not a {'date' if dates else 'number'}, as the column's "
                "cells were in the table that was fitted. "
                + ("Write dates as YYYY-MM-DD." if dates else "Write it as a number.")
            )

    def _spread(self, distinct: pd.Series) -> pd.Series:
        codes, found = self._distinct
        values = distinct.reindex(found.index).array.take(codes, allow_fill=True)
        return pd.Series(values, self.cells.index, copy=False)

    def _line(self, place: int) -> int:
        return self.cells.index[np.argmax(self._distinct[0] == place)]

    def _where(self, place: int) -> str:
        cell = self._distinct[1][place]
        return f"{cell!r} in the column {self.cells.name!r}, line {self._line(place)},"


def _number(cell: Any) -> float:
    if isinstance(cell, datetime.time):
        return cell.hour + cell.minute / 60 + cell.second / 3600
    return cell / datetime.timedelta(hours=1) if isinstance(cell, datetime.timedelta) else cell


def _in(unit: str) -> str:
    return f"in {unit}" if unit else "without a unit"
