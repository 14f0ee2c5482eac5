"""From a table's cells to columns of numbers, dates and names.

A cell that has a type, as in a workbook, keeps it. Text is read by the conventions that the table
itself shows, else by those of the table that was fitted, and is refused where neither settles it.
"""

import datetime
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from bayes_transfer.data.columns import Schema, Written, as_categorical, label
from bayes_transfer.data.table_files.dates import PERIODS, are_seasons, is_date, parse_dates
from bayes_transfer.data.table_files.quantities import HOURS, Plain, Quantities, without_mark
from bayes_transfer.data.table_files.workbooks import NO_VALUE

GAP_WORDS = ["na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none"]
_GAPS = [*GAP_WORDS, "--", *"?-.\u2013\u2014"]
_TRUTHS = {"true": True, "false": False}
# Measurements and times in forms that are not read: 6.1mmHg, EUR 6.10, 120/80, 5'11", 3. Mai 2020.
_MEASURED = (
    r"(?:[A-Z]{3} |[~≈<>≤≥]=? ?)?[-+]?\d+"
    r"(?:[.,]\d+ ?(?:[^-\d\s.,t\u2013].*)?|[/']\d+\"?| ?[a-z]+)"
    r"|.*\b\d\d?(?:\.|[a-z]{2})?,? (?:[^\W\d]+\.? )?(?:19|20)\d\d"
)
# The cells that are tried first, so that a long column of words is not taken apart in full.
_PROBE = 2000


@dataclass(frozen=True)
class Conventions:
    """How a file is written. None leaves a matter to the file itself.

    Attributes
    ----------
    decimal, day_first, clock : the decimal mark, the order in 01/02/2024, and "h:mm" or "mm:ss"
    separator : of delimited text
    """

    decimal: str | None = None
    day_first: bool | None = None
    clock: str | None = None
    separator: str | None = None

    def __post_init__(self) -> None:
        for name, choices in {"decimal": (".", ","), "clock": ("h:mm", "mm:ss")}.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise ValueError(f"--{name} is {value!r}. Give {' or '.join(map(repr, choices))}.")


def interpret(
    cells: pd.DataFrame,
    conventions: Conventions,
    text: Collection[str] = (),
    categorical: Collection[str] = (),
    measured: Collection[str] = (),
    fitted: Schema | None = None,
) -> pd.DataFrame:
    """Give each column its type. The index, the line numbers, is quoted in messages.

    A column is numeric if nearly all its cells are; a stray word in it is then an error. The words
    that mark gaps in numeric columns do so in the other columns too, except those in ``text``.
    Leading zeros mark codes, except in the ``measured`` columns. ``attrs["written"]`` records each
    column's conventions, which a fit keeps in its `Schema`.
    """
    levels = dict(zip(map(str, fitted.names), fitted.levels, strict=True)) if fitted else {}
    details = dict(zip(levels, fitted.details, strict=True)) if fitted else {}
    columns = {name: Column(column, details.get(name)) for name, column in cells.items()}
    names = {name for name in columns if name in text or name in categorical or levels.get(name)}
    numeric = [c for name, c in columns.items() if name not in names and c.is_numeric]
    gaps = {word for column in numeric for word in column.gap_words}
    shown = {column.found.marks[0] for column in numeric if len(column.found.marks) == 1}
    mark = conventions.decimal or (shown.pop() if len(shown) == 1 else None)

    result, written = {}, {}
    for name, column in columns.items():
        column.check_errors()
        if name in names:
            own = column.gap_words if column.is_coded or levels.get(name) else gaps
            values = column.names(() if name in text else set(own) - set(levels.get(name) or ()))
            values = as_categorical(values) if name in categorical else values
        elif column.fitted.get("dates", column.is_dated):
            values, written[name] = column.dates(conventions.day_first)
        elif name not in measured and column.has_leading_zeros():
            values = column.names(column.gap_words)
        elif not column.is_numeric and (truths := column.truths()) is not None:
            values = truths
        elif column.is_numeric or "dates" in column.fitted:
            values, written[name] = column.numbers(conventions, mark)
        else:
            column.check_names()
            values = column.names(gaps)
        result[name] = values
    table = pd.DataFrame(result, cells.index, copy=False)
    table.attrs["written"] = _Shared({name: facts for name, facts in written.items() if facts})
    return table


