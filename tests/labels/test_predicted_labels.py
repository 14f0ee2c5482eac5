"""`PredictedLabels`, against closed forms, plain PyMC and a simulated truth."""

from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.formula.api as smf
from scipy import special, stats

import bayes_transfer as bt
from tests.labels.simulations import camera

pytestmark = pytest.mark.filterwarnings("error::bayes_transfer.ConvergenceWarning")


def fit(predictions, audit=None, covariates=None, **settings):
    labels = bt.PredictedLabels(**{"random_state": 0, "progressbar": False} | settings)
    return labels.fit(predictions, audit, covariates)


@pytest.fixture(scope="module")
def table():
    return camera(0)


@pytest.fixture(scope="module")
def labels(table):
    return fit(table["predicted"], table["audit"], table[["night"]])


def holds(found, truth):
    return np.asarray((found["lower"] <= truth) & (truth <= found["upper"]))


def test_intervals_cover_where_the_camera_misses_more_by_night():
    counts, effects, naive = [], [], []
    for seed in range(6):
        table = camera(seed)
        labels = fit(table["predicted"], table["audit"], table[["night"]])
        truth = pd.crosstab(table["night"], table["truth"]).to_numpy()
        counts.append(holds(labels.count(by="night"), truth))
        effects.append(labels.effects().loc[("night", "fox"), ["mean", "lower", "upper"]])
        naive.append(np.ptp((table["predicted"] == "fox").groupby(table["night"]).mean()))
    mean, lower, upper = np.array(effects, float).T
    assert np.mean(counts) >= 0.8 and np.mean((lower < 0.2) & (upper > 0.2)) >= 0.8
    assert abs(mean.mean() - 0.2) < 0.04 < abs(np.mean(naive) - 0.2)
    assert np.mean(upper - lower) < 0.85 * 3.29 * np.sqrt((0.16 + 0.24) / 100)  # The audit alone.


def test_all_results_summarise_the_same_draws(table, labels):
    drawn, checked = labels.predict_draws(), table["audit"].notna().to_numpy()
    assert (drawn.to_numpy()[:, checked] == table["truth"].to_numpy()[checked]).all()
    foxes, night = (drawn == "fox").to_numpy(), table["night"].to_numpy()
    counts = labels.count_draws("night")["predictions"]["count"].sel({"class": "fox"})[0]
    np.testing.assert_array_equal(counts.sel(group=True), foxes[:, night].sum(axis=1))
    total = labels.count().sel({"class": "fox"})
    assert float(total["mean"]) == pytest.approx(foxes.sum(axis=1).mean())
    np.testing.assert_allclose(labels.predict_proba()[:, 1], foxes.mean(axis=0), atol=0.07)
    difference = foxes[:, night].mean() - foxes[:, ~night].mean()
    assert labels.effects().loc[("night", "fox"), "mean"] == pytest.approx(difference, abs=0.003)


def test_the_model_that_the_user_sees_has_the_same_posterior_and_no_padding(labels):
    assert labels.idata_["log_likelihood"].sizes["audited"] == 200
    assert labels.idata_["constant_data"]["weight"].min() > 0
    plain = bt.sample(labels.model_, random_state=1)["posterior"]
    for name in ("share", "confusion", "slope_offset"):
        ours, theirs = labels.idata_["posterior"][name], plain[name]
        spread = theirs.std(["chain", "draw"])
        assert (abs((ours - theirs).mean(["chain", "draw"])) < 0.15 * spread).all()
    unnamed = labels.idata_["posterior"]["unnamed"]
    assert float(unnamed.mean()) == pytest.approx(stats.beta(0.5, 201).mean(), rel=0.15)


def test_a_changed_model_gives_the_classes(table):
    def coin(model):
        return pm.do(model, {"lapse": 1.0})

    labels = fit(table["predicted"], table["audit"], model=coin)
    unchecked = labels.predict_proba()[table["audit"].isna()]
    assert np.ptp(unchecked, axis=0).max() < 1e-6  # The predictions no longer matter.


def test_with_a_full_audit_effects_are_those_of_least_squares():
    table = camera(1, rows=200).assign(cold=np.linspace(-5, 25, 200), site=[*"bacd"] * 50)
    table["zone"] = table["site"].isin(["a", "b"])
    labels = fit(table["predicted"], table["truth"], table[["night", "cold", "site", "zone"]])
    found = labels.effects().xs("fox", level="class")
    table["fox"] = 1.0 * (table["truth"] == "fox")
    peer = smf.ols("fox ~ night + cold + site", table).fit(cov_type="HC0")
    for ours, theirs in (("night", "night[T.True]"), ("cold", "cold"), ("site[b]", "site[T.b]")):
        ends = found.loc[ours, ["lower", "upper"]].to_numpy(float)
        np.testing.assert_allclose(
            ends, peer.conf_int(0.1).loc[theirs], atol=0.25 * peer.bse[theirs]
        )
    assert found.loc[["zone", "site[c]"], "mean"].isna().all()
    assert found.loc["zone", "note"] == "not estimable"


