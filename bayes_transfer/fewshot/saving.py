"""The fitted state of a few-shot estimator, and its place in the file format."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_transfer import fewshot, storage
from bayes_transfer.fewshot.extended import ExtendedPosterior, OldClasses
from bayes_transfer.fewshot.novelty import NoveltyScale
from bayes_transfer.fewshot.posterior import Posterior, chunks
from bayes_transfer.fewshot.shortcuts.discovery import Shortcuts
from bayes_transfer.fewshot.support import Support
from bayes_transfer.fewshot.task import Task
from bayes_transfer.fewshot.task_posterior import TaskPosterior
from bayes_transfer.fewshot.weights.base import WeightPrior
from bayes_transfer.fewshot.weights.posterior import WeightPosterior


@dataclass(frozen=True)
class Fitted:
    """Everything that a fit leaves behind.

    Attributes
    ----------
    labels, features, columns : the labelled examples' positions in ``classes``, their features,
        and the features' names if they had any
    signature : that of the backbone; empty after a fit to features
    thumbnails : JPEG files of the labelled images that a report shows, by row
    support, novelty, unlabelled : None where old classes take part
    environments, shortcuts : the names of the first and what was found, if there were any
    """

    posterior: Posterior
    classes: np.ndarray
    labels: np.ndarray
    features: np.ndarray
    columns: np.ndarray | None
    signature: np.ndarray
    thumbnails: dict[int, bytes]
    support: Support | None = None
    novelty: NoveltyScale | None = None
    unlabelled: np.ndarray | None = None
    environments: tuple[str, ...] = ()
    shortcuts: Shortcuts | None = None

    @property
    def samples(self) -> np.ndarray:
        """The labelled examples' names."""
        return self.posterior.idata["observed_data"]["example"].to_numpy()

    def novelty_score(self, X: np.ndarray) -> np.ndarray:
        assert self.support is not None and self.novelty is not None
        scores = np.empty(len(X))
        for rows in chunks(len(X), X.shape[1]):
            scores[rows] = self.novelty(self.support.strangeness_of(X[rows].astype(float)))
        return scores


@dataclass(frozen=True)
class _Arrays:
    """A built-in prior fills ``task`` and ``temperature``; a weight prior, the later fields."""

    frequencies: np.ndarray
    features: np.ndarray
    signature: np.ndarray
    thumbnails: dict[str, np.ndarray]
    unlabelled: np.ndarray | None
    task: Task | None = None
    temperature: float | None = None
    labels: np.ndarray | None = None
    weights: np.ndarray | None = None
    support: Support | None = None
    novelty: NoveltyScale | None = None
    old: OldClasses | None = None
    shortcuts: Shortcuts | None = None


def to_saved(kind: str, parameters: dict[str, Any], fitted: Fitted) -> storage.Saved:
    """What prediction uses is stored as computed, so that no later release can alter a fit."""
    posterior = fitted.posterior
    settings = {
        "parameters": _plain_parameters(parameters),
        "classes": fitted.classes,
        "class_dtype": fitted.classes.dtype.str,
        "columns": fitted.columns,
        "seed": posterior.seed,
    }
    groups = {f"idata/{name}": node.to_dataset() for name, node in posterior.idata.children.items()}
    own: dict[str, Any]
    if isinstance(posterior, TaskPosterior):
        own = {"task": posterior.task, "temperature": posterior.temperature}
        if fitted.shortcuts is not None:
            own["shortcuts"], settings["environments"] = fitted.shortcuts, fitted.environments
    else:
        assert isinstance(posterior, WeightPosterior)
        own = {"weights": posterior.weights, "old": getattr(posterior, "old", None)}
        own |= {"labels": fitted.labels, "support": fitted.support, "novelty": fitted.novelty}
        prior = posterior.prior._to_saved()
        settings["prior"] = {"kind": prior.kind, "settings": prior.settings}
        groups |= {f"prior/{name}": group for name, group in prior.groups.items()}
    thumbnails = {
        str(row): np.frombuffer(jpeg, np.uint8) for row, jpeg in fitted.thumbnails.items()
    }
    unlabelled = (
        fitted.unlabelled if fitted.unlabelled is not None and len(fitted.unlabelled) else None
    )
    arrays = _Arrays(
        posterior.frequencies, fitted.features, fitted.signature, thumbnails, unlabelled, **own
    )
    return storage.Saved(kind, settings, {"arrays": storage.pack(arrays), **groups})


def from_saved(saved: storage.Saved) -> tuple[dict[str, Any], Fitted]:
    """The constructor's arguments and the fitted state."""
    settings, parameters = saved.settings, dict(saved.settings["parameters"])
    if isinstance(parameters.get("class_frequencies"), list):
        parameters["class_frequencies"] = dict(parameters["class_frequencies"])
    arrays = storage.unpack(_Arrays, saved.groups["arrays"])
    idata = xr.DataTree.from_dict(_below("idata/", saved.groups))
    common = idata, arrays.frequencies, settings["seed"]

    posterior: Posterior
    if task := arrays.task:
        # Format 1 did not store the temperature.
        temperature = arrays.temperature or task.temperature(idata["posterior"].attrs["inference"])
        posterior = TaskPosterior(*common, task, temperature)
        labels, support, novelty = task.support.labels, task.support, task.novelty
    else:
        inner = storage.Saved(**settings["prior"], groups=_below("prior/", saved.groups))
        prior = getattr(fewshot, inner.kind)._restore(inner)
        posterior = (
            ExtendedPosterior(*common, prior, arrays.weights, arrays.old)
            if arrays.old
            else WeightPosterior(*common, prior, arrays.weights)
        )
        labels, support, novelty = arrays.labels, arrays.support, arrays.novelty
        if parameters["prior"] is not None:
            parameters["prior"] = prior
    return parameters, Fitted(
        posterior,
        np.array(settings["classes"], settings["class_dtype"]),
        labels,
        arrays.features,
        None if settings["columns"] is None else np.array(settings["columns"], dtype=object),
        arrays.signature,
        {int(row): jpeg.tobytes() for row, jpeg in arrays.thumbnails.items()},
        support,
        novelty,
        arrays.unlabelled,
        tuple(settings.get("environments", ())),
        arrays.shortcuts,
    )


def _plain_parameters(parameters: dict[str, Any]) -> dict[str, Any]:
    """The constructor's arguments, as far as JSON can hold them."""
    plain = dict(parameters, device=None)  # The machine that loads the file may have others.
    backbone = plain["backbone"]
    plain["backbone"] = os.fspath(backbone) if isinstance(backbone, str | os.PathLike) else None
    if isinstance(frequencies := plain.get("class_frequencies"), Mapping | pd.Series):
        plain["class_frequencies"] = list(frequencies.items())  # JSON keys are only text.
    if isinstance(plain["prior"], WeightPrior):
        plain["prior"] = type(plain["prior"]).__name__
    return plain


def _below(prefix: str, groups: dict[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    return {name.removeprefix(prefix): g for name, g in groups.items() if name.startswith(prefix)}
