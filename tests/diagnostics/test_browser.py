"""The HTML reports as a browser lays them out."""

import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import bayes_transfer as bt
from bayes_transfer import storage
from tests.samples import image_folder, tiny_network

TESTS = Path(__file__).parents[1]
BROWSER = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
# Markup that would run, and a word too long for a phone's screen.
NAME = "<img src=x onerror=alert(1)>" + "long_name_" * 6


def renamed(fixture, kind, names, folder):
    """A saved fit in which each of ``names`` starts with NAME. A new fit would need compiling."""
    saved = storage.read(TESTS / fixture, [kind])
    settings = json.dumps(saved.settings)
    for name in names:
        settings = settings.replace(f'"{name}"', f'"{NAME}{name}"')
    storage.write(folder / "fit.nc", storage.Saved(kind, json.loads(settings), saved.groups))
    return bt.load(folder / "fit.nc")


def write_reports(folder):
    classes = (NAME, "green", "blue")
    clf = bt.FewShotClassifier(tiny_network(), inference="map", random_state=0)
    clf.fit(image_folder(folder / "labelled", classes))
    clf.report(folder / "classification.html", image_folder(folder / "new", classes, seed=1))

    for fixture, kind, names in [
        ("invariance/fixtures/regressor.nc", "InvariantRegressor", ["dose", "site 0"]),
        ("multitask/fixtures/format-2.nc", "MultiTaskRegressor", ["dose", "Basel"]),
    ]:
        renamed(fixture, kind, names, folder).report(folder / f"{kind}.html")
    return sorted(folder.glob("*.html"))


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome on the PATH")
def test_reports_fit_the_screen_show_their_images_and_keep_names_as_text(tmp_path):
    reports, events = write_reports(tmp_path), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER, args=OFFLINE).new_page()
        page.on("request", lambda request: events.append(request.url))
        page.on("dialog", lambda dialog: (events.append("a script ran"), dialog.dismiss()))
        for report in reports:
            page.goto(report.as_uri())
            page.eval_on_selector_all("details", "all => all.forEach(one => one.open = true)")
            assert NAME in page.inner_text("body"), report.name
            widths = page.eval_on_selector_all("img", "all => all.map(one => one.naturalWidth)")
            assert min(widths) > 0, report.name
            for width in (360, 1280):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width, report.name
    assert events == [report.as_uri() for report in reports]
