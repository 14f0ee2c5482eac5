"""Screen a table before a fit: name what cannot be data, and leave it out."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_transfer.data import columns
from bayes_transfer.data.columns import Schema, SuspectDataWarning
from bayes_transfer.data.tables import screening
from bayes_transfer.data.tables.partitions import Part, Partition, Rows, change_parts, map_parts
from bayes_transfer.runtime.notices import warn

# The site of a row of statistics. It keeps its place in the partition, but in no real site.
SUMMARY = "\0summary"
# The most numbers that are fetched from Dask's workers to check the foot of a table.
_MOST_GATHERED = 20_000_000
_warn = partial(warn, category=SuspectDataWarning)


@dataclass(frozen=True)
class _Findings:
    """Of one partition. It ``ends_apart`` if its last row has no site, or one of its own."""

    ends_apart: bool
    summaries: np.ndarray
    described: list[str]
    extents: dict[Hashable, screening.Extent]
    target: screening.Extent


class RowScreen(NamedTuple):
    """The columns that are ``factors``, and the options of `SiteTable.read`."""

    factors: list[Hashable]
    categorical: bool = False
    keep_unlabelled: bool = True
    screen: bool = True
    predictor_codes: bool = True


def leave_out_rows(
    parts: Sequence[Partition], options: RowScreen
) -> tuple[list[Partition], dict[Hashable, dict[str, Any]]]:
    """The partitions without rows of statistics and coded targets, and the `Schema.details`."""
    findings = map_parts(inspect := partial(_inspect, options), parts)
    starts = np.cumsum([0, *(len(found.summaries) for found in findings)])
    size = starts[-1] * (len(findings[0].extents) + 1)
    if options.screen and len(parts) > 1 and findings[-1].ends_apart and size <= _MOST_GATHERED:
        pieces = map_parts(partial(_numbers, options), parts)
        values, sites = zip(*pieces, strict=True)
        rows = screening.summary_rows(np.vstack(values), columns.factorize(pd.concat(sites))[0])
        findings = map_parts(inspect, parts, [rows - start for start in starts[:-1]])
    if described := [text for found in findings for text in found.described]:
        _warn(
            f"{len(described):,} row(s) hold statistics of other rows, such as their sums or "
            f"means, and are left out: {', '.join(described[:10])}."
        )
    details: dict[Hashable, dict[str, Any]] = {}
    for name in findings[0].extents:
        extent = reduce(add, (found.extents[name] for found in findings))
        details[name] = {"range": extent.range()}
        if codes := extent.codes():
            details[name]["codes"] = codes
            _warn_of_codes(f"The column {name!r}", codes)
    if codes := reduce(add, (found.target for found in findings)).codes():
        _warn_of_codes("The target", codes)
    if not (described or codes):
        return list(parts), details
    summaries = [found.summaries for found in findings]
    return change_parts(partial(_clean, codes=codes), parts, summaries), details


def plausible(table: pd.DataFrame, site: np.ndarray | None = None) -> pd.DataFrame:
    """A table of numbers without its rows of statistics, and with NaN for codes.

    ``site`` has a label for each row, by which subtotals are found too. ``attrs["codes"]`` lists
    the codes of each column that has some.
    """
    labels = pd.Series(0 if site is None else site, table.index)
    whole = Part(table, pd.Series(np.nan, table.index), labels)
    (part,), details = leave_out_rows([whole], RowScreen(factors=[]))
    codes = {name: facts["codes"] for name, facts in details.items() if "codes" in facts}
    table = table.mask(table.isin(codes)) if codes else table
    table = table[np.ones(len(table), bool) if part is whole else part.site != SUMMARY]
    table.attrs["codes"] = codes
    return table


def leave_out_columns(
    schema: Schema, rows: Rows, role: str, declared: Collection[Hashable]
) -> Schema:
    """``schema``, with the columns marked that a sample of the rows shows to be no predictors.

    The ``declared`` columns are pandas Categoricals.
    """
    faults = schema.left_out
    described = zip(schema.names, schema.levels, schema.details, rows.values.T, strict=True)
    for name, levels, facts, column in described:
        called = name if schema.named and not facts.get("dates") else None
        fault = screening.fault(called, column, levels is not None, rows, role)
        if levels and not fault:
            fault = screening.identifier(str(name), levels, column, rows.site, name in declared)
        if fault:
            faults[name] = fault
    if not faults:
        return schema
    found = "; ".join(f"{name!r} looks like {fault}" for name, fault in faults.items())
    if len(faults) == len(schema.names):
        raise ValueError(f"No column can serve as a predictor: {found}. Add measurements.")
    _warn(f"{len(faults)} column(s) are left out of the fit: {found}.")
    return schema.leaving_out(faults)


def _numbers(options: RowScreen, part: Part) -> tuple[np.ndarray, pd.Series]:
    """The numeric columns with the target as the last, and the sites."""
    names = [name for name in part.X.columns if name not in options.factors]
    values = np.full((len(part.X), len(names) + 1), np.nan, order="F")
    for j, name in enumerate(names):
        values[:, j] = columns.numbers(part.X[name], f"The column {name!r}")
    if not options.categorical or part.y.dtype.kind in "biuf":
        values[:, -1] = columns.numbers(part.y, "The target")
    return values, part.site


def _inspect(options: RowScreen, part: Part, known: Collection[int] = ()) -> _Findings:
    factors, categorical, keep_unlabelled, screen, predictor_codes = options
    names = [name for name in part.X.columns if name not in factors]
    values, (site, labels) = _numbers(options, part)[0], columns.factorize(part.site)
    found = [*known, *screening.summary_rows(values, site)] if screen else []
    summary = np.isin(np.arange(len(values)), found)
    described = [
        f"row {part.X.index[row]}"
        + (f" ({labels[site[row]]!r})" if site[row] >= 0 and len(labels) > 1 else "")
        for row in np.flatnonzero(summary)
    ]
    used = (part.y.notna().to_numpy() | keep_unlabelled) & ~summary
    extents = {}
    for name, column in zip(names, values.T, strict=False):
        dates = columns.is_dates(part.X[name])
        search = screen and (dates or predictor_codes)
        extents[name] = screening.Extent.of(column[used], dates, search)
    target = screening.Extent.of(values[used & (not categorical), -1], search=screen)
    apart = (site[-1:] < 0).any() or np.isin(site, site[-1:]).sum() == 1
    return _Findings(bool(apart), summary, described, extents, target)


def _clean(part: Part, summary: np.ndarray, codes: list[float]) -> Part:
    coded = np.isin(columns.numbers(part.y, "The target"), codes) if codes else False
    y = part.y.astype(object) if part.y.dtype.kind in "biu" else part.y
    site = pd.Series(np.where(summary, SUMMARY, part.site.to_numpy(object)), y.index, object)
    return Part(part.X, y.mask(summary | coded), site)


def _warn_of_codes(subject: str, codes: list[float]) -> None:
    shown = (
        str(np.datetime64(int(x // 1), "D")) if x // 1 in screening.DATE_CODES else f"{x:.10g}"
        for x in codes
    )
    _warn(
        f"{subject} holds {', '.join(shown)}, far from its other values. That looks like a code "
        "for a missing value, and is treated as one."
    )
