"""Load a pretrained network together with its own preprocessing."""

import copy
import hashlib
import os
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

from bayes_transfer import storage
from bayes_transfer.backbones import framing as frames
from bayes_transfer.backbones import hub, zoo
from bayes_transfer.backbones.trained import BaseNetwork
from bayes_transfer.data.images.decoding import ImageSource, decode
from bayes_transfer.runtime.tensors import seeded

_DINOV2 = "facebook/dinov2"
# The names under which weights are published. Safetensors come first, as they hold no code.
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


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
        half = precision != "float32"
        rounding = torch.autocast(device.type, getattr(torch, precision), enabled=half)
        with torch.inference_mode(), rounding:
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

    def precision_on(self, device: torch.device) -> str:
        """Half precision where it is quick and leaves the features equal in effect, or float32.

        On CUDA, float16 must change a test picture's features by less than 1%. A CPU's bfloat16
        is coarser, and so serves only the default backbone, whose accuracy was measured with it.
        """
        if device.type == "cuda":
            expected, found = self.signature, self.embed([self._test_picture], device, "float16")
            if np.linalg.norm(found[0] - expected) < 0.01 * np.linalg.norm(expected):
                return "float16"
        if device.type == "cpu" and self.name == zoo.source_of(zoo.DEFAULT) and _has_bfloat16():
            return "bfloat16"
        return "float32"

    @cached_property
    def signature(self) -> np.ndarray:
        """The features of a fixed test picture: equal, up to rounding, for equal backbones."""
        return self.embed([self._test_picture], torch.device("cpu"), "float32")[0]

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

    @cached_property
    def _test_picture(self) -> np.ndarray:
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


def load_backbone(backbone: zoo.BackboneLike) -> Backbone:
    """Load a named backbone, or wrap a copy of the user's module, which is left as it is."""
    check_backbone(backbone)
    name = str(zoo.tag_of(backbone))
    if not isinstance(backbone, str | os.PathLike):
        return _wrap(name, copy.deepcopy(backbone).float())
    if not zoo.is_file(backbone):
        return _load_named(name)
    saved = storage.read(backbone, kinds=["BaseNetwork"])
    with storage.complete(backbone):
        return _wrap(name, BaseNetwork._restore(saved))


def check_backbone(backbone: object) -> None:
    """Refuse what cannot be a backbone, without downloading anything."""
    if zoo.is_file(backbone):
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
            "backbone must be a name such as 'dinov2-small' or a torch.nn.Module; "
            f"got {type(backbone).__name__}."
        )


@lru_cache(maxsize=2)
def _load_named(source: str) -> Backbone:
    try:
        with seeded(0):  # A network draws weights before it loads its own.
            if source.startswith(_DINOV2):
                return _load_dinov2(source)
            return _wrap(source, _load_timm(source))
    except Exception as error:  # The hub client's errors share no narrower base class.
        cause = str(error).strip().partition("\n")[0]
        raise BackboneUnavailableError(
            f"Cannot load the weights of {source!r}: {cause}\nCheck the name. The first use of a "
            "backbone needs a connection to huggingface.co; later ones do not."
        ) from error


def _snapshot(repository: str, revision: str | None, settings: list[str]) -> Path:
    """The folder with a model's weights and its files of ``settings``, all of one commit."""
    folder = hub.fetch(repository, _WEIGHTS, revision).parent
    for name in settings:
        hub.fetch(repository, [name], folder.name)
    return folder


def _load_timm(source: str) -> torch.nn.Module:
    """timm is given local files, since it would otherwise ask the hub even about cached ones."""
    origin, name = timm.models.parse_model_name(source)
    if origin == "hf-hub":
        repository, _, revision = name.partition("@")
        folder = _snapshot(repository, revision or None, ["config.json"])
        return timm.create_model(f"local-dir:{folder}", pretrained=True)
    published, overlay = None if origin else timm.models.get_pretrained_cfg(name), {}
    if published and published.hf_hub_id and not published.hf_hub_filename:
        repository, _, revision = published.hf_hub_id.partition("@")
        file = hub.fetch(repository, _WEIGHTS, zoo.revision_of(source) or revision or None)
        overlay = {"file": str(file), "custom_load": False}  # The hub's copy is in Torch's layout.
    return timm.create_model(source, pretrained=True, pretrained_cfg_overlay=overlay)


def _load_dinov2(source: str) -> Backbone:
    import transformers

    folder = _snapshot(source, zoo.revision_of(source), ["config.json", "preprocessor_config.json"])
    logs = transformers.utils.logging
    shows_bars = logs.is_progress_bar_enabled()
    logs.disable_progress_bar()
    try:
        network = transformers.AutoModel.from_pretrained(folder).eval()
    finally:
        if shows_bars:
            logs.enable_progress_bar()
    settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(folder)
    side = settings["crop_size"]["height"]
    preprocessing: frames.Preprocessing = {
        "input_size": (3, side, side),
        "interpolation": Image.Resampling(settings["resample"]).name.lower(),
        "mean": tuple(settings["image_mean"]),
        "std": tuple(settings["image_std"]),
        "crop_pct": side / settings["size"]["shortest_edge"],
        "crop_mode": "center",
    }
    return Backbone(source, network, preprocessing, None)


def _wrap(name: str, network: torch.nn.Module) -> Backbone:
    head, layer = _take_off_classifier(network), None
    if isinstance(head, torch.nn.Linear | torch.nn.Conv2d):
        weights = head.weight.detach().cpu().flatten(1).numpy().astype(np.float64)
        bias = np.zeros(len(weights)) if head.bias is None else head.bias.numpy(force=True)
        layer = SoftmaxLayer(weights, bias.astype(float), _class_names(network, len(weights)))
    # Reads the module's `pretrained_cfg`; ImageNet's settings fill whatever it leaves out.
    preprocessing = timm.data.resolve_data_config(args={}, model=network)
    return Backbone(name, network.eval(), preprocessing, layer)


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


def _has_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 itself. Emulated, it is slower than float32."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def _is_timm(network: torch.nn.Module) -> bool:
    return hasattr(network, "get_classifier") and hasattr(network, "reset_classifier")
