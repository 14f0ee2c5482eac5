"""The check that every NUTS fit goes through.

R-hat and the effective sample sizes are those of Vehtari et al. (2021), as in ArviZ. They are
computed here for all parameters at once because ArviZ's loop takes longer than the sampling.
"""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import fft, special

from bayes_transfer.inference.compiled import Groups

MAX_R_HAT = 1.01
MIN_ESS = 400
MIN_BFMI = 0.3
MIN_CHAINS = 4
# Of a larger variable, this many evenly spaced elements are checked. Among thousands, one would
# pass the R-hat limit by chance alone.
_ELEMENTS_CHECKED = 128


class ConvergenceWarning(UserWarning):
    """The sampler or the optimiser may not have found the posterior."""


@dataclass(frozen=True)
class Convergence:
    """The worst value of each diagnostic over the parameters and chains."""

    chains: int
    r_hat: float
    ess_bulk: float
    ess_tail: float
    divergences: int
    bfmi: float

    @classmethod
    def from_attrs(cls, attrs: dict[Any, Any]) -> Convergence:
        """Read the check that `as_attrs` stored with a fit."""
        return cls(**{name: attrs[f"check_{name}"] for name in cls.__dataclass_fields__})

    def as_attrs(self) -> dict[str, float]:
        """The check as netCDF attributes."""
        return {f"check_{name}": value for name, value in asdict(self).items()}

    def criteria(self) -> list[tuple[str, str, str, bool]]:
        """Each diagnostic's name, value and requirement, and whether it is met. NaN never is."""
        return [
            ("Chains", f"{self.chains}", f"at least {MIN_CHAINS}", self.chains >= MIN_CHAINS),
            ("R-hat", f"{self.r_hat:.3f}", f"at most {MAX_R_HAT}", self.r_hat <= MAX_R_HAT),
            ("Bulk ESS", f"{self.ess_bulk:.0f}", f"at least {MIN_ESS}", self.ess_bulk >= MIN_ESS),
            ("Tail ESS", f"{self.ess_tail:.0f}", f"at least {MIN_ESS}", self.ess_tail >= MIN_ESS),
            ("Divergences", f"{self.divergences}", "none", self.divergences == 0),
            ("BFMI", f"{self.bfmi:.2f}", f"at least {MIN_BFMI}", self.bfmi >= MIN_BFMI),
        ]

    @property
    def passed(self) -> bool:
        """Whether every criterion is met."""
        return all(met for *_, met in self.criteria())

    @property
    def stumbled(self) -> bool:
        """Whether there is a fault that more draws would not cure."""
        return bool(self.divergences or not self.bfmi >= MIN_BFMI or not np.isfinite(self.r_hat))

    def advice(self) -> str:
        """What was missed and what to do about it."""
        missed = [
            f"{name} is {value} (needed: {rule})"
            for name, value, rule, met in self.criteria()
            if not met
        ]
        if self.stumbled:
            remedy = (
                "More draws will not cure this: the sampler cannot follow the posterior's shape. "
                "Check the data for extreme values, or use a tighter prior."
            )
        else:
            remedy = "Fit again with a larger `draws`."
        return f"NUTS did not pass its convergence check: {'; '.join(missed)}. {remedy}"


