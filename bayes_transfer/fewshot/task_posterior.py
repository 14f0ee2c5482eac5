"""The posterior under the two built-in priors, kept in the few coordinates that were sampled."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import xarray as xr
from scipy import special

from bayes_transfer.fewshot import posterior
from bayes_transfer.fewshot.head import LogitSampler
from bayes_transfer.fewshot.shortcuts.model import offset_draws
from bayes_transfer.fewshot.task import Task
from bayes_transfer.inference.deferred import pm
from bayes_transfer.inference.options import Options, Recipe
from bayes_transfer.inference.sampling import infer


@dataclass(frozen=True)
class TaskPosterior(posterior.Posterior):
    """Predictions rescale the temperature's draws to the median ``temperature``, if it is given."""

    task: Task
    temperature: float | None

    @classmethod
    def infer(
        cls,
        task: Task,
        method: str,
        frequencies: np.ndarray,
        rng: np.random.Generator,
        **options: Any,
    ) -> Self:
        """Fit the task's model; ``options`` are those of `fit`."""
        coords = options.pop("coords")
        idata = infer(Recipe(task.build, task.data), Options(method, **options), rng, coords)
        return cls(idata, frequencies, int(rng.integers(2**63)), task, task.temperature(method))

    @cached_property
    def model(self) -> pm.Model:
        known = self.idata["constant_data"].coords
        coords = {d: known[d].to_numpy() for d in ("class", "example", "environment") if d in known}
        return self.task.build(**self.task.data, coords=coords)

    @cached_property
    def sampler(self) -> LogitSampler:
        draws = self.idata["posterior"].to_dataset()
        sampler = LogitSampler(self.task.head, draws, posterior.PREDICTIVE_DRAWS, self.seed)
        if self.temperature is not None:
            sampler.temperature *= self.temperature / np.median(sampler.temperature)
        return sampler

    @property
    def draws(self) -> int:
        return self.sampler.draws

    def logits(self, X: np.ndarray) -> np.ndarray:
        rows, scores = self.task.rows_and_scores(X.astype(float))
        logits = self.sampler(rows, scores)
        if self.method == "map":
            return logits / self.task.point_softening(rows)[:, None, None]
        return logits

    def held_out_probabilities(self) -> tuple[np.ndarray, np.ndarray]:
        """From the held-out scores and the temperature alone: the deviations saw the labels."""
        rows = np.flatnonzero(self.task.support.held_out & self.task.hierarchical)
        logits = np.median(self.sampler.temperature) * self.task.softened_scores[rows]
        return rows, special.softmax(logits + np.log(self.frequencies), axis=1)

    def replicate_labels(self, rng: np.random.Generator) -> xr.Dataset:
        data, drawn = self.task.data, self.idata["posterior"]
        deviation = drawn["deviation"].to_numpy()
        labels = np.empty((*deviation.shape[:2], len(data["labels"])), np.int16)
        design, loadings = data["design"].astype("f4"), data["loadings"].astype("f4")
        for chain in range(len(labels)):
            for draws in posterior.chunks(labels.shape[1], labels.shape[2] * len(loadings)):
                # (class, draw, sample)
                contrasts = np.tensordot(deviation[chain, draws].astype("f4"), design, (1, 1))
                logits = (
                    np.tensordot(loadings, contrasts, (1, 1)) + data["log_counts"][:, None, None]
                )
                if self.task.hierarchical:
                    temperature = drawn["temperature"].to_numpy()[chain, draws]
                    logits += temperature[:, None] * data["scores"].T[:, None]
                if "environments" in data:
                    pulls = drawn["pull"].to_numpy()[chain, draws] if "pull" in drawn else None
                    logits += offset_draws(data, pulls)
                probabilities = posterior.softmax(logits.swapaxes(0, 1))
                labels[chain, draws] = posterior.choose(probabilities, rng)
        return posterior.label_draws(labels, self.idata["observed_data"]["example"].to_numpy())
