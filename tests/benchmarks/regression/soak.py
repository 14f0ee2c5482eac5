"""Default fits to real tables that nobody chose, beside plain regressions."""

import time
import traceback
import warnings
from typing import Literal

import numpy as np
import pandas as pd
import typer
from scipy import linalg, stats
from sklearn.ensemble import HistGradientBoostingRegressor

import bayes_transfer as bt
from tests.benchmarks.regression import random_tables
from tests.benchmarks.regression.random_tables import TREATMENT, Unsuitable, design, linear, pose

ESTIMATORS = {
    "invariant-regressor": "InvariantRegressor",
    "invariant-classifier": "InvariantClassifier",
    "multitask-regressor": "MultiTaskRegressor",
    "multitask-classifier": "MultiTaskClassifier",
}


def robust_interval(X, y, site):
    """Give the treatment's 90% interval by least squares with site intercepts and HC3 errors."""
    others = design(X.drop(columns=TREATMENT), site)
    basis = linalg.orth(others / np.maximum(np.linalg.norm(others, axis=0), 1e-300))
    t, y = (v - basis @ (basis.T @ v) for v in (X[TREATMENT].to_numpy(), y.to_numpy(float)))
    weights = t / (t @ t)
    slope, leverage = weights @ y, (basis**2).sum(axis=1) + weights * t
    error = np.linalg.norm(weights * (y - slope * t) / np.maximum(1 - leverage, 1e-6))
    return stats.norm.interval(0.9, slope, error)


def score(problem, estimator, left_out_site=False):
    """Fit one problem and return its figures. The seconds are those of `fit` and `effects`."""
    classes, multitask = estimator.endswith("classifier"), estimator.startswith("multitask")
    fit = getattr(bt, ESTIMATORS[estimator])(progressbar=False, random_state=0)
    start = time.process_time()
    effect = fit.fit(*problem.train).effects(0.9).loc[TREATMENT]
    seconds = time.process_time() - start

    X, y, site = problem.test
    new = (X, site) if multitask else (X,)
    predicted = fit.predict_proba(*new)[:, 1] if classes else fit.predict(*new)
    if not np.isfinite([*predicted, *effect[["mean", "lower", "upper"]]]).all():
        raise ValueError("A prediction or the effect is not finite.")
    x, seen = design(problem.X, problem.site if multitask else None), problem.seen
    lower, upper = robust_interval(*problem.train)

    def over(theirs):
        return np.mean((predicted - y.to_numpy()) ** 2) / np.mean((theirs - y.to_numpy()) ** 2)

    record = {
        "family": fit.family_,
        "inference": fit.members_[0].posterior.attrs["inference"],
        "seconds": seconds,
        "ratio": over(linear(x[seen], problem.y[seen], x[~seen], classes)),
        "effect": effect["mean"] / problem.effect,
        "covered": effect["lower"] <= problem.effect <= effect["upper"],
        "robust": lower <= problem.effect <= upper,
    }
    if not classes:
        sites = fit.validate(X, y, site, prob=0.9)
        record["predictive"] = np.average(sites["coverage"], weights=sites["rows"])
    if left_out_site:
        trees = HistGradientBoostingRegressor(random_state=0).fit(x[seen], problem.y[seen])
        record["boosting"] = over(trees.predict(x[~seen]))
    return record


def line(record):
    text = "{family:16} {inference:8} {seconds:5.1f} s  error {ratio:6.3f}  effect {effect:5.2f}"
    text += " covered" if record["covered"] else " missed "
    extras = [f"{key} {record[key]:.3f}" for key in ("predictive", "boosting") if key in record]
    return "  ".join([text.format(**record), *extras])


def spread(ratios):
    counts = [f"{(ratios > k).sum()} ({(ratios > k).mean():.0%}) over {k}" for k in (1.5, 3)]
    return (
        f"median {ratios.median():.3f}, geometric mean {stats.gmean(ratios):.3f}, "
        f"worst {ratios.max():.3f} ({ratios.idxmax()}), {', '.join(counts)}"
    )


def summarise(table):
    print("error over the linear reference's:", spread(table["ratio"]))
    if "boosting" in table:
        print("error over gradient boosting's:", spread(table["boosting"]))
    ours, robust = table[["covered", "robust"]].mean()
    print(f"coverage of the effect: {ours:.3f}, and {robust:.3f} by least squares with HC3 errors")
    if "predictive" in table:
        found = table["predictive"]
        print(f"predictive coverage: mean {found.mean():.3f}, median {found.median():.3f}")
    print("inference:", table["inference"].value_counts().to_dict())
    print(f"CPU seconds: median {table['seconds'].median():.1f}, most {table['seconds'].max():.1f}")


def soak(
    estimator: Literal[*ESTIMATORS] = "invariant-regressor",
    tables: int = 100,
    seed: int = 0,
    only: str | None = None,
    left_out_site: bool = False,
):
    """Fit random real tables with a planted treatment, and score the rows that were held out.

    "error" is the mean squared error, or the Brier score, over that of a pooled linear or logistic
    regression, and "effect" is the estimate over the truth. All intervals are of 90%.

    Invariant estimators are scored on 30% of the rows, or on one site with --left-out-site.
    Multi-task estimators see 20 rows of one site and are scored on its others, and their reference
    has an intercept for each site. --only package/item repeats one line, with any traceback.
    """
    if left_out_site and estimator != "invariant-regressor":
        raise typer.BadParameter("--left-out-site needs --estimator invariant-regressor.")
    warnings.simplefilter("ignore")
    records, failures = {}, []
    for name in [only] if only else map(str, random_tables.names(seed)):
        if len(records) + len(failures) >= tables:
            break
        try:
            records[name] = score(
                pose(name, estimator, seed, left_out_site), estimator, left_out_site
            )
            print(f"{name:36}", line(records[name]), flush=True)
        except Unsuitable as reason:
            if only:
                print(f"{name:36} skipped: {reason}")
        except Exception as error:
            failures.append(name)
            print(f"{name:36} FAILED {error!r:.200}", flush=True)
            if only:
                traceback.print_exc()
    print(f"\n{estimator}, seed {seed}: {len(records)} scored, {len(failures)} failed", *failures)
    if records:
        summarise(pd.DataFrame.from_dict(records, orient="index"))
