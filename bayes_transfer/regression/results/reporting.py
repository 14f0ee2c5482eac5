"""What the summaries, plots and reports of both subjects say about the regression."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayes_transfer.data.columns import FEWEST_ROWS
from bayes_transfer.diagnostics.pages import figure, png, write_page
from bayes_transfer.diagnostics.summaries import listed
from bayes_transfer.inference.sampling import check_of, method_of
from bayes_transfer.regression.design.estimability import BETWEEN, NOT_ESTIMABLE
from bayes_transfer.regression.members import Member
from bayes_transfer.regression.model.families.base import normal_quantiles
from bayes_transfer.regression.results import effects
from bayes_transfer.regression.results.effects import Effects, Profiles
from bayes_transfer.regression.results.fitted import Fitted
from bayes_transfer.runtime.files import PathLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PANELS, _EFFECTS_SHOWN = 12, 30
# A predictor counts as hardly measured at a site where it has values in less than this share.
_SPARSE = 0.25
# By whether NUTS ran, and by what the check of the approximation found.
_CHECKED: dict[tuple[bool, str | None], str] = {
    (False, "passed coarsely"): ", whose check found no error, but could see only large ones",
    (False, "passed"): ", which passed its check against the exact density",
    (
        False,
        "missed",
    ): ", which missed its check, so its intervals may be off",
    (True, "missed"): ", since the fast approximation missed its check",
}
FROZEN = (
    "This fit was saved by an earlier release. It predicts as it did, but its effects and their "
    "intervals are left out, since that model could not give sound ones. Fit again to get them."
)


def outcome_name(fitted: Fitted[Any]) -> str:
    return fitted.named.get("y", "the target")


def describe_outcome(fitted: Fitted[Any]) -> str:
    """Its name, and its mean or its events."""
    rows, name = fitted.facts.counts[:, 0].sum(), outcome_name(fitted)
    totals = rows * fitted.facts.outcome
    if fitted.classes is None:
        return f"{name}, with a mean of {figure(totals[0] / rows)} in {rows:,} rows"
    if len(fitted.classes) == 2:
        return f"{name} = {fitted.classes[1]}, with {totals[1]:,.0f} events in {rows:,} rows"
    shares = (f"{c} ({n:,.0f})" for c, n in zip(fitted.classes, totals, strict=True))
    return f"{name}, with the classes {listed(shares)}"


def describe_model(fitted: Fitted[Any]) -> str:
    """The outcome, its family, the terms and the inference."""
    family, terms = fitted.family, fitted.design.terms
    text = f"The outcome is {describe_outcome(fitted)}. Its family is {family.name}"
    text += f" ({family.title})" * (family.title.lower() != family.name)
    if family.link == "identity" and family.lower == 0:
        text += ", never below 0" + " or above 1" * (family.upper == 1)
    if family.shape:
        text += ", and its predictions follow the shape of the residuals"
    names = [fitted.schema.names[j] for j in terms.kept]
    bent = listed(names[j] for j in dict.fromkeys(terms.encoding.owner[terms.n_straight - 1 :]))
    pairs = listed(f"{names[a]}:{names[b]}" for a, b in terms.interactions)
    sentences = [f"{text}.", bent and f"Curves were fitted for {bent}."]
    sentences.append(pairs and f"It has the interactions {pairs}.")
    if "group_spread" in (posterior := fitted.idata["posterior"].to_dataset()):
        groups, spread = (
            fitted.members[0].regression.groups,
            float(posterior["group_spread"].mean()),
        )
        sentences.append(
            f"Each of {groups:,} groups has its own level, with a spread of {figure(spread)}."
        )
    return " ".join(filter(None, [*sentences, _describe_inference(fitted)]))


def _describe_inference(fitted: Fitted[Any]) -> str:
    """Of the model with all predictors, and of any other that the approximation failed for."""

    def outcome(member: Member) -> tuple[str, str | None]:
        return method_of(member.idata).title, member.idata["posterior"].attrs.get("approximation")

    texts = []
    for number, (title, check) in enumerate(map(outcome, fitted.members)):
        if check == "missed" or not number:
            name = f"The model '{fitted.members[number].name}'" if number else "It"
            found = _CHECKED.get((title == "NUTS", check), "")
            texts.append(f"{name} was fitted by {title}{found}.")
    return " ".join(texts)


def describe_data(fitted: Fitted[Any]) -> Iterator[str]:
    """Missing, far and strange values, unused columns, and what a fit without rows withholds."""
    facts, schema, kept = fitted.facts, fitted.schema, fitted.design.terms.kept
    rows, notes = facts.counts.sum(axis=1), []
    known = rows * ~np.isnan(facts.measured[:, 0])
    shares = known @ np.nan_to_num(1 - facts.measured) / max(known.sum(), 1)
    missing = {schema.names[j]: shares[j] for j in kept}
    ranked = sorted((name for name in missing if missing[name] > 1e-9), key=lambda n: -missing[n])
    if ranked:
        gaps = listed(f"{name} ({100 * missing[name]:.2g}%)" for name in ranked)
        notes.append(f"Values are missing in {gaps}, and are taken to be missing at random.")
    for j in kept[(facts.measured[:, kept] < _SPARSE).any(axis=0)][:6]:
        thin = facts.measured[:, j] < _SPARSE
        notes.append(
            f"{schema.names[j]} was measured in {rows[thin] @ facts.measured[thin, j]:,.0f} of the "
            f"{rows[thin].sum():,} rows of {listed(np.array(fitted.labels.sites)[thin])}, so what "
            "is said of it rests on the rest."
        )
    if notes:
        yield " ".join(notes)
    notes = [
        f"{name} looks like {fault}, and is no predictor."
        for name, fault in schema.left_out.items()
    ]
    if facts.far:
        far = fitted.design.terms.far
        levels = listed(compress(far.names(schema), ~far.rare))
        notes.append(f"{facts.far:,} row(s) have far values, which count as missing.")
        notes += [f"The rows with {levels} have a level of their own."] * bool(levels)
    if facts.strange:
        notes.append(f"{facts.strange} outcome(s) lie far from their predictions, and are kept.")
    if fitted.suspects:
        notes.append(f"To check: {'; '.join(fitted.suspects[:12])}.")
    unused = [n for n, varies in zip(schema.names, facts.varied, strict=True) if not varies]
    if unused := [name for name in unused if name not in schema.left_out]:
        notes.append(f"Constant or all but empty, and so unused: {listed(unused)}.")
    if len(kept) < facts.varied.sum():
        notes.append(
            f"Screening kept {len(kept)} of the {len(schema.names):,} predictors. Having been "
            "chosen for their size, their effects may be overstated."
        )
    if facts.withheld.any():
        notes.append(
            f"The checks of {listed(np.array(fitted.labels.sites)[facts.withheld])} are withheld, "
            f"since they describe fewer than {FEWEST_ROWS} rows or individuals. The fit in memory "
            "has them, and so does one that is saved with data=True."
        )
    if notes:
        yield " ".join(notes)


def describe_effects(
    fitted: Fitted[Any], found: Effects | None, unstable: list[Any] | None = None
) -> str:
    if found is None:
        return FROZEN
    what = "the expected outcome" if fitted.classes is None else "probability"
    what = "the proportion of successes" if fitted.family.trials else what
    text = (
        f"Effects are adjusted associations: differences in {what}, with all other predictors held."
    )
    if between := listed(found.term[found.note == BETWEEN]):
        text += (
            f" Those of {between} are between {fitted.labels.role}s, and so take on whatever else "
            "differs between them."
        )
    if unknown := listed(found.term[found.note == NOT_ESTIMABLE]):
        text += (
            f" Those of {unknown} are not estimable: each follows from other predictors or from "
            f"the {fitted.labels.role}, or was measured for only one kind of outcome."
        )
    if fitted.exposed and not fitted.family.trials:
        text += " They are for the rows' own exposures; the ratios do not depend on those."
    if unstable:
        text += (
            f" They are adjusted for {listed(unstable)}, which the data show to be unstable. "
            "A predictor that follows from the outcome distorts the others' effects, so fit again "
            "without it before you report them."
        )
    return text


def coefficients(fitted: Fitted[Any], found: Effects | None, prob: float = 0.9) -> pd.DataFrame:
    """The table of effects, which a frozen fit does not have."""
    if found is None:
        return pd.DataFrame(index=pd.Index([], name="term"))
    return effects.table(fitted, found, prob)


def brief_effects(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The part of the table of effects that a summary prints, by its heading."""
    shown = table.drop(columns=table.filter(regex="_lower|_upper").columns).head(_EFFECTS_SHOWN)
    more = f" (the first {len(shown)} of {len(table):,})" * (len(shown) < len(table))
    return {f"Effects, with 90% intervals{more}": shown} if len(table) else {}


