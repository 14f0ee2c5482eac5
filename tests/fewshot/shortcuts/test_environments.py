"""The few-shot classifier with ``environment=``."""

from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats
from typer.testing import CliRunner

import bayes_transfer as bt
from bayes_transfer.cli import app
from bayes_transfer.fewshot.centres.embedding import Embedding
from bayes_transfer.fewshot.centres.support import Support
from bayes_transfer.fewshot.model.builder import Environments, environment_term
from bayes_transfer.fewshot.model.hyperpriors import shipped_cues, shipped_priors
from bayes_transfer.fewshot.shortcuts import evidence
from bayes_transfer.fewshot.shortcuts.adjustment import Adjustment
from bayes_transfer.fewshot.shortcuts.discovery import discount_shortcuts
from bayes_transfer.fewshot.shortcuts.evidence import log_bayes_factor
from bayes_transfer.fewshot.shortcuts.search import find_drifts
from tests.fewshot.shortcuts.worlds import World, tied
from tests.samples import picture

FIXTURES = Path(__file__).parents[1] / "fixtures"


def quick(**options):
    return bt.FewShotClassifier(None, **{"inference": "map", "random_state": 0, **options})


def centres(X, y, environment, nuisance=None, filters=None):
    """What was found, and how well the plain and the discounted centre classify: no sampling."""
    plain = Support.fit(X, y, Embedding.fit(X, nuisance))
    found, support, _ = discount_shortcuts(X, plain, environment, filters)

    def accuracies(new, truth):
        scores = (s.discriminant.scores(plain.embedding(new)) for s in (plain, support))
        return np.array([np.mean(s.argmax(axis=1) == truth) for s in scores])

    return found, accuracies


@pytest.fixture(scope="module")
def case():
    world = World(separation=0.22)
    X, y, environment, look = world.labelled()
    cameras = np.array(["NA", "<b>"])[environment]
    fitted = quick(inference="nuts").fit(X, y, environment=cameras)
    return world, (X, y, cameras), look, fitted


def test_it_discounts_a_shortcut_and_says_which_examples_have_it(case):
    world, (X, y, cameras), look, fitted = case
    reversed_, usual = world.new(0.1), world.new(0.9)
    assert quick().fit(X, y).score(*reversed_) < 0.7
    assert min(fitted.score(*reversed_), fitted.score(*usual)) > 0.78
    found = fitted.shortcuts_.sel(shortcut=0)
    assert abs(np.corrcoef(found["presence"], look)[0, 1]) > 0.95 and found["probability"] > 0.8
    ties = np.abs(found["rate"].diff("class").squeeze())
    true = pd.Series(look).groupby([cameras, y]).mean().unstack().diff(axis=1)[1]
    np.testing.assert_allclose(ties, true[ties["environment"].values], atol=0.06)
    pull = fitted.idata_["posterior"]["pull"].mean(("chain", "draw")).squeeze()
    assert pull.sel(environment="NA") > pull.sel(environment="<b>")


def test_the_posterior_converges_and_its_predictions_are_calibrated(case):
    world, _, _, fitted = case
    summary = az.summary(fitted.idata_, var_names=["temperature", "pull"], round_to="none")
    assert summary["r_hat"].max() <= 1.01 and summary["ess_bulk"].min() >= 400
    X, y = world.new(0.5, 3000)
    interval = fitted.predict_interval(X)
    assert (interval["upper"] - interval["lower"]).mean() > 0.1
    assert interval["mean"].max("class").mean() == pytest.approx(fitted.score(X, y), abs=0.06)


def test_replicated_labels_follow_the_likelihood_of_the_pymc_model(case):
    idata = case[-1].idata_
    agree = idata["posterior_predictive"]["label"] == idata["observed_data"]["label"]
    likelihood = np.exp(idata["log_likelihood"]["label"])
    np.testing.assert_allclose(*(v.mean(("chain", "draw")) for v in (agree, likelihood)), atol=0.03)


def test_what_shortcuts_add_to_the_logits_is_bayess_rule():
    rng, environment = np.random.default_rng(0), np.arange(12) % 2
    term, pull = Environments(rng.normal(size=(2, 3)), rng.normal(size=(2, 3))), rng.random((2, 2))
    rows = {"membership": np.eye(2)[environment], "presence": rng.integers(0, 2, (12, 2)) * 1.0}
    expected = term.class_mix[environment]
    for i, k in np.ndindex(12, 2):
        rate = special.expit(
            term.ties[k].mean() + pull[i % 2, k] * (term.ties[k] - term.ties[k].mean())
        )
        expected[i] += stats.bernoulli.logpmf(rows["presence"][i, k], rate)
    with pm.Model() as model:
        ours = environment_term(term.data(rows)).eval({model["pull"]: pull}, mode="FAST_COMPILE")
    np.testing.assert_allclose(special.softmax(ours, axis=1), special.softmax(expected, axis=1))


