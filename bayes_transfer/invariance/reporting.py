"""The plots and the HTML report of a fit."""

import numpy as np
from matplotlib.axes import Axes

from bayes_transfer.diagnostics import environment_plots as plots
from bayes_transfer.diagnostics.figures import BLUE, GREY, ORANGE, new_axes, short_label
from bayes_transfer.diagnostics.pages import png
from bayes_transfer.diagnostics.summaries import listed
from bayes_transfer.invariance import summary
from bayes_transfer.invariance.checks import Checks
from bayes_transfer.invariance.verdict import Findings
from bayes_transfer.regression.results import plots as shared
from bayes_transfer.regression.results.effects import Drawn
from bayes_transfer.regression.results.fitted import Fitted
from bayes_transfer.runtime.files import PathLike

_SETS_SHOWN = 5


def plot_inclusion(fitted: Fitted[Findings], ax: Axes | None, shown: bool = True) -> Axes:
    table = summary.leading(summary.roles(fitted))
    ax = ax or new_axes(6, 1.2 + 0.28 * len(table), shown=shown)
    places, left = np.arange(len(table)), np.zeros(len(table))
    for (role, shares), colour in zip(table.items(), (BLUE, GREY, ORANGE), strict=True):
        ax.barh(places, shares, left=left, color=colour, label=role)
        left = left + shares.to_numpy()
    ax.set_yticks(places, [short_label(name) for name in table.index])
    ax.set(xlim=(0, 1), ylim=(len(table) - 0.5, -0.5), ylabel="Predictor")
    plots.legend_above(ax, 3)
    tolerant = fitted.findings.verdict == "approximate"
    ax.set_xlabel("Probability" + ", tolerating small differences" * tolerant)
    return ax


def plot_coverage(
    fitted: Fitted[Findings], checks: Checks, ax: Axes | None, shown: bool = True
) -> Axes:
    ax, classes = ax or new_axes(6, 4.2, shown=shown), fitted.classes
    named = zip(fitted.labels.sites, checks.stated, checks.observed, strict=True)
    curves = {site: (stated, observed) for site, stated, observed in named}
    plots.plot_calibration_curves(ax, curves, points=classes is not None, legend="Left out")
    if classes is None:
        ax.set(xlabel="Probability of the interval", ylabel="Share of rows that it covered")
    else:
        name = short_label(classes[1]) if len(classes) == 2 else "a class"
        ax.set(xlabel=f"Probability given to {name}", ylabel="Share of rows in which it occurred")
    return ax


def write_report(
    path: PathLike, fitted: Fitted[Findings], checks: Checks, drawn: Drawn | None, prob: float
) -> None:
    sets = summary.sets(fitted).head(_SETS_SHOWN).itertuples(index=False)
    shared.write_report(
        path,
        fitted,
        drawn,
        prob,
        template="invariance.html",
        title=f"Invariant {'regression' if fitted.classes is None else 'classification'}",
        favourable=summary.is_undisputed(fitted),
        paragraphs=summary.summarise(fitted, drawn and drawn[0]).paragraphs,
        sets=[(listed(names) or "no predictor", chance) for names, chance in sets],
        checks=checks.table(fitted, prob),
        inclusion=png(plot_inclusion(fitted, None, shown=False).figure),
        coverage=png(plot_coverage(fitted, checks, None, shown=False).figure),
    )
