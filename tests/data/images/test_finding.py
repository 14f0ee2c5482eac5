import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from bayes_transfer.data.images.finding import find_images, is_images
from tests.samples import image_folder, picture


def test_clutter_is_ignored_without_a_word(tmp_path, recwarn):
    clean = find_images(image_folder(tmp_path), labelled=True)
    for folder in (tmp_path, tmp_path / "red"):
        for name in ("._0.png", ".DS_Store", "Thumbs.db"):
            (folder / name).write_bytes(b"\0\5\26\7")
        for name in ("__MACOSX", ".ipynb_checkpoints"):
            (folder / name).mkdir()
            picture().save(folder / name / "0.png")
    (tmp_path / "LICENSE.txt").write_text("CC BY")
    found = find_images(tmp_path, labelled=True)
    assert (found.sources, found.labels.tolist()) == (clean.sources, clean.labels.tolist())
    assert not recwarn


def test_images_are_found_at_any_depth_and_under_any_suffix(tmp_path):
    image_folder(tmp_path, shots=1)
    (tmp_path / "red" / "2024").mkdir()
    picture().save(tmp_path / "red" / "2024" / "scan", format="PNG")
    picture().save(tmp_path / "red" / "photo.txt", format="JPEG")
    (tmp_path / "red" / "loop").symlink_to(tmp_path / "red")
    found = find_images(tmp_path, labelled=True)
    assert found.names[found.labels == "red"].tolist() == [
        "red/0.png",
        "red/2024/scan",
        "red/photo.txt",
    ]


def test_other_files_are_named_when_skipped(tmp_path):
    (image_folder(tmp_path) / "red" / "notes.txt").write_text("taken in May")
    with pytest.warns(UserWarning, match=r"notes\.txt"):
        assert len(find_images(tmp_path, labelled=True)) == 9


def test_class_names_stay_text_in_one_unicode_form(tmp_path):
    image_folder(tmp_path, ("007", "NA", unicodedata.normalize("NFD", "café")), shots=1)
    assert find_images(tmp_path, labelled=True).labels.tolist() == ["007", "NA", "café"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: picture().save(root / "stray.png"), r"in no class folder.*stray\.png"),
        (lambda root: (root / "empty").mkdir(), "hold no images.*empty"),
    ],
)
def test_a_folder_that_is_not_laid_out_by_class(tmp_path, spoil, message):
    spoil(image_folder(tmp_path))
    with pytest.raises(ValueError, match=message):
        find_images(tmp_path, labelled=True)


def test_one_level_too_high_or_too_low(tmp_path):
    image_folder(tmp_path / "photos")
    with pytest.raises(ValueError, match="pass that folder"):
        find_images(tmp_path, labelled=True)
    with pytest.raises(ValueError, match="no class subfolders"):
        find_images(tmp_path / "photos" / "red", labelled=True)
    with pytest.raises(ValueError, match="does not exist"):
        find_images(tmp_path / "fotos")


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.zeros((2, 8, 8, 3)), "float64"),
        (np.zeros((2, 3, 8, 8), np.uint8), "channels come first"),
        (np.zeros((8, 8, 3), np.uint8), "one colour image"),
        (np.zeros((8, 8), np.uint8), "N x H x W"),
        ([], "No images"),
        (3, "got int"),
    ],
)
def test_ambiguous_arrays_are_refused(images, message):
    with pytest.raises((ValueError, TypeError), match=message):
        find_images(images)


def test_images_are_told_from_features():
    images = [
        "folder",
        ["a.png"],
        pd.Series(["a.png"]),
        np.zeros((2, 8, 8)),
        [picture()],
        [np.eye(4)],
    ]
    features = [np.zeros((2, 8), np.uint8), [[1.0, 2.0]], pd.DataFrame({"a": [1.0]})]
    assert all(map(is_images, images))
    assert not any(map(is_images, features))


def test_parts_of_a_data_set_are_not_classes(tmp_path):
    for part in ("train", "Val", "test"):
        image_folder(tmp_path / "set" / part, shots=1)
    with pytest.raises(ValueError, match=r"parts of a data set.*set.train"):
        find_images(tmp_path / "set", labelled=True)
    assert find_images(tmp_path / "set").labels is None
    image_folder(tmp_path / "vehicles", ("train", "bus"), shots=1)
    assert find_images(tmp_path / "vehicles", labelled=True).labels.tolist() == ["bus", "train"]


def test_raw_twins_and_links_into_the_tree_add_no_photos(tmp_path):
    clean = find_images(image_folder(tmp_path / "photos"), labelled=True).names.tolist()
    red = tmp_path / "photos" / "red"
    picture().save(red / "0.NEF", format="TIFF")
    for name, target in {"up": "..", "further": "../..", "other": "../green"}.items():
        (red / name).symlink_to(target)
    for images in (tmp_path / "photos", tmp_path / "photos" / "*" / "*"):
        assert find_images(images, labelled=True).names.tolist() == clean


@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("x.jpg", "x.png"),
        ("x.png", "X.tif"),
        ("x.png", "x_mask.png"),
        ("images/x.jpg", "masks/x.png"),
    ],
)
def test_a_mask_is_not_a_photo(tmp_path, photo, mask):
    for name, image in {photo: picture(), mask: Image.fromarray(np.eye(32, dtype="u1"))}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        image.save(tmp_path / name)
    with pytest.warns(UserWarning, match=rf"{Path(mask).name} \(skipped\)"):
        assert find_images(tmp_path).names.tolist() == [photo]


def test_two_photos_of_one_name_are_kept_and_named(tmp_path):
    picture(1).save(tmp_path / "1.jpg")
    picture(2).save(tmp_path / "1.png")
    with pytest.warns(UserWarning, match=r"1\.jpg and .*1\.png\.$"):
        assert find_images(tmp_path).names.tolist() == ["1.jpg", "1.png"]


def test_a_class_may_be_a_link_to_elsewhere(tmp_path):
    image_folder(tmp_path / "store", shots=1)
    image_folder(tmp_path / "photos", ["own"], shots=1)
    (tmp_path / "photos" / "linked").symlink_to(tmp_path / "store" / "red")
    assert find_images(tmp_path / "photos", labelled=True).labels.tolist() == ["linked", "own"]


def test_patterns_and_paths_give_relative_names(tmp_path):
    root = image_folder(tmp_path / "photos [1]")
    found = find_images(f"{root}/**/1.png", labelled=True)
    assert found.names.tolist() == ["blue/1.png", "green/1.png", "red/1.png"]
    assert find_images(found.sources).names.tolist() == found.names.tolist()
    assert find_images(found.sources[0]).names.tolist() == ["1.png"]
    with pytest.raises(ValueError, match="No image matches"):
        find_images(f"{root}/*.gif")


def test_going_on_past_unreadable_files(tmp_path):
    (image_folder(tmp_path, shots=1) / "green" / "cut.jpg").write_bytes(b"\xff\xd8")
    found = find_images(tmp_path)
    with pytest.warns(UserWarning, match="green/cut.jpg"):
        assert found.without(found.faults()).labels.tolist() == ["blue", "green", "red"]


def test_a_list_may_hold_patterns_and_then_has_no_order_of_the_users(tmp_path):
    root = image_folder(tmp_path)
    found = find_images([root / "red" / "[01].png", root / "blue" / "0.png"])
    assert found.names.tolist() == ["red/0.png", "red/1.png", "blue/0.png"] and found.listed
