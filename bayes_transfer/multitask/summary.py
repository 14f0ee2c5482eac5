"""A fit in plain words and tables."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from bayes_transfer.diagnostics.pages import figure
from bayes_transfer.diagnostics.summaries import Explanation, listed
from bayes_transfer.multitask.checks import MISFIT, Checks, Findings
from bayes_transfer.regression.model.hierarchy import LEAST_DISTANCE
from bayes_transfer.regression.results import pointwise, reporting
from bayes_transfer.regression.results.effects import Effects
from bayes_transfer.regression.results.fitted import Fitted

TASKS_SHOWN = 30
# These choose the summary's words: a slight drift, and a task that strays.
_SLIGHT_DRIFT = 0.2
_STRAYING = 2.0


class Summary(Explanation):
    """Text that explains a fit.

    Attributes
    ----------
    paragraphs : list of str
    tasks : pandas.DataFrame
        Each task's ``labelled`` and ``unlabelled`` rows, the share of its predictors' cells that
        are ``missing``, its ``noise`` if the family has one, and its ``distance`` from the others,
        which is about 1 for a typical task. Then ``error``, ``own_error`` and ``gain``, as in
        ``check_tasks``.
    coefficients : pandas.DataFrame
        The table of ``effects()``.
    """

    tasks: pd.DataFrame
    coefficients: pd.DataFrame


def summarise(fitted: Fitted[Findings], checks: Checks, effects: Effects | None) -> Summary:
    """Explain what is shared, what that gained, and what to be wary of."""
    checked = checks.table(fitted, 0.9)
    table = _tasks(fitted, checked)
    paragraphs = [describe_sharing(fitted), *_gain(table), reporting.describe_model(fitted)]
    paragraphs += [*_cautions(table, checked), *reporting.describe_data(fitted)]
    paragraphs.append(reporting.describe_effects(fitted, effects))
    found = reporting.coefficients(fitted, effects)
    summary = Summary.of(paragraphs, smallest(table), figure, reporting.brief_effects(found))
    summary.tasks, summary.coefficients = table, found
    return summary


def smallest(table: pd.DataFrame) -> pd.DataFrame:
    """The tasks that are worth showing: those with the fewest labels, which borrow most."""
    return table.sort_values("labelled", kind="stable").head(TASKS_SHOWN)


def sets(fitted: Fitted[Findings]) -> pd.DataFrame:
    """See ``MultiTaskRegressor.sets_``."""
    found = fitted.findings.sets
    names = np.array(fitted.schema.names, dtype=object)[fitted.design.terms.kept]
    members = [tuple(names[chosen]) for chosen in found.members]
    columns = {"predictors": members, "probability": found.probability, "drift": found.drift}
    return pd.DataFrame(columns)


def _tasks(fitted: Fitted[Findings], checks: pd.DataFrame) -> pd.DataFrame:
    """See `Summary`. Noise and distance are those of the member with the most weight."""
    facts, tasks = fitted.facts, len(checks)
    posterior = pointwise.posterior(fitted, max(fitted.members, key=lambda member: member.weight))
    table = checks[["labelled"]].assign(
        unlabelled=facts.counts[:, 1],
        missing=1 - facts.measured[:, fitted.design.terms.kept].mean(axis=1),
    )
    typical = posterior[posterior.keys() & {"task_noise", "departure"}].median(["chain", "draw"])
    if "task_noise" in typical:
        table["noise"] = typical["task_noise"].to_numpy()[:tasks]
    departures = typical["departure"].to_numpy()[:tasks] if "departure" in typical else np.nan
    table["distance"] = LEAST_DISTANCE + departures
    return table.join(checks[["error", "own_error", "gain"]])


def describe_sharing(fitted: Fitted[Findings]) -> str:
    best, everything = sets(fitted).iloc[0], fitted.findings.sets.members[0].all()
    names = "all the predictors" if everything else listed(best["predictors"])
    how = "given" if fitted.findings.sets.given else f"probability {best['probability']:.2f}"
    if not names:
        return "The invariant set was given as empty, so tasks are only taken to be similar."
    if np.count_nonzero(fitted.facts.counts[:, 0]) < 2:
        return "Only one task has labels, so how tasks differ is assumed, not learnt."
    closeness = "nearly the same" if best["drift"] < _SLIGHT_DRIFT else "similar, but not the same,"
    rest = "" if everything else " How the other predictors add to it is each task's own."
    return (
        f"Tasks share the regression of the target on {names} ({how}). Apart from its level, it "
        f"is {closeness} in all {len(fitted.labels.sites)} tasks: it drifts between them by about "
        f"{best['drift']:.2f} times its noise.{rest}"
    )


def _gain(table: pd.DataFrame) -> Iterator[str]:
    for name, task in smallest(table.dropna(subset="gain")).head(1).iterrows():
        yield (
            f"In {name}, with {task['labelled']:,.0f} labelled rows, the leave-one-out error is "
            f"{figure(task['error'])}, against {figure(task['own_error'])} for a ridge regression "
            "on its own rows."
        )


def _cautions(table: pd.DataFrame, checks: pd.DataFrame) -> Iterator[str]:
    if len(straying := table.index[table["distance"] > _STRAYING]):
        yield f"Unlike the other tasks, and so borrowing less: {listed(straying)}."
    if len(unlabelled := table.index[table["labelled"] == 0]):
        yield (
            f"No labels in {listed(unlabelled)}: predictions there assume a task like the others, "
            "and nothing in the data can check that."
        )
    if len(misfit := table.index[checks["pvalue"] < MISFIT]):
        yield (
            f"The outcomes in {listed(misfit)} do not follow their predictive distributions "
            "closely. See their coverage in the checks."
        )
