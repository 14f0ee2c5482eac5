"""The thesis's generator: a target task with few labels beside larger ones."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bayes_transfer as bt
from bayes_transfer.multitask import classical

TARGET = "target"


@dataclass(frozen=True)
class Run:
    """Training rows, test rows of the target task, and the truth."""

    X: pd.DataFrame
    y: np.ndarray
    task: np.ndarray
    X_test: pd.DataFrame
    y_test: np.ndarray
    truth: object

    def fit(self, estimator):
        return estimator.fit(self.X, self.y, self.task)

    def error(self, predicted):
        return float(np.mean((predicted - self.y_test) ** 2))


def draw(seed, labelled, unlabelled=0, sources=5, rows=900, tested=20_000, **options):
    data = bt.invariance.simulate_environments(
        sources,
        rows,
        n_test_environments=1,
        n_test_rows=labelled + unlabelled + tested,
        random_state=seed,
        **options,
    )
    own = labelled + unlabelled
    return Run(
        pd.concat([data.X, data.X_test[:own]], ignore_index=True),
        np.r_[data.y, data.y_test[:labelled], np.full(unlabelled, np.nan)],
        np.r_[data.environment.to_numpy(), [TARGET] * own],
        data.X_test[own:],
        data.y_test[own:].to_numpy(),
        data,
    )


def ridge():
    return make_pipeline(StandardScaler(), RidgeCV(np.logspace(-3, 3, 13)))


def converged(estimator, *table):
    """Fit, and say whether the convergence check was passed."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        estimator.fit(*table)
    return not any(issubclass(warning.category, bt.ConvergenceWarning) for warning in caught)


def generator(runs: int = 100, unlabelled: int = 0, first_seed: int = 0, inference: str = "auto"):
    """RUNS for each of 10, 20, 50 and 100 labelled rows, with 6 tasks in all."""
    records = []
    for i, labelled in enumerate(np.repeat([10, 20, 50, 100], runs)):
        run = draw(first_seed + i, int(labelled), unlabelled, tested=2000)
        model = bt.MultiTaskRegressor(inference=inference, progressbar=False, random_state=i)
        record = {"labelled": labelled, "converged": converged(model, run.X, run.y, run.task)}
        peers = {
            "least squares": classical.TargetOnlyRegressor(TARGET),
            "EM, true set": classical.EMRegressor(TARGET, invariant=run.truth.invariant_set),
            "EM, chosen set": classical.EMRegressor(TARGET, random_state=i),
        }
        with warnings.catch_warnings(action="ignore"):
            predicted = {name: run.fit(peer).predict(run.X_test) for name, peer in peers.items()}
        own = (run.task == TARGET) & ~np.isnan(run.y)
        predicted["ridge"] = ridge().fit(run.X[own], run.y[own]).predict(run.X_test)
        predicted["Bayes"] = model.predict(run.X_test, TARGET)
        interval, y = model.predict_interval(run.X_test[:500], TARGET), run.y_test[:500]
        record["coverage"] = float(((interval["lower"] <= y) & (y <= interval["upper"])).mean())
        record["true set"] = list(model.sets_["predictors"][0]) == run.truth.invariant_set
        records.append(record | {name: run.error(values) for name, values in predicted.items()})

    table = pd.DataFrame(records).set_index("labelled")
    errors = table[list(predicted)]
    bayes, others = errors["Bayes"], errors.drop(columns="Bayes")
    for title, values, finish in [
        ("Shares", table.drop(columns=list(predicted)), None),
        ("Mean MSE", errors, None),
        ("Share of runs in which Bayes has the lower MSE", others.gt(bayes, axis=0), None),
        (
            "Bayes's MSE over the other's, geometric mean",
            np.log(others.rdiv(bayes, axis=0)),
            np.exp,
        ),
    ]:
        means = pd.concat([values.groupby("labelled").mean(), values.mean().to_frame("all").T])
        print(f"{title}\n{(finish(means) if finish else means).round(3).to_string()}\n")