def plot_effect(
    fitted: Fitted[Any],
    drawn: Effects,
    found: Profiles,
    predictor: Any,
    prob: float,
    ax: Axes | None,
) -> Axes:
    from bayes_transfer.diagnostics import environment_plots as plots
    from bayes_transfer.diagnostics.figures import new_axes, short_label

    names = {str(fitted.schema.names[j]): j for j in fitted.design.terms.kept}
    if str(predictor) not in names:
        raise ValueError(f"predictor must be one of {list(names)[:40]}; got {predictor!r}.")
    if (drawn.note[drawn.predictor == names[str(predictor)]] == NOT_ESTIMABLE).all():
        raise ValueError(f"The effect of {predictor!r} is not estimable. summary() says why.")
    own, levels = (
        found.predictor == names[str(predictor)],
        fitted.schema.levels[names[str(predictor)]],
    )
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
    fitted: Fitted[Any], drawn: tuple[Effects, Profiles] | None, terms: Any, shown: bool = True
) -> Figure:
    """Each site's effects beside the average. With several classes, on the last of them."""
    from bayes_transfer.diagnostics import environment_plots as plots
    from bayes_transfer.diagnostics.figures import new_figure, short_label

    if drawn is None:
        (labels, predictor, own), average = _frozen_slopes(fitted), None
    else:
        found, told = drawn[0], drawn[0].note != NOT_ESTIMABLE
        if not told.any():
            raise ValueError(
                "No effect is estimable, so there is none to plot. summary() says why."
            )
        labels, predictor, average = (
            found.term[told],
            found.predictor[told],
            found.average[told, -1],
        )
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


def _frozen_slopes(fitted: Fitted[Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The terms, their predictors, and quantiles of each site's own slopes per unit."""
    frozen, terms = fitted.frozen, fitted.design.terms
    assert frozen is not None and frozen.own is not None and frozen.own_error is not None
    slopes = frozen.own[..., None] + frozen.own_error[..., None] * normal_quantiles(400)
    straight = slice(1, terms.n_straight)
    names = np.array(terms.names(fitted.schema))[straight]
    return names, terms.encoding.source, slopes[:, straight] / terms.encoding.scale[:, None]


def write_report(
    path: PathLike, template: str, fitted: Fitted[Any], drawn: Any, prob: float, **content: Any
) -> None:
    """``drawn`` are the `Effects` and the `Profiles`, or None."""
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
