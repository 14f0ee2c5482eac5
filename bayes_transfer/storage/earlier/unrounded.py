"""Fits of formats 1 to 3 have exact constants, which are rounded when the fit is to be shared."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from bayes_transfer.data.columns import Schema
from bayes_transfer.data.tables.screening import identifier
from bayes_transfer.estimator.base import Contents
from bayes_transfer.regression.design.disclosure import SiteMoments, too_few, with_rounded_ranges
from bayes_transfer.regression.design.gaps import Joint
from bayes_transfer.regression.design.matrix import Design
from bayes_transfer.regression.members import Member
from bayes_transfer.regression.results.effects import Drawn
from bayes_transfer.regression.results.fitted import Fitted
from bayes_transfer.regression.results.withholding import blanked
from bayes_transfer.runtime.notices import warn


@dataclass(frozen=True, kw_only=True)
class UnroundedFit[Findings](Fitted[Findings]):
    exact: bool

    def rounded(self, effects: Any, saving: bool) -> tuple[Self, Any]:
        if not self.exact:
            return self, effects
        if saving:
            warn(
                "This fit is from an earlier release. Its new file holds nothing per row, but "
                "keeps what its predictions need, such as knots of curves that are single rows' "
                "values. To leave those out too, fit again."
            )
        return _rounded(self, effects)

    def own_contents(self) -> Contents:
        return {"rounded": not self.exact}, {}


def _rounded[F: UnroundedFit](fitted: F, drawn: Drawn | None) -> tuple[F, Drawn | None]:
    """Predictions change only for rows with gaps, and for the training table's individuals."""
    terms, joint, facts = fitted.design.terms, fitted.design.joint, fitted.facts
    sizes = facts.counts.sum(axis=1)
    measured = np.round(facts.measured * sizes[:, None])
    used, kept = fitted.schema.select(terms.kept), measured[:, terms.kept]
    moments = SiteMoments.of(terms.encoding, used, joint.moments[:-1], sizes, kept, kept)

    in_products = np.isin(terms.encoding.source, terms.pairs[:, :2])
    reach = np.where(in_products, terms.reach, np.nan) if terms.reach.size else terms.reach
    design, by_site = Design(replace(terms, reach=reach), joint), fitted.labels.role == "task"
    if too_few(sizes).any() or (moments if by_site else moments.as_one).exposes_rows:
        design = design.with_shareable(moments, by_site)
    elif not by_site:  # Only a new site's Gaussian is needed.
        last = np.full(len(joint.moments), -1)
        design = replace(design, joint=Joint(joint.moments[last], joint.mean_variance[last]))

    schema, aliases = with_rounded_ranges(fitted.schema, measured.sum(0)), _aliases(used, moments)
    levels = [
        names and [aliases.get((str(column), name), name) for name in names]
        for column, names in zip(schema.names, schema.levels, strict=True)
    ]
    names = {f"{column}[{old}]": f"{column}[{new}]" for (column, old), new in aliases.items()}
    if drawn is not None:
        effects, profiles = drawn
        columns = np.array([*map(str, schema.names)])[effects.predictor].tolist()
        pairs = zip(columns, effects.reference.tolist(), strict=True)
        reference = np.array([aliases.get(pair, pair[1]) for pair in pairs])
        drawn = (
            replace(effects, term=_renamed(effects.term, names), reference=reference),
            blanked(profiles, too_few(facts.counts[:, 0]), ("by_site",)),
        )
    labels = replace(fitted.labels, schema=replace(schema, levels=levels))
    members = [_with_names(member, names) for member in fitted.members]
    findings = fitted.findings
    if extrapolation := getattr(findings, "extrapolation", None):
        findings = replace(findings, extrapolation=extrapolation.rounded(terms, sizes.sum()))
    parts = {"labels": labels, "design": design, "members": members, "findings": findings}
    return replace(fitted, **parts, exact=False), drawn


def _aliases(schema: Schema, moments: SiteMoments) -> dict[tuple[str, str], str]:
    """A number in place of each level that names an individual, by column and level."""
    aliases: dict[tuple[str, str], str] = {}
    for j, counts in moments.levels.items():
        site, level = np.repeat(np.nonzero(counts), counts[counts > 0].astype(int), axis=1)
        column, names = str(schema.names[j]), schema.levels[j]
        if names and identifier(column, names, level.astype(float), site, declared=False):
            aliases |= {(column, name): f"individual {i}" for i, name in enumerate(names, 1)}
    return aliases


def _renamed(labels: np.ndarray, names: dict[str, str]) -> np.ndarray:
    """A label is a term's name, perhaps followed by a comma and a linear predictor's."""
    renamed = pd.Series(labels, dtype=str).str.replace(
        r"^.*\]", lambda term: names.get(term[0], term[0]), regex=True
    )
    return renamed.to_numpy(str)


def _with_names(member: Member, names: dict[str, str]) -> Member:
    def relabelled(group: xr.Dataset) -> xr.Dataset:
        dims = group.coords.keys() & {"term", "component"}
        return group.assign_coords({dim: _renamed(group[dim].to_numpy(), names) for dim in dims})

    hierarchy = member.regression.hierarchy
    hierarchy = replace(hierarchy, component=_renamed(hierarchy.component, names))
    regression = replace(member.regression, hierarchy=hierarchy)
    return replace(member, regression=regression, idata=member.idata.map_over_datasets(relabelled))
