"""A fit in plain words and tables."""

import numpy as np
import pandas as pd

from bayes_transfer.diagnostics.summaries import Explanation, listed
from bayes_transfer.invariance.sets import ROLES
from bayes_transfer.invariance.verdict import LEVEL, TOLERANCE_ROWS, Findings
from bayes_transfer.regression.results import reporting
from bayes_transfer.regression.results.effects import Effects
from bayes_transfer.regression.results.fitted import Fitted

PREDICTORS_SHOWN = 30


class Summary(Explanation):
    """Text that explains a fit.

    Attributes
    ----------
    paragraphs : list of str
    predictors : pandas.DataFrame
        Each one's probability of being invariant, irrelevant or unstable. The last two are NaN
        for one that screening set aside.
    coefficients : pandas.DataFrame
        The table of ``effects()``.
    weights : pandas.Series
        Each member's weight in the predictions.
    """

    predictors: pd.DataFrame
    coefficients: pd.DataFrame
    weights: pd.Series


def summarise(fitted: Fitted[Findings], effects: Effects | None) -> Summary:
    """The verdict, the model, the predictions, the data, the effects and what to be wary of."""
    predictors, table = roles(fitted), reporting.coefficients(fitted, effects)
    # Where no set holds, slopes that differ are no sign that a predictor follows the outcome.
    holds = fitted.findings.verdict != "none"
    unstable = list(predictors.index[(predictors["unstable"] > 0.5) & holds])
    text = [describe_verdict(fitted), reporting.describe_model(fitted), _predictions(fitted)]
    text += reporting.describe_data(fitted)
    text += [reporting.describe_effects(fitted, effects, unstable), _cautions(fitted)]
    summary = Summary.of(text, leading(predictors), "{:.2f}".format, reporting.brief_effects(table))
    summary.predictors, summary.coefficients = predictors, table
    summary.weights = pd.Series(fitted.weights, name="weight", dtype=float)
    return summary


def roles(fitted: Fitted[Findings]) -> pd.DataFrame:
    """Predictor x role."""
    table = np.where(fitted.facts.varied[:, None], [0, np.nan, np.nan], [0.0, 1, 0])
    table[fitted.findings.searched] = fitted.findings.sets.roles
    return pd.DataFrame(table, pd.Index(fitted.schema.names, name="predictor"), list(ROLES))


def leading(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of `roles` that are worth showing, the most probably invariant first."""
    ordered = table.dropna().sort_values(["invariant", "unstable"], ascending=False, kind="stable")
    return ordered.drop(ordered.nsmallest(len(ordered), "irrelevant").index[PREDICTORS_SHOWN:])


def sets(fitted: Fitted[Findings]) -> pd.DataFrame:
    """The most probable sets, as tuples of names."""
    names = np.array(fitted.schema.names, object)[fitted.findings.searched]
    posterior = fitted.findings.sets
    members = [tuple(names[chosen]) for chosen in posterior.members]
    return pd.DataFrame({"predictors": members, "probability": posterior.probability})


def is_undisputed(fitted: Fitted[Findings]) -> bool:
    """Whether the best set is invariant, and a test at the customary level agrees."""
    return fitted.findings.verdict == "invariant" and fitted.findings.check.p_value >= 0.05


def describe_verdict(fitted: Fitted[Findings]) -> str:
    table, best = roles(fitted), sets(fitted).iloc[0]
    names, check = listed(best["predictors"]), fitted.findings.check
    count = len(fitted.labels.sites)
    where = "both environments" if count == 2 else f"all {count} environments"
    unstable = listed(table.index[table["unstable"] > 0.5])
    breaks = f" The target's relation to {unstable} differs between them." if unstable else ""
    if fitted.findings.verdict == "invariant" and not is_undisputed(fitted):
        return (
            f"Verdict: invariant, but in doubt. Given {names or 'no predictor'}, a test suggests "
            f"that the environments still differ (p = {check.p_value:.2g}), though the set is "
            f"rejected only below {LEVEL}. It has probability {best['probability']:.2f}.{breaks}"
        )
    if fitted.findings.verdict == "invariant" and not names:
        return f"Verdict: invariant. The target behaves alike in {where}, but no predictor helps."
    if fitted.findings.verdict == "invariant":
        return (
            f"Verdict: invariant. Given {names}, the target behaves the same way in {where}, as "
            f"far as the data can tell (this set has probability {best['probability']:.2f}; a "
            f"test of the differences gives p = {check.p_value:.2g}).{breaks}"
        )
    if fitted.findings.verdict == "approximate":
        return (
            f"Verdict: approximate. No set of predictors is exactly invariant, but given {names} "
            f"the target behaves much the same in {where}: fitting each by itself would gain only "
            f"{check.drift / 2:.3f} in log score per row.{breaks}"
        )
    closest = (
        f"The closest set is {names}, but it still differs much between them or predicts poorly."
        if names
        else "Leaving out every predictor comes closest."
    )
    return f"Verdict: none. No useful set of predictors is invariant across {where}. {closest}"


def _predictions(fitted: Fitted[Findings]) -> str:
    ranked = sorted((m for m in fitted.members if m.weight > 0), key=lambda m: -m.weight)
    parts = "; ".join(f"{member.name} ({member.weight:.0%})" for member in ranked)
    if len(ranked) == 1:
        return f"Predictions at a new environment come from one model, {ranked[0].name}."
    return f"Predictions at a new environment come from a stack of models: {parts}."


def _cautions(fitted: Fitted[Findings]) -> str:
    found, notes = fitted.findings, []
    if found.verdict == "approximate":
        notes.append(
            "The probabilities of sets and predictors are those of approximate invariance: they "
            f"overlook differences that {TOLERANCE_ROWS} rows per environment would not show."
        )
    if found.verdict == "none":
        notes.append("The sets' probabilities assume that one holds, so they show the closest.")
    if len(found.searched) < len(fitted.design.terms.kept):
        notes.append(f"Sets were searched among the {len(found.searched)} strongest predictors.")
    if not np.isnan(disagreement := found.sets.disagreement):
        notes.append(
            "The sets were too many to enumerate. Two independent stochastic searches differ by "
            f"at most {disagreement:.2f} in any predictor's probability."
        )
    if len(fitted.labels.sites) < 4:
        notes.append(
            "With so few environments, how much a new one may differ rests largely on the prior."
        )
    cause = (
        "Invariance does not show cause and effect: a consequence of the target is invariant too "
        "if no environment disturbed it."
        if fitted.findings.verdict == "invariant"
        else "Nothing here says what drives the target."
    )
    return " ".join([*notes, cause])
