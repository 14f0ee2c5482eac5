"""Reading the invariant set that a user names."""

from collections.abc import Collection, Hashable
from numbers import Integral

import numpy as np

from bayes_transfer.data.columns import Schema


def members(invariant: Collection[Hashable], schema: Schema) -> np.ndarray:
    """A mask of the predictors that are named, or given by position."""
    if isinstance(invariant, str) or not isinstance(invariant, Collection):
        raise TypeError(
            f"invariant must be None or a list of predictors, such as {schema.names[:2]}; "
            f"got {invariant!r}."
        )
    chosen = np.zeros(len(schema.names), bool)
    for name in invariant:
        flag = isinstance(name, bool | np.bool_)
        if name in schema.names and not flag:
            chosen[schema.names.index(name)] = True
        elif isinstance(name, Integral) and not flag and 0 <= int(name) < len(chosen):
            chosen[int(name)] = True
        else:
            raise ValueError(
                f"invariant names {name!r}, which is no predictor. Choose among "
                f"{schema.names[:30]}."
            )
    return chosen
