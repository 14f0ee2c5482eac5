"""Draws of the probabilities of new rows: from NumPy, or from a model that the user has changed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import xarray as xr

from bayes_transfer.inference import forward
from bayes_transfer.inference.deferred import pm, pt

PREDICTIVE_DRAWS = 1000
# A block of logits of this size stays in a processor's cache through the steps of a softmax.
_BLOCK = 2**17


@dataclass(frozen=True)
class Head:
    """The draws of `softmax_model` as float32 weights.

    Attributes
    ----------
    temperature : (draw,), or None if the model has none
    weights : (draw, class, column), for the columns of ``design`` and then of ``unseen_design``
    """

    draws: int
    temperature: np.ndarray | None
    weights: np.ndarray | None

    @classmethod
    def of(cls, posterior: xr.Dataset, loadings: np.ndarray | None) -> Head:
        def flat(name: str) -> np.ndarray | None:
            values = posterior[name].to_numpy() if name in posterior else None
            return None if values is None else values.reshape(-1, *values.shape[2:]).astype("f4")

        weights = flat("deviation")
        if loadings is not None:
            both = np.concatenate([weights, flat("unseen")], axis=1)
            weights = loadings.astype("f4") @ both.mT
        draws = posterior.sizes["chain"] * posterior.sizes["draw"]
        return cls(draws, flat("temperature"), weights)

    def __call__(self, data: Mapping[str, np.ndarray]) -> np.ndarray:
        """float32 (draw, outcome, row), for the rows of the model's ``data``."""
        given = {name: np.ascontiguousarray(x.T, np.float32) for name, x in data.items()}
        (classes, rows), rivals = given["offsets"].shape, given.get("rivals")
        result = np.zeros(
            (self.draws, classes + (0 if rivals is None else len(rivals)), rows), "f4"
        )
        if self.weights is not None:
            design = np.concatenate([given[k] for k in ("design", "unseen_design") if k in given])
            flat = self.weights.reshape(-1, len(design))
            if rivals is None:
                np.matmul(flat, design, out=result.reshape(len(flat), rows))
            else:
                result[:, :classes] = (flat @ design).reshape(self.draws, classes, rows)
        step = max(_BLOCK // max(result[0].size, 1), 1)
        for start in range(0, self.draws, step):
            logits = result[start : start + step]
            logits[:, :classes] += given["offsets"]
            if self.temperature is not None:
                temperature = self.temperature[start : start + step, None, None]
                logits[:, :classes] += temperature * given["scores"]
            if rivals is not None:
                logits[:, classes:] = rivals
            softmax(logits)
        return result


class ModelHead:
    """The same from the model's own graph: the probability that ``label`` gives to each outcome."""

    def __init__(self, model: pm.Model, posterior: xr.Dataset, outcomes: int, seed: int) -> None:
        self._model, self._posterior, self._seed = model, posterior, seed
        self.draws = posterior.sizes["chain"] * posterior.sizes["draw"]
        label = model["label"]
        values = pt.arange(outcomes)[:, None] + pt.zeros(label.shape, "int64")
        with model:
            pm.Deterministic("each_outcome", pt.exp(pm.logp(label, values, warn_rvs=False)))

    def __call__(self, data: Mapping[str, np.ndarray]) -> np.ndarray:
        drawn = forward.evaluate(self._model, self._posterior, ["each_outcome"], data, self._seed)
        probabilities = drawn["each_outcome"].astype("f4")
        if not np.allclose(probabilities.sum(axis=1), 1, atol=1e-3):
            raise ValueError(
                "Under model=, `label` must be a distribution over the classes' positions, but its "
                "probabilities do not sum to one. Use pm.Categorical, or a mixture of them."
            )
        return probabilities


def softmax(logits: np.ndarray) -> np.ndarray:
    """Over axis 1, in place. The floor keeps every probability above zero in float32."""
    logits -= logits.max(axis=1, keepdims=True)
    np.exp(np.maximum(logits, -70, out=logits), out=logits)
    logits *= 1 / logits.sum(axis=1, keepdims=True)
    return logits


def choose(probabilities: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """The position along axis 1 at which the running sum passes each of ``uniform`` (draw, row)."""
    chosen, rest = np.zeros(uniform.shape, np.int16), uniform.copy()
    for outcome in range(probabilities.shape[1] - 1):
        rest -= probabilities[:, outcome]
        chosen += rest > 0
    return chosen
