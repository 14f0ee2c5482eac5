"""Priors learnt from earlier studies, beside quadrature, vague priors and pymc-extras."""

import importlib.util
import json
import runpy
import time
import warnings
import zipfile
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import typer
from scipy import special, stats

import bayes_transfer as bt
from bayes_transfer.inference.options import Options, Recipe
from bayes_transfer.inference.sampling import infer
from tests.priors.studies import references

app = typer.Typer()
learn = partial(bt.learn_prior, progressbar=False)
STATED = {"mean": pm.Normal.dist(0, 2), "spread": pm.HalfNormal.dist(1)}
STUDIES, LOCAL_ROWS, LOCAL_SAMPLES = 4, 20, 5


def show(rows, by):
    print(pd.DataFrame(rows).groupby(by, sort=False).mean().round(3).to_string(), flush=True)


def counted(function, *arguments, **options):
    """The result, and whether it warned of convergence."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*arguments, **options)
    return result, any(w.category is bt.ConvergenceWarning for w in caught)


@app.command()
def spondylitis(table: Path):
    """The next placebo arm's rate, from a CSV file of responders ``r`` out of ``n``."""
    trials, grid = pd.read_csv(table), np.linspace(-8, 6, 701)
    r, n, rate = trials["r"].to_numpy(), trials["n"].to_numpy(), special.expit(grid)

    def exact(name, log_likelihood, information):
        density = references.next_study(log_likelihood, stats.norm(0, 2), stats.halfnorm(), grid)
        weights = density / density.sum()
        fisher = weights @ np.gradient(np.log(density), grid) ** 2
        ends = references.quantiles(density, grid, [0.025, 0.975])
        mean = weights @ rate
        report(name, mean, np.sqrt(weights @ rate**2 - mean**2), ends, fisher / information)

    def report(name, mean, sd, ends, size):
        print(f"{name:40} {mean:.3f} {sd:.3f} {special.expit(ends).round(3)} ESS {size:.0f}")

    mean, sd = special.logit(r / n), np.sqrt(1 / r + 1 / (n - r))
    forms = {
        "counts": (references.binomial_likelihood(r, n, grid), trials.assign(events=r)),
        "estimates": (references.normal_likelihood(mean, sd), trials.assign(mean=mean, sd=sd)),
    }
    for name, (log_likelihood, studies) in forms.items():
        exact(f"{name}, quadrature", log_likelihood, sum(sd**-2) / n.sum())
        prior = learn(studies, ["log_odds"], vague=0, priors=STATED, random_state=0)
        draws = prior.sample(400_000)["log_odds"].to_numpy().ravel()
        rates, size = special.expit(draws), prior.summary()["ess_rows"].item()
        ends = np.quantile(draws, [0.025, 0.975])
        report(f"{name}, learn_prior", rates.mean(), rates.std(), ends, size)


