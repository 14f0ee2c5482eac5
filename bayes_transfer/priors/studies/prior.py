"""`learn_prior`, and the prior that it returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from bayes_transfer import storage
from bayes_transfer.data import validation
from bayes_transfer.diagnostics.summaries import Explanation
from bayes_transfer.inference.changes import Changes, Priors
from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.inference.options import Options
from bayes_transfer.inference.sampling import check_of
from bayes_transfer.priors.studies import fitting, model
from bayes_transfer.priors.studies.density import DENSITIES, NextStudy, approximate
from bayes_transfer.priors.studies.reading import Earlier, Studies, read_studies
from bayes_transfer.priors.studies.supports import Support
from bayes_transfer.priors.studies.variables import Variable, element_names, natural, split
from bayes_transfer.runtime.files import PathLike
from bayes_transfer.runtime.notices import warn
from bayes_transfer.runtime.types import Seed

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DRAWS = 40_000
_ONE_STUDY = (
    "One study says nothing of the spread between studies, so that spread is its prior's alone. "
    f"By default its median is {model.LONE_SCATTER} of the study's standard errors, which is too "
    "little if the study is large. Say what you believe, as in "
    "priors={'spread': pm.HalfNormal.dist(0.5)}."
)


def learn_prior(
    studies: Earlier,
    var_names: Sequence[str] | str,
    *,
    vague: float = 0.1,
    priors: Priors | None = None,
    support: Mapping[str, str | tuple[float | None, float | None]] | None = None,
    density: str = "mixture",
    sizes: ArrayLike | Mapping[str, float] | None = None,
    draws: int | None = None,
    target_accept: float | None = None,
    progressbar: bool = True,
    random_state: Seed = None,
) -> LearntPrior:
    """Learn the prior for a next study from earlier ones, without their rows.

    A hierarchical model separates the spread between the studies from each one's own uncertainty.
    The prior is its prediction for a new study: the meta-analytic predictive distribution.

    Parameters
    ----------
    studies
        A list of fits, or a dict of them by name. Only their ``posterior`` groups are needed, and
        their own priors are taken to be weak. Or, for one variable, a DataFrame with a row per
        study, perhaps named in ``study``. Its columns are ``events`` and ``n`` (binomial counts,
        for the log odds), ``events`` and ``exposure`` (Poisson counts, for the log rate), or
        ``mean`` and ``sd`` (estimates and standard errors). Counts enter by their exact
        likelihood, so give them rather than estimates or fits whenever you have them.
    var_names
        The continuous variables to carry over, with at most 64 elements in all.
    vague
        The weight of a Student-t that is at least ten times as wide as the learnt density. It lets
        a study that is unlike the earlier ones overrule them.
    priors
        For ``"mean"``, the studies' mean, and ``"spread"``, the standard deviation between them.
        Each is made with ``.dist``, and is on the unconstrained scale. Vector parameters follow
        the ``element`` coordinate of `LearntPrior.model_`.
    support
        By variable: ``"real"``, ``"positive"``, ``"unit"``, ``"ordered"``, ``"positive_ordered"``,
        ``"simplex"``, ``"zero_sum"`` or ``(lower, upper)``. By default it is what the fits record.
        Failing that it is guessed from the name and the draws, with a warning if in doubt. With
        counts, ``"unit"`` makes the variable the probability, and ``"positive"`` the rate.
    density
        The form of the learnt part. A ``"mixture"`` of Gaussians keeps the heavy tails that come
        from having few studies; one ``"gaussian"`` or a ``"laplace"`` density does not.
    sizes
        Each study's number of rows, to express the effective sample size in rows. A table's
        column ``n`` gives them by default.
    draws, target_accept, progressbar, random_state
        As for `sample`. A chain has 1,000 draws by default, or 2,500 if there is one element.

    Examples
    --------
    >>> prior = bt.learn_prior([first, second, third], ["intercept", "slope"])  # doctest: +SKIP
    >>> with pm.Model():  # doctest: +SKIP
    ...     coefficients = prior.variables()
    """
    vague, changes = validation.within("vague", vague, 0, 1), fitting.read_priors(priors)
    validation.one_of("density", density, DENSITIES)
    rng = validation.random_generator(random_state)
    read = read_studies(studies, var_names, support, sizes)
    elements = element_names(read.variables)
    if draws is None:
        draws = 2500 if len(elements) == 1 else 1000
    options = Options(draws=draws, target_accept=target_accept, progressbar=progressbar)
    fitting.check_bounded(read, changes)
    idata = fitting.sample_studies(fitting.recipes(read, changes), read, options, rng)
    labels = {dim: elements for dim in model.PAIR if dim in idata["posterior"].dims}
    idata["posterior"] = idata["posterior"].to_dataset().assign_coords(labels)
    learnt = approximate(fitting.next_studies(idata, rng), density, vague, rng)
    if len(read.names) == 1:
        warn(_ONE_STUDY)
    return LearntPrior(idata, read, learnt, changes, int(rng.integers(2**31)))


@dataclass(eq=False, repr=False)
class LearntPrior:
    """The prior for a next study, which `learn_prior` makes and `load` restores.

    Attributes
    ----------
    idata_ : xarray.DataTree
        The posterior of `model_`, with the elements' ``mean``, ``spread`` and ``correlation``.
    """

    idata_: xr.DataTree
    _studies: Studies
    _density: NextStudy
    _changes: Changes
    _seed: int

    @property
    def model_(self) -> pm.Model:
        """The hierarchical model of the estimates or counts, on the unconstrained scale."""
        return fitting.plain_model(self._studies, self._changes)

    def variables(self, model: pm.Model | None = None) -> dict[str, pt.TensorVariable]:
        """Add the variables to the current model, drawn jointly, and return them by name.

        They keep their dimensions, and follow the order of any labels that the model already has.
        The model also gets two variables whose names start with ``learnt_prior``. Keep them in its
        posterior: by them, `learn_prior` avoids counting the same studies twice.
        """
        from bayes_transfer.priors.studies.placing import add_variables

        return add_variables(self._density, self._studies.variables, model)

    def sample(self, draws: int = 4000, random_state: Seed = None) -> xr.Dataset:
        """Independent draws of the variables, as one chain. The vague part is included."""
        rng, variables = self._generator(random_state), self._studies.variables
        free = self._density.sample(validation.positive_integer("draws", draws), rng)
        arrays = {
            v.name: xr.DataArray(
                v.support.constrain(part), {"draw": range(draws), **v.coords}, ["draw", *v.coords]
            )
            for v, part in zip(variables, split(variables, free), strict=True)
        }
        return xr.Dataset(arrays).expand_dims(chain=[0])

    def summary(self, prob: float = 0.9) -> pd.DataFrame:
        """Each element's support, median and central interval, and how much the prior is worth.

        ``spread`` is the posterior median of the standard deviation between studies, on the
        unconstrained scale. The effective sample size is the prior's Fisher information over that
        of an average earlier study (``ess_studies``) or, given sizes, of a row (``ess_rows``).
        """
        studies, rng = self._studies, self._generator()
        variables, names = studies.variables, element_names(studies.variables, free=False)
        ends = self._quantiles(self._density.sample(_DRAWS, rng), prob)
        table = pd.DataFrame(ends.T, pd.Index(names, name="element"), ["median", "lower", "upper"])
        table.insert(0, "support", [str(v.support) for v in variables for _ in v.labels(False)])
        precision = (1 / studies.covariances.diagonal(0, 1, 2)).mean(axis=0)
        precision = studies.counts.information() if studies.counts else precision
        free = {
            "spread": self.idata_["posterior"]["spread"].median(("chain", "draw")).to_numpy(),
            "ess_studies": 1 / (precision * self._density.variances(rng)),
        }
        if studies.sizes is not None:
            free["ess_rows"] = free["ess_studies"] * studies.sizes.mean()
        return table.join(pd.DataFrame(free, element_names(variables)))

    def leave_one_out(self, prob: float = 0.9, progressbar: bool = True) -> pd.DataFrame:
        """Fit the model without each study in turn, and predict that study's estimates or events.

        The rows are (study, element), on the unconstrained scale. ``lower`` and ``upper`` allow for
        the study's own uncertainty, and not for the vague part. ``quantile`` is the estimate's
        place in the prediction: one near 0 or 1 marks a study that is unlike the others.
        With counts, ``events`` takes the place of ``estimate``, and the prediction is in events.
        """
        studies, rng, tables = self._studies, self._generator(), {}
        if len(studies.names) < 2:
            raise ValueError("Leaving one study out needs at least two. Learn the prior from more.")
        levels, recipe = _levels(prob), fitting.recipes(studies, self._changes)
        options = Options(draws=self.idata_["posterior"].sizes["draw"], progressbar=progressbar)
        for left, name in enumerate(studies.names):
            fitting.check_bounded(others := studies.without(left), self._changes)
            true = fitting.next_studies(fitting.sample_studies(recipe, others, options, rng), rng)
            if counts := studies.counts:
                own, predicted = counts.events[[left]], counts.predict(left, true, rng)
            else:
                own = studies.estimates[left]
                predicted = rng.normal(true, np.sqrt(studies.covariances[left].diagonal()))
            median, lower, upper = np.quantile(predicted, levels, axis=0)
            columns = {"events" if counts else "estimate": own}
            columns |= {"median": median, "lower": lower, "upper": upper}
            columns |= {"quantile": ((predicted < own) + (predicted == own) / 2).mean(axis=0)}
            columns |= {"inside": (lower <= own) & (own <= upper)}
            tables[name] = pd.DataFrame(columns, element_names(studies.variables))
        return pd.concat(tables, names=["study", "element"])

    def plot(self, prob: float = 0.9) -> Figure:
        """A forest plot of each element: the studies, and below them the prior for the next."""
        from bayes_transfer.priors.studies.plots import forest

        studies, density, rng = self._studies, self._density, self._generator()
        if studies.counts:
            draws = [*studies.counts.alone(_DRAWS // 2, rng).T[..., None]]
        else:
            noise = rng.normal(size=(_DRAWS // 4, studies.estimates.shape[1]))
            roots = np.linalg.cholesky(studies.covariances)
            draws = [*(studies.estimates[:, None] + np.r_[noise, -noise] @ roots.mT)]
        priors = {"next study": replace(density, vague=0.0)}
        priors |= {"with the vague part": density} if density.vague else {}
        draws += [each.sample(_DRAWS, rng) for each in priors.values()]
        intervals = np.array([self._quantiles(each, prob) for each in draws])
        elements = element_names(studies.variables, free=False)
        return forest(intervals, [*studies.names, *priors], elements, len(studies.names), prob)

    def save(self, path: PathLike) -> None:
        """Write one netCDF file without code, which `load` restores.

        It holds each study's name, estimates, covariance, size and counts, and none of their draws.
        """
        studies = self._studies
        settings = {
            "studies": studies.names,
            "variables": [[v.name, v.coords, astuple(v.support)] for v in studies.variables],
            "changes": self._changes.to_json(),
            "seed": self._seed,
        }
        arrays = {name: getattr(studies, name) for name in ("estimates", "covariances", "sizes")}
        groups = {"studies": storage.pack(arrays), "density": storage.pack(self._density)}
        groups |= {"counts": storage.pack(studies.counts)} if studies.counts else {}
        groups |= storage.Saved.folder_of(self.idata_)
        storage.write(path, storage.Saved(LearntPrior.__name__, settings, groups))

    @classmethod
    def _restore(cls, saved: storage.Saved) -> Self:
        settings, groups = saved.settings, saved.groups
        variables = [Variable(n, coords, Support(*s)) for n, coords, s in settings["variables"]]
        arrays = storage.unpack(dict[str, np.ndarray], groups["studies"])
        counts = storage.unpack(model.Counts, groups["counts"]) if "counts" in groups else None
        studies = Studies(settings["studies"], variables, **arrays, counts=counts)
        density = storage.unpack(NextStudy, groups["density"])
        changes = Changes.from_json(settings["changes"])
        return cls(saved.tree(), studies, density, changes, settings["seed"])

    def __repr__(self) -> str:
        return repr(self._explanation())

    def _repr_html_(self) -> str:
        return self._explanation()._repr_html_()

    def _explanation(self) -> Explanation:
        count, check = len(self._studies.names), check_of(self.idata_)
        paragraphs = [
            f"A prior for the next study, learnt from {count} earlier one{'s' * (count > 1)}, with "
            f"90% intervals. Its vague part has the weight {self._density.vague:g}."
        ]
        paragraphs += [_ONE_STUDY] * (count == 1)
        paragraphs += [check.advice()] if check and not check.passed else []
        return Explanation.of(paragraphs, self.summary(), "{:.3g}".format, {})

    def _generator(self, random_state: Seed = None) -> np.random.Generator:
        return validation.random_generator(self._seed if random_state is None else random_state)

    def _quantiles(self, free: np.ndarray, prob: float) -> np.ndarray:
        return np.quantile(natural(self._studies.variables, free), _levels(prob), axis=0)


def _levels(prob: float) -> list[float]:
    prob = validation.probability("prob", prob)
    return [0.5, (1 - prob) / 2, (1 + prob) / 2]
