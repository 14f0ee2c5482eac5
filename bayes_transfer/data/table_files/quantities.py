"""Numbers that are written as text: with decimal commas, thousands, signs, units or as times."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_SPACES = " '\u2019"
_CURRENCY = "[$€£¥₹]"
_UNIT = (
    rf"(?: ?(?:%|{_CURRENCY}|°[CF]?|[kmcnμd]?[glm]|m?L|lbs?|min)| [A-Za-zμ][A-Za-zμ/]{{0,8}}[23]?)$"
)
_CLOCK = r"(\d{1,3}):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))? ?([AaPp][Mm])?"
_SWAP = bytes.maketrans(b".,", b",.")
HOURS = "hours"


class Quantities:
    """Text cells split into digits and units, and tested as numbers under each decimal mark.

    Attributes
    ----------
    digits : each without its unit, and with a plain, leading minus sign
    units : each one's unit, or ""
    fits, numeric : whether each is a number under each decimal mark, and under either
    usual : the decimal mark under which most are numbers
    marks, used : the decimal marks under which all are numbers, and those that occur in any
    """

    def __init__(self, cells: pd.Series) -> None:
        self.digits, self.units = cells.copy(), pd.Series("", cells.index, "str")
        if (unusual := cells.str.contains(r"[^\d.,+-]|.-$")).any():
            self.digits[unusual], self.units[unusual] = _without_units(cells[unusual])
        self.fits = pd.DataFrame({mark: self.digits.str.fullmatch(_pattern(mark)) for mark in ".,"})
        self.numeric, self.usual = self.fits.any(axis=1), self.fits.sum().idxmax()
        self.marks = [mark for mark in ".," if self.fits[mark].all()]
        self.used = "".join(mark for mark in ".," if self.digits.str.contains(f"[{mark}]").any())

    def values(self, mark: str) -> pd.Series:
        """The numbers, with per cent as fractions, and NaN for the cells that are none."""
        digits = self.digits.where(self.fits[mark])
        digits = digits.str.replace(f"[{_SPACES}{'.,'.replace(mark, '')}]", "", regex=True)
        values = digits.str.replace(",", ".").astype("float64[pyarrow]").astype(float)
        return values / np.where(self.units == "%", 100, 1)


class Plain(NamedTuple):
    """A column of plain numbers, which Arrow converts directly. This is the fast path.

    ``used`` and ``marks`` are as in `Quantities`; ``padded`` says whether there are leading zeros.
    """

    values: np.ndarray
    gap_words: list[str]
    used: str
    marks: list[str]
    padded: bool = False

    @classmethod
    def of(cls, text: pa.ChunkedArray, gaps: Collection[str]) -> Plain | None:
        """The column, or None if any cell is neither a plain number nor among ``gaps``."""
        top, words = text[:50].drop_null().to_pylist(), []
        others = [cell for cell in top if not cell[-1:].isdigit()]
        if any(cell.lower() not in gaps for cell in others):
            return None
        mark = "," if "," in "".join(top) else "."
        if others or (values := _floats(text, mark)) is None:
            words = pc.unique(text.filter(pc.less(pc.binary_length(text), 5))).to_pylist()
            words = [word for word in words if word.lower() in gaps]
            text = pc.if_else(pc.is_in(text, pa.array(words, text.type)), None, text)
            if not words or (values := _floats(text, mark)) is None:
                return None
        if any(len(cell.partition(mark)[2]) not in (0, 3) for cell in top):
            return cls(values, words, mark, [mark])
        if not pc.any(pc.match_substring(text, mark)).as_py():
            zeros = pc.binary_length(text.filter(pc.starts_with(text, "0"))).to_numpy()
            return cls(values, words, "", [*".,"], (zeros > 1).any())
        grouped = rf"^[+-]?(?:[1-9]\d{{0,2}}[{mark}]\d{{3}}|\d+)$"
        doubtful = pc.all(pc.match_substring_regex(text, grouped)).as_py()
        return cls(values, words, mark, [*".,"] if doubtful else [mark])


def _floats(text: pa.ChunkedArray, mark: str) -> np.ndarray | None:
    try:
        text = pa.chunked_array(map(_swapped, text.chunks), text.type) if mark == "," else text
        return text.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return None


def _swapped(text: pa.Array) -> pa.Array:
    """Swap points and commas in the raw buffer, ten times as fast as ``replace_substring``."""
    *layout, data = text.buffers()
    buffers = [*layout, pa.py_buffer(data.to_pybytes().translate(_SWAP))]
    return pa.Array.from_buffers(text.type, len(text), buffers, offset=text.offset)


def without_mark(number: float) -> str:
    """The number in exponent form with no decimal mark, so that it reads alike under either."""
    digits, _, exponent = f"{number:.16e}".partition("e")
    return f"{digits.replace('.', '')}e{int(exponent) - 16}" if exponent else digits


def _pattern(mark: str) -> str:
    thousands = ".,".replace(mark, "")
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
    # Only seconds have decimals, so 57:58.3 has no hours.
    times = cells.str.replace(r"^(\d+:\d\d[.,]\d+)$", r"0:\1", regex=True)
    if (clock := times.str.fullmatch(_CLOCK)).any():
        parts = times[clock].str.replace(",", ".").str.extract(_CLOCK)
        hours, minutes, seconds = (parts[i].astype(float).fillna(0) for i in range(3))
        hours = hours.where(parts[3].isna(), hours % 12 + 12 * (parts[3].str.lower() == "pm"))
        digits[clock] = (hours + minutes / 60 + seconds / 3600).map(without_mark)
        units[clock] = HOURS
    return digits, units
