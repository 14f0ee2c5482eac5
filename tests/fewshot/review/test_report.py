import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest

import bayes_transfer as bt
from tests.samples import embeddings, image_folder, picture, tiny_network

MARKUP = '<b onclick="x">&amp;{{7}}$'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_names_stay_text(tmp_path):
    classes = (MARKUP, "green", "blue")
    labelled, new = (
        image_folder(tmp_path / "a", classes),
        image_folder(tmp_path / "b", classes, 5, 1),
    )
    clf = bt.FewShotClassifier(tiny_network(), random_state=0).fit(labelled)
    shutil.rmtree(labelled)
    clf.report(tmp_path / "own.html")
    clf.report(tmp_path / "new.html", new)
    own, page = Page(tmp_path / "own.html"), Page(tmp_path / "new.html")

    assert sum(source.startswith("data:image/jpeg") for source in own.sources) == 9
    # This network sees only the tint, so each class's pictures are near-copies of one another.
    assert "the examples that the model was fitted to" in own.text
    assert all(source.startswith("data:image/") for source in page.sources)
    assert not page.tags & {"b", "script", "link"}
    assert MARKUP in page.text
    assert page.text.index("tells the classes apart") < page.text.index("Counts")
    assert "passed its convergence check" in page.text
    assert "15 new samples whose class was given" in page.text
    interval = clf.predict_interval(new)
    least = interval.isel(sample=int(interval["mean"].max("class").argmin("sample")))
    top = least.isel({"class": int(least["mean"].argmax("class"))})
    first = page.text.partition("Least certain")[2].partition("in the 90% set")[0]
    assert least["sample"].item() in first
    assert f"{top['mean']:.2f} ({top['lower']:.2f}\N{EN DASH}{top['upper']:.2f})" in first


def test_one_shot_calibration_is_not_passed_off_as_held_out(tmp_path):
    clf = bt.FewShotClassifier(tiny_network(), inference="map").fit(
        image_folder(tmp_path / "a", shots=1)
    )
    clf.report(tmp_path / "a.html", [picture()])
    assert "is right is unknown" in Page(tmp_path / "a.html").text
    assert np.isnan(clf.summary()["held_out_accuracy"]).all()


def test_a_failed_check_is_on_the_page(task, tmp_path):
    with pytest.warns(bt.ConvergenceWarning):
        clf = bt.FewShotClassifier(None, draws=20, random_state=0).fit(*task[:2])
    clf.report(tmp_path / "a.html", *task[2:])
    assert "did not pass" in Page(tmp_path / "a.html").text


def test_test_labels_decide_the_verdict_the_class_table_and_the_mistakes(fitted, task, tmp_path):
    new, truth = task[2:]
    fitted.report(tmp_path / "wrong.html", new, np.roll(truth, 20))
    text = Page(tmp_path / "wrong.html").text
    assert "Nothing shows that this classifier does better than guessing" in text
    recall = fitted.validate(new, np.roll(truth, 20))["recall"].sel({"class": "ash"}).to_numpy()
    assert recall[0] < 0.3 and "{:.2f} ({:.2f} to {:.2f})".format(*recall) in text
    wrong = fitted.predict(new) != np.roll(truth, 20)
    surest = np.argmax(fitted.predict_proba(new).max(axis=1) * wrong)
    assert text.partition("Confident mistakes")[2].split("sample ")[1].split()[0] == str(surest)
    counts = fitted.count(new).sel({"class": "ash"})
    assert f"{int(counts['lower'])} to {int(counts['upper'])}" in text


def test_an_audit_of_mostly_doubtful_rows_gives_the_whole_batchs_calibration(tmp_path):
    X, y, new, truth = embeddings(np.random.default_rng(0), [8] * 3, queries=200, separation=0.4)
    clf = bt.FewShotClassifier(None, inference="laplace", random_state=0).fit(X, y)
    right, order = clf.predict(new) == truth, np.argsort(clf.predict_proba(new).max(axis=1))
    rows = np.r_[order[:150:2], order[150::30]]
    clf.report(tmp_path / "a.html", new, audit=dict(zip(rows.tolist(), truth[rows], strict=True)))
    text = Page(tmp_path / "a.html").text.partition("Calibration")[2]
    held = clf.predict_set(new).to_numpy()[range(600), truth]
    assert right[rows].mean() < right.mean() - 0.1
    for name, actual in {"Accuracy": right, "hold the true class": held}.items():
        shown = float(re.search(rf"{name}([\d.]+)%", text)[1])
        assert shown == pytest.approx(100 * actual.mean(), abs=5)
