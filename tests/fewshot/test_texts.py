"""Texts and descriptions, from the fit to what the user reads."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from bs4 import BeautifulSoup
from scipy import special, stats
from typer.testing import CliRunner

import bayes_transfer as bt
from bayes_transfer.backbones.features import embed
from bayes_transfer.cli import app
from bayes_transfer.data.texts import find_texts
from bayes_transfer.fewshot.centres.descriptions import Described
from bayes_transfer.fewshot.centres.embedding import Embedding
from bayes_transfer.fewshot.model.hyperpriors import shipped_priors
from bayes_transfer.inference import forward
from tests.samples import TINY, TOPICS, image_folder, tiny_tokenizer, topics

pytestmark = [
    pytest.mark.usefixtures("minilm"),
    pytest.mark.filterwarnings("error::bayes_transfer.ConvergenceWarning"),
]
LABELLED, NEW = topics()[:9], topics()[9:]
HOSTILE = "=<b>rain</b> & hail"


def fit(descriptions=None, rows=LABELLED, backbone="minilm", **settings):
    clf = bt.FewShotClassifier(backbone, descriptions=descriptions, random_state=0, **settings)
    return clf.fit(rows["answer"], rows["topic"])


@pytest.fixture(scope="module")
def described(minilm):
    """The second description is misleading."""
    return fit(
        {
            "cooking": ["cooking", "recipes"],
            "football": "baking in the rain",
            "weather": "the weather",
        }
    )


def test_a_misleading_description_gives_way(described):
    share = described.summary()["description_share"]
    assert share["football"] < share[["cooking", "weather"]].min() * 0.75
    mixed = fit(dict(zip(TOPICS, np.roll([*TOPICS], 1), strict=True)))
    assert mixed.idata_["posterior"]["trust"].mean() < 0.3
    assert mixed.summary()["description_share"].max() < 0.02
    assert mixed.score(NEW["answer"], NEW["topic"]) == 1


def test_one_example_exposes_descriptions_that_were_mixed_up_among_related_classes():
    """Classes come in fours that share much, so a neighbour's description agrees somewhat."""
    rng, prior = np.random.default_rng(0), shipped_priors("minilm").descriptions
    means = 0.7 * rng.normal(size=(5, 384)).repeat(4, axis=0) + rng.normal(size=(20, 384))
    X, vectors = means + 1.2 * rng.normal(size=(2, 20, 384))
    apt, mixed = (
        Described.fit(X, np.arange(20), Embedding.fit(X), None, given, prior)[0].trust.apt()
        for given in (vectors, np.roll(vectors, 1, axis=0))
    )
    assert apt.min() > 0.9 and mixed.max() < 0.1


def test_the_draws_are_those_of_the_model_that_the_user_sees(described):
    """The trust's posterior is by importance sampling from the prior, with NumPy's densities."""
    given = described._state.arrays.task
    drawn = described.sample_prior_predictive(LABELLED["answer"], LABELLED["topic"], draws=4000)
    trust, logits = (drawn["prior"][name].to_numpy()[0] for name in ("trust", "logits"))
    each = stats.norm.pdf(given.trust.agreement[:, None], [given.trust.typical, 0], given.trust.sd)
    each[:, 1] *= np.exp(given.trust.rival)
    weight = (np.c_[trust, 1 - trust] @ each.T).prod(axis=1)
    weight *= special.softmax(logits, axis=2)[:, range(9), given.rows["labels"]].prod(axis=1)
    posterior = described.idata_["posterior"]
    assert posterior["trust"].mean() == pytest.approx(np.average(trust, weights=weight), abs=0.025)

    data, draws = described.model_data(NEW["answer"]), described._state.predictive_draws()
    expected = forward.evaluate(described.model_, draws, ["expected"], data, 0)["expected"]
    np.testing.assert_allclose(
        described.predict_draws(NEW["answer"])["expected"], expected, atol=1e-4
    )


