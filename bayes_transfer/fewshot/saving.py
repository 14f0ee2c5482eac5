"""The fitted state of a few-shot classifier, and its place in the file format."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_transfer import storage
from bayes_transfer.fewshot.posterior import Posterior
from bayes_transfer.fewshot.task import Task


@dataclass(frozen=True)
class Fitted:
    """Everything that a fit leaves behind.

    Attributes
    ----------
    features, columns : the labelled examples' features, and their names if they had any
    signature : that of the backbone; empty after a fit to features
    thumbnails : JPEG files of the least certain labelled images, by row
    """

    posterior: Posterior
    classes: np.ndarray
    features: np.ndarray
    columns: np.ndarray | None
    signature: np.ndarray
    thumbnails: dict[int, bytes]


@dataclass(frozen=True)
class _Arrays:
    task: Task
    frequencies: np.ndarray
    features: np.ndarray
    signature: np.ndarray
    thumbnails: dict[str, np.ndarray]


def to_saved(parameters: dict[str, Any], fitted: Fitted) -> storage.Saved:
    """What prediction uses is stored as computed, so that no later release can alter a fit."""
    parameters = dict(parameters)
    if not isinstance(parameters["backbone"], str):
        parameters["backbone"] = None
    if not isinstance(parameters["random_state"], Integral):
        parameters["random_state"] = None
    if isinstance(frequencies := parameters["class_frequencies"], Mapping | pd.Series):
        parameters["class_frequencies"] = list(frequencies.items())  # JSON keys are only text.
    parameters["device"] = None  # The machine that loads the file may have other devices.

    posterior = fitted.posterior
    settings = {
        "parameters": parameters,
        "classes": fitted.classes,
        "class_dtype": fitted.classes.dtype.str,
        "columns": fitted.columns,
        "seed": posterior.seed,
    }
    thumbnails = {
        str(row): np.frombuffer(jpeg, np.uint8) for row, jpeg in fitted.thumbnails.items()
    }
    arrays = _Arrays(
        posterior.task, posterior.frequencies, fitted.features, fitted.signature, thumbnails
    )
    groups = {f"idata/{name}": node.to_dataset() for name, node in posterior.idata.children.items()}
    return storage.Saved("FewShotClassifier", settings, {"arrays": storage.pack(arrays), **groups})


def from_saved(saved: storage.Saved) -> tuple[dict[str, Any], Fitted]:
    """The constructor's arguments and the fitted state."""
    settings, groups = saved.settings, dict(saved.groups)
    parameters = dict(settings["parameters"])
    if isinstance(parameters["class_frequencies"], list):
        parameters["class_frequencies"] = dict(parameters["class_frequencies"])
    arrays = storage.unpack(_Arrays, groups.pop("arrays"))
    idata = xr.DataTree.from_dict(
        {name.removeprefix("idata/"): group for name, group in groups.items()}
    )
    return parameters, Fitted(
        Posterior(arrays.task, idata, arrays.frequencies, settings["seed"]),
        np.array(settings["classes"], settings["class_dtype"]),
        arrays.features,
        None if settings["columns"] is None else np.array(settings["columns"], dtype=object),
        arrays.signature,
        {int(row): jpeg.tobytes() for row, jpeg in arrays.thumbnails.items()},
    )
