"""The PyMC model of a batch's true classes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bayes_transfer.inference.deferred import pm, pt

# The variables that `logits` reads, beside the coefficients of the `HINTS`, which a model may lack.
PARAMETERS = ("intercept", "sharpness", "slope", "fade")
HINTS = {"pattern": "pull", "likeness": "resemblance"}
# The shares are in proportion to independent weights, each the square of a Student-t variable with
# so many degrees of freedom. Normal variables would give Jeffreys's Dirichlet(0.5), which lets a
# class be absent but, among many, all but rules out that one fills the batch.
_SHARE_DEGREES = 2.0
# A class that is never predicted can be common only if its recall is near zero. If recall is
# Beta(3, 1.5), the chance of that falls with the class's size to this power.
_RECALL = 3.0
# It only trims the Dirichlet prior's far tails, which chains could not cross.
_CONFUSION_SD = 8.0
# Each class's priors gain a little if its rows are false alarms of another. Beyond about so many
# classes those gains would add up, until one class was given the whole batch.
_MANY = 20

# Puts one of the arrays into the model, with these dimensions.
type Reader = Callable[..., pt.TensorVariable]


def logits(given: Mapping[str, Any], rows: Mapping[str, Any], exp: Any = np.exp) -> Any:
    """Class x row, for NumPy and PyTensor alike. The parameters may lead with an axis of draws."""
    terms = rows["terms"].T
    sharpness = given["sharpness"][..., None] * exp(given["fade"] @ terms)
    total = sharpness[..., None, :] * rows["scores"].T
    total += given["slope"] @ terms + given["intercept"][..., None]
    for name in HINTS.keys() & rows.keys():
        total += given[HINTS[name]][..., None, None] * rows[name].T
    return total


def build_model(coords: Mapping[str, Any] | None = None, **data: np.ndarray) -> pm.Model:
    """The true classes of a batch, given a classifier's log probabilities ``scores``::

        class_i ~ Categorical((1 - lapse) softmax(logit_i) + lapse share)
        logit_i = sharpness exp(fade . terms_i) scores_i + intercept + slope terms_i
                  + pull pattern_i + resemblance likeness_i

    The ``terms`` are the predicted class, its confidence and the covariates. Each of those has a
    ``scale`` for its terms' ``slope`` and ``fade``, which pools them. ``lapse`` is the rate of
    mistakes that are made with full confidence, and ``unnamed`` the share of further classes.

    The ``share`` of each class is the batch's mean probability of it. The priors that tie it to the
    predictions are those of `_confusion_prior` for hard labels, and otherwise of `_error_prior`.
    A class that is not ``found`` has a share near ``unseen``, and is left out of their pooling.

    Each array of the rows comes twice. As ``audited_...`` it holds the rows whose classes are
    observed. The others represent the batch, with a ``weight`` whose shortfall from one keeps each
    share above zero. A row with a weight of zero is padding.
    """
    classes, terms = data["slope_sd"].shape
    sizes = {"class": classes, "term": terms, "predictor": len(data["scale_sd"])}
    sizes |= {"label": len(data["frequency"])} if "frequency" in data else {}
    coords = {dim: range(size) for dim, size in sizes.items()} | dict(coords or {})
    with pm.Model(coords=coords, check_bounds=False, model=None) as model:

        def read(name: str, *dims: str) -> pt.TensorVariable:
            return pm.Data(name, data[name], dims=dims or None)

        def rows(prefix: str, dim: str) -> dict[str, pt.TensorVariable]:
            by_class = {k: read(prefix + k, dim, "class") for k in ("scores", *HINTS) if k in data}
            return by_class | {"terms": read(f"{prefix}terms", dim, "term")}

        batch, audited = rows("", "row"), rows("audited_", "audited")
        moved = {"slope": 0.0, "fade": 0.0}
        if free := "concentration" in data:
            # Each label has its own odds of every class, which leaves nothing to the other two.
            frequency = read("frequency", "label")
            confusion = pm.ZeroSumNormal("confusion", _CONFUSION_SD, dims=("label", "class"))
            pm.Deterministic("intercept", frequency @ confusion, dims="class")
            pm.Deterministic("sharpness", 1 + 0 * confusion[0, 0])
            moved["slope"] = confusion.T @ np.eye(len(data["frequency"]), terms)
        else:
            pm.ZeroSumNormal("intercept", 10, dims="class")
            pm.LogNormal("sharpness", 0, read("sharpness_sd"))
        lapse = pm.Beta("lapse", 1, 10_000 if free else 50)  # The confusions hold any lapses.
        scale = pm.LogNormal("scale", 0, read("scale_sd", "predictor"), dims="predictor")
        scale = scale[read("owner", "term")]
        for name, dims in (("slope", ("class", "term")), ("fade", ("term",))):
            offset = pm.Normal(f"{name}_offset", dims=dims) * read(f"{name}_sd", *dims)
            pm.Deterministic(name, scale * offset + moved[name], dims=dims)
        for name in filter(data.__contains__, HINTS):
            pm.Normal(HINTS[name], 1, 0.7)

        weight = read("weight", "row")
        share = _softmax(logits(model.named_vars, batch, pt.exp)) @ weight + read("floor")
        share = pm.Deterministic("share", share, dims="class")
        read("found", "class")
        if free:
            _confusion_prior(model, read)
        else:
            _error_prior(model, read, batch, "base_rates" in data)

        expected = _softmax(logits(model.named_vars, audited, pt.exp))
        expected = ((1 - lapse) * expected + lapse * share[:, None]).T
        expected = pm.Deterministic("expected", expected, dims=("audited", "class"))
        real, observed = read("audited_weight", "audited"), read("audited_labels", "audited")
        chances = real[:, None] * expected + (1 - real[:, None]) / classes
        pm.Categorical("audit", chances, observed=observed, dims="audited")
        unnamed = pm.Beta("unnamed", 0.5, 1)
        pm.Potential("none_unnamed", read("searched") * pt.log1p(-unnamed))
    return model


def _confusion_prior(model: pm.Model, read: Reader) -> None:
    """The prior on the shares, and Dirichlet priors on the labels that each true class is given.

    The batch fixes how often each label is given. What is then left of those priors is this density
    of each label's log odds, at the mean covariates.
    """
    logs = pt.special.log_softmax(read("label_scores", "label", "class") + model["confusion"], 1)
    share = model["frequency"] @ pt.exp(logs) + model["floor"]
    prior = (read("concentration", "label", "class") * logs).sum()
    pm.Potential("confusion_prior", prior + read("exponent", "class") @ pt.log(share))
    _share_prior(share, model["found"], read("unseen"))


def _error_prior(model: pm.Model, read: Reader, batch: Mapping[str, Any], unknown: bool) -> None:
    """Priors on the shares, and on the classifier's bias or ``error``.

    Where a class is common, a prediction of it is more often right. So the intercept is the log of
    the class's share plus that error, and both follow from it. They are worked out for the scores
    as given. With the sharpness, fade and confusions in them, a batch of many classes would drive
    those to wherever the priors have most room, though only an audit can tell of them.

    ``unknown`` marks the probabilities of an unknown classifier.
    """
    weight, scores = model["weight"], batch["scores"].T
    others = model["intercept"][:, None] + pt.zeros_like(scores)
    if "pattern" in batch:
        others += model["slope"] * read("is_covariate", "term") @ batch["terms"].T
    for name in filter(batch.__contains__, HINTS):
        others += model[HINTS[name]] * batch[name].T
    chances = _softmax(others + scores) + 1e-12
    share = chances @ weight + model["floor"]
    # With covariates, the shares that the rows would have without scores stand for the intercept.
    error, error_sd = pt.log(_softmax(others) @ weight / share), read("error_sd", "class")
    found, classes = model["found"], len(model.coords["class"])
    if unknown:  # Such scores may allow for the classes' base rates already, wholly or in part.
        error += pm.Beta("allowed", 0.5, 0.5) * read("base_rates", "class")
        # A class can be far more common than its mean probability only if the classifier misses
        # most of it. So the share's prior has a half-Cauchy factor, with twice that mean as scale.
        cost = pt.log((4 + (classes * share / pt.exp(model["base_rates"])) ** 2) / 5)
        cost = pt.maximum(cost, cost * pt.minimum(_MANY / found.sum(), 1))
        pm.Potential("recall_prior", -read("has_scores", "class") @ cost)
    # The mean error is negative where some classes take the rows of the rest. The errors of a
    # class can do that only as far as it is predicted, which gives this variance.
    variance = ((pt.exp(scores) @ weight * error_sd) ** 2).sum()
    taken = pt.minimum(found @ error / found.sum(), 0)
    pm.Potential("taking_prior", -found.sum() / _MANY * taken**2 / variance / 8)
    centre = found @ (error / error_sd**2) / (found @ error_sd**-2)
    error = pm.Deterministic("error", error - centre, dims="class")
    # Under long tails, one class could claim the rows of many others at little cost.
    pm.Potential("error_prior", pm.logp(pm.Normal.dist(0, error_sd), error))
    # The Jacobian from the batch's predictions to the shares, by its diagonal. It is small where a
    # class's share is made up of rows that are predicted as others.
    own = (chances * pt.exp(scores)) @ weight / (chances @ weight)
    pm.Potential("jacobian", pt.log(own))
    _share_prior(share, found, read("unseen"))


def _share_prior(
    share: pt.TensorVariable, found: pt.TensorVariable, unseen: pt.TensorVariable
) -> None:
    """The density of the shares' log ratios. ``level`` is the mean log of the found weights."""
    logs = pt.log(share) - found @ pt.log(share) / found.sum() + pm.Normal("level", 0, 10)
    density = logs / 2 - (_SHARE_DEGREES + 1) / 2 * pt.softplus(logs)
    missed = pt.log(share) / 2 - _RECALL * pt.log1p(share / unseen / _RECALL)
    pm.Potential("share_prior", found * density + (1 - found) * missed)


def _softmax(logs: pt.TensorVariable) -> pt.TensorVariable:
    return pt.special.softmax(logs, axis=0)
