"""Counts, differences and effects from predicted labels, beside ppi-python and the audit alone."""

import resource
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import typer
from sklearn.linear_model import LogisticRegression

import bayes_transfer as bt
from tests.benchmarks.episodes import scoring_features

app = typer.Typer()
WAYS, SHOTS, ROWS, AUDITED, PRECISION = 4, 5, 1000, 100, 0.9
UNEQUAL = [0.75, 0.15, 0.07, 0.03]
CONDITIONS = ("clean", "foreign", "rare", "night")


class Batch:
    """Photos by day and by night, drawn with replacement at shares that differ between the two.

    Under "foreign" a third are of the set's other classes, and under "rare" one class has 2%. Under
    "night" that half's features are blended with those of photos of the first class. The shares
    under "unequal" are `UNEQUAL`.
    """

    def __init__(self, sets, rng, condition):
        labels, later = sets[0].labels, sets[0].later
        names = rng.permutation(np.unique(labels))[: WAYS + 2]
        own = [rng.permutation(np.flatnonzero(labels == name)) for name in names]
        examples = np.concatenate(
            [(r if later is None else r[~later[r]])[:SHOTS] for r in own[:WAYS]]
        )
        pools = [r[SHOTS:] if later is None else r[later[r]] for r in own]
        pools[WAYS:] = [np.concatenate(pools[WAYS:])]
        shares = rng.dirichlet(10 * rng.dirichlet([3] * WAYS) + 1, 2)
        if condition == "rare":
            shares[:, 1] = 0
            shares = 0.98 * shares / shares.sum(axis=1, keepdims=True) + 0.02 * np.eye(WAYS)[1]
        if condition == "unequal":
            shares = np.tile(UNEQUAL, (2, 1))
        if condition == "foreign":
            shares = np.c_[2 / 3 * shares, [1 / 3] * 2]
        self.night, self.effect = rng.random(ROWS) < 0.5, shares[1] - shares[0]
        self.truth = (rng.random((ROWS, 1)) > shares.cumsum(axis=1)[1 * self.night]).sum(axis=1)
        rows, mixed = [rng.choice(pools[c]) for c in self.truth], rng.choice(pools[0], ROWS)
        blend = 0.42 * self.night[:, None] * (condition == "night")
        self.X = [(1 - blend) * data.X[rows] + blend * data.X[mixed] for data in sets]
        self.examples, self.y = [data.X[examples] for data in sets], np.arange(WAYS).repeat(SHOTS)
        self.indicators = np.eye(len(self.effect))[self.truth]

    def audit(self, rows):
        return pd.Series(self.truth).iloc[rows].to_dict()

    def source(self, name):
        """The predictions as probabilities, and the function from an audit to the fit."""
        frame = pd.DataFrame({"night": self.night})
        if name == "ours":
            clf = bt.FewShotClassifier("dinov2-small", progressbar=False, random_state=0)
            self.clf = clf.fit(self.examples[0], self.y)
            given = clf.predict_proba(self.X[0])
            return given, lambda audit: clf.predicted_labels(self.X[0], audit, frame)
        second = LogisticRegression(max_iter=1000).fit(self.examples[1], self.y)
        passed = given = second.predict_proba(self.X[1])
        if name == "labels":
            guess = given.argmax(axis=1)
            passed, given = pd.Categorical(guess, range(WAYS)), np.eye(WAYS)[guess]
        labels = bt.PredictedLabels(progressbar=False, random_state=0)
        return given, lambda audit: labels.fit(passed, audit, frame)


def scored(name, ends, truth):
    lower, upper = np.asarray(ends, float)
    held = (lower - 1e-9 <= truth) & (truth <= upper + 1e-9)
    return {f"{name} cover": held.mean(), f"{name} width": np.mean(upper - lower)}


