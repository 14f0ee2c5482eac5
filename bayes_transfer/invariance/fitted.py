"""Everything that a fit leaves behind. The field names are part of the file format."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from bayes_transfer import storage
from bayes_transfer.data.tables.columns import Schema
from bayes_transfer.data.tables.encoding import Encoding
from bayes_transfer.data.tables.grouped import Rows
from bayes_transfer.invariance.base import from_groups, to_groups
from bayes_transfer.invariance.gaussian import Check
from bayes_transfer.invariance.predictive import Predictive
from bayes_transfer.invariance.sets import SetPosterior


@dataclass(frozen=True)
class Arrays:
    """Coefficients are over the design of ``encoding``, in the target's units.

    Attributes
    ----------
    kept, varied : which predictors ``encoding`` and ``sets`` cover, and which were not constant
    check : of the most probable set
    counts : the rows of each environment
    modelled : the terms of the varying-coefficient model
    centre, scale, unit, degrees : its constants
    held_out : for each environment, the predictor fitted to the others
    own, own_error : each environment's own coefficients, and their standard errors
    rows : a sample of the design and the target, for checks
    """

    kept: np.ndarray
    varied: np.ndarray
    encoding: Encoding
    sets: SetPosterior
    check: Check
    counts: np.ndarray
    modelled: np.ndarray
    centre: float
    scale: float
    unit: float
    degrees: float
    predictive: Predictive
    held_out: np.ndarray
    own: np.ndarray
    own_error: np.ndarray
    rows: Rows


@dataclass(frozen=True)
class Fitted:
    """
    Attributes
    ----------
    classes : the two labels of a binary target, else None
    exact : whether ``arrays.sets`` is the posterior of exact invariance, not of approximate
    weights : of each candidate in the prediction
    idata : the posterior of the varying-coefficient model
    """

    schema: Schema
    environments: list[str]
    classes: list[Any] | None
    verdict: str
    exact: bool
    weights: dict[str, float]
    seed: int
    arrays: Arrays
    idata: xr.DataTree

    @property
    def used(self) -> Schema:
        """The schema of the predictors that predictions may use."""
        return self.schema.select(self.arrays.kept)

    def to_saved(self, kind: str, parameters: dict[str, Any]) -> storage.Saved:
        """What prediction uses is stored as computed, so that no later release can alter a fit."""
        plain = {k: v for k, v in vars(self).items() if k not in ("arrays", "idata")}
        settings = {"parameters": parameters, "fit": plain | {"schema": vars(self.schema)}}
        return storage.Saved(kind, settings, to_groups(self.arrays, self.idata, "idata/"))

    @classmethod
    def from_saved(cls, saved: storage.Saved) -> Fitted:
        plain = saved.settings["fit"] | from_groups(Arrays, saved.groups, "idata/")
        return cls(schema=Schema(**plain.pop("schema")), **plain)
