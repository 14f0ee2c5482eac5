"""The PyMC model of every few-shot classifier: softmax regression on frozen features."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import special

from bayes_transfer.fewshot.centres.descriptions import Trust
from bayes_transfer.fewshot.centres.scatter import group_means
from bayes_transfer.fewshot.model.temperature import Array, TemperaturePrior
from bayes_transfer.fewshot.shortcuts.discovery import Shortcuts
from bayes_transfer.inference.changes import replace_distribution
from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.priors.base import WeightPrior
from bayes_transfer.priors.densities import add_rows

# The model's data by name, as arrays and as `pm.Data`.
type Rows = dict[str, np.ndarray]
type Tensors = Mapping[str, pt.TensorVariable]

# ArviZ reserves the name "sample", so the rows are called examples.
ROW_DIMS = {
    "scores": ("example", "class"),
    "described": ("example", "class"),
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
class Environments:
    """What environment ``e`` adds to the logits of its example ``i``, with each shortcut ``k``::

        pull_ek  ~ Normal(1, 0.5^2)
        rate_ekc = sigmoid(mean(ties_k) + pull_ek * (ties_kc - mean(ties_k)))
        logits_i += class_mix_e + sum_k log Bernoulli(presence_ik | rate_ek)

    This is Bayes's rule for what the environment and the shortcuts say of the class. It explains
    the training labels, so that the weights need not. New rows belong to no environment.

    Attributes
    ----------
    class_mix : (environment, class), the log of a class's share there over its share of all
    ties : (shortcut, class), the log odds of the shortcut in each class; None without shortcuts
    """

    class_mix: np.ndarray
    ties: np.ndarray | None

    @classmethod
    def of(cls, found: Shortcuts, labels: np.ndarray) -> tuple[Environments, dict[str, np.ndarray]]:
        """The term, and the rows' ``membership`` of environments and ``presence`` of shortcuts."""
        counts, membership = np.bincount(labels), np.eye(found.environment.max() + 1)
        rows = {"membership": membership[found.environment]}
        cells = group_means(rows["membership"], labels).T * counts
        mix = (cells / (counts / len(labels)) + 1) / (cells.sum(axis=1, keepdims=True) + 1)
        if not found.presence.size:
            return cls(np.log(mix), None), rows
        rates = (group_means(found.presence, labels).T * counts + 1) / (counts + 2)
        return cls(np.log(mix), special.logit(rates)), rows | {"presence": found.presence}

    def data(self, rows: Mapping[str, Array]) -> dict[str, Array]:
        """The argument of `environment_term`."""
        data = {"membership": rows["membership"], "class_mix": self.class_mix}
        return (
            data if self.ties is None else data | {"presence": rows["presence"], "ties": self.ties}
        )


@dataclass(frozen=True)
class Task:
    """The labelled rows as the model sees them, and the terms that it has.

    Attributes
    ----------
    rows : the model's `pm.Data` that have a row for each example; see `softmax_model`
    temperature : its prior, or None for the thesis's literal model, which has no such term
    loadings : (class, contrast), a factor of the covariance of the weights less their mean over
        classes. It is None under a weight prior, and where the deviations are averaged out.
    trust : how far the classes' descriptions are trusted, if they have any
    """

    rows: dict[str, np.ndarray]
    temperature: TemperaturePrior | None = None
    loadings: np.ndarray | None = None
    environments: Environments | None = None
    trust: Trust | None = None


def softmax_model(
    task: Task, coords: Mapping[str, np.ndarray], weight_prior: WeightPrior | None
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

    With descriptions, ``scores`` gains ``description_share * described``, which moves each class's
    centre that far from its mean towards its description; see `Trust`.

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
            scores = rows["scores"]
            if task.trust is not None:
                scores = scores + _description_share(task.trust) * rows["described"]
            logits = logits + task.temperature.variable("temperature") * scores
        if task.loadings is not None:
            model.add_coord("contrast", length=task.loadings.shape[1])
            noise = rows["design"] @ pm.Normal("deviation", dims=("component", "contrast"))
            noise += rows["unseen_design"] @ pm.Normal("unseen", dims=("direction", "contrast"))
            logits += noise @ pm.Data("loadings", task.loadings, dims=("class", "contrast")).T
        elif weight_prior is not None and "design" in rows:
            row = weight_prior._state.density.row
            logits += rows["design"] @ add_rows("deviation", row, ("class", "component")).T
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


def _description_share(given: Trust) -> pt.TensorVariable:
    trust = pm.LogitNormal("trust", given.location, given.scale)
    if len(given.checked):
        model = pm.modelcontext(None)
        model.add_coord("checked", [model.coords["class"][c] for c in given.checked])
        # An event with these chances, given an apt and a misleading one, has the rivals' ratio.
        chances = pt.stack([trust, 1 - trust]) * special.expit(np.outer(given.rival, [-1, 1]))
        total = chances.sum(axis=1)
        pm.Bernoulli("rivalry", total, observed=np.ones(len(given.rival)), dims="checked")
        parts = chances / total[:, None], [given.typical, 0], given.sd
        pm.NormalMixture("agreement", *parts, observed=given.agreement, dims="checked")
    return description_share(pm.math.logit(trust), pt.as_tensor(given.terms()))


def description_share(logit: pt.TensorVariable, terms: pt.TensorVariable) -> pt.TensorVariable:
    """Each class's share under the ``logit`` of the trust. ``terms`` are those of `Trust`."""
    share = terms[1] + terms[2] * pt.sigmoid(logit + terms[0])
    return pm.Deterministic("description_share", share, dims="class")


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


def environment_term(data: Mapping[str, Array]) -> pt.TensorVariable:
    """The logits (example, class) of `Environments`, up to what is the same for all classes."""
    membership, mix = data["membership"], data["class_mix"]
    if "ties" not in data:
        return membership @ mix
    ties = pt.as_tensor(data["ties"])
    shape = mix.shape[0], ties.shape[0]
    pull = pm.Normal("pull", 1, 0.5, shape=shape, dims=("environment", "shortcut"))
    middle = ties.mean(axis=1, keepdims=True)
    normaliser = pt.softplus(middle + pull[:, :, None] * (ties - middle)).sum(axis=1)
    said = (data["presence"] * (membership @ pull)) @ (ties - middle)
    return membership @ (mix - normaliser) + said
