"""Default fits to real tables that nobody chose, beside plain regressions."""

import contextlib
import signal
import time
import traceback
import warnings
from typing import Literal

import numpy as np
import pandas as pd
import typer
from scipy import linalg, stats

import bayes_transfer as bt
from tests.benchmarks.multitask.generator import ridge
from tests.benchmarks.regression import boosters, random_tables
from tests.benchmarks.regression.random_tables import TREATMENT, Unsuitable, design, linear, pose

PEERS = ["linear", "ridge", "boosting", "GPBoost"]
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


@contextlib.contextmanager
def at_most(seconds):
    """Raise `TimeoutError` after so much CPU time, or never for 0."""

    def stop(*_):
        raise TimeoutError(f"no answer in {seconds} CPU seconds")

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def peers(problem, classes, multitask, gpboost):
    """Give each peer's predictions for the held-out rows."""
    seen, y, site = problem.seen, problem.y.to_numpy(float), problem.site.to_numpy(str)
    x, terms = design(problem.X, problem.site if multitask else None), design(problem.X)
    found = {"linear": linear(x[seen], y[seen], x[~seen], classes)}
    if classes:
        return found
    found["boosting"] = boosters.boosting(x[seen], y[seen], x[~seen])
    if multitask:  # The better of a pooled and a local ridge, with hindsight.
        both = [seen, seen & (site == site[~seen][0])]
        both = [ridge().fit(terms[rows], y[rows]).predict(terms[~seen]) for rows in both]
        found["ridge"] = min(both, key=lambda values: np.mean((values - y[~seen]) ** 2))
    if gpboost:
        training = terms[seen], y[seen], site[seen]
        found["GPBoost"] = boosters.gpboost(*training, terms[~seen], site[~seen])
    return found


def score(problem, estimator, gpboost=False, limit=0):
    """Fit one problem and return its figures. The seconds are those of `fit` and `effects`."""
    classes, multitask = estimator.endswith("classifier"), estimator.startswith("multitask")
    fit = getattr(bt, ESTIMATORS[estimator])(progressbar=False, random_state=0)
    start = time.process_time()
    with at_most(limit):
        effect = fit.fit(*problem.train).effects(0.9).loc[TREATMENT]
    seconds = time.process_time() - start

    X, y, site = problem.test
    new = (X, site) if multitask else (X,)
    predicted = fit.predict_proba(*new)[:, 1] if classes else fit.predict(*new)
    if not np.isfinite([*predicted, *effect[["mean", "lower", "upper"]]]).all():
        raise ValueError("A prediction or the effect is not finite.")
    lower, upper = robust_interval(*problem.train)

    def over(theirs):
        return np.mean((predicted - y.to_numpy()) ** 2) / np.mean((theirs - y.to_numpy()) ** 2)

    record = {
        "family": fit.family_,
        "inference": fit.members_[0].posterior.attrs["inference"],
        "seconds": seconds,
        "sites": problem.train[2].nunique(),
        "effect": effect["mean"] / problem.effect,
        "covered": effect["lower"] <= problem.effect <= effect["upper"],
        "robust": lower <= problem.effect <= upper,
    }
    if not classes:
        sites = fit.validate(X, y, site, prob=0.9)
        record["predictive"] = np.average(sites["coverage"], weights=sites["rows"])
    others = peers(problem, classes, multitask, gpboost)
    return record | {name: over(values) for name, values in others.items()}


def line(record):
    text = "{family:17} {inference:11} {seconds:5.1f} s  {sites:2} sites  effect {effect:5.2f}"
    text += " covered" if record["covered"] else " missed "
    extras = [f"{key} {record[key]:.3f}" for key in ("predictive", *PEERS) if key in record]
    return "  ".join([text.format(**record), *extras])


def spread(ratios):
    counts = [f"{(ratios > k).sum()} ({(ratios > k).mean():.0%}) over {k}" for k in (1.5, 3)]
    return (
        f"median {ratios.median():.3f}, geometric mean {stats.gmean(ratios):.3f}, "
        f"worst {ratios.max():.3f} ({ratios.idxmax()}), {', '.join(counts)}"
    )


def summarise(table):
    for peer in table.columns.intersection(PEERS):
        print(f"error over {peer}:", spread(table[peer].dropna()))
    if "GPBoost" in table:
        print("GPBoost's over boosting's:", spread((table["boosting"] / table["GPBoost"]).dropna()))
    ours, robust = table[["covered", "robust"]].mean()
    print(f"coverage of the effect: {ours:.3f}, and {robust:.3f} by least squares with HC3 errors")
    if "predictive" in table:
        found = table["predictive"]
        print(
            f"predictive coverage: mean {found.mean():.3f}, median {found.median():.3f}, "
            f"least {found.min():.3f} ({found.idxmin()}), {(found < 0.7).sum()} under 0.7"
        )
    print("inference:", table["inference"].value_counts().to_dict())
    print(f"CPU seconds: median {table['seconds'].median():.1f}, most {table['seconds'].max():.1f}")


def soak(
    estimator: Literal[*ESTIMATORS] = "invariant-regressor",
    tables: int = 100,
    seed: int = 0,
    only: str | None = None,
    left_out_site: bool = False,
    blind: bool = False,
    gpboost: int = 0,
    limit: int = 0,
):
    """Fit random real tables with a planted treatment, and score the rows that were held out.

    After a peer's name is our mean squared error, or Brier score, over the peer's; "linear" is a
    pooled linear or logistic regression. "effect" is the estimate over the truth. All intervals are
    of 90%. --blind takes the tables that had no part in the design, in place of the others. GPBoost
    is slow to tune, and runs on the first GPBOOST tables. A fit fails after LIMIT CPU seconds.

    Invariant estimators are scored on 30% of the rows, or on one site with --left-out-site.
    Multi-task estimators see 20 rows of one site and are scored on its others, and their reference
    has an intercept for each site. --only package/item repeats one line, with any traceback.
    """
    if left_out_site and estimator != "invariant-regressor":
        raise typer.BadParameter("--left-out-site needs --estimator invariant-regressor.")
    warnings.simplefilter("ignore")
    records, failures = {}, []
    for name in [only] if only else random_tables.names(seed, blind):
        if len(records) + len(failures) >= tables:
            break
        try:
            problem = pose(name, estimator, seed, left_out_site)
            records[name] = score(problem, estimator, len(records) < gpboost, limit)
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
