"""Everything that a fit leaves behind."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import ClassVar, Self

import numpy as np
import xarray as xr

from bayes_transfer import storage
from bayes_transfer.data.columns import Schema
from bayes_transfer.estimator.base import Contents
from bayes_transfer.inference.changes import Changes
from bayes_transfer.inference.deferred import pm
from bayes_transfer.regression.design.matrix import Design
from bayes_transfer.regression.design.observations import Observations
from bayes_transfer.regression.members import Member, flat_draws
from bayes_transfer.regression.model.builder import Centring, model_data
from bayes_transfer.regression.model.families import Family, registered
from bayes_transfer.regression.model.specification import ADAPTED, Labels, Regression
from bayes_transfer.regression.preparation import Facts
from bayes_transfer.regression.results.prediction import Mixture, Predictor

DRAWS = 2000
# The most training rows that get a value for each draw, as in the log likelihood.
SHOWN_ROWS = 10_000
# The fields of a `Member` that a file holds as one group.
_STRUCTURE = {"regression": Regression, "centring": Centring, "held_out": np.ndarray}


@dataclass(frozen=True)
class Fitted[Findings]:
    """The one record from which every result is made, and which a file holds.

    Attributes
    ----------
    named : the names of the columns that gave ``y``, the site and the exposure, where known
    members : the first has all predictors
    findings : what the subject adds, such as the posterior over sets
    rows : the labelled training rows, ordered by site, unless a file has left them out
    suspects : the far values and strange outcomes in words, as far as the rows are known
    stored : results that need the rows, as a file holds them in their place
    model_of : gives a member's PyMC model, if the user has changed it and so it must predict
    caveat : why it has no effects, if it has none
    """

    labels: Labels
    named: dict[str, str]
    exposed: bool
    design: Design
    facts: Facts
    members: list[Member]
    findings: Findings
    seed: int
    rows: Observations | None
    suspects: list[str]
    stored: dict[str, xr.Dataset] = field(default_factory=dict)
    model_of: Callable[[Member], pm.Model] | None = None
    caveat: ClassVar[str] = ""

    @property
    def idata(self) -> xr.DataTree:
        return self.members[0].idata

    @property
    def family(self) -> Family:
        return self.members[0].regression.family

    @property
    def schema(self) -> Schema:
        return self.labels.schema

    @property
    def classes(self) -> Sequence[Hashable] | None:
        return self.labels.classes

    @property
    def new_site(self) -> int:
        return len(self.labels.sites)

    @property
    def adapted(self) -> bool:
        return self.labels.role == ADAPTED

    @property
    def unmeasured(self) -> list[Hashable]:
        """The predictors that have no value at any site."""
        return list(compress(self.schema.names, (self.facts.measured == 0).all(axis=0)))

    @property
    def for_new_rows(self) -> Self:
        """The fit as it predicts, whether it is live or from a file without rows."""
        return replace(self, design=self.design.for_new_rows)

    @property
    def weights(self) -> dict[str, float]:
        return {member.name: member.weight for member in self.members}

    @property
    def has_rows(self) -> bool:
        return self.rows is not None

    def training_rows(self, purpose: str) -> Observations:
        if self.rows is None:
            raise ValueError(
                f"{purpose} needs the training rows, which this fit's file leaves out. Save the "
                "fit with save(path, data=True), or with --keep-data."
            )
        return self.rows

    def shown_rows(self, purpose: str) -> Observations:
        """At most `SHOWN_ROWS` of them, in the user's order. Any fit to the table has the same."""
        rows = self.training_rows(purpose)
        rows = rows[np.lexsort([rows.position, rows.site])].thinned(SHOWN_ROWS)
        return rows[np.argsort(rows.position)]

    def model(self, member: Member, changes: Changes) -> pm.Model:
        """A member's PyMC model, on the training rows if the fit has them."""
        rows = self.rows or Observations.of(np.zeros((0, len(self.schema.names))), 0)
        return member.model(self.design, self.labels, rows, changes, member is self.members[0])

    def model_data(self, rows: Observations, member: Member) -> dict[str, np.ndarray]:
        batch = self.design.batch(rows, member.regression.columns)
        return model_data(member.regression, batch, len(self.design.terms.block))

    def predictor(self, member: Member, count: int | None = None) -> Predictor:
        """Predict from ``count`` evenly spaced draws of a member, or else from all."""
        draws = flat_draws(member.idata["posterior"].to_dataset(), count)
        model = self.model_of and self.model_of(member)
        return Predictor(self.design, member, draws, self.seed, model)

    def mixture(self, draws: int = DRAWS) -> Mixture:
        ends = np.round(np.cumsum([member.weight for member in self.members]) * draws)
        shares = zip(self.members, np.diff(ends, prepend=0).astype(int), strict=True)
        return Mixture([self.predictor(member, n) for member, n in shares if n])

    def site_slopes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What a fit with a ``caveat`` plots: terms, their predictors and each site's slopes."""
        raise NotImplementedError

    def rounded[T](self, effects: T, saving: bool) -> tuple[Self, T]:
        """The fit and its effects, with their constants rounded as `disclosure` describes."""
        return self, effects

    def contents(self, results: dict[str, object]) -> Contents:
        """The settings and groups of a file: the fit, and the ``results`` that need the rows."""
        keys = {kind: key for key, kind in registered().items()}
        fit = {
            "sites": list(self.labels.sites),
            "role": self.labels.role,
            "classes": self.classes,
            "named": self.named,
            "exposed": self.exposed,
            "members": [[m.name, m.weight, keys[type(m.regression.family)]] for m in self.members],
            "seed": self.seed,
            "suspects": self.suspects,
        }
        records = {name: getattr(self, name) for name in ("design", "facts", "findings")}
        records |= {f"stored/{name}": result for name, result in results.items()}
        if (rows := self.rows) is not None:
            numeric = rows.label.dtype.kind in "iuf"
            label = rows.label if numeric else np.array([*map(str, rows.label)])
            records["rows"] = replace(rows, label=label)
        groups = {name: storage.pack(record) for name, record in records.items()}
        for i, member in enumerate(self.members):
            structure = {name: getattr(member, name) for name in _STRUCTURE}
            groups[f"members/{i}/structure"] = storage.pack(structure)
            groups |= storage.Saved.folder_of(member.idata, f"members/{i}/idata")
        return {"fit": fit, "schema": vars(self.schema)}, groups


def fitted_from[Findings](saved: storage.Saved, findings: type[Findings]) -> Fitted[Findings]:
    """The inverse of `Fitted.contents`."""
    fit, groups, members = saved.settings["fit"], saved.groups, []
    for i, (name, weight, kind) in enumerate(fit["members"]):
        group, idata = groups[f"members/{i}/structure"], saved.tree(f"members/{i}/idata")
        parts = {key: storage.unpack(hint, group, f"{key}.") for key, hint in _STRUCTURE.items()}
        family = registered()[kind](**vars(parts["regression"].family))
        parts["regression"] = replace(parts["regression"], family=family)
        members.append(Member(name, weight, **parts, idata=idata))
    rows = {str(name): values.to_numpy() for name, values in groups.get("rows", {}).items()}
    return Fitted(
        Labels(Schema(**saved.settings["schema"]), fit["sites"], fit["role"], fit["classes"]),
        fit["named"],
        fit["exposed"],
        storage.unpack(Design, groups["design"]),
        storage.unpack(Facts, groups["facts"]),
        members,
        storage.unpack(findings, groups["findings"]),
        fit["seed"],
        Observations.of(**rows) if rows else None,
        fit["suspects"],
        saved.below("stored"),
    )
