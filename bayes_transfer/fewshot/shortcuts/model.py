"""The invariant head: the hierarchical model, beside what each environment adds to the logits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import special

from bayes_transfer.fewshot.models import hierarchical_model
from bayes_transfer.fewshot.shortcuts.discovery import Shortcuts
from bayes_transfer.fewshot.shortcuts.scatter import group_means
from bayes_transfer.inference.deferred import pm, pt


def invariant_model(
    environments: np.ndarray,
    class_mix: np.ndarray,
    presence: np.ndarray | None = None,
    ties: np.ndarray | None = None,
    coords: Mapping[str, Any] | None = None,
    **invariant: np.ndarray,
) -> pm.Model:
    """For example ``i`` of environment ``e``, and each shortcut ``k``::

        pull_ek  ~ Normal(1, 0.5^2)
        rate_ekc = sigmoid(mean(ties_k) + pull_ek * (ties_kc - mean(ties_k)))
        label_i  ~ Categorical(softmax(invariant logits of i + class_mix_e
                                       + sum_k log Bernoulli(presence_ik | rate_ek)))

    The invariant logits are those of `hierarchical_model`, which takes ``invariant``. The other two
    terms are Bayes's rule for what the environment and the shortcuts say of the class. They explain
    the training labels, so that the weights need not, and predictions leave them out.

    environments : (example,), positions
    class_mix : (environment, class), the log of a class's share there over its share of all
    presence : (example, shortcut), from 0 to 1; None without shortcuts
    ties : (shortcut, class), the log odds of the shortcut in each class, over all environments
    """

    def offsets(model: pm.Model) -> Any:
        model.add_coord("environment", (coords or {}).get("environment", range(len(class_mix))))
        where = pm.Data("environments", environments, dims="example")
        mix = pm.Data("class_mix", class_mix, dims=("environment", "class"))
        if presence is None or ties is None:
            return mix[where]
        model.add_coord("shortcut", range(len(ties)))
        pull = pm.Normal("pull", 1, 0.5, dims=("environment", "shortcut"))
        seen = pm.Data("presence", presence, dims=("example", "shortcut"))
        odds = pm.Data("ties", ties, dims=("shortcut", "class"))
        return mix[where] + _said_by_shortcuts(pull, where, seen, odds, pt.softplus)

    return hierarchical_model(**invariant, coords=coords, offsets=offsets)


def model_data(shortcuts: Shortcuts, labels: np.ndarray) -> dict[str, np.ndarray]:
    """The first four arguments of `invariant_model`."""
    counts, environment = np.bincount(labels), shortcuts.environment
    cells = np.zeros((environment.max() + 1, len(counts)))
    np.add.at(cells, (environment, labels), 1)
    shares = counts / len(labels)
    mix = (cells / shares + 1) / (cells.sum(axis=1, keepdims=True) + 1)
    data = {"environments": environment, "class_mix": np.log(mix)}
    if shortcuts.presence.size:
        rates = (group_means(shortcuts.presence, labels).T * counts + 1) / (counts + 2)
        data |= {"presence": shortcuts.presence, "ties": special.logit(rates)}
    return data


def offset_draws(data: Mapping[str, np.ndarray], pulls: np.ndarray | None) -> np.ndarray:
    """(class, draw, example): what `invariant_model` adds, under each of the draws of ``pull``."""
    where = data["environments"]
    mix = data["class_mix"][where].T[:, None]
    if pulls is None:
        return mix
    given = where, data["presence"], data["ties"], special.softplus
    return mix + np.stack([_said_by_shortcuts(pull, *given).T for pull in pulls], axis=1)


def _said_by_shortcuts(pull: Any, where: Any, presence: Any, ties: Any, softplus: Any) -> Any:
    """(example, class): the Bernoulli log-likelihood, less what is the same for all classes."""
    middle = ties.mean(axis=1, keepdims=True)
    normaliser = softplus(middle + pull[:, :, None] * (ties - middle)).sum(axis=1)
    return (presence * pull[where]) @ (ties - middle) - normaliser[where]
