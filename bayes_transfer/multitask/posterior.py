"""Sampling: NUTS on the reduced model of each set, then the tasks' coefficients in closed form."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from bayes_transfer.inference.options import Recipe
from bayes_transfer.inference.sampling import infer
from bayes_transfer.multitask.evidence import LEAST_DEPARTURE, Tuned
from bayes_transfer.multitask.likelihood import Measurements
from bayes_transfer.multitask.models import reduced_model

# Of the convergence check's figures, those whose worst value is the highest.
_WORST_IS_HIGHEST = ("check_r_hat", "check_divergences")


@dataclass(frozen=True)
class Spectrum:
    """One set's model, rotated so that a task's measurements are independent given ``common``.

    The coefficients are ``mapping @ common + basis @ u`` with ``u ~ Normal(0, stretch)``, and
    ``values ~ Normal(rows @ common + lengths * u, deviation)``.
    """

    seen: Measurements
    tuned: Tuned
    basis: np.ndarray
    lengths: np.ndarray
    rows: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, seen: Measurements, tuned: Tuned) -> Spectrum:
        root = np.linalg.cholesky(tuned.prior.covariance)
        left, lengths, right = np.linalg.svd(seen.rows @ root)
        rows, values = left.mT @ seen.rows @ tuned.prior.mapping, np.vecmat(seen.values, left)
        return cls(seen, tuned, root @ right.mT, lengths, rows, values)

    def data(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The data of `reduced_model`, and ``whitening`` in ``common = mode + whitening @ step``.

        Tasks without rows and terms without effect are added, so that tables of similar size share
        one compilation. They leave the posterior of the rest as it is.
        """
        seen, tuned, (tasks, terms) = self.seen, self.tuned, self.lengths.shape
        deviation = np.hypot(tuned.estimate.noise[:, None], tuned.spread[:, None] * self.lengths)
        prior = np.linalg.inv(np.linalg.cholesky(tuned.prior.size))
        stacked = np.r_[(self.rows / deviation[..., None]).reshape(-1, terms), prior]
        whitening = np.linalg.inv(np.linalg.qr(stacked, mode="r"))

        more_tasks, more_terms = (0, -tasks % 8), (0, -terms % 8)
        last = np.eye(terms + more_terms[1])
        last[:terms, :terms] = prior @ whitening
        rows = np.pad(self.rows @ whitening, [more_tasks, more_terms, more_terms])
        rows = np.concatenate([*rows, last])
        values = np.pad(self.values - self.rows @ tuned.common, [more_tasks, more_terms])
        by_variance, (own_log_noise, information) = [(0, 0), more_tasks], seen.own_noise()
        data = {
            "rows": rows,
            "rows_squared": rows**2,
            "values": np.r_[values.ravel(), np.pad(-prior @ tuned.common, more_terms)],
            "sizes": np.pad(self.lengths**2, [more_tasks, more_terms]),
            "squares": np.pad(seen.squares, more_tasks),
            "degrees": np.pad([seen.rank, seen.spare], by_variance) - [[len(last)], [0]],
            "share": np.pad(seen.share, by_variance, constant_values=1),
            "fixed": np.pad(seen.fixed, by_variance),
            "own_log_noise": np.pad(own_log_noise, more_tasks),
            "information": np.pad(information, more_tasks),
        }
        return data, whitening

    def deviation(self, task: int, noise: np.ndarray) -> np.ndarray:
        """Of a task's ``values``, for each draw of its noise."""
        return np.sqrt(self.seen.share[0, task] * noise**2 + self.seen.fixed[0, task])

    def conditional(
        self, task: int, common: np.ndarray, stretch: np.ndarray, noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each draw, a task's mean coefficients, and their deviations along its ``basis``."""
        lengths, noise = self.lengths[task], self.deviation(task, noise)[:, None]
        variance = 1 / (stretch[:, None] ** -2 + (lengths / noise) ** 2)
        pull = variance * lengths * (self.values[task] - common @ self.rows[task].T) / noise**2
        mean = common @ self.tuned.prior.mapping[task].T + pull @ self.basis[task].T
        return mean, np.sqrt(variance)


@dataclass(frozen=True)
class Posterior:
    """Draws of all but the tasks' coefficients, with chains and draws as one leading axis.

    ``draws`` is in units of the noise, and its ``set`` is a position in ``spectra``.
    """

    spectra: Sequence[Spectrum]
    draws: dict[str, np.ndarray]
    chains: int
    statistics: dict[str, np.ndarray]
    attrs: dict[str, Any]

    @classmethod
    def sample(
        cls,
        spectra: Sequence[Spectrum],
        probability: np.ndarray,
        rng: np.random.Generator,
        **options: Any,
    ) -> Posterior:
        """Fit each set with `fit`'s ``options``, and take each draw from one of them at random."""
        runs = [_run(spectrum, rng, **options) for spectrum in spectra]
        count = len(runs[0].draws["noise"])
        chosen = rng.choice(len(runs), count, p=probability) if count > 1 else np.zeros(1, int)

        def mixed(groups: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
            stacks = {name: np.array([group[name] for group in groups]) for name in groups[0]}
            return {name: stack[chosen, np.arange(count)] for name, stack in stacks.items()}

        attrs = dict(runs[0].attrs)
        for name in [name for name in attrs if name.startswith("check_")]:
            worst = np.max if name in _WORST_IS_HIGHEST else np.min
            attrs[name] = worst([run.attrs[name] for run in runs]).item()
        draws = mixed([run.draws for run in runs]) | {"set": chosen}
        return cls(spectra, draws, runs[0].chains, mixed([run.statistics for run in runs]), attrs)

    def thinned(self, most: int) -> Posterior:
        """With at most so many evenly spaced draws."""
        step = -(-len(self.draws["set"]) // most)
        return replace(self, draws={name: values[::step] for name, values in self.draws.items()})

    def conditional(self, task: int) -> tuple[np.ndarray, np.ndarray]:
        """`Spectrum.conditional`, under each draw's own set."""
        draws = self.draws
        stretch = draws["spread"] * (LEAST_DEPARTURE + draws["departure"][:, task])
        given = (draws["common"], stretch, draws["task_noise"][:, task])
        mean, deviation = np.empty((2, *draws["common"].shape))
        for position, spectrum in enumerate(self.spectra):
            own = draws["set"] == position
            mean[own], deviation[own] = spectrum.conditional(task, *(v[own] for v in given))
        return mean, deviation

    def coefficients(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Draws (draw x task x term), and their mean without the error of this last step."""
        tasks, terms = self.spectra[0].lengths.shape
        count = len(self.draws["set"])
        drawn, means = np.empty((count, tasks, terms)), np.empty((tasks, terms))
        for task in range(tasks):
            drawn[:, task], deviation = self.conditional(task)
            means[task] = drawn[:, task].mean(axis=0)
            if count > 1:
                steps = deviation * rng.normal(size=deviation.shape)
                for position, spectrum in enumerate(self.spectra):
                    own = self.draws["set"] == position
                    drawn[own, task] += steps[own] @ spectrum.basis[task].T
        return drawn, means

    def labelled(
        self, coefficients: np.ndarray, unit: float, coords: dict[str, list[str]]
    ) -> xr.DataTree:
        """The posterior of `multitask_model`, with ``coefficients`` in the target's units."""
        scaled = {name: unit * self.draws[name] for name in ("common", "noise", "task_noise")}
        variables = self.draws | scaled | {"coefficient": coefficients}
        if len(self.spectra) == 1:
            del variables["set"]
        dims = {"common": ["term"], "departure": ["task"], "task_noise": ["task"]}
        dims["coefficient"] = ["task", "term"]
        shape = {"chain": self.chains, "draw": len(coefficients) // self.chains}

        def dataset(arrays: dict[str, np.ndarray]) -> xr.Dataset:
            named = {
                name: ([*shape, *dims.get(name, [])], a.reshape(*shape.values(), *a.shape[1:]))
                for name, a in arrays.items()
            }
            return xr.Dataset(named, {dim: np.arange(size) for dim, size in shape.items()})

        groups = {"posterior": dataset(variables).assign_coords(coords).assign_attrs(self.attrs)}
        if self.statistics:
            groups["sample_stats"] = dataset(self.statistics)
        return xr.DataTree.from_dict(groups)


def _run(spectrum: Spectrum, rng: np.random.Generator, **options: Any) -> Posterior:
    data, whitening = spectrum.data()
    result = infer(Recipe(reduced_model, data), options["options"], rng)

    def flat(group: str) -> dict[str, np.ndarray]:
        variables = result[group].data_vars if group in result.children else {}
        return {str(name): v.to_numpy().reshape(-1, *v.shape[2:]) for name, v in variables.items()}

    found, (tasks, terms) = flat("posterior"), spectrum.lengths.shape
    draws = {
        "common": spectrum.tuned.common + found["step"][:, :terms] @ whitening.T,
        **{name: found[name] for name in ("spread", "noise", "noise_spread")},
        **{name: found[name][:, :tasks] for name in ("departure", "task_noise")},
    }
    posterior = result["posterior"]
    chains, attrs = posterior.sizes["chain"], {str(k): v for k, v in posterior.attrs.items()}
    return Posterior([spectrum], draws, chains, flat("sample_stats"), attrs)
