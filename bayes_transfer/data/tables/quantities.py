"""Numbers that are written as text: with decimal commas, thousands, signs, units or as times."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

_SPACES = " '\u2019"
_CURRENCY = "[$€£¥₹]"
_UNIT = (
    rf"(?: ?(?:%|{_CURRENCY}|°[CF]?|[kmcnμd]?[glm]|m?L|lbs?|min)| [A-Za-zμ][A-Za-zμ/]{{0,8}}[23]?)$"
)
_CLOCK = r"(\d{1,3}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?([AaPp][Mm])?"
HOURS = "hours"
# A quick test that every number passes, also in full-width digits.
NUMBER_START = r"\W*(?:\d|[iI]nf$)|[^ -~]"


@dataclass(frozen=True)
class Quantities:
    """Cells taken apart.

    Attributes
    ----------
    digits : each without its unit, and with a plain, leading minus sign
    units : each one's unit, or ""
    fits : whether each is a number under each decimal mark
    """

    digits: pd.Series
    units: pd.Series
    fits: pd.DataFrame

    @classmethod
    def of(cls, cells: pd.Series) -> Quantities:
        units = pd.Series("", cells.index, "str")
        if (unusual := cells.str.contains(r"[^\d.,+-]|.-$")).any():
            cells = cells.copy()
            cells[unusual], units[unusual] = _without_units(cells[unusual])
        fits = {mark: cells.str.fullmatch(_pattern(mark, other)) for mark, other in (".,", ",.")}
        return cls(cells, units, pd.DataFrame(fits))

    @property
    def numeric(self) -> pd.Series:
        """Whether each cell is a number under some decimal mark."""
        return self.fits.any(axis=1)

    @property
    def marks(self) -> list[str]:
        """The decimal marks under which all cells are numbers."""
        return [mark for mark in ".," if self.fits[mark].all()]

    def has(self, mark: str) -> pd.Series:
        """Whether each cell holds a point, or a comma."""
        return self.digits.str.contains(mark, regex=False)

    def values(self, mark: str) -> pd.Series:
        """The numbers, with per cent as fractions."""
        digits = self.digits.str.replace(f"[{_SPACES}{'.,'.replace(mark, '')}]", "", regex=True)
        values = digits.str.replace(",", ".").astype("float64[pyarrow]").astype(float)
        return values / np.where(self.units == "%", 100, 1)


def _pattern(mark: str, thousands: str) -> str:
    lakhs = rf"\d\d?(?:[{thousands}]\d\d)+[{thousands}]\d{{3}}"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{thousands}{_SPACES}]\d{{3}})+|{lakhs})"
    return rf"[+-]?(?:(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?|[iI]nf)"


def _without_units(cells: pd.Series) -> tuple[pd.Series, pd.Series]:
    cells = cells.str.normalize("NFKC").str.replace("\u2212", "-")
    cells = cells.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    cells = cells.str.replace(f"^(-?)({_CURRENCY}) ?(.*)$", r"\1\3\2", regex=True)
    units = cells.str.replace(f"^.*?({_UNIT})|^.*$", r"\1", regex=True).str.strip()
    digits = cells.str.replace(_UNIT, "", regex=True)
    digits = digits.str.replace(r"^([\d.,]*[.,]\d+)-$", r"-\1", regex=True)
    if (clock := cells.str.fullmatch(_CLOCK)).any():
        parts = cells[clock].str.extract(_CLOCK)
        hours, minutes, seconds = (parts[i].astype(float).fillna(0) for i in range(3))
        hours = hours.where(parts[3].isna(), hours % 12 + 12 * (parts[3].str.lower() == "pm"))
        # In this form the number has no decimal mark, and so says nothing about the table's.
        digits[clock] = ((hours + minutes / 60 + seconds / 3600) * 1e12).map("{:.0f}e-12".format)
        units[clock] = HOURS
    return digits, units
