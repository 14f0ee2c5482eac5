import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import bayes_transfer as bt
from bayes_transfer.fewshot.backbones import Backbone, BackboneUnavailableError
from tests.samples import image_folder, picture, tiny_network


@pytest.fixture
def batches(monkeypatch, empty_cache):
    """The size of each batch of users' images that reaches a network."""
    sizes, embed = [], Backbone.embed

    def counting(self, batch, device):
        if "signature" in vars(self):
            sizes.append(len(batch))
        return embed(self, batch, device)

    monkeypatch.setattr(Backbone, "embed", counting)
    return sizes


def timm_features(model, images):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        hidden = model.eval().forward_features(torch.stack([transform(i) for i in images]))
        return model.forward_head(hidden, pre_logits=True)


def test_resnet18_matches_plain_timm(resnet18):
    images = [picture(0, (300, 200)), picture(1, (90, 400))]
    expected = timm_features(timm.create_model("resnet18.a1_in1k", pretrained=True), images)
    np.testing.assert_allclose(bt.extract_features(images), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["test_vit", "mobilenetv3_small_050", "test_convnext"])
def test_other_timm_models_use_their_own_preprocessing(name):
    model, images = timm.create_model(name), [picture(0), picture(1)]
    features = bt.extract_features(images, model)
    np.testing.assert_allclose(features, timm_features(model, images), atol=1e-4)


def test_dinov2_matches_plain_transformers():
    import transformers

    image = picture(0, (320, 256))
    try:
        features = bt.extract_features([image], "dinov2-small")
    except BackboneUnavailableError:
        pytest.skip("the weights of dinov2-small cannot be downloaded")
    inputs = transformers.AutoImageProcessor.from_pretrained("facebook/dinov2-small")(
        image, return_tensors="pt"
    )
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained("facebook/dinov2-small")(**inputs)
    np.testing.assert_allclose(features, expected.pooler_output, atol=1e-2)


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
    np.testing.assert_allclose(bt.extract_features(strip, tiny_network()), expected, atol=1e-5)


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
