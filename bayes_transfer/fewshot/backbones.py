"""Load a pretrained network together with its own preprocessing."""

from __future__ import annotations

import copy
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image

from bayes_transfer import storage
from bayes_transfer.fewshot import zoo

# Networks crop the centre, so trimming a long strip first changes nothing but the memory used.
_MAX_ASPECT_RATIO = 16
_DINOV2 = "facebook/dinov2"


class BackboneUnavailableError(OSError):
    """A backbone's weights are neither on this machine nor downloadable."""


@dataclass(frozen=True)
class SoftmaxLayer:
    """``weights`` (base class, feature), with a ``bias`` and a name for each class."""

    weights: np.ndarray
    bias: np.ndarray
    classes: np.ndarray


@dataclass(frozen=True)
class Backbone:
    """A network in evaluation mode that maps images to feature vectors.

    ``layer`` is the softmax layer that was taken off, if there was one.
    """

    name: str
    network: torch.nn.Module
    preprocessing: dict[str, Any]
    layer: SoftmaxLayer | None

    @cached_property
    def _transform(self) -> Callable[[Image.Image], np.ndarray]:
        # Stops at uint8 arrays: Torch calls in the reading threads would slow the network's own.
        return timm.data.create_transform(**self.preprocessing, use_prefetcher=True)

    def prepare(self, image: Image.Image) -> np.ndarray:
        """Resize and crop one RGB image, to uint8 (channel, height, width)."""
        if self.preprocessing["crop_mode"] == "center":
            width, height = image.size
            longest = _MAX_ASPECT_RATIO * min(width, height)
            left, top = max(width - longest, 0) // 2, max(height - longest, 0) // 2
            if left or top:
                image = image.crop((left, top, width - left, height - top))
        grey = self.preprocessing["input_size"][0] == 1
        return self._transform(image.convert("L") if grey else image)

    def embed(self, batch: list[np.ndarray], device: torch.device) -> np.ndarray:
        """Features (image x feature) of prepared images; maps and tokens are averaged."""
        mean, std = (
            torch.tensor(self.preprocessing[name], dtype=torch.float32, device=device).view(
                -1, 1, 1
            )
            for name in ("mean", "std")
        )
        inputs = torch.from_numpy(np.stack(batch)).to(device).float().div_(255).sub_(mean).div_(std)
        # Channels-last convolutions are faster, but they break a network that calls `view`.
        layout = torch.channels_last if _is_timm(self.network) else torch.contiguous_format
        self.network.to(device, memory_format=layout)
        with torch.inference_mode():
            output = self.network(inputs.contiguous(memory_format=layout))
        output = getattr(output, "pooler_output", output)
        if not isinstance(output, torch.Tensor) or output.ndim not in (2, 3, 4):
            raise TypeError(
                f"The backbone {self.name} must return one tensor with a row of features per "
                f"image, but returned {getattr(output, 'shape', type(output).__name__)}. "
                "Wrap it in a module that does."
            )
        if output.ndim > 2:
            output = output.mean(dim=1 if output.ndim == 3 else (2, 3))
        return output.float().cpu().numpy()

    @cached_property
    def signature(self) -> np.ndarray:
        """The features of a fixed test picture: equal, up to rounding, for equal backbones."""
        y, x = np.mgrid[:96, :128]
        picture = np.stack([2 * x, (x * y) % 256, 255 * ((x // 16 + y // 12) % 2)], axis=-1)
        prepared = self.prepare(Image.fromarray(picture.astype(np.uint8)))
        return self.embed([prepared], torch.device("cpu"))[0]

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the weights and the preprocessing, which keys the feature cache."""
        digest = hashlib.sha256(f"{self.name}{sorted(self.preprocessing.items())}".encode())
        for name, tensor in self.network.state_dict().items():
            if isinstance(tensor, torch.Tensor):
                digest.update(name.encode())
                digest.update(tensor.cpu().float().contiguous().numpy().tobytes())
        if self.name.startswith("<"):  # A user's `forward` can change while its weights do not.
            digest.update(repr(self.network).encode() + self.signature.tobytes())
        return digest.hexdigest()


def load_backbone(backbone: Any) -> Backbone:
    """Load a named backbone, or wrap a copy of the user's module, which is left as it is."""
    check_backbone(backbone)
    if is_saved_network(backbone):
        from bayes_transfer.fewshot.training.networks import BaseNetwork

        saved = storage.read(backbone, kinds=["BaseNetwork"])
        with storage.complete(backbone):
            return _wrap("<BaseNetwork>", BaseNetwork._restore(saved))
    if isinstance(backbone, str):
        return _load_named(zoo.source_of(backbone))
    return _wrap(f"<{type(backbone).__name__}>", copy.deepcopy(backbone).float())


def check_backbone(backbone: object) -> None:
    """Refuse what cannot be a backbone, without downloading anything."""
    if is_saved_network(backbone):
        return
    if isinstance(backbone, str):
        source = zoo.source_of(backbone)
        if not (source.startswith(_DINOV2) or ":" in source or timm.is_model(source)):
            raise ValueError(
                f"Unknown backbone {backbone!r}. Use one of {', '.join(zoo.names())}, "
                "a name from timm.list_pretrained(), the .nc file of a network that you trained, "
                "or your own torch.nn.Module."
            )
    elif not isinstance(backbone, torch.nn.Module):
        raise TypeError(
            "backbone must be a name such as 'resnet18' or a torch.nn.Module; "
            f"got {type(backbone).__name__}."
        )


def is_saved_network(backbone: object) -> bool:
    """Whether ``backbone`` names a file that `train_backbone` or its result wrote."""
    return isinstance(backbone, os.PathLike) or (
        isinstance(backbone, str) and backbone.lower().endswith(".nc")
    )


@lru_cache(maxsize=2)
def _load_named(source: str) -> Backbone:
    try:
        if source.startswith(_DINOV2):
            return _load_dinov2(source)
        return _wrap(source, timm.create_model(source, pretrained=True))
    except Exception as error:  # The hub client's errors share no narrower base class.
        cause = str(error).strip().partition("\n")[0]
        raise BackboneUnavailableError(
            f"Cannot load the weights of {source!r}: {cause}\nCheck the name. The first use of a "
            "backbone needs a connection to huggingface.co; later ones do not."
        ) from error


def _load_dinov2(source: str) -> Backbone:
    import transformers

    settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(source)
    side = settings["crop_size"]["height"]
    preprocessing = {
        "input_size": (3, side, side),
        "interpolation": Image.Resampling(settings["resample"]).name.lower(),
        "mean": tuple(settings["image_mean"]),
        "std": tuple(settings["image_std"]),
        "crop_pct": side / settings["size"]["shortest_edge"],
        "crop_mode": "center",
    }
    return Backbone(
        source, transformers.AutoModel.from_pretrained(source).eval(), preprocessing, None
    )


def _wrap(name: str, network: torch.nn.Module) -> Backbone:
    layer = None
    if _is_timm(network):
        head = network.get_classifier()
        if isinstance(head, torch.nn.Linear | torch.nn.Conv2d):
            weights = head.weight.detach().cpu().flatten(1).numpy().astype(np.float64)
            bias = np.zeros(len(weights)) if head.bias is None else head.bias.numpy(force=True)
            layer = SoftmaxLayer(weights, bias.astype(float), _class_names(network, len(weights)))
        if not isinstance(head, torch.nn.Identity):
            network.reset_classifier(0)
    # Reads the module's `pretrained_cfg`; ImageNet's settings fill whatever it leaves out.
    preprocessing = timm.data.resolve_data_config(args={}, model=network)
    return Backbone(name, network.eval(), preprocessing, layer)


def _class_names(network: torch.nn.Module, count: int) -> np.ndarray:
    """ImageNet's classes are named by synset too, as some of their words occur twice."""
    settings = getattr(network, "pretrained_cfg", {})
    names = getattr(network, "classes_", settings.get("label_names", ()))
    if len(names) == len(set(names)) == count:
        return np.asarray(names)
    if count == 1000 and "in1k" in str(settings.get("tag")):
        info = timm.data.ImageNetInfo()
        words = (info.index_to_description(i).partition(",")[0] for i in range(count))
        return np.array(
            [f"{id_} {word}" for id_, word in zip(info.label_names(), words, strict=True)]
        )
    return np.array([f"class {i}" for i in range(count)])


def _is_timm(network: torch.nn.Module) -> bool:
    return hasattr(network, "get_classifier") and hasattr(network, "reset_classifier")