def ours(batch, labels):
    """Widths are shares of the batch. A class that the audit missed has the interval 0 to 0."""
    classes, night = range(len(batch.effect)), batch.night
    drawn = labels.count_draws("night")["predictions"]["count"][0]
    drawn = drawn.reindex({"class": classes}, fill_value=0).to_numpy()
    total = np.quantile(drawn.sum(axis=1), [0.05, 0.95], axis=0, method="inverted_cdf") / ROWS
    change = np.quantile(drawn[:, 1] / night.sum() - drawn[:, 0] / (~night).sum(), [0.05, 0.95], 0)
    actual = batch.indicators[night].mean(axis=0) - batch.indicators[~night].mean(axis=0)
    effects = labels.effects().loc["night", ["lower", "upper"]].reindex(classes, fill_value=0)
    figures = scored("count", total, batch.indicators.mean(axis=0))
    return (
        figures | scored("difference", change, actual) | scored("effect", effects.T, batch.effect)
    )


def ppi(batch, given):
    from ppi_py import ppi_mean_ci, ppi_ols_ci

    truth, design, n = batch.indicators, np.c_[np.ones(ROWS), batch.night], AUDITED
    given, counts, effects = np.pad(given, [(0, 0), (0, truth.shape[1] - WAYS)]), [], []
    for y, p in zip(truth.T, given.T, strict=True):
        tuned = {"alpha": 0.1, "lam": None if p.any() else 0}
        counts.append(np.clip(np.ravel(ppi_mean_ci(y[:n], p[:n], p[n:], **tuned)), 0, 1))
        ends = ppi_ols_ci(design[:n], y[:n], p[:n], design[n:], p[n:], coord=1, **tuned)
        effects.append([end[1] for end in ends])
    counts = (np.transpose(counts) * (ROWS - n) + truth[:n].sum(axis=0)) / ROWS
    figures = scored("PPI count", counts, truth.mean(axis=0))
    return figures | scored("PPI effect", np.transpose(effects), batch.effect)


def acceptance(name, accepted, right):
    accepted = np.asarray(accepted)
    holds = not accepted.any() or right[accepted].mean() >= PRECISION
    return {f"{name} holds": holds, f"{name} share": accepted.mean()}


def image_sets(images, sets, source):
    """Each set's features for our classifier and for the second, if ``source`` needs both."""
    names = ("dinov2-small" if source == "ours" else "resnet18", "resnet18")
    return list(zip(*(scoring_features(images, name, sets) for name in names), strict=True))


def run(images, sets, batches, conditions, figures, seed, source="ours"):
    """Print the means of ``figures(batch)`` by condition, and the least coverage among the sets."""
    records = []
    for both in image_sets(images, sets, source):
        for condition in conditions:
            rng = np.random.default_rng([seed, len(condition), len(both[0].name)])
            for _ in range(batches):
                with warnings.catch_warnings(record=True, action="always") as caught:
                    found = figures(Batch(both, rng, condition))
                found["missed checks"] = sum(w.category is bt.ConvergenceWarning for w in caught)
                records.append({"set": both[0].name, "condition": condition, **found})
    table = pd.DataFrame(records).set_index(["condition", "set"]).astype(float)
    print(table.groupby("condition", sort=False).mean().T.round(3).to_string())
    by_set = table.filter(regex="^(?!PPI).*(cover|holds)").groupby(["condition", "set"]).mean()
    print(pd.DataFrame({"least": by_set.min().round(2), "where": by_set.idxmin()}).to_string())


@app.command()
def coverage(
    images: Path,
    source: str = "ours",
    sets: str = "flowers,vegetables,cartons,pacs",
    batches: int = 10,
    conditions: str = ",".join(CONDITIONS),
    seed: int = 0,
):
    """90% intervals after a random audit of 100 among 1,000 photos.

    The --source is "ours", or the "labels" or "probabilities" of a logistic regression on
    resnet18's features. A difference is the batch's own, and an effect is the population's.
    """

    def figures(batch):
        given, fit = batch.source(source)
        labels, right = fit(batch.audit(range(AUDITED))), given.argmax(axis=1) == batch.truth
        accepted = acceptance("accept", labels.accept(PRECISION), right)
        return {"accuracy": right.mean()} | ours(batch, labels) | ppi(batch, given) | accepted

    run(images, sets, batches, conditions.split(","), figures, seed, source)


