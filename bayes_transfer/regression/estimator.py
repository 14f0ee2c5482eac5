"""What the estimators of tables share: their parameters, their draws and their files."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import starmap
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier

from bayes_transfer import storage
from bayes_transfer.data import columns, validation
from bayes_transfer.data.pairing import paired
from bayes_transfer.data.tables import missing
from bayes_transfer.data.tables.new_rows import NewRows
from bayes_transfer.diagnostics.site_validation import Predictions, Validation, validate_sites
from bayes_transfer.estimator.base import Contents
from bayes_transfer.estimator.bayesian import BayesianEstimator
from bayes_transfer.inference import forward
from bayes_transfer.inference.changes import Changes, describe
from bayes_transfer.inference.deferred import pm
from bayes_transfer.regression.design.observations import (
    Observations,
    Table,
    check_exposure,
    check_trials,
)
from bayes_transfer.regression.members import EXACT, METHODS, Member, ModelOf, Sampler, unsampled
from bayes_transfer.regression.model.builder import model_data, with_mean
from bayes_transfer.regression.model.specification import Variation, Weights
from bayes_transfer.regression.preparation import Prepared, completed, prepare
from bayes_transfer.regression.results import (
    effects,
    exact_fits,
    pointwise,
    saving,
    subgroups,
    withholding,
)
from bayes_transfer.regression.results.effects import Effects, Profiles
from bayes_transfer.regression.results.fitted import Fitted
from bayes_transfer.regression.results.frozen_models import frozen_model
from bayes_transfer.regression.results.prediction import Mixture
from bayes_transfer.regression.variational.approximation import Approximation, Problem
from bayes_transfer.regression.variational.priors import are_conjugate
from bayes_transfer.runtime import memory

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A member of the stack before it is sampled: its name, its weight and its approximate fit.
type Candidate = tuple[str, float, Approximation]


@dataclass(frozen=True, eq=False)
class StackMember:
    """One of ``members_``: its ``name``, its ``weight`` in predictions, and its ``family``."""

    name: str
    weight: float
    family: str
    _model: Callable[[], pm.Model]
    _idata: Callable[[], xr.DataTree]

    @cached_property
    def model(self) -> pm.Model:
        """Its PyMC model, with ``priors`` and ``model`` applied."""
        return self._model()

    @cached_property
    def idata(self) -> xr.DataTree:
        """Its posterior, with the likelihood and predictive groups."""
        return self._idata()

    @property
    def posterior(self) -> xr.Dataset:
        return self.idata["posterior"].to_dataset()

    def __repr__(self) -> str:
        return f"StackMember({self.name!r}, weight={self.weight:.2f}, family={self.family!r})"


@dataclass(frozen=True)
class Query:
    """Rows to predict, as the user gave them and as numbers."""

    given: NewRows
    rows: Observations


class Regressor(RegressorMixin, BaseEstimator):
    """Goes after a `TableEstimator`, whose ``score`` then takes the place of scikit-learn's."""


class Classifier(ClassifierMixin, BaseEstimator):
    """Like `Regressor`."""


