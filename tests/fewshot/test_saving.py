import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import torch
import xarray as xr

import bayes_transfer as bt
from bayes_transfer import storage
from tests.samples import image_folder, tiny_network

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def saved(fitted, tmp_path):
    fitted.save(tmp_path / "fit.nc")
    return tmp_path / "fit.nc"


def test_a_fit_comes_back_whole(fitted, saved, task):
    loaded, new = bt.load(saved), task[2]
    assert loaded.get_params() == fitted.get_params()
    assert loaded.idata_.equals(fitted.idata_)
    assert loaded.predict_interval(new).identical(fitted.predict_interval(new))
    assert loaded.novelty_score(new).identical(fitted.novelty_score(new))
    assert loaded.summary().equals(fitted.summary())
    assert loaded.model_.coords == fitted.model_.coords
    loaded.save(saved)
    assert bt.load(saved).sample_posterior_predictive().equals(fitted.sample_posterior_predictive())


@pytest.mark.parametrize("names", [[3, 10], [False, True], [0.0, 1.0], ["NA", "猫/é"]])
def test_classes_columns_and_frequencies_keep_their_types(tmp_path, names):
    days = pd.date_range("2020", periods=2)
    X = pd.DataFrame({"a": [0.0, 1], "b": [2.0, 0]}, index=days)
    frequencies = dict(zip(names, [1, 3], strict=True))
    clf = bt.FewShotClassifier(None, inference="map", class_frequencies=frequencies).fit(X, names)
    clf.save(tmp_path / "fit.nc")
    loaded = bt.load(tmp_path / "fit.nc")
    np.testing.assert_array_equal(loaded.classes_, clf.classes_, strict=True)
    np.testing.assert_array_equal(loaded.predict_proba(X[["b", "a"]]), clf.predict_proba(X))
    assert loaded.class_frequencies == frequencies


def test_a_module_is_asked_for_again_and_checked(tmp_path):
    folder = image_folder(tmp_path / "photos")
    clf = bt.FewShotClassifier(tiny_network(), inference="laplace").fit(folder)
    clf.save(tmp_path / "fit.nc")
    loaded = bt.load(tmp_path / "fit.nc")
    with pytest.raises(ValueError, match="set_params"):
        loaded.predict(folder)
    with pytest.raises(ValueError, match="other features"):
        loaded.set_params(backbone=tiny_network(seed=1)).predict(folder)
    loaded.set_params(backbone=tiny_network())
    np.testing.assert_array_equal(loaded.predict_proba(folder), clf.predict_proba(folder))


@pytest.mark.parametrize("keep", [0, 0.001, 0.5, 0.999])
def test_a_truncated_file(saved, keep):
    saved.write_bytes(saved.read_bytes()[: int(keep * saved.stat().st_size)])
    with pytest.raises(ValueError, match="truncated"):
        bt.load(saved)


def test_altered_numbers_are_noticed(saved):
    with h5py.File(saved, "r+") as file:
        file["idata/posterior/temperature"][0, 0] += 1
    with pytest.raises(ValueError, match="damaged"):
        bt.load(saved)


def test_a_newer_file(saved):
    with h5py.File(saved, "r+") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(ValueError, match=r"format 99.*upgrade"):
        bt.load(saved)


def test_someone_elses_file(tmp_path):
    xr.Dataset({"a": 1}).to_netcdf(tmp_path / "a.nc", engine="h5netcdf")
    with pytest.raises(ValueError, match="not saved by bayes-transfer"):
        bt.load(tmp_path / "a.nc")


@pytest.mark.parametrize("prior", ["hierarchical", "isotropic", "map", "laplace"])
@pytest.mark.filterwarnings("ignore:inference=.map.")
def test_files_of_format_1_still_open(prior, tmp_path):
    """The fixtures are what users have on disk: add to them, and never write them again."""
    clf = bt.load(FIXTURES / f"format-1-{prior}.nc")
    expected = np.load(FIXTURES / f"format-1-{prior}.npz")
    interval = clf.predict_interval(expected["X"])
    for name in ("mean", "lower", "upper"):
        np.testing.assert_allclose(interval[name], expected[name], atol=1e-5)
    np.testing.assert_allclose(clf.novelty_score(expected["X"]), expected["novelty"], atol=1e-6)
    assert clf.model_.coords["class"] == ("blue", "green", "red")
    clf.report(tmp_path / "report.html")
    thumbnails = 0 if prior in ("map", "laplace") else 6
    assert (tmp_path / "report.html").read_text("utf-8").count("image/jpeg") == thumbnails


@pytest.mark.parametrize(
    "name", ["2-unlabelled", "2-mixture", "2-online", "3-default", "3-environments", "3-online"]
)
@pytest.mark.filterwarnings("ignore:inference=.map.")
def test_classifiers_of_later_formats_still_open(name, tmp_path):
    version, kind = name.split("-")
    clf = bt.load(FIXTURES / f"format-{name}.nc")
    expected = np.load(FIXTURES / f"format-{version}.npz")
    interval = clf.predict_interval(expected["X"]).to_dataarray()
    np.testing.assert_allclose(interval, expected[kind], atol=1e-5)
    assert clf.model_.coords["class"] == ("blue", "green", "red")
    clf.report(tmp_path / "report.html", expected["X"])


