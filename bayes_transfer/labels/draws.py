"""Draws of every row's true class, and the counts, effects and accepted rows that follow."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from bayes_transfer.data.tables.moments import aliased
from bayes_transfer.inference import forward
from bayes_transfer.inference.deferred import pm
from bayes_transfer.labels.batch import Batch
from bayes_transfer.labels.categorical import BLOCK, PREDICTIVE_DRAWS, choose, softmax
from bayes_transfer.labels.model import logits
from bayes_transfer.runtime.memory import check_size

# A set of predictions is accepted if its precision is reached with this posterior probability.
ASSURANCE = 0.95
# The probabilities that one draw of one part of the rows has.
_PART = 2**13


@dataclass(frozen=True)
class TrueClasses:
    """The same draws on every pass, made part by part so that memory does not grow with the rows.

    A ``model`` that the user has changed is evaluated as it stands.
    """

    batch: Batch
    idata: xr.DataTree
    seed: int
    model: pm.Model | None

    @cached_property
    def posterior(self) -> xr.Dataset:
        return forward.thinned(self.idata["posterior"].to_dataset(), PREDICTIVE_DRAWS)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of draws and of classes."""
        return self.posterior.sizes["draw"], len(self.batch.audit.classes)

    def parts(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Some rows, their classes (draw x row), and their mean probabilities (row x class)."""
        (draws, classes), size = self.shape, max(_PART // self.shape[1], 1)
        for start in range(0, len(self.batch), size):
            part, rng = slice(start, start + size), np.random.default_rng([self.seed, start])
            chosen, total = [], np.zeros(1)
            for chances in self._chances(self.batch.rows(part)):
                chosen.append(choose(chances, rng.random(chances[:, 0].shape, "f4")))
                total = total + chances.sum(axis=0).T
            audit = self.batch.audit.position[part]
            mean = np.where(audit[:, None] < 0, total / draws, audit[:, None] == np.arange(classes))
            yield part, np.where(audit < 0, np.concatenate(chosen), audit.astype("i2")), mean

    def _generator(self) -> np.random.Generator:
        """A stream that is none of the parts'."""
        return np.random.default_rng(self.seed).spawn(1)[0]

    def _chances(self, rows: dict[str, np.ndarray]) -> Iterator[np.ndarray]:
        """Draw x class x row, for a few draws at a time."""
        if self.model is not None:
            data = {f"audited_{name}": values.astype(float) for name, values in rows.items()}
            with warnings.catch_warnings():  # The potentials do not bear on these draws.
                warnings.filterwarnings("ignore", "The effect of Potentials")
                drawn = forward.evaluate(self.model, self.posterior, ["expected"], data, self.seed)
            yield drawn["expected"].mT
            return
        every = {str(k): x.to_numpy()[0].astype("f4") for k, x in self.posterior.items()}
        step = max(BLOCK // rows["scores"].size, 1)
        for start in range(0, self.shape[0], step):
            yield _chances({name: x[start : start + step] for name, x in every.items()}, rows)

    def typical(self, index: np.ndarray) -> np.ndarray:
        """Row x class at the parameters' posterior medians, which long tails do not sway."""
        if self.model is not None:
            return self.probabilities[index]
        given = {str(k): x.to_numpy() for k, x in self.posterior.median("draw").items()}
        parts = np.array_split(index, 1 + len(index) * self.shape[1] // BLOCK)
        return np.concatenate([_chances(given, self.batch.rows(part))[0].T for part in parts])

    @cached_property
    def probabilities(self) -> np.ndarray:
        """Row x class, the posterior means."""
        return np.concatenate([mean for *_, mean in self.parts()])

    def counts(self, group: np.ndarray, groups: int) -> np.ndarray:
        """Draw x group x class."""
        draws, classes = self.shape
        check_size(4 * draws * groups * classes, "The draws of the counts", "Merge some groups.")
        counts, first = np.zeros(draws * groups * classes, "i4"), groups * np.arange(draws)[:, None]
        for part, drawn, _ in self.parts():
            np.add.at(counts, ((first + group[part]) * classes + drawn).ravel(), np.int32(1))
        return counts.reshape(draws, groups, classes)

    def quality(self, guess: np.ndarray) -> dict[str, np.ndarray]:
        """Draws of the batch's ``accuracy``, and of each class's ``recall`` and ``precision``."""
        indicators = np.eye(self.shape[1], dtype="f4")
        hits = sum((drawn == guess[k]) @ indicators[guess[k]] for k, drawn, _ in self.parts())
        sizes = {
            "recall": self.counts(np.zeros_like(guess), 1)[:, 0].clip(1),
            "precision": np.bincount(guess, minlength=len(indicators)),
        }
        shares = {name: hits / np.where(size, size, np.nan) for name, size in sizes.items()}
        return shares | {"accuracy": np.sum(hits, axis=1) / len(guess)}

    def accepted(self, guess: np.ndarray, precision: float, closed_set: bool) -> np.ndarray:
        """The most rows, taken by how likely their ``guess`` is, that reach the ``precision``.

        The audited rows do not count towards it, and are accepted if they were right.
        """
        audit, rng = self.batch.audit.position, self._generator()
        chance = self.probabilities[np.arange(len(guess)), guess].round(5)
        order = np.lexsort([self.batch.predictions.doubt, -chance])
        order = order[audit[order] < 0]
        needed, reached = precision * np.arange(1, len(order) + 1), np.zeros(len(order))
        unnamed = self.posterior["unnamed"].to_numpy()[0] * (not closed_set)
        correct = np.hstack([drawn == guess[part] for part, drawn, _ in self.parts()])
        for right, rate in zip(correct, unnamed, strict=True):
            reached += (right[order] & (rng.random(len(order)) >= rate)).cumsum() >= needed - 1e-9
        assured = np.flatnonzero(reached >= ASSURANCE * len(unnamed))
        accepted = audit == guess
        accepted[order[: assured[-1] + 1 if len(assured) else 0]] = True
        return accepted

    def effects(self) -> tuple[np.ndarray, pd.DataFrame]:
        """Draws (draw x term x class), and each term's ``reference`` and whether it is aliased.

        They are the slopes of a least-squares regression of each class's indicator. To speak of the
        population that the rows come from, each draw also reweights their residuals, as a Bayesian
        bootstrap does to first order. Jeffreys's prior adds half a row's variance to each term.
        """
        columns, terms = [sparse.csr_array(np.ones((len(self.batch), 1)))], []
        for x in self.batch.covariates:
            columns.append(x.columns()[:, bool(x.levels) :])
            reference, scale = (str(x.levels[0]), 1.0) if x.levels else ("per unit", x.scale)
            terms += [(name, reference, scale) for name in x.names[bool(x.levels) :]]
        design, (draws, classes) = sparse.hstack(columns, "csr"), self.shape
        gram, rng = (design.T @ design).toarray(), self._generator()
        inverse = np.linalg.pinv(gram, 1e-10, hermitian=True)
        fitted = design @ (inverse @ (design.T @ self.probabilities))
        sums = rng.normal(0, np.sqrt(0.5), (draws, len(gram), classes))
        sums -= sums.mean(axis=2, keepdims=True)
        for part, drawn, _ in self.parts():
            weights, rows = rng.standard_normal(drawn.shape, "f4"), design[part].toarray()
            for c in range(classes):
                own = drawn == c
                sums[..., c] += (own + weights * (own - fitted[part, c])) @ rows
        table = pd.DataFrame(terms, columns=["term", "reference", "scale"]).set_index("term")
        slopes = (inverse @ sums)[:, 1:] / table.pop("scale").to_numpy()[:, None]
        return slopes, table.assign(aliased=aliased(gram, len(self.batch))[1:])


def _chances(given: dict[str, np.ndarray], rows: dict[str, np.ndarray]) -> np.ndarray:
    """Draw x class x row: the model's ``expected``."""
    chances, lapse = softmax(logits(given, rows)), given["lapse"][:, None, None]
    chances *= 1 - lapse
    chances += lapse * given["share"][..., None]
    return chances
