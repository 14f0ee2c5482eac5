"""The records of fits of formats 1 to 3, which override parts of `Fitted`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd
import xarray as xr

from bayes_transfer import storage
from bayes_transfer.data.columns import Schema
from bayes_transfer.data.tables.screening import identifier
from bayes_transfer.estimator.base import Contents
from bayes_transfer.inference.changes import Changes
from bayes_transfer.inference.deferred import pm
from bayes_transfer.regression.design.disclosure import SiteMoments, too_few, with_rounded_ranges
from bayes_transfer.regression.design.gaps import Joint
from bayes_transfer.regression.design.matrix import Batch, Design
from bayes_transfer.regression.design.observations import Observations
from bayes_transfer.regression.members import Member
from bayes_transfer.regression.model.families.base import Local, normal_quantiles
from bayes_transfer.regression.results.effects import Drawn
from bayes_transfer.regression.results.fitted import DRAWS, Fitted
from bayes_transfer.regression.results.prediction import Mixture, Predictor
from bayes_transfer.regression.results.withholding import blanked
from bayes_transfer.runtime.notices import warn
from bayes_transfer.storage.earlier.models import Frozen, frozen_model


@dataclass(frozen=True, kw_only=True)
class UnroundedFit[Findings](Fitted[Findings]):
    """A fit of format 1 to 3. Its ``exact`` constants are rounded when it is to be shared."""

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

    def contents(self, results: dict[str, object]) -> Contents:
        settings, groups = super().contents(results)
        settings["fit"]["rounded"] = not self.exact
        return settings, groups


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


@dataclass(frozen=True, kw_only=True)
class FrozenFit[Findings](UnroundedFit[Findings]):
    """A fit of format 1 or 2, whose predictions come from its `Frozen` distribution."""

    frozen: Frozen
    caveat = (
        "This fit was saved by an earlier release. It predicts as it did, but its effects and "
        "their intervals are left out, since that model could not give sound ones. Fit again to "
        "get them."
    )

    @property
    def for_new_rows(self) -> Self:
        return replace(super().for_new_rows, frozen=replace(self.frozen, training=None))

    @property
    def weights(self) -> dict[str, float]:
        return {k: float(x) for k, x in (self.frozen.weights or {}).items()} or super().weights

    @property
    def has_rows(self) -> bool:
        return self.frozen.training is not None

    def training_rows(self, purpose: str) -> NoReturn:
        raise ValueError(
            f"{purpose} needs a refit. This fit was saved by an earlier release, with another "
            "model; it still predicts as it did. Call fit on its table again."
        )

    def shown_rows(self, purpose: str) -> Observations:
        old = self.frozen.training or self.training_rows(purpose)
        return Observations.of(old.x, old.site, target=old.target)

    def model(self, member: Member, changes: Changes) -> pm.Model:
        return changes.apply(frozen_model(self, self.frozen))

    def model_data(self, rows: Observations, member: Member) -> NoReturn:
        self.training_rows("model_data")

    def predictor(self, member: Member, count: int | None = None) -> Predictor:
        if old := self.frozen.training:
            return _InTraining(self.design, member, {"": old.coefficients.T}, self.seed)
        draws = {"": np.arange(count or DRAWS)}
        return _AtNewRows(self.design, member, draws, self.seed, frozen=self.frozen)

    def mixture(self, draws: int = DRAWS) -> Mixture:
        return _ClosedForm(Fitted.mixture(self, draws).predictors, self)

    def site_slopes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        own, error, terms = self.frozen.own, self.frozen.own_error, self.design.terms
        assert own is not None and error is not None
        straight = slice(1, terms.n_straight)
        slopes = own[:, straight, None] + error[:, straight, None] * normal_quantiles(400)
        names = np.array(terms.names(self.schema))[straight]
        return names, terms.encoding.source, slopes / terms.encoding.scale[:, None]

    def rounded[T](self, effects: T, saving: bool) -> tuple[Self, T]:
        frozen = blanked(self.frozen, too_few(self.facts.counts[:, 0]), ("own", "own_error"))
        return UnroundedFit.rounded(replace(self, frozen=frozen), effects, saving)

    def contents(self, results: dict[str, object]) -> Contents:
        settings, groups = super().contents(results)
        return settings, groups | {"frozen": storage.pack(self.frozen)}


class _InTraining(Predictor):
    """The training rows' values are already a design, and the draws are their coefficients."""

    @cached_property
    def coefficients(self) -> np.ndarray:
        return self.draws[""].T

    def batch(self, rows: Observations) -> Batch:
        return self.design.completed(rows, rows.values.copy(), None)

    def keys(self, rows: Observations) -> list[tuple[int, int]]:
        return [(position, 0) for position in rows.position.tolist()]


@dataclass(frozen=True, kw_only=True)
class _AtNewRows(Predictor):
    frozen: Frozen

    @cached_property
    def coefficients(self) -> np.ndarray:
        return self.frozen.coefficients(len(self), self.design.sites + 1)

    def local(self, batch: Batch) -> Local:
        return self.frozen.adjusted(super().local(batch), batch)


@dataclass(frozen=True)
class _ClosedForm(Mixture):
    fitted: FrozenFit

    def mean(self, rows: Observations) -> np.ndarray:
        return self.interval(rows, 0.5)[0]

    def interval(self, rows: Observations, prob: float) -> np.ndarray:
        binary, batches = bool(self.fitted.classes), map(self.fitted.design.batch, rows.chunks(256))
        found = np.hstack([self.fitted.frozen.interval(batch, prob, binary) for batch in batches])
        return np.dstack([1 - found[[0, 2, 1]], found]) if binary else found


def as_saved[T](fitted: Fitted[T], saved: storage.Saved) -> Fitted[T]:
    """``fitted``, which was read from ``saved`` as if that were a present fit."""
    exact = not saved.settings["fit"].get("rounded", True)
    if "frozen" not in saved.groups:
        return UnroundedFit(**vars(fitted), exact=exact)
    frozen = storage.unpack(Frozen, saved.groups["frozen"])
    return FrozenFit(**vars(fitted), exact=exact, frozen=frozen)