def check(groups: Groups) -> Convergence:
    """Diagnose draws shaped (chain, draw, ...), with the log density as one more parameter."""
    statistics = groups["sample_stats"]
    chains, draws = statistics["lp"].shape
    columns = [statistics["lp"][..., None]]
    for values in groups["posterior"].values():
        flat = values.reshape(chains, draws, -1)
        size = flat.shape[-1]
        columns.append(
            flat[..., np.linspace(0, size - 1, min(size, _ELEMENTS_CHECKED)).astype(int)]
        )
    series = np.concatenate(columns, axis=-1).transpose(2, 0, 1)
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # In parts that fit a processor's cache.
        parts = pool.map(diagnose, np.array_split(series, -(-len(series) // 12)))
        r_hat, ess_bulk, ess_tail = np.concatenate(list(parts), axis=1)
    energy = statistics["energy"]
    with np.errstate(all="ignore"):
        bfmi = np.square(np.diff(energy)).mean(axis=1) / energy.var(axis=1, ddof=1)
    return Convergence(
        chains,
        float(r_hat.max()),
        float(ess_bulk.min()),
        float(ess_tail.min()),
        int(statistics["diverging"].sum()),
        float(bfmi.min()),
    )


def diagnose(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """R-hat, bulk ESS and tail ESS of draws shaped (parameter, chain, draw)."""
    half = draws.shape[2] // 2
    split = np.empty((len(draws), 2 * draws.shape[1], half))
    np.concatenate([draws[..., :half], draws[..., -half:]], axis=1, out=split)
    normal, ordered = _normal_scores(split)
    n = ordered.shape[1]
    median = (ordered[:, n // 2 - 1] + ordered[:, n // 2])[:, None, None] / 2
    folded, _ = _normal_scores(np.abs(split - median))
    tails = [split <= ordered[:, int(p * (n - 1)), None, None] for p in (0.05, 0.95)]
    with np.errstate(all="ignore"):
        r_hat = np.maximum(_r_hat(normal), _r_hat(folded))
        bulk, *tail = (_ess(series) for series in (normal, *tails))
    stuck = (np.ptp(split, axis=2) == 0).any(axis=1) | ~np.isfinite(split).all(axis=(1, 2))
    return np.where(stuck, np.nan, r_hat), bulk, np.minimum(*tail)


def _normal_scores(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The normal quantile of each draw's rank, and the sorted draws. Ties share their mean rank."""
    flat = draws.reshape(len(draws), -1)
    n = flat.shape[1]
    order = np.argsort(flat)
    order += n * np.arange(len(flat))[:, None]
    ordered = flat.take(order)
    # Twice the rank, counted from 0, is the first plus the last place of a run of equal draws.
    twice = np.tile(np.arange(0, 2 * n, 2, dtype=np.int32), len(flat))
    repeats = np.zeros(flat.shape, bool)
    repeats[:, 1:] = ordered[:, 1:] == ordered[:, :-1]
    if (places := np.flatnonzero(repeats)).size:
        breaks = np.flatnonzero(np.diff(places) > 1)
        first, last = places[np.append(0, breaks + 1)] - 1, places[np.append(breaks, -1)]
        twice[first] = first % n + last % n
        twice[places] = np.repeat(twice[first], last - first)
    scores = np.empty(flat.size, np.float32)
    scores[order.ravel()] = _quantiles(n).take(twice)
    return scores.reshape(draws.shape), ordered


@lru_cache(maxsize=4)
def _quantiles(n: int) -> np.ndarray:
    """Blom's normal scores of the ranks 1, 1.5, 2, ..., n."""
    return special.ndtri((1 + np.arange(2 * n - 1) / 2 - 3 / 8) / (n + 1 / 4)).astype(np.float32)


def _r_hat(draws: np.ndarray) -> np.ndarray:
    n = draws.shape[2]
    within = draws.var(axis=2, ddof=1).mean(axis=1)
    return np.sqrt((n - 1) / n + draws.mean(axis=2).var(axis=1, ddof=1) / within)


def _ess(draws: np.ndarray) -> np.ndarray:
    """Geyer's initial monotone sequence estimate, over all chains."""
    _, chains, n = draws.shape
    means = draws.mean(axis=2, keepdims=True, dtype=np.float32)
    length = fft.next_fast_len(2 * n, real=True)
    spectrum = fft.rfft(draws - means, length)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
    covariance = fft.irfft(power, length)[:, :n] / n
    within = covariance[:, :1] * n / (n - 1)
    correlation = 1 - (within - covariance) / (covariance[:, :1] + means.var(axis=1, ddof=1))
    correlation[:, 0] = 1
    pairs = correlation[:, 0 : n - 1 : 2] + correlation[:, 1::2]
    kept = np.maximum(np.minimum.accumulate(pairs, axis=1), 0)
    cut = np.minimum(2 * (kept > 0).sum(axis=1), n - 1)
    time = 2 * kept.sum(axis=1) - 1 + np.maximum(correlation[np.arange(len(cut)), cut], 0)
    return chains * n / np.maximum(time, 1 / np.log10(chains * n))
