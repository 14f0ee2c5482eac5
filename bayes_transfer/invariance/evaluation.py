"""Leave-one-environment-out evaluation, beside a plain pooled regression."""

from __future__ import annotations

from typing import Unpack

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.base import clone, is_classifier
from sklearn.linear_model import LogisticRegression

from bayes_transfer.data import columns, validation
from bayes_transfer.data.tables import grouped
from bayes_transfer.data.tables.partitions import whole_column
from bayes_transfer.diagnostics.site_validation import Validation, scores
from bayes_transfer.invariance.estimators import InvariantEstimator
from bayes_transfer.regression.design.encoding import Encoding, informative
from bayes_transfer.regression.design.observations import PerRow, given_columns
from bayes_transfer.runtime.progress import progress
from bayes_transfer.runtime.types import ColumnLike, TableLike


def leave_one_environment_out(
    estimator: InvariantEstimator,
    X: TableLike,
    y: ColumnLike,
    environment: ColumnLike,
    *,
    prob: float = 0.9,
    **per_row: Unpack[PerRow],
) -> Validation:
    """Refit without each environment in turn, and score the predictions for it.

    The table must be in memory and have at least three environments. The arguments are those of
    the estimator's ``fit``, with ``group``, ``exposure`` and ``trials``. The estimator itself is
    left as it is.

    Returns
    -------
    pandas.DataFrame
        The table of the estimator's ``validate``, with its ``next_site`` and ``plot_forest``, and
        the ``verdict`` without each environment. Columns named ``pooled_...`` score least squares
        or logistic regression on all predictors, with gaps filled by means.
    """
    if not isinstance(estimator, InvariantEstimator):
        raise TypeError(
            "estimator must be an InvariantRegressor or an InvariantClassifier; got "
            f"{type(estimator).__name__}."
        )
    if columns.is_dask(X):
        raise TypeError("The table must be in memory. Pass X.compute(), or a sample of it.")
    prob, classify = validation.probability("prob", prob), is_classifier(estimator)
    given = given_columns(per_row, PerRow)
    extras = {name: whole_column(X, value, name) for name, value in given.items()}
    if taken := [value for value in given.values() if isinstance(value, str)]:
        X = columns.as_frame(X)[0].drop(columns=taken)
    table = grouped.GroupedTable.read(
        X,
        y,
        environment,
        categorical=classify,
        missing_values=estimator.missing_values,
        screen=estimator.screen,
        predictor_codes=False,
    )
    if len(table.groups) < 3:
        raise ValueError(
            f"Leaving one environment out needs at least three, but there are {table.groups}."
        )
    (part,), rows, found = table.parts, table.sample(whole=True), []
    rows = rows[np.argsort(rows.extras.index)]
    labelled = rows.extras.index.to_numpy()
    for e in progress(range(len(table.groups)), "Refitting", "environment", estimator.progressbar):
        seen, unseen = (
            ([x.iloc[places] for x in part], {k: v.iloc[places] for k, v in extras.items()})
            for places in (labelled[rows.group != e], labelled[rows.group == e])
        )
        fitted = clone(estimator).fit(*seen[0], **seen[1])
        train, test = rows[rows.group != e], rows[rows.group == e]
        if unknown := set(test.target.tolist()) - set(train.target.tolist()) if classify else None:
            raise ValueError(
                f"The class {(table.classes or [])[int(min(unknown))]!r} occurs only in "
                f"{table.groups[e]}, so no fit to the others can predict it. Merge it with another "
                "class, or leave out its rows."
            )
        if classify:
            pooled = scores(test.target, pooled_chances(table.schema, train, test), (), prob)
        else:
            mean, half = pooled_interval(table.schema, train, test, prob)
            pooled = scores(test.target, mean, (mean - half, mean + half), prob)
            pooled["coverage"] = np.mean(np.abs(test.target - mean) <= half)
        own = fitted.validate(*unseen[0][:2], **unseen[1], prob=prob)
        own.insert(1, "verdict", fitted.verdict_)
        found.append(own.assign(**{f"pooled_{name}": value for name, value in pooled.items()}))
    result = Validation(pd.concat(found).set_axis(pd.Index(table.groups, name="environment")))
    result.attrs["prob"] = prob
    return result


def pooled_interval(
    schema: columns.Schema, train: grouped.Rows, test: grouped.Rows, prob: float
) -> tuple[np.ndarray, np.ndarray]:
    """Least squares' predictions, and the half-widths of its textbook intervals."""
    old, new = (np.c_[np.ones(len(terms)), terms] for terms in _terms(schema, train, test))
    inverse = np.linalg.pinv(old, rtol=1e-8)
    coefficients = inverse @ train.target
    spare = max(len(old) - round(np.trace(inverse @ old)), 1)
    variance = ((train.target - old @ coefficients) ** 2).sum() / spare
    leverage = (new @ (inverse @ inverse.T) * new).sum(axis=1)
    half = stats.t.ppf((1 + prob) / 2, spare) * np.sqrt(variance * (1 + leverage))
    return new @ coefficients, half


def pooled_chances(schema: columns.Schema, train: grouped.Rows, test: grouped.Rows) -> np.ndarray:
    """scikit-learn's logistic regression, on standardised predictors."""
    old, new = _terms(schema, train, test)
    return LogisticRegression(max_iter=1000).fit(old, train.target).predict_proba(new)


def _terms(schema: columns.Schema, train: grouped.Rows, test: grouped.Rows) -> list[np.ndarray]:
    kept = np.flatnonzero(informative(train.values))
    encoding = Encoding.learn(train.values[:, kept], schema.select(kept))
    return [np.nan_to_num(encoding.terms(rows.values[:, kept])) for rows in (train, test)]
