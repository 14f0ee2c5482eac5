"""Predict left-out sites of real tables, beside least squares, gradient boosting and GPBoost."""

import warnings

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression

import bayes_transfer as bt
from bayes_transfer.diagnostics.site_validation import covered
from tests.benchmarks.regression.tables import GROUPS, task

PEERS = ["least squares", "boosting", "GPBoost"]


def peers(X, y, site, seen, new):
    import gpboost

    x = pd.get_dummies(X, dtype=float)
    filled = x.fillna(x.iloc[seen].mean()).fillna(0).to_numpy()
    x, leaf = x.to_numpy(float), int(np.clip(len(seen) // 20, 2, 20))
    trees = HistGradientBoostingRegressor(
        max_depth=3, min_samples_leaf=leaf, early_stopping=False, random_state=0
    )
    settings = {"learning_rate": 0.1, "max_depth": 3, "min_data_in_leaf": leaf}
    booster = gpboost.train(
        settings | {"verbose": -1, "num_threads": 1},
        gpboost.Dataset(filled[seen], y[seen]),
        gp_model=gpboost.GPModel(group_data=site[seen], num_parallel_threads=1),
        num_boost_round=100,
    )
    return [
        LinearRegression().fit(filled[seen], y[seen]).predict(filled[new]),
        trees.fit(filled[seen], y[seen]).predict(filled[new]),
        booster.predict(filled[new], group_data_pred=site[new])["response_mean"],
    ]


def one_table(line, rows, folds, inference, peers=peers):
    """The squared errors at left-out sites, and the coverage in fifths of the predictions."""
    name, X, y, site = task(line)
    y, site, rng = y.to_numpy(float), site.astype(str).to_numpy(), np.random.default_rng(0)
    names, counts = np.unique(site, return_counts=True)
    errors, means, inside = [], [], []
    for left_out in rng.permutation(names[counts >= 8])[:folds]:
        seen = rng.permutation(np.flatnonzero(site != left_out))[:rows]
        new = rng.permutation(np.flatnonzero(site == left_out))[:500]
        fit = bt.InvariantRegressor(inference=inference, progressbar=False, random_state=0)
        drawn = fit.fit(X.iloc[seen], y[seen], site[seen]).predict_draws(X.iloc[new])
        outcome, mean = drawn["outcome"].to_numpy(), drawn["expected"].mean("draw").to_numpy()
        predictions = np.array([mean, *peers(X, y, site, seen, new)])
        errors.append(((predictions - y[new]) ** 2).mean(axis=1))
        inside.append(covered((outcome < y[new]).mean(0), (outcome <= y[new]).mean(0), 0.9))
        means.append(mean)
    ours, *others = np.mean(errors, axis=0)
    order = np.argsort(np.concatenate(means))
    fifths = [part.mean() for part in np.array_split(np.concatenate(inside)[order], 5)]
    ratios = dict(zip([*PEERS, "best"], ours / np.array([*others, min(others)]), strict=True))
    coverage = {"coverage": np.mean([x.mean() for x in inside]), **dict(enumerate(fifths, 1))}
    return f"{name} {line.split()[1]}", fit, ratios | coverage


def new_site(group: str = "shared", rows: int = 3000, folds: int = 4, inference: str = "laplace"):
    """Up to FOLDS sites of each table are left out in turn, with up to ROWS to learn from."""
    warnings.simplefilter("ignore")
    records = {}
    for line in GROUPS[group]:
        name, fit, records[name] = one_table(line, rows, folds, inference)
        print(name, fit.family_, np.round([*records[name].values()], 2), flush=True)
    table = pd.DataFrame(records).T
    print(np.exp(np.log(table[[*PEERS, "best"]]).mean()).round(3).to_dict())
    print(table.iloc[:, 4:].mean().round(3).to_dict())
    print(f"{(table['best'] > 1.15).sum()} of {len(table)} are above 1.15 times the best peer")
