"""The PyMC model of every few-shot classifier: softmax regression on frozen features."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bayes_transfer.fewshot.model.environments import Environments, environment_term
from bayes_transfer.fewshot.model.temperature import TemperaturePrior
from bayes_transfer.inference.changes import replace_distribution
from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.priors.densities import Density, add_rows

# The model's data by name, as arrays and as `pm.Data`.
type Rows = dict[str, np.ndarray]
type Tensors = Mapping[str, pt.TensorVariable]

# ArviZ reserves the name "sample", so the rows are called examples.
ROW_DIMS = {
    "scores": ("example", "class"),
    "design": ("example", "component"),
    "unseen_design": ("example", "direction"),
    "offsets": ("example", "class"),
    "rivals": ("example", "rival"),
    "membership": ("example", "environment"),
    "presence": ("example", "shortcut"),
    "weight": ("example",),
    "labels": ("example",),
}
# These have a value for each draw, example and class, and so are left out of the posterior.
LARGE = ("logits", "expected")


@dataclass(frozen=True)
class Task:
    """The labelled rows as the model sees them, and the terms that it has.

    Attributes
    ----------
    rows : the model's `pm.Data` that have a row for each example; see `softmax_model`
    temperature : its prior, or None for the thesis's literal model, which has no such term
    loadings : (class, contrast), a factor of the covariance of the weights less their mean over
        classes. It is None under a weight prior, and where the deviations are averaged out.
    """

    rows: dict[str, np.ndarray]
    temperature: TemperaturePrior | None = None
    loadings: np.ndarray | None = None
    environments: Environments | None = None


def softmax_model(
    task: Task, coords: Mapping[str, np.ndarray], weight_prior: Density | None = None
) -> pm.Model:
    """Equation (4.5) of the thesis, with each class's weights centred on its examples::

        temperature ~ LogNormal, or near zero with a small probability
        deviation_c ~ Normal(0, sd_c^2 I), or a weight prior
        logits_i    = temperature * scores_i + deviation @ z_i + offsets_i
        label_i     ~ Categorical(softmax(logits_i))

    ``scores`` are those of the class means, and a labelled example meets means that were computed
    without it. A higher temperature here gives sharper probabilities. ``offsets`` hold the log of
    each class's count, so that the weights need not explain the imbalance of the labels; for new
    rows they hold the log of its frequency.

    The likelihood sees Gaussian deviations only through the span of the labelled rows, in which
    ``design`` gives ``z``, and through contrasts between classes. ``unseen`` is the part outside
    that span, which keeps its prior. ``weight_prior`` adds deviations (class, feature) instead.

    ``rivals`` are the logits of further outcomes whose weights are fixed. A row's log likelihood
    counts by its ``weight``, which is below one for near-copies.
    """
    # A dimension without labels can be resized by `pm.set_data`, so the examples get none.
    coords = {dim: labels for dim, labels in coords.items() if dim != "example"}
    with pm.Model(coords=coords, model=None) as model:
        for name, values in task.rows.items():
            for dim, length in zip(ROW_DIMS[name], values.shape, strict=True):
                if dim not in model.dim_lengths:
                    model.add_coord(dim, length=length)
        rows = {name: pm.Data(name, x, dims=ROW_DIMS[name]) for name, x in task.rows.items()}
        logits = rows["offsets"]
        if task.temperature is not None:
            logits = logits + task.temperature.variable("temperature") * rows["scores"]
        if task.loadings is not None:
            model.add_coord("contrast", length=task.loadings.shape[1])
            noise = rows["design"] @ pm.Normal("deviation", dims=("component", "contrast"))
            noise += rows["unseen_design"] @ pm.Normal("unseen", dims=("direction", "contrast"))
            logits += noise @ pm.Data("loadings", task.loadings, dims=("class", "contrast")).T
        elif weight_prior is not None and "design" in rows:
            logits += (
                rows["design"] @ add_rows("deviation", weight_prior.row, ("class", "component")).T
            )
        if task.environments is not None:
            logits += environment_term(task.environments.data(rows))
        outcome = "class"
        if "rivals" in rows:
            logits, outcome = pt.concatenate([logits, rows["rivals"]], axis=1), "outcome"
            model.add_coord(outcome, length=len(coords["class"]) + task.rows["rivals"].shape[1])
        logits = pm.Deterministic("logits", logits, dims=("example", outcome))
        expected = pt.special.softmax(logits, axis=1)
        expected = pm.Deterministic("expected", expected, dims=("example", outcome))
        observed = {"observed": rows["labels"], "dims": "example"}
        if "weight" in rows:
            from bayes_transfer.fewshot.model.weighted import Weighted

            Weighted("label", pm.Categorical.dist(expected), rows["weight"], **observed)
        else:
            pm.Categorical("label", expected, **observed)
    return model


def with_weights(model: pm.Model) -> pm.Model:
    """Weight the likelihood again if the user has replaced ``label``, so copies count as one."""
    if "weight" not in model:
        return model
    from bayes_transfer.fewshot.model.weighted import Weighted, WeightedRV

    if isinstance((label := model["label"]).owner.op, WeightedRV):
        return model
    unnamed = label.owner.clone().default_output()
    unnamed.name = None
    return replace_distribution(model, "label", Weighted.dist(unnamed, model["weight"]))
