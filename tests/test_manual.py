"""The README, the pages of docs/ and the notebooks: their code and their pictures."""

import re
import runpy
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest

from tests.mechanisms.material import error
from tests.samples import image_folder

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
# These run beside their subjects' tests, whose material or compiled samplers they share.
RUN_ELSEWHERE = {
    "cause-or-effect.md": "causal",
    "earlier-studies.md": "priors",
    "invariance-classical.md": "invariance",
    "multitask.md": "multitask",
    "shortcuts.md": "irm",
}
# What a page's text says of its examples, as a condition on the names that they leave.
CLAIMS = {
    "adapting.md": lambda names: names["later"].score(names["X"][60:], names["y"][60:]) > 0.5,
    "README.md": lambda names: Path("report.html").exists() and names["local"].vague_weight_ < 0.1,
    "counts.md": lambda names: names["slope"][0] < 1 < names["slope"][2],
    "texts.md": lambda names: names["interval"]["mean"].argmax("class").values.tolist() == [1, 0],
    "development.md": lambda names: 1.4 < names["effects"]["rate_ratio"].item() < 1.9,
    "checks.md": lambda names: 0.85 < names["coverage"] < 0.95 and 0.01 < names["p_value"] < 0.99,
    "distortions.md": lambda names: error(names["restored"], names["truth"]) < 0.1,
    "gpu-and-dask.md": lambda names: names["reg"].verdict_ == "invariant",
    "invariance.md": lambda names: names["reg"].verdict_ == "invariant",
    # The new photos have the same labels as the labelled ones, and chance gives a third.
    "own-model.md": lambda names: names["mean"][range(9), np.arange(9) // 3].mean() > 0.45,
}


def examples(page):
    return re.findall(r"```python\n(.*?)```", PAGES[page], re.S)


@pytest.mark.filterwarnings("error::bayes_transfer.ConvergenceWarning")
@pytest.mark.parametrize("page", sorted(filter(examples, PAGES.keys() - RUN_ELSEWHERE.keys())))
def test_the_examples_run(page, resnet18, dinov2, minilm, tmp_path, monkeypatch):
    image_folder(tmp_path / "photos" / "labelled")
    image_folder(tmp_path / "photos" / "new", seed=1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    names = {}
    for block in examples(page):
        exec(block, names)
    if page in CLAIMS:
        assert CLAIMS[page](names)


def test_no_code_is_left_out():
    for page, subject in RUN_ELSEWHERE.items():
        sources = [
            path.read_text("utf-8") for path in (ROOT / "tests" / subject).rglob("test_*.py")
        ]
        assert any(f'"{page}"' in source and "exec(" in source for source in sources), page
    for page, text in PAGES.items():
        languages = re.findall(r"^ *```(.*)", text, re.M)[::2]
        assert set(languages) <= {"python", "sh", "text"}, f"{page} has a block of another kind"
    assert all(map(examples, CLAIMS))


def test_the_pictures_are_those_of_the_notebooks():
    script = runpy.run_path(ROOT / "docs" / "pictures.py")
    copies = {path.stem: path.read_bytes() for path in ROOT.glob("docs/pictures/*")}
    shown = re.findall(r"pictures/([\w-]+)\.png", "".join(PAGES.values()))
    assert set(shown) == set(copies) == {*script["PICTURES"], "flowers"}  # A benchmark draws that.
    stale = [
        name
        for name, place in script["PICTURES"].items()
        if script["stored_picture"](*place) != copies[name]
    ]
    assert not stale, "Run `python docs/pictures.py`, and check that the captions still hold."


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.stem)
def test_notebooks_run(path, resnet18, minilm, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
