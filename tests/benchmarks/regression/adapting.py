"""``adapt`` from a file without rows, against a joint fit and against the local rows alone."""

import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.metrics import log_loss

import bayes_transfer as bt
from tests.benchmarks.multitask.tables import numeric
from tests.benchmarks.regression.tables import GROUPS, task

SIZES = (10, 30, 100)
LEAST_TESTED = 20


def sites(groups, each, rows):
    """For some sites of each table: its name, the other sites' rows, and the site's own."""
    for group in groups.split(","):
        for name, X, y, site in map(task, GROUPS[group]):
            if binary := y.nunique() == 2:
                y = pd.factorize(y, sort=True)[0]
            y, site = np.asarray(y, int if binary else float), site.astype(str).to_numpy()
            names, counts = np.unique(site, return_counts=True)
            rng = np.random.default_rng(0)
            if len(names) < 3:
                continue
            order = {k: rng.permutation(np.flatnonzero(site == k)) for k in names}
            for target in rng.permutation(names[counts >= SIZES[0] + LEAST_TESTED])[:each]:
                others = np.concatenate([order[k][:rows] for k in names if k != target])
                own = order[target][:1100]
                yield name, (X.iloc[others], y[others], site[others]), (X.iloc[own], y[own])


def estimator(y, kind="MultiTask"):
    name = kind + ("Classifier" if y.dtype == int else "Regressor")
    return getattr(bt, name)(random_state=0, progressbar=False)


def shared(fit):
    with tempfile.TemporaryDirectory() as folder:
        fit.save(path := Path(folder) / "network.nc")
        return bt.load(path)


def scored(fit, X, y, **site):
    """The log loss, or the root mean square error and the coverage of 90% intervals."""
    if y.dtype == int:
        return log_loss(y, fit.predict_proba(X, **site), labels=[0, 1]), np.nan
    found = fit.predict_interval(X, **site)
    covered = (found["lower"] <= y) & (y <= found["upper"])
    return np.sqrt(np.mean((found["mean"].to_numpy() - y) ** 2)), float(covered.mean())


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def adapting(
    groups: str = "shared,binary,stroke", each: int = 2, rows: int = 200, kind: str = "MultiTask"
):
    """EACH site is local in turn, and the others keep ROWS rows. KIND may be Invariant."""
    warnings.simplefilter("ignore")
    records = []
    for name, earlier, (X, y) in sites(groups, each, rows):
        network = shared(estimator(y, kind).fit(*earlier))
        for n in (n for n in SIZES if n + LEAST_TESTED <= len(y)):
            local, seconds = timed(network.adapt, X[:n], y[:n])
            both = pd.concat([earlier[0], X[:n]]), np.r_[earlier[1], y[:n]]
            joint, longer = timed(estimator(y).fit, *both, np.r_[earlier[2], ["here"] * n])
            error, coverage = scored(local, X[n:], y[n:])
            record = {"table": name, "rows": n, "time": seconds / longer, "coverage": coverage}
            record["error"] = error / scored(joint, X[n:], y[n:], task="here")[0]
            records.append(record | {"vague": local.vague_weight_})
            print(*(f"{x:.3f}" if isinstance(x, float) else x for x in records[-1].values()))
    table = pd.DataFrame(records)
    for by in ("table", "rows", lambda _: "all"):
        ratios = np.exp(np.log(table[["error", "time"]]).groupby(table.get(by, by)).mean())
        grouped = table.groupby(by)
        worst = grouped[["error", "time"]].max().add_prefix("worst ")
        print(ratios.join([worst, grouped["coverage"].mean(), grouped.size().rename("n")]).round(3))


def again(groups: str = "shared,binary,stroke", each: int = 2, rows: int = 200):
    """Batches of 10, 20 and 70 rows, each from the last one's file, beside one update with all."""
    warnings.simplefilter("ignore")
    records = []
    for name, earlier, (X, y) in sites(groups, each, rows):
        if len(y) < (n := SIZES[-1]) + LEAST_TESTED:
            continue
        local = network = shared(estimator(y).fit(*earlier))
        for batch in map(slice, (0, *SIZES), SIZES):
            local = shared(local.adapt(X[batch], y[batch]))
        fits = local, network.adapt(X[:n], y[:n])
        found, once = (fit.predict_draws(X[n:])["expected"].to_numpy() for fit in fits)
        shift = np.sqrt(np.mean(((found.mean(0) - once.mean(0)) / once.std(0)) ** 2))
        errors = [scored(fit, X[n:], y[n:])[0] for fit in fits]
        records.append((name, shift, np.median(found.std(0) / once.std(0)), errors[0] / errors[1]))
        print(*(f"{x:.3f}" if isinstance(x, float) else x for x in records[-1]))
    print(pd.DataFrame(records, columns=["table", "shift", "width", "error"]).describe().round(3))


def alone(X, y, new):
    """Ridge or penalised logistic regression, with the penalty chosen by cross-validation."""
    x, new = numeric(X.dropna(axis=1, how="all"), new[X.dropna(axis=1, how="all").columns])
    x, new = np.nan_to_num(x, posinf=0, neginf=0), np.nan_to_num(new, posinf=0, neginf=0)
    if y.dtype == int:
        model = LogisticRegressionCV(Cs=np.logspace(-3, 2, 11), scoring="neg_log_loss", cv=5)
        return model.fit(x, y).predict_proba(new)
    return RidgeCV(np.logspace(-3, 3, 13)).fit(x, y).predict(new)


def no_harm(groups: str = "shared,binary,stroke", each: int = 2, rows: int = 200, n: int = 100):
    """The site's strongest number is mirrored, or events are dropped elsewhere to a quarter."""
    warnings.simplefilter("ignore")
    records = []
    for name, earlier, (X, y) in sites(groups, each, rows):
        if len(y) < n + 50 or (y.dtype == int and np.bincount(y[:n], minlength=2).min() < 5):
            continue
        numbers = X.select_dtypes("number")
        strongest = numbers.corrwith(pd.Series(y, X.index)).abs().idxmax()
        ends = numbers[strongest].min() + numbers[strongest].max()
        middle = ends / 2 if numbers[strongest].nunique() == 2 else numbers[strongest].mean()
        cases = {"reversed": (earlier, X.assign(**{strongest: 2 * middle - X[strongest]}))}
        if y.dtype == int:
            events, rate = earlier[1] == 1, y.mean() / 4
            keep = rate / (1 - rate) * (~events).sum() / events.sum()
            kept = ~events | (np.random.default_rng(0).random(len(events)) < keep)
            cases["base rate"] = [part[kept] for part in earlier], X
        for case, (before, X) in cases.items():
            local = shared(estimator(y).fit(*before)).adapt(X[:n], y[:n])
            own = alone(X[:n], y[:n], X[n:])
            error = log_loss(y[n:], own) if y.dtype == int else np.sqrt(np.mean((own - y[n:]) ** 2))
            records.append(
                (case, name, scored(local, X[n:], y[n:])[0] / error, local.vague_weight_)
            )
            print(*(f"{x:.3f}" if isinstance(x, float) else x for x in records[-1]))
    ratios = pd.DataFrame(records).groupby(0)[2]
    print(ratios.agg([lambda x: np.exp(np.log(x).mean()), "max", "size"]).round(3))
