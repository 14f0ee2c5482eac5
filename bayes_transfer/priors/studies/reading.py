"""Earlier fits, published estimates or counts, with an estimate and a covariance for each study."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from bayes_transfer.data.validation import read_numbers
from bayes_transfer.diagnostics.summaries import listed
from bayes_transfer.priors.studies import supports
from bayes_transfer.priors.studies.model import Counts
from bayes_transfer.priors.studies.reuse import pooled, used_learnt_prior, without_prior
from bayes_transfer.priors.studies.supports import Support
from bayes_transfer.priors.studies.variables import Variable, element_names, label_difference
from bayes_transfer.runtime.notices import warn

type Fit = xr.DataTree | xr.Dataset
type Earlier = Sequence[Fit] | Mapping[str, Fit] | Fit | pd.DataFrame

MAX_ELEMENTS = 64
_DRAWS_PER_ELEMENT = 10
# The skewness of the posterior of a log rate after about four events.
_SKEWED = 0.5


@dataclass(frozen=True)
class Studies:
    """``estimates`` (study, element) and their ``covariances`` are on the unconstrained scale.

    ``sizes`` are the studies' numbers of rows, if they are known. Where there are ``counts``,
    those are the data, and the estimates serve only as scales.
    """

    names: list[str]
    variables: list[Variable]
    estimates: np.ndarray
    covariances: np.ndarray
    sizes: np.ndarray | None = None
    counts: Counts | None = None

    def without(self, study: int) -> Studies:
        """The others, without their sizes."""
        kept = np.arange(len(self.names)) != study
        if counts := self.counts:
            counts = Counts(counts.events[kept], counts.totals[kept], counts.binomial)
        names, moments = np.array(self.names)[kept], (self.estimates[kept], self.covariances[kept])
        return Studies(names.tolist(), self.variables, *moments, counts=counts)


def read_studies(
    earlier: Earlier,
    var_names: Sequence[str] | str,
    support: Mapping[str, object] | None,
    sizes: ArrayLike | Mapping[str, float] | None,
) -> Studies:
    """Check the arguments of `learn_prior` that describe the studies."""
    names = [var_names] if isinstance(var_names, str) else list(np.ravel(var_names).tolist())
    if not names or not all(isinstance(x, str) for x in names) or len(set(names)) < len(names):
        raise ValueError(
            f"var_names must name each variable once, such as ['intercept', 'slope']; got {names}."
        )
    if not isinstance(support := {} if support is None else support, Mapping):
        raise TypeError(f"support must be a dict such as {{'sigma': 'positive'}}; got {support!r}.")
    if unknown := [name for name in support if name not in names]:
        raise ValueError(f"support names {unknown}, which are not among the variables {names}.")
    stated = {name: supports.read_support(name, given) for name, given in support.items()}
    if isinstance(earlier, pd.DataFrame):
        studies = _from_table(earlier, names, stated)
        given, sizes = studies.names, earlier.get("n") if sizes is None else sizes
    else:
        fits = _named_fits(earlier)
        given, studies = list(fits), _from_fits(fits, names, stated)
    if sizes is None:
        return studies
    if isinstance(sizes, Mapping | pd.Series):
        by_name = {str(name): size for name, size in sizes.items()}
        ordered = [by_name[name] for name in given] if set(by_name) == set(given) else None
        sizes = ordered or (sizes.to_numpy() if isinstance(sizes, pd.Series) else [0])
    rows = read_numbers("sizes", sizes).ravel()
    if len(rows) != len(given) or (rows <= 0).any():
        raise ValueError(f"sizes must give a positive number of rows for each of {listed(given)}.")
    return replace(studies, sizes=rows[[given.index(name) for name in studies.names]])


def _from_table(table: pd.DataFrame, names: list[str], stated: Mapping[str, Support]) -> Studies:
    columns = ["mean", "sd"]
    if "events" in table:
        if "mean" in table and "sd" in table:
            raise ValueError(
                "The table has both counts ('events') and estimates ('mean' and 'sd'). If those "
                "estimate the events' own odds or rate, drop them, since counts are exact. If they "
                "estimate something else, such as a treatment's effect, drop 'events'."
            )
        columns = ["events", "exposure" if "exposure" in table else "n"]
    if len(names) > 1 or not len(table) or any([*table].count(c) != 1 for c in columns):
        raise ValueError(
            "A table describes one variable, with a row per study and the columns 'mean' and 'sd' "
            "(the standard error), or 'events' and 'n' (the patients), or 'events' and 'exposure'. "
            f"This one has {len(table)} rows and the columns {list(table)}, for the variables "
            f"{names}. Rename its columns, or pass fits."
        )
    labels = pd.Index(table.get("study", table.index)).map(str)
    first, second = (read_numbers(f"The column {c!r}", table[c])[:, 0] for c in columns)
    support = stated.get(names[0], supports.REAL)
    counts = Counts(first, second, "n" in columns) if "events" in columns else None
    if counts:
        _check_counts(counts, labels, support)
        mean, variance = counts.moments()
    else:
        inside = (second > 0) & support.holds(first[:, None])
        rule = f"Each 'sd' must be above 0, and each 'mean' inside the support '{support}'"
        _require(inside, labels, rule)
        mean, variance = (
            support.unconstrain(first),
            (second * np.exp(support.log_slope(first))) ** 2,
        )
    if (twice := pd.MultiIndex.from_arrays([labels, first, second]).duplicated()).any():
        raise ValueError(f"The table repeats the studies {listed(labels[twice])}. Give each once.")
    if labels.has_duplicates:
        labels = pd.Index(f"{label} ({row + 1})" for row, label in enumerate(labels))
    variables = [Variable(names[0], {}, support)]
    return Studies(labels.tolist(), variables, mean[:, None], variance[:, None, None], None, counts)


def _check_counts(counts: Counts, labels: pd.Index, support: Support) -> None:
    events, totals = counts.events, counts.totals
    _require((events >= 0) & (events % 1 == 0), labels, "'events' must be whole numbers from 0")
    if counts.binomial:
        _require((totals > 0) & (totals % 1 == 0), labels, "'n' must be whole numbers from 1")
        _require(events <= totals, labels, "'events' cannot exceed 'n', the number of patients")
        natural, meanings = supports.UNIT, ("log odds", "probability")
    else:
        _require(totals > 0, labels, "Each 'exposure' must be above 0")
        natural, meanings = supports.POSITIVE, ("log rate", "rate")
    if support not in (supports.REAL, natural):
        raise ValueError(
            f"These counts give a prior for the {meanings[0]} or, with the support '{natural}', "
            f"for the {meanings[1]}. The support '{support}' is neither: change or remove it."
        )


def _require(holds: np.ndarray, labels: pd.Index, rule: str) -> None:
    if not holds.all():
        raise ValueError(f"{rule}. Correct or remove the studies {listed(labels[~holds])}.")


def _named_fits(earlier: object) -> dict[str, Fit]:
    if isinstance(earlier, xr.DataTree | xr.Dataset):
        earlier = [earlier]
    if isinstance(earlier, list | tuple):
        earlier = {f"study {number + 1}": fit for number, fit in enumerate(earlier)}
    if not isinstance(earlier, Mapping):
        raise TypeError(
            "The studies must be a list or a dict of fits, or a DataFrame of estimates or of "
            f"counts; got {type(earlier).__name__}."
        )
    if not earlier:
        raise ValueError("There are no studies to learn from. Pass at least one fit.")
    return {str(name): fit for name, fit in earlier.items()}


def _posterior(study: str, fit: object, names: list[str]) -> xr.Dataset:
    if isinstance(fit, xr.DataTree):
        fit = fit.children.get("posterior", fit).to_dataset()
    if not isinstance(fit, xr.Dataset):
        raise TypeError(
            f"{study} is a {type(fit).__name__}. Pass what pm.sample or bt.sample returned, or its "
            "posterior group. xr.open_datatree opens a saved one."
        )
    if not {"chain", "draw"} <= set(fit.dims):
        raise ValueError(f"{study} has no posterior group with chains and draws. Sample it first.")
    if missing := [name for name in names if name not in fit.data_vars]:
        raise ValueError(
            f"The posterior of {study} lacks {missing}; it has {listed(fit.data_vars)}. Name only "
            "variables that all fits have, or rename them."
        )
    for name in names:
        if fit[name].dtype.kind != "f" or not np.isfinite(fit[name]).all():
            raise ValueError(
                f"{name!r} in {study} has draws that are discrete, NaN or infinite. A prior is "
                "learnt for continuous variables: leave it out, or sample that study again."
            )
    return fit


def _from_fits(fits: dict[str, Fit], names: list[str], stated: Mapping[str, Support]) -> Studies:
    posteriors = {study: _posterior(study, fit, names) for study, fit in fits.items()}
    variables, parts = [], []
    for name in names:
        coords, draws = _aligned(name, posteriors)
        support = stated.get(name) or _recorded(name, fits, posteriors)
        variables.append(Variable(name, coords, support or _guessed(name, draws)))
        parts.append([_free(variables[-1], study, x) for study, x in draws.items()])
    if len(elements := element_names(variables)) > MAX_ELEMENTS:
        raise ValueError(
            f"These variables have {len(elements)} elements, and the limit is {MAX_ELEMENTS}. Name "
            "only those that carry over to the next study, or learn a prior for each group of them."
        )
    moments, seen, skews = {}, dict[str, set[bytes]](), []
    for study, *own in zip(fits, *parts, strict=True):
        joined = np.hstack(own)
        rows = {row.tobytes() for row in joined.astype(np.float32)}
        if same := [s for s, x in seen.items() if len(rows & x) > min(len(rows), len(x)) / 2]:
            warn(f"{study} has the same draws as {same[0]}, so it is counted once.")
            continue
        seen[study], moments[study] = rows, _moments(study, joined, posteriors[study], elements)
        if not used_learnt_prior(posteriors[study]):  # That prior's tails would add their own.
            white = (joined - joined.mean(axis=0)) / joined.std(axis=0)
            skews.append((white**3).mean(axis=0))
    if skews and (skewed := np.abs(np.mean(skews, axis=0)) > _SKEWED).any():
        warn(
            f"The fits' draws of {listed(np.array(elements)[skewed])} are skewed, as they are when "
            "each study has few events or groups. Then the fits' own priors are not weak beside "
            "their data, and are counted once for each study, so the learnt prior may be shifted "
            "and too narrow. For counts, pass a table of 'events' with 'n' or 'exposure'. "
            "Otherwise leave that variable out, or fit one hierarchical model to all the rows."
        )
    estimates, covariances = map(np.array, zip(*moments.values(), strict=True))
    return Studies(list(moments), variables, estimates, covariances)


def _aligned(
    name: str, posteriors: Mapping[str, xr.Dataset]
) -> tuple[dict[str, list], dict[str, np.ndarray]]:
    """The first study's labels, and each study's draws in the order of those."""

    def labels(values: xr.DataArray) -> dict[str, list]:
        dims = [str(dim) for dim in values.dims if dim not in ("chain", "draw")]
        plain = str | int | float
        return {
            d: [x if isinstance(x, plain) else str(x) for x in values.get_index(d)] for d in dims
        }

    first, draws = next(iter(posteriors)), {}
    coords = labels(posteriors[first][name])
    for study, posterior in posteriors.items():
        own = labels(values := posterior[name])
        if set(own) != set(coords):
            raise ValueError(
                f"{name!r} has the dimensions {list(own)} in {study}, but {list(coords)} in "
                f"{first}. Give it the same ones in all fits, as with posterior.rename."
            )
        for dim, wanted in coords.items():
            if difference := label_difference(wanted, own[dim]):
                raise ValueError(
                    f"Beside {first}, the dimension {dim!r} of {name!r} in {study} {difference}. "
                    "Keep the labels that all fits share, as with posterior.sel."
                )
            values = values.isel({dim: [list(map(str, own[dim])).index(str(x)) for x in wanted]})
        draws[study] = pooled(values.transpose(..., *coords))
    return coords, draws


def _recorded(
    name: str, fits: Mapping[str, Fit], posteriors: Mapping[str, xr.Dataset]
) -> Support | None:
    """What `bt.sample` noted, or what shows in the names of ``pm.sample``'s transformed draws."""
    found = set()
    for fit, posterior in zip(fits.values(), posteriors.values(), strict=True):
        attrs, others = posterior[name].attrs, getattr(fit, "children", {})
        kept = {*posterior, *others.get("unconstrained_posterior", ())}
        if "interval" in attrs:
            found.add(Support(*np.asarray(attrs["interval"]).tolist()))
        for transform, support in supports.TRANSFORMS.items():
            if attrs.get("transform") == transform or f"{name}_{transform}__" in kept:
                found.add(support)
    if len(found) > 1:
        raise ValueError(
            f"The fits give {name!r} different supports: {listed(sorted(map(str, found)))}. State "
            f"the next study's, as in support={{{name!r}: 'positive'}}."
        )
    return found.pop() if found else None


