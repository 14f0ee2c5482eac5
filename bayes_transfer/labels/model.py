"""The PyMC model of a batch's true classes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from bayes_transfer.inference.deferred import pm, pt

# The variables that `logits` reads, beside the coefficients of the `HINTS`, which a model may lack.
PARAMETERS = ("intercept", "sharpness", "slope", "fade")
HINTS = {"pattern": "pull", "likeness": "resemblance"}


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

    Where a class is common, a prediction of it is more often right. So the intercept is the log of
    the class's ``share`` plus the classifier's bias or ``error``, and the priors are on those two.
    The shares must equal the batch's mean probabilities, so both follow from the intercept.

    Each array of the rows comes twice. As ``audited_...`` it holds the rows whose classes are
    observed. The others represent the batch, with a ``weight`` whose shortfall from one is that of
    the shares' Dirichlet prior. ``balance`` weights the rows whose probabilities stand for each
    class's share in that prior, and ``margins`` are the scores less each row's best. A row with
    a weight of zero is padding.
    """
    classes, terms = data["slope_sd"].shape
    sizes = {"class": classes, "term": terms, "predictor": len(data["scale_sd"])}
    coords = {dim: range(size) for dim, size in sizes.items()} | dict(coords or {})
    with pm.Model(coords=coords, check_bounds=False, model=None) as model:

        def read(name: str, *dims: str) -> pt.TensorVariable:
            return pm.Data(name, data[name], dims=dims or None)

        def rows(prefix: str, dim: str) -> dict[str, pt.TensorVariable]:
            by_class = {k: read(prefix + k, dim, "class") for k in ("scores", *HINTS) if k in data}
            return by_class | {"terms": read(f"{prefix}terms", dim, "term")}

        batch, audited = rows("", "row"), rows("audited_", "audited")
        intercept = pm.ZeroSumNormal("intercept", 10, dims="class")
        pm.LogNormal("sharpness", 0, read("sharpness_sd"))
        lapse = pm.Beta("lapse", 1, 50)
        scale = pm.LogNormal("scale", 0, read("scale_sd", "predictor"), dims="predictor")
        scale = scale[read("owner", "term")]
        for name, dims in (("slope", ("class", "term")), ("fade", ("term",))):
            offset = pm.Normal(f"{name}_offset", dims=dims)
            pm.Deterministic(name, scale * read(f"{name}_sd", *dims) * offset, dims=dims)
        for name in filter(data.__contains__, HINTS):
            pm.Normal(HINTS[name], 1, 0.7)

        weight, softmax = read("weight", "row"), partial(pt.special.softmax, axis=0)
        fitted, rest = logits(model.named_vars, batch, pt.exp), (1 - weight.sum()) / classes
        share = pm.Deterministic("share", softmax(fitted) @ weight + rest, dims="class")
        implied = intercept
        if "pattern" in data:  # The shares that the covariates would give without any prediction.
            moved = model["slope"] * read("is_covariate", "term") @ batch["terms"].T
            moved += intercept[:, None] + model["pull"] * batch["pattern"].T
            implied = pt.log(softmax(moved) @ weight)
        error, error_sd = implied - pt.log(share), read("error_sd", "class")
        centre = (error / error_sd**2).sum() / (error_sd**-2).sum()
        error = pm.Deterministic("error", error - centre, dims="class")
        prior = pm.StudentT.dist(read("error_degrees"), sigma=error_sd)
        pm.Potential("error_prior", pm.logp(prior, error))
        # The Jacobian from the error and the shares to the intercept, at slopes of zero. Its value
        # at an intercept of zero is divided out, so that it says nothing of the sharpness.
        plain = model["sharpness"] * read("margins", "row", "class").T
        balance, floor = read("balance", "row", "class").T, read("floor")
        shifted, unshifted = (
            (softmax(x) * balance).sum(axis=1) + floor for x in (plain + intercept[:, None], plain)
        )
        pm.Potential("share_prior", pt.log(shifted / unshifted))

        expected = softmax(logits(model.named_vars, audited, pt.exp))
        expected = ((1 - lapse) * expected + lapse * share[:, None]).T
        expected = pm.Deterministic("expected", expected, dims=("audited", "class"))
        real, observed = read("audited_weight", "audited"), read("audited_labels", "audited")
        chances = real[:, None] * expected + (1 - real[:, None]) / classes
        pm.Categorical("audit", chances, observed=observed, dims="audited")
        unnamed = pm.Beta("unnamed", 0.5, 1)
        pm.Potential("none_unnamed", read("searched") * pt.log1p(-unnamed))
    return model
