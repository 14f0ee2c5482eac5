"""What the Bayesian estimators of environments and of tasks share."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from bayes_transfer import storage
from bayes_transfer.data import validation
from bayes_transfer.estimator.base import Estimator
from bayes_transfer.inference.options import Options


class BayesianEstimator[Fitted](Estimator[Fitted]):
    """Its subclasses document the parameters."""

    def __init__(
        self,
        *,
        nonlinear: bool | str = "auto",
        inference: str = "nuts",
        draws: int = 1000,
        progressbar: bool = True,
        random_state: Any = None,
    ) -> None:
        self.nonlinear = nonlinear
        self.inference = inference
        self.draws = draws
        self.progressbar = progressbar
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _options(self) -> dict[str, Any]:
        """The parameters, checked, as keywords of a subject's ``analyse``."""
        if not isinstance(self.nonlinear, bool | np.bool_) and self.nonlinear != "auto":
            raise ValueError(f"nonlinear must be 'auto', True or False; got {self.nonlinear!r}.")
        return {
            "nonlinear": self.nonlinear,
            "options": Options(self.inference, self.draws, progressbar=self.progressbar),
            "progressbar": self.progressbar,
            "rng": validation.random_generator(self.random_state),
        }


def labelled_interval(parts: Any, coords: Any, prob: float) -> xr.Dataset:
    """The three ``parts`` as ``mean``, ``lower`` and ``upper`` over ``sample``."""
    named = zip(("mean", "lower", "upper"), parts, strict=True)
    variables = {name: ("sample", values) for name, values in named}
    return xr.Dataset(variables, coords, {"prob": prob})


def to_groups(arrays: Any, idata: xr.DataTree, folder: str = "") -> dict[str, xr.Dataset]:
    """The groups of a saved fit. Those of ``idata`` go into ``folder``."""
    groups = {f"{folder}{name}": node.to_dataset() for name, node in idata.children.items()}
    return {"arrays": storage.pack(arrays), **groups}


def from_groups(kind: type, groups: dict[str, xr.Dataset], folder: str = "") -> dict[str, Any]:
    """The inverse of `to_groups`: ``arrays``, which is of type ``kind``, and ``idata``."""
    nodes = {name.removeprefix(folder): group for name, group in groups.items() if name != "arrays"}
    return {"arrays": storage.unpack(kind, groups["arrays"]), "idata": xr.DataTree.from_dict(nodes)}
