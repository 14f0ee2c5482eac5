"""Tree boosters as peers, each stopped or tuned as its own documentation describes."""

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor

TRIALS = 100


def boosting(x, y, new):
    """Predict by scikit-learn's booster, which stops when a tenth of the rows gain no more."""
    trees = HistGradientBoostingRegressor(max_iter=1000, early_stopping=True, random_state=0)
    return trees.fit(x, y).predict(new)


def gpboost(x, y, site, new, new_site):
    """Predict by GPBoost with a random intercept, after its own search on a fifth of the rows.

    The search is the example of `tune_pars_TPE_algorithm_optuna`, with leaves that fit the rows.
    The gradient is divided by the noise's variance, so no one learning rate suits all targets'
    units: the target is standardised, and the search may add a line search.
    """
    import gpboost as gpb
    import optuna

    def intercepts():
        return gpb.GPModel(group_data=site, num_parallel_threads=1)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    z, quiet = (y - y.mean()) / y.std(), {"verbose": -1, "num_threads": 1}
    held = np.random.default_rng(0).permutation(len(y)) < len(y) // 5
    space = {
        "learning_rate": [0.001, 10],
        "min_data_in_leaf": [1, min(1000, len(y) // 4)],
        "num_leaves": [2, 1024],
        "lambda_l2": [0, 100],
        "max_bin": [63, max(63, len(y))],
        "line_search_step_length": [True, False],
    }
    best = gpb.tune_pars_TPE_algorithm_optuna(
        space,
        TRIALS,
        x,
        z,
        intercepts(),
        early_stopping_rounds=20,
        metric="mse",
        folds=[(np.flatnonzero(~held), np.flatnonzero(held))],
        params=quiet,
        verbose_eval=0,
    )
    booster = gpb.train(
        best["best_params"] | quiet, gpb.Dataset(x, z), best["best_iter"], gp_model=intercepts()
    )
    return y.mean() + y.std() * booster.predict(new, group_data_pred=new_site)["response_mean"]
