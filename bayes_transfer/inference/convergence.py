"""The check that every fit by Markov chains goes through.

R-hat and the effective sample sizes are those of Vehtari et al. (2021), as in ArviZ. They are
computed here for all parameters at once because ArviZ's loop takes longer than the sampling.
"""

from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Self

import numpy as np
import xarray as xr
from scipy import fft, special

from bayes_transfer.runtime import notices
from bayes_transfer.runtime.workers import threads

# The limits that Vehtari et al. (2021) and Betancourt (2016) recommend.
MAX_R_HAT = 1.01
MIN_ESS = 400
MIN_BFMI = 0.3
MIN_CHAINS = 2
# More chains than this are compared in this many groups; see `diagnose`.
SUPERCHAINS = 8
# Of a larger variable, this many evenly spaced elements are checked. Among thousands, one would
# pass the R-hat limit by chance alone.
_ELEMENTS_CHECKED = 128


class ConvergenceWarning(UserWarning):
    """The sampler or the optimiser may not have found the posterior."""


def warn(message: str) -> None:
    notices.warn(message, ConvergenceWarning)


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
    def from_attrs(cls, attrs: dict) -> Self:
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
    def needs_smaller_steps(self) -> bool:
        """Whether the sampler failed to follow the posterior, which more draws would not cure."""
        return bool(self.divergences or not self.bfmi >= MIN_BFMI or not np.isfinite(self.r_hat))

    def advice(self) -> str:
        """What was missed and what to do about it."""
        missed = [
            f"{name} is {value} (needed: {rule})"
            for name, value, rule, met in self.criteria()
            if not met
        ]
        if self.needs_smaller_steps:
            remedy = (
                "More draws will not cure this: the sampler cannot follow the posterior's shape. "
                "Raise `target_accept` towards 0.99, check the data for extreme values, or use "
                "tighter priors or a non-centred model."
            )
        else:
            remedy = "Fit again with a larger `draws`."
        return f"The chains did not pass the convergence check: {'; '.join(missed)}. {remedy}"


def check(idata: xr.DataTree) -> Convergence:
    """Diagnose the posterior, with the log density as one more parameter.

    An element that is the same in all draws, such as a correlation matrix's diagonal, is fixed by
    the model and says nothing of the chains. A chain that is stuck shows in its log density.
    """
    statistics = {name: values.to_numpy() for name, values in idata["sample_stats"].items()}
    chains, draws = (idata["posterior"].sizes[dim] for dim in ("chain", "draw"))
    density = [statistics[name][..., None] for name in ("lp", "logp") if name in statistics]
    columns = list(density)
    for values in idata["posterior"].data_vars.values():
        flat = values.to_numpy().reshape(chains, draws, -1)
        size = flat.shape[-1]
        flat = flat[..., np.linspace(0, size - 1, min(size, _ELEMENTS_CHECKED)).astype(int)]
        rounding = 16 * np.finfo(flat.dtype).eps if flat.dtype.kind == "f" else 0
        low, high = flat.min(axis=(0, 1)).astype(float), flat.max(axis=(0, 1)).astype(float)
        columns.append(flat[..., ~np.isclose(low, high, rounding, 0)])
    series = np.concatenate(columns, axis=-1, dtype=float).transpose(2, 0, 1)
    with threads() as pool:  # In parts that fit a processor's cache.
        parts = pool.map(diagnose, np.array_split(series, -(-len(series) // 12)))
        r_hat, ess_bulk, ess_tail = np.concatenate(list(parts), axis=1)
    stuck = any((np.ptp(values, axis=1) == 0).any() and np.ptp(values) > 0 for values in density)
    bfmi = np.inf  # Only Hamiltonian samplers have an energy.
    if (energy := statistics.get("energy")) is not None:
        with np.errstate(all="ignore"):
            ratios = np.square(np.diff(energy)).mean(axis=1) / energy.var(axis=1, ddof=1)
        bfmi = _grouped(ratios[None, :, None], SUPERCHAINS).mean(axis=2).min()
    return Convergence(
        chains,
        np.nan if stuck else float(r_hat.max()),
        float(ess_bulk.min()),
        float(ess_tail.min()),
        int(np.sum(statistics.get("diverging", 0))),
        float(bfmi),
    )


def diagnose(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """R-hat, bulk ESS and tail ESS of draws shaped (parameter, chain, draw).

    Short chains differ by chance, so R-hat would stay above one however many there were. Many
    chains therefore get the nested R-hat of Margossian et al. (2024), which compares groups of
    chains that started from the same point.
    """
    half = draws.shape[2] // 2
    split = np.empty((len(draws), 2 * draws.shape[1], half))
    np.concatenate([draws[..., :half], draws[..., -half:]], axis=1, out=split)
    normal, ordered = _normal_scores(split)
    n = ordered.shape[1]
    median = (ordered[:, n // 2 - 1] + ordered[:, n // 2])[:, None, None] / 2
    folded, _ = _normal_scores(np.abs(split - median))
    tails = [split <= ordered[:, int(p * (n - 1)), None, None] for p in (0.05, 0.95)]
    # Of a variable with few values, the folded draws or a tail's indicator may be constant.
    with np.errstate(all="ignore"):
        r_hat = np.fmax(*(_r_hat(_grouped(x, 2 * SUPERCHAINS)) for x in (normal, folded)))
        bulk, *tail = (_ess(series) for series in (normal, *tails))
    tail_ess = np.fmin(*tail)
    invalid = np.isnan(split).any(axis=(1, 2)) | (ordered[:, 0] == ordered[:, -1])
    return np.where(invalid, np.nan, r_hat), bulk, np.where(np.isnan(tail_ess), bulk, tail_ess)


def _grouped(draws: np.ndarray, groups: int) -> np.ndarray:
    """Consecutive chains joined into ``groups``, if they divide evenly into as many."""
    return draws if draws.shape[1] % groups else draws.reshape(len(draws), groups, -1)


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
