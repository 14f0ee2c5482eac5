"""The time and memory of a fit to a large table."""

import resource
import time

import numpy as np
import pandas as pd

import bayes_transfer as bt


def memory(rows: int = 100_000, predictors: int = 30, count: int = 50):
    """The peak of a process that fits a large table."""
    rng = np.random.default_rng(0)
    X, site = pd.DataFrame(rng.normal(size=(rows, predictors))), rng.integers(count, size=rows)
    y = X @ rng.normal(0, 0.3, predictors) + rng.normal(0, 0.3, count)[site] + rng.normal(size=rows)
    start = time.process_time()
    bt.InvariantRegressor(progressbar=False, random_state=0).fit(X, y, site)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{time.process_time() - start:.0f} CPU seconds, {peak:.2f} GiB")
