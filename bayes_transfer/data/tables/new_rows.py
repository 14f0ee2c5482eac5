"""Rows to predict, matched with the table that was fitted."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from bayes_transfer.data import columns
from bayes_transfer.data.columns import Schema
from bayes_transfer.data.pairing import paired
from bayes_transfer.data.tables.partitions import per_row
from bayes_transfer.runtime.types import ColumnLike, TableLike


@dataclass(frozen=True)
class NewRows:
    """``frame`` is the table ``given``, with the fit's names for its predictors.

    ``missing_target`` are the user's codes for a target that is not known.
    """

    given: TableLike
    frame: pd.DataFrame
    out_of_range: np.ndarray
    missing_target: Sequence[str] = ()

    @classmethod
    def read(
        cls, schema: Schema, X: TableLike, estimator: str, missing_target: Sequence[str] = ()
    ) -> Self:
        """Match the columns. One warning names the values far outside the training range."""
        frame = schema.match(X, estimator)
        return cls(X, frame, schema.out_of_range(frame), missing_target)

    @property
    def labels(self) -> np.ndarray:
        return self.frame.index.to_flat_index().to_numpy()

    @property
    def coords(self) -> dict[str, np.ndarray | tuple[str, np.ndarray]]:
        """The coordinates of a result over ``sample``: each row's name, and its flag."""
        return {"sample": self.labels, "out_of_range": ("sample", self.out_of_range)}

    def column(self, value: ColumnLike, name: str) -> pd.Series:
        """The argument ``name``: a column's name, or one value per row, `paired` with the rows."""
        column = per_row(self.frame, paired(value, self.given, name), name)
        return columns.without(column, self.missing_target if name == "y" else ())

    def target(self, y: ColumnLike, classes: Sequence[Hashable] | None = None) -> np.ndarray:
        """Numbers, or positions among the ``classes``. It is NaN where it is not known."""
        if y is None:
            return np.full(len(self.frame), np.nan)
        if classes is None:
            return columns.numbers(self.column(y, "y"), "The target")
        places, unknown = columns.positions(self.column(y, "y"), [*map(columns.label, classes)])
        if unknown:
            raise ValueError(f"y holds {unknown[:10]}, but the classes in fit were {classes}.")
        return places

    def tasks(
        self, task: ColumnLike, tasks: Sequence[str], column: str | None = None
    ) -> np.ndarray:
        """Each row's position in ``tasks``, from one name, one per row, or a column.

        ``column`` named the tasks in the fit, and serves if ``task`` is None.
        """
        if task is None and column in self.frame.columns:
            task = self.frame[column]
        if task is None:
            raise ValueError(
                f"Say which task the rows belong to, as in task={tasks[0]!r}, or pass one name per "
                f"row. The tasks are {list(tasks[:30])}. In scikit-learn's cross-validation, keep "
                "them in a column of X and pass params={'task': its name}, or call "
                "sklearn.set_config(enable_metadata_routing=True) first."
            )
        in_column = isinstance(task, str) and task in self.frame.columns and task not in tasks
        one = not (in_column or pd.api.types.is_list_like(task) or columns.is_dask(task))
        labels = pd.Series([task], dtype=object) if one else self.column(task, "task")
        places, unknown = columns.positions(labels, tasks)
        if unknown:
            raise ValueError(
                f"The task(s) {unknown[:10]} were not in fit, which had {list(tasks[:30])}. Check "
                "the spelling. For a new task, add its rows to the table, with NaN for unknown "
                "targets, and fit again."
            )
        if np.isnan(places).any():
            row = labels.index[np.isnan(places).argmax()]
            raise ValueError(f"The task is missing in row {row}. Fill it in, or remove that row.")
        return np.broadcast_to(places, len(self.frame)).astype(int)
