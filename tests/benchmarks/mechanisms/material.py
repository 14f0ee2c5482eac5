"""The digits, the fixed classifier, and distortions that are not among the thesis's ten."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from torch import nn

from bayes_transfer.runtime.files import cache_directory

IMAGES = Path(__file__).parents[4] / "shared" / "data" / "images"


@cache
def load(name):
    """Images, with those of 28 pixels padded to 32 as in the thesis, and labels."""
    with np.load(IMAGES / f"{name}.npz") as data:
        images, labels = data["images"], data["labels"]
    return (np.pad(images, [(0, 0), (2, 2), (2, 2)]) if images.ndim == 3 else images), labels


@cache
def classifier():
    """A small CNN, trained on the clean half of MNIST with no augmentation."""
    torch.manual_seed(0)
    layers = []
    for before, after in [(1, 16), (16, 32)]:
        layers += [nn.Conv2d(before, after, 5), nn.MaxPool2d(2), nn.BatchNorm2d(after), nn.ReLU()]
    layers += [nn.Flatten(), nn.Linear(800, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 10)]
    network = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    file = cache_directory() / "mnist-classifier.pt"
    if not file.exists():
        images, labels = (torch.tensor(part[:30_000]) for part in load("mnist-train"))
        optimiser = torch.optim.Adam(network.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=2000)
        for rows in torch.randint(30_000, (2000, 64)):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(images[rows, None] / 255), labels[rows]).backward()
            optimiser.step()
            schedule.step()
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(network.state_dict(), file)
    network.load_state_dict(torch.load(file))
    return network.eval().requires_grad_(False)


def classify(images):
    batches = torch.tensor(images)[:, None].split(500)
    return torch.cat([classifier()(batch / 255).argmax(1) for batch in batches]).numpy()


def each(function, *arguments, **options):
    return lambda x, rng: np.stack([function(image, *arguments, **options) for image in x])


def turn(degrees):
    return each(ndimage.rotate, degrees, reshape=False, order=1)


def affine(matrix):
    offset = 15.5 - np.array(matrix) @ [15.5, 15.5]
    return each(ndimage.affine_transform, matrix, offset, order=1)


def salt_and_pepper(x, rng):
    return np.where(rng.random(x.shape) < 0.25, rng.integers(2, size=x.shape), x)


ROWS = np.arange(32)[:, None]

# These were in view while the default was designed.
DEVELOPMENT = {
    "none": lambda x, rng: x,
    "blur": each(ndimage.gaussian_filter, 1.6),
    "haze": lambda x, rng: 0.45 + 0.25 * x,
    "turn 35": turn(35),
    "salt and pepper": salt_and_pepper,
    "stripes": lambda x, rng: x + 0.6 * (ROWS % 4 == 0),
    "shift 6, -2": each(ndimage.shift, (6, -2), order=0),
    "mirror": lambda x, rng: x[:, :, ::-1],
    "shrink": affine([[1.5, 0], [0, 1.5]]),
}
# These were not.
UNSEEN = {
    "thicken": each(ndimage.grey_dilation, 4),
    "dim": lambda x, rng: 0.15 * x,
    "shear": affine([[1, 0], [0.8, 1]]),
    "quarter turn": lambda x, rng: np.rot90(x, axes=(1, 2)),
    "motion blur": each(ndimage.uniform_filter, (1, 7)),
    "chequers": lambda x, rng: 0.6 * x + 0.4 * ((ROWS // 2 + ROWS.T // 2) % 2),
    "ramp": lambda x, rng: x + ROWS.T / 40,
    "inverted and shifted": lambda x, rng: 1 - np.roll(x, (-3, 5), axis=(1, 2)),
}
COLOUR = {
    "warm cast": lambda x, rng: x * [1, 0.75, 0.45],
    "dark": lambda x, rng: 0.5 * x**1.5,
    "fog": lambda x, rng: 0.5 + 0.4 * x,
    "noise": lambda x, rng: x + 0.15 * rng.normal(size=x.shape),
    "blur": each(ndimage.gaussian_filter, (1, 1, 0)),
}
