"""Everything that a few-shot fit leaves behind, and its place in a saved file."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xarray as xr

from bayes_transfer import fewshot, storage
from bayes_transfer.estimator.base import Contents
from bayes_transfer.fewshot.head import PREDICTIVE_DRAWS
from bayes_transfer.fewshot.inputs import EmbeddedInputs, LinearInputs, OldClasses
from bayes_transfer.fewshot.models import Task
from bayes_transfer.fewshot.novelty import NoveltyScale
from bayes_transfer.fewshot.shortcuts.discovery import Shortcuts
from bayes_transfer.fewshot.support import Support
from bayes_transfer.fewshot.weights.base import WeightPrior
from bayes_transfer.inference import forward


@dataclass(frozen=True)
class Arrays:
    """
    Attributes
    ----------
    features, labels : the labelled examples, and their positions among the classes
    signature : that of the backbone; empty after a fit to features
    embedded, linear : the inputs of the model; one of the two is None
    deviations : whole draws, where the posterior holds only their projection
    support, novelty : None where old classes take part
    named : a number for each example's ``group``, or 0
    thumbnails : JPEG files of the labelled images that a report shows, by row
    """

    features: np.ndarray
    labels: np.ndarray
    signature: np.ndarray
    task: Task
    embedded: EmbeddedInputs | None
    linear: LinearInputs | None
    deviations: np.ndarray | None
    support: Support | None = None
    novelty: NoveltyScale | None = None
    unlabelled: np.ndarray | None = None
    named: np.ndarray | None = None
    shortcuts: Shortcuts | None = None
    thumbnails: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class Source:
    """The network that made the features, if it is known, and how it saw each picture."""

    backbone: str | None
    framing: str


@dataclass(frozen=True)
class Fitted:
    """``columns`` are the features' names, if they had any; ``prior`` is a weight prior."""

    idata: xr.DataTree
    seed: int
    classes: np.ndarray
    columns: np.ndarray | None
    source: Source
    arrays: Arrays
    prior: WeightPrior | None = None
    environments: tuple[str, ...] = ()

    @property
    def samples(self) -> np.ndarray:
        """The labelled examples' names."""
        return self.idata["observed_data"]["example"].to_numpy()

    @property
    def inputs(self) -> EmbeddedInputs | LinearInputs:
        inputs = self.arrays.embedded or self.arrays.linear
        assert inputs is not None
        return inputs

    @property
    def old(self) -> OldClasses | None:
        return self.arrays.linear.old if self.arrays.linear else None

    @property
    def is_new(self) -> np.ndarray:
        """Which classes have weights that were inferred."""
        return ~np.isin(np.arange(len(self.classes)), self.old.positions if self.old else [])

    @property
    def coords(self) -> dict[str, Any]:
        coords = {"example": self.samples, "class": self.classes[self.is_new]}
        return coords | ({"environment": self.environments} if self.environments else {})

    def predictive_draws(self) -> xr.Dataset:
        """The evenly spaced draws that every prediction uses, as one chain."""
        posterior, whole = self.idata["posterior"].to_dataset(), self.arrays.deviations
        if whole is None:
            return forward.thinned(posterior, PREDICTIVE_DRAWS)
        deviation = ("chain", "draw", "class", "component"), whole[None]
        return forward.thinned(posterior, len(whole)).assign(deviation=deviation)

    def novelty_score(self, X: np.ndarray) -> np.ndarray:
        support, scale = self.arrays.support, self.arrays.novelty
        assert support is not None and scale is not None
        return np.concatenate([scale(support.strangeness_of(part)) for part in _chunks(X)])

    def contents(self, data: bool) -> Contents:
        """Without ``data``, thumbnails are left out and the examples are numbered."""
        settings = {
            "classes": self.classes,
            "class_dtype": self.classes.dtype.str,
            "columns": self.columns,
            "seed": self.seed,
            "source": vars(self.source),
            "environments": self.environments,
        }
        groups, arrays = storage.Saved.folder_of(self.idata), self.arrays
        if not data:
            numbered = {"example": np.arange(len(self.samples))}
            groups = {
                k: g.assign_coords(numbered) if "example" in g.dims else g
                for k, g in groups.items()
            }
            arrays = replace(arrays, thumbnails={})
        if self.prior is not None:
            inner = self.prior._to_saved(data)
            settings["prior"] = {"kind": inner.kind, "settings": inner.settings}
            groups |= {f"prior/{name}": group for name, group in inner.groups.items()}
        return settings, {"arrays": storage.pack(arrays), **groups}

    @classmethod
    def from_saved(cls, saved: storage.Saved) -> Fitted:
        settings, prior = saved.settings, None
        if "prior" in settings:
            inner = storage.Saved(**settings["prior"], groups=saved.below("prior"))
            prior = getattr(fewshot, inner.kind)._restore(inner)
        return cls(
            saved.tree(),
            settings["seed"],
            np.array(settings["classes"], settings["class_dtype"]),
            None if settings["columns"] is None else np.array(settings["columns"], dtype=object),
            Source(**settings["source"]),
            storage.unpack(Arrays, saved.groups["arrays"]),
            prior,
            tuple(settings["environments"]),
        )


def _chunks(X: np.ndarray) -> Iterator[np.ndarray]:
    return (part.astype(float) for part in np.array_split(X, 1 + X.size // 2**20))
