"""Everything that a fit leaves behind."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import xarray as xr

from bayes_transfer.data.columns import Schema
from bayes_transfer.regression.design.matrix import Design
from bayes_transfer.regression.design.observations import Observations
from bayes_transfer.regression.members import Member
from bayes_transfer.regression.model.families import Family
from bayes_transfer.regression.model.specification import Labels
from bayes_transfer.regression.preparation import Facts
from bayes_transfer.regression.results.frozen import Frozen


@dataclass(frozen=True)
class Fitted[Findings]:
    """
    Attributes
    ----------
    named : the names of the columns that gave ``y``, the site and the exposure, where known
    members : the first has all predictors
    findings : what the subject adds, such as the posterior over sets
    rows : the labelled training rows, ordered by site, unless a file has left them out
    suspects : the far values and strange outcomes in words, as far as the rows are known
    stored : results that need the rows, as a file holds them in their place
    frozen : the predictive distribution of a fit from a file of an earlier format
    rounded : whether the constants that predictions use are those of `disclosure`, and not exact
    """

    labels: Labels
    classes: list[Any] | None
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
    frozen: Frozen | None = None
    rounded: bool = True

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
    def for_new_rows(self) -> Fitted[Findings]:
        """The fit as it predicts, whether it is live or from a file without rows."""
        return replace(self, design=self.design.for_new_rows)

    def training_rows(self, purpose: str) -> Observations:
        self.check_not_frozen(purpose)
        if self.rows is None:
            raise ValueError(
                f"{purpose} needs the training rows, which this fit's file leaves out. Save the "
                "fit with save(path, data=True), or with --keep-data."
            )
        return self.rows

    def check_not_frozen(self, purpose: str) -> None:
        if self.frozen is not None:
            raise ValueError(
                f"{purpose} needs a refit. This fit was saved by an earlier release, with another "
                "model; it still predicts as it did. Call fit on its table again."
            )
