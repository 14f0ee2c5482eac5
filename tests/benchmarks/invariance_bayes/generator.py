"""`InvariantRegressor` against Algorithm 1, pooling and the oracle on the thesis's generator.

    python -m tests.benchmarks.invariance_bayes.generator [--repeats 40] [--noise-df 3]

Errors are geometric means over repeats, relative to least squares on the true causes.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression

import bayes_transfer as bt

SETTINGS = [(2, 100), (2, 1000), (3, 100), (3, 300), (3, 1000), (6, 100), (6, 1000)]


def repeat(environments, rows, seed, inference, **options):
    data = bt.invariance.simulate_environments(
        environments, rows, n_test_environments=10, n_test_rows=100, random_state=seed, **options
    )
    training, causes, truth = (data.X, data.y), data.invariant_set, data.y_test.to_numpy()
    ours = bt.InvariantRegressor(inference=inference, progressbar=False, random_state=0)
    interval = ours.fit(*training, environment=data.environment).predict_interval(data.X_test)
    search = bt.invariance.classical.SubsetSearch(random_state=0)
    predictions = {
        "ours": interval["mean"].to_numpy(),
        "algorithm 1": search.fit(*training, environment=data.environment).predict(data.X_test),
        "pooled": LinearRegression().fit(*training).predict(data.X_test),
    }
    oracle = LinearRegression().fit(data.X[causes], data.y).predict(data.X_test[causes])
    return {
        **{
            name: np.log(np.mean((truth - values) ** 2) / np.mean((truth - oracle) ** 2))
            for name, values in predictions.items()
        },
        "coverage": float(((interval["lower"] <= truth) & (truth <= interval["upper"])).mean()),
        "called invariant": ours.verdict_ == "invariant",
        "effects included": ours.inclusion_.filter(like="effect").mean(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=40)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--inference", default="auto")
    parser.add_argument("--noise-df", type=float)
    parser.add_argument("--shift", type=float, default=0.5)
    for name, default in {"--n-causes": 3, "--n-effects": 3, "--n-irrelevant": 0}.items():
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--only", type=int, nargs=2, metavar=("ENVIRONMENTS", "ROWS"))
    options = vars(parser.parse_args())
    warnings.simplefilter("ignore")
    seeds = options.pop("first_seed") + np.arange(options.pop("repeats"))
    only = options.pop("only")
    for environments, rows in [only] if only else SETTINGS:
        table = pd.DataFrame([repeat(environments, rows, seed, **options) for seed in seeds])
        means = table.mean()
        means.iloc[:3] = np.exp(means.iloc[:3])
        error = (table["ours"] - table["algorithm 1"]).sem()
        figures = ", ".join(f"{name} {value:.3f}" for name, value in means.items())
        print(f"{environments} x {rows}: {figures}; s.e. of the log ratio {error:.3f}", flush=True)


if __name__ == "__main__":
    main()
