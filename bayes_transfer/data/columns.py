"""The columns of a table of predictors: which are numbers, which are factors, and their values."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, TypedDict, TypeGuard

import numpy as np
import pandas as pd
from scipy import sparse

from bayes_transfer.runtime.notices import warn
from bayes_transfer.runtime.types import TableLike

if TYPE_CHECKING:
    import dask.dataframe as dd

MAX_PREDICTORS = 20_000
MAX_LEVELS = 200
# The usual threshold of disclosure control: a shared statistic must rest on this many rows.
FEWEST_ROWS = 5
# Text with more distinct numbers than the days of a month is a measurement, and not codes.
_MAX_CODES = 31
_NUMBERS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}


class ExtrapolationWarning(UserWarning):
    """Rows to predict hold values far outside the range of the training rows."""


class SuspectDataWarning(UserWarning):
    """Rows, values or columns that cannot be data were left out of a fit."""


class Written(TypedDict, total=False):
    """How a column's cells were written in a file, so that a second file can be read alike."""

    decimal: str | None
    thousands: bool  # Whether they had thousands separators.
    whole: bool  # Whether they had no mark at all.
    unit: str
    forms: list[str]  # The forms of times that occurred: "h:mm" or "h:mm:ss".
    clock: str | None  # The user's word on whether times of two parts are h:mm or mm:ss.
    day_first: bool


@dataclass(frozen=True)
class Schema:
    """The predictors' names and each factor's levels (None for numbers).

    Attributes
    ----------
    named : whether the names came with the table, so that later ones are matched by them
    details : for each predictor, those of the following that apply, as plain JSON. ``range`` is
        its least and greatest value in training, perhaps ``rounded``; ``codes`` are numbers that
        were found to mean "missing", and ``missing`` the codes that the user named; ``dates`` says
        whether it held dates; ``left_out`` says why it is no predictor; ``written`` says how its
        cells were written in a file; and ``added`` are levels that only an adapted fit's site has.
    """

    names: list[Any]
    levels: list[list[str] | None]
    named: bool
    details: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.details:
            object.__setattr__(self, "details", [{} for _ in self.names])

    @classmethod
    def of(cls, X: pd.DataFrame, levels: Mapping[Hashable, Collection[str]], named: bool) -> Schema:
        """The schema of ``X``, whose factors have the given ``levels``."""
        ordered: list[list[str] | None] = []
        details, written = [], X.attrs.get("written", {})
        for name, column in X.items():
            if name in levels:
                _check_levels(name, levels[name], isinstance(column.dtype, pd.CategoricalDtype))
                ordered.append(distinct(levels[name], f"The column {name!r}", column.dtype))
            else:
                ordered.append(None)
            facts = {"dates": is_dates(column)} if name not in levels else {}
            details.append(facts | ({"written": written[name]} if name in written else {}))
        return cls(X.columns.tolist(), ordered, named, details)

    def with_details(self, details: Mapping[Any, dict[str, Any]]) -> Schema:
        """This schema with more ``details``, which are given by the predictor's name."""
        pairs = zip(self.names, self.details, strict=True)
        return replace(self, details=[own | details.get(name, {}) for name, own in pairs])

    def leaving_out(self, faults: Mapping[Hashable, str]) -> Schema:
        """This schema with the columns in ``faults`` marked `left_out`, and their levels erased."""
        levels, details = list(self.levels), list(self.details)
        for j, name in enumerate(self.names):
            if name in faults:
                levels[j], details[j] = None, {"left_out": faults[name]}
        return replace(self, levels=levels, details=details)

    @property
    def left_out(self) -> dict[Hashable, str]:
        """The columns that are not used as predictors, each with the reason."""
        pairs = zip(self.names, self.details, strict=True)
        return {name: facts["left_out"] for name, facts in pairs if "left_out" in facts}

    def select(self, positions: Iterable[int]) -> Schema:
        """The schema of some of the predictors."""
        chosen = list(positions)
        names, levels = [self.names[j] for j in chosen], [self.levels[j] for j in chosen]
        return replace(self, names=names, levels=levels, details=[self.details[j] for j in chosen])

    def match(self, X: TableLike, estimator: str) -> pd.DataFrame:
        """A new table under this schema's names: by name if both have names, else by position.

        One warning names the values that lie far outside the training range.
        """
        frame = self._renamed(X, estimator)
        if far := self._far(frame):
            named = [
                f"{name!r} is {_shown(frame[name].iloc[rows.argmax()])} in row "
                f"{frame.index[rows.argmax()]} ({self._seen(name)})"
                for name, rows in list(far.items())[:5]
            ]
            warn(
                f"{np.any([*far.values()], axis=0).sum():,} row(s) lie far outside the range of "
                f"the training rows: {'; '.join(named)}. Their predictions are extrapolations, and "
                "their intervals may not hold. Check the units and look for typing errors.",
                ExtrapolationWarning,
            )
        return frame

    def out_of_range(self, X: TableLike) -> np.ndarray:
        """Whether each row has a number outside its training range by over half that range."""
        frame = self._renamed(X, "the fit")
        return np.any([np.zeros(len(frame), bool), *self._far(frame).values()], axis=0)

    def _far(self, frame: pd.DataFrame) -> dict[Hashable, np.ndarray]:
        """For each predictor that has any, a mask of the rows that are `out_of_range`."""
        far = {}
        for name, facts in zip(self.names, self.details, strict=True):
            low, high = facts.get("range") or (0, 0)
            if low < high and "left_out" not in facts:
                values = _measured(frame[name], facts)
                for first, last in facts.get("far", ()):
                    values = np.where((first <= values) & (values <= last), np.nan, values)
                if (rows := np.maximum(low - values, values - high) > (high - low) / 2).any():
                    far[name] = rows
        return far

    def _seen(self, name: Hashable) -> str:
        facts = self.details[self.names.index(name)]
        low, high = (
            np.datetime64(int(end), "D") if facts.get("dates") else f"{end:g}"
            for end in facts["range"]
        )
        return f"seen: about {low} to {high}"

    def _renamed(self, X: TableLike, estimator: str) -> pd.DataFrame:
        frame, named = as_frame(X)
        if named and self.named:
            if unneeded := [name for name in self.left_out if name not in frame.columns]:
                frame = frame.reindex(columns=[*frame.columns, *unneeded])
            if missing := [name for name in self.names if name not in frame.columns]:
                raise ValueError(
                    f"X lacks the columns {missing[:10]}, which were there in fit; it has "
                    f"{frame.columns[:20].tolist()}. Pass the same columns, in any order. One "
                    "that was not measured may be filled with NaN."
                )
            return frame
        if frame.shape[1] != len(self.names):
            raise ValueError(
                f"X has {frame.shape[1]} features, but {estimator} is expecting "
                f"{len(self.names)} features as input. Pass the same columns as in fit."
            )
        return frame.set_axis(self.names, axis="columns")

    def values(self, X: pd.DataFrame) -> np.ndarray:
        """``X`` as floats (row x predictor), with NaN for a missing value.

        A factor is coded by the position of its level. A column that is `left_out` is all zeros,
        so that no model can use it.
        """
        values = np.zeros((len(X), len(self.names)), order="F")
        for j, (name, levels) in enumerate(zip(self.names, self.levels, strict=True)):
            column, facts = X[name], self.details[j]
            if "left_out" in facts:
                continue
            if levels is None:
                values[:, j] = _measured(column, facts)
                continue
            levels = levels + facts.get("added", [])
            values[:, j], unseen = positions(without(column, facts.get("missing", ())), levels)
            if unseen:
                warn(
                    f"The column {name!r} holds {unseen[:10]}, which did not occur in fit. They "
                    f"are treated as missing. The known levels are {levels[:20]}."
                )
        return values


