"""Reading what a user names: an invariant set, and new rows with their tasks."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_transfer.data.tables import columns
from bayes_transfer.data.tables.columns import Schema

if TYPE_CHECKING:
    from bayes_transfer.multitask.fitted import Fitted


class NewRows(NamedTuple):
    """``values`` are NaN for predictors that the fit does not use. ``task`` is a position."""

    frame: pd.DataFrame
    values: np.ndarray
    terms: np.ndarray
    target: np.ndarray
    task: np.ndarray

    @property
    def samples(self) -> np.ndarray:
        return self.frame.index.to_flat_index().to_numpy()


def members(invariant: Any, schema: Schema) -> np.ndarray:
    """A mask of the predictors that are named, or given by position."""
    if isinstance(invariant, str) or not isinstance(invariant, Collection):
        raise TypeError(
            f"invariant must be None or a list of predictors, such as {schema.names[:2]}; "
            f"got {invariant!r}."
        )
    chosen = np.zeros(len(schema.names), bool)
    for name in invariant:
        flag = isinstance(name, bool | np.bool_)
        if name in schema.names and not flag:
            chosen[schema.names.index(name)] = True
        elif isinstance(name, Integral) and not flag and 0 <= int(name) < len(chosen):
            chosen[int(name)] = True
        else:
            raise ValueError(
                f"invariant names {name!r}, which is no predictor. Choose among "
                f"{schema.names[:30]}."
            )
    return chosen


def read_new(fitted: Fitted, X: Any, task: Any, y: Any = None) -> NewRows:
    """Validate rows to predict. Without ``y`` their target is NaN."""
    frame, schema = fitted.schema.match(X, "MultiTaskRegressor"), fitted.schema
    kept = fitted.arrays.design.kept
    values = np.full((len(frame), len(schema.names)), np.nan)
    values[:, kept] = schema.select(kept).values(frame)
    target = np.full(len(frame), np.nan)
    if y is not None:
        target = columns.numbers(_per_row(frame, y, "y"), "The target")
    if task is None and fitted.task_column in frame.columns:
        task = frame[fitted.task_column]
    terms = fitted.arrays.design.terms(values)
    return NewRows(frame, values, terms, target, task_positions(frame, task, fitted.tasks))


def task_positions(frame: pd.DataFrame, task: Any, tasks: Sequence[str]) -> np.ndarray:
    """Each row's position in ``tasks``, from one name, one per row, or a column of ``frame``."""
    if task is None:
        raise ValueError(
            f"Say which task the rows belong to, as in task={tasks[0]!r}, or pass one name per "
            f"row. The tasks are {list(tasks[:30])}."
        )
    in_column = isinstance(task, str) and task in frame.columns and task not in tasks
    one = not in_column and not pd.api.types.is_list_like(task)
    labels = pd.Series([task], dtype=object) if one else _per_row(frame, task, "task")
    places, unknown = columns.positions(labels, tasks)
    if unknown:
        raise ValueError(
            f"The task(s) {unknown[:10]} were not in fit, which had {list(tasks[:30])}. Check the "
            "spelling. For a new task, add its rows to the table, with NaN for unknown targets, "
            "and fit again."
        )
    if np.isnan(places).any():
        row = labels.index[np.isnan(places).argmax()]
        raise ValueError(f"The task is missing in row {row}. Fill it in, or remove that row.")
    return np.broadcast_to(places, len(frame)).astype(int)


def _per_row(frame: pd.DataFrame, value: Any, name: str) -> pd.Series:
    if isinstance(value, str):
        if value not in frame.columns:
            raise ValueError(f"X has no column {value!r}. It has {frame.columns[:30].tolist()}.")
        return frame[value]
    given = np.asarray(value.compute() if columns.is_dask(value) else value, dtype=object)
    if given.shape not in ((len(frame),), (len(frame), 1)):
        raise ValueError(
            f"{name} must hold one value for each of the {len(frame):,} rows of X; got shape "
            f"{given.shape}."
        )
    return pd.Series(given.ravel(), frame.index)
