import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import bayes_transfer as bt
from bayes_transfer.backbones.trained import BaseNetwork
from bayes_transfer.fewshot import train_backbone
from bayes_transfer.fewshot.training import augment
from tests.benchmarks import thesis
from tests.samples import image_folder, picture

SMALL = {"size": 32, "batch_size": 6, "device": "cpu", "progressbar": False}
# Kills itself in the second epoch, with no chance to clean up.
KILLED = """
import os, signal, sys, bayes_transfer as bt
from bayes_transfer.fewshot import training
calls, augment = iter(range(4, -1, -1)), training.augment
training.augment = lambda x: augment(x) if next(calls) else os.kill(os.getpid(), signal.SIGKILL)
settings = {"size": 32, "batch_size": 6, "epochs": 3, "device": "cpu", "random_state": 0}
bt.fewshot.train_backbone(sys.argv[1], checkpoint=sys.argv[2], **settings)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return image_folder(tmp_path_factory.mktemp("base"), shots=6)


@pytest.mark.parametrize(
    ("architecture", "size", "maps", "convolutions", "width"),
    [
        ("vgg", 32, [(64, 16), (64, 8), (128, 4), (128, 2)], 8, 128),
        ("vgg", 84, [(32, 42), (64, 21), (128, 11), (128, 6), (128, 3)], 10, 256),
        ("resnet34", 84, [(32, 42), (64, 21), (128, 11), (256, 6)], 33, 256),
    ],
)
def test_the_networks_have_the_sizes_of_tables_b4_and_b5(
    architecture, size, maps, convolutions, width
):
    network, seen = BaseNetwork(architecture, size, np.arange(80)).eval(), []
    values = torch.zeros(1, 3, size, size)
    for layer in network.body:
        values = layer(values)
        if type(layer).__name__ in ("MaxPool2d", "BasicBlock"):
            seen.append(tuple(values.shape[1:3]))
    assert list(dict.fromkeys(seen)) == maps
    assert sum(p.ndim == 4 and p.shape[-1] > 1 for p in network.parameters()) == convolutions
    assert network.head.weight.shape == (80, width) == (80, values.shape[1])


@pytest.mark.parametrize("architecture", ["vgg", "resnet34"])
def test_a_trained_network_is_a_backbone_with_a_prior(architecture, folder, tmp_path):
    state = torch.get_rng_state()
    rate = 0.01 if architecture == "resnet34" else None
    network = train_backbone(
        folder, architecture=architecture, epochs=6, learning_rate=rate, random_state=0, **SMALL
    )
    assert torch.equal(state, torch.get_rng_state())
    assert network.history_[-1]["accuracy"] > 0.8
    network.save(tmp_path / "net.nc")
    new = image_folder(tmp_path / "new", seed=1)
    features = bt.extract_features(new, network, cache=False)
    for twin in (bt.load(tmp_path / "net.nc"), tmp_path / "net.nc"):
        np.testing.assert_allclose(bt.extract_features(new, twin, cache=False), features, atol=1e-5)
    guesses = network.classes_[(features.values @ network.prior_.weights_.T).argmax(axis=1)]
    assert guesses.tolist() == ["blue"] * 3 + ["green"] * 3 + ["red"] * 3
    clf = bt.FewShotClassifier(tmp_path / "net.nc", prior=network.prior_, inference="map").fit(new)
    clf.save(tmp_path / "fit.nc")
    assert bt.load(tmp_path / "fit.nc").score(folder) > 0.9


def test_training_resumes_after_a_kill_as_if_unbroken(folder, tmp_path):
    path = tmp_path / "checkpoint.nc"
    assert (
        subprocess.run([sys.executable, "-c", KILLED, folder, path]).returncode == -signal.SIGKILL
    )
    assert len(bt.load(path).history_) == 1
    with pytest.raises(ValueError, match="differs in epochs"):
        train_backbone(folder, epochs=4, checkpoint=path, **SMALL)
    with pytest.raises(ValueError, match="differs in images or labels"):
        train_backbone(image_folder(tmp_path / "other"), epochs=3, checkpoint=path, **SMALL)
    resumed = train_backbone(folder, epochs=3, checkpoint=path, **SMALL)
    unbroken = train_backbone(folder, epochs=3, random_state=0, **SMALL)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict())


def test_augmentation_flips_and_shifts_within_its_margin():
    pixels = torch.zeros(500, 3, 32, 32)
    pixels[:, :, 10, 8] = 1
    with torch.random.fork_rng():
        torch.manual_seed(0)
        brightest = augment(pixels).sum(dim=1).flatten(1).argmax(dim=1)
    assert set((brightest // 32).tolist()) == set(range(7, 14))
    assert set((brightest % 32).tolist()) == {*range(5, 12), *range(20, 27)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architecture": "alexnet"}, "'vgg', 'resnet34'"),
        ({"learning_rate": 0}, "positive"),
        ({"learning_rate": 1e3}, "diverged.*lower learning_rate"),
        ({"checkpoint": "nowhere/net.nc"}, "does not exist"),
    ],
)
def test_bad_input_names_its_cause(folder, settings, message):
    with pytest.raises(ValueError, match=message):
        train_backbone(folder, epochs=2, **SMALL, **settings)


def test_the_mini_imagenet_protocol_runs_on_a_stand_in(tmp_path, capsys):
    names = [*thesis.MINI_IMAGENET_NEW, "n01532829", "n01558993", "n01704323"]
    for c, name in enumerate(names):
        (tmp_path / "images" / name).mkdir(parents=True)
        for i in range(25 if c < 20 else 2):
            picture([c, i % 3], size=(8, 8)).save(tmp_path / "images" / name / f"{i}.png")
    thesis.mini_imagenet(tmp_path / "images", tmp_path / "out", "vgg", epochs=1, episodes=2)
    assert bt.load(tmp_path / "out" / "vgg.nc").classes_.tolist() == names[20:]
    assert "| nearest-neighbour |" in capsys.readouterr().out
    assert (tmp_path / "out" / "episodes.png").exists()
