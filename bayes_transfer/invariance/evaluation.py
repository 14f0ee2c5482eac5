"""Leave-one-environment-out evaluation, beside a plain pooled regression."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.base import clone, is_classifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from bayes_transfer.data import validation
from bayes_transfer.data.tables import columns, grouped
from bayes_transfer.data.tables.encoding import Encoding, informative
from bayes_transfer.invariance.estimator import InvariantEstimator
from bayes_transfer.runtime.progress import progress


def leave_one_environment_out(
    estimator: InvariantEstimator, X: Any, y: Any, environment: Any, *, prob: float = 0.9
) -> pd.DataFrame:
    """Refit without each environment in turn, and score the predictions for it.

    The table must be in memory and have at least three environments. The arguments are those of
    the estimator's ``fit``, and the estimator itself is left as it is.

    Returns
    -------
    pandas.DataFrame
        By environment: its ``rows`` and the ``verdict`` without it. For a regressor ``mse``,
        ``coverage`` and ``interval_score`` (Gneiting and Raftery's; lower is better); for a
        classifier ``log_loss`` and ``accuracy``. Columns named ``pooled_...`` score least squares
        or logistic regression on all predictors, with gaps filled by means.
    """
    if not isinstance(estimator, InvariantEstimator):
        raise TypeError(
            "estimator must be an InvariantRegressor or an InvariantClassifier; got "
            f"{type(estimator).__name__}."
        )
    if columns.is_dask(X):
        raise TypeError("The table must be in memory. Pass X.compute(), or a sample of it.")
    prob, binary = validation.probability("prob", prob), is_classifier(estimator)
    table = grouped.GroupedTable.read(X, y, environment, categorical=binary)
    if len(table.groups) < 3:
        raise ValueError(
            f"Leaving one environment out needs at least three, but there are {table.groups}."
        )
    (part,) = table.parts
    labelled, rows = table.numbers(part)
    records = []
    left_out = range(len(table.groups))
    for e in progress(left_out, "Refitting", "environment", estimator.progressbar):
        seen, unseen = labelled[rows.group != e], labelled[rows.group == e]
        fitted = clone(estimator).fit(*(values.iloc[seen] for values in part))
        new, train, test = part.X.iloc[unseen], rows[rows.group != e], rows[rows.group == e]
        if binary:
            ours = _classified(test.target, fitted.predict_proba(new)[:, 1])
            pooled = _classified(test.target, pooled_chances(table.schema, train, test))
        else:
            interval = fitted.predict_interval(new, prob)
            mean, half = interval["mean"].to_numpy(), (interval["upper"] - interval["mean"]).values
            ours = _regressed(test.target, mean, half, prob)
            pooled = _regressed(
                test.target, *pooled_interval(table.schema, train, test, prob), prob
            )
        others = {f"pooled_{name}": value for name, value in pooled.items()}
        records.append({"rows": len(unseen), "verdict": fitted.verdict_, **ours, **others})
    return pd.DataFrame(records, pd.Index(table.groups, name="environment"))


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
    return LogisticRegression(max_iter=1000).fit(old, train.target).predict_proba(new)[:, 1]


def _terms(schema: columns.Schema, train: grouped.Rows, test: grouped.Rows) -> list[np.ndarray]:
    kept = np.flatnonzero(informative(train.values))
    encoding = Encoding.learn(train.values[:, kept], schema.select(kept))
    return [np.nan_to_num(encoding.terms(rows.values[:, kept])) for rows in (train, test)]


def _regressed(y: np.ndarray, mean: np.ndarray, half: np.ndarray, prob: float) -> dict[str, float]:
    beyond = np.maximum(np.abs(y - mean) - half, 0)
    return {
        "mse": np.mean((y - mean) ** 2),
        "coverage": np.mean(beyond == 0),
        "interval_score": np.mean(2 * half + 2 / (1 - prob) * beyond),
    }


def _classified(y: np.ndarray, chances: np.ndarray) -> dict[str, float]:
    return {
        "log_loss": log_loss(y, chances, labels=[0, 1]),
        "accuracy": np.mean((chances > 0.5) == y),
    }
