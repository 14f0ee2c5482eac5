"""What each environment adds to the logits of its own examples."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import special

from bayes_transfer.fewshot.centres.scatter import group_means
from bayes_transfer.fewshot.model.temperature import Array
from bayes_transfer.fewshot.shortcuts.discovery import Shortcuts
from bayes_transfer.inference.deferred import pm, pt


@dataclass(frozen=True)
class Environments:
    """For example ``i`` of environment ``e``, and each shortcut ``k``::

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
