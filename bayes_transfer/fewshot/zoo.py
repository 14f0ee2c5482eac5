"""The backbones that come with a card and a fitted prior."""

from __future__ import annotations

import tomllib
from functools import cache
from typing import Any

from bayes_transfer.runtime.files import MODELS


@cache
def recipes() -> dict[str, dict[str, Any]]:
    """Each card's recipe, by the card's name."""
    paths = sorted(MODELS.glob("*/recipe.toml"))
    return {path.parent.name: tomllib.loads(path.read_text("utf-8")) for path in paths}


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
