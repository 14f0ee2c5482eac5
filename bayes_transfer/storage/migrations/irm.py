"""Fits of the IRM estimators that were made before format 4."""

import copy
from dataclasses import replace

import numpy as np

from bayes_transfer.storage.records import Saved

LINEAR = ("LinearInvariantRegressor", "RobustRegressor")
KINDS = ("IRMClassifier", "IRMRegressor", *LINEAR)


def with_disclosure_control(saved: Saved) -> Saved:
    """Round the predictors' exact ranges, and record that a linear fit withholds nothing.

    The ranges only decide which new rows are warned of, so predictions stay as they were.
    """
    settings = copy.deepcopy(saved.settings)
    if saved.kind in LINEAR:
        settings["facts"].setdefault("withheld", {})
    for facts in (settings["schema"] or {}).get("details", ()):
        if (ends := facts.get("range")) is None or facts.get("rounded"):
            continue
        if (most := (ends[1] - ends[0]) / 5) > 0:
            steps = np.array([1, 2, 5]) * 10 ** np.floor(np.log10(most))
            step = steps[steps <= most].max(initial=steps[0])
            ends = (np.round(np.array(ends) / step) * step).tolist()
        facts.update(range=ends, rounded=True)
    return replace(saved, settings=settings)
