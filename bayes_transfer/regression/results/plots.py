"""The plots of effects, and the part of the HTML report that both subjects share."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayes_transfer.diagnostics import environment_plots as plots
from bayes_transfer.diagnostics.figures import BLUE, ORANGE, new_axes, new_figure, short_label
from bayes_transfer.diagnostics.pages import figure, png, write_page
from bayes_transfer.diagnostics.summaries import interval, listed
from bayes_transfer.inference.sampling import check_of
from bayes_transfer.regression.design.terms import NOT_ESTIMABLE
from bayes_transfer.regression.results.effects import Drawn
from bayes_transfer.regression.results.fitted import Fitted
from bayes_transfer.regression.results.reporting import coefficients, describe_outcome, outcome_name
from bayes_transfer.runtime.files import PathLike

_PANELS = 12


def plot_effect(
    fitted: Fitted[object], drawn: Drawn, predictor: Hashable, prob: float, ax: Axes | None
) -> Axes:
    """A number's profile as a curve in bands, and that of a factor or two values as intervals."""
    found, profiles = drawn
    names = {str(fitted.schema.names[j]): j for j in fitted.design.terms.kept}
    if (j := names.get(str(predictor))) is None:
        raise ValueError(f"predictor must be one of {list(names)[:40]}; got {predictor!r}.")
    if (found.note[found.predictor == j] == NOT_ESTIMABLE).all():
        raise ValueError(f"The effect of {predictor!r} is not estimable. summary() says why.")
    own, ax = np.flatnonzero(profiles.predictor == j), ax or new_axes(6, 3.8)
    values = profiles.value[own]
    ticks = fitted.schema.levels[j] or ([f"{x:g}" for x in values] if len(values) == 2 else None)
    classes = fitted.classes if profiles.average.shape[1] > 1 else None
    points, at_new = own[np.argsort(values)], f"at a new {fitted.labels.role} ({prob:.0%})"
    where = "at this site" if fitted.adapted else "on average"
    ax.axhline(0, color="0.8", linewidth=1)
    for c, name in enumerate(classes or [None]):
        colour = colormaps["tab10"](c % 10) if classes else BLUE
        shift = 0.5 * (c / (len(classes) - 1) - 0.5) if classes else 0
        x = np.arange(len(values)) + shift if ticks else profiles.value[points]
        bands = [] if classes or fitted.adapted else [(profiles.new_site, 0.25, at_new)]
        label = short_label(name) if classes else f"{where} ({prob:.0%})"
        for changes, alpha, text in [*bands, (profiles.average, 0.55, label)]:
            _, lower, upper = interval(changes[points, c], prob, axis=1)
            if ticks:
                ax.vlines(x, lower, upper, colour, linewidth=7, alpha=alpha, label=text)
            else:
                ax.fill_between(x, lower, upper, color=colour, alpha=alpha * 0.7, lw=0, label=text)
        ax.plot(x, profiles.average[points, c].mean(axis=1), "o" if ticks else "-", color=colour)
    if ticks:
        ax.set_xticks(range(len(ticks)), [*map(short_label, ticks)], rotation=90 * (len(ticks) > 6))
        ax.set_xlim(-0.5, len(ticks) - 0.5)
    plots.legend_above(ax, 4)
    what = outcome_name(fitted)
    if fitted.classes is not None:
        what = "probability" if classes else f"P({what} = {fitted.classes[1]})"
    reference = ticks[0] if ticks else figure(values[0])
    ax.set_xlabel(short_label(predictor))
    against = f"{short_label(predictor)} = {short_label(reference)}"
    ax.set_ylabel(f"Change in {short_label(what)},\nagainst {against}")
    return ax