def test_domains_that_change_every_class_in_its_own_way_cost_nothing():
    world = World(classes=5, separation=0.5)
    y, domain, _ = np.mgrid[:5, :4, :25].reshape(3, -1)
    looks, own = (0.45 * world.rng.normal(size=(*shape, 64)) for shape in ((4,), (5, 4)))
    X, seen = world.rows(y) + (looks[domain] + 1.2 * own[y, domain]) * world.spectrum, domain < 3
    found, accuracies = centres(X[seen], y[seen], domain[seen])
    plain, ours = accuracies(X[~seen], y[~seen])
    assert not len(found.probability) and ours >= plain - 0.01


def test_faint_styles_cost_under_half_a_point_at_five_examples_a_cell():
    y, domain, row = np.mgrid[:4, :4, :60].reshape(3, -1)
    seen, new, losses = (domain < 3) & (row < 5), domain == 3, []
    for seed in range(8):
        world = World(seed, classes=4, separation=0.6)
        looks, own = (world.rng.normal(size=(*shape, 64)) for shape in ((4,), (4, 4)))
        X = world.rows(y) + (0.4 * looks[domain] + 0.45 * own[y, domain]) * world.spectrum
        found, accuracies = centres(X[seen], y[seen], domain[seen])
        assert not np.isnan(found.probability).any()  # No interaction passes for a drift.
        losses.append(-np.diff(accuracies(X[new], y[new])))
    assert np.mean(losses) < 0.005


def test_the_bayes_factor_for_styles_is_that_of_simulated_mean_squares():
    rng = np.random.default_rng(0)
    without = rng.f(20, 60, 10**6)
    shares = [np.mean(abs(x - 1.5) < 0.02) for x in (without / rng.random(10**6), without)]
    assert log_bayes_factor(1.5, 20, 60) == pytest.approx(np.log(shares[0] / shares[1]), abs=0.05)


def test_adjusted_means_are_those_of_an_analysis_of_covariance():
    rng = np.random.default_rng(0)
    y = np.arange(6000) % 3
    covariates = rng.normal(size=(6000, 2)) + y[:, None]
    rows = rng.normal(size=(6000, 4)) + covariates @ rng.normal(size=(2, 4))
    adjustment = Adjustment(covariates, np.ones(2), np.ones(2))
    design = np.c_[np.eye(3)[y], covariates - covariates.mean(axis=0)]
    means = pd.DataFrame(adjustment.apply(rows, y)).groupby(y).mean()
    np.testing.assert_allclose(means, np.linalg.lstsq(design, rows)[0][:3], atol=1e-3)
    variances = np.linalg.inv(design.T @ design).diagonal()[:3]
    np.testing.assert_allclose(adjustment.effective_shots(y), 1 / variances, rtol=1e-3)


def test_the_bayes_factor_averages_one_where_ties_are_equal():
    rng = np.random.default_rng(0)
    y, environment, _ = np.mgrid[:2, :2, :15].reshape(3, -1)

    def log_factors(rates):
        traits = [tied(rng, y, np.array(rates)[environment]) for _ in range(2000)]
        return evidence.instability(np.transpose(traits) * 1.0, y, environment)

    assert np.exp(log_factors([0.8, 0.8])).mean() == pytest.approx(1, abs=0.35)
    assert np.median(log_factors([1.0, 0.6])) > 2


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({}, (0.9, 0.8)),
        ({"classes": 4}, (0.95, 0.7)),
        ({"width": 12, "loudness": 2}, (1, 0.8, 0.6)),
    ],
)
def test_it_recovers_most_of_what_a_shortcut_costs(options, rates):
    gained, cost = 0, 0
    for seed in range(4):
        world = World(seed, **{"separation": 0.3, **options})
        X, y, environment, _ = world.labelled(50, rates)
        plain, ours = centres(X, y, environment)[1](*world.new(0.1))
        truth = np.arange(1000) % (y.max() + 1)
        clean = centres(world.rows(y), y, environment)[1](world.rows(truth), truth)[0]
        gained, cost = gained + ours - plain, cost + clean - plain
    assert cost / 4 > 0.15 and gained > 0.6 * cost


