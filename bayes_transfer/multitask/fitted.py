"""Everything that a fit leaves behind. The field names are part of the file format."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from bayes_transfer import storage
from bayes_transfer.data.tables.columns import Schema
from bayes_transfer.invariance.base import from_groups, to_groups
from bayes_transfer.multitask.design import Design
from bayes_transfer.multitask.evidence import Priors
from bayes_transfer.multitask.joint import Joint
from bayes_transfer.multitask.left_out import LeftOut


@dataclass(frozen=True)
class Sets:
    """Masks over the predictors that vary, the most probable first. See `sharing.Candidate`."""

    members: np.ndarray
    probability: np.ndarray
    drift: np.ndarray


@dataclass(frozen=True)
class Arrays:
    """
    Attributes
    ----------
    seen : how many values each task has of ``[1, terms, y]``
    mean : each task's expected coefficients, in the target's units
    rows, task : the labelled rows that are checked, as ``[1, terms, y]`` with NaN for gaps and the
        target in its own units, and the position of each one's task
    """

    design: Design
    joint: Joint
    sets: Sets
    priors: Priors
    seen: np.ndarray
    mean: np.ndarray
    rows: np.ndarray
    task: np.ndarray
    left_out: LeftOut


@dataclass(frozen=True)
class Fitted:
    """
    Attributes
    ----------
    task_column : the column of X that named the tasks, if one did
    given : whether the user chose the set
    """

    schema: Schema
    tasks: list[str]
    task_column: str | None
    given: bool
    seed: int
    arrays: Arrays
    idata: xr.DataTree

    def draws(self, most: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Evenly spaced draws of the coefficients (task x term x draw) and noise (task x draw)."""
        posterior = self.idata["posterior"]
        step = -(-posterior["noise"].size // most) if most else 1
        coefficients, noise = (
            np.moveaxis(values.reshape(-1, *values.shape[2:])[::step], 0, -1)
            for values in (posterior[name].to_numpy() for name in ("coefficient", "task_noise"))
        )
        return coefficients, noise

    def to_saved(self, kind: str, parameters: dict[str, Any]) -> storage.Saved:
        plain = {name: getattr(self, name) for name in ("tasks", "task_column", "given", "seed")}
        settings = {"parameters": parameters, "schema": vars(self.schema), "fit": plain}
        return storage.Saved(kind, settings, to_groups(self.arrays, self.idata))

    @classmethod
    def from_saved(cls, saved: storage.Saved) -> Fitted:
        schema = Schema(**saved.settings["schema"])
        return cls(schema, **saved.settings["fit"], **from_groups(Arrays, saved.groups))
