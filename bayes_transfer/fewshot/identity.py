"""What tells one backbone from another, kept on disk so that cached features need no Torch."""

from __future__ import annotations

import hashlib
import json
import os
import platform
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np

from bayes_transfer.fewshot import zoo
from bayes_transfer.runtime.files import cache_directory, read_cached, write_cached


@dataclass(frozen=True)
class Identity:
    """See `Backbone` for the ``fingerprint`` and the ``signature``.

    ``device`` and ``precision`` say how it is run.
    """

    name: str
    fingerprint: str
    signature: np.ndarray
    device: str
    precision: str

    def has_signature(self, signature: np.ndarray) -> bool:
        """Whether this is the backbone that gave ``signature``, perhaps on another machine."""
        return self.signature.shape == signature.shape and bool(
            np.linalg.norm(self.signature - signature) <= 0.02 * np.linalg.norm(signature)
        )


def recall(backbone: object, device: str | None) -> Identity | None:
    """That of a backbone from the zoo, as it was when this installation last ran it so."""
    if (path := _path(backbone, device)) is None or (content := read_cached(path)) is None:
        return None
    fields = json.loads(content)
    return Identity(**fields | {"signature": np.array(fields["signature"], np.float32)})


def remember(backbone: object, device: str | None, identity: Identity) -> None:
    content = json.dumps(vars(identity) | {"signature": identity.signature.tolist()}).encode()
    if (path := _path(backbone, device)) is not None and read_cached(path) != content:
        write_cached(path, content)


def _path(backbone: object, device: str | None) -> Path | None:
    if (card := zoo.card_of(backbone)) is None:
        return None
    versions = map(metadata.version, ("timm", "torch", "transformers"))
    where = platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES"), device
    key = repr((zoo.source_of(card), zoo.revision_of(card), *versions, *where))
    return cache_directory() / "features" / hashlib.sha256(key.encode()).hexdigest()[:32]
