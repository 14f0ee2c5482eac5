import shutil

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image

import bayes_transfer as bt
from bayes_transfer.backbones.networks import BackboneUnavailableError, ImageBackbone, _load_named
from tests.samples import image_folder, picture, tiny_network


@pytest.fixture
def batches(monkeypatch, empty_cache):
    """The size of each batch of users' images that reaches a network."""
    sizes, embed = [], ImageBackbone.embed

    def counting(self, batch, device, half):
        if "signature" in vars(self):
            sizes.append(len(batch))
        return embed(self, batch, device, half)

    monkeypatch.setattr(ImageBackbone, "embed", counting)
    return sizes


def timm_features(model, images):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        hidden = model.eval().forward_features(torch.stack([transform(i) for i in images]))
        return model.forward_head(hidden, pre_logits=True)


def test_resnet18_matches_plain_timm(resnet18):
    images = [picture(0, (300, 200)), picture(1, (90, 400))]
    expected = timm_features(timm.create_model("resnet18.a1_in1k", pretrained=True), images)
    np.testing.assert_allclose(
        bt.extract_features(images, "resnet18", framing="crop"), expected, atol=1e-4
    )


@pytest.mark.parametrize(
    "name", ["test_vit", "mobilenetv3_small_050", "test_convnext", "swin_tiny_patch4_window7_224"]
)
def test_other_timm_models_use_their_own_preprocessing(name):
    model, images = timm.create_model(name), [picture(0), picture(1)]
    features = bt.extract_features(images, model, framing="crop")
    np.testing.assert_allclose(features, timm_features(model, images), atol=1e-4)


@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-3), (True, 0.04)])
def test_dinov2_matches_plain_transformers(bfloat16, tolerance, monkeypatch):
    import transformers

    monkeypatch.setattr("bayes_transfer.backbones.base._has_bfloat16", lambda: bfloat16)
    image = picture(0, (320, 256))
    try:
        features = bt.extract_features([image], framing="crop", cache=False)
    except BackboneUnavailableError:
        pytest.skip("the weights of dinov2-small cannot be downloaded")
    inputs = transformers.AutoImageProcessor.from_pretrained("facebook/dinov2-small")(
        image, return_tensors="pt"
    )
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained("facebook/dinov2-small")(**inputs)
    expected = expected.pooler_output.numpy()
    assert np.linalg.norm(features - expected) < tolerance * np.linalg.norm(expected)


def test_a_module_runs_in_evaluation_mode_and_is_left_as_it_was():
    network, images = tiny_network(), [picture(seed) for seed in range(5)]
    alone, together = (
        bt.extract_features(images, network, batch_size=n, cache=False) for n in (1, 5)
    )
    np.testing.assert_allclose(alone, together, atol=1e-5)
    assert network.training
    assert network[1].num_batches_tracked == 0


def test_every_form_of_input_gives_the_same_features(tmp_path):
    paths = sorted(image_folder(tmp_path).rglob("*.png"))
    pixels = np.stack([np.asarray(Image.open(path)) for path in paths])
    expected = bt.extract_features(tmp_path, tiny_network())
    assert expected.dims == ("sample", "feature")
    assert expected["sample"][0] == "blue/0.png"
    for images in (paths, map(str, paths), pixels, list(pixels), pixels.astype("u2") * 257):
        np.testing.assert_allclose(bt.extract_features(images, tiny_network()), expected, atol=1e-5)


def test_the_cache_follows_content_and_backbone(tmp_path, batches):
    folder = image_folder(tmp_path / "a")
    first = bt.extract_features(folder, tiny_network(), batch_size=4)
    assert batches == [4, 4, 1]

    moved = shutil.move(folder, tmp_path / "b")
    np.testing.assert_array_equal(bt.extract_features(moved, tiny_network()), first)
    picture(7).save(tmp_path / "b" / "blue" / "0.png")
    changed = (bt.extract_features(moved, tiny_network()) != first).any("feature")
    assert changed.to_numpy().tolist() == [True] + [False] * 8
    assert batches[3:] == [1]

    resized = tiny_network()
    resized.pretrained_cfg = {"input_size": (3, 20, 20)}
    for other in (tiny_network(seed=1), resized):
        bt.extract_features(moved, other, batch_size=9)
    assert batches[4:] == [9, 9]


