"""Everything that a fit leaves behind."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np
import xarray as xr

from bayes_transfer.data.columns import Schema
from bayes_transfer.estimator.base import Contents
from bayes_transfer.inference.changes import Changes
from bayes_transfer.inference.deferred import pm
from bayes_transfer.regression.design.matrix import Design
from bayes_transfer.regression.design.observations import Observations
from bayes_transfer.regression.members import Member, ModelOf, flat_draws
from bayes_transfer.regression.model.builder import model_data
from bayes_transfer.regression.model.families import Family
from bayes_transfer.regression.model.specification import Labels
from bayes_transfer.regression.preparation import Facts
from bayes_transfer.regression.results.prediction import Mixture, Predictor

DRAWS = 2000
# The most training rows that get a value for each draw, as in the log likelihood.
SHOWN_ROWS = 10_000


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
    caveat : why it has no effects, if it has none
    """

    labels: Labels
    classes: Sequence[Hashable] | None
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
    def new_site(self) -> int:
        return len(self.labels.sites)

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
        first = member is self.members[0]
        return member.model(self.design, self.labels, rows, self.classes, changes, first)

    def model_data(self, rows: Observations, member: Member) -> dict[str, np.ndarray]:
        batch = self.design.batch(rows, member.regression.columns)
        return model_data(member.regression, batch, len(self.design.terms.block))

    def predictor(self, member: Member, count: int | None, model_of: ModelOf | None) -> Predictor:
        """Predict from ``count`` evenly spaced draws of a member, or else from all."""
        draws = flat_draws(member.idata["posterior"].to_dataset(), count)
        return Predictor(self.design, member, draws, self.seed, model_of and model_of(member))

    def mixture(self, model_of: ModelOf | None, draws: int = DRAWS) -> Mixture:
        ends = np.round(np.cumsum([member.weight for member in self.members]) * draws)
        shares = zip(self.members, np.diff(ends, prepend=0).astype(int), strict=True)
        return Mixture([self.predictor(member, n, model_of) for member, n in shares if n])

    def site_slopes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What a fit with a ``caveat`` plots: terms, their predictors and each site's slopes."""
        raise NotImplementedError

    def rounded[T](self, effects: T, saving: bool) -> tuple[Self, T]:
        """The fit and its effects, with their constants rounded as `disclosure` describes."""
        return self, effects

    def own_contents(self) -> Contents:
        """What a subclass adds to the ``fit`` settings and to the groups of a file."""
        return {}, {}
