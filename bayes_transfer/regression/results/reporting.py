"""What the summaries and reports of both subjects say about the regression."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import compress

import numpy as np
import pandas as pd

from bayes_transfer.data.columns import FEWEST_ROWS
from bayes_transfer.diagnostics.pages import figure, ratio
from bayes_transfer.diagnostics.summaries import listed
from bayes_transfer.inference.sampling import method_of
from bayes_transfer.regression.design.terms import BETWEEN, NOT_ESTIMABLE
from bayes_transfer.regression.results import effects
from bayes_transfer.regression.results.effects import Effects
from bayes_transfer.regression.results.fitted import Fitted

_EFFECTS_SHOWN = 30
# A predictor counts as hardly measured at a site where it has values in less than this share.
_SPARSE = 0.25
# By whether NUTS ran, and by what the check of the approximation found.
_CHECKED: dict[tuple[bool, str | None], str] = {
    (False, "passed coarsely"): ", whose check found no error, but could see only large ones",
    (False, "passed"): ", which passed its check against the exact density",
    (False, "missed"): ", which missed its check, so its intervals may be off",
    (True, "missed"): ", since the fast approximation missed its check",
}


def outcome_name(fitted: Fitted[object]) -> str:
    return fitted.named.get("y", "the target")


def describe_outcome(fitted: Fitted[object]) -> str:
    """Its name, and its mean or its events."""
    rows, name = fitted.facts.counts[:, 0].sum(), outcome_name(fitted)
    totals = rows * fitted.facts.outcome
    if fitted.classes is None:
        return f"{name}, with a mean of {figure(totals[0] / rows)} in {rows:,} rows"
    if len(fitted.classes) == 2:
        return f"{name} = {fitted.classes[1]}, with {totals[1]:,.0f} events in {rows:,} rows"
    shares = (f"{c} ({n:,.0f})" for c, n in zip(fitted.classes, totals, strict=True))
    return f"{name}, with the classes {listed(shares)}"


def describe_model(fitted: Fitted[object]) -> str:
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
        groups = fitted.members[0].regression.groups
        spread = float(posterior["group_spread"].mean())
        sentences.append(
            f"Each of {groups:,} groups has its own level, with a spread of {figure(spread)}."
        )
    return " ".join(filter(None, [*sentences, _describe_inference(fitted)]))


def _describe_inference(fitted: Fitted[object]) -> str:
    """Say how the first member was fitted, and any other whose approximation missed."""

    texts = []
    for number, member in enumerate(fitted.members):
        title = method_of(member.idata).title
        check = member.idata["posterior"].attrs.get("approximation")
        if check == "missed" or not number:
            name = f"The model '{member.name}'" if number else "It"
            found = _CHECKED.get((title == "NUTS", check), "")
            texts.append(f"{name} was fitted by {title}{found}.")
    return " ".join(texts)


def describe_data(fitted: Fitted[object]) -> Iterator[str]:
    """Missing, far and strange values, unused columns, and what a fit without rows withholds."""
    facts, schema, kept = fitted.facts, fitted.schema, fitted.design.terms.kept
    rows, notes = facts.counts.sum(axis=1), []
    known = rows * ~np.isnan(facts.measured[:, 0])
    shares = known @ np.nan_to_num(1 - facts.measured) / max(known.sum(), 1)
    missing = {schema.names[j]: shares[j] for j in kept}
    ranked = sorted((name for name in missing if missing[name] > 1e-9), key=lambda n: -missing[n])
    if ranked:
        gaps = listed(f"{name} ({float(f'{100 * missing[name]:.2g}'):g}%)" for name in ranked)
        notes.append(f"Values are missing in {gaps}, and are taken to be missing at random.")
    for j in kept[(facts.measured[:, kept] < _SPARSE).any(axis=0)][:6]:
        thin = facts.measured[:, j] < _SPARSE
        notes.append(
            f"{schema.names[j]} was measured in {rows[thin] @ facts.measured[thin, j]:,.0f} of the "
            f"{rows[thin].sum():,} rows of {listed(np.array(fitted.labels.sites)[thin])}, so what "
            f"is said of it rests on the {'earlier sites' if fitted.adapted else 'rest'}."
        )
    if notes:
        yield " ".join(notes)
    faults = schema.left_out.items()
    notes = [f"{name} looks like {fault}, and is no predictor." for name, fault in faults]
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
    fitted: Fitted[object], found: Effects | None, unstable: Sequence[Hashable] = ()
) -> str:
    if found is None:
        return fitted.caveat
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


def coefficients(fitted: Fitted[object], found: Effects | None, prob: float = 0.9) -> pd.DataFrame:
    """The table of effects, which is empty if the fit has a ``caveat``."""
    if found is None:
        return pd.DataFrame(index=pd.Index([], name="term"))
    return effects.table(fitted, found, prob)


def brief_effects(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The part of the table of effects that a summary prints, by its heading."""
    shown = table.drop(columns=table.filter(regex="_lower|_upper").columns).head(_EFFECTS_SHOWN)
    shown = shown.assign(**shown.filter(regex="ratio$").map(ratio, na_action="ignore"))
    more = f" (the first {len(shown)} of {len(table):,})" * (len(shown) < len(table))
    return {f"Effects, with 90% intervals{more}": shown} if len(table) else {}