@app.command()
def stratified(
    images: Path,
    source: str = "ours",
    sets: str = "flowers,vegetables,cartons,pacs",
    batches: int = 6,
    conditions: str = "unequal,night",
    seed: int = 0,
):
    """An audit from `audit_sheet`, and the width of its counts over a simple random one's."""

    def figures(batch):
        fit = batch.source(source)[1]
        plain = ours(batch, fit(batch.audit(range(AUDITED))))
        found = ours(batch, fit(batch.audit(fit(None).audit_sheet(AUDITED).index)))
        return found | {"random count width": plain["count width"]}

    run(images, sets, batches, conditions.split(","), figures, seed, source)


@app.command()
def accept(images: Path, sets: str = "flowers,vegetables,cartons,pacs", batches: int = 4):
    """The share of a batch that passes at a precision of 0.9, for each size of audit."""

    def figures(batch):
        right = batch.source("ours")[0].argmax(axis=1) == batch.truth
        return {
            name: value
            for n in (20, 50, 200)
            for name, value in acceptance(
                f"{n} audited:",
                batch.clf.accept(batch.X[0], PRECISION, batch.audit(range(n))),
                right,
            ).items()
        }

    run(images, sets, batches, ["clean", "foreign"], figures, 0)


@app.command()
def regression(complaints: Path, audited: int = 150, runs: int = 30):
    """A logistic regression with the label as a predictor, and with it as the outcome.

    The 500 complaints that experts labelled are the batch, and the regression on their labels is
    the reference. Each run audits some at random. Errors are in the reference's standard errors.
    """
    import statsmodels.formula.api as smf

    table = pd.read_csv(complaints).dropna(subset="countyWrong").reset_index(drop=True)
    truth, predicted = table.pop("countyWrong").astype(int), table.pop("pred_countyWrong")
    others = " + ".join(table.columns.drop(["SendOrNot", "prefecWrong"]))
    questions = {
        "predictor": (f"SendOrNot ~ label + {others}", "label"),
        "outcome": (f"label ~ SendOrNot + {others}", "SendOrNot"),
    }
    rng, records = np.random.default_rng(0), []

    def draw(formula, term, labels, rows=slice(None), size=400):
        with warnings.catch_warnings(action="ignore"):  # A rare covariate separates some rows.
            model = smf.logit(formula, table.assign(label=labels).iloc[rows])
            fit = model.fit(disp=0, method="bfgs", maxiter=200)
        return rng.normal(fit.params[term], fit.bse[term], size)

    for _ in range(runs):
        rows = rng.permutation(len(table))[:audited]
        labels = bt.PredictedLabels(progressbar=False, random_state=0)
        drawn = labels.fit(predicted, truth.iloc[rows], table).predict_draws().to_numpy()[::25]
        for role, question in questions.items():
            reference = draw(*question, truth, size=100_000)
            for method, draws in {
                "draws of the labels": np.ravel([draw(*question, each) for each in drawn]),
                "predicted labels": draw(*question, predicted),
                "audit alone": draw(*question, truth, rows),
            }.items():
                found = scored("90%", np.quantile(draws, [0.05, 0.95]), reference.mean())
                error = (draws.mean() - reference.mean()) / reference.std()
                records.append({"role": role, "method": method, "bias": error, **found})
    print(pd.DataFrame(records).groupby(["role", "method"]).mean().round(2).to_string())


@app.command()
def scale(groups: int = 100):
    """The seconds of a fit and its counts by group, and the peak memory. The first fit compiles."""
    rng = np.random.default_rng(0)
    for rows in (10_000, 10_000, 100_000):
        site, shares = rng.integers(groups, size=rows), rng.dirichlet([2] * 5, groups)
        truth = (rng.random((rows, 1)) > shares.cumsum(axis=1)[site]).sum(axis=1)
        predicted = np.where(rng.random(rows) < 0.8, truth, rng.integers(5, size=rows))
        frame, start = pd.DataFrame({"site": pd.Categorical(site)}), time.process_time()
        labels = bt.PredictedLabels(progressbar=False, random_state=0)
        found = labels.fit(predicted, dict(enumerate(truth[:500])), frame).count(by="site")
        held = scored("90%", [found["lower"], found["upper"]], pd.crosstab(site, truth).to_numpy())
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{rows:,} rows: {time.process_time() - start:.0f} s, {peak:.2f} GiB, {held}")


if __name__ == "__main__":
    app()