def _guessed(name: str, draws: Mapping[str, np.ndarray]) -> Support:
    support, doubtful = supports.guess_support(name, list(draws.values()))
    if doubtful:
        warn(
            f"The fits do not record which values {name!r} can take, and its draws allow several "
            f"answers. From their shape it is taken to be '{support}'. Confirm or correct that "
            f"with support={{{name!r}: ...}}, which takes (lower, upper) or one of "
            f"{list(supports.SUPPORTS)}."
        )
    return support


def _free(variable: Variable, study: str, draws: np.ndarray) -> np.ndarray:
    if not variable.support.holds(draws).all():
        raise ValueError(
            f"{variable.name!r} in {study} has draws that are not inside its support, "
            f"'{variable.support}'. State another with support={{{variable.name!r}: ...}}."
        )
    return variable.support.unconstrain(draws).reshape(len(draws), -1)


def _moments(
    study: str, draws: np.ndarray, posterior: xr.Dataset, elements: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    if len(draws) < (least := _DRAWS_PER_ELEMENT * (len(elements) + 1)):
        raise ValueError(
            f"{study} has {len(draws)} draws, too few to show its uncertainty. Sample at least "
            f"{least}."
        )
    if (tied := np.ptp(draws, axis=0) == 0).sum() == 0:
        values, axes = np.linalg.eigh(np.atleast_2d(np.corrcoef(draws, rowvar=False)))
        tied = (values[0] < 1e-12) & (np.abs(axes[:, 0]) > 1e-3)
    if tied.any():
        raise ValueError(
            f"In {study}, {listed(np.array(elements)[tied])} cannot vary freely: an element is "
            "constant, or follows from others. Name only free variables, and derive the rest in "
            "the new model."
        )
    mean, covariance = draws.mean(axis=0), np.cov(draws, rowvar=False)
    if used_learnt_prior(posterior):
        mean, covariance = without_prior(posterior, draws, study)
        warn(
            f"{study} used a learnt prior. That was taken out again, so that its studies are not "
            "counted twice: this fit now stands for its own data alone. To use the studies behind "
            "that prior, pass them too."
        )
    return mean, np.atleast_2d(covariance)
