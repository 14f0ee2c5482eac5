"""Competing experts as a user meets them, on real digits."""

from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.base import clone
from typer.testing import CliRunner

import bayes_transfer as bt
from bayes_transfer.cli import app
from bayes_transfer.mechanisms.training import Run
from tests.mechanisms.material import THREE, error

matplotlib.use("agg")
FIXTURES = Path(__file__).parent / "fixtures"


def quick(**options):
    usual = {"n_iterations": 4, "batch_size": 8, "random_state": 0}
    return bt.mechanisms.CompetingExperts(**usual | options)


def folder(path, images, suffix="png"):
    path.mkdir(parents=True)
    for i, image in enumerate(images):
        Image.fromarray(image).save(path / f"{i:03}.{suffix}")
    return path


def test_each_expert_undoes_one_mechanism(experts, heap):
    _, truth, distorted = heap
    restored, winners = experts.transform(distorted.images), experts.predict(distorted.images)
    assert (restored.shape, restored.dtype) == (truth.shape, np.uint8)
    for name in THREE:
        rows = distorted.mechanism == name
        assert error(restored[rows], truth[rows]) < 0.3 * error(distorted.images[rows], truth[rows])
    shares = pd.crosstab(winners, distorted.mechanism, normalize="index")
    assert (shares.max(axis=1) > 0.97).all()
    leaders = experts.history_.isel(iteration=-1).idxmax("expert").to_series()
    assert shares.idxmax(axis=1)[leaders].tolist() == leaders.index.tolist()
    summary = experts.summary().query("status != 'idle'")
    assert (summary["status"] == "specialised").all()
    assert (summary["clean_after"] > summary["clean_before"] + 0.2).all()


def test_an_image_gets_the_same_answer_in_any_company(experts, heap):
    images = heap[2].images[:150]
    probabilities = experts.predict_proba(images)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    np.testing.assert_allclose(experts.predict_proba(images[::-1])[::-1], probabilities, atol=1e-5)
    alone = experts.transform(images[7:8, ..., None])
    assert alone.shape == (1, 20, 20, 1)
    assert np.abs(alone[0, ..., 0] - experts.transform(images)[7].astype(int)).max() <= 1


def test_experts_compose(experts, heap):
    truth = heap[0][:40]
    singles = [bt.mechanisms.distort(truth, name).images for name in ("inversion", "left")]
    both = bt.mechanisms.distort(singles[1], "inversion").images
    chain = [experts.predict(images)[0] for images in singles]
    assert error(experts.transform(both), truth) > 0.2
    assert error(experts.transform(both, experts=chain), truth) < 0.12
    assert error(experts.transform(both, steps=3), truth) < 0.12
    assert (experts.transform(truth, steps=2) == truth).all(axis=(1, 2)).mean() > 0.9


def test_plots(experts, heap):
    distorted = heap[2]
    titles = [ax.get_title() for ax in experts.plot_scores().axes]
    assert titles == sorted(THREE)
    matrix = experts.plot_assignments(distorted.images, distorted.mechanism).axes[0].images[0]
    np.testing.assert_allclose(matrix.get_array().sum(axis=1), 1)
    assert (np.diff(matrix.get_array().argmax(axis=1)) > 0).all()
    assert experts.plot_assignments(distorted.images).axes[0].get_ylabel() == "Kind"
    labels = {ax.get_xlabel() for ax in experts.plot_examples(distorted.images, 3).axes[3:]}
    assert len(labels) == 3


def test_too_few_experts_are_reported(heap):
    shifted = bt.mechanisms.distort(heap[1], ["up", "down", "left"], random_state=0)
    with pytest.warns(bt.mechanisms.SpecialisationWarning, match="n_experts=3"):
        fit = quick(n_experts=2).fit(heap[0], shifted.images)
    assert sorted(fit.summary()["status"]) == ["holds several kinds", "specialised"]


@pytest.mark.parametrize("architecture", ["light", "thesis"])
def test_a_killed_fit_resumes_to_the_same_experts(architecture, tmp_path, monkeypatch):
    rng, file = np.random.default_rng(0), tmp_path / "checkpoint.nc"
    sets = rng.integers(256, size=(2, 24, 9, 12, 3), dtype=np.uint8)
    estimator = quick(architecture=architecture, width=2, identity_start=False, n_iterations=3)
    whole, step = clone(estimator).fit(*sets), Run.step

    def dying(run):
        if run.iteration == 2:
            raise KeyboardInterrupt
        step(run)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "step", dying)
        estimator.fit(*sets, checkpoint=file)
    assert not hasattr(estimator, "n_experts_")
    assert bt.load(file).history_["iteration"].max() == 2
    with pytest.raises(ValueError, match="differs in images"):
        estimator.fit(sets[1], sets[0], checkpoint=file)
    estimator.fit(*sets, checkpoint=file)
    np.testing.assert_array_equal(estimator.transform(sets[1]), whole.transform(sets[1]))
    assert estimator.history_.equals(whole.history_)