@app.command()
def coverage(repeats: int = 210):
    """The probability that a next study lies in the 90% interval, given the true parameters."""
    rng = np.random.default_rng(0)
    cases = {
        "from its prior": (None, {"vague": 0, "priors": STATED}),
        "0.05": (0.05, {}),
        "2": (2.0, {}),
        "2, vague=0": (2.0, {"vague": 0}),
    }
    for name, (fixed, options) in cases.items():
        rows = []
        for count in np.repeat([3, 8, 20], repeats if fixed is None else repeats // 3):
            mean, spread = rng.normal(0, 2), fixed or abs(rng.normal())
            sd = rng.uniform(0.1, 0.4, count)
            table = pd.DataFrame({"mean": rng.normal(mean, np.hypot(spread, sd)), "sd": sd})
            prior, warned = counted(learn, table, ["effect"], random_state=rng, **options)
            ends = prior.summary().loc["effect", ["lower", "upper"]].to_numpy(float)
            covered = np.diff(stats.norm.cdf(ends, mean, spread)).item()
            rows.append(
                {"studies": count, "covered": covered, "width": np.ptp(ends), "warned": warned}
            )
        print(
            f"Spread {name}; standard errors",
            pd.DataFrame(rows).groupby("studies")["covered"].sem().round(3).tolist(),
        )
        show(rows, "studies")


def forms_of(events, n, rng):
    """The same binomial counts as a table, as estimates, and as exact fits under three priors."""
    cells, grid = np.array([events, n - events]) + 0.5, np.linspace(-60, 10, 7001)
    estimates = {"mean": np.log(cells[0] / cells[1]), "sd": np.sqrt((1 / cells).sum(axis=0))}
    forms = {
        "counts": pd.DataFrame({"events": events, "n": n}),
        "estimates": pd.DataFrame(estimates),
    }
    likelihoods = np.outer(events, grid) - n * np.logaddexp(0, grid)
    priors = {
        "N(0, 10)": stats.norm(0, 10),
        "N(0, 2.5)": stats.norm(0, 2.5),
        "uniform": stats.logistic,
    }
    for name, prior in priors.items():
        forms[f"fits, {name}"] = [
            references.fit_of(log_odds=references.quantiles(density, grid, rng.random(4000)))
            for density in special.softmax(likelihoods + prior.logpdf(grid), axis=1)
        ]
    return forms


@app.command()
def rare(repeats: int = 20):
    """`coverage` for studies of 100 patients, of which the median one expects so many events."""
    rng, rows = np.random.default_rng(0), []
    cases = [*product([0.5, 1, 2], [0.25, 1]), (1, 2)]
    for (expected, spread), count, _ in product(cases, [3, 8, 20], range(repeats)):
        mean = special.logit(expected / 100)
        events = rng.binomial(100, special.expit(rng.normal(mean, spread, count)))
        if not events.any():  # Such counts are refused.
            continue
        for form, studies in forms_of(events, 100, rng).items():
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                prior = learn(studies, ["log_odds"], random_state=rng)
            row = {"events": expected, "spread": spread, "studies": count, "form": form}
            row["unconverged"] = any(w.category is bt.ConvergenceWarning for w in caught)
            row["skewed"] = any("skewed" in str(w.message) for w in caught)
            for name, vague in {"vague=0": 0, "covered": prior._density.vague}.items():
                draws = replace(prior._density, vague=vague).sample(40_000, rng)
                lower, median, upper = np.quantile(draws, [0.05, 0.5, 0.95])
                row[name] = np.diff(stats.norm.cdf([lower, upper], mean, spread)).item()
            rows.append(row | {"error of the median": median - mean, "width": upper - lower})
    cells = pd.DataFrame(rows).groupby(["form", "events", "spread", "studies"])
    table = cells.mean().assign(se=cells["covered"].sem(), tables=cells.size())
    print(table.round(2).to_string())


@app.command()
def lines(repeats: int = 20):
    """Coverage for regressions on an uncentred predictor, whose level or slope differs by study."""
    rng, rows = np.random.default_rng(0), []
    for differs, spreads in {"level": (3, 0.005), "slope": (0.05, 0.6), "both": (1, 0.2)}.items():
        for count in np.repeat([3, 8], repeats):
            truths = rng.normal([10, 0.3], spreads, (count, 2))
            fits = [
                references.regression_fit(rng, *references.regression_rows(rng, 100, *truth))
                for truth in truths
            ]
            for vague in (0, 0.1):
                prior, warned = counted(learn, fits, ["b", "sigma"], vague=vague, random_state=rng)
                draws = prior.sample(20_000)["b"].to_numpy()[0] @ [[1, 0], [50, 1]]
                ends = stats.norm.cdf(np.quantile(draws, [0.05, 0.95], axis=0), [10, 0.3], spreads)
                level, slope = ends[1] - ends[0]
                case = {"differs": differs, "studies": count, "vague": vague}
                rows.append(case | {"level": level, "slope": slope, "warned": warned})
    show(rows, ["differs", "studies", "vague"])


@app.command()
def seconds():
    """CPU seconds for six studies, with compiling, by the number of elements."""
    rng = np.random.default_rng(0)
    for width in (1, 3, 10, 30, 64):
        truths = rng.normal(0, np.linspace(0, 3, width), (6, width))
        fits = [
            references.fit_of({"term": range(width)}, b=rng.normal(rng.normal(x), 1, (4000, width)))
            for x in truths
        ]
        start = time.process_time()
        _, warned = counted(learn, fits, ["b"], support={"b": "real"}, random_state=0)
        print(width, f"{time.process_time() - start:.0f} s", "warned" * warned, flush=True)


def regressions(archive):
    """Each model's predictors, outcome, and own priors of ``beta`` and ``sigma``."""
    stored = json.loads(zipfile.ZipFile(archive).read("posteriors.json"))
    data = {
        name.partition("-")[0]: {k: np.array(x, float) for k, x in case["data"].items()}
        for name, case in stored.items()
    }
    kid, pay, nes, blr = (data[name] for name in ("kidiq", "earnings", "nes2000", "sblrc"))

    def design(*columns):
        return np.column_stack([np.ones(len(columns[0])), *columns])

    def crossed(a, b):
        return design(a, b, a * b)

    ages = [nes["age_discrete"] == level for level in (2, 3, 4)]
    voters = design(
        nes["real_ideo"], nes["race_adj"], *ages, nes["educ1"], nes["gender"], nes["income"]
    )
    cauchy = partial(pm.HalfCauchy, beta=2.5)
    return {
        "kidiq": (crossed(kid["mom_hs"], kid["mom_iq"]), kid["kid_score"], pm.Flat, cauchy),
        "earnings": (
            crossed(pay["height"], pay["male"]),
            np.log(pay["earn"]),
            pm.Flat,
            pm.HalfFlat,
        ),
        "nes2000": (voters, nes["partyid7"], pm.Flat, pm.HalfFlat),
        "sblrc": (
            blr["X"],
            blr["y"],
            partial(pm.Normal, sigma=10),
            partial(pm.HalfNormal, sigma=10),
        ),
    }


def regression(variables, X, y):
    with pm.Model() as model:
        given = variables()
        mean = pm.Data("X", X) @ given["beta"]
        pm.Normal("outcome", mean, given["sigma"], observed=pm.Data("y", y))
    return model


def own_priors(beta, sigma, width):
    return {"beta": beta("beta", shape=width), "sigma": sigma("sigma")}


def fit(build, X, y, rng):
    return infer(Recipe(build, {"X": X, "y": y}), Options(progressbar=False), rng)


def losses(idata, X, y):
    beta, sigma = (
        np.concatenate(idata["posterior"][name].to_numpy()) for name in ("beta", "sigma")
    )
    mean = beta @ X.T
    density = special.logsumexp(stats.norm.logpdf(y, mean, sigma[:, None]), axis=0, b=1 / len(mean))
    squared_error = np.mean((y - mean.mean(axis=0)) ** 2)
    return {"log loss": -density.mean(), "log squared error": np.log(squared_error)}


def identified(X, rows, sizes, rng):
    """``rows`` in random parts of these sizes and a rest, in which flat priors are proper."""
    while True:
        parts = np.split(rng.permutation(rows), np.cumsum(sizes))
        if all(np.linalg.matrix_rank(X[part]) == X.shape[1] for part in parts[:-1]):
            return parts


@app.command()
def posteriordb(archive: Path, splits: int = 3):
    """Held-out losses in a small new study, where studies are alike and where they differ."""
    # It asks for an older PyMC, so it is installed without its dependencies, and one file is run.
    folder = Path(importlib.util.find_spec("pymc_extras").origin).parent
    prior_from_idata = runpy.run_path(folder / "utils" / "prior.py")["prior_from_idata"]
    rng = np.random.default_rng(0)
    for name, (X, outcome, *priors) in regressions(archive).items():
        vague, rows = partial(regression, partial(own_priors, *priors, X.shape[1])), []
        noise = np.std(outcome - X @ np.linalg.lstsq(X, outcome)[0])
        for differ in np.repeat([False, True], splits):
            sizes = [int(0.6 * len(X) / STUDIES)] * STUDIES
            *earlier, new = identified(X, np.arange(len(X)), sizes, rng)
            y = outcome.copy()
            for part in [*earlier, new] * int(differ):
                shift, tilt = rng.normal(0, [0.5 * noise, 0.25 * noise])
                y[part] += (shift * X[:, 0] / np.sqrt(np.mean(X[:, 0] ** 2)))[part]
                y[part] += tilt * stats.zscore(X[:, 1])[part]
            fits = [fit(vague, X[part], y[part], rng) for part in earlier]
            learnt = learn(fits, ["beta", "sigma"], random_state=rng)
            pooled = fit(vague, X[every := np.concatenate(earlier)], y[every], rng)
            log = pm.distributions.transforms.log
            peer = partial(prior_from_idata, pooled, var_names=["beta"], sigma=log)
            builds = {"vague": vague, "pooled": partial(regression, peer)}
            builds["learnt"] = partial(regression, learnt.variables)
            for _ in range(LOCAL_SAMPLES):
                local, rest = identified(X, new, [LOCAL_ROWS], rng)
                for method, build in builds.items():
                    idata, warned = counted(fit, build, X[local], y[local], rng)
                    case = {"model": name, "differ": differ, "prior": method, "warned": warned}
                    rows.append(case | losses(idata, X[rest], y[rest]))
        show(rows, ["model", "differ", "prior"])


if __name__ == "__main__":
    app()
