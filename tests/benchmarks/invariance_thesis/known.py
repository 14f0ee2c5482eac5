"""The rule for multi-task learning, against using the target environment's rows alone."""

import numpy as np
import pandas as pd

from bayes_transfer.invariance import classical
from bayes_transfer.invariance.classical.least_squares import TargetRule
from bayes_transfer.invariance.simulators import simulate_environments


def known_environment(repeats: int = 200, rows: int = 50):
    """Six predictors, five environments of 900 rows and a target environment with ROWS labelled."""
    records = []
    for causes in (3, 5):
        for seed in range(100, 100 + repeats):
            settings = {"n_causes": causes, "n_effects": 6 - causes, "noise": 2, "n_test_rows": 1}
            data = simulate_environments(6, 900, **settings, random_state=seed)
            X, y, places = data.X.to_numpy(), data.y.to_numpy(), np.arange(len(data.y))
            seen = (places < rows) | (places >= 900)
            search = classical.SubsetSearch(target_environment="train_1", random_state=seed)
            rule = TargetRule(X[seen], y[seen], places[seen] < rows)
            fits = {
                "chosen set": search.fit(X[seen], y[seen], data.environment[seen]),
                "true set": rule.fit(np.arange(6) < causes),
                "pooled": classical.PooledRegressor().fit(X[seen], y[seen]),
                "own rows": classical.PooledRegressor().fit(X[:rows], y[:rows]),
            }
            errors = {k: np.mean((f.predict(X[~seen]) - y[~seen]) ** 2) for k, f in fits.items()}
            alone = errors.pop("own rows")
            records += [(causes, name, np.log(error / alone)) for name, error in errors.items()]
    ratios = pd.DataFrame(records, columns=["causes", "method", "log ratio"])
    print("Log of the test MSE over that of least squares on the target's own rows")
    print(ratios.groupby(["causes", "method"]).agg(["mean", "sem"]).round(3).to_string())
