"""What cannot be data: rows of sums, codes for missing values, identifiers and copies."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

_DIGITS = [
    *(float(digit * count) for digit in "789" for count in range(2, 10)),
    *(float("9" * count + last) for count in range(1, 9) for last in ("7", "8", ".9", ".99")),
]
_CODES = np.sort([*_DIGITS, *np.negative(_DIGITS), -9.0, -1.0])
_IDENTIFIER = re.compile(
    r"\b(id|no|nr|index|idx|key|code|mrn|serial|unnamed|zip)\b|(?<=\w )(num|number)$"
    r"|^(patient|subject|participant|person|record|sample|case|row|obs|site)(id|no)?$"
)
_TIME = re.compile(r"\b(t|time|date|(second|minute|hour|day|week|month|year)s?|period|step|age)\b")
# With fewer rows, a column can follow the target or lack ties by chance.
_LEAST_ROWS = 30
_MOST_CANDIDATES = 2000


def summary_rows(values: np.ndarray, group: np.ndarray) -> np.ndarray:
    """The positions of rows that hold the sums or the means of other rows.

    ``values`` are the numeric columns, and ``group`` is each row's group or -1. A row that stands
    out is compared with the sums of all rows, of each group, and of the rows since the last sum.
    It must match half of its columns, and more closely than any of the comparisons would by chance.
    """
    if len(values) < 5:
        return np.zeros(0, int)
    group = group + 1
    sizes = np.bincount(group)
    alone = (group == 0) | (sizes[group] == 1)
    if not len(candidates := _conspicuous(values, group, alone)):
        return candidates
    filled = np.nan_to_num(values)
    ordinary = (
        np.delete(filled, candidates, axis=0) if len(candidates) < len(values) - 2 else filled
    )
    spread, whole = ordinary.std(axis=0), (filled == filled.round()).all(axis=0)
    largest = np.abs(ordinary).max(axis=0)
    totals = np.array([np.bincount(group, column) for column in filled.T]).T
    running, found = np.cumsum(filled, axis=0), set[int]()
    # A grand total above its subtotals is known only once they are.
    for _ in range(2):
        start = 0
        for row in candidates.tolist():
            own, used = filled[row], (filled[row] != 0) & (spread > 0)
            if row not in found and used.any():
                mine = np.arange(len(sizes)) == group[row]
                block = running[row] - (running[start - 1] if start else 0)
                sums = np.vstack([totals - np.outer(mine, own), totals.sum(0), running[-1], block])
                sums[-3:] -= own
                rows = np.r_[sizes - mine, len(values), len(values), row - start]
                rounding = np.where(whole, 0.5, 1e-4 * np.abs(own) + 0.02 * spread)[used]
                error = np.maximum(np.abs(sums - own)[:, used], rounding) / np.abs(own[used])
                # A sum that dwarfs every ordinary value may be rounded, or a little out of date.
                dwarfs = np.abs(own[used]) > 5 * largest[used]
                hits = error <= np.maximum(rounding / np.abs(own[used]), 0.1 * dwarfs)
                chance = np.where(hits, np.minimum(np.where(dwarfs, 0.1, 2) * error, 1), 1).prod(1)
                tries = len(sums) * (alone.sum() if alone[row] else 10 * len(candidates))
                summed = (hits.mean(axis=1) >= 0.5) & (rows >= 2) & (chance * tries < 0.01)
                lone = alone[row] and alone.sum() <= len(found) + 3
                if summed.any() or (lone and _is_mean(values, row, found, spread)):
                    found.add(row)
                    totals[group[row]] -= own
            if row in found:
                start = row + 1
        if not found:
            break
    return np.array(sorted(found), int)


def _conspicuous(values: np.ndarray, group: np.ndarray, alone: np.ndarray) -> np.ndarray:
    """The rows that are large in several columns, or that share their group with few others."""
    sizes = np.bincount(group)
    rare = sizes[group] <= min(len(sizes), np.median(sizes[sizes > 0]) / 4)
    rank = len(values) - 1 - min(2 * len(sizes) + len(values) // 20, len(values) // 3)
    large = np.zeros(len(values), int)
    for column in values.T:
        size = np.nan_to_num(np.abs(column))
        large += size > 2.5 * (np.partition(size, rank)[rank] or np.inf)
    rows = np.flatnonzero(alone | rare | (large >= min(2, values.shape[1])))
    order = np.argsort(-(large + values.shape[1] * alone)[rows], kind="stable")
    return np.sort(rows[order[:_MOST_CANDIDATES]])


def _is_mean(values: np.ndarray, row: int, found: set[int], spread: np.ndarray) -> bool:
    """Whether each of a row's numbers is the mean of the other rows, rounded."""
    used = ~np.isnan(values[row]) & (spread > 0)
    others = np.delete(values[:, used], [row, *found], axis=0)
    means, own = np.nanmean(others, axis=0), values[row, used]
    rounded = np.any([np.abs(means.round(digits) - own) < 1e-9 for digits in range(9)], axis=0)
    close = np.abs(means - own) / spread[used]
    return used.sum() > 1 and bool(((rounded & (close < 0.05)) | (close < 1e-6)).all())