class _Shared(dict):
    """A dict that is never copied. pandas deep-copies ``attrs`` at each column access."""

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Column:
    """One column's cells. Unless they are plain numbers, only the distinct cells are parsed.

    ``fitted`` holds the column's `Schema.details` if this is a table to predict.
    """

    def __init__(self, cells: pd.Series, fitted: Mapping[str, Any] | None = None) -> None:
        self.cells, self.fitted, self.is_new = cells, fitted or {}, fitted is not None
        self.before: Written = self.fitted.get("written", {})
        self.plain = None if cells.dtype == object else Plain.of(pa.chunked_array(cells), _GAPS)

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, pd.Series]:
        top = self.cells.iloc[:_PROBE]
        if len(top) == _PROBE and top.is_unique and not self.cells.hasnans:  # Identifiers.
            return np.arange(len(self.cells)), self.cells.reset_index(drop=True)
        codes, found = pd.factorize(self.cells)
        return codes, pd.Series(found)

    @cached_property
    def _written(self) -> pd.Series:
        found = self._distinct[1]
        return (found.map(_as_text).astype("str") if found.dtype == object else found).str.strip()

    @cached_property
    def _text(self) -> pd.Series:
        """The distinct cells that are not missing, indexed by position among all distinct cells."""
        short = self._written[self._written.str.len() < 5]
        gaps = short.index[short.str.lower().isin([*_GAPS, ""])]
        return self._written.drop(gaps) if len(gaps) else self._written

    @cached_property
    def _quantities(self) -> Quantities:
        return Quantities(self._text)

    @property
    def found(self) -> Plain | Quantities:
        """The cells as numbers, by the fast path if it can read them."""
        return self.plain or self._quantities

    @property
    def gap_words(self) -> list[str]:
        """The words in this column that can mean "missing"."""
        return self.plain.gap_words if self.plain else self._written.drop(self._text.index).tolist()

    @property
    def is_coded(self) -> bool:
        """Whether all cells but the gaps are numbers."""
        return self.is_numeric and bool(self.found.marks)

    @cached_property
    def _has_numbers(self) -> bool:
        """A quick necessary test: whether any early cell starts like a number or is not ASCII."""
        return self._text[:_PROBE].str.match(r"\W*(?:\d|[iI]nf$)|[^ -~]").any()

    @cached_property
    def is_numeric(self) -> bool:
        """Whether the column is meant as numbers. Codes such as 1, 2, 3 and "4+" are names."""
        if self.plain or not len(self._text):
            return True
        if self.is_dated or not self._has_numbers:
            return False
        numeric, units = self._quantities.numeric, self._quantities.units
        numbers, words = numeric.sum(), (~numeric).sum()
        if not words:  # A few values in several units, such as "1 week" and "1 year", are names.
            return numbers > 5 or units[~units.isin(["", "%"])].nunique() < 2
        share = self._spread(~numeric).sum() / self.cells.count()
        bounds = self._text[~numeric].str.fullmatch(r"[<>≤≥]=? ?(?:[\d.,]+|LO[DQ])").all()
        fractions = self._quantities.digits[numeric].str.contains(r"[.,]\d*[1-9]|e-").any()
        return bool((numbers > 5 * words and (share < 0.5 or bounds)) or (fractions and bounds))

    @cached_property
    def is_dated(self) -> bool:
        """Whether most cells are dates. Seasons such as 2012-13, which is no month, are names."""
        if self.plain or not (dated := is_date(self._text[:200])).mean() > 0.5:
            return False
        return dated.all() or not are_seasons(self._text[:200])

    def has_leading_zeros(self) -> bool:
        """Whether the column holds codes such as 02134. One that was numeric in fit does not."""
        if not self.is_coded or (self.plain and not self.plain.padded):
            return False
        if not ((padded := self._text.str.match(r"0\d")).any() and self._text.str.isdigit().all()):
            return False
        if not self.before.get("whole"):
            padded &= self._text.str.lstrip("0").isin(self._text) & (not self.is_new)
        self._refuse(
            padded,
            "has a leading zero like a code, but other rows or the fit have it as a plain number. "
            "Write all in one way, or fit with the column in --categorical if it holds codes.",
        )
        return not self.is_new

    def any_numbers(self) -> np.ndarray:
        """Each cell's number, whatever the other cells hold: NaN for a gap and inf for a word."""
        if self.plain:
            return self.plain.values
        found = self._quantities.values(self._quantities.usual) if self._has_numbers else np.inf
        return self._spread(pd.Series(found, self._text.index).fillna(np.inf)).to_numpy()

    def numbers(self, conventions: Conventions, mark: str | None) -> tuple[pd.Series, Written]:
        """The values and how they are written. ``mark`` is the table's decimal mark, if known."""
        if not (found := self.found).marks:
            self._refuse(
                ~self._quantities.fits[self._quantities.usual],
                "is not a number like the column's others. Write it as one, leave the cell empty "
                "if the value is missing, or fit with the column in --categorical if it has codes.",
            )
        mark = found.marks[0] if len(found.marks) == 1 else mark
        if mark is None and found.used:
            mark = self._assumed_mark(found.used, conventions.separator)
        facts: Written = {
            "decimal": mark,
            "thousands": found.used not in ("", mark),
            "whole": not found.used,
        }
        if self.plain and not facts["thousands"]:
            values, unit = pd.Series(self.plain.values, self.cells.index, copy=False), ""
        else:
            values, unit = self._quantities.values(mark or "."), self._unit()
            if unit == HOURS:
                values, facts = self._hours(values, conventions.clock)
            values = self._spread(values)
        before = self.before.get("unit", unit)
        # A workbook holds a percentage as a fraction without a unit.
        if unit != before and (
            unit or (before == "%" and self.cells.dtype != object and len(self._text))
        ):
            raise ValueError(
                f"The column {self.cells.name!r} is written in {unit or 'no unit'}, but was "
                f"written in {before or 'none'} in the fitted table. Write it in the same way."
            )
        return values, facts | {"unit": unit}

    def _assumed_mark(self, used: str, separator: str | None) -> str:
        """The decimal mark for ambiguous cells such as 1.234, if no other column settles it.

        It follows from the fitted table or from the separator. If neither helps, this raises.
        """
        mark, thousands = self.before.get("decimal"), self.before.get("thousands")
        if separator == "," and used == ".":
            if not (mark == "," and thousands):
                return "."
        elif mark and (thousands or used == mark):
            return mark
        elif not mark and separator != ";" and used == ".":
            return "."
        raise ValueError(
            f"{self._where(self._text.str.contains('[.,]').idxmax())} may have a decimal mark or "
            "a thousands separator. Name the decimal mark with --decimal."
        )

    def _hours(self, values: pd.Series, given: str | None) -> tuple[pd.Series, Written]:
        """Times in hours. A mix of two and three parts, here or with the fit, needs --clock."""
        short = self._text.str.fullmatch(r"\d+:\d\d")
        own = {"h:mm": short, "h:mm:ss": self._text.str.fullmatch(rf"\d+:\d\d[:.,].+|.* {HOURS}")}
        fitted, clock = self.before.get("forms", []), self.before.get("clock") or given
        forms = [form for form, cells in own.items() if cells.any() or form in fitted]
        differs = "h:mm" in fitted and given not in (None, self.before["clock"] or "h:mm")
        self._refuse(
            (short if short.any() else ~short) & ((len(forms) > 1 and not clock) or differs),
            "is among times of two and of three parts, in this table or with the fitted one. Say "
            "what two parts are, in the fit too, with --clock mm:ss or --clock h:mm.",
        )
        hours = values / np.where(short & (clock == "mm:ss"), 60, 1)
        return hours, {"clock": clock, "forms": forms}

    def _unit(self) -> str:
        """The one unit of all cells. Only a currency may be left off some of them."""
        units = self._quantities.units
        unit = stated.mode()[0] if len(stated := units[units != ""]) else ""
        self._refuse(
            (stated if unit in [*"$€£¥₹"] else units) != unit,
            f"is not written like the others, which are in {unit}. Give all its numbers in one "
            "unit, or name it in --categorical if it holds codes.",
        )
        return unit

    def dates(self, day_first: bool | None) -> tuple[pd.Series, Written]:
        """The column as timestamps, and how they are written."""
        self._refuse(
            ~is_date(self._text),
            "is not a date like the column's others. Write it as YYYY-MM-DD, or leave the cell "
            "empty if the date is missing.",
        )
        if not self.is_new and are_seasons(self._text[:200]):
            raise ValueError(
                f"{self._where(self._text.index[0])} is ambiguous: it may be a season or a month. "
                "Name the column in --categorical if it holds seasons, or write YYYY-MM-DD."
            )
        seen = self.fitted.get("range") if self.fitted.get("dates") else None
        years = [int(1970 + days / 365.25) for days in seen or ()]
        parsed, facts = parse_dates(self._text, day_first, self.before, years, self._where)
        return self._spread(parsed), facts

    def truths(self) -> pd.Series | None:
        """The column as True and False, if it holds nothing else."""
        if len(self._text) > 20 or not (words := self._text.str.lower()).isin([*_TRUTHS]).all():
            return None
        return self._spread(words.map(_TRUTHS).astype("boolean"))

    def names(self, gaps: Collection[str]) -> pd.Series:
        """The cells as text, without the words in ``gaps``."""
        found = self._distinct[1]
        names = found.map(label).astype("str") if found.dtype == object else self._written
        names = names[~names.isin([*gaps, ""])]
        return self.cells.astype("str") if names.equals(found) else self._spread(names)

    def check_errors(self) -> None:
        """Refuse a formula that was never calculated, and a spreadsheet's error."""
        if not self.plain and len(marked := self._written[self._written.str.startswith("#")]):
            remedy = "Open the workbook in a spreadsheet program and save it."
            self._refuse(marked == NO_VALUE, f"is a formula with no stored value. {remedy}")
            errors = marked.str.fullmatch(r"#(?:[A-Z/0]+[!?]|#+)")
            self._refuse(errors, "is a spreadsheet's error. Correct it, or empty the cell.")

    def check_names(self) -> None:
        """Refuse a column of text that looks like dates or measurements in an unreadable form."""
        top = self._text[:200].astype(object)
        alike = top.str.fullmatch(f"(?:{PERIODS}|{_MEASURED})" if len(top) >= 10 else PERIODS)
        self._refuse(
            alike & (alike.mean() > 0.8 and not are_seasons(top)),
            "looks like a measurement or a date, in a form that cannot be read. Write plain "
            "numbers or YYYY-MM-DD, or name the column in --categorical or --ignore.",
        )

    def _spread(self, distinct: pd.Series) -> pd.Series:
        """Expand values for the distinct cells to one value per row."""
        codes, found = self._distinct
        values = distinct.reindex(found.index).array.take(codes, allow_fill=True)
        return pd.Series(values, self.cells.index, copy=False)

    def _refuse(self, cells: pd.Series, message: str) -> None:
        """Raise an error about the first of the distinct ``cells`` that is marked, if any is."""
        if cells.any():
            raise ValueError(f"{self._where(cells.idxmax())} {message}")

    def _where(self, place: int) -> str:
        codes, found = self._distinct
        line = self.cells.index[np.argmax(codes == place)]
        return f"{found[place]!r} in the column {self.cells.name!r}, line {line},"


def _as_text(cell: object) -> str:
    """A workbook's typed cell as text that does not depend on the decimal mark."""
    if isinstance(cell, datetime.timedelta):
        return f"{without_mark(cell / datetime.timedelta(hours=1))} {HOURS}"
    return without_mark(cell) if isinstance(cell, float) and cell % 1 else label(cell)
