"""The codes for missing values that a user names. They are kept as text, which suits JSON."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from datetime import date
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayes_transfer.data import columns
from bayes_transfer.data.tables.partitions import Part, Partition, change_parts, map_parts

type Code = str | float | date | None
# The parameter ``missing_values``: one code, several, or those of each column.
type MissingValues = Code | Iterable[Code] | Mapping[Hashable, Code | Iterable[Code]]
type Codes = Mapping[Any, Sequence[str]]


def named_codes(
    given: MissingValues, names: Sequence[Hashable], y: object
) -> tuple[Codes, list[str]]:
    """``missing_values`` as the codes of each predictor in ``names``, and those of the target."""
    if not isinstance(given, Mapping):
        codes = _as_text(given)
        return dict.fromkeys(names if codes else (), codes), codes
    own = {str(name): name for name in names}
    called = [y if isinstance(y, str) else getattr(y, "name", None), "y"]
    target = [str(name) for name in called if name is not None and str(name) not in own]
    by_name = {str(name): _as_text(codes) for name, codes in given.items()}
    if unknown := [name for name in by_name if name not in own and name not in target]:
        raise ValueError(
            f"Missing values are named for {unknown[:10]}, but the target and the predictors are "
            f"{[*target[:1], *own][:30]}. Check the spelling."
        )
    return (
        {own[name]: codes for name, codes in by_name.items() if name in own},
        [code for name, codes in by_name.items() if name in target for code in codes],
    )


def blank_parts(
    parts: Sequence[Partition], example: pd.DataFrame, codes: Codes, target: Sequence[str]
) -> tuple[list[Partition], pd.DataFrame]:
    """The partitions and the ``example`` of their dtypes, with gaps for the codes."""
    numeric = _numeric(map_parts(lambda part: _words(part.X, codes), parts))

    def blanked(part: Part) -> Part:
        return Part(blank(part.X, codes, numeric), columns.without(part.y, target), part.site)

    parts = change_parts(blanked, parts)
    return parts, parts[0].X if isinstance(parts[0], Part) else blank(example, codes, numeric)


def blank(
    X: pd.DataFrame, codes: Codes, numeric: Collection[Hashable] | None = None
) -> pd.DataFrame:
    """``X`` with gaps for the codes. A column whose only words were codes becomes ``numeric``."""
    numeric = _numeric([_words(X, codes)]) if numeric is None else numeric
    X = X.copy(deep=False)
    for name in X.columns.intersection(list(codes)):
        if (column := columns.without(given := X[name], codes[name])) is not given:
            X[name] = column
        if name in numeric:
            X[name] = columns.numbers(column, f"The column {name!r}")
    return X


def _as_text(given: object) -> list[str]:
    codes = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if wrong := [x for x in codes if x is not None and not isinstance(x, str | Real | date)]:
        raise TypeError(
            f"missing_values holds {wrong[0]!r}. Pass a number, a text or a list of them, or a "
            "dict of those by column."
        )
    return [columns.label(code) for code in codes if not pd.isna(code)]


def _words(X: pd.DataFrame, codes: Codes) -> dict[Hashable, np.ndarray]:
    """Whether each column of text holds words, with its codes and without. 007 is a word."""
    found = {}
    for name in X.columns.intersection(list(codes)):
        if columns.is_factor(X[name]) and X[name].dtype != "category":
            text = pd.Series(columns.factorize(X[name])[1], dtype="str")
            words = text[pd.to_numeric(text, errors="coerce").isna() | text.str.match(r"0\d")]
            found[name] = np.array([len(words), columns.without(words, codes[name]).count()], bool)
    return found


def _numeric(words: Sequence[Mapping[Hashable, np.ndarray]]) -> set[Hashable]:
    before, after = ({name for piece in words for name in piece if piece[name][k]} for k in (0, 1))
    return before - after