@dataclass(frozen=True)
class Extent:
    """The range of a column apart from numbers that could be codes, and those numbers."""

    low: float
    high: float
    suspects: frozenset[float]

    @classmethod
    def of(cls, column: np.ndarray) -> Extent:
        suspect = _CODES[np.searchsorted(_CODES[:-1], column)] == column
        rest = column[~suspect]
        return cls(
            float(np.fmin.reduce(rest, initial=np.inf)),
            float(np.fmax.reduce(rest, initial=-np.inf)),
            frozenset(np.unique(column[suspect]).tolist()),
        )

    def __add__(self, other: Extent) -> Extent:
        return Extent(
            min(self.low, other.low), max(self.high, other.high), self.suspects | other.suspects
        )

    def codes(self) -> list[float]:
        """The suspects that lie further from the other values than those do from each other."""
        width = self.high - self.low
        if not width > 0:
            return []
        return sorted(
            value
            for value in self.suspects
            if max(self.low - value, value - self.high) > width or (value <= -99 and self.low >= 0)
        )

    def range(self) -> list[float] | None:
        """The least and greatest value that is no code."""
        ends = [self.low, self.high] * (self.low <= self.high)
        values = [*ends, *self.suspects.difference(self.codes())]
        return [min(values), max(values)] if values else None


def fault(
    name: Any, column: np.ndarray, factor: bool, target: np.ndarray, group: np.ndarray, role: str
) -> str | None:
    """What a column is, if it is no predictor. ``name`` is None for a column of an array."""
    groups, present = len(np.unique(group)), ~np.isnan(column)
    column, target, group = column[present], target[present], group[present]
    distinct = np.unique(column)
    if len(column) < _LEAST_ROWS or len(distinct) < 2:
        return None
    if _copies(column[~np.isnan(target)], target[~np.isnan(target)]):
        return "a copy of the target"
    whole = (distinct == distinct.round()).all()
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", str(name or "")).lower().strip()
    called_so = bool(_IDENTIFIER.search(words))
    consecutive = distinct[-1] - distinct[0] < 1.1 * len(distinct)
    if whole and len(distinct) == groups <= len(column) / 2 and _one_to_one(column, group):
        if factor or called_so or groups <= 5 or (consecutive and not _TIME.search(words)):
            return f"the {role}'s own code"
        return None
    unique = len(distinct) == len(column)
    if factor:
        return "an identifier" if unique else None
    counts_rows = unique and consecutive and name is not None
    if whole and not _TIME.search(words) and (counts_rows or (called_so and len(distinct) > 20)):
        return "an identifier" if unique or re.search(r"\b(id|mrn)\b", words) else None
    return None


def _one_to_one(first: np.ndarray, second: np.ndarray) -> bool:
    return len(np.unique(first + 1j * second)) == len(np.unique(first)) == len(np.unique(second))


def _copies(column: np.ndarray, target: np.ndarray) -> bool:
    """Whether the column is the target recoded, rounded, or in other units or on another scale."""
    if len(column) < _LEAST_ROWS:
        return False
    # A few rows rule out nearly every column.
    for rows in (slice(None, None, max(len(column) // 200, 1)), slice(None)):
        x, y = column[rows], target[rows]
        levels = len(np.unique(x)), len(np.unique(y))
        if min(levels) < 10:
            alike = _one_to_one(x, y)
        else:
            alike = np.std(x - y) < 0.01 * np.std(y) or any(
                (np.diff(sign * x[np.lexsort((sign * x, y))]) >= 0).all() for sign in (1, -1)
            )
        if not alike:
            return False
    return True
