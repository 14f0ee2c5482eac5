"""Checks on arguments, feature tables, numeric samples and labels."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sized
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse
from sklearn.utils.validation import column_or_1d

from bayes_transfer.data.columns import check_distinct, encode, label
from bayes_transfer.data.columns import positions as level_positions
from bayes_transfer.data.pairing import paired
from bayes_transfer.data.texts import Gaps
from bayes_transfer.runtime.types import ColumnLike, Seed, TableLike


@dataclass(frozen=True)
class FeatureTable:
    """Finite numbers (sample x feature), with the names that came with them.

    ``index`` is None unless the rows had names, by which labels are then paired with them.
    ``gaps`` are the empty texts that were left out, if there were any.
    """

    values: np.ndarray
    samples: np.ndarray
    columns: np.ndarray | None
    index: pd.Index | None = None
    gaps: Gaps | None = None

    def __len__(self) -> int:
        return len(self.values)

    def spread[T](self, result: T) -> T:
        """A result for these rows, as one for all the samples that were given."""
        return self.gaps.spread(result) if self.gaps else result


def positive_integer(name: str, value: object, least: int = 1) -> int:
    """``value`` as an int of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}; got {value!r}.")
    return int(value)


def positive_number(name: str, value: object) -> float:
    """``value`` as a finite float above 0."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < np.inf:
        raise ValueError(f"{name} must be a positive number; got {value!r}.")
    return float(value)


def within(name: str, value: object, low: float, high: float = np.inf) -> float:
    """``value`` as a finite float from ``low`` to ``high``."""
    if not (isinstance(value, Real) and np.isfinite(float(value)) and low <= float(value) <= high):
        rule = f"lie between {low} and {high}"
        rule = rule if high < np.inf else f"be a finite number of at least {low}"
        raise ValueError(f"{name} must {rule}; got {value!r}.")
    return float(value)


def flag(name: str, value: object) -> bool:
    """``value``, which must be True or False."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False; got {value!r}.")
    return bool(value)


def probability(name: str, value: object) -> float:
    """``value`` as a float strictly between 0 and 1."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must lie between 0 and 1, such as 0.9 for 90%; got {value!r}.")
    return float(value)


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    """``value``, which must be one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def random_generator(random_state: Seed) -> np.random.Generator:
    """A generator for scikit-learn's ``random_state``: None, an int, or a NumPy generator."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31)
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"random_state must be None or a whole number of at least 0; got {random_state!r}."
        ) from error


def read_features(X: TableLike, columns: np.ndarray | None = None) -> FeatureTable:
    """Validate a 2-D table. If it has named columns, they are put in the order of ``columns``."""
    if sparse.issparse(X):
        raise TypeError("Sparse features are not supported. Convert them with X.toarray().")
    samples = names = index = None
    if isinstance(X, xr.DataArray) and X.ndim == 2:
        X = X.transpose("sample", ...) if "sample" in X.dims else X
        samples, index = X[X.dims[0]].to_numpy(), X.indexes.get(X.dims[0])
    elif isinstance(X, pd.DataFrame):
        samples, index = X.index.to_flat_index().to_numpy(), X.index
        if X.shape[1] and all(isinstance(name, str) for name in X.columns):
            X = _match_columns(X, columns)
            names = X.columns.to_numpy(dtype=object)
        if text := [
            name for name, kind in X.dtypes.items() if not pd.api.types.is_numeric_dtype(kind)
        ]:
            raise ValueError(
                f"The columns {text[:10]} are not numeric. Drop them, or encode them as numbers."
            )
        X = X.to_numpy(
            na_value=np.nan, dtype=np.float32 if (X.dtypes == "float32").all() else float
        )
    elif hasattr(X, "detach"):
        X = X.detach().cpu().float()

    values = np.asarray(X)
    if values.dtype.kind == "c":
        raise ValueError("Complex data not supported. Pass real and imaginary parts as columns.")
    if values.dtype not in (np.float32, np.float64):
        values = values.astype(np.float64)
    if values.ndim != 2:
        raise ValueError(
            f"Features must be a 2-D table of samples by features; got shape {values.shape}. "
            "Reshape your data with X.reshape(1, -1) if it is a single sample."
        )
    if values.shape[1] == 0:
        raise ValueError(
            f"Found 0 feature(s) (shape={values.shape}) while a minimum of 1 is required."
        )
    if values.size and not np.isfinite([values.min(), values.max()]).all():
        rows, places = np.nonzero(~np.isfinite(values))
        column = places[0] if names is None else repr(names[places[0]])
        raise ValueError(
            f"The features hold {len(rows)} NaN or infinite values, the first at row {rows[0]}, "
            f"column {column}. Remove or fill those rows."
        )
    samples = np.arange(len(values)) if samples is None else samples
    return FeatureTable(values, samples, names, index)


def read_labels(y: ColumnLike, n_samples: int) -> np.ndarray:
    """Validate one class label per sample."""
    labels = np.asarray(y)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = column_or_1d(labels, warn=True)
    if labels.shape != (n_samples,):
        raise ValueError(
            f"y must hold one label for each of the {n_samples} samples; got shape {labels.shape}."
        )
    # NumPy would turn a NaN in a list of strings into the word "nan".
    as_given = np.asarray(y, dtype=object).reshape(-1)
    if (absent := np.flatnonzero(pd.isna(as_given))).size:
        raise ValueError(
            f"y has no label (NaN or None) in rows {absent[:10].tolist()}. "
            "Label or remove those rows."
        )
    if len({isinstance(value, str) for value in as_given}) > 1:
        raise TypeError("y mixes text and numbers. Convert all labels to one of them.")
    if labels.dtype == object:
        labels = np.array(labels.tolist())
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8")
    if labels.dtype.kind not in "Ubiuf" or labels.ndim != 1:
        raise TypeError(
            f"Unknown label type {labels.dtype}: labels must be text or whole numbers. "
            "Convert them with str."
        )
    if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all():
        raise ValueError(
            "Unknown label type: y holds continuous values, not classes. "
            "Use text or whole numbers as labels."
        )
    return labels


def labels_of(given: Sized, y: object) -> np.ndarray:
    """The labels ``y``, `paired` with the ``given`` images or rows; by default their folders'."""
    if y is not None:
        y = paired(y, given, "y")
    elif (y := getattr(given, "labels", None)) is None:
        raise ValueError(
            "This requires y to be passed, but the target y is None. "
            "Pass one label per sample, or a folder with one subfolder per class."
        )
    labels = read_labels(y, len(given))
    if labels.dtype.kind != "U":
        return labels
    declared = isinstance(getattr(y, "dtype", None), pd.CategoricalDtype)
    codes, names = encode(pd.Series(labels, dtype="category" if declared else object), "y")
    if (blank := np.flatnonzero(codes < 0)).size:
        raise ValueError(f"y is blank in rows {blank[:10].tolist()}. Label or remove those rows.")
    return np.array(names, str)[codes]


