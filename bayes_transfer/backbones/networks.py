"""Load a pretrained network together with its own preprocessing."""

import copy
import os
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

from bayes_transfer import storage
from bayes_transfer.backbones import framing as frames
from bayes_transfer.backbones import hub, sentences, zoo
from bayes_transfer.backbones.base import Backbone, rounding
from bayes_transfer.backbones.trained import BaseNetwork
from bayes_transfer.data.images.decoding import ImageSource, decode
from bayes_transfer.runtime.tensors import seeded


class BackboneUnavailableError(OSError):
    """A backbone's weights are neither on this machine nor downloadable."""


@dataclass(frozen=True)
class SoftmaxLayer:
    """``weights`` (base class, feature), with a ``bias`` and a name for each class."""

    weights: np.ndarray
    bias: np.ndarray
    classes: np.ndarray


@dataclass(frozen=True)
class ImageBackbone(Backbone):
    """``layer`` is the softmax layer that was taken off, if there was one."""

    preprocessing: frames.Preprocessing
    layer: SoftmaxLayer | None

    def prepare(self, source: ImageSource, framing: str) -> np.ndarray:
        """Read one picture, as uint8 (view, height, width, channel)."""
        side = max(self.preprocessing["input_size"][1:])
        return frames.views(decode(source, least_side=side), framing, self.preprocessing)

    def embed(self, batch: list[np.ndarray], device: torch.device, precision: str) -> np.ndarray:
        """Features (image x feature) of prepared images; views, maps and tokens are averaged."""
        mean, std = (
            torch.tensor(self.preprocessing[name], dtype=torch.float32, device=device)
            for name in ("mean", "std")
        )
        inputs = torch.from_numpy(np.concatenate(batch)).to(device).float()
        inputs = inputs.div_(255).sub_(mean).div_(std).permute(0, 3, 1, 2)
        # Channels-last convolutions are faster, but they break a network that calls `view`.
        layout = torch.channels_last if _is_timm(self.network) else torch.contiguous_format
        self.network.to(device, memory_format=layout)
        with torch.inference_mode(), rounding(device, precision):
            output = self.network(inputs.contiguous(memory_format=layout))
        output = getattr(output, "pooler_output", output)
        if not isinstance(output, torch.Tensor) or output.ndim not in (2, 3, 4):
            raise TypeError(
                f"The backbone {self.name} must return one tensor with a row of features per "
                f"image, but returned {getattr(output, 'shape', type(output).__name__)}. "
                "Wrap it in a module that does."
            )
        output = output.float()
        if output.ndim > 2:
            output = output.mean(dim=self._positions(output.shape))
        counts = np.array([len(views) for views in batch], np.float32)
        starts = (np.cumsum(counts) - counts).astype(int)
        return np.add.reduceat(output.cpu().numpy(), starts) / counts[:, None]

    def _test_sample(self) -> np.ndarray:
        y, x = np.mgrid[:96, :128]
        picture = np.stack([2 * x, (x * y) % 256, 255 * ((x // 16 + y // 12) % 2)], axis=-1)
        return self.prepare(picture.astype(np.uint8), "crop")

    def _positions(self, shape: torch.Size) -> tuple[int, ...]:
        """The axes to average: those of tokens, or of a feature map with the input's proportions.

        Channels come first, unless the proportions or a timm module's ``output_fmt`` say otherwise.
        """
        if len(shape) == 3:
            return (1,)
        _, height, width = self.preprocessing["input_size"]
        first, last = (shape[i] * width == shape[i + 1] * height for i in (2, 1))
        declared = any(getattr(m, "output_fmt", "") == "NHWC" for m in self.network.modules())
        return (1, 2) if last and (declared or not first) else (2, 3)


def load_backbone(backbone: zoo.BackboneLike, texts: bool = False) -> Backbone:
    """Load a named backbone, or wrap a copy of the user's module, which is left as it is.

    Of one that reads both images and texts, ``texts`` asks for the half that reads those.
    """
    check_backbone(backbone)
    name, texts = str(zoo.tag_of(backbone)), texts and zoo.reads(backbone) == "both"
    if not isinstance(backbone, str | os.PathLike):
        return _wrap(name, copy.deepcopy(backbone).float())
    if folder := zoo.folder_of(backbone):
        return _load(name, zoo.reads(backbone), texts, folder)
    if not zoo.is_file(backbone):
        return _load_named(name, texts)
    saved = storage.read(backbone, kinds=["BaseNetwork"])
    with storage.complete(backbone):
        return _wrap(name, BaseNetwork._restore(saved))


def check_backbone(backbone: object) -> None:
    """Refuse what cannot be a backbone, without downloading anything."""
    if zoo.is_file(backbone) or zoo.folder_of(backbone) or zoo.reads(backbone) != "images":
        return
    if isinstance(backbone, str):
        source = zoo.source_of(backbone)
        if not (source.startswith(zoo.DINOV2) or ":" in source or timm.is_model(source)):
            raise ValueError(
                f"Unknown backbone {backbone!r}. Use one of {', '.join(zoo.names())}, "
                "a name from timm.list_pretrained(), the full name or the folder of a "
                "sentence-transformers model, the .nc file of a network that you trained, or your "
                "own torch.nn.Module."
            )
    elif not isinstance(backbone, torch.nn.Module):
        raise TypeError(
            "backbone must be a name such as 'dinov2-small' or a torch.nn.Module; "
            f"got {type(backbone).__name__}."
        )


@lru_cache(maxsize=2)
def _load_named(source: str, texts: bool = False) -> Backbone:
    return _load(source, zoo.reads(source), texts, None)


def _load(source: str, reads: str, texts: bool, folder: Path | None) -> Backbone:
    try:
        with seeded(0):  # A network draws weights before it loads its own.
            if reads == "images" and not (folder or source.startswith(zoo.DINOV2)):
                return _wrap(source, _load_timm(source))
            first = "modules.json" if reads == "texts" else "config.json"
            revision = zoo.revision_of(source)
            files = hub.Files(folder) if folder else hub.Files.published(source, revision, first)
            if reads == "texts":
                return sentences.load_sentences(source, files)
            return (sentences.load_captions if texts else _load_transformer)(source, files)
    except Exception as error:  # The hub client's errors share no narrower base class.
        cause = str(error).strip().partition("\n")[0]
        advice = (
            "\nCheck the name. The first use of a backbone needs a connection to huggingface.co; "
            "later ones do not."
        )
        raise BackboneUnavailableError(
            f"Cannot load the weights of {source!r}: {cause}{advice * (not folder)}"
        ) from error


def _load_timm(source: str) -> torch.nn.Module:
    """timm is given local files, since it would otherwise ask the hub even about cached ones."""
    origin, name = timm.models.parse_model_name(source)
    if origin == "hf-hub":
        repository, _, revision = name.partition("@")
        files = hub.Files.published(repository, revision or None, "config.json")
        return timm.create_model(f"local-dir:{files.weights().parent}", pretrained=True)
    published, overlay = None if origin else timm.models.get_pretrained_cfg(name), {}
    if published and published.hf_hub_id and not published.hf_hub_filename:
        repository, _, revision = published.hf_hub_id.partition("@")
        file = hub.fetch(repository, hub.WEIGHTS, zoo.revision_of(source) or revision or None)
        overlay = {"file": str(file), "custom_load": False}  # The hub's copy is in Torch's layout.
    return timm.create_model(source, pretrained=True, pretrained_cfg_overlay=overlay)


def _load_transformer(source: str, files: hub.Files) -> Backbone:
    import transformers

    network = files.network()
    files.find(["preprocessor_config.json"])
    settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(files.folder)
    side = settings.get("crop_size", settings["size"])["height"]
    preprocessing: frames.Preprocessing = {
        "input_size": (3, side, side),
        "interpolation": Image.Resampling(settings["resample"]).name.lower(),
        "mean": tuple(settings["image_mean"]),
        "std": tuple(settings["image_std"]),
        "crop_pct": side / settings["size"].get("shortest_edge", side),
        "crop_mode": "center",
    }
    return ImageBackbone(source, getattr(network, "vision_model", network), preprocessing, None)


def _wrap(name: str, network: torch.nn.Module) -> Backbone:
    head, layer = _take_off_classifier(network), None
    if isinstance(head, torch.nn.Linear | torch.nn.Conv2d):
        weights = head.weight.detach().cpu().flatten(1).numpy().astype(np.float64)
        bias = np.zeros(len(weights)) if head.bias is None else head.bias.numpy(force=True)
        layer = SoftmaxLayer(weights, bias.astype(float), _class_names(network, len(weights)))
    # Reads the module's `pretrained_cfg`; ImageNet's settings fill whatever it leaves out.
    preprocessing = timm.data.resolve_data_config(args={}, model=network)
    return ImageBackbone(name, network.eval(), preprocessing, layer)


def _take_off_classifier(network: torch.nn.Module) -> torch.nn.Module | None:
    """Remove and return the softmax layer of one of timm's or torchvision's models."""
    if _is_timm(network):
        if not isinstance(head := network.get_classifier(), torch.nn.Identity):
            network.reset_classifier(0)
        return head
    if not any(k.__module__.startswith("torchvision.models") for k in type(network).__mro__):
        return None
    tops = ("fc", "classifier", "head", "heads")
    inside = [(k, part) for k, part in network.named_modules() if k.partition(".")[0] in tops]
    if not inside or not isinstance((found := inside[-1])[1], torch.nn.Linear):
        return None
    network.set_submodule(found[0], torch.nn.Identity())
    return found[1]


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