def _shown(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _measured(column: pd.Series, facts: dict[str, Any]) -> np.ndarray:
    """A numeric predictor's values, with NaN for codes. It holds dates only if it did in fit."""
    subject, column = f"The column {column.name!r}", without(column, facts.get("missing", ()))
    if "dates" in facts and facts["dates"] != is_dates(column) and column.notna().any():
        raise ValueError(
            f"{subject} held {'dates' if facts['dates'] else 'numbers'} in fit, but now holds "
            f"values such as {column.dropna().tolist()[0]!r}. Convert it with "
            f"{'pd.to_datetime' if facts['dates'] else 'pd.to_numeric'}."
        )
    values = numbers(column, subject)
    return np.where(np.isin(values, facts["codes"]), np.nan, values) if "codes" in facts else values


def without(column: pd.Series, codes: Sequence[str]) -> pd.Series:
    """``column`` with NaN for its missing-value ``codes``, matched as text, number or day."""
    if not codes:
        return column
    numeric = _floats(codes)
    numeric = numeric[~np.isnan(numeric)]
    if column.dtype.kind in "iuf":
        values = column.to_numpy(
            f"f{column.dtype.itemsize}" if column.dtype.kind == "f" else float, na_value=np.nan
        )
        with np.errstate(over="ignore"):
            coded = np.isin(values, numeric.astype(values.dtype))
    else:
        places, labels = factorize(column)
        days = {code.removesuffix(" 00:00:00") for code in codes} if is_dates(column) else ()
        known = np.array([name in codes or name[:10] in days for name in labels], bool)
        coded = np.append(known | np.isin(_floats(labels), numeric), True)[places]
    if not coded.any():
        return column
    # Whole numbers stay whole, since they may be classes.
    return (column.convert_dtypes() if column.dtype.kind in "biu" else column).mask(coded)


def _floats(text: Sequence[str]) -> np.ndarray:
    return pd.to_numeric(np.array(text, object), errors="coerce").astype(float)


def as_frame(X: TableLike) -> tuple[pd.DataFrame, bool]:
    """``X`` as a DataFrame, and whether its columns have names. An array's become x0, x1, ..."""
    if sparse.issparse(X):
        raise TypeError("Sparse predictors are not supported. Convert them with X.toarray().")
    if is_dask(X):
        X = X.compute()
    elif not isinstance(X, pd.DataFrame) and hasattr(X, "to_pandas"):  # xarray, Polars and Arrow.
        X = X.to_pandas()
    if not isinstance(X, pd.DataFrame):
        values = np.asarray(X, dtype=object if isinstance(X, list | tuple) else None)
        if values.ndim != 2:
            raise ValueError(
                f"X must be a 2-D table of rows by predictors; got shape {values.shape}. Reshape "
                "your data with X.reshape(-1, 1) for one predictor, or X.to_frame() for a Series."
            )
        frame = pd.DataFrame(values, columns=[f"x{j}" for j in range(values.shape[1])])
        return frame, False
    check_distinct(X.columns)
    if not all(isinstance(name, str | int) for name in X.columns.tolist()):
        X = X.set_axis([str(name) for name in X.columns], axis="columns")
    return X, not X.columns.equals(pd.RangeIndex(X.shape[1]))


def check_distinct(names: pd.Index) -> None:
    """Refuse columns that share a name."""
    if repeated := names[names.duplicated()].unique().tolist():
        raise ValueError(f"The column names {repeated[:10]} occur twice. Rename them.")


def is_dask(table: object) -> TypeGuard[dd.DataFrame | dd.Series]:
    """Whether ``table`` is a Dask DataFrame or Series."""
    return hasattr(type(table), "map_partitions")


def is_factor(column: pd.Series) -> bool:
    """Whether a column holds categories: it is categorical, or text."""
    if column.dtype == object:
        dated = {"date", "datetime"}
        return not len(column) or pd.api.types.infer_dtype(column) not in _NUMBERS | dated
    return column.dtype.kind not in "biufcmM"


def is_dates(column: pd.Series) -> bool:
    """Whether a column holds dates or moments."""
    if column.dtype == object:
        return pd.api.types.infer_dtype(column) in ("date", "datetime")
    return column.dtype.kind == "M"


def numbers(column: pd.Series, subject: str) -> np.ndarray:
    """A column as floats, with NaN for gaps. Dates and durations are counted in days."""
    if column.dtype == object and is_dates(column):
        column = pd.to_datetime(column, utc=True)
    if column.dtype.kind == "c":
        raise ValueError(f"Complex data not supported. {subject} must hold real numbers.")
    if column.dtype.kind == "M":
        column = pd.to_datetime(column, utc=True) - pd.Timestamp(0, unit="s", tz="UTC")
    if column.dtype.kind == "m":
        column = column / pd.Timedelta(days=1)
    if column.dtype.kind not in "biuf":
        converted = pd.to_numeric(column.astype(object), errors="coerce")
        if (text := (converted.isna() & column.notna()).to_numpy()).any():
            row = text.argmax()
            raise ValueError(
                f"{subject} must be numeric, but row {column.index[row]} holds "
                f"{column.iloc[row]!r}. Use numbers, with NaN or an empty cell for a missing one."
            )
        column = converted
    values = column.to_numpy(dtype=float, na_value=np.nan)
    if (infinite := np.abs(values) > 1e150).any():
        raise ValueError(
            f"{subject} is infinite, or too large to square, in row "
            f"{column.index[infinite.argmax()]}. Correct it, or make it NaN if it is unknown."
        )
    return values


def label(value: object) -> str:
    """The text by which a category is matched: 7, 7.0 and "7" are one."""
    if isinstance(value, Real) and not isinstance(value, bool) and float(value).is_integer():
        return str(int(value))  # type: ignore[call-overload]
    return unicodedata.normalize("NFC", str(value)).replace("\u00a0", " ").strip()


def factorize(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's position among the labels that occur (-1 if missing), and those labels."""
    codes, found = pd.factorize(column)
    merged, labels = pd.factorize(np.array([label(value) or None for value in found], object))
    return np.append(merged, -1)[codes], list(labels)


def positions(column: pd.Series, levels: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Each row's position among ``levels``, NaN if it has none, and the labels not among them.

    A label also matches a level that differs only in capitals, spaces or leading zeros, provided
    that there is exactly one such level.
    """
    codes, labels = factorize(column)
    known = {level: float(i) for i, level in enumerate(levels)}
    if any(name not in known for name in labels):
        spellings = _spellings(levels, _unpadded).items()
        spelt = {key: known[same[0]] for key, same in spellings if len(same) == 1}
        known = {name: known.get(name, spelt.get(_unpadded(name), np.nan)) for name in labels}
    places = np.array([*(known[name] for name in labels), np.nan])
    return places[codes], [name for name in labels if np.isnan(known[name])]


def distinct(labels: Iterable[str], subject: str, dtype: object = None) -> list[str]:
    """The sites, classes or levels that ``labels`` name, in order.

    Spellings that differ only in capitals or spaces are one, unless ``dtype`` declares them as
    categories or they are codes of one or two letters, such as the genotypes AA and Aa. The order
    is that of an ordered ``dtype``, and otherwise that of `sort_labels`.
    """
    names = sort_labels(set(labels))
    if isinstance(dtype, pd.CategoricalDtype):
        declared = dict.fromkeys(map(label, dtype.categories)) if dtype.ordered else {}
        return [name for name in declared if name in names] + [
            name for name in names if name not in declared
        ]
    spellings = _spellings(names).values()
    if merged := [same for same in spellings if len(same) > 1]:
        warn(
            f"{subject} has the spellings {', '.join(map(str, merged[:5]))}, which are read as "
            "one. If they differ in meaning, rename them or make the column a pandas Categorical."
        )
    short = pd.Series([same[0] for same in spellings], dtype=object)
    if len(alike := short[short.str.casefold().duplicated(keep=False)]):
        warn(
            f"{subject} has the labels {alike[:10].tolist()}, which count as different. Spell them "
            "alike if they are the same, or make the column a pandas Categorical if they are not."
        )
    return sort_labels(min(same, key=lambda x: (len(x), x.isupper(), x)) for same in spellings)


def _spelling(name: str) -> str:
    """The key under which spellings of one name agree. Codes of two letters keep their capitals."""
    name = " ".join(unicodedata.normalize("NFKC", name).split())
    name = re.sub(r"^(-?\d+)\.0$|^(\D{3,})\.$", r"\1\2", name)
    return name.casefold() if len(name) > 2 or name.casefold() == "no" else name


def _unpadded(name: str) -> str:
    """`_spelling` without leading zeros, which spreadsheets drop from codes such as 02134."""
    return re.sub(r"^0+(?=\d+$)", "", _spelling(name))


def _spellings(names: Iterable[str], key: Callable[[str], str] = _spelling) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in names:
        found.setdefault(key(name), []).append(name)
    return found


def encode(column: pd.Series, subject: str) -> tuple[np.ndarray, list[str]]:
    """Each row's position among the column's `distinct` labels (-1 if missing), and the labels."""
    names = distinct(factorize(column)[1], subject, column.dtype)
    return np.nan_to_num(positions(column, names)[0], nan=-1).astype(int), names


def sort_labels(labels: Iterable[str]) -> list[str]:
    """In numerical order if they are all numbers, else alphabetically."""
    ordered = sorted(labels)
    try:
        return sorted(ordered, key=float)
    except ValueError:
        return ordered


def as_categorical(column: pd.Series) -> pd.Series:
    """As ``astype("category")``, but text is in the order of `sort_labels`: 2 comes before 10."""
    if column.dtype == "str":
        return column.astype(pd.CategoricalDtype(sort_labels(column.dropna().unique())))
    return column.astype("category")


def holds_numbers(levels: Collection[str]) -> bool:
    """Whether a column of text with these ``levels`` is a measurement."""
    numeric = _is_number(pd.Series([*levels], dtype=object))
    padded = any(re.fullmatch(r"0\d+", level) for level in levels)
    return bool(numeric.sum() > _MAX_CODES and numeric.mean() > 0.5 and not padded)


def _is_number(text: pd.Series) -> pd.Series:
    return pd.to_numeric(text.str.replace(",", "."), errors="coerce").notna()


def _check_levels(name: Hashable, levels: Collection[str], declared: bool) -> None:
    if not declared and holds_numbers(levels):
        numeric = _is_number(text := pd.Series(sorted(levels), dtype=object))
        examples = (text if numeric.all() else text[~numeric])[:3].tolist()
        raise ValueError(
            f"The column {name!r} holds numbers stored as text, with entries such as {examples}. "
            "Convert it with pd.to_numeric, or with astype('category') if they are codes."
        )
    if len(levels) > MAX_LEVELS:
        raise ValueError(
            f"The column {name!r} has more than {MAX_LEVELS} categories, the limit. Leave it out "
            "if it is an identifier, or merge its rare categories."
        )