def join_labels(known: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Concatenate labels. New ones are spelt like the known classes that they name.

    If a new class is a number among text, or text among numbers, all labels become text.
    """
    classes = np.unique(known)
    positions = class_positions(new, classes)
    if (positions >= 0).all():
        return np.concatenate([known, classes[positions]])
    if (known.dtype.kind == "U") != (new.dtype.kind == "U"):
        known, classes, new = (labels.astype(str) for labels in (known, classes, new))
    return np.concatenate([known, np.where(positions >= 0, classes[positions], new)])


def read_classes(labels: np.ndarray, least: int = 2) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each label's position among them."""
    classes, positions = np.unique(labels, return_inverse=True)
    if len(classes) < least:
        raise ValueError(
            f"The labels name {len(classes)} class(es), {classes.tolist()}, but at least {least} "
            "are needed. Add examples of another class."
        )
    return classes, positions


def class_positions(labels: Iterable[object], classes: np.ndarray) -> np.ndarray:
    """The position in ``classes`` of each label, or -1. The folder "7" is the class 7."""
    given = pd.Series(list(labels), dtype=object)
    by_value = {name: i for i, name in enumerate(classes.tolist())}
    by_text = np.nan_to_num(level_positions(given, [*map(label, by_value)])[0], nan=-1)
    return np.array([by_value.get(x, i) for x, i in zip(given, by_text, strict=True)], dtype=int)


def read_frequencies(
    frequencies: str | Mapping | pd.Series, classes: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """How common each class is expected to be, as positive shares that sum to one."""
    if isinstance(frequencies, str):
        choice = one_of("class_frequencies", frequencies, ("uniform", "observed"))
        shares = counts if choice == "observed" else np.ones(len(classes))
        if not shares.all():
            raise ValueError(
                f"The classes {classes[shares == 0].tolist()} have no example, so their frequency "
                "was not observed. Pass class_frequencies='uniform', or a dict."
            )
        return shares / shares.sum()
    if not isinstance(frequencies, Mapping | pd.Series):
        raise TypeError(
            "class_frequencies must be 'uniform', 'observed' or a dict from class name to "
            f"frequency, such as {{'cat': 0.9, 'dog': 0.1}}; got {type(frequencies).__name__}."
        )
    given = dict(frequencies)
    shares = np.full(len(classes), np.nan)
    positions = class_positions(given, classes)
    if unknown := [name for name, i in zip(given, positions, strict=True) if i < 0]:
        raise ValueError(
            f"class_frequencies names {unknown}, but the classes are {classes[:30].tolist()}. "
            "Check the spelling."
        )
    shares[positions] = list(given.values())
    if (bad := ~(np.isfinite(shares) & (shares > 0))).any():
        raise ValueError(
            f"class_frequencies needs a positive number for every class; "
            f"give one for {classes[bad].tolist()}."
        )
    return shares / shares.sum()


def _match_columns(table: pd.DataFrame, columns: np.ndarray | None) -> pd.DataFrame:
    check_distinct(table.columns)
    if columns is None:
        return table
    expected = pd.Index(columns)
    missing, extra = expected.difference(table.columns), table.columns.difference(expected)
    if len(missing) or len(extra):
        raise ValueError(
            f"The columns differ from those seen in fit: missing {missing[:10].tolist()}, "
            f"unexpected {extra[:10].tolist()}. Pass the same columns, in any order."
        )
    return table[expected]


def read_numbers(name: str, values: TableLike | ColumnLike) -> np.ndarray:
    """Finite float64 numbers as (row, column); a vector becomes one column."""
    if values is None:
        raise ValueError(f"This requires {name} to be passed, but the target {name} is None.")
    array = np.asarray(values)
    if array.ndim not in (1, 2) or array.size == 0:
        raise ValueError(f"{name} must be a vector or a table of numbers; got shape {array.shape}.")
    array = array.reshape(len(array), -1)
    if array.dtype.kind == "O" and not any(isinstance(x, str) for x in array.flat):
        try:
            array = np.where(pd.isna(array), np.nan, array).astype(float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be numeric: {error}. Convert it to numbers.") from error
    if array.dtype.kind not in "biuf":
        example = next((x for x in array.flat if isinstance(x, str)), array.flat[0])
        raise ValueError(
            f"{name} must be numeric, but holds values such as '{example}'. Convert it to numbers."
        )
    array = array.astype(float, copy=False)
    if (bad := np.flatnonzero(~np.isfinite(array).all(axis=1))).size:
        raise ValueError(
            f"{name} holds NaN or infinite values in rows {bad[:10].tolist()}. "
            "Remove or fill those rows."
        )
    return array


def read_target(y: ColumnLike, n_rows: int) -> np.ndarray:
    """One finite number for each row, as a vector."""
    target = read_numbers("y", y)
    if target.shape != (n_rows, 1):
        raise ValueError(
            f"y must hold one number for each of the {n_rows} rows of X; got shape {target.shape}."
        )
    return target[:, 0]


def read_groups(name: str, labels: ColumnLike, n_rows: int) -> tuple[np.ndarray, list[Hashable]]:
    """Each row's group as a position in the list of labels, and that list, in order of appearance.

    There must be at least two groups, and some group must have more than one row.
    """
    if isinstance(labels, str) or not (np.iterable(labels) or hasattr(labels, "__array__")):
        raise ValueError(
            f"{name} must hold one label per row, such as {name}=table['site']; got {labels!r}."
        )
    given = np.asarray(labels, dtype=object)
    if given.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"{name} must hold one label for each of the {n_rows} rows; got shape {given.shape}."
        )
    declared = isinstance(getattr(labels, "dtype", None), pd.CategoricalDtype)
    column = pd.Series(given.reshape(-1), dtype="category" if declared else object)
    codes = encode(column, name)[0]
    if (absent := np.flatnonzero(codes < 0)).size:
        raise ValueError(
            f"{name} has no label in rows {absent[:10].tolist()}. Label or remove those rows. "
            "If one is called 'NA', read the file with keep_default_na=False."
        )
    codes = pd.factorize(codes)[0]
    first = given.reshape(-1)[np.unique(codes, return_index=True)[1]]
    names = [value.strip() if isinstance(value, str) else value for value in first]
    if len(names) < 2:
        raise ValueError(
            f"{name} has the single value {names[0]!r} in all {n_rows} sample(s), so there is "
            "nothing to compare. Give rows from at least two."
        )
    if len(names) == n_rows:
        raise ValueError(
            f"{name} differs in every row. Give labels that rows share, such as a site or a year."
        )
    return codes, names


def standardise(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Columns at mean 0 and deviation 1, with their means and scales. Constants become zeros."""
    centre = values.mean(axis=0, dtype=float)
    centred = values - centre
    scale = np.sqrt(np.einsum("ij,ij->j", centred, centred) / len(values))
    constant = np.ptp(values, axis=0) <= 1e-14 * np.abs(centre)
    centred[:, constant], scale[constant] = 0, 1
    centred /= scale
    return centred, centre, scale
