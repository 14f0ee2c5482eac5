"""A learnt prior as variables of the user's model. Importing this loads PyMC."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.graph.replace import graph_replace

from bayes_transfer.priors.studies.density import NextStudy
from bayes_transfer.priors.studies.reuse import MARK, SCORE
from bayes_transfer.priors.studies.variables import Variable, label_difference, split


class Compression(Transform):
    """Draws the tails in, so that one step size suits both the learnt part and the vague one."""

    name, ndim_supp = "compressed", 1

    def forward(self, value: pt.TensorVariable, *inputs: object) -> pt.TensorVariable:
        return value / pt.sqrt(0.5 + pt.sqrt(0.25 + (value**2).mean(-1, keepdims=True)))

    def backward(self, value: pt.TensorVariable, *inputs: object) -> pt.TensorVariable:
        return value * pt.sqrt(1 + (value**2).mean(-1, keepdims=True))

    def log_jac_det(self, value: pt.TensorVariable, *inputs: object) -> pt.TensorVariable:
        square = (value**2).mean(-1)
        return (value.shape[-1] / 2 - 1) * pt.log1p(square) + pt.log1p(2 * square)


def add_variables(
    density: NextStudy, variables: Sequence[Variable], model: pm.Model | None
) -> dict[str, pt.TensorVariable]:
    """Add them to ``model``, or to the current one, in the order of its own coordinates."""
    if (model := model or pm.Model.get_context(error_if_none=False)) is None:
        raise TypeError("Call variables() inside a `with pm.Model():` block, or pass it the model.")
    if taken := [v.name for v in variables if model.name_for(v.name) in model.named_vars]:
        raise ValueError(
            f"The model already has {taken}. The learnt prior takes the place of their own priors: "
            "remove those, and call variables() once."
        )
    orders = {d: _order(model, d, labels) for v in variables for d, labels in v.coords.items()}
    with model:
        white = _add_white(density, MARK + variables[0].name.replace("::", "_"))
        elements, added = density.centre + density.factor @ white, {}
        for variable, part in zip(variables, split(variables, elements), strict=True):
            values = variable.support.constrain(part)
            for axis, (dim, labels) in enumerate(variable.coords.items()):
                if model.coords.get(dim) is None and dim not in model.dim_lengths:
                    model.add_coord(dim, labels)
                if (order := orders[dim]) is not None:
                    values = values.take(order, axis=axis)
            added[variable.name] = pm.Deterministic(variable.name, values, dims=(*variable.coords,))
    return added


def _order(model: pm.Model, dim: str, labels: list) -> np.ndarray | None:
    """Where each of the model's labels is among the prior's, if the model has labels."""
    if (own := model.coords.get(dim)) is None:
        if dim in model.dim_lengths and model.dim_lengths[dim].eval() != len(labels):
            raise ValueError(f"The model's {dim!r} must have the prior's labels, {labels}.")
        return None
    if difference := label_difference(labels, own):
        raise ValueError(
            f"Beside the prior's, the model's {dim!r} {difference}. Give it the same labels, and "
            "put any others in a dimension and a variable of their own."
        )
    return pd.Index(map(str, labels)).get_indexer(list(map(str, own)))


def _add_white(density: NextStudy, name: str) -> pt.TensorVariable:
    """The one free variable, and the gradient by which a later `learn_prior` takes it out again."""
    width = len(density.centre)

    def log_density(white: pt.TensorVariable, *_: object) -> pt.TensorVariable:
        terms = [np.log(weight) + pm.logp(part.row, white).sum() for weight, part in density.parts]
        return pt.logsumexp(pt.stack(terms))

    def draw(origin: pt.TensorVariable, size: object) -> pt.TensorVariable:
        (weight, first), (_, last) = density.parts[0], density.parts[-1]
        return pt.switch(pm.Uniform.dist() < weight, first.row, last.row)

    white = pm.CustomDist(
        name,
        np.zeros(width),
        logp=log_density,
        dist=draw,
        support_point=lambda variable, size, origin: origin,
        signature="(n)->(n)",
        default_transform=Compression(),
    )
    value = pt.vector(shape=(width,))
    score = pt.grad(log_density(value), value)
    pm.Deterministic(name + SCORE, graph_replace(score, {value: pt.specify_shape(white, width)}))
    return white