@pytest.mark.parametrize("kind", ["gaussian", "student", "laplace"])
def test_priors_of_format_2_still_open(kind):
    prior, expected = bt.load(FIXTURES / f"format-2-{kind}.nc"), np.load(FIXTURES / "format-2.npz")
    np.testing.assert_allclose(prior.score_samples(expected["X"]), expected[kind])


def test_the_other_kinds_of_format_2_still_open():
    mixture, custom, network = (
        bt.load(FIXTURES / f"format-2-{kind}.nc") for kind in ("mixture-prior", "custom", "network")
    )
    assert mixture.score(np.zeros((1, 9))) == pytest.approx(-11.2137543)
    assert float(custom.parameters_["scale"]) == pytest.approx(0.9727, abs=1e-4)
    logits = network(torch.linspace(-1, 1, 3 * 32 * 32).view(1, 3, 32, 32))
    assert logits[0].tolist() == pytest.approx([193.031, -104.412, 185.692], rel=1e-4)


def test_file_names_and_thumbnails_are_left_out_unless_asked_for(tmp_path):
    def held(name):
        clf = bt.load(tmp_path / name)
        clf.report(tmp_path / "report.html")
        shown = (tmp_path / "report.html").read_text("utf-8")
        return "red/0.png" in clf.check_labels().index, "image/jpeg" in shown

    folder = image_folder(tmp_path / "photos")
    clf = bt.FewShotClassifier(tiny_network(), inference="map").fit(folder)
    clf.save(tmp_path / "plain.nc")
    clf.save(tmp_path / "whole.nc", data=True)
    bt.load(tmp_path / "whole.nc").save(tmp_path / "again.nc")
    assert [held(f"{name}.nc") for name in ("plain", "whole", "again")] == [
        (False, False),
        (True, True),
        (True, True),
    ]
    assert b"0.png" not in (tmp_path / "plain.nc").read_bytes()
    loaded = bt.load(tmp_path / "plain.nc").set_params(backbone=tiny_network())
    assert loaded.partial_fit(image_folder(tmp_path / "more", seed=1)).score(folder) == 1


def test_a_networks_file_is_found_beside_the_fit_and_its_folder_is_not_saved(tmp_path):
    (first := tmp_path / "private").mkdir()
    shutil.copy(FIXTURES / "format-2-network.nc", first / "net.nc")
    folder = image_folder(tmp_path / "photos")
    clf = bt.FewShotClassifier(first / "net.nc", inference="map").fit(folder)
    clf.save(first / "fit.nc")
    clf.report(first / "report.html")
    assert not any(b"private" in (first / name).read_bytes() for name in ("fit.nc", "report.html"))
    expected = clf.predict_proba(folder)
    moved = first.rename(tmp_path / "elsewhere")
    np.testing.assert_allclose(bt.load(moved / "fit.nc").predict_proba(folder), expected)


def test_a_subclass_saves_a_file_that_loads(task, tmp_path):
    class Mine(bt.FewShotClassifier):
        def __init__(self, note="mine"):
            super().__init__(None, inference="map")
            self.note = note

    clf = Mine().fit(*task[:2])
    clf.save(tmp_path / "fit.nc")
    loaded = bt.load(tmp_path / "fit.nc")
    assert loaded.backbone is None and loaded.inference == "map"
    np.testing.assert_array_equal(loaded.predict_proba(task[2]), clf.predict_proba(task[2]))


def test_what_the_schema_does_not_list_cannot_be_written(fitted, tmp_path):
    saved = fitted._to_saved(False)
    saved.groups["arrays"] = saved.groups["arrays"].rename({"task.loadings": "task.factor"})
    with pytest.raises(LookupError, match=r"task\.factor"):
        storage.write(tmp_path / "fit.nc", saved)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["1-hierarchical", "1-isotropic", "1-map", "2-environments", "2-mixture", "2-online"]
)
def test_an_old_fit_is_its_model_and_can_be_saved_again(name, tmp_path):
    bt.load(FIXTURES / f"format-{name}.nc").save(tmp_path / "again.nc")
    clf = bt.load(tmp_path / "again.nc")
    rows, model = clf._state.arrays.features[:3] + 0.1, clf.model_
    assert clf.framing == "crop" and {"prior", "log_likelihood"} <= set(clf.idata_.children)
    pm.set_data(clf.model_data(rows), model)
    options = {"progressbar": False, "compile_kwargs": {"mode": "FAST_COMPILE"}}
    drawn = pm.sample_posterior_predictive(
        clf.idata_, model, var_names="expected", predictions=True, **options
    )
    expected = drawn["predictions"]["expected"].mean(["chain", "draw"])[
        :, : clf._state.is_new.sum()
    ]
    found = bt.load(FIXTURES / f"format-{name}.nc").predict_proba(rows)[:, clf._state.is_new]
    np.testing.assert_allclose(found, expected, atol=1e-4)