def test_names_lower_the_log_loss_at_one_example():
    fits = (fit(names, LABELLED[:3], inference="map") for names in ("names", None))
    named, plain = (x.validate(NEW["answer"], NEW["topic"])["nll"][0] for x in fits)
    assert named < 0.7 * plain


@pytest.mark.parametrize("examples", [0, 1, 2])
def test_a_class_needs_no_example(examples, tmp_path):
    with pytest.warns(UserWarning, match="nothing has checked"):
        clf = fit({name: name for name in TOPICS}, LABELLED[:examples], inference="map")
    assert clf.score(NEW["answer"], NEW["topic"]) > 0.85
    clf.report(tmp_path / "report.html")
    assert "othing has checked" in (tmp_path / "report.html").read_text("utf-8")
    clf.save(tmp_path / "fit.nc")
    later = bt.load(tmp_path / "fit.nc")
    np.testing.assert_array_equal(*(x.predict_proba(NEW["answer"]) for x in (later, clf)))
    rest = LABELLED[examples:]
    at_once = fit("names", inference="map").predict_proba(NEW["answer"])
    later.partial_fit(rest["answer"], rest["topic"])
    np.testing.assert_allclose(later.predict_proba(NEW["answer"]), at_once, atol=1e-3)


def test_unlabelled_texts_and_near_copies_work_beside_descriptions():
    clf, rows = fit("names", inference="map"), pd.concat([LABELLED, LABELLED[:1]])
    clf.fit([*LABELLED["answer"], "Bake the bread."], [*rows["topic"]], unlabelled=NEW["answer"])
    assert clf.summary().loc["cooking", ["examples", "independent"]].tolist() == [4, 3]
    assert clf.score(NEW["answer"], NEW["topic"]) == 1
    assert (
        clf.novelty_score(["the rain in the morning", "my tax return is late"]).argmax("sample")
        == 1
    )


@pytest.mark.filterwarnings("ignore:.*texts are empty")
def test_empty_texts_keep_their_place_and_get_no_prediction(described):
    whole = NEW.set_axis(NEW.index[::-1] * 2).assign(
        answer=lambda x: x["answer"].mask(x.index % 4 == 0)
    )
    texts, there = whole["answer"], whole["answer"].notna().to_numpy()
    assert described.predict(texts).tolist() == np.where(there, whole["topic"], None).tolist()
    for method in ("predict_interval", "predict_set", "predict_draws", "novelty_score"):
        found, expected = (getattr(described, method)(x) for x in (texts, texts[there]))
        assert found["sample"].to_numpy().tolist() == whole.index.tolist()
        assert found.isel(sample=there).equals(expected)
    assert np.isnan(described.predict_proba(texts.tolist())[~there]).all()
    assert described.score(texts, whole["topic"][::-1]) == 1
    assert described.score(texts.tolist(), whole["topic"].tolist()) == 1
    chosen = described.suggest(texts, 3)
    assert texts.index[chosen["position"]].tolist() == chosen.index.tolist()
    counted = described.count(texts, audit=whole["topic"])["mean"].to_series()
    assert counted.to_dict() == whole["topic"][there].value_counts().to_dict()
    assert (described.accept(texts, audit=whole["topic"]) == there).all()
    with pytest.raises(ValueError, match="the empty ones included"):
        described.score(texts, whole["topic"][there].tolist())


