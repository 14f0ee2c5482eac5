"""Small simulated inputs."""

import numpy as np
import torch
from PIL import Image


def embeddings(rng, shots, width=64, queries=20, separation=0.7):
    """Labelled rows and classes, then new ones: Gaussian classes with a falling spectrum."""
    spectrum = np.arange(1, width + 1) ** -0.35
    means = separation * rng.normal(size=(len(shots), width))
    y, truth = (np.repeat(np.arange(len(shots)), n) for n in (shots, queries))
    X, new = ((means[c] + rng.normal(size=(len(c), width))) * spectrum for c in (y, truth))
    return X, y, new, truth


def picture(seed=0, size=(48, 32), tint=(0, 0, 0)):
    """A smooth, asymmetric colour image, which lossy formats keep well."""
    coarse = np.random.default_rng(seed).integers(0, 150, (3, 4, 3)) + tint
    return Image.fromarray(coarse.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def image_folder(root, classes=("red", "green", "blue"), shots=3, seed=0):
    """One subfolder of tinted pictures per class."""
    for c, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for i in range(shots):
            picture([seed, c, i], tint=100 * np.eye(3)[c]).save(root / name / f"{i}.png")
    return root


def tiny_network(seed=0):
    """A backbone of 32 features, left in training mode."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = torch.nn.Sequential(
            torch.nn.Conv2d(3, 32, 3), torch.nn.BatchNorm2d(32), torch.nn.ReLU(), torch.nn.Dropout()
        )
    network.pretrained_cfg = {"input_size": (3, 16, 16)}
    return network
