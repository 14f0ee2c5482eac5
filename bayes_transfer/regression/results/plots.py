"""The plots of effects, and the part of the HTML report that both subjects share."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayes_transfer.diagnostics import environment_plots as plots
from bayes_transfer.diagnostics.figures import new_axes, new_figure, short_label
from bayes_transfer.diagnostics.pages import figure, png, write_page
from bayes_transfer.diagnostics.summaries import listed
from bayes_transfer.inference.sampling import check_of
from bayes_transfer.regression.design.estimability import NOT_ESTIMABLE
from bayes_transfer.regression.results.effects import Drawn, Effects, Profiles
from bayes_transfer.regression.results.fitted import Fitted
from bayes_transfer.regression.results.reporting import coefficients, describe_outcome, outcome_name
from bayes_transfer.runtime.files import PathLike

_PANELS = 12


def plot_effect(
    fitted: Fitted[object],
    drawn: Effects,
    found: Profiles,
    predictor: Hashable,
    prob: float,
    ax: Axes | None,
) -> Axes:
    names = {str(fitted.schema.names[j]): j for j in fitted.design.terms.kept}
    if str(predictor) not in names:
        raise ValueError(f"predictor must be one of {list(names)[:40]}; got {predictor!r}.")
    if (drawn.note[drawn.predictor == names[str(predictor)]] == NOT_ESTIMABLE).all():
        raise ValueError(f"The effect of {predictor!r} is not estimable. summary() says why.")
    own = found.predictor == names[str(predictor)]
    levels = fitted.schema.levels[names[str(predictor)]]
    values, ax = found.value[own], ax or new_axes(6, 3.8)
    ticks = levels or ([f"{value:g}" for value in values] if len(values) == 2 else None)
    classes = fitted.classes if found.average.shape[1] > 1 else None
    changes = (found.average[own], found.new_site[own])
    plots.plot_profile(ax, values, *changes, prob, ticks, classes, fitted.labels.role)
    what = outcome_name(fitted)
    if fitted.classes is not None:
        what = "probability" if classes else f"P({what} = {fitted.classes[1]})"
    reference = ticks[0] if ticks else figure(values[0])
    ax.set_xlabel(short_label(predictor))
    against = f"{short_label(predictor)} = {short_label(reference)}"
    ax.set_ylabel(f"Change in {short_label(what)},\nagainst {against}")
    return ax


def plot_by_site(
    fitted: Fitted[object], drawn: Drawn | None, terms: Sequence[str] | None, shown: bool = True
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
    height = -(-len(places) // across) * (1.1 + 0.19 * min(len(sites), plots.MAX_NAMED)) + 0.6
    canvas = new_figure(max(1.2 + 2.1 * across, 6), height, shown=shown)
    chosen = own[:, places], None if average is None else average[places]
    plots.plot_by_site(canvas, *chosen, names[places], sites, fitted.labels.role, across)
    if len(fitted.classes or ()) > 2:
        canvas.suptitle(f"On the probability of {short_label((fitted.classes or [])[-1])}", size=10)
    return canvas


def write_report(
    path: PathLike,
    template: str,
    fitted: Fitted[object],
    drawn: Drawn | None,
    prob: float,
    **content: object,
) -> None:
    """``content`` is what the subject's ``template`` adds."""
    table, role = coefficients(fitted, drawn and drawn[0], prob), fitted.labels.role
    told = drawn and (drawn[0].note != NOT_ESTIMABLE).any()
    failed = [m for m in fitted.members if (check := check_of(m.idata)) and not check.passed]
    write_page(
        path,
        template,
        failed[0].idata if failed else fitted.idata,
        facts={},
        data={
            "Outcome": describe_outcome(fitted),
            f"{role.capitalize()}s": listed(fitted.labels.sites),
            "Predictors": listed(fitted.schema.names),
        },
        role=role,
        prob=prob,
        effects=table,
        ratio=fitted.family.ratio,
        first_class=fitted.classes[0] if table.index.nlevels > 1 and fitted.classes else None,
        ordered=fitted.family.name == "ordinal",
        members=fitted.members,
        by_site=png(plot_by_site(fitted, drawn, None, shown=False)) if told else None,
        **content,
    )