def test_a_split_that_the_model_lacks_is_added_to_it(table, labels):
    without = fit(table["predicted"], table["audit"])
    found, expected = without.count(by=table["night"]), labels.count(by="night")
    np.testing.assert_allclose(found["mean"], expected["mean"], atol=8)
    with pytest.raises(ValueError, match="not among the covariates"):
        without.count(by="night")


def test_plain_predictions_take_the_rows_names_from_the_covariates(table, labels):
    named = table.set_axis(np.arange(2000)[::-1])
    found = fit(named["predicted"].to_numpy(), named["audit"].dropna(), named[["night"]])
    assert found.count(by="night").identical(labels.count(by="night"))


def test_a_group_without_an_audit_gets_a_wider_interval(table):
    site = np.where(table["audit"].isna() & (np.arange(2000) % 3 == 0), "far", "near")
    found = fit(table["predicted"], table["audit"], pd.DataFrame({"site": site})).count(by="site")
    assert holds(found, pd.crosstab(site, table["truth"]).to_numpy()).all()
    width = (found["upper"] - found["lower"]).sum("class") / found["mean"].sum("class")
    assert width.sel(group="far") > 1.5 * width.sel(group="near")


def test_a_class_that_only_the_audit_names_is_counted_and_limits_acceptance(table):
    rng = np.random.default_rng(0)
    truth = table["truth"].mask(rng.random(2000) < 1 / 3, "empty")
    with pytest.warns(UserWarning, match="names 'empty'"):
        labels = fit(table["predicted"], truth[table["audit"].notna()])
    found = labels.count(0.99)
    assert found["class"].values.tolist() == ["deer", "fox", "empty"] and "empty" in found.assumes
    assert holds(found, truth.value_counts()[labels.classes_].to_numpy()).all()
    assert not labels.accept(0.8)[table["audit"].isna().to_numpy()].any()


def test_acceptance_needs_evidence(table):
    sure = np.eye(2)[np.arange(2000) % 2]
    with pytest.raises(ValueError, match="closed_set=True"):
        fit(sure).accept(0.9)
    assert "Nothing was audited" in fit(sure).accept(0.9, closed_set=True).assumes
    few, many = (fit(sure, dict(enumerate(np.arange(n) % 2))) for n in (26, 200))
    assert few.accept(0.9, closed_set=True).mean() > 0.9 and few.accept(0.9).mean() < 0.1
    assert many.accept(0.9).all()


def test_an_unaudited_interval_holds_a_rare_class_that_is_predicted_rightly(table):
    predicted = np.where(np.arange(len(table)) % 20, "deer", "fox")
    labels = bt.PredictedLabels(random_state=0).fit(predicted, None, table[["night"]])
    foxes = labels.count().sel({"class": "fox"}) / len(table)
    assert foxes["lower"] < 0.05 < foxes["upper"] < 0.25 and foxes["mean"] < 0.08


def test_probabilities_that_allow_for_a_rare_class_do_not_count_it_away():
    truth, noise = np.arange(2000) % 100 == 0, np.random.default_rng(1).normal(size=2000)
    chance = special.expit(10 * truth - 5 + np.sqrt(10) * noise - np.log(99))
    labels = fit(np.c_[1 - chance, chance], dict.fromkeys(range(1, 51), 0))
    assert holds(labels.count(), [1980, 20]).all()


@pytest.mark.parametrize(("every", "distance"), [(20, 3), (20, 5), (100, 5)])
def test_without_an_audit_calibrated_probabilities_give_about_their_sum(every, distance):
    truth, noise = np.arange(2000) % every == 0, np.random.default_rng(2).normal(size=2000)
    chance = special.expit(
        distance * (2 * truth - 1) + np.sqrt(2 * distance) * noise - np.log(every - 1)
    )
    rare = fit(np.c_[1 - chance, chance], None).count().sel({"class": 1})
    assert 0.6 < rare["mean"] / chance.sum() < 1.67
    assert rare["lower"] < truth.sum() < rare["upper"] < 6 * truth.sum()


def test_the_priors_of_many_classes_do_not_make_the_scores_look_surer():
    rng = np.random.default_rng(0)
    truth = rng.integers(30, size=1500)
    chances = special.softmax(2.2 * (2.2 * np.eye(30)[truth] + rng.normal(size=(1500, 30))), 1)
    labels = bt.PredictedLabels(draws=100, chains=2, random_state=0)
    with pytest.warns(bt.ConvergenceWarning):
        believed = labels.fit(chances).predict_proba()[range(1500), chances.argmax(axis=1)]
    assert believed.mean() < np.mean(chances.argmax(axis=1) == truth) + 0.07


