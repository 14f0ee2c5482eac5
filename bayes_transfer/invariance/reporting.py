"""The plots and the HTML report of a fit."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayes_transfer.diagnostics import environment_plots as plots
from bayes_transfer.diagnostics.figures import new_axes, new_figure, short_label
from bayes_transfer.diagnostics.pages import png, write_page
from bayes_transfer.diagnostics.summaries import listed
from bayes_transfer.invariance import checks, summary
from bayes_transfer.invariance.fitted import Fitted
from bayes_transfer.runtime.files import PathLike

_TERMS_SHOWN = 12
_SETS_SHOWN = 5


def plot_inclusion(fitted: Fitted, ax: Axes | None, shown: bool = True) -> Axes:
    table = summary.leading(summary.roles(fitted))
    ax = ax or new_axes(6, 1.2 + 0.28 * len(table), shown=shown)
    plots.plot_shares(ax, table)
    ax.set_xlabel("Probability" if fitted.exact else "Probability, tolerating small differences")
    ax.set_ylabel("Predictor")
    return ax


def plot_coefficients(fitted: Fitted, terms: list[str] | None, shown: bool = True) -> Figure:
    arrays, used = fitted.arrays, summary.coefficients(fitted)["mean"]
    straight = slice(1, 1 + len(used))
    if terms is None:
        # Numbers come before the levels of factors, which may be many.
        size = np.abs(arrays.own[:, straight]).mean(axis=0)
        places = np.sort(np.lexsort([-size, arrays.encoding.level >= 0])[:_TERMS_SHOWN])
    elif (places := used.index.get_indexer([*map(str, terms)])).min(initial=0) < 0 or not terms:
        raise ValueError(f"terms must be a list among {used.index[:40].tolist()}; got {terms!r}.")
    own, error = (
        pd.DataFrame(values, fitted.environments, used.index).iloc[:, places]
        for values in (
            summary.per_unit(fitted, arrays.own),
            arrays.own_error[:, straight] / arrays.encoding.scale,
        )
    )
    across = min(len(places), 4 if len(places) not in (5, 6, 9) else 3)
    height = -(-len(places) // across) * (1.1 + 0.19 * min(len(own), plots.MAX_NAMED)) + 0.6
    canvas = new_figure(max(1.2 + 2.1 * across, 6), height, shown=shown)
    plots.plot_by_environment(canvas, own, 1.645 * error, used.iloc[places], across)
    return canvas


def plot_coverage(fitted: Fitted, ax: Axes | None, shown: bool = True) -> Axes:
    ax = ax or new_axes(6, 4.2, shown=shown)
    binary = fitted.classes is not None
    plots.plot_calibration_curves(
        ax, checks.calibration_curves(fitted), points=binary, legend="Left out"
    )
    if fitted.classes is None:
        ax.set(xlabel="Probability of the interval", ylabel="Share of rows that it covered")
    else:
        name = short_label(fitted.classes[1])
        ax.set(xlabel=f"Probability given to {name}", ylabel=f"Share of rows that were {name}")
    return ax


def write_report(path: PathLike, fitted: Fitted, prob: float) -> None:
    """Write the page."""
    explained = summary.summarise(fitted)
    sets = summary.sets(fitted).head(_SETS_SHOWN).itertuples(index=False)
    write_page(
        path,
        "invariance.html",
        fitted.idata,
        title=f"Invariant {'regression' if fitted.classes is None else 'classification'}",
        facts={
            "Rows": f"{fitted.arrays.counts.sum():,}",
            "Environments": listed(fitted.environments),
            "Predictors": listed(fitted.schema.names),
        },
        verdict=fitted.verdict,
        paragraphs=explained.paragraphs,
        sets=[(listed(names) or "no predictor", chance) for names, chance in sets],
        coefficients=explained.coefficients,
        checks=checks.check_environments(fitted, prob),
        prob=prob,
        inclusion=png(plot_inclusion(fitted, None, shown=False).figure),
        by_environment=png(plot_coefficients(fitted, None, shown=False)),
        coverage=png(plot_coverage(fitted, None, shown=False).figure),
    )
