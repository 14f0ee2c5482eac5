"""A batch and its posterior in a saved file."""

import numpy as np
import pandas as pd
import xarray as xr

from bayes_transfer import storage
from bayes_transfer.data.columns import label
from bayes_transfer.estimator.base import Contents
from bayes_transfer.labels.audits import Audit, class_array
from bayes_transfer.labels.batch import Batch
from bayes_transfer.labels.covariates import Covariate
from bayes_transfer.labels.predictions import Predictions


def contents(batch: Batch, idata: xr.DataTree) -> Contents:
    """Names go into the settings, since netCDF cannot hold numbers and text in one array."""
    names = [x if isinstance(x, int | str) else label(x) for x in batch.samples.tolist()]
    settings = {
        "classes": batch.audit.classes.tolist(),
        "samples": names,
        "covariates": [[x.name, x.levels] for x in batch.covariates],
    }
    rows = {"position": batch.audit.position, "blank": batch.audit.blank}
    rows |= {f"covariate_{j}": x.values for j, x in enumerate(batch.covariates)}
    groups = {
        name: group.drop_vars(batch.coords(), errors="ignore")
        for name, group in storage.Saved.folder_of(idata).items()
    }
    groups["rows"] = storage.pack(rows | {"likeness": batch.likeness})
    return settings, groups | {"predictions": storage.pack(batch.predictions)}


def restored(saved: storage.Saved) -> tuple[Batch, xr.DataTree]:
    """The inverse of `contents`."""
    settings, rows = saved.settings, storage.unpack(dict[str, np.ndarray], saved.groups["rows"])
    predictions = storage.unpack(Predictions, saved.groups["predictions"])
    new = len(settings["classes"]) - predictions.scores.shape[1]
    audit = Audit(class_array(settings["classes"]), new, rows["position"], rows["blank"])
    covariates = tuple(
        Covariate(name, rows[f"covariate_{j}"], levels)
        for j, (name, levels) in enumerate(settings["covariates"])
    )
    samples = pd.Index(settings["samples"])
    batch = Batch(predictions, audit, samples, covariates, rows.get("likeness"))
    coords = batch.coords()
    groups = {
        name: group.assign_coords({dim: x for dim, x in coords.items() if dim in group.dims})
        for name, group in saved.below("idata").items()
    }
    return batch, xr.DataTree.from_dict(groups)
