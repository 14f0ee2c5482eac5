"""Warnings that point at the line of the user's program which gave rise to them."""

import warnings
from pathlib import Path

_PACKAGE = (str(Path(__file__).parents[1]),)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    warnings.warn(message, category, skip_file_prefixes=_PACKAGE)