class TableEstimator[Findings](BayesianEstimator[Fitted[Findings]]):
    """`InvariantRegressor` documents the parameters. A subject supplies `_candidates`."""

    _role: ClassVar[str]
    _variation: ClassVar[Variation]
    _findings: ClassVar[type]
    _methods = METHODS

    def __init__(
        self,
        *,
        family: str = "auto",
        nonlinear: bool | str = "auto",
        interactions: Any = "auto",
        missing_values: Any = None,
        screen: bool = True,
        priors: Mapping[str, Any] | None = None,
        model: Callable[[pm.Model], pm.Model] | None = None,
        inference: str = "auto",
        draws: int = 1000,
        tune: int | None = None,
        chains: int | None = None,
        target_accept: float | None = None,
        device: str | None = None,
        progressbar: bool = True,
        random_state: Any = None,
    ) -> None:
        self.family = family
        self.nonlinear = nonlinear
        self.interactions = interactions
        self.missing_values = missing_values
        self.screen = screen
        self.priors = priors
        self.model = model
        self.inference = inference
        self.draws = draws
        self.tune = tune
        self.chains = chains
        self.target_accept = target_accept
        self.device = device
        self.progressbar = progressbar
        self.random_state = random_state

    @property
    def model_(self) -> pm.Model:
        """The PyMC model with all predictors, from which `idata_` was drawn."""
        if not pointwise.has_rows(self._state):
            warnings.warn(
                "This fit's file holds no training rows, so model_ has none. It can predict, with "
                "model_data. To sample it again, save the fit with save(path, data=True).",
                stacklevel=2,
            )
        return super().model_

    @property
    def idata_(self) -> xr.DataTree:
        """The posterior with its prior, likelihood and predictive groups, for ArviZ."""
        first, idata = "idata" not in getattr(self, "_cache", ()), super().idata_
        if first and "log_likelihood" not in idata.children and not pointwise.has_rows(self._state):
            warnings.warn(
                "This fit's file holds no training rows, so idata_ has no log likelihood and no "
                "observed data. For az.loo and predictive checks, use the fit in memory, or save "
                "it with save(path, data=True).",
                stacklevel=2,
            )
        return idata

    @property
    def members_(self) -> list[StackMember]:
        """The models whose mixture predicts. The first is `model_`, and may have no weight."""

        def public(member: Member) -> StackMember:
            def idata() -> xr.DataTree:
                groups = {name: node.to_dataset() for name, node in member.idata.children.items()}
                return xr.DataTree.from_dict(groups | self._member_groups(member))

            family = member.regression.family.name
            return StackMember(
                member.name, member.weight, family, lambda: self._model(member), idata
            )

        return self._cached("members", lambda fitted: [*map(public, fitted.members)])

    def effects(self, prob: float = 0.9, *, by: Any = None) -> pd.DataFrame:
        """Each predictor's association with the outcome within sites, adjusted for all the others.

        Parameters
        ----------
        by
            A factor, or a predictor with two values. The model is then fitted again with its
            interactions, which needs the training rows. The table has the effects in each of its
            levels, such as ``"no"`` and ``"yes"``, and their differences, such as ``"yes - no"``.

        Returns
        -------
        pandas.DataFrame
            By term, such as ``age`` or ``health[poor]``, and with several classes also by class.
            ``mean``, ``lower`` and ``upper`` are the average difference in the expected outcome,
            or in the event's probability, for one unit more or against the ``reference`` level.
            They hold for the average site; ``new_lower`` and ``new_upper`` are the range to expect
            at a new one. Under a log or logit link, a ratio and its interval follow. A ``note``
            marks any effect that is one between sites, or is not estimable and so is NaN.
        """
        prob = validation.probability("prob", prob)
        if by is None:
            return effects.table(self._state, self._effects(), prob)
        split = self._cached(f"split by {by}", lambda _: self._split(by))
        return subgroups.table(split._state, split._model_of, by, prob)

    def _split(self, by: Any) -> Self:
        """A copy whose only member is the model with all predictors, with products with ``by``."""
        fitted, (predictor, _) = self._state, subgroups.levels(self._state, by)
        regression, rows = fitted.members[0].regression, fitted.training_rows("")
        weights: Weights = "rows" if regression.weighted else "sites"
        if "noise_spread" not in regression.hierarchy.name and not regression.weighted:
            weights = "equal"
        given = (
            fitted.family,
            fitted.design,
            fitted.labels,
            rows,
            self._variation,
            regression.groups,
        )
        problem, fit = subgroups.with_products(Problem(*given, weights=weights), predictor)
        sampler = Sampler(
            problem, fitted.classes, self._options(), self._changes, self._generator()
        )
        member = sampler.member(f"products with {by}", 1.0, completed(problem, fit), True)
        split = replace(fitted, design=problem.design, members=[member], stored={})
        return copy(self)._adopt(split, self._changes)

    def plot_effect(self, predictor: Any, prob: float = 0.9, ax: Axes | None = None) -> Axes:
        """How the expected outcome changes with one predictor, on average and at a new site."""
        from bayes_transfer.regression.results import reporting

        prob = validation.probability("prob", prob)
        return reporting.plot_effect(
            self._state, self._effects(), self._profiles(), predictor, prob, ax
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _candidates(
        self, prepared: Prepared, rng: np.random.Generator
    ) -> tuple[list[Candidate], Findings]:
        """The members, the first with all predictors, and what was found on the way to them."""
        raise NotImplementedError

    def _site_checks(self) -> Any:
        """The subject's predictive checks, through `_stored`."""
        raise NotImplementedError

    def _shareable_findings(self, withheld: np.ndarray) -> Findings:
        """The findings, with nothing exact of a few rows or of the sites that are ``withheld``."""
        raise NotImplementedError

    def _prepare(
        self, X: Any, y: Any, site: Any, group: Any, exposure: Any, trials: Any
    ) -> Prepared:
        if not isinstance(self.nonlinear, bool | np.bool_) and self.nonlinear != "auto":
            raise ValueError(f"nonlinear must be 'auto', True or False; got {self.nonlinear!r}.")
        if trials is not None and is_classifier(self):
            raise ValueError("`trials` is for a target that counts successes. Use the regressor.")
        reading = {
            "categorical": is_classifier(self),
            "keep_unlabelled": self._variation == "tasks",
            "missing_values": self.missing_values,
            "screen": self.screen,
            "predictor_codes": False,
        }
        table = Table.read(X, y, site, group, exposure, trials, role=self._role, **reading)
        if len(sites := table.grouped.groups) < 2:
            raise ValueError(
                f"The model compares {self._role}s, so at least two are needed, but the rows "
                f"(n_samples={table.grouped.counts.sum()}) come from {sites}. Fit to all rows "
                f"together, with `{self._role}` telling the sites or periods apart."
            )
        if self.inference in EXACT or self.model is not None or not are_conjugate(self.priors):
            table = replace(table, whole=True)
        settings = self.family, self.nonlinear, self.interactions, self.screen
        return prepare(table, *settings, self._variation)

    def _fit(self, *arguments: Any) -> Self:
        options, changes = self._options(), self._requested_changes()
        rng = validation.random_generator(self.random_state)
        prepared = self._prepare(*arguments)
        candidates, findings = self._candidates(prepared, rng)
        problem, table = prepared.problem, prepared.table
        sampler, members = Sampler(problem, table.grouped.classes, options, changes, rng), []
        for number, (name, weight, fit) in enumerate(candidates):
            total = prepared.total(fit.regression)
            fit = completed(problem, fit, total)
            members.append(sampler.member(name, float(weight), fit, not number, total))
        fitted = Fitted(
            problem.labels,
            table.grouped.classes,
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

    def _prior_predictive(self, arguments: tuple[Any, ...], draws: int, seed: Any) -> xr.DataTree:
        changes, prepared = Changes.of(self.priors, self.model), self._prepare(*arguments)
        problem, classes = prepared.problem, prepared.table.grouped.classes
        member = unsampled("", 1.0, completed(problem, prepared.full))
        rows = problem.rows.thinned(pointwise.MAX_ROWS)
        size = 8 * validation.positive_integer("draws", draws) * len(rows)
        size *= 1 + len(classes or [0])
        memory.check_size(size, f"{draws:,} draws for {len(rows):,} rows", "Ask for fewer draws.")
        model = member.model(problem.design, problem.labels, rows, classes, changes, True)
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

    def _query(self, X: Any, task: Any = None, exposure: Any = None, trials: Any = None) -> Query:
        fitted = self._state
        codes = missing.named_codes(self.missing_values, fitted.schema.names, fitted.named.get("y"))
        new = NewRows.read(fitted.schema, X, type(self).__name__, codes[1])
        kept = fitted.design.terms.kept
        values = np.full((len(new.frame), len(fitted.schema.names)), np.nan)
        values[:, kept] = fitted.schema.select(kept).values(new.frame)
        site: Any = fitted.new_site
        if self._variation == "tasks":
            site = new.tasks(task, fitted.labels.sites, fitted.named.get("site"))
        rows = Observations.new(values, site, self._exposure(new, exposure, trials))
        return Query(new, fitted.design.terms.far.shareable.applied(rows))

    def _exposure(self, new: NewRows, exposure: Any, trials: Any) -> Any:
        """Each row's exposure or, for successes, its trials."""
        fitted, given = self._state, {"exposure": exposure, "trials": trials}
        name = "trials" if fitted.family.trials else "exposure"
        for other, value in given.items():
            if value is not None and not (fitted.exposed and other == name):
                raise ValueError(
                    f"The fit had no `{other}`. Pass it to fit too, or leave it out here."
                )
        if (size := given[name]) is None and fitted.named.get(name) in new.frame.columns:
            size = fitted.named[name]
        if size is None:
            if fitted.exposed:
                one = "trial" if fitted.family.trials else "unit of it"
                warnings.warn(
                    f"The fit had `{name}` and these rows have none, so their predictions are "
                    f"for one {one}. Pass `{name}`: a number, one per row, or a column.",
                    stacklevel=4,
                )
            return 1.0
        if np.isscalar(size) and not isinstance(size, str):
            size = np.full(len(new.frame), size)
        values = columns.numbers(new.column(size, name), f"The {name}")
        if fitted.family.trials:
            check_trials(values, new.frame.index)
        return check_exposure(values, new.frame.index)

    def _target(self, query: Query, y: Any) -> np.ndarray:
        """Numbers, or positions among the classes; NaN where it is not known."""
        if y is None or (classes := self._state.classes) is None:
            return query.given.target(y)
        places, unknown = columns.positions(
            query.given.column(y, "y"), [*map(columns.label, classes)]
        )
        if unknown:
            raise ValueError(f"y holds {unknown[:10]}, but the classes in fit were {classes}.")
        return places

    @property
    def _model_of(self) -> ModelOf | None:
        """What makes a member's model, if predictions must come from it."""
        if not self._changes.structural:
            return None
        self._changes.check_whole()

        def model_of(member: Member) -> pm.Model:
            classes = member.regression.family.classes
            return self._cached(
                f"model of {member.name}", lambda _: with_mean(self._model(member), classes)
            )

        return model_of

    def _model(self, member: Member) -> pm.Model:
        fitted, changes = self._state, self._changes
        if fitted.frozen:
            return changes.apply(frozen_model(fitted))
        rows = fitted.rows or Observations.new(np.zeros((0, len(fitted.schema.names))), 0)
        first = member is fitted.members[0]
        return member.model(fitted.design, fitted.labels, rows, fitted.classes, changes, first)

    def _new_model(self) -> pm.Model:
        return self._model(self._state.members[0])

    def _tables(self) -> list[pd.DataFrame]:
        return [describe(super().model_)] if self._has_model else []

    def _member_groups(self, member: Member) -> dict[str, xr.Dataset]:
        groups = pointwise.row_groups(self._state, member, self._model_of)
        return {name: group.copy() for name, group in groups.items()}

    def _row_groups(self, fitted: Fitted[Findings]) -> dict[str, xr.Dataset]:
        return self._member_groups(fitted.members[0])

    def _mixture(self) -> Mixture:
        model_of = self._model_of
        return self._cached("mixture", lambda fitted: Mixture.of(fitted.for_new_rows, model_of))

    def _mean(self, query: Query) -> np.ndarray:
        if self._state.frozen:
            return self._interval(query, 0.5)["mean"].to_numpy()
        return self._mixture().mean(query.rows)

    def _predicted(self, query: Query) -> np.ndarray:
        mean = self._mean(query)
        return mean if self._state.classes is None else self.classes_[mean.argmax(axis=1)]

    def _draws(self, query: Query) -> xr.Dataset:
        mixture, classes = self._mixture(), self._state.classes
        names = pointwise.shuffled(mixture.names[None], mixture)[0]
        width = 8 * len(classes) + self.classes_.itemsize if classes else 16
        memory.check_draws(len(query.rows), len(names) * width)

        def labelled(expected: np.ndarray, outcome: np.ndarray) -> list[np.ndarray]:
            outcome = self.classes_[outcome.astype(int)] if classes else outcome
            return [pointwise.shuffled(values, mixture) for values in (expected, outcome)]

        chunks = starmap(labelled, mixture.chunks(query.rows, self._state.seed))
        expected, outcome = (x.swapaxes(0, 1) for x in memory.joined(chunks, len(query.rows)))
        coords, dims = self._coords(query), ("draw", "sample", "class")
        variables = {"expected": (dims[: expected.ndim], expected), "outcome": (dims[:2], outcome)}
        return xr.Dataset(
            variables, coords | {"draw": np.arange(len(names)), "member": ("draw", names)}
        )

    def _interval(self, query: Query, prob: float) -> xr.Dataset:
        fitted, prob, parts = self._state.for_new_rows, validation.probability("prob", prob), []
        ends, classes = [(1 - prob) / 2, (1 + prob) / 2], fitted.classes is not None
        if frozen := fitted.frozen:
            for rows in query.rows.chunks(256):
                found = frozen.interval(fitted.design.batch(rows), prob, classes)
                parts.append(np.dstack([1 - found[[0, 2, 1]], found]) if classes else found)
        else:
            method: Any = "inverted_cdf" if fitted.family.counts and not classes else "linear"
            seed = None if classes else fitted.seed
            for expected, outcome in self._mixture().chunks(query.rows, seed):
                found = np.quantile(expected if classes else outcome, ends, axis=1, method=method)
                parts.append(np.r_[expected.mean(axis=1)[None], found])
        named = zip(("mean", "lower", "upper"), np.concatenate(parts, axis=1), strict=True)
        variables = {name: (("sample", "class")[: x.ndim], x) for name, x in named}
        return xr.Dataset(variables, self._coords(query), {"prob": prob})

    def _coords(self, query: Query) -> dict[str, Any]:
        return query.given.coords | (
            {} if self._state.classes is None else {"class": self.classes_}
        )

    def _model_data(self, query: Query, member: int) -> dict[str, np.ndarray]:
        fitted = self._state.for_new_rows
        fitted.check_not_frozen("model_data")
        regression = fitted.members[member].regression
        batch = fitted.design.batch(query.rows, regression.columns)
        return model_data(regression, batch, len(fitted.design.terms.block))

    def _simulate(self, query: Query | None, random_state: Any) -> xr.DataTree:
        fitted, seed = self._state, int(self._generator(random_state).integers(2**62))
        fitted = fitted if query is None else fitted.for_new_rows
        first, sizes = fitted.members[0], fitted.idata["posterior"].sizes
        mixture = Mixture.of(fitted, self._model_of, sizes["chain"] * sizes["draw"])
        if query is None:
            return xr.DataTree.from_dict(pointwise.replicated(fitted, mixture, first, seed))
        memory.check_draws(len(query.rows), 8 * len(mixture.names))
        chunks = ([pointwise.shuffled(x, mixture)] for _, x in mixture.chunks(query.rows, seed))
        (outcome,) = memory.joined(chunks, len(query.rows))
        rows = replace(query.rows, label=query.given.coords["sample"])
        return xr.DataTree.from_dict(
            {"posterior_predictive": pointwise.by_draw(fitted, first, outcome, rows)}
        )

    def _score(self, query: Query, y: Any, sample_weight: Any) -> float:
        from sklearn.metrics import accuracy_score, r2_score

        target, mean = self._target(query, y), self._mean(query)
        known, weights = (
            ~np.isnan(target),
            paired(sample_weight, query.given.given, "sample_weight"),
        )
        weights = None if weights is None else np.asarray(weights)[known]
        if mean.ndim == 1:
            return float(r2_score(target[known], mean[known], sample_weight=weights))
        return float(accuracy_score(target[known], mean[known].argmax(1), sample_weight=weights))

    def _predictions(self, query: Query, y: Any, prob: float) -> Predictions:
        """Of the rows whose target is known."""
        target, fitted = self._target(query, y), self._state
        if not (known := np.flatnonzero(~np.isnan(target))).size:
            raise ValueError("No row has a target, so there is nothing to validate. Pass y.")
        chunks = self._mixture().chunks(query.rows[known], None if fitted.classes else fitted.seed)
        return Predictions.of(known, target[known], chunks, validation.probability("prob", prob))

    def _validate(self, query: Query, y: Any, site: Any, group: Any, prob: float) -> Validation:
        found, rng = self._predictions(query, y, prob), self._generator()
        if group is not None:
            group = columns.encode(query.given.column(group, "group"), "The group")[0][found.rows]
        names = pd.Series(np.broadcast_to(site, len(query.rows))[found.rows], name=self._role)
        return validate_sites(found, names, group, self._state.classes, prob, rng)

    def _stored[T](self, name: str, kind: type[T], make: Callable[..., T]) -> T:
        """A result that needs the rows: from the file, or else made once."""

        def find(fitted: Fitted[Findings]) -> T:
            if name in fitted.stored:
                return storage.unpack(kind, fitted.stored[name])
            return make(fitted, self._model_of)

        return self._cached(name, find)

    def _effects(self) -> Effects:
        return self._stored("effects", Effects, effects.effects)

    def _profiles(self) -> Profiles:
        return self._stored("profiles", Profiles, effects.profiles)

    def _drawn(self) -> withholding.Drawn | None:
        return None if self._state.frozen else (self._effects(), self._profiles())

    def _without_rows(self) -> tuple[Fitted[Findings], Any, withholding.Drawn | None]:
        """The fit, its checks and its effects, as a report or a file without rows holds them."""
        fitted, drawn = self._state, self._drawn()
        if not fitted.rounded:
            fitted, drawn = exact_fits.rounded(fitted, drawn)
        fitted = withholding.without_rows(fitted)
        withheld = fitted.facts.withheld
        return (
            replace(fitted, findings=self._shareable_findings(withheld)),
            withholding.blanked(self._site_checks(), withheld),
            withholding.unlinked(drawn),
        )

    def _contents(self, data: bool) -> Contents:
        fitted, checks, drawn = self._state, self._site_checks(), self._drawn()
        if not data:
            fitted, checks, drawn = self._without_rows()
        elif not pointwise.has_rows(fitted):
            fitted.training_rows("data=True")
        if not (data or self._state.rounded):
            warnings.warn(
                "This fit is from an earlier release. Its new file holds nothing per row, but "
                "keeps what its predictions need, such as knots of curves that are single rows' "
                "values. To leave those out too, fit again.",
                stacklevel=5,
            )
        results = dict(zip(("effects", "profiles"), drawn or (), strict=False))
        return saving.contents(fitted, results | {"checks": checks})

    @classmethod
    def _fitted_from(cls, saved: storage.Saved) -> Fitted[Findings]:
        return saving.fitted_from(saved, cls._findings)

    @classmethod
    def _parameters_from(cls, saved: storage.Saved) -> dict[str, Any]:
        parameters = super()._parameters_from(saved)
        if isinstance(pairs := parameters.get("interactions"), list):
            parameters["interactions"] = [x if isinstance(x, str) else tuple(x) for x in pairs]
        return parameters
