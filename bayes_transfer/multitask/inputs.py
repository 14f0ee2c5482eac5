"""Reading what a user names: an invariant set, and new rows with their tasks."""

from __future__ import annotations

from collections.abc import Collection
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_transfer.data.tables import new_rows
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
    coords: dict[str, Any]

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
    schema, kept = fitted.schema, fitted.arrays.design.kept
    new = new_rows.NewRows.read(schema, X, "MultiTaskRegressor")
    values = np.full((len(new.frame), len(schema.names)), np.nan)
    values[:, kept] = schema.select(kept).values(new.frame)
    terms, places = (
        fitted.arrays.design.terms(values),
        new.tasks(task, fitted.tasks, fitted.task_column),
    )
    return NewRows(new.frame, values, terms, new.target(y), places, new.coords)
