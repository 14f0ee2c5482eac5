"""Redraw the thesis's Figures 3.10 and 3.11. There are six training tasks beside the target."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bayes_transfer.invariance.classical import MSDARegressor
from bayes_transfer.multitask import classical
from bayes_transfer.multitask.solvers import Known, constrained
from tests.benchmarks.multitask.generator import TARGET, draw

# The thesis does not give the target's labelled rows where it does not vary them.
LABELLED = 50
OWN, EM = "target only", "EM, true set"
METHODS = {
    OWN: "0.4",
    EM: "#0072b2",
    "EM, true set, unlabelled rows": "#56b4e9",
    "EM, chosen set": "#009e73",
    "feature learning": "#cc79a7",
    "pooled": "#d55e00",
    "mSDA": "#e69f00",
    "naive plug-in": "#d55e00",
    "constrained, true set": "#0072b2",
    "constrained, chosen set": "#009e73",
    "constrained, infinite data": "k",
}


def predict(method, run):
    true_set, known = {"invariant": run.truth.invariant_set}, ~np.isnan(run.y)
    if method == "constrained, infinite data":
        return with_the_truth(run)
    if method == "mSDA":
        unlabelled = run.X[~known] if not known.all() else None
        fitted = MSDARegressor(activation="linear").fit(
            run.X[known], run.y[known], None, unlabelled
        )
        return fitted.predict(run.X_test)
    estimator = {
        OWN: classical.TargetOnlyRegressor(TARGET),
        "pooled": classical.PooledRegressor(TARGET),
        "feature learning": classical.FeatureLearningRegressor(TARGET),
        "naive plug-in": classical.PlugInRegressor(TARGET, **true_set),
        "constrained, true set": classical.ConstrainedRegressor(TARGET, **true_set),
        "constrained, chosen set": classical.ConstrainedRegressor(TARGET, random_state=0),
        "EM, chosen set": classical.EMRegressor(TARGET, random_state=0),
    }.get(method, classical.EMRegressor(TARGET, **true_set))
    used = known if method in (EM, "EM, chosen set") else slice(None)
    with warnings.catch_warnings(action="ignore"):
        return estimator.fit(run.X[used], run.y[used], run.task[used]).predict(run.X_test)


def with_the_truth(run):
    """The test rows are the population: their moments, and their regression on the true set."""
    x = np.c_[np.ones(len(run.X_test)), run.X_test]
    shared = np.r_[True, run.X.columns.isin(run.truth.invariant_set)]
    alpha, (squares,), *_ = np.linalg.lstsq(x[:, shared], run.y_test)
    known = Known(x.T @ x / len(x), shared, alpha, squares / len(x))
    own = (run.task == TARGET) & ~np.isnan(run.y)
    return x @ constrained(known, np.c_[np.ones(own.sum()), run.X[own], run.y[own]])


def experiment(methods, values, settings, repeats):
    """Each method's test error, by the value that is varied and the repetition."""
    records = []
    for value in values:
        for seed in range(repeats):
            run = draw(seed, **{"labelled": LABELLED, "sources": 6, **settings(value)})
            errors = {method: run.error(predict(method, run)) for method in methods}
            records.append({"value": value, **errors})
    return pd.DataFrame(records).set_index("value")


def wins(table, reference):
    return 100 * table.drop(columns=reference).lt(table[reference], axis=0).groupby("value").mean()


def lines(ax, table, xlabel, ylabel):
    for method, values in table.items():
        dashes = ":" if method == "mSDA" else "-"
        ax.plot(table.index.astype(str), values, f"o{dashes}", color=METHODS[method], label=method)
    ax.set(xlabel=xlabel, ylabel=ylabel)
    if ylabel.startswith("%"):
        ax.axhline(50, color="0.8", zorder=0)
        ax.set_ylim(-3, 103)
    ax.legend(frameon=False, fontsize=8, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    print(f"{ylabel}, by {xlabel.lower()}\n{table.round(2).T.to_string()}\n", flush=True)


def figures(folder: Path, repeats: int = 100):
    """Write both figures to FOLDER as PNG, and print what they show."""
    folder.mkdir(parents=True, exist_ok=True)
    names, better = list(METHODS), "% of runs better than"
    first, second = (Figure((11, height), layout="constrained") for height in (9, 4.5))
    axes = [*first.subplots(2, 2).ravel(), *second.subplots(1, 2)]

    def plenty(labelled):
        return {"labelled": labelled, "unlabelled": 50_000, "rows": 6000}

    table = experiment([OWN, *names[7:]], [20, 50, 200], plenty, repeats)
    lines(axes[0], wins(table, OWN), "Labelled target rows", f"{better} {OWN}")

    methods, amounts = [*names[1:3], "mSDA"], [20, 100, 500]
    table = experiment(methods, amounts, lambda n: {"unlabelled": n, "rows": 500}, repeats)
    lines(axes[1], wins(table, EM), "Unlabelled target rows", f"{better} {EM}")

    table = experiment(names[:7], [50, 200, 900], lambda n: {"unlabelled": 100, "rows": n}, repeats)
    lines(axes[2], np.log(table).groupby("value").mean(), "Rows per training task", "log test MSE")
    lines(axes[3], wins(table, OWN), "Rows per training task", f"{better} {OWN}")

    axes[4].hist((table[OWN] - table[EM]).loc[[900]], 30, color=METHODS[EM])
    axes[4].axvline(0, color="0.4")
    axes[4].set(xlabel=f"Test MSE of {OWN} less that of {EM}", ylabel="Runs")

    def split(causes):
        return {"n_causes": causes, "n_effects": 6 - causes}

    table = experiment([OWN, EM, "feature learning", "pooled"], range(1, 7), split, repeats)
    lines(axes[5], wins(table, OWN), "Size of the invariant set", f"{better} {OWN}")
    first.savefig(folder / "figure-3.10.png", dpi=110)
    second.savefig(folder / "figure-3.11.png", dpi=110)
