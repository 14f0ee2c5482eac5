"""The PyMC models of the few-shot classifier.

Both give class ``c`` weights with an isotropic Gaussian prior of standard deviation ``sd_c``. The
likelihood sees them only through the span of the labelled features and through C - 1 contrasts
between classes, so only those coordinates are sampled; `Head` adds the rest back from the prior.

Arguments shared by the builders (ArviZ reserves the dimension name "sample"):

design : (example, component)
    The features in an orthonormal basis of their span.
loadings : (class, contrast)
    A factor of the covariance of the weights, less their mean over classes.
log_counts : (class,)
    The log of each class's number of examples. It explains the imbalance of the labels, so that
    the weights need not.
labels : (example,)
    Class positions.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bayes_transfer.inference.deferred import pm


def isotropic_model(
    design: np.ndarray,
    loadings: np.ndarray,
    log_counts: np.ndarray,
    labels: np.ndarray,
    coords: Mapping[str, Any] | None = None,
) -> pm.Model:
    """The thesis's model, equation (4.5)::

        weights_c ~ Normal(mean, sd^2 I)
        label_i   ~ Categorical(softmax(weights @ x_i + log_counts))

    ``mean`` is the same for every class, so it cancels in the softmax.
    """
    with _empty_model(design, loadings, coords) as model:
        _observe(0, design, loadings, log_counts, labels)
    return model


def hierarchical_model(
    design: np.ndarray,
    loadings: np.ndarray,
    log_counts: np.ndarray,
    labels: np.ndarray,
    scores: np.ndarray,
    temperature_prior: np.ndarray,
    coords: Mapping[str, Any] | None = None,
    offsets: Callable[[pm.Model], Any] | None = None,
) -> pm.Model:
    """The default model::

        temperature ~ LogNormal(*temperature_prior)
        weights_c   ~ Normal(temperature * centre_c, sd_c^2 I)
        label_i     ~ Categorical(softmax(weights @ z_i + log_counts))

    ``centre`` comes from the class means. ``scores`` (example, class) stands for
    ``centre @ z_i``, computed without example ``i``: with it, every example would look easy and
    the temperature would run away. A higher temperature here means sharper probabilities.
    ``offsets`` may add further terms (example, class) to the logits.
    """
    with _empty_model(design, loadings, coords) as model:
        prior = pm.Data("temperature_prior", temperature_prior)
        # The compiled model must start alike for all data; `pm.do` refuses a model with a start.
        start = None if coords else 10.0
        temperature = pm.LogNormal("temperature", prior[0], prior[1], initval=start)
        centre = temperature * pm.Data("scores", scores, dims=("example", "class"))
        if offsets is not None:
            centre += offsets(model)
        _observe(centre, design, loadings, log_counts, labels)
    return model


def _empty_model(
    design: np.ndarray, loadings: np.ndarray, coords: Mapping[str, Any] | None
) -> pm.Model:
    sizes = zip(
        ("example", "component", "class", "contrast"), design.shape + loadings.shape, strict=True
    )
    numbered = {dimension: np.arange(size) for dimension, size in sizes}
    return pm.Model(coords={**numbered, **(coords or {})}, check_bounds=False)


def _observe(
    centre: Any,
    design: np.ndarray,
    loadings: np.ndarray,
    log_counts: np.ndarray,
    labels: np.ndarray,
) -> None:
    deviation = pm.Normal("deviation", dims=("component", "contrast"))
    logits = (
        centre
        + pm.Data("design", design, dims=("example", "component"))
        @ deviation
        @ pm.Data("loadings", loadings, dims=("class", "contrast")).T
        + pm.Data("log_counts", log_counts, dims="class")
    )
    observed = pm.Data("labels", labels, dims="example")
    pm.Categorical("label", logit_p=logits, observed=observed, dims="example")
