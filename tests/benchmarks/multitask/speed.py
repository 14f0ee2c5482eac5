"""Speed, in CPU seconds. Compilation is left out on both sides."""

import time
import warnings

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt

import bayes_transfer as bt
from bayes_transfer.multitask import analysis, evidence, models

COMPARED = ["coefficient", "task_noise", "spread", "noise_spread"]


def table(rows, missing=0.2):
    """Six tasks. The patterns of gaps repeat every 1,000 rows."""
    data = bt.invariance.simulate_environments(6, rows, n_test_rows=1, random_state=0)
    gaps = np.random.default_rng(0).random((6, 1000, 6)) < missing
    gaps = gaps[:, np.arange(rows) % 1000].reshape(-1, 6)
    return data.X.mask(gaps), data.y, data.environment


def estimator():
    invariant = ["cause_1", "cause_2", "cause_3"]
    return bt.MultiTaskRegressor(invariant=invariant, progressbar=False, random_state=0)


def timed(function, *arguments, **options):
    start = time.process_time()
    return function(*arguments, **options), time.process_time() - start


def imputing_model(fitted, X, y, task):
    """The fitted model's priors and Gaussians, with one latent variable for each gap."""
    arrays, design = fitted.arrays, fitted.arrays.design
    terms, priors = design.terms(X.to_numpy())[:, 1:], arrays.priors
    tasks = len(fitted.tasks)

    def log_normal(name, prior, unit=1.0, **shape):
        return pm.LogNormal(name, np.log(unit * prior[0]), prior[1], **shape)

    with pm.Model() as model, warnings.catch_warnings(action="ignore"):
        common = pm.MvNormal("common", np.zeros(7), design.unit**2 * priors.size[0])
        typical = pt.log(log_normal("noise", evidence.NOISE, design.unit))
        between = log_normal("noise_spread", evidence.NOISE_SPREAD)
        noise = pm.LogNormal("task_noise", typical, between, shape=tasks)
        departure = log_normal("departure", evidence.DEPARTURE, shape=tasks)
        stretch = log_normal("spread", models.SPREAD) * (evidence.LEAST_DEPARTURE + departure)
        coefficient = pm.MvNormal(
            "coefficient",
            design.centre * np.eye(7)[0] + (priors.mapping[0] * common).sum(axis=2),
            chol=design.unit * stretch[:, None, None] * np.linalg.cholesky(priors.covariance[0]),
        )
        # The Gaussian as a chain of normals, each of which PyMC can impute element by element.
        place = np.searchsorted(fitted.tasks, task.to_numpy(str))
        chain = np.linalg.inv(np.linalg.cholesky(arrays.joint.predictors))[place]
        columns = [np.ones(len(y))]
        for j, values in enumerate(terms.T, start=1):
            mean = -sum(chain[:, j, i] * column for i, column in enumerate(columns))
            deviation = 1 / chain[:, j, j]
            columns.append(pm.Normal(f"x{j}", mean * deviation, deviation, observed=values))
        mean = sum(coefficient[place, j] * column for j, column in enumerate(columns))
        pm.Normal("y", mean, noise[place], observed=y.to_numpy())
    return model


def speed(draws: int = 150, chains: int = 1):
    """ESS per second against PyMC's automatic imputation with nutpie, at 6 x 1,000 rows."""
    import nutpie

    X, y, task = table(1000)
    estimator().fit(X, y, task)
    model, seconds = timed(estimator().fit, X, y, task)
    compiled = nutpie.compile_pymc_model(
        imputing_model(model._state, X, y, task), var_names=COMPARED
    )
    options = {"draws": draws, "tune": draws, "chains": chains, "cores": 1, "seed": 0}
    trace, peer_seconds = timed(nutpie.sample, compiled, progress_bar=False, **options)

    rates, posteriors = [], [model._state.idata, trace]
    for name, idata, spent in zip(
        ["ours", "imputation"], posteriors, [seconds, peer_seconds], strict=True
    ):
        sizes = az.ess(idata, var_names=COMPARED)
        ess = np.concatenate([sizes[variable].to_numpy().ravel() for variable in COMPARED])
        rates.append(np.array([ess.min(), np.median(ess)]) / spent)
        print(f"{name}: {spent:.2f} s, least ESS {ess.min():.0f}, median {np.median(ess):.0f}")
    print("Ratio of ESS per second: least {:.0f}, median {:.0f}".format(*rates[0] / rates[1]))
    ours, peers = (p["posterior"]["coefficient"].to_numpy().reshape(-1, 42) for p in posteriors)
    shift = np.abs(ours.mean(axis=0) - peers.mean(axis=0)) / peers.std(axis=0)
    widths = ours.std(axis=0) / peers.std(axis=0)
    print(f"Coefficients' means differ by at most {shift.max():.2f} standard deviations,")
    print(f"and those are in ratios from {widths.min():.2f} to {widths.max():.2f}")


def rows(repeats: int = 3):
    """The time of a whole fit, and of its sampling, as rows are added to fixed patterns."""
    sample, spent = analysis.Posterior.sample, []

    def watched(*arguments, **options):
        result, seconds = timed(sample, *arguments, **options)
        spent.append(seconds)
        return result

    analysis.Posterior.sample = watched
    estimator().fit(*table(1000))
    for count in (1000, 10_000, 100_000):
        given = table(count)
        whole = np.median([timed(estimator().fit, *given)[1] for _ in range(repeats)])
        print(
            f"6 x {count:,} rows: fit {whole:.2f} s, sampling {np.median(spent[-repeats:]):.2f} s"
        )