def plot_by_site(
    fitted: Fitted[object],
    drawn: Drawn | None,
    terms: Sequence[str] | None,
    prob: float,
    shown: bool = True,
) -> Figure:
    """Each site's effects beside the average. With several classes, on the last of them."""
    if drawn is None:
        (labels, predictor, own), average = fitted.site_slopes(), None
    else:
        found, told = drawn[0], drawn[0].note != NOT_ESTIMABLE
        if not told.any():
            raise ValueError(
                "No effect is estimable, so there is none to plot. summary() says why."
            )
        labels = found.term[told]
        predictor = found.predictor[told]
        average = found.average[told, -1]
        own = drawn[1].by_site[:, told, -1]
    names = pd.Index(labels.tolist())
    if terms is None:
        # Numbers come before the levels of factors, which may be many.
        size = np.abs(own.mean(axis=2)).mean(axis=0) / (own.std(axis=2).mean(axis=0) + 1e-300)
        many = np.bincount(predictor)[predictor] > 2
        places = np.sort(np.lexsort([-size, many])[:_PANELS])
    elif (places := names.get_indexer([*map(str, terms)])).min(initial=0) < 0 or not len(terms):
        raise ValueError(f"terms must be a list among {names[:40].tolist()}; got {terms!r}.")
    across, sites = min(len(places), 4 if len(places) not in (5, 6, 9) else 3), fitted.labels.sites
    down, role = -(-len(places) // across), fitted.labels.role
    height = down * (1.1 + 0.19 * min(len(sites), plots.MAX_NAMED)) + 0.6
    canvas = new_figure(max(1.2 + 2.1 * across, 6), height, shown=shown)
    axes = canvas.subplots(down, across, sharey=True, squeeze=False).ravel()
    for ax, j in zip(axes, places, strict=False):
        ax.axvline(0, color="0.8", linewidth=1)
        ends = [] if average is None else [interval(average[j], prob)[1:]]
        bands = [ax.axvspan(*each, color=ORANGE, alpha=0.25, lw=0) for each in ends]
        handles: list = [plots.plot_intervals(ax, *interval(own[:, j], prob, axis=1)), *bands]
        ax.set_title(short_label(names[j]), fontsize=10)
        ax.set_xlabel("Slope" if average is None else "Effect", fontsize=8)
    for ax in axes[: len(places) : across]:
        ax.set_ylabel(role.capitalize(), fontsize=8)
    for ax in axes[len(places) :]:
        ax.remove()
    plots.name_rows(axes[0], sites)
    legend = [f"in each {role} ({100 * prob:g}%)", f"on average ({100 * prob:g}%)"][: len(handles)]
    canvas.legend(handles, legend, loc="outside lower center", ncols=2, frameon=False)
    if len(fitted.classes or ()) > 2:
        canvas.suptitle(f"On the probability of {short_label((fitted.classes or [])[-1])}", size=10)
    return canvas


def write_report(
    path: PathLike, fitted: Fitted[object], drawn: Drawn | None, prob: float, **content: Any
) -> None:
    """``content`` names the subject's ``template``, and holds what that adds."""
    table, role = coefficients(fitted, drawn and drawn[0], prob), fitted.labels.role
    told = drawn and not fitted.adapted and (drawn[0].note != NOT_ESTIMABLE).any()
    failed = [m for m in fitted.members if (check := check_of(m.idata)) and not check.passed]
    write_page(
        path,
        idata=failed[0].idata if failed else fitted.idata,
        facts={},
        data={
            "Outcome": describe_outcome(fitted),
            f"{role.capitalize()}s": listed(fitted.labels.sites),
            "Predictors": listed(fitted.schema.names),
        },
        role=role,
        adapted=fitted.adapted,
        prob=prob,
        effects=table,
        ratio=fitted.family.ratio,
        first_class=fitted.classes[0] if table.index.nlevels > 1 and fitted.classes else None,
        ordered=fitted.family.name == "ordinal",
        members=fitted.members,
        by_site=png(plot_by_site(fitted, drawn, None, prob, shown=False)) if told else None,
        **content,
    )
