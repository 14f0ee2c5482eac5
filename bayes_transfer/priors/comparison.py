"""Which prior fits: how probable each finds base weights that it was not fitted to."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from bayes_transfer.data import validation
from bayes_transfer.priors.base import WeightPrior, read_weights
from bayes_transfer.priors.gaussian import GaussianPrior
from bayes_transfer.priors.laplace import LaplacePrior
from bayes_transfer.priors.mixture import MixturePrior
from bayes_transfer.runtime.progress import progress
from bayes_transfer.runtime.types import Seed, TableLike

type Priors = Mapping[str, WeightPrior] | Sequence[WeightPrior] | None


def thesis_priors(superclasses: bool) -> dict[str, WeightPrior]:
    """Those of Table 4.3, and the mixture of superclasses if these are known."""
    priors: dict[str, WeightPrior] = {
        "Gaussian, isotropic": GaussianPrior(),
        "Gaussian, full, MAP": GaussianPrior("full", "map"),
        "Gaussian, full, integrated": GaussianPrior("full", "integrated"),
        **{
            f"Mixture of {k}, {covariance}": MixturePrior(k, covariance)
            for k in (3, 10)
            for covariance in ("isotropic", "diagonal")
        },
        "Laplace, isotropic": LaplacePrior("isotropic"),
        "Laplace, diagonal": LaplacePrior("diagonal"),
    }
    if superclasses:
        priors["Mixture of superclasses"] = MixturePrior("superclasses")
    return priors


def compare_priors(
    weights: TableLike,
    priors: Priors = None,
    *,
    superclasses: ArrayLike | None = None,
    held_out: int = 10,
    splits: int = 50,
    progressbar: bool = True,
    random_state: Seed = None,
) -> pd.DataFrame:
    """The thesis's Table 4.3: fit to all but ``held_out`` random base classes, and score those.

    ``priors`` is a list or a dict by name; by default the thesis's. They are fitted afresh.

    Returns
    -------
    pandas.DataFrame
        Best first. ``nll`` is minus the log density of a held-out class's weights, and
        ``difference`` its excess over the best. Their standard errors are those of the mean over
        ``splits``; `loo_priors` gives ones that also allow for how few the base classes are.
    """
    rows = read_weights(weights)
    held_out = validation.positive_integer("held_out", held_out)
    splits = validation.positive_integer("splits", splits, least=2)
    if len(rows) - held_out < 3:
        raise ValueError(
            f"Holding out {held_out} of {len(rows)} base classes leaves fewer than 3 to fit to. "
            "Lower `held_out`."
        )
    rng = validation.random_generator(random_state)
    parts = [rng.permutation(len(rows))[:held_out] for _ in range(splits)]
    scores = _held_out(rows, priors, superclasses, parts, progressbar)
    nll = -pd.DataFrame({name: np.mean(found, axis=1) for name, found in scores.items()})
    excess = nll.sub(nll[nll.mean().idxmin()], axis=0)
    table = {"nll": nll.mean(), "se": nll.sem(), "difference": excess.mean(), "dse": excess.sem()}
    return pd.DataFrame(table).sort_values("nll").rename_axis("prior")


def loo_priors(
    weights: TableLike,
    priors: Priors = None,
    *,
    superclasses: ArrayLike | None = None,
    folds: int | None = None,
    progressbar: bool = True,
    random_state: Seed = None,
) -> pd.DataFrame:
    """``arviz.compare`` of the priors, by leaving out one base class at a time.

    The priors are refitted, since a class has so many weights that importance sampling fails.
    Above 100 base classes they are left out in 20 random folds, unless ``folds`` says otherwise.
    The other arguments are those of `compare_priors`; ``arviz.plot_compare`` takes the result.
    """
    import arviz as az
    from arviz_stats.utils import ELPDData

    rows = read_weights(weights)
    count = len(rows)
    folds = (count if count <= 100 else 20) if folds is None else folds
    folds = min(validation.positive_integer("folds", folds, least=2), count)
    order = validation.random_generator(random_state).permutation(count)
    parts = [np.arange(count), *np.array_split(order, folds)]
    scores = _held_out(rows, priors, superclasses, parts, progressbar)
    if len(scores) < 2:
        raise ValueError("A comparison needs at least two priors. Add another.")
    pointwise = {name: np.concatenate(s[1:])[np.argsort(order)] for name, s in scores.items()}
    # Stacking exponentiates these. Differences and weights do not depend on a common shift.
    best = np.max(list(pointwise.values()), axis=0)
    estimates = {
        name: ELPDData(
            elpd=values.sum(),
            se=np.sqrt(count * values.var()),
            p=scores[name][0].sum() - values.sum(),
            n_samples=1,
            n_data_points=count,
            scale="log",
            warning=False,
            good_k=np.nan,
            elpd_i=xr.DataArray(values - best, dims="base_class"),
        )
        for name, values in pointwise.items()
    }
    return az.compare(estimates, method="bb-pseudo-bma", round_to="none")


def _held_out(
    rows: np.ndarray,
    priors: Priors,
    superclasses: ArrayLike | None,
    parts: list[np.ndarray],
    progressbar: bool,
) -> dict[str, list[np.ndarray]]:
    """Each part's log densities under a fit to the other rows; or to all, if there is no other."""
    named = _by_name(thesis_priors(superclasses is not None) if priors is None else priors)
    groups = None if superclasses is None else validation.read_labels(superclasses, len(rows))
    scores: dict[str, list[np.ndarray]] = {name: [] for name in named}
    for part in progress(parts, "Refitting", "split", progressbar):
        rest = np.setdiff1d(np.arange(len(rows)), part) if len(part) < len(rows) else part
        for name, prior in named.items():
            try:
                fitted = copy.copy(prior).fit(rows[rest], None if groups is None else groups[rest])
            except ValueError as error:
                raise ValueError(f"Cannot fit the prior {name!r}: {error}") from error
            scores[name].append(fitted.score_samples(rows[part]))
    return scores


def _by_name(priors: Priors) -> dict[str, WeightPrior]:
    given = list(priors.values()) if isinstance(priors, Mapping) else priors
    if not (
        isinstance(given, Sequence) and given and all(isinstance(p, WeightPrior) for p in given)
    ):
        raise TypeError(
            f"priors must be a list or dict of priors such as GaussianPrior(); got {priors!r}."
        )
    names = list(map(str, priors)) if isinstance(priors, Mapping) else [p._name for p in given]
    if len(set(names)) < len(names):
        raise ValueError(f"Some of the priors' names {names} are the same. Pass a dict by name.")
    return dict(zip(names, given, strict=True))
