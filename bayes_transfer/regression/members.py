"""The members of a stack: each is a regression, its posterior and its weight in predictions."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from bayes_transfer.inference import convergence
from bayes_transfer.inference.changes import Changes
from bayes_transfer.inference.deferred import pm
from bayes_transfer.inference.options import Options
from bayes_transfer.inference.sampling import check_of, infer
from bayes_transfer.regression.design.matrix import Design
from bayes_transfer.regression.design.observations import Observations
from bayes_transfer.regression.model import builder
from bayes_transfer.regression.model.builder import Centring
from bayes_transfer.regression.model.families.base import NUMPY
from bayes_transfer.regression.model.specification import Labels, Regression
from bayes_transfer.regression.variational import reduced
from bayes_transfer.regression.variational.approximation import Approximation, Problem
from bayes_transfer.regression.variational.priors import with_priors

NEEDS = ("expected", "y", "terms", "row_site")
# In prior widths.
_FAR = 3.0
_REDUCED = {"hmc": reduced.hmc, "laplace": reduced.laplace, "map": reduced.point}


@dataclass(frozen=True)
class Member:
    """``held_out`` is how the common coefficients would move without each site."""

    name: str
    weight: float
    regression: Regression
    centring: Centring
    held_out: np.ndarray
    idata: xr.DataTree

    def model(self, design: Design, labels: Labels, rows: Observations, classes: Any) -> pm.Model:
        """The default model, on ``rows`` in the user's order."""
        regression, rows = self.regression, rows[np.argsort(rows.position)]
        coords = builder.coordinates(regression, design.terms, labels)
        coords |= {"class": classes} if classes else {}
        coords |= {"group": range(regression.groups)} if regression.groups else {}
        batch = design.batch(rows, regression.columns)
        data = builder.model_data(regression, batch, len(design.terms.block))
        return builder.build_model(regression, self.centring, data, coords, labels.role)

    def coefficients(self, draws: dict[str, np.ndarray], sites: Any = slice(None)) -> np.ndarray:
        """Site x draw x coefficient, from draws of the free variables."""
        count = len(self.held_out) - 1
        common, departures = builder.site_coefficients(
            self.regression, self.centring, draws, count, NUMPY
        )
        return self.regression.hierarchy.by_site(common, departures[sites], sites)


@dataclass(frozen=True)
class Sampler:
    """Turns the approximate fits of one problem into members."""

    problem: Problem
    classes: Any
    options: Options
    changes: Changes
    rng: np.random.Generator

    def member(self, name: str, weight: float, fit: Approximation, first: bool) -> Member:
        """Only the ``first`` must have all the variables that ``priors`` names."""
        if not fit.settled:
            convergence.warn(
                f"The approximation of the likelihood did not settle for the model with {name}, so "
                "its intervals may be off. Name a simpler family, or pass inference='pymc'."
            )
        if first and fit.regression.family.classes:
            _check_separation(fit)
        member = unsampled(name, weight, fit)
        exact = self.options.inference == "pymc" or self.changes.structural
        changed = None if exact else with_priors(fit, self.changes.priors, first)
        if changed is None:
            return self._from_model(member, fit, first)
        mode = changed.conditional.marginal.mode(changed.conditional.positions[0])
        method = reduced.method_for(mode, self.options.inference)
        if method == "hmc" and _nearly_separated(changed):
            method = "laplace"
        member = replace(member, held_out=mode.without_each_site())
        idata = self._labelled(
            member, changed, _REDUCED[method](mode, self.options, self.rng), method
        )
        automatic = self.options.tune is None and self.options.target_accept is None
        failed = (check := check_of(idata)) and not check.passed and automatic
        if (
            check
            and failed
            and (check.needs_smaller_steps or check.chains * self.options.draws >= 4000)
        ):
            drawn = reduced.hmc(mode, self.options, self.rng, thin=2)
            check = check_of(idata := self._labelled(member, changed, drawn, method))
        if check and not check.passed:
            convergence.warn(check.advice())
        return replace(member, idata=idata)

    def _from_model(self, member: Member, fit: Approximation, first: bool) -> Member:
        """Sample the PyMC model itself, from the approximate mode."""
        problem, role = self.problem, self.problem.labels.role
        plain = member.model(problem.design, problem.labels, problem.rows, self.classes)
        plain = self.changes.apply(plain, NEEDS, () if first else self.changes.priors)
        start = reduced.point(fit.conditional, Options(draws=10), self.rng)
        start.departures[:, :, -1] = 0
        for name, values in self._labelled(member, fit, start, "map")["posterior"].items():
            if name in {v.name for v in plain.free_RVs} - {*self.changes.priors, "group_offset"}:
                _start_at(plain, name, values.to_numpy()[0, 0])
        derived = [f"{role}_{name}" for name in ("intercept", "slope", "noise")]
        omit = ("expected", *(() if self.changes.structural else derived))
        idata = infer(plain, replace(self.options, omit=omit), self.rng)
        kept = ["posterior", "sample_stats", *["log_likelihood"] * self.changes.structural]
        groups = {name: idata[name].to_dataset() for name in kept if name in idata.children}
        held_out = member.held_out * (not self.changes.structural)
        return replace(member, held_out=held_out, idata=xr.DataTree.from_dict(groups))

    def _labelled(
        self, member: Member, fit: Approximation, drawn: reduced.Draws, method: str
    ) -> xr.DataTree:
        """The draws as those of the PyMC model's free variables."""
        regression, labels, lead = member.regression, self.problem.labels, ("chain", "draw")
        hierarchy, variables, shape = regression.hierarchy, {}, drawn.common.shape[:2]
        for name, places, dims, link in builder.common_variables(regression):
            variables[name] = (*lead, *dims), builder.unlinked(drawn.common[..., places], link)
        for name, places in hierarchy.variables.items():
            dims = builder.hyperparameter_dims(name, labels.role)
            variables[name] = (*lead, *dims), np.exp(drawn.logs[..., places if dims else places[0]])
        common = drawn.common.reshape(shape[0] * shape[1], -1)
        departures = drawn.departures.reshape(len(common), *drawn.departures.shape[2:])
        if len(hierarchy.component):
            scale = np.exp(drawn.logs.reshape(len(common), -1) @ hierarchy.incidence[1].T)
            offsets = departures / member.centring.split(scale, len(labels.sites))[1]
            offsets = offsets.reshape(drawn.departures.shape).astype(np.float32)
            variables["offset"] = (*lead, labels.role, "component"), offsets
        coords = builder.coordinates(regression, self.problem.design.terms, labels)
        coords |= {dim: np.arange(size) for dim, size in zip(lead, shape, strict=True)}
        posterior = _dataset(variables, coords)
        posterior.attrs = {"inference_library": "bayes-transfer", "inference": method}
        groups = {"posterior": posterior}
        if drawn.statistics:
            groups["sample_stats"] = _dataset(
                {k: (lead, v) for k, v in drawn.statistics.items()}, coords
            )
            posterior.attrs |= convergence.check(xr.DataTree.from_dict(groups)).as_attrs()
        if (effects := fit.estimate.groups) is not None:
            spread = 0.0 if method == "map" else 1.0

            def moved(site: int) -> np.ndarray:
                own = hierarchy.by_site(common, departures[None, :, site], [site])[0]
                return own - fit.estimate.mean[site]

            spreads, offsets = effects.draw(moved, len(common), spread, self.rng)
            offsets = offsets.reshape(*shape, *offsets.shape[1 : 2 + (regression.outputs > 1)])
            posterior["group_spread"] = lead, spreads.reshape(shape)
            posterior["group_offset"] = (*lead, *builder.group_dims(regression)), offsets
            posterior.coords["group"] = np.arange(regression.groups)
        return xr.DataTree.from_dict(groups)


