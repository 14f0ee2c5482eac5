"""Simulation-based calibration: draw parameters from the prior, data from them, and rank the truth.

The prior is that of an invariant set, tuned on a pilot table and then held fixed, as are the
predictors' Gaussians. Everything after that is the estimator's own code.
"""

import numpy as np
import pandas as pd
from scipy import stats

from bayes_transfer.data.tables.grouped import GroupedTable
from bayes_transfer.multitask import analysis, evidence, models
from bayes_transfer.multitask.design import reduce_table
from bayes_transfer.multitask.joint import Joint
from bayes_transfer.multitask.patterns import Patterns
from bayes_transfer.multitask.posterior import Posterior, Spectrum
from tests.benchmarks.multitask.generator import draw

SIZES = [20, 200, 200, 200]


def pilot():
    """A prior, and each task's moments of ``[1, terms]``."""
    run = draw(0, 100, sources=len(SIZES) - 1, rows=200, tested=1)
    design, patterns, _ = reduce_table(GroupedTable.read(run.X, run.y, run.task), False)
    joint = Joint.fit(patterns, len(SIZES))
    problem, _ = analysis.pose(design, patterns, joint)
    (candidate,), _ = analysis.weigh_sets(problem, np.arange(6) < 3)
    return candidate.tuned.prior, joint.predictors


def simulate(prior, moments, missing, rng):
    """True parameters, and rows ``[1, terms, y]`` with their tasks."""

    def log_normal(median_and_width, size=None):
        return median_and_width[0] * np.exp(median_and_width[1] * rng.normal(size=size))

    truth = {
        "common": rng.multivariate_normal(np.zeros(len(prior.size)), prior.size),
        "spread": log_normal(models.SPREAD),
        "noise": log_normal(evidence.NOISE),
        "noise_spread": log_normal(evidence.NOISE_SPREAD),
        "departure": log_normal(evidence.DEPARTURE, len(SIZES)),
    }
    truth["task_noise"] = log_normal((truth["noise"], truth["noise_spread"]), len(SIZES))
    stretch = truth["spread"] * (evidence.LEAST_DEPARTURE + truth["departure"])
    steps = np.matvec(np.linalg.cholesky(prior.covariance), rng.normal(size=moments.shape[:2]))
    truth["coefficient"] = prior.mapping @ truth["common"] + stretch[:, None] * steps

    task = np.repeat(np.arange(len(SIZES)), SIZES)
    white = np.c_[np.ones(len(task)), rng.normal(size=(len(task), moments.shape[1] - 1))]
    x = np.matvec(np.linalg.cholesky(moments)[task], white)
    y = rng.normal(np.vecdot(x, truth["coefficient"][task]), truth["task_noise"][task])
    x[:, 1:][rng.random(x[:, 1:].shape) < missing] = np.nan
    return truth, np.c_[x, y], task


def infer(prior, moments, rows, task, rng, draws=1000):
    """Posterior draws by name, under a fixed prior and fixed Gaussians."""
    patterns = Patterns.of(rows, task)
    start = Joint.fit(patterns, len(moments))
    seen, tuned, _ = analysis.integrate(patterns.complete(moments), start, lambda seen: prior)
    options = {"draws": draws, "progressbar": False}
    posterior = Posterior.sample([Spectrum.of(seen, tuned)], np.ones(1), rng, **options)
    return posterior.draws | {"coefficient": posterior.coefficients(rng)[0]}


def ranks(runs, missing, draws=1000):
    """Run x quantity: the share of draws below the truth. The small task is the first."""
    (prior, moments), rng, records = pilot(), np.random.default_rng(0), []
    places = {
        "spread": (),
        "noise": (),
        "noise_spread": (),
        "common": (1,),
        "departure": (0,),
        "small task's noise": (0,),
        "large task's noise": (1,),
        "small task's intercept": (0, 0),
        "small task's shared slope": (0, 1),
        "small task's private slope": (0, 5),
        "large task's private slope": (1, 5),
    }
    for _ in range(runs):
        truth, rows, task = simulate(prior, moments, missing, rng)
        drawn, record = infer(prior, moments, rows, task, rng, draws), {}
        for label, place in places.items():
            name = label if label in truth else "task_noise" if len(place) == 1 else "coefficient"
            record[label] = np.mean(drawn[name][:, *place] < np.asarray(truth[name])[place])
        records.append(record)
    return pd.DataFrame(records)


def calibration(runs: int = 300, missing: float = 0.2):
    """Each quantity's coverage, and the p-value of a test that its ranks are uniform."""
    found = ranks(runs, missing)
    table = {
        "coverage of 90% intervals": ((found - 0.5).abs() <= 0.45).mean(),
        "p": found.apply(lambda column: stats.kstest(column, "uniform").pvalue),
    }
    print(pd.DataFrame(table).round(3).to_string())