@pytest.mark.parametrize("kind", ["plain", "wrong labels", "unrelated look", "look of a camera"])
def test_it_costs_little_without_a_shortcut(kind):
    scores = []
    for seed in range(10):
        world = World(seed, separation=0.5)
        (y, environment, _), truth = np.mgrid[:2, :2, :30].reshape(3, -1), np.arange(1000) % 2
        look = {"unrelated look": tied(world.rng, y, 0.5), "look of a camera": environment}.get(
            kind
        )
        X = world.rows(tied(world.rng, y, 0.92 if kind == "wrong labels" else 1), look)
        new = world.rows(truth) if look is None else world.new(0.5)[0]
        scores.append(centres(X, y, environment)[1](new, truth))
    plain, ours = np.mean(scores, axis=0)
    assert ours > plain - (0.03 if kind == "wrong labels" else 0.015)


def test_of_two_traits_the_stable_one_is_kept():
    """As in Colored MNIST: the colour fits the labels better than the shape does."""
    world = World(separation=1.0)
    y, environment, _ = np.mgrid[:2, :2, :1000].reshape(3, -1)
    X = world.rows(tied(world.rng, y, 0.75), tied(world.rng, y, np.array([0.9, 0.8])[environment]))
    found, accuracies = centres(X, y, environment)
    plain, ours = accuracies(world.rows(tied(world.rng, y, 0.75), tied(world.rng, y, 0.1)), y)
    assert len(found.probability) == 1 and plain < 0.3 and ours > 0.68
    assert accuracies(X, y)[1] > 0.68


def test_a_shortcut_that_comes_in_degrees_is_found_as_a_drift():
    world = World(separation=0.25)
    y, environment, _ = np.mgrid[:2, :2, :100].reshape(3, -1)

    def rows(strength):
        degree = strength * (y - 0.5) + world.rng.normal(0, 0.5, len(y))
        return world.rows(y) + degree[:, None] * world.looks[0]

    found, accuracies = centres(rows(np.array([2.0, 0.7])[environment]), y, environment)
    plain, ours = accuracies(rows(-1.5), y)
    assert len(found.probability) and plain < 0.5 and ours > 0.75


def test_a_camera_that_took_most_images_of_one_class_is_no_evidence():
    world = World(separation=0.3)
    y = np.arange(160) % 2
    camera = tied(world.rng, y, 0.9)
    plain, ours = centres(world.rows(y, camera), y, camera)[1](*world.new(0.1))
    assert ours > max(0.8, plain + 0.15)


def test_what_a_camera_dims_is_no_shortcut():
    world = World(classes=4, separation=0.6)
    y, camera, _ = np.mgrid[:4, :2, :60].reshape(3, -1)
    X = world.rows(y, camera) - camera[:, None] * world.means[y] * (np.arange(64) % 2)
    assert len(find_drifts(X, y, camera)[1])
    assert not len(centres(X, y, camera)[0].probability)


def test_a_shortcut_is_found_beside_the_look_of_a_camera():
    world = World()
    X, y, camera, _ = world.labelled(50)
    X += np.outer(camera, world.rng.normal(size=64) * world.spectrum)
    plain, ours = centres(X, y, camera)[1](*world.new(0.1))
    assert ours > plain + 0.08


def test_losing_all_signal_is_reported():
    world = World(separation=0.0)
    X, y, environment, _ = world.labelled(100)
    fading = world.rows(y) + np.outer((y - 0.5) * (1 - 0.7 * environment), world.looks[0])
    for rows in (X, fading):
        with pytest.warns(UserWarning, match="Nothing would be left"):
            assert centres(rows, y, environment)[1](rows, y).min() > 0.75


def test_order_names_and_units_change_nothing(case):
    world, (X, y, cameras), _, _ = case
    new, order = world.new(0.5, 50)[0], np.random.default_rng(0).permutation(len(y))
    first = quick().fit(X, y, environment=cameras).predict_proba(new)
    second = quick().fit(1e6 * X[order], 1 - y[order], environment=(cameras == "NA")[order])
    np.testing.assert_allclose(second.predict_proba(1e6 * new)[:, ::-1], first, atol=2e-3)


