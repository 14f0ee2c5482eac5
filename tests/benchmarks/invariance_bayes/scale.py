"""Speed and memory of the posterior over sets.

    python -m tests.benchmarks.invariance_bayes.scale speed|twenty|thousand|search|dask

Each job runs in a process of its own, so that its peak memory is its own.
"""

import resource
import sys
import tempfile
import time

import numpy as np

import bayes_transfer as bt
from bayes_transfer.data.tables.moments import Moments
from bayes_transfer.invariance.evidence import GaussianEvidence
from bayes_transfer.invariance.sets import enumerate_sets, search_sets


def timed(function, *arguments, **options):
    """The result, and the CPU seconds of this process."""
    start = time.process_time()
    return function(*arguments, **options), time.process_time() - start


def peak():
    size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return f"peak {size / (2**30 if sys.platform == 'darwin' else 2**20):.2f} GiB"


def simulate(environments, rows, causes, effects, irrelevant=0, seed=0):
    sizes = {"n_causes": causes, "n_effects": effects, "n_irrelevant": irrelevant}
    return bt.invariance.simulate_environments(
        environments, rows, n_test_rows=200, random_state=seed, **sizes
    )


def evidence_of(data):
    X, y = (((part - part.mean()) / part.std()).to_numpy() for part in (data.X, data.y))
    group, names = data.environment.factorize()
    moments = Moments.of(np.c_[np.ones(len(y)), X], y, group, len(names)).settled()
    return GaussianEvidence.default(moments, np.arange(X.shape[1]).repeat(2).reshape(-1, 2))


def fit(*table):
    return bt.InvariantRegressor(random_state=0, progressbar=False).fit(*table)


def describe(data):
    fitted, seconds = timed(fit, data.X, data.y, data.environment)
    error = np.mean((fitted.predict(data.X_test) - data.y_test) ** 2)
    oracle = np.mean((data.X_test @ data.coefficients - data.y_test) ** 2)
    wrong = (fitted.inclusion_.drop(data.invariant_set) > 0.5).sum()
    return (
        f"{seconds:.1f} s, {fitted.verdict_}, MSE {error / oracle:.3f} of the true coefficients', "
        f"{wrong} other predictors included, {peak()}"
    )


def speed():
    import causalicp

    data = simulate(6, 4000, 6, 6)
    ours = min(timed(lambda: enumerate_sets(evidence_of(data)))[1] for _ in range(3))
    first, again = (timed(fit, data.X, data.y, data.environment)[1] for _ in range(2))
    samples = [rows.to_numpy() for _, rows in data.X.assign(y=data.y).groupby(data.environment)]
    peer = timed(causalicp.fit, samples, 12)[1]
    print(f"causalicp: {peer:.1f} s")
    for name, seconds in {"all subsets": ours, "first fit": first, "later fit": again}.items():
        print(f"{name}: {seconds:.3f} s, {peer / seconds:.0f}x")


def twenty():
    data = simulate(6, 4000, 10, 10)
    print(f"all subsets: {timed(enumerate_sets, evidence_of(data))[1]:.1f} s, {peak()}")
    print(f"whole fit, with compilation: {describe(data)}")


def thousand():
    for seed in range(5):
        print(describe(simulate(3, 1000, 3, 3, 994, seed)), flush=True)


def search():
    """Against enumeration at 20 predictors, then the thesis's 15 causes and 15 effects."""
    errors = []
    for seed in range(10):
        evidence = evidence_of(simulate(3, 300, 7, 7, 6, seed))
        found = search_sets(evidence, np.random.default_rng(0))
        errors.append(
            [np.abs(found.roles - enumerate_sets(evidence).roles).max(), found.disagreement]
        )
    print("largest error and disagreement, by table:", np.round(errors, 2).T, sep="\n")
    for seed in range(5):
        print(describe(simulate(6, 1000, 15, 15, seed=seed)), flush=True)


def dask():
    import dask.dataframe as dd
    from distributed import Client, LocalCluster

    data = simulate(5, 2_000_000, 3, 3)
    table = data.X.assign(y=data.y, site=data.environment)
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with tempfile.TemporaryDirectory() as folder, LocalCluster(**options) as local, Client(local):
        for i, start in enumerate(range(0, len(table), 500_000)):
            table.iloc[start : start + 500_000].to_parquet(f"{folder}/{i:02}.parquet")
        fit(table.iloc[::1000], "y", "site")  # Compile.
        fits = {}
        for name, source in {"cluster": dd.read_parquet(folder), "memory": table}.items():
            start = time.perf_counter()
            fits[name] = fit(source, "y", "site")
            print(f"{name}: {time.perf_counter() - start:.0f} s, {fits[name].verdict_}")
    one, other = (fitted.predict_interval(data.X_test).to_dataarray() for fitted in fits.values())
    inclusion = (fits["cluster"].inclusion_ - fits["memory"].inclusion_).abs().max()
    intervals = abs(one - other).max().item()
    print(
        f"{len(table):,} rows; inclusion differs by {inclusion:.1e}, intervals by {intervals:.1e}"
    )


if __name__ == "__main__":
    {job.__name__: job for job in (speed, twenty, thousand, search, dask)}[sys.argv[1]]()