def test_only_a_file_with_its_data_holds_texts(tmp_path):
    clf = fit(rows=LABELLED.replace("heavy rain today", HOSTILE), inference="map")
    for data in (False, True):
        clf.save(path := tmp_path / f"{data}.nc", data=data)
        bt.load(path).report(tmp_path / "report.html")
        page = BeautifulSoup((tmp_path / "report.html").read_bytes(), "html.parser")
        assert (HOSTILE in page.get_text()) == data and not page.select("blockquote b")
        assert bool(bt.load(path)._state.arrays.thumbnails) == data


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"descriptions": {"cooking": "food", "fotball": "sport"}}, "none for .*'football'"),
        ({"descriptions": dict.fromkeys(TOPICS, " ")}, "Give it a text"),
        ({"descriptions": "labels"}, "'names'"),
        ({"descriptions": [*TOPICS]}, "a dict from class"),
        ({"descriptions": "names", "prior": "isotropic"}, "hierarchical"),
        ({"descriptions": "names", "backbone": "auto"}, "backbone='siglip'"),
        ({"backbone": "auto"}, "backbone='minilm'"),
    ],
)
def test_what_cannot_be_used_is_refused(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(**settings)


def test_siglip_embeds_images_and_descriptions_as_transformers_does(tmp_path):
    folder, vision = tmp_path / "tiny", TINY | {"image_size": 16, "patch_size": 8}
    settings = transformers.SiglipConfig(
        text_config=TINY | tiny_tokenizer(folder), vision_config=vision
    )
    (network := transformers.SiglipModel(settings).eval()).save_pretrained(folder)
    processor = transformers.SiglipImageProcessorPil(size={"height": 16, "width": 16})
    processor.save_pretrained(folder)
    words, pixels = (
        ["a red fox", "hen"],
        np.random.default_rng(0).integers(256, size=(2, 16, 16, 3), dtype="u1"),
    )
    ids = transformers.AutoTokenizer.from_pretrained(folder)(words, padding="max_length")
    with torch.no_grad():
        output = network(
            torch.tensor(ids["input_ids"]), **processor([*pixels], return_tensors="pt")
        )
    texts = embed(find_texts(words), folder, "whole", None, False)[0]
    np.testing.assert_allclose(texts, output.text_model_output.pooler_output, atol=1e-5)
    images = bt.extract_features(pixels, folder)
    np.testing.assert_allclose(images, output.vision_model_output.pooler_output, atol=1e-5)

    image_folder(photos := tmp_path / "photos")
    clf = bt.FewShotClassifier(folder, descriptions="names", inference="map").fit(photos)
    clf.save(tmp_path / "fit.nc")
    assert bt.load(tmp_path / "fit.nc").score(photos) > 0.85
    folder.rename(tmp_path / "moved")
    with pytest.raises(ValueError, match="set_params"):
        bt.load(tmp_path / "fit.nc").predict(photos)


def test_the_command_writes_the_columns_back_and_takes_its_own_sheet(tmp_path, monkeypatch):
    def run(line):
        return CliRunner().invoke(app, line.split(), catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    new = NEW.assign(code="007", prediction="mine").replace(
        {"a cold front": HOSTILE, "grill the fish": None}
    )
    LABELLED.to_csv("labelled.csv", sep=";", index=False)
    new.to_csv("new.csv", index=False)
    first = "classify labelled.csv new.csv --text answer --label topic --descriptions names"
    assert "rows 13" in run(f"{first} --out out.csv --save fit.nc --audit-sheet sheet.csv").output
    out = pd.read_csv("out.csv", dtype=str)
    assert (
        out["prediction"].fillna("").tolist()
        == new["topic"].where(new["answer"].notna(), "").tolist()
    )
    assert {*out["code"], *out["prediction_input"]} == {"007", "mine"}
    assert f"'{HOSTILE}" in out["answer"].tolist()

    sheet = pd.read_csv("sheet.csv")
    sheet.assign(label=new["topic"].to_numpy()[sheet["row"] - 1]).to_csv("sheet.csv", index=False)
    again = "classify fit.nc new.csv --text answer --audit sheet.csv --out out.csv"
    assert "cooking        4  (4 to 4)" in run(again).output
    new[::-1].to_csv("new.csv", index=False)
    assert "not those of new.csv" in run(again).output
    assert "--text answer" in run("classify labelled.csv new.csv").output

    (tmp_path / "new.csv").write_text('answer\nrain; then sun\n"fry, or bake"\n')
    assert run("classify fit.nc new.csv --text answer --out lone.xlsx").exit_code == 0
    assert pd.read_excel("lone.xlsx", engine="calamine")["prediction"].tolist() == [
        "weather",
        "cooking",
    ]