def test_all_unreadable_files_are_named_at_once(tmp_path):
    folder = image_folder(tmp_path) / "red"
    (folder / "cut.png").write_bytes((folder / "0.png").read_bytes()[:200])
    (folder / "empty.jpg").touch()
    (folder / "empty too.JPG").touch()
    (folder / "page.jpeg").write_text("<html>Not found</html>")
    (folder / "gone.png").symlink_to(folder / "nowhere.png")
    with pytest.raises(ValueError, match="Cannot read 5 of 14") as error:
        bt.extract_features(tmp_path, tiny_network(), batch_size=2)
    for name in ("cut.png", "empty.jpg", "empty too.JPG", "page.jpeg", "gone.png"):
        assert name in str(error.value)


def test_a_long_strip_is_read_at_its_centre():
    strip = np.zeros((1, 2, 4001), np.uint8)
    strip[..., 1980:2021] = 200
    expected = bt.extract_features(np.full((1, 2, 2), 200, np.uint8), tiny_network())
    found = bt.extract_features(strip, tiny_network(), framing="crop")
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("size", [(64, 48), (160, 90), (90, 160), (600, 50)])
def test_every_edge_of_the_frame_is_seen(size):
    whole, network = np.asarray(picture(0, size)), tiny_network()
    expected = bt.extract_features([whole], network)
    for edge in np.s_[:, : size[0] // 12], np.s_[:, -size[0] // 12 :], np.s_[:4], np.s_[-4:]:
        changed = whole.copy()
        changed[edge] = 255
        assert abs(bt.extract_features([changed], network) - expected).max() > 1e-3


def test_a_long_picture_is_the_mean_of_its_tiles():
    left, right = (np.full((32, 32, 3), shade, np.uint8) for shade in (0, 255))
    apart = bt.extract_features([left, right], tiny_network()).mean("sample")
    together = bt.extract_features([np.hstack([left, right])], tiny_network())[0]
    np.testing.assert_allclose(together, apart, atol=0.02)


@pytest.mark.parametrize(("name", "width"), [("resnet18", 512), ("mobilenet_v3_small", 1024)])
def test_a_torchvision_classifier_gives_features_and_not_logits(name, width):
    model = torchvision.models.get_model(name)
    assert bt.extract_features([picture()], model).shape == (1, width)
    assert bt.fewshot.softmax_weights(model).shape == (1000, width)
    assert model(torch.zeros(2, 3, 32, 32)).shape == (2, 1000)


def test_unreadable_files_can_be_skipped_with_a_row_each(tmp_path):
    folder = image_folder(tmp_path) / "red"
    expected = bt.extract_features(folder, tiny_network())
    (folder / "0a.jpg").touch()
    with pytest.warns(UserWarning, match="0a.jpg"):
        found = bt.extract_features(folder, tiny_network(), unreadable="skip")
    assert found.isnull().all("feature").values.tolist() == [False, True, False, False]
    assert found.dropna("sample").identical(expected)


def test_features_of_another_source_are_refused(tmp_path, resnet18):
    folder, y = image_folder(tmp_path), np.arange(9) // 3
    whole, cropped = (bt.extract_features(folder, "resnet18", framing=f) for f in ("whole", "crop"))
    for backbone in ("auto", None):
        clf = bt.FewShotClassifier(backbone, inference="map").fit(whole, y)
        with pytest.raises(ValueError, match=r"framing='crop'.*framing='whole'"):
            clf.predict(cropped[:2])
    with pytest.raises(ValueError, match=r"resnet18.*resnet34"):
        bt.FewShotClassifier("resnet34").fit(whole, y)
    clf = bt.FewShotClassifier(inference="map").fit(whole, y)
    np.testing.assert_allclose(clf.predict_proba(folder), clf.predict_proba(whole))


def test_loading_a_backbone_leaves_torchs_random_state(resnet18, empty_cache):
    _load_named.cache_clear()
    before = torch.get_rng_state()
    bt.extract_features([picture()], "resnet18")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backbone": "resnet81"}, "Unknown backbone.*resnet18"),
        ({"backbone": None}, "torch.nn.Module"),
        ({"backbone": tiny_network(), "device": "abacus"}, "device='abacus'"),
        ({"backbone": tiny_network(), "batch_size": 0}, "batch_size"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        bt.extract_features([picture()], **arguments)
