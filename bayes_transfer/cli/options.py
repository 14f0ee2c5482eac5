"""Options that several commands take."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import bayes_transfer as bt
from bayes_transfer.data.files import writable_path

BACKBONE_HELP = "resnet18, resnet50, dinov2-small, a timm name, or the .nc file that train wrote."


def read_prior(text: str) -> Any:
    """The saved prior, if ``text`` names a file, and otherwise the text."""
    if not text.lower().endswith(".nc"):
        return text
    if not type(prior := bt.load(text)).__name__.endswith("Prior"):
        raise ValueError(f"{text} holds a {type(prior).__name__}. Pass the file of a saved prior.")
    return prior


def check_outputs(outputs: dict[str, Path | None], inputs: list[Path]) -> None:
    """Refuse files that cannot be written, or that would overwrite another one."""
    taken = {path.resolve(): "an input" for path in inputs}
    for option, path in outputs.items():
        if path is not None:
            target = writable_path(path)
            if target in taken:
                raise ValueError(
                    f"{option} {path} would overwrite {taken[target]}. Choose another name."
                )
            taken[target] = f"the file of {option}"
