"""An audit: the true classes of some rows of a batch, which a person has checked."""

from collections.abc import Sized

import numpy as np
import pandas as pd

from bayes_transfer.data.columns import label
from bayes_transfer.data.images.finding import PerSample
from bayes_transfer.data.pairing import paired
from bayes_transfer.data.validation import class_positions


def read_audit(audit: PerSample | None, rows: Sized, classes: np.ndarray) -> np.ndarray:
    """Each row's audited class as a position in ``classes``, or -1 if nobody checked it."""
    checked = np.full(len(rows), -1)
    if audit is None:
        return checked
    entries = np.asarray(paired(audit, rows, "audit", optional=True, strict=True), object)
    if entries.shape != checked.shape:
        raise ValueError(
            f"audit must hold one entry for each of the {len(rows):,} samples, with None where "
            f"nobody checked, or map file names to classes; got shape {entries.shape}."
        )
    known = np.array([pd.notna(entry) and bool(label(entry)) for entry in entries], bool)
    checked[known] = class_positions(entries[known], classes)
    if (strangers := entries[known & (checked < 0)]).size:
        raise ValueError(
            f"audit names the class(es) {sorted({*map(str, strangers)})[:10]}, but the "
            f"classifier has {classes[:30].tolist()}. Correct the spelling; or, if "
            "the batch holds another class, label some examples of it and fit again."
        )
    return checked


def assumption(audit: np.ndarray) -> str:
    """What a result with this audit rests on, in words."""
    if audited := int((audit >= 0).sum()):
        return (
            f"The {audited:,} audited samples were drawn at random from the batch, and every "
            "sample belongs to one of the classes."
        )
    return (
        "Nothing was audited, so this rests on a prior for how far the classifier errs by class. "
        "It assumes samples like the labelled ones, each of one of the classes. Audit a random "
        "sample to check that and to narrow the result."
    )
