"""Leave-one-environment-out evaluation, beside a plain pooled regression."""

from typing import Unpack

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression

from bayes_transfer.data import columns, validation
from bayes_transfer.data.tables.partitions import Rows, whole_column
from bayes_transfer.data.tables.sites import SiteTable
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
    prob = validation.probability("prob", prob)
    given = given_columns(per_row, PerRow)
    extras = {name: whole_column(X, value, name) for name, value in given.items()}
    if taken := [value for value in given.values() if isinstance(value, str)]:
        X = columns.as_frame(X)[0].drop(columns=taken)
    table = SiteTable.read(X, y, environment, **estimator._reading)
    if len(table.sites) < 3:
        raise ValueError(
            f"Leaving one environment out needs at least three, but there are {table.sites}."
        )
    (part,), rows, found = table.parts, table.sample(whole=True), []
    rows = rows[np.argsort(rows.extras.index)]
    for e in progress(range(len(table.sites)), "Refitting", "environment", estimator.progressbar):
        train, test = rows[rows.site != e], rows[rows.site == e]
        seen, unseen = (
            ([x.iloc[places] for x in part], {k: v.iloc[places] for k, v in extras.items()})
            for places in (train.extras.index, test.extras.index)
        )
        fitted = clone(estimator).fit(*seen[0], **seen[1])
        if table.classes and len(unknown := np.setdiff1d(test.target, train.target)):
            raise ValueError(
                f"The class {table.classes[int(unknown[0])]!r} occurs only in "
                f"{table.sites[e]}, so no fit to the others can predict it. Merge it with another "
                "class, or leave out its rows."
            )
        pooled = _pooled_scores(table, train, test, prob)
        own = fitted.validate(*unseen[0][:2], **unseen[1], prob=prob)
        own.insert(1, "verdict", fitted.verdict_)
        found.append(own.assign(**{f"pooled_{name}": value for name, value in pooled.items()}))
    result = Validation(pd.concat(found).set_axis(pd.Index(table.sites, name="environment")))
    result.attrs["prob"] = prob
    return result


def _pooled_scores(table: SiteTable, train: Rows, test: Rows, prob: float) -> dict[str, float]:
    """Score scikit-learn's logistic regression, or least squares with its textbook intervals."""
    kept = np.flatnonzero(informative(train.values))
    encoding = Encoding.learn(train.values[:, kept], table.schema.select(kept))
    old, new = (np.nan_to_num(encoding.terms(rows.values[:, kept])) for rows in (train, test))
    if table.classes is not None:
        chances = LogisticRegression(max_iter=1000).fit(old, train.target).predict_proba(new)
        return scores(test.target, chances, (), prob)
    old, new = (np.c_[np.ones(len(terms)), terms] for terms in (old, new))
    inverse = np.linalg.pinv(old, rtol=1e-8)
    coefficients = inverse @ train.target
    spare = max(len(old) - round(np.trace(inverse @ old)), 1)
    variance = ((train.target - old @ coefficients) ** 2).sum() / spare
    mean, leverage = new @ coefficients, (new @ (inverse @ inverse.T) * new).sum(axis=1)
    half = stats.t.ppf((1 + prob) / 2, spare) * np.sqrt(variance * (1 + leverage))
    coverage = np.mean(np.abs(test.target - mean) <= half)
    return scores(test.target, mean, (mean - half, mean + half), prob) | {"coverage": coverage}
