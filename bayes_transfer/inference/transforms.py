"""A note, beside each free variable's draws, of the values that the model allows it."""

from __future__ import annotations

import numpy as np
import xarray as xr

from bayes_transfer.inference.deferred import pm, pt


def note_transforms(model: pm.Model, idata: xr.DataTree) -> None:
    """Set the attribute ``transform`` to the name of PyMC's, and ``interval`` to fixed bounds."""
    from pymc.distributions.transforms import _default_transform

    for variable in model.free_RVs:
        transform = model.rvs_to_transforms[variable]
        transform = transform or _default_transform(variable.owner.op, variable)
        name = getattr(transform, "name", "none")
        if getattr(transform, "positive", False):
            name = f"positive_{name}"
        attrs = idata["posterior"][variable.name].attrs
        attrs["transform"] = name
        if hasattr(transform, "get_a_and_b") and (bounds := _bounds(transform, variable)):
            attrs["interval"] = bounds


def _bounds(
    transform: pm.distributions.transforms.Interval, variable: pt.TensorVariable
) -> list[float] | None:
    """The two bounds, if all elements share them and they depend on no other variable."""
    from pymc.pytensorf import rvs_in_graph
    from pytensor.compile.mode import Mode

    ends = [pt.as_tensor(end) for end in transform.get_a_and_b(variable.owner.inputs)[:2]]
    if rvs_in_graph(ends):
        return None
    values = [np.unique(end.eval(mode=Mode("py", "fast_compile"))) for end in ends]
    return [float(x.item()) for x in values] if all(x.size == 1 for x in values) else None