def test_the_saved_fit_of_format_2_opens():
    fit = bt.load(FIXTURES / "experts.nc")
    with np.load(FIXTURES / "experts.npz") as expected:
        assert (
            np.abs(fit.transform(expected["images"]) - expected["restored"].astype(int)).max() < 2
        )
        np.testing.assert_allclose(fit.predict_proba(expected["images"]), expected["p"], atol=1e-4)


GREY = np.zeros((20, 16, 16), np.uint8)


@pytest.mark.parametrize(
    ("clean", "distorted", "options", "message"),
    [
        (GREY, GREY[:, :12], {}, "16 x 12 pixels in greyscale, but the clean ones are 16 x 16"),
        (GREY, GREY[..., None].repeat(3, 3), {}, "in colour, but the clean"),
        ([*GREY, GREY[0, :9]], GREY, {}, r"1 differ: 20 \(16 x 9 pixels\)"),
        (GREY[:3], GREY, {}, "3 clean images, but at least 8"),
        (GREY[:, :4], GREY, {}, "sides of at least 8"),
        (np.zeros((9, 300, 300), np.uint8), GREY, {}, "at most 65,536"),
        (GREY, GREY, {"n_experts": 0}, "n_experts"),
        (GREY, GREY, {"n_experts": 65}, "at most 64"),
        (GREY, GREY, {"architecture": "big"}, "'light', 'thesis'"),
        (GREY, GREY + 9, {"learning_rate": 1e6}, "diverged.*lower"),
    ],
)
def test_bad_input(clean, distorted, options, message):
    with pytest.raises(ValueError, match=message):
        quick(**options).fit(clean, distorted)


def test_blank_images_are_no_fault():
    assert quick().fit_transform(GREY, GREY).max() < 30


def test_bad_use_of_a_fit(experts, heap):
    with pytest.raises(ValueError, match="those of the fit are 20 x 20"):
        experts.transform(GREY)
    with pytest.raises(ValueError, match="numbers from 0 to"):
        experts.transform(heap[0], experts=[99])


def test_files_give_what_arrays_give_in_any_format(experts, heap, tmp_path):
    images = heap[2].images[:4]
    Image.fromarray(images[0]).convert("RGB").save(tmp_path / "0.bmp")
    Image.fromarray(images[1].astype(np.uint16) * 257).save(tmp_path / "1.png")
    Image.fromarray(images[2]).convert("P").save(tmp_path / "2.GIF")
    Image.fromarray(images[3]).convert("RGBA").save(tmp_path / "3.webp", lossless=True)
    np.testing.assert_array_equal(experts.transform(tmp_path), experts.transform(images))


def test_the_command(experts, heap, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = heap[2].images[:12]
    folder(tmp_path / "clean", heap[0][:12])
    folder(tmp_path / "heap" / "=a", images)
    Image.fromarray(images[1]).save(tmp_path / "heap" / "=a" / "000.tif")
    (tmp_path / "empty").mkdir()
    experts.save("fit.nc")

    def run(line):
        return CliRunner().invoke(app, ["restore", *line.split()])

    assert run("clean heap --out new --iterations 3 --save new.nc --plot p.png").exit_code == 0
    assert bt.load("new.nc").n_iterations == 3 and Image.open("p.png").width > 500
    assert run("fit.nc heap").exit_code == 0
    table = pd.read_csv("restored/experts.csv")
    assert table["restored"][:3].tolist() == ["'=a/000.png", "'=a/000-2.png", "'=a/001.png"]
    np.testing.assert_array_equal(Image.open("restored/=a/005.png"), experts.transform("heap")[6])
    for line, message in {
        "fit.nc heap": "restored already exists",
        "clean empty --out x": "holds no images",
        "clean heap --out heap/x": "inside an input",
        "fit.nc heap --out x --seed 1": "settings are fixed",
    }.items():
        result = run(line)
        assert result.exit_code == 1 and message in result.output
    assert not Path("x").exists()
