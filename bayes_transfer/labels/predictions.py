"""A classifier's predictions for a batch, and how far they are trusted before any audit."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy import optimize, special

from bayes_transfer.data import validation
from bayes_transfer.data.columns import check_distinct, label
from bayes_transfer.runtime.types import ColumnLike, TableLike

# The prior median of a hard label's chance of being right.
_ACCURACY = 0.88
# The prior standard deviation, in logits, of an unknown classifier's bias towards each class.
_ERROR_SD = 1.2
# An unknown classifier's probabilities are taken to be at least this: many write 0 for "unlikely".
_FLOOR = 1e-4
# How far a row's probabilities may sum from one, as they do when they were rounded.
_ROUNDING = 0.03


@dataclass(frozen=True)
class Predictions:
    """Log probabilities (row x class), with the scales of the priors on their errors, in logits.

    Attributes
    ----------
    error_sd : for each class, of a bias towards it
    sharpness_sd : of the log of the factor by which the scores are too sure or too timid
    confusion_sd : of what one predicted class says about another class, beyond the scores
    unknown : true for probabilities of which nothing says how far they may be off
    totals : for each class, the sum of another classifier's labels or probabilities as given
    """

    scores: np.ndarray
    error_sd: np.ndarray
    sharpness_sd: float
    confusion_sd: float
    unknown: bool | None = None
    totals: np.ndarray | None = None

    @classmethod
    def of_labels(cls, positions: np.ndarray, classes: int) -> Self:
        chances = np.full((len(positions), classes), (1 - _ACCURACY) / max(classes - 1, 1), "f4")
        chances[np.arange(len(positions)), positions] = _ACCURACY
        totals = np.bincount(positions, minlength=classes)
        return cls(np.log(chances), np.full(classes, _ERROR_SD), 0.35, 1.0, totals=totals)

    @classmethod
    def of_probabilities(cls, probabilities: np.ndarray) -> Self:
        """They come from an unknown classifier, which may be far from calibrated.

        So they are tempered until, over the predicted classes, they are no surer than hard labels.
        """
        scores, guess = np.log(probabilities + _FLOOR, dtype=float), probabilities.argmax(axis=1)
        weights = 1 / np.bincount(guess)[guess]

        def excess(factor: float) -> float:
            confidence = special.softmax(factor * scores, axis=1).max(axis=1)
            return np.average(confidence, weights=weights) - _ACCURACY

        if excess(1) > 0:
            scores = special.log_softmax(optimize.brentq(excess, 0, 1, xtol=1e-4) * scores, axis=1)
        error_sd, totals = np.full(scores.shape[1], _ERROR_SD), probabilities.sum(axis=0)
        return cls(scores.astype("f4"), error_sd, 0.7, 0.4, unknown=True, totals=totals)

    @classmethod
    def calibrated(cls, probabilities: np.ndarray, error_sd: np.ndarray) -> Self:
        """They are calibrated for equally common classes, apart from a bias towards each."""
        return cls(np.log(probabilities, dtype="f4"), error_sd, 0.3, 0.15)

    @property
    def guess(self) -> np.ndarray:
        return self.scores.argmax(axis=1)

    @property
    def counts(self) -> np.ndarray:
        """How often each class is predicted."""
        return np.bincount(self.guess, minlength=self.scores.shape[1])

    @property
    def doubt(self) -> np.ndarray:
        """The second best score less the best, which unlike a probability is never rounded to 0."""
        best = np.sort(self.scores, axis=1)[:, -2:]
        return best[:, 0] - best[:, -1]

    @property
    def soft(self) -> bool:
        """Whether some rows are surer than others, as hard labels are not."""
        return bool(np.ptp(self.doubt))

    @property
    def missed(self) -> np.ndarray:
        """Whether each class is never predicted, nor has probabilities that add up to one row."""
        return (self.counts == 0) & (self.totals is not None and self.totals < 1)

    def representative(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        """About so many rows, and the share of the batch that each stands for.

        Each predicted class gets as many, evenly spread from its surest row to its most doubtful.
        """
        order, sizes = np.lexsort([self.doubt, self.guess]), np.bincount(self.guess)
        taken = np.minimum(sizes, len(order) if len(order) <= most else max(most // len(sizes), 2))
        rows = [
            own[((np.arange(count) + 0.5) * len(own) / count).astype(int)]
            for own, count in zip(np.split(order, np.cumsum(sizes)[:-1]), taken, strict=True)
            if count
        ]
        return np.concatenate(rows), np.repeat(sizes / np.maximum(taken, 1), taken) / len(order)


def read_predictions(given: TableLike | ColumnLike) -> tuple[Predictions, np.ndarray, pd.Index]:
    """Hard labels or probabilities, with their classes and the names of their rows."""
    if isinstance(given, xr.DataArray):
        given = given.transpose("sample", ...) if "sample" in given.dims else given
    if not isinstance(given, pd.Series | pd.DataFrame):
        if hasattr(given, "to_pandas"):
            given = given.to_pandas()
        elif np.ndim(given) in (1, 2):  # type: ignore[arg-type]
            given = pd.Series(given) if np.ndim(given) == 1 else pd.DataFrame(given)  # type: ignore[arg-type]
        else:
            raise TypeError(
                "predictions must be one label for each row, or a table of probabilities with a "
                f"column for each class; got {type(given).__name__}."
            )
    if not len(given):
        raise ValueError("predictions is empty, so there is nothing to count.")
    if given.ndim == 1 or given.shape[1] == 1:
        column = given if given.ndim == 1 else given.iloc[:, 0]
        classes, positions = _read_labels(column)
        return Predictions.of_labels(positions, len(classes)), classes, given.index
    check_distinct(given.columns)
    classes = np.array(given.columns.tolist())
    return Predictions.of_probabilities(_read_probabilities(given)), classes, given.index


def _read_labels(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """A Categorical's categories are classes even if they are never predicted."""
    if (absent := column.isna() | column.astype(str).str.strip().eq("")).any():
        raise ValueError(
            f"{absent.sum():,} row(s) have no prediction, such as "
            f"{column.index[absent][:5].tolist()}. Give them a label such as 'no answer', so that "
            "they are counted too."
        )
    if column.dtype.kind == "f":
        if (column % 1 != 0).any():
            raise ValueError(
                "predictions holds fractions. Give probabilities a column for each class, as in "
                "pd.DataFrame({0: 1 - p, 1: p})."
            )
        column = column.astype(int)
    labels = validation.labels_of(column, column)
    declared = np.array(column.cat.categories.tolist()) if column.dtype == "category" else labels
    classes = np.unique(declared)
    return classes, validation.class_positions(labels, classes)


def _read_probabilities(table: pd.DataFrame) -> np.ndarray:
    values = validation.read_numbers("predictions", table)
    totals = values.sum(axis=1)
    if (wrong := (values < 0).any(axis=1) | (np.abs(totals - 1) > _ROUNDING)).any():
        row = wrong.argmax()
        raise ValueError(
            f"Each row's probabilities must be at least 0 and sum to 1, but those of row "
            f"{label(table.index[row])} are {values[row, :8].round(3).tolist()}, with the sum "
            f"{totals[row]:.3g}. Give every class a column, divide percentages by 100, and turn "
            "logits into probabilities with scipy.special.softmax."
        )
    return values / totals[:, None]
