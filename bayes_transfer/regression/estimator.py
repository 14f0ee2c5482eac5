"""What the estimators of tables share: their parameters, their draws and their files."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable
from copy import copy
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, Self, Unpack

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier

from bayes_transfer import storage
from bayes_transfer.data import columns, validation
from bayes_transfer.data.tables import missing
from bayes_transfer.data.tables.new_rows import NewRows
from bayes_transfer.estimator.base import Contents
from bayes_transfer.estimator.bayesian import BayesianEstimator
from bayes_transfer.inference import forward
from bayes_transfer.inference.changes import Changes, describe
from bayes_transfer.inference.deferred import pm
from bayes_transfer.regression.design.observations import PerRow, Sizes, Table
from bayes_transfer.regression.members import EXACT, METHODS, Member, Sampler, unsampled
from bayes_transfer.regression.model.builder import with_mean
from bayes_transfer.regression.preparation import Interactions, Prepared, completed, prepare
from bayes_transfer.regression.results import effects, pointwise, withholding
from bayes_transfer.regression.results.effects import Drawn, Effects, Profiles
from bayes_transfer.regression.results.fitted import SHOWN_ROWS, Fitted, fitted_from
from bayes_transfer.regression.results.queries import Query, as_numbers
from bayes_transfer.regression.variational.approximation import Approximation
from bayes_transfer.regression.variational.priors import are_conjugate
from bayes_transfer.runtime import memory
from bayes_transfer.runtime.estimators import with_constructor
from bayes_transfer.runtime.notices import warn
from bayes_transfer.runtime.types import ColumnLike, Seed, TableLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from sklearn.utils import Tags

# A member of the stack before it is sampled: its name, its weight and its approximate fit.
type Candidate = tuple[str, float, Approximation]
# The keywords that a method takes as ``**per_row`` or as ``**sizes``.
_COLUMNS = {"per_row": PerRow, "sizes": Sizes}


@dataclass(frozen=True, eq=False)
class StackMember:
    """One of ``members_``: its ``name``, its ``weight`` in predictions, and its ``family``."""

    name: str
    weight: float
    family: str
    _member: Member
    _estimator: TableEstimator

    @cached_property
    def model(self) -> pm.Model:
        """Its PyMC model, with ``priors`` and ``model`` applied."""
        return self._estimator._model(self._member)

    @cached_property
    def idata(self) -> xr.DataTree:
        """Its posterior, with the likelihood and predictive groups."""
        groups = {name: node.to_dataset() for name, node in self._member.idata.children.items()}
        groups |= pointwise.row_groups(self._estimator._predicting, self._member)
        return xr.DataTree.from_dict(groups)

    @property
    def posterior(self) -> xr.Dataset:
        return self.idata["posterior"].to_dataset()

    def __repr__(self) -> str:
        return f"StackMember({self.name!r}, weight={self.weight:.2f}, family={self.family!r})"


class Regressor(RegressorMixin, BaseEstimator):
    """Marks a regressor. It is the last base class, so that our ``score`` is the one used."""


class Classifier(ClassifierMixin, BaseEstimator):
    """Marks a classifier, in the same way."""


@with_constructor
class TableEstimator[Findings, Checks](BayesianEstimator[Fitted[Findings]]):
    """`InvariantRegressor` documents the parameters. A subject supplies `_candidates`."""

    _role: ClassVar[str]
    _findings: ClassVar[type]
    _methods = METHODS

    _: KW_ONLY
    family: str = "auto"
    nonlinear: bool | str = "auto"
    interactions: Interactions = "auto"
    missing_values: missing.MissingValues = None
    screen: bool = True

    def __init_subclass__(cls, **options: object) -> None:
        """Spell out the columns that methods take as keywords, for help and for scikit-learn."""
        for method in filter(inspect.isfunction, vars(cls).values()):
            signature = inspect.signature(method)
            *others, last = signature.parameters.values()
            if last.kind == last.VAR_KEYWORD and (kind := _COLUMNS.get(last.name)):
                keyword = partial(inspect.Parameter, kind=last.KEYWORD_ONLY, default=None)
                others += [keyword(name, annotation="ColumnLike") for name in kind.__annotations__]
                setattr(method, "__signature__", signature.replace(parameters=others))  # noqa: B010
        super().__init_subclass__(**options)

    @property
    def model_(self) -> pm.Model:
        """The PyMC model with all predictors, from which `idata_` was drawn."""
        if not self._state.has_rows:
            warn(
                "This fit's file holds no training rows, so model_ has none. It can predict, with "
                "model_data. To sample it again, save the fit with save(path, data=True)."
            )
        return super().model_

    @property
    def idata_(self) -> xr.DataTree:
        """The posterior with its prior, likelihood and predictive groups, for ArviZ."""
        first, idata = "idata" not in getattr(self, "_cache", ()), super().idata_
        if first and "log_likelihood" not in idata.children and not self._state.has_rows:
            warn(
                "This fit's file holds no training rows, so idata_ has no log likelihood and no "
                "observed data. For az.loo and predictive checks, use the fit in memory, or save "
                "it with save(path, data=True)."
            )
        return idata

    @property
    def members_(self) -> list[StackMember]:
        """The models whose mixture predicts. The first is `model_`, and may have no weight."""
        members = self._state.members
        public = [StackMember(m.name, m.weight, m.regression.family.name, m, self) for m in members]
        return self._cached("members", lambda _: public)

    def adapt(
        self,
        X: TableLike,
        y: ColumnLike,
        *,
        vague: float = 0.1,
        random_state: Seed = None,
        **per_row: Unpack[PerRow],
    ) -> Any:
        """A fit for one further site, with this fit's posterior as its prior.

        The earlier rows are not needed, and this fit is unchanged. Adapting an adapted fit adds
        rows of the same site.

        Parameters
        ----------
        X, y, group, exposure, trials
            As in ``fit``. A predictor that the site never measured may be empty or left out.
        vague
            The prior probability that the site is unlike the earlier ones, and borrows nothing. A
            fit that is adapted already starts from its own posterior probability instead.
        random_state
            By default the draws follow from this fit's seed.

        Returns
        -------
        AdaptedRegressor or AdaptedClassifier
        """
        from bayes_transfer.adaptation.estimators import adapted

        return adapted(self, X, y, per_row, vague, self._generator(random_state))

    def effects(self, prob: float = 0.9, *, by: Hashable = None) -> pd.DataFrame:
        """See `InvariantRegressor.effects`."""
        prob = validation.probability("prob", prob)
        if by is None:
            return effects.table(self._state, self._effects(), prob)
        split = self._cached(f"split by {by}", lambda _: self._split(by))
        return effects.table_by_level(split._predicting, by, prob)

    def _effects_in(self, site: Hashable, prob: float, by: Hashable) -> pd.DataFrame:
        """The table of `effects` in one of the fit's sites."""
        sites, role = list(self._state.labels.sites), self._role
        if by is not None:
            raise ValueError(f"Pass `{role}` or `by`, but not both.")
        if (name := columns.label(site)) not in sites:
            raise ValueError(f"{role} must be one of {sites[:30]}; got {site!r}.")
        own = self._profiles().by_site[sites.index(name)]
        prob = validation.probability("prob", prob)
        return effects.table(self._state, self._effects(), prob, own)

    def _split(self, by: Hashable) -> Self:
        """A copy whose only member is the model with all predictors, with products with ``by``."""
        fitted = self._state
        problem, fit = effects.with_products(fitted, by)
        sampler = Sampler(problem, self._options(), self._changes, self._generator())
        member = sampler.member(f"products with {by}", 1.0, completed(problem, fit))
        split = replace(fitted, design=problem.design, members=[member], stored={})
        return copy(self)._adopt(split, self._changes)

    def plot_effect(self, predictor: Hashable, prob: float = 0.9, ax: Axes | None = None) -> Axes:
        """How the expected outcome changes with one predictor, on average and at a new site."""
        from bayes_transfer.regression.results import plots

        prob = validation.probability("prob", prob)
        drawn = self._effects(), self._profiles()
        return plots.plot_effect(self._state, drawn, predictor, prob, ax)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _candidates(
        self, prepared: Prepared, rng: np.random.Generator
    ) -> tuple[list[Candidate], Findings]:
        """The members, the first with all predictors, and what was found on the way to them."""
        raise NotImplementedError

    def _site_checks(self) -> Checks:
        """The subject's predictive checks, through `_stored`."""
        raise NotImplementedError

    @property
    def _reading(self) -> dict[str, Any]:
        """The options of `SiteTable.read`."""
        return {
            "role": self._role,
            "categorical": is_classifier(self),
            "keep_unlabelled": self._role == "task",
            "missing_values": self.missing_values,
            "screen": self.screen,
            "predictor_codes": False,
        }

    def _prepare(self, X: TableLike, y: ColumnLike, site: ColumnLike, per_row: PerRow) -> Prepared:
        if not isinstance(self.nonlinear, bool | np.bool_) and self.nonlinear != "auto":
            raise ValueError(f"nonlinear must be 'auto', True or False; got {self.nonlinear!r}.")
        if per_row.get("trials") is not None and is_classifier(self):
            raise ValueError("`trials` is for a target that counts successes. Use the regressor.")
        table = Table.of(X, y, site, per_row, **self._reading)
        if len(sites := table.sites) < 2:
            raise ValueError(
                f"The model compares {self._role}s, so at least two are needed, but the rows "
                f"(n_samples={table.counts.sum()}) come from {sites}. Fit to all rows "
                f"together, with `{self._role}` telling the sites or periods apart."
            )
        if self.inference in EXACT or self.model is not None or not are_conjugate(self.priors):
            table = replace(table, whole=True)
        return prepare(table, self.family, self.nonlinear, self.interactions, self.screen)

    def _fit(self, X: TableLike, y: ColumnLike, site: ColumnLike, per_row: PerRow) -> Self:
        options, changes = self._options(), self._requested_changes()
        rng = validation.random_generator(self.random_state)
        prepared = self._prepare(X, y, site, per_row)
        candidates, findings = self._candidates(prepared, rng)
        problem, table, members = prepared.problem, prepared.table, []
        for number, (name, weight, fit) in enumerate(candidates):
            fit = completed(problem, fit, prepared.total(fit.regression))
            sampler = Sampler(problem, options, changes, rng, first=not number)
            members.append(sampler.member(name, float(weight), fit))
        fitted = Fitted(
            problem.labels,
            table.named,
            table.exposed,
            problem.design,
            prepared.facts,
            members,
            findings,
            int(rng.integers(2**62)),
            problem.rows,
            prepared.named,
        )
        return self._adopt(fitted, changes)

    def _prior_predictive(self, prepared: Prepared, draws: int, seed: Seed) -> xr.DataTree:
        problem, changes = prepared.problem, Changes.of(self.priors, self.model)
        member = unsampled("", 1.0, completed(problem, prepared.full))
        rows = problem.rows.thinned(SHOWN_ROWS)
        size = 8 * validation.positive_integer("draws", draws) * len(rows)
        size *= 1 + len(problem.labels.classes or [0])
        memory.check_size(size, f"{draws:,} draws for {len(rows):,} rows", "Ask for fewer draws.")
        model = member.model(problem.design, problem.labels, rows, changes, first=True)
        rng = validation.random_generator(self.random_state if seed is None else seed)
        drawn = forward.prior_predictive(model, draws, rng)
        coords = pointwise.row_coords(problem.labels, rows[np.argsort(rows.position)])
        return drawn.map_over_datasets(lambda x: x.assign_coords(coords) if "row" in x.dims else x)

    def _adopt(self, fitted: Fitted[Findings], changes: Changes | None = None) -> Self:
        super()._adopt(fitted, changes)._name_features(fitted.schema.names, fitted.schema.named)
        self.family_ = fitted.family.name
        if fitted.classes is not None:
            self.classes_ = np.array(fitted.classes)
        return self

    def _new_rows(self, X: TableLike) -> NewRows:
        fitted = self._state
        codes = missing.named_codes(self.missing_values, fitted.schema.names, fitted.named.get("y"))
        return NewRows.read(fitted.schema, X, type(self).__name__, codes[1])

    def _query(self, X: TableLike, sizes: Sizes, task: ColumnLike = None) -> Query:
        fitted, new = self._predicting.for_new_rows, self._new_rows(X)
        site = np.full(len(new.frame), fitted.new_site)
        if self._role == "task":
            site = new.tasks(task, fitted.labels.sites, fitted.named.get("site"))
        mixture = self._cached("mixture", lambda _: fitted.mixture())
        return Query(fitted, mixture, new, as_numbers(fitted, new, site, sizes))

    @property
    def _predicting(self) -> Fitted[Findings]:
        """The fit, with the members' models if predictions must come from those."""
        if not self._changes.structural:
            return self._state
        self._changes.check_whole()

        def model_of(member: Member) -> pm.Model:
            name, classes = f"model of {member.name}", member.regression.family.classes
            return self._cached(name, lambda _: with_mean(self._model(member), classes))

        return replace(self._state, model_of=model_of)

    def _model(self, member: Member) -> pm.Model:
        return self._state.model(member, self._changes)

    def _new_model(self) -> pm.Model:
        return self._model(self._state.members[0])

    def _tables(self) -> list[pd.DataFrame]:
        return [describe(super().model_)] if self._has_model else []

    def _row_groups(self, fitted: Fitted[Findings]) -> dict[str, xr.Dataset]:
        return pointwise.row_groups(self._predicting, fitted.members[0])

    def _simulate(self, query: Query | None, random_state: Seed) -> xr.DataTree:
        fitted = self._predicting if query is None else query.fitted
        seed = int(self._generator(random_state).integers(2**62))
        sizes = fitted.idata["posterior"].sizes
        first = fitted.members[0]
        mixture = fitted.mixture(sizes["chain"] * sizes["draw"])
        if query is None:
            return xr.DataTree.from_dict(pointwise.replicated(fitted, mixture, first, seed))
        memory.check_draws(len(query.rows), 8 * len(mixture.names))
        chunks = ([mixture.shuffled(x)] for _, x in mixture.chunks(query.rows, seed))
        (outcome,) = memory.joined(chunks, len(query.rows))
        drawn = pointwise.by_draw(fitted, first, outcome, query.rows)
        return xr.DataTree.from_dict({"posterior_predictive": drawn})

    def _stored[T](self, name: str, kind: type[T], make: Callable[[Fitted[Findings]], T]) -> T:
        """A result that needs the rows: from the file, or else made once."""
        if name in self._state.stored:
            return self._cached(name, lambda fitted: storage.unpack(kind, fitted.stored[name]))
        return self._cached(name, lambda _: make(self._predicting))

    def _effects(self) -> Effects:
        return self._stored("effects", Effects, effects.effects)

    def _profiles(self) -> Profiles:
        return self._stored("profiles", Profiles, effects.profiles)

    def _drawn(self) -> Drawn | None:
        return None if self._state.caveat else (self._effects(), self._profiles())

    def _without_rows(self, saving: bool = False) -> tuple[Fitted[Findings], Checks, Drawn | None]:
        """The fit, its checks and its effects, as a report or a file without rows holds them."""
        fitted, drawn = self._state.rounded(self._drawn(), saving)
        fitted = withholding.without_rows(fitted)
        checks = withholding.blanked(self._site_checks(), fitted.facts.withheld)
        return fitted, checks, withholding.unlinked(drawn)

    def _contents(self, data: bool) -> Contents:
        fitted, checks, drawn = self._state, self._site_checks(), self._drawn()
        if not data:
            fitted, checks, drawn = self._without_rows(saving=True)
        elif not fitted.has_rows:
            fitted.training_rows("data=True")
        results = dict(zip(("effects", "profiles"), drawn or (), strict=False))
        return fitted.contents(results | {"checks": checks})

    @classmethod
    def _fitted_from(cls, saved: storage.Saved) -> Fitted[Findings]:
        return fitted_from(saved, cls._findings)

    @classmethod
    def _parameters_from(cls, saved: storage.Saved) -> dict[str, Any]:
        parameters = super()._parameters_from(saved)
        if isinstance(pairs := parameters.get("interactions"), list):
            parameters["interactions"] = [x if isinstance(x, str) else tuple(x) for x in pairs]
        return parameters
