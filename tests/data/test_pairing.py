"""Labels, targets and sites reach their own rows and files, or are refused."""

import io

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from bayes_transfer.data import validation
from bayes_transfer.data.environments import read_environments
from bayes_transfer.data.images.finding import find_images
from bayes_transfer.data.pairing import paired
from bayes_transfer.data.tables.sites import SiteTable
from bayes_transfer.data.validation import read_groups
from tests.samples import picture

LABELS = {f"img{i}.png": f"class {i % 3}" for i in range(1, 13)}
SERIES = pd.Series(LABELS)


@pytest.fixture
def photos(tmp_path):
    for name in LABELS:
        picture().save(tmp_path / name)
    return find_images(tmp_path)


@pytest.mark.parametrize(
    "labels",
    [
        LABELS,
        SERIES,
        SERIES.rename(lambda name: name.removesuffix(".png")),
        SERIES.rename_axis("file").reset_index(name="species").iloc[:, ::-1],
        SERIES.rename_axis("photo").reset_index(name="Label").assign(by="Ann"),
    ],
)
def test_labels_follow_their_files(photos, labels):
    assert validation.labels_of(photos, labels).tolist() == [LABELS[n] for n in photos.names]


def test_labels_follow_paths_and_features(photos, tmp_path):
    expected = [LABELS[name] for name in photos.names]
    by_path = {tmp_path / name: label for name, label in LABELS.items()}
    features = xr.DataArray(np.eye(12), {"sample": photos.names}, ("sample", "feature"))
    for rows in (photos, find_images(photos.sources), validation.read_features(features)):
        assert validation.labels_of(rows, by_path).tolist() == expected
        assert validation.labels_of(rows, SERIES).tolist() == expected
    assert validation.labels_of(find_images(photos.sources), expected).tolist() == expected


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (SERIES.tolist(), "which file"),
        (SERIES.reset_index(drop=True), "which file"),
        (SERIES[1:], r"no entry for 1 of the 12 files, such as \['img1.png'\]"),
        (pd.concat([SERIES, pd.Series({"img1.png": "other"})]), "two different values"),
    ],
)
def test_labels_that_cannot_be_paired(photos, labels, message):
    with pytest.raises(ValueError, match=message):
        validation.labels_of(photos, labels)