def test_partial_fit_equals_one_fit_and_survives_a_file(case, tmp_path):
    _, (X, y, cameras), _, _ = case
    first, rest = np.flatnonzero(cameras == "NA"), np.flatnonzero(cameras != "NA")
    with pytest.warns(UserWarning, match="All examples so far come from the environment 'NA'"):
        quick().partial_fit(X[first], y[first], environment=cameras[first]).save(tmp_path / "f.nc")
    model = bt.load(tmp_path / "f.nc")
    with pytest.raises(ValueError, match="earlier ones were given with `environment`"):
        model.partial_fit(X[rest], y[rest])
    model.partial_fit(X[rest], y[rest], environment=cameras[rest])
    whole = quick().fit(X, y, environment=cameras)
    np.testing.assert_allclose(model.predict_proba(X), whole.predict_proba(X), atol=2e-3)
    with pytest.raises(AttributeError, match="Only a fit with `environment`"):
        _ = whole.fit(X, y).shortcuts_


def test_a_saved_fit_predicts_and_reports_alike(case, tmp_path):
    _, (X, _, _), _, fitted = case
    fitted.save(tmp_path / "fit.nc")
    loaded = bt.load(tmp_path / "fit.nc")
    assert loaded.predict_interval(X).equals(fitted.predict_interval(X))
    assert loaded.shortcuts_.equals(fitted.shortcuts_)
    assert loaded.model_.coords["environment"] == ("<b>", "NA")
    loaded.report(tmp_path / "report.html")
    assert "&lt;b&gt;, NA" in (tmp_path / "report.html").read_text("utf-8")


def test_a_file_of_format_2_opens():
    loaded = bt.load(FIXTURES / "format-2-environments.nc")
    expected = np.load(FIXTURES / "format-2-environments.npz")
    np.testing.assert_allclose(loaded.predict_proba(expected["X"]), expected["proba"], atol=1e-5)
    assert loaded.shortcuts_.sizes["shortcut"] == 1


@pytest.mark.parametrize("shots", [1, 2, 4])
def test_tiny_and_degenerate_tasks_give_finite_scores(shots):
    X, y, environment, _ = World(classes=3).labelled(shots)
    for rows, places in [(X, environment), (X, np.arange(len(y))), (X[y * 2 * shots], environment)]:
        assert np.isfinite(centres(rows, y, places)[1](X, y)).all()
    assert not centres(X, y, environment)[0].presence.size or shots > 2


@pytest.mark.parametrize(
    ("environment", "options", "message"),
    [
        (["a"] * 8, {}, "at least two are needed"),
        ([0, 1] * 3, {}, "one label for each of the 8 samples"),
        ([0, 1, None, 1] * 2, {}, "missing for 2 sample.*number 2"),
        ("camera", {}, "'subfolders'"),
        ([0, 1] * 4, {"unlabelled": np.eye(64)}, "no `unlabelled`"),
    ],
)
def test_bad_environments_are_refused(environment, options, message):
    X, y, _, _ = World().labelled(2)
    with pytest.raises(ValueError, match=message):
        quick().fit(X, y, environment=environment, **options)


def test_classes_that_share_no_environment_are_reported():
    X, y, _, _ = World().labelled(2)
    with pytest.warns(UserWarning, match="Each class comes from a single environment"):
        quick().fit(X, y, environment=y)


def test_the_cues_reveal_a_frame_on_real_photos(flowers, resnet18):
    from PIL import Image, ImageOps

    photos = [Image.open(path) for path in sorted(flowers.glob("labelled/*/*"))[::2]]
    squares = [ImageOps.fit(photo, (200, 200)) for photo in photos]
    framed = [ImageOps.expand(square, 25, "orange") for square in squares]
    X = bt.extract_features(squares + framed, "resnet18").values
    rows = Embedding.fit(X, shipped_priors("resnet18").nuisance)(X)

    def prominence(values):
        plain, framed = np.split(values, 2)
        return np.square((framed - plain).mean(axis=0)).sum() / plain.var(axis=0).sum()

    assert prominence(rows @ shipped_cues("resnet18")) > 4 * prominence(rows)


def test_the_command_reads_environments_from_subfolders(resnet18, tmp_path):
    for c, e, i in np.ndindex(2, 2, 2):
        folder = tmp_path / "labelled" / "ab"[c] / f"camera {e}"
        folder.mkdir(parents=True, exist_ok=True)
        picture([c, e, i]).save(folder / f"{i}.png")
    labelled, out, saved = (str(tmp_path / name) for name in ("labelled", "out.csv", "fit.nc"))
    arguments = ["classify", labelled, labelled, "--out", out, "--environments", "--save", saved]
    result = CliRunner().invoke(app, [*arguments, "--inference", "laplace"])
    assert "Found 0 shortcut(s) in 2 environments." in result.output
    assert bt.load(saved).shortcuts_["environment"].values.tolist() == ["camera 0", "camera 1"]
    picture().save(tmp_path / "labelled" / "a" / "loose.png")
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 1 and "a/loose.png" in result.output
