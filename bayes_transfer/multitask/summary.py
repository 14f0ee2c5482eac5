"""A fit in plain words and tables."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import stats

from bayes_transfer.diagnostics.pages import figure
from bayes_transfer.diagnostics.summaries import Explanation, listed
from bayes_transfer.multitask.evidence import LEAST_DEPARTURE
from bayes_transfer.multitask.fitted import Fitted

TASKS_SHOWN = 30
_SLIGHT_DRIFT = 0.2
_STRAYING = 2.0
_MISFIT = 0.001


class Summary(Explanation):
    """Text that explains a fit.

    Attributes
    ----------
    paragraphs : list of str
    tasks : pandas.DataFrame
        Each task's ``labelled`` and ``unlabelled`` rows, the share of its predictors' cells that
        are ``missing``, its ``noise``, and its ``distance`` from the others, which is about 1 for
        a typical task. Then ``error``, ``own_error`` and ``gain``, as in ``check_tasks``.
    coefficients : pandas.DataFrame
        By task and straight term, the slope per unit of its column, and its 90% interval. A level's
        is its difference from the mean of its factor's levels.
    """

    tasks: pd.DataFrame
    coefficients: pd.DataFrame


def summarise(fitted: Fitted, checks: pd.DataFrame) -> Summary:
    """Explain what is shared, what that gained, and what to be wary of, given `check_tasks`."""
    table = _tasks(fitted, checks)
    paragraphs = [_sharing(fitted), *_gain(table), *_cautions(fitted, table, checks)]
    summary = Summary.of(paragraphs, smallest(table), figure)
    summary.tasks, summary.coefficients = table, coefficients(fitted)
    return summary


def overview(fitted: Fitted) -> tuple[str, pd.DataFrame]:
    """What is shared, and what that gained in the smallest tasks."""
    return _sharing(fitted), smallest(errors(fitted))


def smallest(table: pd.DataFrame) -> pd.DataFrame:
    """The tasks that are worth showing: those with the fewest labels, which borrow most."""
    return table.sort_values("labelled", kind="stable").head(TASKS_SHOWN)


def sets(fitted: Fitted) -> pd.DataFrame:
    """See ``MultiTaskRegressor.sets_``."""
    found = fitted.arrays.sets
    names = np.array(fitted.schema.names, dtype=object)[fitted.arrays.design.kept]
    members = [tuple(names[chosen]) for chosen in found.members]
    return pd.DataFrame(
        {"predictors": members, "probability": found.probability, "drift": found.drift}
    )


def errors(fitted: Fitted) -> pd.DataFrame:
    """The first four columns of `check_tasks`, which cost no test."""
    left, unit = fitted.arrays.left_out, fitted.arrays.design.unit
    residuals = pd.DataFrame({"error": left.residual, "own_error": left.own_residual})
    squares = ((unit * residuals) ** 2).groupby(fitted.arrays.task).mean()
    gain = 1 - squares["error"] / squares["own_error"].where(squares["own_error"] > 0)
    table = _by_task(fitted, (squares**0.5).assign(gain=gain))
    table.insert(0, "labelled", fitted.arrays.seen[:, -1].astype(int))
    return table


def check_tasks(fitted: Fitted, prob: float) -> pd.DataFrame:
    """See `MultiTaskRegressor.check_tasks`."""
    left, unit, task = fitted.arrays.left_out, fitted.arrays.design.unit, fitted.arrays.task
    rows = {
        "log_score": left.log_density - np.log(unit),
        "coverage": np.abs(left.rank - 0.5) <= prob / 2,
    }
    table = pd.DataFrame(rows).groupby(task).mean()
    table["pvalue"] = [stats.kstest(left.rank[task == k], "uniform").pvalue for k in table.index]
    return errors(fitted).join(_by_task(fitted, table))


def _by_task(fitted: Fitted, table: pd.DataFrame) -> pd.DataFrame:
    """A table of some tasks' positions, as one of all their names."""
    return table.reindex(range(len(fitted.tasks))).set_axis(pd.Index(fitted.tasks, name="task"))


