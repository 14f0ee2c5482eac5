"""How each column of a table was read, so that a user can catch a misreading."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from bayes_transfer.data import columns
from bayes_transfer.data.columns import Schema, Written
from bayes_transfer.data.table_files.reading import TableFile

_LEVELS_SHOWN, _LONGEST_NAME = 5, 24


def describe(
    file: TableFile,
    table: pd.DataFrame,
    roles: Mapping[str, str | None],
    schema: Schema | None = None,
    new: bool = False,
) -> str:
    """A line for the file and one for each of its columns.

    ``table`` has the columns that were read, ``roles`` names those that are no predictors, and
    ``new`` says that it is a table to predict.
    """
    role = {name: word for word, name in roles.items()}
    details = dict(zip(map(str, schema.names), schema.details, strict=True)) if schema else {}
    read = {str(name): column for name, column in table.items()}
    written = table.attrs.get("written", {})
    encoding = f", in the encoding {file.encoding}" if file.encoding else ""
    lines = ["", f"Read {len(table):,} row(s) of {file.path}{encoding}:"]
    names = [name for name in file.cells.columns if name]
    width = min(max(map(len, names)), _LONGEST_NAME)
    for name in names:
        facts = details.get(name, {})
        if "left_out" in facts:
            text = f"left out: {facts['left_out']}"
        elif name in read:
            text = _kind(read[name], written.get(name, {}), facts.get("codes", []))
            text = f"{role[name]}: {text}" if name in role else text
        elif name in role:
            text = role[name]
        else:
            text = "left out: no predictor of the fit" if new else "left out: ignored"
        lines.append(f"  {name:<{width}}  {text}".replace("\n", " "))
    return "\n".join(lines)


def _kind(column: pd.Series, written: Written, codes: list[float]) -> str:
    """The column's type, its levels or range, and its number of missing values."""
    if columns.is_factor(column) or column.dtype.kind == "b":
        positions, levels = columns.factorize(column)
        shown = [name[:_LONGEST_NAME] for name in columns.sort_labels(levels)[:_LEVELS_SHOWN]]
        shown += ["..."] * (len(levels) > _LEVELS_SHOWN)
        parts, missing = [f"factor of {len(levels):,} level(s) ({', '.join(shown)})"], positions < 0
    else:
        values = columns.numbers(column, f"The column {column.name!r}")
        missing, dates = np.isnan(values) | np.isin(values, codes), columns.is_dates(column)
        order = {True: ["day first"], False: ["month first"], None: []}[written.get("day_first")]
        parts = ["date", *order] if dates else _number(written)
        if not missing.all():
            ends = values[~missing].min(), values[~missing].max()
            low, high = (np.datetime64(int(x // 1), "D") if dates else f"{x:g}" for x in ends)
            parts.append(f"{low} to {high}")
    return ", ".join(parts + [f"{missing.sum():,} missing"] * bool(missing.any()))


def _number(written: Written) -> list[str]:
    unit = written.get("unit")
    parts = ["number" + f" in {unit}" * bool(unit) + ", as a fraction" * (unit == "%")]
    if forms := written.get("forms"):
        shown = [written["clock"] or form if form == "h:mm" else form for form in forms]
        parts.append(f"written as {' and '.join(shown)}")
    if written.get("decimal") == "," and not written.get("whole"):
        parts.append("decimal comma")
    return parts + ["thousands separators"] * bool(written.get("thousands"))
