"""A Dask DataFrame gives the answer of the same table in memory."""

import dask.dataframe as dd
import numpy as np
import pytest
from distributed import Client, LocalCluster

import bayes_transfer as bt
from tests.invariance.simulations import clinic, quick


@pytest.fixture(scope="module")
def cluster():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(**options) as local, Client(local):
        yield


@pytest.mark.parametrize("kind", ["normal", "heavy", "binary"])
def test_parquet_on_a_cluster(kind, cluster, tmp_path, monkeypatch):
    noise = (lambda rng, n: rng.standard_t(3, n)) if kind == "heavy" else None
    X, y, site = clinic(rows=2000, noise=noise, binary=kind == "binary")
    X.loc[::50, "age"] = np.nan
    estimator = bt.InvariantClassifier if kind == "binary" else bt.InvariantRegressor
    unsampled = quick(X, y, site, estimator)
    dd.from_pandas(X.assign(y=y, site=site), npartitions=3).to_parquet(tmp_path)
    table = dd.read_parquet(tmp_path)

    monkeypatch.setattr("bayes_transfer.data.tables.sites.SAMPLE_ROWS", 1500)
    in_memory = quick(X, y, site, estimator)
    columns = (table, "y", "site") if kind == "normal" else (table[[*X]], table["y"], table["site"])
    spread = quick(*columns, estimator)
    assert spread.verdict_ == "invariant"
    np.testing.assert_allclose(spread.inclusion_, in_memory.inclusion_, atol=1e-8)
    intervals = [
        fit.predict_interval(X[1:40]).to_dataarray() for fit in (spread, in_memory, unsampled)
    ]
    np.testing.assert_allclose(intervals[0], intervals[1], atol=1e-6)
    # The rows outside the sample count too.
    np.testing.assert_allclose(spread.effects()["mean"], unsampled.effects()["mean"], 0.05, 0.02)
    np.testing.assert_allclose(intervals[0][0], intervals[2][0], atol=0.04)


def test_empty_partitions_and_mismatched_columns(regressor):
    X, y, site = clinic()
    table = dd.from_pandas(X.assign(y=y, site=site), npartitions=6)
    kept = quick(table[table["site"] != "site 1"], "y", "site")
    rest = site != "site 1"
    np.testing.assert_allclose(kept.predict(X), quick(X[rest], y[rest], site[rest]).predict(X))
    np.testing.assert_allclose(regressor.predict(table), regressor.predict(X))
    with pytest.raises(TypeError, match="Dask Series with the same partitions"):
        quick(table, y, "site")
