"""The thesis's two base networks (Tables B.4 and B.5), and their place in the file format."""

from itertools import pairwise
from typing import Self

import numpy as np
import torch
from timm.models.resnet import BasicBlock
from torch import nn

from bayes_transfer import storage
from bayes_transfer.priors.gaussian import GaussianPrior
from bayes_transfer.runtime.files import PathLike
from bayes_transfer.runtime.tensors import seeded
from bayes_transfer.storage.checkpoints import load_state, pack_state

# By image size: the channels of each pair of convolutions, and the widths of the dense layers.
_VGG = {32: ((64, 64, 128, 128), (256, 128)), 84: ((32, 64, 128, 128, 128), (512, 256))}
SIZES = tuple(_VGG)
# Pixels from 0 to 1 are standardised as if they had this mean and standard deviation.
MEAN, SD = 0.5, 0.25


def _vgg(size: int) -> tuple[nn.Sequential, int]:
    channels, (hidden, width) = _VGG[size]
    layers: list[nn.Module] = []
    for before, after in pairwise((3, *channels)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.ELU(inplace=True)]
        # ELU is increasing, so pooling first gives the same for a quarter of the exponentials.
        layers += [nn.Conv2d(after, after, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True), nn.ELU()]
        size = -(-size // 2)
    layers += [nn.Flatten(), nn.Dropout(0.5), nn.Linear(channels[-1] * size**2, hidden), nn.ELU()]
    layers += [nn.Dropout(0.5), nn.Linear(hidden, width), nn.ELU()]
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.Linear):  # There is no batch norm to keep the scale.
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
            nn.init.zeros_(layer.bias)
    return nn.Sequential(*layers), width


def _resnet34(size: int) -> tuple[nn.Sequential, int]:
    layers: list[nn.Module] = [nn.Conv2d(3, 32, 5, 2, 2, bias=False), nn.BatchNorm2d(32), nn.ReLU()]
    for before, after in pairwise([32] * 4 + [64] * 4 + [128] * 6 + [256] * 3):
        stride, shortcut = after // before, None
        if stride > 1:
            projection = nn.Conv2d(before, after, 1, stride, bias=False)
            shortcut = nn.Sequential(projection, nn.BatchNorm2d(after))
        layers.append(block := BasicBlock(before, after, stride, shortcut))
        block.zero_init_last()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()), 256


ARCHITECTURES = {"vgg": _vgg, "resnet34": _resnet34}


class BaseNetwork(nn.Module):
    """A network from `train_backbone`. Pass it, or the file that it saves, as ``backbone=``.

    Attributes
    ----------
    classes_ : ndarray
        The base classes, in the order of the network's outputs.
    history_ : list of dict
        The mean ``loss`` and ``accuracy`` on the augmented training images, per epoch.
    prior_ : GaussianPrior
        The isotropic prior of its softmax weights.
    """

    def __init__(self, architecture: str, size: int, classes: np.ndarray) -> None:
        super().__init__()
        self.architecture, self.size, self.classes_ = architecture, size, classes
        self.history_: list[dict[str, float]] = []
        self.body, width = ARCHITECTURES[architecture](size)
        self.head: nn.Module = nn.Linear(width, len(classes), bias=False)
        self.pretrained_cfg = {
            "input_size": (3, size, size),
            "mean": (MEAN,) * 3,
            "std": (SD,) * 3,
            "crop_pct": 1.0,
        }

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(images))

    def get_classifier(self) -> nn.Module:
        """The softmax layer, as in timm."""
        return self.head

    def reset_classifier(self, num_classes: int) -> None:
        """Replace the softmax layer, as in timm; with 0 the network returns its features."""
        width = self.head.in_features
        self.head = nn.Linear(width, num_classes, bias=False) if num_classes else nn.Identity()

    @property
    def prior_(self) -> GaussianPrior:
        return GaussianPrior().fit(self.head.weight)

    def save(self, path: PathLike) -> None:
        """Write the network to one netCDF file that `bayes_transfer.load` restores."""
        saved = storage.Saved("BaseNetwork", self._settings(), {"state": pack_state(self)})
        storage.write(path, saved)

    def _settings(self) -> dict[str, object]:
        return {
            "architecture": self.architecture,
            "size": self.size,
            "classes": self.classes_,
            "class_dtype": self.classes_.dtype.str,
            "history": self.history_,
        }

    @classmethod
    def _restore(cls, saved: storage.Saved) -> Self:
        settings = saved.settings
        classes = np.array(settings["classes"], settings["class_dtype"])
        with seeded(0):
            network = cls(settings["architecture"], settings["size"], classes)
        load_state(network, saved.groups["state"])
        network.history_ = settings["history"]
        return network.eval()
