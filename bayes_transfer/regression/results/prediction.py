"""Draws of rows' expected values and outcomes, from one member or from the whole stack."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr

from bayes_transfer.diagnostics.summaries import interval
from bayes_transfer.inference import forward
from bayes_transfer.inference.deferred import pm
from bayes_transfer.regression.design.matrix import Batch, Design
from bayes_transfer.regression.design.observations import NEW_GROUP, Observations
from bayes_transfer.regression.members import Member
from bayes_transfer.regression.model.builder import common_variables, model_data, unlinked
from bayes_transfer.regression.model.families.base import Local

_CELLS = 2**20


@dataclass(frozen=True)
class Predictor:
    """Some ``draws`` of one member. Results are row x draw.

    With a ``model`` that the user has changed they come from PyMC, and otherwise from NumPy.
    """

    design: Design
    member: Member
    draws: dict[str, np.ndarray]
    seed: int
    model: pm.Model | None = None

    def __len__(self) -> int:
        return len(next(iter(self.draws.values())))

    @cached_property
    def coefficients(self) -> np.ndarray:
        """Site x coefficient x draw."""
        return np.ascontiguousarray(self.member.coefficients(self.draws).transpose(0, 2, 1))

    def batch(self, rows: Observations) -> Batch:
        return self.design.batch(rows, self.member.regression.columns)

    def local(self, batch: Batch) -> Local:
        local, group = self.member.regression.local(batch, self.coefficients), batch.rows.group
        if "group_spread" not in self.draws:
            return local
        spread, linear = self.draws["group_spread"], local.linear
        if (known := group[:, None] >= 0).any():
            offsets = self.draws["group_offset"].reshape(len(spread), -1, len(linear))
            effects = offsets[:, np.maximum(group, 0)].T * spread * known
            linear = [value + effect for value, effect in zip(linear, effects, strict=True)]
        unknown = (group[:, None] == NEW_GROUP) * spread**2
        return local._replace(linear=linear, variance=[v + unknown for v in local.variance])

    def expected(self, batch: Batch) -> np.ndarray:
        if self.model is None:
            return self.member.regression.family.mean(self.local(batch))
        return self.from_model(batch, ["predicted"], self.seed)[0]

    def simulated(
        self, rows: Observations, generators: list[np.random.Generator]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The expected values and, if each row has a generator, the outcomes."""
        batch, family = self.batch(rows), self.member.regression.family
        if not generators:
            expected = self.expected(batch)
            return expected, np.zeros((0, expected.shape[1]))
        if self.model is not None:
            expected, outcomes = self.from_model(batch, ["predicted", "y"], generators[0])
            return expected, outcomes
        local = self.local(batch)
        parameters = zip(generators, *np.broadcast_arrays(*family.parameters(local)), strict=True)
        return family.mean(local), np.array([family.draw(*row) for row in parameters])

    def from_model(
        self, batch: Batch, names: list[str], rng: np.random.Generator | int
    ) -> list[np.ndarray]:
        data = model_data(self.member.regression, batch, len(self.design.terms.block))
        posterior = self.member.idata["posterior"]
        variables = {name: (posterior[name].dims, x[None]) for name, x in self.draws.items()}
        drawn = forward.evaluate(self.model, xr.Dataset(variables), names, data, rng)
        return [drawn[name].swapaxes(0, 1) for name in names]

    def keys(self, rows: Observations) -> list[tuple[int, int]]:
        """Each row's hash, and how many equal rows came before it. They seed its outcomes."""
        terms = self.design.terms
        main = terms.encoding.terms(rows.values[:, terms.kept]).round(4) + 0.0
        hashes = pd.util.hash_pandas_object(pd.DataFrame(np.c_[main, rows.site]), index=False)
        return list(zip(hashes.tolist(), hashes.groupby(hashes).cumcount().tolist(), strict=True))

    def with_draws(self, draws: dict[str, np.ndarray]) -> Predictor:
        return replace(self, draws=self.draws | draws)

    def without_site(self, site: int) -> Predictor:
        """Shift the common coefficients to where a fit to the other sites would have them."""
        shift, moved = self.member.held_out[site], {}
        for name, places, _, link in common_variables(self.member.regression):
            if shift.any() and link != "logit":
                change = unlinked(shift[places], link)
                moved[name] = (np.multiply if link == "log" else np.add)(self.draws[name], change)
        return self.with_draws(moved)


@dataclass(frozen=True)
class Mixture:
    """The members, each with a share of the draws that is its weight."""

    predictors: list[Predictor]

    @property
    def names(self) -> np.ndarray:
        """The member of each draw."""
        names = [predictor.member.name for predictor in self.predictors]
        return np.repeat(names, [*map(len, self.predictors)])

    def shuffled(self, values: np.ndarray) -> np.ndarray:
        """Put the members' draws, which are on the second axis, in a fixed random order."""
        if len(self.predictors) == 1:
            return values
        return values[:, np.random.default_rng(0).permutation(values.shape[1])]

    def chunks(
        self, rows: Observations, seed: int | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the expected values and, given a ``seed``, the outcomes, a few rows at a time.

        A row's outcomes are seeded by its content, so they are the same in any batch of rows.
        """
        first = self.predictors[0]
        size = max(_CELLS // len(self.names), 1) * (1 if first.model is None else 8)
        keys = None if seed is None else first.keys(rows)
        for number, chunk in enumerate(rows.chunks(size)):
            own = [] if keys is None else keys[number * size :][: len(chunk)]
            generators = [np.random.default_rng([seed or 0, *key]) for key in own]
            parts = [predictor.simulated(chunk, generators) for predictor in self.predictors]
            expected, outcomes = (np.concatenate(x, axis=1) for x in zip(*parts, strict=True))
            yield expected, outcomes

    def mean(self, rows: Observations) -> np.ndarray:
        return np.concatenate([expected.mean(axis=1) for expected, _ in self.chunks(rows)])

    def interval(self, rows: Observations, prob: float) -> np.ndarray:
        """The mean and the ends for the outcomes or, with classes, for their probabilities."""
        first, parts = self.predictors[0], []
        family = first.member.regression.family
        for expected, outcome in self.chunks(rows, None if family.classes else first.seed):
            drawn, whole = (expected, False) if family.classes else (outcome, family.counts)
            parts.append(np.r_[expected.mean(axis=1)[None], interval(drawn, prob, 1, whole)[1:]])
        return np.concatenate(parts, axis=1)
