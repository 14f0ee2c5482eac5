"""Against the same model in Bambi with nutpie: effects on real tables, and the time of a fit."""

import json
import logging
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings

import numpy as np
import pandas as pd

import bayes_transfer as bt
from tests.benchmarks.regression.tables import task
from tests.regression.simulations import CLASSES, OUTCOMES, sites

BAMBI = {
    "normal": "gaussian",
    "student": "t",
    "gamma": "gamma",
    "hurdle": "hurdle_lognormal",
    "poisson": "poisson",
    "negative_binomial": "negativebinomial",
    "beta": "beta",
    "bernoulli": "bernoulli",
    "categorical": "categorical",
    "ordinal": "cumulative",
}
REAL = {
    "heart_disease thalach hospital age sex oldpeak": "normal",
    "DAAG/ais hg sport rcc bmi ht": "normal",
    "AER/CPS1985 log:wage occupation education experience": "normal",
    "heart_disease ill hospital age sex oldpeak": "bernoulli",
    "AER/Medicaid1986 visits children age school health1": "negative_binomial",
}


def with_bambi(X, y, site, outcome, **options):
    import bambi

    logging.getLogger("pymc").setLevel(logging.ERROR)
    terms, link = " + ".join(X.columns), {"link": "log"} if outcome == "gamma" else {}
    table = X.assign(y=y.astype("category") if outcome == "categorical" else y, site=site)
    model = bambi.Model(f"y ~ {terms} + ({terms} | site)", table, family=BAMBI[outcome], **link)
    return model.fit(inference_method="nutpie", random_seed=0, progressbar=False, **options)


def agreement(draws: int = 500):
    """Slopes on the scale of the link, for standardised predictors in complete rows."""
    warnings.simplefilter("ignore")
    for line, outcome in REAL.items():
        name, X, y, site = task(line)
        X = X.dropna()
        X, y, site = (X - X.mean()) / X.std(), y[X.index].astype(float), site[X.index].astype(str)
        fit = bt.InvariantRegressor(
            family=outcome, nonlinear=False, interactions=False, random_state=0
        )
        found = fit.fit(X, y, site).effects(0.9)
        ratios = found.filter(like="ratio")
        mean, lower, upper = (np.log(ratios) if ratios.size else found.iloc[:, :3]).to_numpy().T
        posterior = with_bambi(X, y, site, outcome, draws=draws, tune=draws, chains=2)["posterior"]
        theirs = np.array([posterior[column].to_numpy().ravel() for column in X])
        gaps = np.abs(mean - theirs.mean(axis=1)) / theirs.std(axis=1)
        widths = (upper - lower) / np.diff(np.quantile(theirs, [0.05, 0.95], axis=1), axis=0)[0]
        print(f"{name} {outcome}: gaps in sd {gaps.round(2)}, widths {widths.round(2)}", flush=True)


def timed(library: str, outcome: str, second: bool = False):
    """One process's seconds for a table and perhaps a second one. `speed` runs this."""
    warnings.simplefilter("ignore")
    ends = []
    for count, rows, columns in [(6, 80, 4), (9, 70, 3)][: 1 + second]:
        X, y, site, _ = sites(outcome, count=count, rows=rows)
        X = X.iloc[:, :columns].rename(columns={"none": "zero"})
        if library == "bambi":
            with_bambi(X, y, site.astype(str), outcome, chains=4)
        else:
            kind = bt.InvariantClassifier if outcome in CLASSES else bt.InvariantRegressor
            kind(family=OUTCOMES[outcome][0], progressbar=False, random_state=0).fit(X, y, site)
        ends.append(time.time())
    print(json.dumps(ends))


def speed(outcomes: str = ",".join(BAMBI), second: bool = True):
    """Wall time from the start of a process, and then for a table of other dimensions.

    Our cache is empty, while Bambi keeps whatever PyTensor has compiled before.
    """
    for outcome in outcomes.split(","):
        seconds = {}
        for library in ("ours", "bambi"):
            command = [sys.executable, "-m", __package__, "timed", library, outcome]
            with tempfile.TemporaryDirectory() as cache:
                start, variables = time.time(), os.environ | {"BAYES_TRANSFER_CACHE": cache}
                output = subprocess.check_output(command + ["--second"] * second, env=variables)
            seconds[library] = np.diff(json.loads(output.splitlines()[-1]), prepend=start)
        ratio = seconds["ours"] / seconds["bambi"]
        print(
            outcome,
            {k: v.round(1).tolist() for k, v in seconds.items()},
            ratio.round(2),
            flush=True,
        )


def memory(rows: int = 100_000, predictors: int = 30, count: int = 50):
    """The peak of a process that fits a large table."""
    rng = np.random.default_rng(0)
    X, site = pd.DataFrame(rng.normal(size=(rows, predictors))), rng.integers(count, size=rows)
    y = X @ rng.normal(0, 0.3, predictors) + rng.normal(0, 0.3, count)[site] + rng.normal(size=rows)
    start = time.process_time()
    bt.InvariantRegressor(progressbar=False, random_state=0).fit(X, y, site)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{time.process_time() - start:.0f} CPU seconds, {peak:.2f} GiB")
