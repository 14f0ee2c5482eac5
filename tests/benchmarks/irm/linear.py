"""The minimal example, and the linear unit tests of Aubin et al. (2021)."""

import warnings

import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression

from bayes_transfer import irm


def minimal(runs: int = 200):
    """The coefficients of three linear fits to the slides' example."""
    found = {"pooled": [], "robust": [], "invariant": []}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for seed in range(runs):
            task = irm.minimal_example(random_state=seed)
            data = task.X, task.y, task.environment
            found["pooled"].append(LinearRegression().fit(*data[:2]).coef_)
            found["robust"].append(irm.RobustRegressor().fit(*data).coef_)
            found["invariant"].append(irm.LinearInvariantRegressor().fit(*data).coef_)
    for name, coefficients in found.items():
        print(name, np.mean(coefficients, 0).round(3), "sd", np.std(coefficients, 0).round(3))
    print(f"{len(caught)} of {runs} runs warned")


def unit_tests(seeds: int = 6):
    """Test errors: mean squared in example 1, and the share misclassified in 2 and 3."""
    warnings.simplefilter("ignore")
    errors = [
        {"example": f"{example}{'s' * scrambled}", **_errors(example, scrambled, seed)}
        for example in (1, 2, 3)
        for scrambled in (False, True)
        for seed in range(seeds)
    ]
    print(pd.DataFrame(errors).groupby("example").agg(["mean", "std"]).round(2).to_string())


def _errors(example, scrambled, seed):
    task = irm.linear_unit_test(example, scrambled=scrambled, random_state=seed)
    kind = irm.IRMRegressor if example == 1 else irm.IRMClassifier
    options = {"hidden": (), "progressbar": False, "random_state": seed}
    data = task.X, task.y, task.environment
    fits = {method: kind(method, **options).fit(*data) for method in ("erm", "irm", "vrex")}
    fits["oracle"] = kind("erm", **options).fit(task.X_oracle, *data[1:])
    guesses = {name: fit.predict(task.X_test) for name, fit in fits.items()}
    linear = irm.LinearInvariantRegressor().fit(*data).predict(task.X_test)
    guesses["Theorem 4"] = linear if example == 1 else linear > 0.5
    return {name: np.mean((guess - task.y_test) ** 2) for name, guess in guesses.items()}