def test_without_an_audit_the_sharpness_and_the_confusions_keep_their_priors():
    rng = np.random.default_rng(0)
    truth = np.r_[np.zeros(300, int), rng.integers(12, size=200)]
    chances = special.softmax(2.5 * (2.5 * np.eye(12)[truth] + rng.normal(size=(500, 12))), 1)
    posterior = fit(chances).idata_["posterior"]
    for name, sd in (("sharpness", 0.7), ("scale", 0.5)):
        logs = np.log(posterior[name].to_numpy()) / sd
        assert (logs.mean(), logs.std()) == pytest.approx((0, 1), abs=0.1)


def test_overconfident_probabilities_are_believed_no_more_than_labels():
    rng = np.random.default_rng(0)
    truth = np.arange(1000) % 10 == 0
    chance = special.expit(8 * (2 * truth - 1 + rng.normal(size=1000)))
    assert (chance > 0.5).sum() > 200
    assert holds(fit(np.c_[1 - chance, chance]).count(), [900, 100]).all()


def test_a_class_that_is_never_predicted_is_as_rare_as_the_audit_shows():
    labels = fit(pd.Categorical(["deer"] * 2000, ["deer", "fox"]), dict.fromkeys(range(40), "deer"))
    upper = float(labels.count()["upper"][1]) / 1960
    assert upper == pytest.approx(stats.beta(0.5, 41).ppf(0.95), rel=0.4)


def test_with_hard_labels_the_shares_have_the_posterior_of_their_priors():
    """The reference weights draws of the shares and the error rates by the whole table."""
    predicted, truth = np.arange(2000) % 5 == 0, np.arange(40) % 10 < 3
    found = fit(predicted, dict(enumerate(truth))).idata_["posterior"]["share"][..., 1]
    rng = np.random.default_rng(0)
    sizes, (hit, rejection) = rng.standard_t(2, (2, 10**6)) ** 2, rng.beta(3, 0.5, (2, 10**6))
    share = sizes[0] / sizes.sum(axis=0)
    cells = np.array([[rejection, 1 - hit], [1 - rejection, hit]]) * [1 - share, share]
    seen, rest = pd.crosstab(predicted[:40], truth).to_numpy(), np.bincount(predicted[40:])
    logs = np.tensordot(seen, np.log(cells + 1e-300)) + rest @ np.log(cells.sum(axis=1))
    weights, levels = np.exp(logs - logs.max()), [0.05, 0.5, 0.95]
    expected = np.quantile(share, levels, weights=weights, method="inverted_cdf")
    np.testing.assert_allclose(found.quantile(levels), expected, atol=0.01)


def test_a_stratified_sheet_takes_doubtful_rows_and_narrows_the_counts():
    rng = np.random.default_rng(0)
    truth = rng.choice(3, 3000, p=[0.88, 0.08, 0.04])
    chances = np.exp(3 * (3 * np.eye(3)[truth] + rng.normal(size=(3000, 3))))
    chances /= chances.sum(axis=1, keepdims=True)
    sheet = fit(chances).audit_sheet(150)
    assert sheet.index.is_unique and len(sheet) == 150 and sheet["label"].isna().all()
    sheets = [fit(chances, random_state=seed).audit_sheet(150).index for seed in (1, 2)]
    audits = [sheet.index, *sheets, *np.arange(450).reshape(3, -1)]
    found = [fit(chances, pd.Series(truth)[rows]).count(0.95) for rows in audits]
    assert np.mean([holds(x, np.bincount(truth)) for x in found[:3]]) > 0.75
    stratified, simple = np.reshape([(x["upper"] - x["lower"]).mean() for x in found], (2, -1))
    assert stratified.mean() < 0.85 * simple.mean()


def test_a_report_and_a_saved_fit(table, labels, tmp_path):
    hostile = table[["predicted", "audit"]].replace("fox", "<b>$fox$")
    other = fit(hostile["predicted"], hostile["audit"], table[["night"]])
    other.report(tmp_path / "page.html", by="night")
    page = (tmp_path / "page.html").read_text()
    assert "<b>" not in page and "200 audited samples" in page and "can go unchecked" in page
    assert len(other.plot(by="night").axes) == 2
    with pytest.raises(ValueError, match="data=True"):
        labels.save(tmp_path / "fit.nc")
    labels.save(tmp_path / "fit.nc", data=True)
    assert bt.load(tmp_path / "fit.nc").count(by="night").identical(labels.count(by="night"))


def test_the_fixture_counts_as_it_did():
    found = bt.load(Path(__file__).parent / "fixtures" / "labels_format5.nc").count(by="night")
    np.testing.assert_allclose(
        found["mean"].to_numpy().ravel(), [30.88, 1.12, 14.7, 13.3], atol=0.05
    )
