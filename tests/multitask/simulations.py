"""Tables for the tests."""

import numpy as np
import pandas as pd

import bayes_transfer as bt

CAUSES = ["dose", "age", "ward"]
GAINS = {"Aarau": 1.5, "Bern": -1.0, "Chur": 0.3, "Davos": -2.0, "Basel": 1.0}


def site(rng, rows, gain, slope=1.0):
    """The target has the same law everywhere given `CAUSES`; the marker follows it by ``gain``."""
    dose, age = rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], rows).T
    ward = rng.integers(3, size=rows)
    y = 10 + slope * (2 * dose - age) + np.array([0, 1, -1])[ward] + rng.normal(size=rows)
    columns = {"dose": dose, "age": 50 + 10 * age, "ward": np.array(["a", "b", "c"])[ward]}
    return pd.DataFrame(columns).assign(marker=gain * (y - 10) + rng.normal(size=rows), y=y)


def clinics(seed=0, rows=300, labelled=20, unlabelled=0, missing=0.0, slope=1.0):
    """Predictors, target and task. Basel is the small task, and ``slope`` scales its effects."""
    rng = np.random.default_rng(seed)
    parts = [site(rng, rows, gain).assign(site=name) for name, gain in list(GAINS.items())[:-1]]
    small = site(rng, labelled + unlabelled, GAINS["Basel"], slope).assign(site="Basel")
    small.loc[labelled:, "y"] = np.nan
    X = pd.concat([*parts, small], ignore_index=True)
    y, task = X.pop("y"), X.pop("site")
    return X.mask(rng.random(X.shape) < missing), y, task


def basel(rows=2000, missing=0.0, slope=1.0):
    """New predictors and targets from the small task."""
    rng = np.random.default_rng(99)
    X = site(rng, rows, GAINS["Basel"], slope)
    y = X.pop("y").to_numpy()
    return X.mask(rng.random(X.shape) < missing), y


def quick(X, y, task, **options):
    settings = {"inference": "laplace", "draws": 400, "nonlinear": False, "random_state": 0}
    return bt.MultiTaskRegressor(**settings | options).fit(X, y, task=task)


def error(model, X, y):
    return np.mean((model.predict(X, task="Basel") - y) ** 2)


def coverage(model, X, y):
    interval = model.predict_interval(X, task="Basel")
    return float(((interval["lower"] <= y) & (y <= interval["upper"])).mean())