def _tasks(fitted: Fitted, checks: pd.DataFrame) -> pd.DataFrame:
    """See `Summary`."""
    seen = fitted.arrays.seen
    medians = (
        fitted.idata["posterior"].dataset[["task_noise", "departure"]].median(["chain", "draw"])
    )
    described = checks[["labelled"]].assign(
        unlabelled=(seen[:, 0] - seen[:, -1]).astype(int),
        missing=1 - _values_by_predictor(fitted).mean(axis=1) / seen[:, 0],
        noise=medians["task_noise"].to_numpy(),
        distance=LEAST_DEPARTURE + medians["departure"].to_numpy(),
    )
    return described.join(checks[["error", "own_error", "gain"]])


def coefficients(fitted: Fitted) -> pd.DataFrame:
    """See `Summary`."""
    design, (drawn, _) = fitted.arrays.design, fitted.draws(1000)
    straight = len(design.encoding.source)
    per_unit = design.encoding.contrasts()[:straight] / design.encoding.scale[:, None]
    lower, upper = np.quantile(per_unit @ drawn[:, 1:], [0.05, 0.95], axis=2)
    parts = {"mean": fitted.arrays.mean[:, 1:] @ per_unit.T, "lower": lower, "upper": upper}
    terms = design.names(fitted.schema)[1 : 1 + straight]
    index = pd.MultiIndex.from_product([fitted.tasks, terms], names=["task", "term"])
    return pd.DataFrame({name: values.ravel() for name, values in parts.items()}, index)


def _values_by_predictor(fitted: Fitted) -> np.ndarray:
    first = np.unique(fitted.arrays.design.encoding.source, return_index=True)[1]
    return fitted.arrays.seen[:, 1 + first]


def _sharing(fitted: Fitted) -> str:
    best, everything = sets(fitted).iloc[0], fitted.arrays.sets.members[0].all()
    names = "all the predictors" if everything else listed(best["predictors"])
    how = "given" if fitted.given else f"probability {best['probability']:.2f}"
    if not names:
        return "The invariant set was given as empty, so tasks are only taken to be similar."
    if np.count_nonzero(fitted.arrays.seen[:, -1]) < 2:
        return "Only one task has labels, so how tasks differ is assumed, not learnt."
    closeness = "nearly the same" if best["drift"] < _SLIGHT_DRIFT else "similar, but not the same,"
    rest = "" if everything else " How the other predictors add to it is each task's own."
    return (
        f"Tasks share the regression of the target on {names} ({how}). Apart from its level, it "
        f"is {closeness} in all {len(fitted.tasks)} tasks: it drifts between them by about "
        f"{best['drift']:.2f} times its noise.{rest}"
    )


def _gain(table: pd.DataFrame) -> Iterator[str]:
    for name, task in smallest(table.dropna()).head(1).iterrows():
        yield (
            f"In {name}, with {task['labelled']:,.0f} labelled rows, the leave-one-out error is "
            f"{figure(task['error'])}, against {figure(task['own_error'])} for a ridge regression "
            "on its own rows."
        )


def _cautions(fitted: Fitted, table: pd.DataFrame, checks: pd.DataFrame) -> Iterator[str]:
    if len(straying := table.index[table["distance"] > _STRAYING]):
        yield f"Unlike the other tasks, and so borrowing less: {listed(straying)}."
    if len(unlabelled := table.index[table["labelled"] == 0]):
        yield (
            f"No labels in {listed(unlabelled)}: predictions there assume a task like the others, "
            "and nothing in the data can check that."
        )
    if len(misfit := table.index[checks["pvalue"] < _MISFIT]):
        yield (
            f"The errors are not normal in {listed(misfit)}. See their coverage in the checks, "
            "and consider transforming the target."
        )
    if table["missing"].any():
        absent = (_values_by_predictor(fitted) == 0).any(axis=0)
        names = [fitted.schema.names[j] for j in fitted.arrays.design.kept[absent]]
        yield (
            "Gaps are assumed to be missing at random: whether a value is missing may depend on "
            "the task and on what was measured, but not on the value itself."
        ) + (
            f" Where a task never measured {listed(names)}, the other tasks stand in for it."
            if names
            else ""
        )
