"""The fast path from text to numbers, for columns that Arrow can convert as they are."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_PROBE = 50
_SWAP = bytes.maketrans(b".,", b",.")


@dataclass(frozen=True)
class Plain:
    """A column without units or thousands separators.

    Attributes
    ----------
    gap_words : those that it holds
    mark : the decimal mark under which it has ``values``, or "" if all are whole
    doubtful : whether that mark could also separate thousands, as in 1.234
    """

    values: np.ndarray
    gap_words: list[str]
    mark: str
    doubtful: bool

    @classmethod
    def of(cls, text: pa.Array | pa.ChunkedArray, gaps: Collection[str]) -> Plain | None:
        """The column, or None if any cell is neither a plain number nor among ``gaps``."""
        text, words = text if isinstance(text, pa.ChunkedArray) else pa.chunked_array([text]), []
        top = text[:_PROBE].drop_null().to_pylist()
        others = [cell for cell in top if not cell[-1:].isdigit()]
        if any(cell.lower() not in gaps for cell in others):
            return None
        mark = "," if "," in "".join(top) else "."
        values = None if others else _floats(text, mark)
        if values is None:
            words = pc.unique(text.filter(pc.less(pc.binary_length(text), 5))).to_pylist()
            if not (words := [word for word in words if word.lower() in gaps]):
                return None
            text = pc.if_else(pc.is_in(text, pa.array(words)), None, text)
            if (values := _floats(text, mark)) is None:
                return None
        if any(len(cell.partition(mark)[2]) not in (0, 3) for cell in top):
            return cls(values, words, mark, False)
        if not pc.any(pc.match_substring(text, mark)).as_py():
            return cls(values, words, "", False)
        grouped = rf"^[+-]?(?:[1-9]\d{{0,2}}[{mark}]\d{{3}}|\d+)$"
        return cls(values, words, mark, pc.all(pc.match_substring_regex(text, grouped)).as_py())


def _floats(text: pa.ChunkedArray, mark: str) -> np.ndarray | None:
    try:
        text = pa.chunked_array(map(_swapped, text.chunks), text.type) if mark == "," else text
        return text.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return None


def _swapped(text: pa.Array) -> pa.Array:
    """With points for commas and commas for points, ten times as fast as ``replace_substring``."""
    *layout, data = text.buffers()
    buffers = [*layout, pa.py_buffer(data.to_pybytes().translate(_SWAP))]
    return pa.Array.from_buffers(text.type, len(text), buffers, offset=text.offset)
