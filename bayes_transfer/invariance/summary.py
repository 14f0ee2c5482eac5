"""A fit in plain words and tables."""

from __future__ import annotations

import numpy as np
import pandas as pd

from bayes_transfer.diagnostics.pages import figure
from bayes_transfer.diagnostics.summaries import Explanation, listed
from bayes_transfer.invariance.fitted import Fitted
from bayes_transfer.invariance.sets import ROLES
from bayes_transfer.invariance.verdict import TOLERANCE_ROWS

PREDICTORS_SHOWN = 30
_CANDIDATES = {
    "invariant": "the most stable sets",
    "varying": "the varying-coefficient model",
    "pooled": "a pooled straight-line fit",
    "pooled with curves": "a pooled fit with curves",
}


class Summary(Explanation):
    """Text that explains a fit.

    Attributes
    ----------
    paragraphs : list of str
    predictors : pandas.DataFrame
        Each one's probability of being invariant, irrelevant or unstable. The last two are NaN
        for one that screening set aside.
    coefficients : pandas.DataFrame
        Each straight term's slope per unit of its column, and its 90% interval at a new
        environment. A level's is its difference from the factor's other levels.
    weights : pandas.Series
        Each candidate's share in the predictions.
    """

    predictors: pd.DataFrame
    coefficients: pd.DataFrame
    weights: pd.Series


def summarise(fitted: Fitted) -> Summary:
    """Explain the verdict, the predictions and the intervals."""
    paragraphs = [_verdict(fitted), _predictions(fitted), _intervals(fitted), *_cautions(fitted)]
    summary = Summary.of(paragraphs, leading(roles(fitted)), "{:.2f}".format)
    summary.predictors = roles(fitted)
    summary.coefficients = coefficients(fitted)
    summary.weights = pd.Series(fitted.weights, name="weight")
    return summary


def overview(fitted: Fitted) -> tuple[str, pd.DataFrame]:
    """The verdict, and the leading predictors' roles."""
    return _verdict(fitted), leading(roles(fitted)).round(2)


def roles(fitted: Fitted) -> pd.DataFrame:
    """Predictor x role."""
    table = np.where(fitted.arrays.varied[:, None], [0, np.nan, np.nan], [0.0, 1, 0])
    table[fitted.arrays.kept] = fitted.arrays.sets.roles
    return pd.DataFrame(table, pd.Index(fitted.schema.names, name="predictor"), list(ROLES))


