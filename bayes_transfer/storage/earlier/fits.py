"""A fit of format 1 or 2, whose predictions come from its `Frozen` distribution."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NoReturn, Self

import numpy as np

from bayes_transfer import storage
from bayes_transfer.estimator.base import Contents
from bayes_transfer.inference.changes import Changes
from bayes_transfer.inference.deferred import pm
from bayes_transfer.regression.design.disclosure import too_few
from bayes_transfer.regression.design.matrix import Batch
from bayes_transfer.regression.design.observations import Observations
from bayes_transfer.regression.members import Member, ModelOf
from bayes_transfer.regression.model.families.base import Local, normal_quantiles
from bayes_transfer.regression.results.fitted import DRAWS, Fitted
from bayes_transfer.regression.results.prediction import Mixture, Predictor
from bayes_transfer.regression.results.withholding import blanked
from bayes_transfer.storage.earlier.models import Frozen, frozen_model
from bayes_transfer.storage.earlier.unrounded import UnroundedFit


@dataclass(frozen=True, kw_only=True)
class FrozenFit[Findings](UnroundedFit[Findings]):
    frozen: Frozen
    caveat = (
        "This fit was saved by an earlier release. It predicts as it did, but its effects and "
        "their intervals are left out, since that model could not give sound ones. Fit again to "
        "get them."
    )

    @property
    def for_new_rows(self) -> Self:
        return replace(super().for_new_rows, frozen=replace(self.frozen, training=None))

    @property
    def weights(self) -> dict[str, float]:
        return {k: float(x) for k, x in (self.frozen.weights or {}).items()} or super().weights

    @property
    def has_rows(self) -> bool:
        return self.frozen.training is not None

    def training_rows(self, purpose: str) -> NoReturn:
        raise ValueError(
            f"{purpose} needs a refit. This fit was saved by an earlier release, with another "
            "model; it still predicts as it did. Call fit on its table again."
        )

    def shown_rows(self, purpose: str) -> Observations:
        old = self.frozen.training or self.training_rows(purpose)
        return Observations.of(old.x, old.site, target=old.target)

    def model(self, member: Member, changes: Changes) -> pm.Model:
        return changes.apply(frozen_model(self, self.frozen))

    def model_data(self, rows: Observations, member: Member) -> NoReturn:
        self.training_rows("model_data")

    def predictor(self, member: Member, count: int | None, model_of: ModelOf | None) -> Predictor:
        if old := self.frozen.training:
            return _InTraining(self.design, member, {"": old.coefficients.T}, self.seed)
        draws = {"": np.arange(count or DRAWS)}
        return _AtNewRows(self.design, member, draws, self.seed, frozen=self.frozen)

    def mixture(self, model_of: ModelOf | None, draws: int = DRAWS) -> Mixture:
        return _ClosedForm(Fitted.mixture(self, model_of, draws).predictors, self)

    def site_slopes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        own, error, terms = self.frozen.own, self.frozen.own_error, self.design.terms
        assert own is not None and error is not None
        straight = slice(1, terms.n_straight)
        slopes = own[:, straight, None] + error[:, straight, None] * normal_quantiles(400)
        names = np.array(terms.names(self.schema))[straight]
        return names, terms.encoding.source, slopes / terms.encoding.scale[:, None]

    def rounded[T](self, effects: T, saving: bool) -> tuple[Self, T]:
        frozen = blanked(self.frozen, too_few(self.facts.counts[:, 0]), ("own", "own_error"))
        return UnroundedFit.rounded(replace(self, frozen=frozen), effects, saving)

    def own_contents(self) -> Contents:
        return super().own_contents()[0], {"frozen": storage.pack(self.frozen)}


class _InTraining(Predictor):
    """The training rows' values are already a design, and the draws are their coefficients."""

    @cached_property
    def coefficients(self) -> np.ndarray:
        return self.draws[""].T

    def batch(self, rows: Observations) -> Batch:
        return self.design.completed(rows, rows.values.copy(), None)

    def keys(self, rows: Observations) -> list[tuple[int, int]]:
        return [(position, 0) for position in rows.position.tolist()]


@dataclass(frozen=True, kw_only=True)
class _AtNewRows(Predictor):
    frozen: Frozen

    @cached_property
    def coefficients(self) -> np.ndarray:
        return self.frozen.coefficients(len(self), self.design.sites + 1)

    def local(self, batch: Batch) -> Local:
        return self.frozen.adjusted(super().local(batch), batch)


@dataclass(frozen=True)
class _ClosedForm(Mixture):
    fitted: FrozenFit

    def mean(self, rows: Observations) -> np.ndarray:
        return self.interval(rows, 0.5)[0]

    def interval(self, rows: Observations, prob: float) -> np.ndarray:
        binary, batches = bool(self.fitted.classes), map(self.fitted.design.batch, rows.chunks(256))
        found = np.hstack([self.fitted.frozen.interval(batch, prob, binary) for batch in batches])
        return np.dstack([1 - found[[0, 2, 1]], found]) if binary else found
