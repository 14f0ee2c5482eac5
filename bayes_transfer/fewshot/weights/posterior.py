"""The posterior of a task's weights under a weight prior."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import xarray as xr
from scipy import special

from bayes_transfer.fewshot.posterior import PREDICTIVE_DRAWS, Posterior, choose, label_draws
from bayes_transfer.fewshot.weights.base import WeightPrior
from bayes_transfer.fewshot.weights.densities import Examples, Laplace, laplace_quantile
from bayes_transfer.inference.deferred import pm
from bayes_transfer.inference.options import Options, Recipe
from bayes_transfer.inference.sampling import infer

# Fewer draws of the weights are kept, down to 100, where they would exceed this many numbers.
_MAX_WEIGHTS = 2**26
# The default draws of this many parameters take 2 GiB.
MAX_SAMPLED = 2**17


@dataclass(frozen=True)
class WeightPosterior(Posterior):
    """``weights`` (draw, class, feature) are whole, though ``idata`` may hold only a projection."""

    prior: WeightPrior
    weights: np.ndarray

    @cached_property
    def model(self) -> pm.Model:
        data = self.idata["constant_data"]
        coords = {dim: data[dim].to_numpy() for dim in ("class", "example")}
        arrays = {str(name): values.to_numpy() for name, values in data.data_vars.items()}
        return self.prior._fitted.density.build(**arrays, coords=coords)

    @property
    def draws(self) -> int:
        return len(self.weights)

    @classmethod
    def infer(
        cls,
        prior: WeightPrior,
        examples: Examples,
        method: str,
        *,
        coords: Mapping[str, Any],
        rng: np.random.Generator,
        draws: int,
        progressbar: bool,
        **fields: Any,
    ) -> Self:
        """Fit the task's model; ``fields`` are those of the result that the fit does not give."""
        density = prior._fitted.density
        problem = density.pose(examples, point=method == "map")
        if method == "laplace" and problem.leap:
            raise ValueError(
                "Under a mixture prior the posterior has several peaks, and inference='laplace' "
                "would describe only one. Use 'nuts' or 'map'."
            )
        sampled = problem.data["design"].shape[1] * examples.offsets.shape[1]
        if method == "nuts" and sampled > MAX_SAMPLED:
            raise ValueError(
                f"Under this prior NUTS would sample {sampled:,} weights; the limit is "
                f"{MAX_SAMPLED:,}. Use inference='map', or the default prior."
            )
        recipe = Recipe(
            density.build,
            problem.data,
            {},
            False,
            problem.leap,
            tuple(problem.starts),
            problem.mode,
        )
        idata = infer(recipe, Options(method, draws, progressbar=progressbar), rng, coords)

        standard = idata["posterior"]["standard"].to_numpy()
        standard = standard.reshape(-1, *standard.shape[2:])
        size = standard.shape[1] * examples.X.shape[1]
        kept = min(len(standard), PREDICTIVE_DRAWS, max(_MAX_WEIGHTS // size, 100))
        chosen = np.linspace(0, len(standard) - 1, kept).astype(int)
        parts = np.array_split(chosen, min(kept, 1 + kept * size // 2**23))
        weights = np.concatenate([problem.weights(standard[p], rng).astype("f4") for p in parts])
        return cls(idata, seed=int(rng.integers(2**63)), prior=prior, weights=weights, **fields)

    def logits(self, X: np.ndarray) -> np.ndarray:
        return np.tensordot(X.astype("f4"), self._by_feature, axes=1)

    def replicate_labels(self, rng: np.random.Generator) -> xr.Dataset:
        data = {name: v.to_numpy() for name, v in self.idata["constant_data"].data_vars.items()}
        standard = self.idata["posterior"]["standard"].to_numpy()
        labels = np.empty((*standard.shape[:2], len(data["labels"])), np.int16)
        transformed = isinstance(self.prior._fitted.density, Laplace)
        for chain, draws in enumerate(standard):
            for part in np.array_split(np.arange(len(draws)), 1 + labels[0].size // 2**14):
                unit = laplace_quantile(draws[part]) if transformed else draws[part]
                logits = unit @ data["design"].T
                rivals = np.broadcast_to(data["rivals"].T, (len(part), *data["rivals"].T.shape))
                logits = np.concatenate([logits + data["offsets"].T, rivals], axis=1)
                labels[chain, part] = choose(special.softmax(logits, axis=1), rng)
        return label_draws(labels, self.idata["observed_data"]["example"].to_numpy())

    @cached_property
    def _by_feature(self) -> np.ndarray:
        return np.ascontiguousarray(self.weights.T)