def leading(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of `roles` that are worth showing, the most probably invariant first."""
    ordered = table.dropna().sort_values(["invariant", "unstable"], ascending=False, kind="stable")
    return ordered.drop(ordered.nsmallest(len(ordered), "irrelevant").index[PREDICTORS_SHOWN:])


def sets(fitted: Fitted) -> pd.DataFrame:
    """The most probable sets, as tuples of names."""
    names, posterior = np.array(fitted.used.names, dtype=object), fitted.arrays.sets
    members = [tuple(names[chosen]) for chosen in posterior.members]
    return pd.DataFrame({"predictors": members, "probability": posterior.probability})


def coefficients(fitted: Fitted) -> pd.DataFrame:
    """See `Summary`."""
    encoding, predictive = fitted.arrays.encoding, fitted.arrays.predictive
    mean = per_unit(fitted, predictive.mean)
    half = np.quantile(np.abs(per_unit(fitted, predictive.departures)), 0.9, axis=0)
    terms = pd.Index(encoding.names(fitted.used)[: len(mean)], name="term")
    return pd.DataFrame({"mean": mean, "lower": mean - half, "upper": mean + half}, terms)


def per_unit(fitted: Fitted, values: np.ndarray) -> np.ndarray:
    """Coefficients over the design as slopes of the straight terms, in their columns' units."""
    encoding = fitted.arrays.encoding
    return (values[..., 1:] @ encoding.contrasts())[..., : len(encoding.source)] / encoding.scale


def _verdict(fitted: Fitted) -> str:
    table, best = roles(fitted), sets(fitted).iloc[0]
    names, check = listed(best["predictors"]), fitted.arrays.check
    count = len(fitted.environments)
    where = "both environments" if count == 2 else f"all {count} environments"
    unstable = listed(table.index[table["unstable"] > 0.5])
    breaks = f" The target's relation to {unstable} differs between them." if unstable else ""
    if fitted.verdict == "invariant" and not names:
        return f"Verdict: invariant. The target behaves alike in {where}, but no predictor helps."
    if fitted.verdict == "invariant":
        return (
            f"Verdict: invariant. Given {names}, the target behaves the same way in {where}, as "
            f"far as the data can tell (this set has probability {best['probability']:.2f}; a "
            f"test of the differences gives p = {check.p_value:.2g}).{breaks}"
        )
    if fitted.verdict == "approximate":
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


def _predictions(fitted: Fitted) -> str:
    encoding = fitted.arrays.encoding
    bent = dict.fromkeys(encoding.owner[len(encoding.source) :])
    curves = (
        f" Curves were fitted for {listed(fitted.used.names[j] for j in bent)}." if bent else ""
    )
    if len(fitted.weights) == 1:
        return f"Predictions average over the invariant sets, by their probabilities.{curves}"
    ranked = sorted(fitted.weights.items(), key=lambda pair: -pair[1])
    blend = listed(f"{_CANDIDATES[name]} ({weight:.0%})" for name, weight in ranked)
    anchored = " Rows with unusual values of the other predictors get the sets' prediction alone."
    anchored *= bool(np.isfinite(fitted.arrays.predictive.reach))
    doubt = "A set can look invariant for want of rows or of signal, so predictions"
    return (
        f"{doubt if fitted.exact else 'Predictions'} blend {blend}, according to how each did in "
        f"environments that it was not fitted to.{anchored}{curves}"
    )


def _intervals(fitted: Fitted) -> str:
    posterior, degrees = fitted.idata["posterior"], fitted.arrays.degrees
    level = f"about {figure(float(posterior['intercept_spread'].median()))}"
    if fitted.classes is not None:
        return (
            f"Probabilities allow the log odds of {fitted.classes[1]!r} to shift by {level} at a "
            "new environment, and the slopes to change too."
        )
    tails = "" if np.isinf(degrees) else f", and has heavy tails ({degrees:g} degrees of freedom)"
    blended = len(fitted.weights) > 1 and len(fitted.environments) > 2
    adjusted = " The widths were then fitted to the errors in left-out environments." * blended
    return (
        f"Intervals allow the target to shift by {level} at a new environment, and the slopes and "
        f"the noise to change too. The noise within an environment is about "
        f"{figure(float(posterior['noise'].median()))}{tails}.{adjusted}"
    )


def _cautions(fitted: Fitted) -> list[str]:
    arrays, names = fitted.arrays, np.array(fitted.schema.names, dtype=object)
    notes = []
    if not fitted.exact:
        notes.append(
            "The probabilities of sets and predictors are those of approximate invariance: they "
            f"overlook differences that {TOLERANCE_ROWS} rows per environment would not show."
        )
    if fitted.verdict == "none" and not fitted.exact:
        notes.append(
            "They take for granted that some set holds, so here they show only the closest."
        )
    if len(arrays.kept) < arrays.varied.sum():
        notes.append(f"Screening kept {len(arrays.kept)} of the {len(names):,} predictors.")
    if not arrays.varied.all():
        notes.append(f"Constant or empty, and so unused: {listed(names[~arrays.varied])}.")
    if not np.isnan(disagreement := arrays.sets.disagreement):
        notes.append(
            "The sets were too many to enumerate. Two independent stochastic searches differ by "
            f"at most {disagreement:.2f} in any predictor's probability."
        )
    if len(fitted.environments) < 4:
        notes.append(
            "With so few environments, how much a new one may differ rests largely on the prior."
        )
    cause = (
        "Invariance does not show cause and effect: a consequence of the target is invariant too "
        "if no environment disturbed it."
        if fitted.verdict == "invariant"
        else "Nothing here says what drives the target."
    )
    return [" ".join([*notes, cause])]
