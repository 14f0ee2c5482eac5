"""Everything that a few-shot fit leaves behind, and its place in a saved file."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Self

import numpy as np
import xarray as xr

from bayes_transfer import storage
from bayes_transfer.estimator.base import Contents
from bayes_transfer.fewshot.centres.support import NoveltyScale, Support
from bayes_transfer.fewshot.model.builder import Task
from bayes_transfer.fewshot.model.posing import EmbeddedInputs, LinearInputs, OldClasses
from bayes_transfer.fewshot.shortcuts.discovery import Shortcuts
from bayes_transfer.inference import forward
from bayes_transfer.labels.categorical import PREDICTIVE_DRAWS
from bayes_transfer.priors.base import WeightPrior
from bayes_transfer.storage.files import homes


@dataclass(frozen=True)
class Arrays:
    """All of a fit's arrays but its posterior. The names of the fields are those in the file.

    Attributes
    ----------
    features, labels : the labelled examples, and their positions among the classes
    signature : the backbone's features of a test picture; empty after a fit to features
    embedded, linear : the map from features to the model's data; one of the two is None
    deviations : draws on all features, where the posterior holds only their projection
    support, novelty : None for an `OnlineClassifier`
    named : a digest of each example's ``group``, or 0 if it has none
    thumbnails : what a report shows of some examples, by row: a JPEG file, or a text's beginning
    """

    features: np.ndarray
    labels: np.ndarray
    signature: np.ndarray
    task: Task
    embedded: EmbeddedInputs | None
    linear: LinearInputs | None
    deviations: np.ndarray | None
    support: Support | None
    novelty: NoveltyScale | None
    shortcuts: Shortcuts | None
    unlabelled: np.ndarray | None
    named: np.ndarray | None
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
    def support(self) -> Support:
        assert self.arrays.support is not None
        return self.arrays.support

    @property
    def unchecked(self) -> bool:
        """Whether the fit would hold examples out to check itself, but has too few."""
        return self.old is None and not self.support.held_out.any()

    @property
    def old(self) -> OldClasses | None:
        return self.arrays.linear.old if self.arrays.linear else None

    @property
    def is_new(self) -> np.ndarray:
        """Which classes have weights that were inferred."""
        return ~np.isin(np.arange(len(self.classes)), self.old.positions if self.old else [])

    @property
    def coords(self) -> dict[str, np.ndarray]:
        return model_coords(self.samples, self.classes, self.old, self.environments)

    def predictive_draws(self) -> xr.Dataset:
        """The evenly spaced draws that every prediction uses, as one chain."""
        posterior, whole = self.idata["posterior"].to_dataset(), self.arrays.deviations
        if whole is None:
            return forward.thinned(posterior, PREDICTIVE_DRAWS)
        deviation = ("chain", "draw", "class", "component"), whole[None]
        return forward.thinned(posterior, len(whole)).assign(deviation=deviation)

    def novelty_score(self, X: np.ndarray) -> np.ndarray:
        assert self.arrays.novelty is not None
        if not len(self.samples):
            return np.full(len(X), np.nan)
        parts = np.array_split(X, 1 + X.size // 2**20)  # Each is copied to float64 in turn.
        embedded = (self.support.embedding(part.astype(float)) for part in parts)
        strange = [self.support.strangeness(rows, self.support.discriminant) for rows in embedded]
        return self.arrays.novelty(np.concatenate(strange))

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
    def from_saved(cls, saved: storage.Saved) -> Self:
        settings, prior = saved.settings, None
        if "prior" in settings:
            inner = storage.Saved(**settings["prior"], groups=saved.below("prior"))
            home = import_module(f"bayes_transfer.{homes()[inner.kind]}")
            prior = getattr(home, inner.kind)._restore(inner)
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


def model_coords(
    examples: np.ndarray, classes: np.ndarray, old: OldClasses | None, environments: Sequence[str]
) -> dict[str, np.ndarray]:
    """The labels of the model's dimensions. Its classes are those whose weights are inferred."""
    coords = {"example": examples, "class": np.delete(classes, old.positions if old else [])}
    return coords | ({"environment": np.array(environments, object)} if environments else {})
