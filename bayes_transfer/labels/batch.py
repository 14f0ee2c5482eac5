"""A batch as the model's data: its predictions, audit and covariates."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from bayes_transfer.inference.compiling.sizes import pad, standard_size
from bayes_transfer.inference.deferred import pm
from bayes_transfer.labels.audits import Audit
from bayes_transfer.labels.covariates import Covariate
from bayes_transfer.labels.model import build_model
from bayes_transfer.labels.predictions import Predictions

# The strata of confidence, and the shares of the rows that are surer than each but the first.
_CONFIDENCE, _SURER = ["high", "middling", "low", "lowest"], [0.5, 0.75, 0.9]
# Pairs of a predicted and a true class that get a slope. Beyond that, rare predictions share one.
_MAX_PAIRS = 400
_MAX_SLOPES = 50_000
# The prior scales of a covariate's slope and fade. A class without scores rests on its slopes
# alone, so their priors and that of its error are wider.
_SLOPE_SD, _FADE_SD, _NEW_SLOPE_SD, _NEW_ERROR_SD = 0.9, 0.35, 1.0, 3.0
# The Dirichlet prior of the labels that a true class is given: its own label's concentration, and
# the most that the others have together. Each of those has at most Jeffreys's half.
_RIGHT, _WRONG = 3.0, 1.5
# So many rows stand for the batch where the model needs its mean probabilities.
_REPRESENTATIVE = 300
# The part of one row below which no share falls.
_LEAST = 0.1
# A group's mean prediction is shrunk to the batch's by this many rows.
_SHRINKAGE = 5


@dataclass(frozen=True)
class Batch:
    """``likeness`` (row x new class), in logits, is any other evidence for the audit's classes."""

    predictions: Predictions
    audit: Audit
    samples: pd.Index
    covariates: tuple[Covariate, ...] = ()
    likeness: np.ndarray | None = None

    def __post_init__(self) -> None:
        classes, terms = len(self.audit.classes), sum(len(x.names) for x in self.covariates)
        if classes < 2:
            raise ValueError(
                f"The only class is {self.audit.classes.tolist()[0]!r}. Name the others, by "
                "passing the predictions as a pandas Categorical."
            )
        if classes * terms > _MAX_SLOPES:
            raise ValueError(
                f"The covariates have {terms:,} terms for each of {classes:,} classes, and the "
                f"limit is {_MAX_SLOPES:,} in all. Merge some levels or classes."
            )

    def __len__(self) -> int:
        return len(self.samples)

    @cached_property
    def confidence(self) -> Covariate:
        """Each row's stratum. Hard labels are all in the first."""
        doubt = self.predictions.doubt
        stratum = np.searchsorted(np.quantile(doubt, _SURER), doubt)
        levels = _CONFIDENCE if self.predictions.soft else _CONFIDENCE[:1]
        return Covariate("confidence", stratum, levels)

    @cached_property
    def predictors(self) -> list[Covariate]:
        """The predicted class, its confidence and the covariates."""
        guess, known = self.predictions.guess, self.predictions.scores.shape[1]
        levels, most = self.audit.classes[:known].tolist(), _MAX_PAIRS // len(self.audit.classes)
        if known > most:
            common = np.argsort(-self.predictions.counts, kind="stable")
            guess = np.minimum(np.argsort(common), most)[guess]
            levels = [*(levels[c] for c in common[:most]), "(others)"]
        return [Covariate("predicted", guess, levels), self.confidence, *self.covariates]

    @cached_property
    def terms(self) -> sparse.csr_array:
        """Row x term. A far number is held at four standard deviations."""
        terms = sparse.hstack([x.columns() for x in self.predictors], "csr", "f4")
        np.clip(terms.data, -2, 2, out=terms.data)
        return terms

    @cached_property
    def _mean_terms(self) -> np.ndarray:
        return self.terms.astype(float).mean(axis=0).astype("f4")

    @cached_property
    def owner(self) -> np.ndarray:
        """Each term's position among the `predictors`."""
        return np.repeat(np.arange(len(self.predictors)), [len(x.names) for x in self.predictors])

    @cached_property
    def pattern(self) -> np.ndarray:
        """The log of the mean prediction at each row's covariates, over that of the whole batch."""
        terms, chances = self.terms[:, self.owner > 1], np.exp(self.predictions.scores)
        gram, mean = (terms.T @ terms).toarray(), chances.mean(axis=0, dtype=float) + 1e-6
        ridge = gram + _SHRINKAGE * np.eye(len(gram))
        excess = terms @ np.linalg.solve(ridge, terms.T @ (chances - mean))
        return np.log(np.maximum(1 + excess / mean, 0.05), dtype="f4")

    def rows(self, index: np.ndarray | slice) -> dict[str, np.ndarray]:
        """Those rows' arrays, as `model.logits` reads them."""
        after, before = [(0, 0), (0, self.audit.new)], [(0, 0), (len(self.known), 0)]
        rows = {"scores": np.pad(self.predictions.scores[index], after)}
        rows["terms"] = self.terms[index].toarray() - self._mean_terms
        if self.covariates:
            rows["pattern"] = np.pad(self.pattern[index], after)
        if self.likeness is not None:
            rows["likeness"] = np.pad(self.likeness[index], before)
        return rows

    @property
    def varies(self) -> bool:
        """Whether any covariate does."""
        return any((x.values != x.values[0]).any() for x in self.covariates)

    @property
    def tabulated(self) -> bool:
        """Whether the labels are hard, and few enough for a whole table of their confusions."""
        return not self.predictions.soft and len(self.known) * len(self.audit.classes) <= _MAX_PAIRS

    @property
    def known(self) -> np.ndarray:
        """The classifier's own classes."""
        return self.audit.classes[: self.predictions.scores.shape[1]]

    @cached_property
    def representative(self) -> tuple[np.ndarray, np.ndarray]:
        return self.predictions.representative(_REPRESENTATIVE)

    def data(self, padded: bool) -> dict[str, np.ndarray]:
        """The arguments of `build_model`. If ``padded``, most batches share one compilation."""
        (some, weight), audited = self.representative, self.audit.rows
        floor = 1 / (len(self) / _LEAST + len(self.audit.classes))
        weight, data = weight * floor * len(self) / _LEAST, {"floor": np.array(floor)}
        for prefix, index, weights, least in (
            ("", some, weight, _REPRESENTATIVE),
            ("audited_", audited, np.ones(len(audited)), 50),
        ):
            size = standard_size(max(len(index), least)) if padded else len(index)
            arrays = self.rows(index) | {"weight": weights}
            data |= {prefix + name: pad(x.astype(float), size) for name, x in arrays.items()}
        data |= self._confusions() if self.tabulated else self._errors()
        data["audited_labels"] = pad(self.audit.position[audited], size)
        # An audit of mostly doubtful rows tells little of what hides among the sure ones.
        sure = self.confidence.values == 0
        data["searched"] = np.array(min(len(audited), sure[audited].sum() / sure.mean()), float)
        return data | self._priors()

    def model(self) -> pm.Model:
        """Its rows have no labels, so that ``pm.set_data`` can change their number."""
        coords = {dim: x for dim, x in self.coords().items() if dim not in ("row", "audited")}
        return build_model(coords, **self.data(padded=False))

    def _confusions(self) -> dict[str, np.ndarray]:
        """The arrays of the Dirichlet priors, mostly label x class."""
        guess, labels, classes = self.predictions.guess, len(self.known), len(self.audit.classes)
        counts, own = self.predictions.counts, np.eye(labels, classes, dtype=bool)
        wrong = ~own & (counts[:, None] > 0)
        wrong = wrong * np.minimum(0.5, _WRONG / wrong.sum(axis=0).clip(1))
        concentration = wrong + _RIGHT * own * (counts[:, None] > 0)
        scores = np.zeros((labels, classes))
        scores[counts > 0] = self.rows(np.unique(guess, return_index=True)[1])["scores"]
        return {
            "label_scores": scores,
            "concentration": concentration,
            "exponent": -concentration.sum(axis=0),
            "frequency": self._mean_terms[self.owner == 0].astype(float),
        }

    def _errors(self) -> dict[str, np.ndarray]:
        """Those of the priors on the bias and the sharpness."""
        predictions, classes = self.predictions, self.audit.classes
        arrays = {
            "error_sd": np.r_[predictions.error_sd, [_NEW_ERROR_SD] * self.audit.new],
            "sharpness_sd": np.array(predictions.sharpness_sd),
        }
        if predictions.unknown:
            arrays["has_scores"] = 1.0 * (np.arange(len(classes)) < len(self.known))
            mean = np.exp(predictions.scores).mean(axis=0, dtype=float)
            arrays["base_rates"] = pad(np.log(mean * len(mean)), len(classes))
        return arrays | ({"is_covariate": 1.0 * (self.owner > 1)} if self.covariates else {})

    def _priors(self) -> dict[str, np.ndarray]:
        of_covariate = self.owner > 1
        own = self.predictions.confusion_sd * np.where(self.owner == 0, 1, 0.5)
        numeric = np.array([x.levels is None for x in self.predictors])[self.owner]
        # A number's slope is a difference, as between two levels.
        relative = np.where(numeric, np.sqrt(2), 1)
        slope_sd = np.tile(np.where(of_covariate, _SLOPE_SD, own), (len(self.audit.classes), 1))
        slope_sd[len(self.known) :] = _NEW_SLOPE_SD
        relative *= of_covariate | (not self.tabulated)
        # The classifier may be blind to a class that it misses, so any audit decides instead.
        missed = pad(self.predictions.missed, len(self.audit.classes)) & (not len(self.audit.rows))
        # Good and Turing's estimate of the rows in all missed classes, and at most one for each.
        unseen = 1 + (self.predictions.counts == 1).sum()
        return {
            "found": 1.0 - missed,
            "unseen": np.array(unseen / max(missed.sum(), unseen) / len(self)),
            "owner": self.owner,
            # Batches share a compilation if their arrays' shapes agree, so one must count these.
            "scale_sd": np.full(len(self.predictors), 0.5),
            "slope_sd": relative * slope_sd,
            "fade_sd": relative * np.where(of_covariate, _FADE_SD, own / 3),
        }

    def coords(self) -> dict[str, np.ndarray]:
        """The labels of the model's dimensions, of which the last two are its rows."""
        return {
            "class": self.audit.classes,
            "label": self.known,
            "predictor": np.array([x.name for x in self.predictors]),
            "term": np.array([name for x in self.predictors for name in x.names]),
            "row": self.samples[self.representative[0]].to_numpy(),
            "audited": self.samples[self.audit.rows].to_numpy(),
        }
