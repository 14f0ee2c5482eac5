"""Table fits of earlier formats, which no migration can turn into a present one.

They predict as they did by overriding parts of `Fitted`. Only `storage.loading` imports them.
"""

from bayes_transfer import storage
from bayes_transfer.regression.results.fitted import Fitted
from bayes_transfer.storage.earlier.fits import FrozenFit
from bayes_transfer.storage.earlier.models import Frozen
from bayes_transfer.storage.earlier.unrounded import UnroundedFit


def as_saved[T](fitted: Fitted[T], saved: storage.Saved) -> Fitted[T]:
    """``fitted``, which was read from ``saved`` as if that were a present fit."""
    exact = not saved.settings["fit"].get("rounded", True)
    if "frozen" not in saved.groups:
        return UnroundedFit(**vars(fitted), exact=exact)
    frozen = storage.unpack(Frozen, saved.groups["frozen"])
    return FrozenFit(**vars(fitted), exact=exact, frozen=frozen)
