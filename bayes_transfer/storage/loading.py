"""`load`, which restores whatever kind of object a file holds."""

from importlib import import_module
from typing import Any

from bayes_transfer import storage
from bayes_transfer.runtime.files import PathLike
from bayes_transfer.storage.files import homes


def load(path: PathLike) -> Any:
    """Restore an estimator, a prior or a network from a file that its ``save`` method wrote.

    The file holds arrays and JSON only, so loading it runs no code from it.
    """
    saved = storage.read(path, kinds=homes())
    kind = getattr(import_module(f"bayes_transfer.{homes()[saved.kind]}"), saved.kind)
    with storage.complete(path):
        restored = kind._restore(saved)
        if "frozen" in saved.groups or saved.settings.get("fit", {}).get("rounded") is False:
            from bayes_transfer.storage.earlier.fits import as_saved

            restored._fitted = as_saved(restored._fitted, saved)
    return restored
