"""Real tables as small target tasks, and their terms as the peers take them."""

import warnings

import numpy as np
import pandas as pd
from sklearn.impute import IterativeImputer

import bayes_transfer as bt
from tests.benchmarks.multitask.generator import converged
from tests.benchmarks.regression.tables import task as read

LABELLED = 20
LEAST_TESTED = 4


def splits(line, repeats, rows, removed=0.0, fits=100):
    """The table's name, the target tasks, and training and test rows as (X, y, task).

    If there are more tasks than ``fits``, several are targets at once. The others keep at most
    ``rows`` rows, and at most 1,000 of each target's are tested.
    """
    name, X, y, task = read(line)
    y, task = y.to_numpy(float), task.astype(str).to_numpy()
    names, counts = np.unique(task, return_counts=True)
    for repeat in range(repeats):
        rng = np.random.default_rng(repeat)
        eligible = rng.permutation(names[counts >= LABELLED + LEAST_TESTED])
        if not len(eligible):
            return
        for targets in np.array_split(eligible, min(fits, len(eligible))):
            order = {k: rng.permutation(np.flatnonzero(task == k)) for k in names}
            train = np.concatenate([order[k][: LABELLED if k in targets else rows] for k in names])
            test = np.concatenate([order[k][LABELLED:][:1000] for k in targets])
            gappy = X.mask(rng.random(X.shape) < removed)
            yield name, targets, *((gappy.iloc[i], y[i], task[i]) for i in (train, test))


def numeric(train, test):
    """Standardised numbers and indicators, with their gaps filled by iterative imputation."""
    both, parts = pd.concat([train, test], ignore_index=True), []
    for name, column in both.items():
        if pd.api.types.is_numeric_dtype(column):
            parts.append((column - column[: len(train)].mean()) / column[: len(train)].std())
        else:
            parts.append(pd.get_dummies(column, name, dtype=float).mask(column.isna(), axis=0))
    values = pd.concat(parts, axis=1).to_numpy(float)
    if np.isnan(values).any():
        with warnings.catch_warnings(action="ignore"):
            imputer = IterativeImputer(random_state=0, skip_complete=True)
            values = imputer.fit(values[: len(train)]).transform(values)
    return values[: len(train)], values[len(train) :]


def ours(train, test, **options):
    model = bt.MultiTaskRegressor(progressbar=False, random_state=0, **options)
    passed = converged(model, *train)
    with warnings.catch_warnings(action="ignore"):
        interval, y = model.predict_interval(test[0], test[2]), test[1]
    return {
        "Bayes": (interval["mean"].to_numpy() - y) ** 2,
        "coverage": ((interval["lower"] <= y) & (y <= interval["upper"])).to_numpy(),
        "converged": passed,
    }
