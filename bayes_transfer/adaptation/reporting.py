"""An adapted fit in plain words."""

from collections.abc import Iterator
from itertools import compress

import numpy as np
import pandas as pd

from bayes_transfer.adaptation.fitting import BORROWED, Findings, vague_weight
from bayes_transfer.adaptation.priors import RECALIBRATED
from bayes_transfer.diagnostics.pages import figure
from bayes_transfer.diagnostics.summaries import Explanation, listed
from bayes_transfer.multitask.checks import MISFIT, Checks
from bayes_transfer.regression.results import reporting
from bayes_transfer.regression.results.effects import Effects
from bayes_transfer.regression.results.fitted import Fitted


class Summary(Explanation):
    """Text that explains an adapted fit.

    Attributes
    ----------
    paragraphs : list of str
    weights : pandas.DataFrame
        The posterior ``weight`` of each part of the prior.
    coefficients : pandas.DataFrame
        The table of ``effects()``.
    """

    weights: pd.DataFrame
    coefficients: pd.DataFrame


def summarise(fitted: Fitted[Findings], checks: Checks, effects: Effects) -> Summary:
    paragraphs = [describe_borrowing(fitted), *_checked(checks), reporting.describe_model(fitted)]
    paragraphs += [*_cautions(fitted), *reporting.describe_data(fitted)]
    paragraphs.append(reporting.describe_effects(fitted, effects))
    if silent := listed(effects.term[effects.note == BORROWED]):
        paragraphs[-1] += f" Those of {silent} are borrowed: the site's own rows cannot show them."
    found = reporting.coefficients(fitted, effects)
    summary = Summary.of(
        paragraphs, weights(fitted), "{:.3f}".format, reporting.brief_effects(found)
    )
    summary.weights, summary.coefficients = weights(fitted), found
    return summary


def weights(fitted: Fitted[Findings]) -> pd.DataFrame:
    return pd.Series(fitted.weights).rename_axis("part").to_frame("weight")


def describe_borrowing(fitted: Fitted[Findings]) -> str:
    found, vague = fitted.findings, vague_weight(fitted)
    text = (
        f"A fit to {found.rows[0]:,} rows of {found.sites} sites was adapted to {found.rows[1]:,} "
        "rows of this one. "
    )
    if vague > 0.5:
        text += "The site seems unlike the earlier ones, so its fit rests mostly on its own rows. "
    elif fitted.weights.get(RECALIBRATED, 0) > 0.5:
        text += "The site seems to differ from them in its level, its noise or its slopes' size. "
    terms = fitted.design.terms.encoding.names(fitted.schema.select(fitted.design.terms.kept))
    if unlike := listed(compress(terms, found.unlike)):
        text += f"Its slopes of {unlike} have moved far from the earlier sites'. "
    text += f"The vague part of the prior has a posterior weight of {vague:.2f}"
    if np.isnan(found.borrowed):
        return f"{text}."
    rows = figure(float(f"{round(found.borrowed):.2g}"))
    return f"{text}, and what was borrowed is worth about {rows} local rows."


def _checked(checks: Checks) -> Iterator[str]:
    if not np.isnan(checks.own_error[0]):
        yield (
            f"The leave-one-out error is {figure(checks.error[0])}, against "
            f"{figure(checks.own_error[0])} for a ridge regression on the site's own rows."
            + " The outcomes do not follow their predictive distributions closely. See their "
            "coverage in the checks." * bool(checks.pvalue[0] < MISFIT)
        )


def _cautions(fitted: Fitted[Findings]) -> Iterator[str]:
    found, latest = fitted.findings, fitted.facts.counts[0, 0]
    if latest < found.rows[1]:
        yield (
            f"The checks and the description of the rows are those of the latest {latest:,}, and "
            "effects are averaged over them."
        )
    if names := listed(np.array(fitted.schema.names, object)[found.converted]):
        yield (
            f"The values of {names} are of another size than at the earlier sites, as if in "
            "another unit, so their slopes are not borrowed."
        )
