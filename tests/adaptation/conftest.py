from functools import cache

import numpy as np
import pandas as pd
import pytest

import bayes_transfer as bt

QUICK = {"inference": "laplace", "draws": 400, "progressbar": False, "random_state": 0}


def site(seed, rows, dose=1.0, level=None, wards="ab"):
    """One site's predictors, a number and a class. Sites differ mostly in their level."""
    rng, own = np.random.default_rng([seed, rows]), np.random.default_rng(seed).normal(size=2)
    X = pd.DataFrame(
        {
            "age": rng.normal(60, 10, rows),
            "dose": rng.normal(5, 1, rows),
            "male": rng.integers(2, size=rows),
            "ward": rng.choice([*wards], rows),
        }
    )
    X["dose"] += (X["age"] - 60) / 20
    mean = (X["age"] - 60) / 20 + (dose + own[0] / 20) * (X["dose"] - 5) + X["male"] / 2
    mean += (own[1] / 3 if level is None else level) + X["ward"].map({"a": 0, "b": 0.4, "z": 3})
    return X, 10 + mean + rng.normal(size=rows), (mean + rng.logistic(size=rows) > 2).astype(int)


def earlier_sites():
    X, y, ill = (pd.concat(x, ignore_index=True) for x in zip(*(site(k, 150) for k in range(6))))  # noqa: B905
    return X, y, ill, np.repeat([*"ABCDEF"], 150)


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    """An estimator's fit to the earlier sites, from a file without rows."""

    @cache
    def loaded(name="MultiTaskRegressor"):
        X, y, ill, names = earlier_sites()
        fit = getattr(bt, name)(**QUICK).fit(X, ill if "Classifier" in name else y, names)
        fit.save(path := tmp_path_factory.mktemp("network") / "fit.nc")
        return bt.load(path).set_params(inference="auto", draws=1000)

    return loaded
