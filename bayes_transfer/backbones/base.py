"""What all backbones share: how they are told apart, and in which precision they run."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from bayes_transfer.backbones import zoo


@dataclass(frozen=True)
class Backbone:
    """A network in evaluation mode that maps images or texts to feature vectors."""

    name: str
    network: torch.nn.Module
    preprocessing: Mapping[str, Any]

    def prepare(self, source: Any, framing: str) -> Any:
        """Read one sample, as the network's input."""
        raise NotImplementedError

    def embed(self, batch: list, device: torch.device, precision: str) -> np.ndarray:
        """The features (sample x feature) of prepared samples."""
        raise NotImplementedError

    def precision_on(self, device: torch.device) -> str:
        """Half precision where it is quick and leaves the features equal in effect, or float32.

        On CUDA, float16 must change a test sample's features by less than 1%. A CPU's bfloat16
        is coarser, and so serves only the backbones whose accuracy was measured with it.
        """
        if device.type == "cuda":
            expected, found = self.signature, self.embed([self._test_sample()], device, "float16")
            if np.linalg.norm(found[0] - expected) < 0.01 * np.linalg.norm(expected):
                return "float16"
        if device.type == "cpu" and zoo.recipe_of(self.name).get("bfloat16") and _has_bfloat16():
            return "bfloat16"
        return "float32"

    @cached_property
    def signature(self) -> np.ndarray:
        """The features of a fixed test sample: equal, up to rounding, for equal backbones."""
        return self.embed([self._test_sample()], torch.device("cpu"), "float32")[0]

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the weights and the preprocessing, which keys the feature cache."""
        digest = hashlib.sha256(f"{self.name}{sorted(self.preprocessing.items())}".encode())
        for name, tensor in self.network.state_dict().items():
            if isinstance(tensor, torch.Tensor):
                digest.update(name.encode())
                digest.update(tensor.cpu().float().contiguous().numpy())
        if self.name.startswith("<"):  # A user's `forward` can change while its weights do not.
            digest.update(repr(self.network).encode() + self.signature.tobytes())
        return digest.hexdigest()

    def _test_sample(self) -> Any:
        raise NotImplementedError


def rounding(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, getattr(torch, precision), enabled=precision != "float32")


def _has_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 itself. Emulated, it is slower than float32."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
