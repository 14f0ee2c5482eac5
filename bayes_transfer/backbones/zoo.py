"""The backbones that come with a card and a fitted prior."""

from __future__ import annotations

import os
import tomllib
from functools import cache
from typing import TYPE_CHECKING, Any

from bayes_transfer.runtime.files import MODELS, PathLike

if TYPE_CHECKING:
    import torch

# A name, the file of a network that the user trained, or a module.
type BackboneLike = PathLike | torch.nn.Module

DEFAULT = "dinov2-small"
# The default where softmax weights are needed, which DINOv2 does not have.
WITH_SOFTMAX = "resnet18"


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
    return recipes()[name]["source"] if name in names() else name.removeprefix("timm/")


def card_of(backbone: object) -> str | None:
    """The name of the backbone's card, under whichever of its names it was given."""
    if not isinstance(backbone, str):
        return None
    return next((name for name in names() if source_of(name) == source_of(backbone)), None)


def revision_of(backbone: object) -> str | None:
    """The commit of the published weights that a card's prior was fitted to."""
    return recipes()[card]["revision"] if (card := card_of(backbone)) else None


def is_file(backbone: object) -> bool:
    """Whether ``backbone`` names a file that `train_backbone` or its result wrote."""
    return isinstance(backbone, os.PathLike) or (
        isinstance(backbone, str) and backbone.lower().endswith(".nc")
    )


def tag_of(backbone: object) -> str | None:
    """The name that a backbone's features carry. That of a module or a file is in brackets."""
    if is_file(backbone):
        return "<BaseNetwork>"
    if isinstance(backbone, str):
        return source_of(backbone)
    return None if backbone is None else f"<{type(backbone).__name__}>"


def named_by(tag: str | None) -> str | None:
    """The name by which a tag's backbone can be loaded; a module or a file has none."""
    return None if tag is None or tag.startswith("<") else tag
