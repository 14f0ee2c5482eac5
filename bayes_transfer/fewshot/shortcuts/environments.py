"""The ``environment`` argument on its way in, and the shortcuts on their way out."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import xarray as xr

from bayes_transfer.data.environments import read_environments, require_several
from bayes_transfer.fewshot.fitted import Fitted
from bayes_transfer.fewshot.reading import Labelled
from bayes_transfer.fewshot.shortcuts.scatter import group_means


def environments_of(
    environment: Any, given: Labelled, extend: bool
) -> tuple[list[str], np.ndarray | None]:
    """The names, and each example's position among them."""
    earlier = given.earlier
    if earlier is not None and (environment is None) != (earlier.arrays.shortcuts is None):
        raise ValueError(
            "Either all examples have an environment or none has, but the earlier ones were given "
            f"{'with' if environment is None else 'without'} `environment`. Do the same here, or "
            "start again with fit."
        )
    if environment is None:
        return [], None
    known = np.zeros(0, str)
    if earlier is not None and earlier.arrays.shortcuts is not None:
        known = np.array(earlier.environments)[earlier.arrays.shortcuts.environment]
    rows = len(given.names) - len(known)
    names, positions = read_environments(environment, rows, given.given, known)
    if len(names) == 1 and extend:
        warnings.warn(
            f"All examples so far come from the environment {names[0]!r}, so no shortcut can be "
            "found yet. Add examples from another.",
            stacklevel=6,
        )
        return names, positions
    require_several(names, len(positions))
    labels = np.unique(given.names, return_inverse=True)[1]
    if np.unique([labels, positions], axis=1).shape[1] == labels.max() + 1:
        warnings.warn(
            "Each class comes from a single environment, so what belongs to a class cannot be "
            "told from what belongs to its environment. Label each class in at least two.",
            stacklevel=6,
        )
    return names, positions


def describe(fitted: Fitted) -> xr.Dataset:
    """See `FewShotClassifier.shortcuts_`."""
    found, shape = fitted.arrays.shortcuts, (len(fitted.environments), len(fitted.classes))
    if found is None:
        raise AttributeError("Only a fit with `environment` looks for shortcuts. Pass one to fit.")
    cell = np.ravel_multi_index((found.environment, fitted.arrays.labels), shape)
    rates = group_means(found.presence, cell, shape[0] * shape[1])
    rates[np.bincount(cell, minlength=len(rates)) == 0] = np.nan
    return xr.Dataset(
        {
            "probability": ("shortcut", found.probability.copy()),
            "rate": (("shortcut", "environment", "class"), rates.T.reshape(len(rates.T), *shape)),
            "presence": (("shortcut", "sample"), found.presence.T.copy()),
        },
        {
            "shortcut": np.arange(len(found.probability)),
            "environment": list(fitted.environments),
            "class": fitted.classes,
            "sample": fitted.samples,
        },
    )
