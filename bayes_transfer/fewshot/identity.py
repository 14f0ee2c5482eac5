"""What tells one backbone from another, kept on disk so that cached features need no Torch."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np

from bayes_transfer.fewshot import zoo
from bayes_transfer.runtime.files import cache_directory, read_cached, write_cached


@dataclass(frozen=True)
class Identity:
    """See `Backbone` for the ``fingerprint`` and the ``signature``."""

    name: str
    fingerprint: str
    signature: np.ndarray

    def has_signature(self, signature: np.ndarray) -> bool:
        """Whether this is the backbone that gave ``signature``, perhaps on another machine."""
        return self.signature.shape == signature.shape and bool(
            np.linalg.norm(self.signature - signature) <= 0.02 * np.linalg.norm(signature)
        )


def recall(backbone: object) -> Identity | None:
    """That of a backbone from the zoo, as it was when this installation last loaded it."""
    if (path := _path(backbone)) is None or (content := read_cached(path)) is None:
        return None
    name, fingerprint, signature = json.loads(content)
    return Identity(name, fingerprint, np.array(signature, np.float32))


def remember(backbone: object, identity: Identity) -> None:
    content = json.dumps(
        [identity.name, identity.fingerprint, identity.signature.tolist()]
    ).encode()
    if (path := _path(backbone)) is not None and read_cached(path) != content:
        write_cached(path, content)


def _path(backbone: object) -> Path | None:
    if (card := zoo.card_of(backbone)) is None:
        return None
    loaders = " ".join([zoo.source_of(card), *map(metadata.version, ("timm", "transformers"))])
    return cache_directory() / "features" / hashlib.sha256(loaders.encode()).hexdigest()[:32]
