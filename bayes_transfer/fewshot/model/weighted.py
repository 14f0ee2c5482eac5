"""A likelihood in which an observation may count for less than one. Importing this loads PyMC."""

import pymc as pm
from pymc.distributions.shape_utils import _change_dist_size, change_dist_size, rv_size_is_none
from pymc.logprob.abstract import _logprob
from pytensor.tensor import TensorVariable, as_tensor
from pytensor.tensor.random.utils import normalize_size_param


class WeightedRV(pm.SymbolicRandomVariable):
    extended_signature = "(),()->()"
    _print_name = ("Weighted", "\\operatorname{Weighted}")

    @classmethod
    def rv_op(
        cls, dist: TensorVariable, weight: TensorVariable, *, size: object = None
    ) -> TensorVariable:
        size = normalize_size_param(size)
        dist = dist if rv_size_is_none(size) else change_dist_size(dist, size)
        inputs = [dist.type(), weight.type()]
        return cls(inputs=inputs, outputs=[inputs[0].copy()])(dist, weight)


class Weighted(pm.Distribution):
    """Its draws are those of ``dist``, and its log likelihood is ``weight`` times that of ``dist``.

    Near-copies repeat one observation, so they share one unit of weight. Each of them, taken by
    itself, still follows ``dist``.
    """

    rv_type = WeightedRV
    rv_op = WeightedRV.rv_op

    @classmethod
    def dist(
        cls, dist: TensorVariable, weight: TensorVariable, **settings: object
    ) -> TensorVariable:
        return super().dist([dist, as_tensor(weight)], **settings)


@_change_dist_size.register(WeightedRV)
def _resized(
    op: WeightedRV, variable: TensorVariable, new_size: object, expand: bool = False
) -> TensorVariable:
    dist, weight = variable.owner.inputs
    return WeightedRV.rv_op(change_dist_size(dist, new_size, expand), weight)


@_logprob.register(WeightedRV)
def _weighted_logp(
    op: WeightedRV,
    values: list[TensorVariable],
    dist: TensorVariable,
    weight: TensorVariable,
    **_: object,
) -> TensorVariable:
    return weight * pm.logp(dist, values[0], warn_rvs=False)
