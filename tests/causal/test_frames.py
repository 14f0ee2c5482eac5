"""Patches, and the order of frames."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import skimage.data
from PIL import Image
from typer.testing import CliRunner

import bayes_transfer as bt
from bayes_transfer.causal.frames import best_order
from bayes_transfer.cli import app
from tests.causal.material import clip


def solarised():
    photo = skimage.data.camera()[::2, ::2]
    noise = np.random.default_rng(0).normal(0, 30, photo.shape)
    return photo, np.clip(np.abs(photo - 110.0) + 50 + noise, 0, 255).astype(np.uint8)


def test_a_projection_is_the_mean_of_a_patch(tmp_path):
    photo, patches = skimage.data.astronaut(), bt.causal.Patches(count=50, side=7)
    Image.fromarray(photo).save(tmp_path / "photo.png")
    corners = patches.draw([photo[..., 0]], np.random.default_rng(1)).T
    expected = np.array([photo[i : i + 7, j : j + 7].mean() for i, j in corners])
    scatter = patches.scatter(tmp_path / "photo.png", -1.0 * photo, 1)
    np.testing.assert_allclose(scatter, np.c_[expected, -expected], rtol=1e-6)


@pytest.mark.parametrize("method", ["anm", "bayes"])
def test_the_original_causes_its_filtered_version(method):
    options = {"method": method, "proxy": bt.causal.Patches()}
    forward = bt.causal.direction(*solarised(), **options).probability
    assert forward > 0.6
    assert bt.causal.direction(*solarised()[::-1], **options).probability == 1 - forward


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (np.zeros((30, 40), np.uint8), "40 x 40 and 40 x 30"),
        (np.zeros((40, 40), np.uint8), "same value"),
        (np.full((40, 40), np.nan), "NaN"),
        (__file__, "test_frames.py"),
    ],
)
def test_bad_images(other, message):
    with pytest.raises(ValueError, match=message):
        bt.causal.direction(solarised()[0][80:120, 80:120], other, proxy=bt.causal.Patches())


@pytest.mark.parametrize("seed", range(5))
def test_the_best_order_under_cycles(seed):
    rng = np.random.default_rng(seed)
    gains = rng.normal(size=(6, 6))
    gains -= gains.T
    best = max(permutations(range(6)), key=lambda order: np.triu(gains[np.ix_(order, order)]).sum())
    assert best_order(gains).tolist() == list(best)
    time, weights = rng.permutation(30), rng.lognormal(0, 2, (30, 30))
    acyclic = np.sign(time - time[:, None]) * (weights + weights.T)
    np.testing.assert_array_equal(best_order(acyclic), np.argsort(time))


def test_frames_of_a_real_clip_are_put_side_by_side():
    frames, time = clip("bikes", 0, 1), np.random.default_rng(0).permutation(8)
    found = bt.causal.order_frames(frames[time])
    assert time[found.order].tolist() in (list(range(8)), list(range(8))[::-1])
    assert found.verdict == "undecided"
    chances = found.probabilities.to_numpy()
    assert found.cyclic == (np.linalg.matrix_power(1 * (chances > 0.5), 8) > 0).any()
    assert found.agreement == np.mean(
        chances[np.ix_(found.order, found.order)][np.triu_indices(8, 1)] > 0.5
    )


@pytest.mark.parametrize("continuity", [True, False])
def test_time_runs_the_way_that_noise_is_added(continuity):
    rng = np.random.default_rng(0)
    frames = np.cumsum(rng.integers(0, [[[120]], [[40]], [[40]], [[40]]], (4, 60, 60)), axis=0)
    time, proxy = np.array([2, 0, 3, 1]), bt.causal.Patches(side=1)
    found = bt.causal.order_frames(
        frames[time].astype(np.uint8), continuity=continuity, proxy=proxy
    )
    assert (time[found.order].tolist(), found.cyclic, found.agreement) == ([0, 1, 2, 3], False, 1)


@pytest.mark.parametrize("continuity", [True, False])
def test_spreading_ink_is_put_in_order(continuity):
    frames, time = bt.causal.simulate_ink(random_state=0), np.random.default_rng(0).permutation(8)
    found = bt.causal.order_frames(frames[time], continuity=continuity)
    assert (time[found.order].tolist(), found.verdict) == (list(range(8)), "forwards")


def test_the_amount_of_ink_stays_the_same():
    green = bt.causal.simulate_ink(random_state=1)[2:, ..., 1]
    amounts = -np.log(green / 255).sum(axis=(1, 2))
    np.testing.assert_allclose(amounts, amounts[0], rtol=0.03)


def test_a_pan_has_no_direction_however_the_verdicts_agree():
    frames = [skimage.data.coffee()[:200, shift : shift + 250] for shift in range(0, 24, 3)]
    found = bt.causal.order_frames(frames)
    assert found.agreement > 0.8
    assert (found.verdict, "backwards" in found.reason) == ("undecided", True)


def test_frames_must_have_one_size():
    photo = solarised()[0]
    with pytest.raises(ValueError, match="256 x 256 and 256 x 200"):
        bt.causal.order_frames([photo, photo[::-1], photo[:200]])


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, image in zip(("a.png", "b.png"), solarised(), strict=True):
        Image.fromarray(image).save(name)
    x, noise = np.random.default_rng(0).normal(size=(2, 300))
    pd.DataFrame({"cost": x**3 + noise, "dose": x}).to_csv("t.csv", sep=";", decimal=",")

    def run(line):
        result = CliRunner().invoke(app, ["direction", *line.split()])
        return result.exit_code, result.output

    assert run("b.png a.png")[1].startswith("a.png causes b.png")
    assert run("t.csv cost dose --plot p.png")[1].startswith("dose causes cost")
    assert Image.open("p.png").size == (750, 600)
    for line, message in {
        "t.csv cost": "two different columns",
        "t.csv cost price": "no column 'price'",
        "a.png c.png": "c.png",
        "a.png b.png --plot b.png": "overwrite",
    }.items():
        code, output = run(line)
        assert (code, message in output, "Traceback" in output) == (1, True, False), output
