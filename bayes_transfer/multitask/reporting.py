"""The plots and the HTML report of a fit."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayes_transfer.diagnostics.environment_plots import plot_calibration_curves
from bayes_transfer.diagnostics.figures import BLUE, ORANGE, new_axes, short_label
from bayes_transfer.diagnostics.pages import png, write_page
from bayes_transfer.diagnostics.summaries import listed
from bayes_transfer.multitask import summary
from bayes_transfer.multitask.fitted import Fitted
from bayes_transfer.runtime.files import PathLike


def plot_gain(errors: pd.DataFrame, ax: Axes | None, shown: bool = True) -> Axes:
    """``errors`` has the columns of `summary.errors`."""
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
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    return ax


def plot_coverage(fitted: Fitted, ax: Axes | None, shown: bool = True) -> Axes:
    ax, task = ax or new_axes(6, 4.2, shown=shown), fitted.arrays.task
    stated, needed = np.linspace(0, 1, 41), 2 * np.abs(fitted.arrays.left_out.rank - 0.5)
    curves = {
        fitted.tasks[k]: (stated, (needed[task == k, None] <= stated).mean(axis=0))
        for k in np.unique(task)
    }
    plot_calibration_curves(ax, curves, points=False, legend="Task")
    ax.set(xlabel="Probability of the interval", ylabel="Share of left-out rows that it covered")
    return ax


def write_report(path: PathLike, fitted: Fitted, prob: float) -> None:
    """Write the page."""
    checks = summary.check_tasks(fitted, prob)
    explained, table = summary.summarise(fitted, checks), summary.sets(fitted)
    write_page(
        path,
        "multitask.html",
        fitted.idata,
        title="Multi-task regression",
        facts={
            "Rows": f"{fitted.arrays.seen[:, 0].sum():,.0f}",
            "With a target": f"{fitted.arrays.seen[:, -1].sum():,.0f}",
            "Tasks": listed(fitted.tasks),
            "Predictors": listed(fitted.schema.names),
        },
        paragraphs=explained.paragraphs,
        sets=table.assign(predictors=[listed(names) or "none" for names in table["predictors"]]),
        tasks=explained.tasks.join(checks[["coverage", "log_score", "pvalue"]]),
        coefficients=explained.coefficients.groupby("task", sort=False),
        prob=prob,
        gain=png(plot_gain(checks, None, shown=False).figure),
        coverage=png(plot_coverage(fitted, None, shown=False).figure),
    )