def unsampled(name: str, weight: float, fit: Approximation) -> Member:
    """A member whose posterior is yet to be drawn."""
    mode, hierarchy = fit.conditional, fit.regression.hierarchy
    reference = np.exp(mode.logs[0] @ hierarchy.incidence[1].T)
    learnt = mode.marginal.within.diagonal(0, 1, 2)[:-1] * reference**2
    centring = Centring(np.mean(learnt / (1 + learnt), axis=0).round(2), reference)
    return Member(name, weight, fit.regression, centring, mode.without_each_site(), xr.DataTree())


def flat_draws(posterior: xr.Dataset, count: int | None = None) -> dict[str, np.ndarray]:
    """Each variable with one leading axis: all draws, or so many evenly spaced ones."""
    total = posterior.sizes["chain"] * posterior.sizes["draw"]
    chosen = slice(None) if count is None else np.arange(count) * total // count
    return {
        str(name): values.to_numpy().reshape(total, *values.shape[2:])[chosen]
        for name, values in posterior.items()
    }


def _nearly_separated(fit: Approximation) -> bool:
    """Whether log odds are so steep that a shrinkage scale lies far in its prior's tail.

    The quadratic likelihood then understates the evidence against flat ones (Hauck and Donner,
    1977), and chains would leave the mode for them.
    """
    regression = fit.regression
    scales = np.isin(regression.hierarchy.name, ["slope_scale", "basis_scale"])
    steep = (fit.conditional.positions[0, scales] > _FAR).any()
    return bool(steep and regression.family.link == "logit" and not regression.family.noisy)


def _check_separation(fit: Approximation) -> None:
    chances, rows = fit.regression.family.mean(fit.expansion.local), fit.batch.rows
    if len(rows) > 10 * fit.regression.n_straight and (chances.argmax(1) == rows.target).all():
        warnings.warn(
            "The predictors separate the classes perfectly, so the size of the odds ratios comes "
            "largely from the prior. Check that no predictor was derived from the target.",
            stacklevel=6,
        )


def _start_at(plain: pm.Model, name: str, value: np.ndarray) -> None:
    """Unless the user has given the variable another shape or support."""
    from pytensor.compile.mode import Mode

    variable, evaluate = plain[name], Mode("py", "fast_compile")
    if tuple(variable.shape.eval(mode=evaluate)) != value.shape:
        return
    if np.isfinite(pm.logp(variable, value, warn_rvs=False).eval(mode=evaluate)).all():
        plain.set_initval(variable, value.astype(variable.dtype))


def _dataset(variables: dict[str, Any], coords: dict[str, Any]) -> xr.Dataset:
    used = {dim for dims, _ in variables.values() for dim in dims}
    return xr.Dataset(variables, {dim: coords[dim] for dim in coords if dim in used})


type ModelOf = Callable[[Member], pm.Model]