def test_a_name_that_fits_two_files_is_refused(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        picture().save(tmp_path / folder / "1.png")
    with pytest.raises(ValueError, match="fits several files"):
        paired({"1.png": "x"}, find_images(tmp_path), "y")
    assert paired({"b\\1.png": "x"}, find_images(tmp_path), "y", optional=True).tolist() == [
        None,
        "x",
    ]


@pytest.mark.parametrize(
    "form",
    [
        "{}.PNG",
        "/home/ann/survey/{}.png",
        "C:\\Users\\Ann\\My survey\\{}.PNG",
        "s3://survey/{}.png",
        "/data/upload/1/0a1b2c3d-{}.png",
        "/data/local-files/?d={}%2Epng",
    ],
)
def test_names_as_other_programs_and_machines_write_them(photos, form):
    named = SERIES.rename(lambda name: form.format(name.removesuffix(".png")))
    for labels in (named, named.rename_axis("image").reset_index(name="choice").assign(id=1)):
        assert validation.labels_of(photos, labels).tolist() == [LABELS[n] for n in photos.names]


@pytest.mark.parametrize(
    "names",
    [
        ["/old/cam1/img1.png", "/old/cam2/img1.png"],
        ["/data/upload/1/0a1b2c3d-img1.png", "/data/upload/1/ffffffff-img1.png"],
        ["IMG1.png", "img1.PNG"],
        ["train/img1.png"],
        ["/old/{folder}/img2.png", "/old/other/img1.png"],
    ],
)
def test_a_name_that_may_be_another_photos_is_shown_and_not_paired(photos, names, tmp_path):
    audit = {name.format(folder=tmp_path.name): str(i) for i, name in enumerate(names)}
    with pytest.raises(ValueError, match=f"fit no one image.*{names[-1].lstrip('/')}"):
        paired(audit | {"img3.png": "x"}, photos, "audit", optional=True, strict=True)


ROWS = "".join(f"{name},{label}\n" for name, label in LABELS.items())


@pytest.mark.parametrize("header", ["infer", None])
@pytest.mark.parametrize(
    "text",
    [
        ROWS,
        ROWS.replace(".png", ""),
        f"Survey of May,\n,\nphoto,species\n{ROWS},\n",
        f"Survey,May\nphoto,Label\n{ROWS.replace('.png', '')}",
    ],
)
def test_the_header_may_be_absent_or_below_a_title(photos, text, header):
    labels = pd.read_csv(io.StringIO(text), header=header)
    assert validation.labels_of(photos, labels).tolist() == [LABELS[n] for n in photos.names]


@pytest.mark.parametrize("labels", [[None, None], ["cat", None]])
def test_labels_in_the_wrong_column_are_refused(photos, labels):
    sheet = pd.DataFrame({"image": ["img1.png", "img2.png"], "label": labels})
    with pytest.raises(ValueError, match="column 'checked' is filled in"):
        paired(sheet.assign(checked=[None, "cat"]), photos, "audit", optional=True)


def test_notes_and_predictions_beside_the_labels_are_not_labels(photos):
    sheet = pd.DataFrame({"image": ["img1.png", "img2.png"], "label": ["cat", None]})
    sheet = sheet.assign(prediction="cat", note=[None, "blurred"])
    assert paired(sheet, photos, "audit", optional=True).dropna().to_dict() == {0: "cat"}


def test_row_numbers_are_not_taken_for_file_names(tmp_path):
    for i in range(3):
        picture().save(tmp_path / f"{i}.png")
    sheet = pd.DataFrame({"row": [0, 1, 2], "photo": [2, 0, 1], "label": [*"abc"]})
    with pytest.raises(ValueError, match="Give it one of file names"):
        paired(sheet, find_images(tmp_path), "y")
    assert paired(sheet[["photo", "label"]], find_images(tmp_path), "y").tolist() == [*"bca"]


def table(index):
    x = np.random.default_rng(0).normal(size=12)
    return pd.DataFrame({"x": x, "y": 2 * x, "site": np.where(x > 0, "a", "b")}, index)


def assert_paired(read):
    rows = read.sample()
    np.testing.assert_allclose(rows.target, 2 * rows.values[:, 0])
    assert len(rows.site) == 12 and (rows.site == (rows.target <= 0)).all()


def test_series_are_paired_by_index():
    rows = table(list("abcdefghijkl"))
    assert_paired(SiteTable.read(rows[["x"]], rows["y"][::-1], rows["site"].sort_values()))
    assert_paired(SiteTable.read(rows[["x"]].reset_index(drop=True), rows["y"], rows["site"]))
    shuffled = table(np.arange(12)[::-1])
    assert_paired(SiteTable.read(shuffled[["x"]].to_numpy(), shuffled["y"], shuffled["site"]))


@pytest.mark.parametrize("index", [range(12), [1, 2, 3] * 4])
def test_an_index_that_may_not_be_names_is_refused_in_another_order(index):
    rows = table(index)
    with pytest.raises(ValueError, match=r"y.loc\[X.index\]"):
        SiteTable.read(rows[["x"]], rows["y"].sort_values(), rows["site"])


def test_dask_series_whose_index_repeats_in_each_file(tmp_path):
    rows = table(range(12))
    for i in range(3):
        rows[4 * i : 4 * i + 4].to_csv(tmp_path / f"{i}.csv", index=False)
    first, second = (dd.read_csv(tmp_path / "*.csv") for _ in range(2))
    assert_paired(SiteTable.read(first[["x"]], second["y"], first["site"]))
    with pytest.raises(ValueError, match="same rows"):
        SiteTable.read(first[["x"]], second["y"][second["y"] > 0], first["site"])


def test_one_rule_says_which_sites_are_the_same():
    sites = [7, "7", "A", "A ", "Basel", "BASEL", 7.0, "a"]
    with pytest.warns(UserWarning, match="spellings"):
        table = SiteTable.read(np.arange(8.0)[:, None], np.arange(8), sites)
        names, codes = read_environments(sites, 8)
        classical = read_groups("site", sites, 8)[0]
    assert table.sites == names == ["7", "A", "Basel", "a"]
    assert table.counts.tolist() == [[3, 2, 2, 1]]
    assert codes.tolist() == classical.tolist() == [0, 0, 1, 1, 2, 2, 0, 3]


def test_new_labels_take_the_spelling_of_known_classes():
    joined = validation.join_labels(np.array(["Banana", "7"]), np.array(["banana ", "fig", "7"]))
    assert joined.tolist() == ["Banana", "7", "Banana", "fig", "7"]


def test_declared_categories_keep_their_order_and_their_spellings():
    health = pd.Categorical(["well", "ill"] * 2, ["well", "unused", "ill"], ordered=True)
    X = pd.DataFrame({"health": health, "type": pd.Categorical(["AABB", "aabb"] * 2)})
    read = SiteTable.read(X, health, list("aabb"), categorical=True)
    assert read.ordered and read.classes == ["well", "ill"]
    assert read.schema.levels == [["well", "ill"], ["AABB", "aabb"]]
    assert read.sample().target.tolist() == [0, 1, 0, 1]


def test_a_column_may_be_called_gaps():
    table = pd.DataFrame({"gaps": [1, 2]}, ["a", "b"])
    assert paired(pd.Series([4, 3], ["b", "a"]), table, "y").tolist() == [3, 4]
