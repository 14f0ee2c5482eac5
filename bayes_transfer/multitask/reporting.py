"""The plots and the HTML report of a fit."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayes_transfer.diagnostics.environment_plots import legend_above, plot_calibration_curves
from bayes_transfer.diagnostics.figures import BLUE, ORANGE, new_axes, short_label
from bayes_transfer.diagnostics.pages import png
from bayes_transfer.diagnostics.summaries import listed
from bayes_transfer.invariance.checks import LEVELS
from bayes_transfer.multitask import summary
from bayes_transfer.multitask.checks import Checks, Findings
from bayes_transfer.regression.results import plots as shared
from bayes_transfer.regression.results.effects import Drawn
from bayes_transfer.regression.results.fitted import Fitted
from bayes_transfer.runtime.files import PathLike


def plot_gain(errors: pd.DataFrame, ax: Axes | None, shown: bool = True) -> Axes:
    """``errors`` has the columns of ``check_tasks``."""
    table = summary.smallest(errors.dropna(subset="error"))
    ax = ax or new_axes(6.5, 1.4 + 0.3 * len(table), shown=shown)
    places = np.arange(len(table))
    ax.hlines(places, table["error"], table["own_error"], color="0.75", zorder=1)
    ax.scatter(
        table["own_error"], places, s=70, fc="none", ec=ORANGE, lw=1.8, label="own rows only"
    )
    ax.scatter(table["error"], places, s=28, color=BLUE, label="borrowing")
    ax.set_yticks(places, [f"{short_label(name)} ({n:,})" for name, n in table["labelled"].items()])
    ax.update_datalim([(0, 0)])
    ax.autoscale_view()
    ax.set(xlabel="Leave-one-out error (root mean square)", ylabel="Task (labelled rows)")
    ax.set(xlim=(0, None), ylim=(len(table) - 0.5, -0.5))
    legend_above(ax, 2)
    return ax


def plot_coverage(
    fitted: Fitted[object], checks: Checks, ax: Axes | None, shown: bool = True
) -> Axes:
    ax = ax or new_axes(6, 4.2, shown=shown)
    named = zip(fitted.labels.sites, checks.coverage, strict=True)
    curves = {name: (LEVELS, curve) for name, curve in named if not np.isnan(curve[0])}
    plot_calibration_curves(ax, curves, points=False, legend=fitted.labels.role.capitalize())
    ax.set(xlabel="Probability of the interval", ylabel="Share of left-out rows that it covered")
    return ax


def write_report(
    path: PathLike, fitted: Fitted[Findings], checks: Checks, drawn: Drawn | None, prob: float
) -> None:
    checked, sets = checks.table(fitted, prob), summary.sets(fitted)
    explained = summary.summarise(fitted, checks, drawn and drawn[0])
    shared.write_report(
        path,
        fitted,
        drawn,
        prob,
        template="multitask.html",
        title=f"Multi-task {'regression' if fitted.classes is None else 'classification'}",
        favourable=not summary.smallest(checked.dropna(subset="gain"))["gain"].head(1).lt(0).any(),
        paragraphs=explained.paragraphs,
        sets=sets.assign(predictors=[listed(names) or "none" for names in sets["predictors"]]),
        tasks=explained.tasks.join(checked[["coverage", "log_score", "pvalue"]]),
        gain=png(plot_gain(checked, None, shown=False).figure),
        coverage=png(plot_coverage(fitted, checks, None, shown=False).figure),
    )
