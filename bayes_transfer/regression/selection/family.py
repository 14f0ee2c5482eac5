"""The family, the weights of the rows and their variance: each is judged by the mean that it gives.

A likelihood weighs rows by their variance. That is safe only as far as its mean function is right,
so each is compared with least squares, in which all rows count alike.
"""

from dataclasses import replace

import numpy as np

from bayes_transfer.data.tables.moments import within
from bayes_transfer.regression.design.disclosure import rounded, rounded_distance
from bayes_transfer.regression.design.observations import Observations, Table
from bayes_transfer.regression.model import families, noise
from bayes_transfer.regression.model.families import (
    Bernoulli,
    BetaBinomial,
    Binomial,
    Family,
    Gamma,
    HurdleGamma,
    NegativeBinomial,
    Normal,
    Poisson,
)
from bayes_transfer.regression.variational.approximation import ROUGH, Approximation, Problem

type Posed = tuple[Problem, Approximation]

# Each family with noise, and the one without it, which the first must beat by `_GAIN` in log score.
PLAINER: dict[type[Family], type[Family]] = {NegativeBinomial: Poisson, BetaBinomial: Binomial}
_GAIN = 2.0
# A ratio of variances below this would widen an interval by under a tenth.
_LEAST_RATIO = 1.2


def first_family(name: str, rows: Observations, table: Table) -> type[Family]:
    """The family that the user names or, for ``"auto"``, the plainest that suits the target."""
    classes, y = table.classes, rows.target
    allowed = families.FOR_CLASSES if classes else families.FOR_NUMBERS
    if table.has("trials"):
        allowed, name = families.FOR_TRIALS, "beta_binomial" if name == "auto" else name
    elif name == "auto" and classes:
        several = "ordinal" if table.ordered else "categorical"
        name = "bernoulli" if len(classes) == 2 else several
    elif name == "auto" and table.exposed:
        if y.min() < 0:
            raise ValueError("`exposure` is for counts and amounts, but the target is negative.")
        return NegativeBinomial if Poisson.accepts(y).all() else for_amounts(y)
    elif name == "auto":
        return Bernoulli if Bernoulli.accepts(y).all() else Normal
    if not isinstance(name, str) or name not in allowed:
        hint = " Successes need `trials`." * (name in list(families.FOR_TRIALS))
        raise ValueError(f"family must be 'auto' or one of {list(allowed)}; got {name!r}.{hint}")
    kind = allowed[name]
    if not (inside := kind.accepts(y)).all():
        row = inside.argmin()
        value = classes[int(y[row])] if classes else float(y[row])
        suitable = [key for key, other in allowed.items() if other.accepts(y).all()]
        raise ValueError(
            f"family={name!r} takes {kind.support}, but the target is {value!r} in row "
            f"{rows.label[row]}. Correct it"
            + f", or use family='auto' or one of {suitable}" * bool(suitable)
            + "."
        )
    if table.exposed and kind.link != "log" and not kind.trials:
        raise ValueError(
            f"`exposure` multiplies a rate, which family={name!r} does not have. Leave it out, or "
            "use a family for counts or amounts."
        )
    return kind


def with_family(problem: Problem, kind: type[Family]) -> Problem:
    rows = problem.rows
    return replace(problem, family=kind.of(rows.target, rows.exposure, problem.family.classes))


def plainest(problem: Problem, fit: Approximation) -> Posed:
    """Leave out the noise of counts or proportions, unless it earns its place."""
    if kind := PLAINER.get(type(problem.family)):
        plainer = with_family(replace(problem, rows=fit.batch.rows), kind).fit(tolerance=ROUGH)
        if plainer.log_score() > fit.log_score() - _GAIN:
            return with_family(problem, kind), plainer
    return problem, fit


def weigh_rows(problem: Problem) -> Posed:
    """Fit the fullest model of the normal family's noise that leaves its effects in place."""
    fit = (problem := replace(problem, weights="rows")).fit()
    if not isinstance(problem.family, Normal):
        return problem, fit
    by_site = may_weigh_sites(fit)
    if by_site and fit.regression.noise_index.any() and not agrees_with_least_squares(fit):
        fit = (problem := replace(problem, weights="sites")).fit()
    if not (by_site and agrees_with_least_squares(fit)):
        fit = (problem := replace(problem, weights="equal")).fit()
    return problem, fit


