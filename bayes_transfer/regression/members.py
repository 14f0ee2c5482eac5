"""The members of a stack: each is a regression, its posterior and its weight in predictions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from bayes_transfer.inference import convergence
from bayes_transfer.inference.changes import Changes
from bayes_transfer.inference.deferred import pm
from bayes_transfer.inference.mcmc.chains import AMPLE_DRAWS, Stalled
from bayes_transfer.inference.options import Guide, Options
from bayes_transfer.inference.sampling import check_of, infer
from bayes_transfer.regression.design.matrix import Design
from bayes_transfer.regression.design.observations import Observations
from bayes_transfer.regression.model import builder
from bayes_transfer.regression.model.builder import Centring
from bayes_transfer.regression.model.specification import Labels, Regression
from bayes_transfer.regression.variational import reduced
from bayes_transfer.regression.variational.approximation import Approximation, Problem, Total
from bayes_transfer.regression.variational.check import check
from bayes_transfer.regression.variational.marginal import Conditional
from bayes_transfer.regression.variational.priors import SOMETIMES, with_priors
from bayes_transfer.regression.variational.transport import transport
from bayes_transfer.runtime.notices import warn

# The variables that a changed model must keep, since predictions use them.
NEEDS = ("expected", "y", "terms", "row_site")
# A shrinkage scale this many prior widths above its median is a sign of separation.
_FAR = 3.0
_AT_MODE = {"laplace": reduced.laplace, "map": reduced.point}
_GUIDING_DRAWS = 2000
# Members after the first only predict, where noise dwarfs small errors: their tolerance is wider.
_SLACK = 4
# Their hyperparameters get chains only if those cost at most this share of the first's budget.
_SHARE = 0.005
# The values of ``inference`` that sample the PyMC model itself, and all of them.
EXACT = ("nuts", "hmc", "pymc")
METHODS = ("auto", "variational", *EXACT, *_AT_MODE)


@dataclass(frozen=True)
class Member:
    """``held_out`` is how the common coefficients would move without each site."""

    name: str
    weight: float
    regression: Regression
    centring: Centring
    held_out: np.ndarray
    idata: xr.DataTree

    def model(
        self, design: Design, labels: Labels, rows: Observations, changes: Changes, first: bool
    ) -> pm.Model:
        """Build the member's PyMC model with the user's ``changes``, on ``rows`` in their order.

        Only the ``first`` member must have all the variables that they name.
        """
        regression, rows = self.regression, rows[np.argsort(rows.position)]
        coords = builder.coordinates(regression, design.terms, labels)
        coords |= {"class": labels.classes} if labels.classes else {}
        coords |= {"group": range(regression.groups)} if regression.groups else {}
        batch = design.batch(rows, regression.columns)
        data = builder.model_data(regression, batch, len(design.terms.block))
        own = builder.term_priors(changes.priors, regression, design.terms, labels)
        model = builder.build_model(regression, self.centring, data, coords, labels.role, own)
        return changes.apply(model, NEEDS, [*own, *SOMETIMES] if first else changes.priors)

    def coefficients(self, draws: dict[str, np.ndarray]) -> np.ndarray:
        """Site x draw x coefficient, from draws of the free variables."""
        sites = len(self.held_out) - 1
        common, departures = builder.site_coefficients(self.regression, self.centring, draws, sites)
        return self.regression.hierarchy.by_site(common, departures)


@dataclass(frozen=True)
class Sampler:
    """Turns a fit into a member. Only the ``first`` must have all variables that priors name.

    A ``minor`` one has no chains for its hyperparameters, however cheap they would be.
    """

    problem: Problem
    options: Options
    changes: Changes
    rng: np.random.Generator
    first: bool = True
    minor: bool = False

    def member(self, name: str, weight: float, fit: Approximation) -> Member:
        if self.first and fit.regression.family.classes:
            _check_separation(fit)
        member, inference, changed = unsampled(name, weight, fit), self.options.inference, None
        if not self.changes.structural:
            changed = with_priors(fit, self.changes.priors, self._terms(member), self.first)
        if changed is None and inference == "variational":
            raise ValueError(
                "inference='variational' takes no model=, and only normal priors for coefficients. "
                "Leave `inference` at 'auto', which samples such a model by NUTS."
            )
        if changed is None or inference in EXACT:
            return self._from_model(member, changed or fit, self.options)
        mode = changed.conditional.marginal.mode(changed.conditional.positions[0])
        member = replace(member, held_out=mode.without_each_site())
        if inference in _AT_MODE:
            drawn = _AT_MODE[inference](mode, self.options, self.rng)
            return replace(member, idata=self._labelled(member, changed, drawn, inference))
        return self._checked(member, changed, mode)

    def _checked(self, member: Member, fit: Approximation, mode: Conditional) -> Member:
        """The variational posterior if it passes its check, and otherwise NUTS where possible."""
        options, slack = self.options, 1 if self.first else _SLACK
        positions, idata = self._variational(member, fit, mode)
        found = check(fit, positions, self.rng, slack)
        chains = check_of(idata)
        doubtful = not found.passed or _missed_with_ample_draws(idata)
        if doubtful and options.inference == "auto" and fit.total is None:
            with suppress(Stalled):
                exact = replace(options, inference="nuts", patient=False)
                member = self._from_model(member, fit, exact)
                member.idata["posterior"].attrs |= {"approximation": "missed"}
                return member
        if chains and not found.passed:
            # Chains can wander to where the quadratic likelihood is far too high. A Gaussian at the
            # mode cannot, so it takes their place if it is nearer to the exact posterior.
            drawn = reduced.laplace(mode, options, self.rng)
            other = check(fit, drawn.positions, self.rng, slack)
            if other.shift + other.width < found.shift + found.width:
                found = other
                chains = None
                idata = self._labelled(member, fit, drawn, "variational")
        idata["posterior"].attrs |= {"approximation": found.outcome}
        if not found.passed:
            convergence.warn(
                f"The variational fit of the model with {member.name} missed its check against the "
                f"exact density: a mean is off by {found.shift:.2g} standard deviations, and a "
                f"standard deviation by a factor of {np.exp(min(found.width, 100)):.3g}. It is "
                "kept, since " + _why_kept(options.inference, fit.total)
            )
        if chains and not chains.passed:
            convergence.warn(f"In the model with {member.name}: {chains.advice()}")
        return replace(member, idata=idata)

    def _variational(
        self, member: Member, fit: Approximation, mode: Conditional
    ) -> tuple[np.ndarray, xr.DataTree]:
        """The hyperparameters' positions, and all draws.

        Quick chains that miss their convergence check run again, with smaller steps.
        """
        options, share = self.options, 1 if self.first else _SHARE
        if self.minor or not reduced.needs_chains(mode, share) or _nearly_separated(fit):
            drawn = reduced.laplace(mode, options, self.rng)
            return drawn.positions, self._labelled(member, fit, drawn, "variational")
        automatic = options.tune is None and options.target_accept is None
        for attempt in range(len(reduced.ACCEPTANCE)):
            drawn = reduced.hmc(mode, options, self.rng, attempt)
            chains = check_of(idata := self._labelled(member, fit, drawn, "variational"))
            quick = drawn.statistics["n_steps"].mean() < reduced.MOST_STEPS / 2
            missed = (chains and chains.needs_smaller_steps) or _missed_with_ample_draws(idata)
            if not (automatic and missed and quick):
                break
        return drawn.positions, idata

    def _terms(self, member: Member) -> dict[str, builder.TermPrior]:
        terms, labels = self.problem.design.terms, self.problem.labels
        return builder.term_priors(self.changes.priors, member.regression, terms, labels)

    def _from_model(self, member: Member, fit: Approximation, options: Options) -> Member:
        """Sample the PyMC model itself, guided by the approximation."""
        problem, role = self.problem, self.problem.labels.role
        model = member.model(problem.design, problem.labels, problem.rows, self.changes, self.first)
        guide: Guide
        if self.changes:
            rough = reduced.laplace(fit.conditional, Options("laplace", _GUIDING_DRAWS), self.rng)
            labelled = self._labelled(member, fit, rough, "laplace")
            guide = flat_draws(labelled["posterior"].to_dataset())
        else:
            guide = transport(fit, member.centring)
        derived = [f"{role}_{name}" for name in ("intercept", "slope", "noise")]
        omit = ("expected", *(() if self.changes.structural else (*derived, "y")))
        idata = infer(model, replace(options, omit=omit, guide=guide), self.rng)
        if "offset" in idata["posterior"]:  # By far the largest variable.
            idata["posterior"]["offset"] = idata["posterior"]["offset"].astype(np.float32)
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
        coords = builder.coordinates(regression, self.problem.design.terms, labels)
        if hierarchy.root is not None:
            white = (drawn.common - hierarchy.mean) @ hierarchy.whitener.T
            variables["common_offset"] = (*lead, "coefficient"), white
        if own := self._terms(member).values():
            slopes = variables["slope"][1]
            variables |= {p.variable: (lead, slopes[..., p.position] / p.scale) for p in own}
            others = np.delete(np.arange(slopes.shape[2]), [p.position for p in own])
            if len(others):
                variables["other_slope"] = (*lead, "other_term"), slopes[..., others]
                coords["other_term"] = [coords["term"][i] for i in others.tolist()]
        logs = fit.regression.hierarchy.logs(drawn.positions)[0]
        for name, places in hierarchy.variables.items():
            dims = builder.hyperparameter_dims(name, labels.role)
            variables[name] = (*lead, *dims), np.exp(logs[..., places if dims else places[0]])
        common = drawn.common.reshape(shape[0] * shape[1], -1)
        departures = drawn.departures.reshape(len(common), *drawn.departures.shape[2:])
        if len(hierarchy.component):
            scale = np.exp(logs.reshape(len(common), -1) @ hierarchy.incidence[1].T)
            offsets = np.empty(departures.shape, np.float32)
            for part in (slice(i, i + 100) for i in range(0, len(common), 100)):
                factor = member.centring.split(scale[part], len(labels.sites))[1]
                offsets[part] = departures[part] / factor
            offsets = offsets.reshape(drawn.departures.shape)
            variables["offset"] = (*lead, labels.role, "component"), offsets
        coords |= {dim: range(size) for dim, size in zip(lead, shape, strict=True)}
        posterior = _dataset(variables, coords)
        posterior.attrs = {"inference_library": "bayes-transfer", "inference": method}
        groups = {"posterior": posterior}
        if drawn.statistics:
            statistics = {name: (lead, values) for name, values in drawn.statistics.items()}
            groups["sample_stats"] = _dataset(statistics, coords)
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


def _missed_with_ample_draws(idata: xr.DataTree) -> bool:
    chains = check_of(idata)
    return bool(chains and not chains.passed and idata["sample_stats"]["lp"].size >= AMPLE_DRAWS)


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
        warn(
            "The predictors separate the classes perfectly, so the size of the odds ratios comes "
            "largely from the prior. Check that no predictor was derived from the target."
        )


def _why_kept(inference: str, total: Total | None) -> str:
    if inference != "auto":
        return "inference='variational' was asked for. Leave that at 'auto' to go on to NUTS."
    if total is not None:
        return "the table is large. inference='nuts' reads all of it into memory, and is exact."
    return "NUTS could not follow this posterior. Fit with fewer predictors or tighter priors."


def _dataset(variables: Mapping[str, tuple], coords: Mapping[str, Sequence]) -> xr.Dataset:
    used = {dim for dims, _ in variables.values() for dim in dims}
    return xr.Dataset(variables, {dim: list(coords[dim]) for dim in coords if dim in used})
