"""What cannot be data: rows of statistics, codes for missing values, identifiers and copies."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayes_transfer.data.columns import FEWEST_ROWS
from bayes_transfer.data.tables.partitions import Rows

# Codes for missing values that surveys use, such as 77, 888, 998 and -999.
_DIGITS = [
    *(float(digit * count) for digit in "789" for count in range(2, 10)),
    *(float("9" * count + last) for count in range(1, 9) for last in ("7", "8", ".9", ".99")),
]
_CODES = np.sort([*_DIGITS, *np.negative(_DIGITS), -9.0, -1.0])
# The first and last days of spreadsheets and databases, in days since 1970.
_ENDS = "0001-01-01 1753-01-01 1800-01-01 1899-12-30 1899-12-31 1900-01-01 2099-12-31 2999-12-31"
DATE_CODES = np.array([*_ENDS.split(), "9999-01-01", "9999-12-31"], "datetime64[D]").astype(float)
_IDENTIFIER = re.compile(
    r"\b(id|no|nr|index|idx|key|code|mrn|serial|unnamed|zip)\b|(?<=\w )(num|number)$"
    r"|^(patient|subject|participant|person|record|sample|case|row|obs|site)(id|no)?$"
)
_TIME = re.compile(r"\b(t|time|date|(second|minute|hour|day|week|month|year)s?|period|step|age)\b")
# With fewer rows, a column can follow the target or lack ties by chance.
_LEAST_ROWS = 30
_MOST_COLUMNS, _DEEPEST_FOOT = 20, 40
# The posterior odds that rows at the foot must have of being statistics rather than data.
_ODDS = 70
_SHARES = np.array([[0], [1], [0.25], [0.75], [0.5], [0.05], [0.1], [0.9], [0.95]])
INDIVIDUALS = "an identifier of individuals"
_PERSON = re.compile(
    r"(pat|patient|subject|participant|person|respondent)(id|no|nr|number|code|name)?"
    r"|(record|study|case)?id|mrn|(first|last|full|sur)?name"
)


def summary_rows(values: np.ndarray, site: np.ndarray) -> np.ndarray:
    """The positions of rows whose numbers are statistics of other rows.

    ``values`` are the numeric columns, and ``site`` is each row's site or -1. A row that stands
    out is compared with sites and blocks of rows. The foot is cut off where the rows below are
    likeliest to be statistics of those above. A row in a site of some size needs more evidence.
    """
    values, rows = values[:, -_MOST_COLUMNS:], np.arange(len(values))
    if len(rows) < 4 or not values.size:
        return rows[:0]
    sizes = np.bincount(site + 1)
    apart = (site < 0) | (sizes[site + 1] <= np.clip(np.median(sizes) / 4, 1, len(sizes)))
    prior, found = np.where(apart, -1.5, -7.5), np.zeros(len(rows), bool)
    for others, suspects in _comparisons(values, site, apart):
        evidence = _evidence(values[suspects], values[others[~found[others]]])
        found[suspects] |= evidence + prior[suspects] > np.log(10 * _ODDS * len(sizes))
    rows, best, foot = rows[~found], np.log(_ODDS), rows[:0]
    # Rows apart from the sites are the more surprising at the foot, the fewer lie above it.
    marked = int(np.argmin(apart[rows][::-1]))
    prior[apart] += min(np.log(len(rows) / (1 + apart[rows].sum() - marked)), 3) * (marked > 0)
    # For the sake of time, a large table's foot is searched less deeply where nothing marks it.
    depth = max(marked, min(12, 1 + 10**7 // values.size))
    for count in range(1, min(depth, _DEEPEST_FOOT, len(rows) - 3) + 1):
        below = rows[-count:]
        evidence = _evidence(values[below], values[rows[:-count]])
        score = np.cumsum(np.maximum(evidence, -3) + prior[below]).max()
        if (score := score - np.log(count) * (not apart[below].all())) > best:
            # A row between two statistics is a third, of a kind that is not known here.
            alike = below[evidence > np.where(apart[below], -3, 1)]
            between = below[apart[below] & (alike[0] < below) & (below < alike[-1])]
            best, foot = score, np.r_[alike, between]
    return np.union1d(np.flatnonzero(found), foot)


def _comparisons(values: np.ndarray, site: np.ndarray, apart: np.ndarray) -> Iterator[tuple]:
    """Sets of rows, each with the rows that may be its totals: those ``apart``, and large ones."""
    rows, size = np.arange(len(values)), np.nan_to_num(np.abs(values))
    most = 2 * site.max() + 30
    usual = np.quantile(size[:: 1 + len(size) // 10**4], max(0.95 - most / len(size), 0.6), axis=0)
    excess = np.sort(size / np.where(usual > 0, usual, np.inf), axis=1)[:, -2:][:, 0]
    large = excess >= max(2.5, np.sort(excess)[-most:][0])
    if not len(odd := rows[apart | large]):
        return
    for own in pd.Series(rows).groupby(np.where(apart, np.nan, site)).indices.values():
        own = own[:-1] if large[own[-1]] else own
        near = np.abs(odd[:, None] - [own[0], own[-1], len(rows)]).min(axis=1) <= 12
        yield own, np.setdiff1d(odd[near], own)
    ends = apart if apart.any() else large
    runs = np.split(rows, np.flatnonzero(np.diff(ends)) + 1)[int(ends[0]) :]
    yield from zip(runs[::2], runs[1::2], strict=False) if len(runs) > 2 else ()
    odd = odd[odd < rows[~ends].max(initial=0)]  # The others are the foot.
    yield rows[~ends], odd[ends[odd]][:_DEEPEST_FOOT]
    for row in odd[np.lexsort((excess[odd], apart[odd]))[-3:]]:
        yield np.delete(rows, row), rows[[row]]


def _statistics(rows: np.ndarray) -> np.ndarray:
    """What people put below a table (statistic x column), each in its usual definitions."""
    count, total = (~np.isnan(rows)).sum(axis=0), np.nansum(rows, axis=0)
    mean, last = total / count, np.maximum(count - 1, 0)
    sd = np.sqrt(np.nansum((rows - mean) ** 2, axis=0) / [count - 1, count])
    places = [_SHARES * last, *(_SHARES[2:4] * (count + a) - (1 + a) / 2 for a in (0, 1))]
    place, ordered = np.vstack(places).clip(0, last), np.sort(rows, axis=0)
    low, high = (np.take_along_axis(ordered, f(place).astype(int), 0) for f in (np.floor, np.ceil))
    quantiles = low + (high - low) * (place % 1)
    spreads = [sd, sd**2, sd / np.sqrt(count), [[1], [100]] * sd[:1] / mean]
    widths = quantiles[[1, 3]] - quantiles[[0, 2]]
    return np.vstack([total, mean, *spreads, count, len(rows) - count, widths, quantiles])


@np.errstate(all="ignore")
def _evidence(suspects: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Each suspect's log likelihood ratio: a statistic of ``rows``, against one more such row.

    A row of statistics has the same one in most cells, up to rounding, and now and then another,
    as a total may have a mean. The chance that data match as well is that of their neighbours.
    """
    if len(rows) < 2 or not len(suspects):
        return np.full(len(suspects), -np.inf)
    expected, sample, size = _statistics(rows), rows[:: 1 + len(rows) // 10**4], np.abs(suspects)
    low, high, lower, upper = expected[-13:-9]
    steps = np.minimum(10 ** (np.floor(np.log10(size)) - np.arange(7)[:, None, None]), 1)
    written = np.abs(size / steps - np.round(size / steps)) < 1e-6
    rounding = 0.5001 * np.where(size == 0, 1, np.where(written, steps, steps[-1]).max(axis=0))
    # The data may have been rounded since their moments were taken, and a sum that dwarfs them may
    # be a little out of date.
    error, dwarfs = np.abs(expected[:, None] - suspects), size > 5 * np.maximum(high, -low)
    hits = np.where(error <= rounding, 1.0, 0)
    hits[:8] = np.maximum(hits[:8], 0.2 * (error[:8] <= 0.005 * (upper - lower)))
    hits[0] = np.maximum(hits[0], 0.2 * (error[0] <= 0.1 * size * dwarfs))
    filled, outside = ~np.isnan(suspects + low), (suspects < low) | (suspects > high)
    evidence = np.where(2 * outside.sum(axis=1) > filled.sum(axis=1), -2, -np.inf)
    for i in np.flatnonzero(2 * hits.any(axis=0).sum(axis=1) >= filled.sum(axis=1).clip(1)):
        distance, width = np.abs(sample - suspects[i]), np.fmax(error[:, i], rounding[i])
        ties, near, k = distance <= rounding[i], np.sort(distance, 0), int(np.sqrt(len(sample)))
        matches = np.maximum(ties.sum(axis=0), near[0] <= width)
        matches = np.maximum(matches, k * width / np.fmax(near[k], rounding[i]))
        chance = matches / np.isfinite(near).sum(axis=0)
        # Common values, and those that one row has together, may go together: they count once.
        joint = (np.fmin.reduce(chance) > 0.05) | ties[ties.sum(axis=1).argmax()]
        # In a sorted or trending column, the next row is likely to lie near the last.
        chance = np.fmax(chance, 0.1 * width / np.abs(suspects[i] - rows[-1])).clip(max=1)
        same = np.nan_to_num(hits[:, i] / np.where(joint, 1, chance))
        unexplained = np.where(outside[i] | dwarfs[i].any(), 0.05, 1e-4)
        ratios = (0.8 * same + 0.15 * same.mean(axis=0) + unexplained)[:, filled[i]]
        # Columns are correlated, so their matches count as three at most.
        ratio = np.minimum(ratios, ratios ** (3 / max(filled[i].sum(), 3))).prod(axis=1).mean()
        ratio *= len(ties) / max(ties[:, joint].all(axis=1).sum(), 1)
        evidence[i] = max(evidence[i], np.log(ratio))
    return evidence


@dataclass(frozen=True)
class Extent:
    """The range of a column apart from numbers that could be codes, and those numbers."""

    low: float
    high: float
    suspects: frozenset[float]

    @classmethod
    def of(cls, column: np.ndarray, dates: bool = False, search: bool = True) -> Extent:
        """Without ``search``, no number is taken for a code."""
        codes, values = (DATE_CODES, np.floor(column)) if dates else (_CODES, column)
        suspect = (codes[np.searchsorted(codes[:-1], values)] == values) & search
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
        """The suspects that lie further from the other values than those do from each other.

        A date such as 1900-01-01 is seldom real, and so need be only a fifth as far.
        """
        width = self.high - self.low
        if not width > 0:
            return []
        return sorted(
            value
            for value in self.suspects
            if max(self.low - value, value - self.high) > width / (5 if value in DATE_CODES else 1)
            or (value <= -99 and self.low >= 0)
        )

    def range(self) -> list[float] | None:
        """The least and greatest value that is no code."""
        ends = [self.low, self.high] * (self.low <= self.high)
        values = [*ends, *self.suspects.difference(self.codes())]
        return [min(values), max(values)] if values else None


def fault(name: Hashable, column: np.ndarray, factor: bool, rows: Rows, role: str) -> str | None:
    """What a column is, if it is no predictor. ``name`` is None for a column of an array."""
    sites, present = len(np.unique(rows.site)), ~np.isnan(column)
    column, target, site = column[present], rows.target[present], rows.site[present]
    distinct = np.unique(column)
    if len(column) < _LEAST_ROWS or len(distinct) < 2:
        return None
    if _copies(column[~np.isnan(target)], target[~np.isnan(target)]):
        return "a copy of the target"
    whole = (distinct == distinct.round()).all()
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", str(name or "")).lower().strip()
    called_so = bool(_IDENTIFIER.search(words))
    consecutive = distinct[-1] - distinct[0] < 1.1 * len(distinct)
    if whole and len(distinct) == sites <= len(column) / 2 and _one_to_one(column, site):
        if factor or called_so or sites <= 5 or (consecutive and not _TIME.search(words)):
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


def identifier(
    name: str, levels: list[str], codes: np.ndarray, site: np.ndarray, declared: bool
) -> str | None:
    """What a factor is, if its levels are individuals. ``codes`` are each row's level, or NaN.

    That takes two signs among the column's name, serial numbers, few rows for each level, and one
    site for each. If the user has ``declared`` the categories, the name must be one of the two.
    """
    known = ~np.isnan(codes)
    sizes = np.bincount(codes[known].astype(int), minlength=1)
    named = bool(_PERSON.fullmatch(re.sub(r"[\W_]", "", name.lower())))
    if len(levels) < FEWEST_ROWS * (1 if named or sizes.max() == 1 else 2):
        return None
    pairs = len(np.unique(codes[known] + 1j * site[known]))
    serial = all(re.search(r"\d" if named else r"[^\W\d].*\d{3}", level) for level in levels)
    rare = bool(sizes[sizes < FEWEST_ROWS].sum() > sizes.sum() / 2)
    nested = len(np.unique(site)) < pairs <= 1.1 * len(levels)
    if sum([named, serial, rare, nested]) < 2 or (declared and not named):
        return None
    return INDIVIDUALS if pairs < sizes.sum() - 1 else "an identifier"