def may_weigh_sites(fit: Approximation) -> bool:
    """Whether the differences in sites' noise are more than a few large residuals."""
    if not isinstance(fit.regression.family, Normal):
        return True
    residuals = fit.batch.rows.target - fit.expansion.local.linear[0]
    relative = residuals * np.exp(-fit.regression.trend(fit.batch.x))
    return noise.may_differ_by_site(relative, fit.batch.rows.site)


def agrees_with_least_squares(fit: Approximation) -> bool:
    """Whether counting all rows alike would leave each effect where the fit has it.

    The change is the slope of the residuals on the term, within sites. Under an identity link it
    must be within one of the fit's standard deviations. A log link is not to be had without its
    weights, so there it is allowed two of its own standard errors, as in Hausman's test.
    """
    family, rows, straight = fit.regression.family, fit.batch.rows, fit.regression.n_straight
    local = fit.expansion.local
    influence = influence_on_slopes(fit, np.ones(len(rows)), np.arange(1, straight))
    identity = family.link == "identity"
    residuals = rows.target - (local.linear[0] if identity else family.mean(local))
    residuals = within(residuals, rows.site)
    if identity:
        limit = np.linalg.norm(fit.conditional.root[0][:, 1:straight], axis=0)
    else:
        limit = 2 * np.linalg.norm(influence * residuals[:, None], axis=0)
    change = np.abs(residuals @ influence)
    return fit.settled and bool((change <= limit + 1e-9 * family.scale).all())


def with_errors(
    problem: Problem, fit: Approximation, columns: np.ndarray, given: np.ndarray, share: float = 1
) -> Posed:
    """Add an error term for each column whose slope varies more than the likelihood says.

    Its variance is what the sandwich estimate adds to the ``given`` errors (first columns x error),
    which ``fit`` lacks and which are added too. The fit is to this ``share`` of the rows.
    """
    expansion, terms = fit.expansion, problem.design.terms
    score, information = expansion.gradient[:, 0], expansion.information[:, 0, 0]
    leverage = (expansion.covariance[:, 0, 0] * information).clip(0, 0.5)
    influence, errors = influence_on_slopes(fit, information, columns), []
    covariance = influence.T * information @ influence
    sandwich = score**2 / (1 - leverage) @ influence**2
    given = np.pad(given, [(0, columns.max() + 1 - len(given)), (0, 0)])
    stated = covariance.diagonal() + (given[columns] ** 2).sum(axis=1) + 1e-300
    # An error moves correlated slopes as noise would, and so may serve for several of them.
    while problem.family.quasi and (ratios := sandwich / stated).max() > _LEAST_RATIO:
        j = ratios.argmax()
        direction = rounded(covariance[j] / covariance[j, j], 1 / 256)
        errors.append(direction * rounded_distance(np.sqrt(sandwich[j] - stated[j])))
        stated = np.maximum(stated + errors[-1] ** 2, sandwich * (np.arange(len(stated)) == j))
    if not errors and not given.size:
        return problem, fit
    weights = np.zeros((len(given), len(errors)))
    weights[columns] = np.transpose(errors) * np.sqrt(share)
    terms = replace(terms, errors=np.c_[given, weights])
    problem = replace(problem, design=replace(problem.design, terms=terms))
    return problem, problem.fit()


def for_amounts(y: np.ndarray) -> type[Family]:
    return Gamma if y.min() > 0 else HurdleGamma


def influence_on_slopes(fit: Approximation, weights: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Row x term: how a row's weighted residual moves each slope within sites."""
    x = within(fit.batch.x[:, columns], fit.batch.rows.site, weights)
    gram = x.T * (weights / weights.sum()) @ x
    values, vectors = np.linalg.eigh(gram)
    inverse = vectors * ((values > 1e-8) / np.maximum(values, 1e-8)) @ vectors.T
    return x @ (inverse * (gram.diagonal() > 1e-8)) / weights.sum()
