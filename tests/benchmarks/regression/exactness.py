"""The variational fit of the model with all predictors, and its check, against NUTS."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit

import bayes_transfer as bt
from tests.regression.simulations import CLASSES, OUTCOMES, sites


def by_site(outcome, count, rows, spread=0.0):
    return outcome, *sites(outcome, count=count, rows=rows, spread=spread)[:3], None


def repeated(outcome, each, people, spread):
    rng, person = np.random.default_rng(0), np.arange(each * people) // each
    X = pd.DataFrame({"arm": 1.0 * (person % 8 < 4), "x": rng.normal(size=len(person))})
    eta = X.sum(axis=1).to_numpy() / 2 + rng.normal(0, spread, people)[person]
    return outcome, X, OUTCOMES[outcome][1](rng, eta), person % 4, person


def rare(rows, risk):
    rng, site = np.random.default_rng(0), np.arange(rows) % 6
    X = pd.DataFrame({"arm": rng.integers(2, size=rows), "x": rng.normal(size=rows)})
    eta = np.log(risk) + X.sum(axis=1) / 2 + rng.normal(0, 0.4, 6)[site]
    return "bernoulli", X, rng.random(rows) < expit(eta), site, None


STUDIES = {
    **{outcome: partial(by_site, outcome, 6, 50, 0.2) for outcome in OUTCOMES},
    **{
        f"{x}, 60 sites of 5": partial(by_site, x, 60, 5)
        for x in ("normal", "bernoulli", "poisson")
    },
    "normal, 3 sites of 12": partial(by_site, "normal", 3, 12),
    "normal pairs": partial(repeated, "normal", 2, 150, 1),
    "binary pairs": partial(repeated, "bernoulli", 2, 200, 1.5),
    "1% events": partial(rare, 800, 0.01),
    "3% events": partial(rare, 1200, 0.03),
}


class FirstMember:
    """Leaves out the members that only predict, which NUTS would sample too."""

    def _candidates(self, prepared, rng):
        (name, _, fit), *_ = (found := super()._candidates(prepared, rng))[0]
        return [(name, 1.0, fit)], found[1]


def moments(study, inference, draws):
    """Of each effect and each spread, with the outcome of the check."""
    outcome, X, y, site, group = study
    kind = bt.InvariantClassifier if outcome in CLASSES else bt.InvariantRegressor
    fit = type("First", (FirstMember, kind), {})(
        family=OUTCOMES[outcome][0],
        inference=inference,
        draws=draws,
        progressbar=False,
        random_state=0,
    )
    drawn = fit.fit(X, y, site, group=group).members_[0].posterior
    names = ["slope", *sorted(name for name in drawn if name.endswith("_spread"))]
    values = [drawn[name].to_numpy().reshape(4 * draws, -1) for name in names]
    # A spread's own standard deviation is too noisy to compare, since its upper tail is long.
    values = np.hstack([values[0], *map(np.sqrt, values[1:])])
    return values.mean(axis=0), values.std(axis=0), drawn.attrs.get("approximation")


def exactness(draws: int = 2000, only: str = ""):
    """For each study, the check's outcome and the worst errors of the slopes and the spreads."""
    warnings.simplefilter("ignore")
    for name in only.split(";") if only else STUDIES:
        (mean, deviation, check), (exact, width, _) = (
            moments(STUDIES[name](), inference, n)
            for inference, n in (("variational", 1000), ("nuts", draws))
        )
        shift, ratio = np.abs(mean - exact) / width, np.abs(deviation / width - 1)
        print(
            f"{name:28} {check:7} mean {shift.max():.2f}  deviation {ratio.max():.2f}", flush=True
        )
