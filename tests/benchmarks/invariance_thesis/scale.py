"""Time and peak memory of the largest jobs, each in a process of its own."""

import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

from bayes_transfer.invariance import classical
from bayes_transfer.invariance.simulators import simulate_environments


def twenty_predictors(estimator):
    data = simulate_environments(6, 4000, n_causes=10, n_effects=10, random_state=0)
    table = estimator.fit(data.X, data.y, data.environment).sets_
    return f"{len(table):,} sets, {table['accepted'].sum()} accepted"


def thousand_predictors(repeats):
    found = []
    for seed in range(repeats):
        data = simulate_environments(6, 500, n_irrelevant=994, n_test_rows=200, random_state=seed)
        search = classical.SubsetSearch(screen=10, random_state=seed)
        search.fit(data.X, data.y, data.environment)
        errors = [np.mean((search.predict(data.X_test) - data.y_test) ** 2)]
        for columns in (data.X.columns[:6], data.invariant_set):
            pooled = classical.PooledRegressor().fit(data.X[columns], data.y)
            errors.append(np.mean((pooled.predict(data.X_test[columns]) - data.y_test) ** 2))
        found.append([*np.log(errors), np.isin(data.invariant_set, search.candidates_).mean()])
    return (
        "log MSE {:.2f}; pooled on the six relevant predictors {:.2f}; true causes {:.2f}; "
        "screening kept {:.0%} of the causes".format(*np.mean(found, axis=0))
    )


def kernel_test(name, columns):
    rng = np.random.default_rng(0)
    x, y = rng.standard_t(3, (2, 100_000, columns))
    y[:, 0] += 0.05 * np.abs(x[:, 0])
    arguments = {
        "hsic_test": (x, y),
        "mmd_test": (x[:50_000], y[50_000:]),
        "hsic_d_sample_test": (np.r_[x[:80_000], y[80_000:]], np.arange(100_000) // 20_000),
    }
    return f"p = {getattr(classical, name)(*arguments[name]).pvalue:.1g}"


def yeast_sized_panel(targets):
    panel = classical.simulate_knockouts(6170, 160, 1479, random_state=0)
    chosen = panel.expression.columns[:: 6170 // targets]
    table = classical.evaluate_deletions(
        panel.expression, panel.deleted, targets=chosen, random_state=0, progressbar=False
    )
    return f"{len(table)} problems"


def measured(job, *arguments):
    warnings.simplefilter("ignore", classical.NoInvariantSetWarning)
    start = time.process_time()
    result = job(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"{time.process_time() - start:.1f} CPU s, {peak:.2f} GiB; {result}"


def scale():
    """20 predictors in full, 1,000 through screening, and kernel tests on 100,000 rows (Linux)."""
    jobs = [
        (twenty_predictors, classical.InvariantCausalPrediction(test="gaussian")),
        (twenty_predictors, classical.SubsetSearch(random_state=0)),
        (thousand_predictors, 20),
        (yeast_sized_panel, 10),
    ]
    for name in ("hsic_test", "mmd_test", "hsic_d_sample_test"):
        jobs += [(kernel_test, name, 1), (kernel_test, name, 10)]
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for job, *arguments in jobs:
            print(job.__name__, *arguments, pool.submit(measured, job, *arguments).result())
