"""The backbones that come with a card and a fitted prior."""

from __future__ import annotations

import os
import re
import tomllib
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bayes_transfer.runtime.files import MODELS, PathLike

if TYPE_CHECKING:
    import torch

# A name, a model's folder, the file of a network that the user trained, or a module.
type BackboneLike = PathLike | torch.nn.Module

DEFAULT = "dinov2-small"
# The default where softmax weights are needed, which DINOv2 does not have.
WITH_SOFTMAX = "resnet18"
FOR_TEXTS, FOR_BOTH = "minilm", "siglip"
DINOV2, _SIGLIP = "facebook/dinov2", "google/siglip-"
# The families of models that the sentence-transformers library knows without their owner's name.
_SENTENCES = re.compile(
    r"(all|paraphrase|multi-qa|msmarco|distiluse|sentence-t5|gtr|nli|stsb|quora)-[^/]+|LaBSE"
)


@cache
def recipes() -> dict[str, dict[str, Any]]:
    """Each card's recipe, by the card's name."""
    paths = sorted(MODELS.glob("*/recipe.toml"))
    return {path.parent.name: tomllib.loads(path.read_text("utf-8")) for path in paths}


@cache
def constants() -> dict[str, dict[str, Any]]:
    """The fitted constants that all backbones share, by the part of the model that uses them."""
    return tomllib.loads((MODELS / "generic" / "constants.toml").read_text("utf-8"))


def names() -> list[str]:
    """The names of the backbones with a card."""
    return [name for name, recipe in recipes().items() if "source" in recipe]


def source_of(name: str) -> str:
    """The full name under which a backbone's weights are published."""
    if name in names():
        return recipes()[name]["source"]
    return "sentence-transformers/" * bool(_SENTENCES.fullmatch(name)) + name.removeprefix("timm/")


def card_of(backbone: object) -> str | None:
    """The name of the backbone's card, under whichever of its names it was given."""
    if not isinstance(backbone, str):
        return None
    return next((name for name in names() if source_of(name) == source_of(backbone)), None)


def recipe_of(backbone: object) -> dict[str, Any]:
    """The recipe of the backbone's card, which is empty if it has none."""
    return recipes()[card] if (card := card_of(backbone)) else {}


def revision_of(backbone: object) -> str | None:
    """The commit of the published weights that a card's prior was fitted to."""
    return recipe_of(backbone).get("revision")


def folder_of(backbone: object) -> Path | None:
    """The folder of a model's files, if ``backbone`` names one. A card's name comes first."""
    if not isinstance(backbone, str | os.PathLike) or card_of(backbone):
        return None
    path = Path(backbone).expanduser()
    return path if (path / "config.json").is_file() or (path / "modules.json").is_file() else None


def is_file(backbone: object) -> bool:
    """Whether ``backbone`` names a file that `train_backbone` or its result wrote."""
    if isinstance(backbone, os.PathLike):
        return not folder_of(backbone)
    return isinstance(backbone, str) and backbone.lower().endswith(".nc")


def reads(backbone: object) -> str:
    """``"images"``, ``"texts"``, or ``"both"``: images, and descriptions in the same space."""
    if folder := folder_of(backbone):
        if (folder / "modules.json").is_file():
            return "texts"
        return "both" if b'"siglip"' in (folder / "config.json").read_bytes() else "images"
    if not isinstance(backbone, str) or is_file(backbone):
        return "images"
    if (source := source_of(backbone)).startswith(_SIGLIP):
        return "both"
    return "texts" if "/" in source and ":" not in source and DINOV2 not in source else "images"


def tag_of(backbone: object) -> str | None:
    """The name that a backbone's features carry. That of a module, file or folder is bracketed."""
    if folder := folder_of(backbone):
        return f"<{folder.resolve().name}>"
    if is_file(backbone):
        return "<BaseNetwork>"
    if isinstance(backbone, str):
        return source_of(backbone)
    return None if backbone is None else f"<{type(backbone).__name__}>"


def named_by(tag: str | None) -> str | None:
    """The name by which a tag's backbone can be loaded; a module or a file has none."""
    return None if tag is None or tag.startswith("<") else tag
