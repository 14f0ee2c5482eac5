"""The user's changes to a default model: other priors by name, and any function of the model."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from bayes_transfer.inference.deferred import pm, pt

# An estimator's ``priors``, each made with ``.dist``, and its ``model``.
type Priors = Mapping[str, pt.TensorVariable]
type ModelChange = Callable[[pm.Model], pm.Model]


@dataclass(frozen=True)
class Changes:
    """An estimator's ``priors`` and ``model``. It is false if there are none.

    A file holds no code, so a loaded fit has ``lost`` the function, and any prior that is not one
    of PyMC's distributions with fixed parameters.
    """

    priors: Priors = field(default_factory=dict)
    function: ModelChange | None = None
    lost: tuple[str, ...] = ()

    @classmethod
    def of(cls, priors: Priors | None, function: ModelChange | None) -> Changes:
        if function is not None and not callable(function):
            raise TypeError(
                "model must be a function that takes the default pm.Model and returns the one to "
                f"fit; got {type(function).__name__}."
            )
        if priors is not None and not isinstance(priors, Mapping):
            raise TypeError(
                "priors must be a dict from a variable's name to a distribution, such as "
                f"{{'noise': pm.HalfNormal.dist(2)}}; got {type(priors).__name__}."
            )
        return cls(dict(priors or {}), function)

    def __bool__(self) -> bool:
        return bool(self.priors or self.function or self.lost)

    @property
    def structural(self) -> bool:
        """Whether predictions must come from the model's own graph, and not from a fast path."""
        return self.function is not None or "model" in self.lost

    def apply(
        self, model: pm.Model, needs: Collection[str] = (), optional: Collection[str] = ()
    ) -> pm.Model:
        """The changed model, which must still have the variables in ``needs``.

        Priors named in ``optional`` may be absent from this model, as from one member of a stack.
        """
        self.check_whole()
        free = [variable.name for variable in model.free_RVs]
        if unknown := [name for name in self.priors if name not in {*free, *optional}]:
            raise ValueError(
                f"priors names {unknown}, which the model does not have. Its free variables are "
                f"{free}."
            )
        for name in set(free) & set(self.priors):
            model = replace_distribution(model, name, self.priors[name])
        if self.function is None:
            return model
        with model:
            changed = self.function(model)
        if not isinstance(changed, pm.Model):
            raise TypeError(
                f"The function given as model= returned {type(changed).__name__}. It must return "
                "the pm.Model to fit, even if it only adds to the one that it was given."
            )
        if missing := [name for name in needs if name not in changed.named_vars]:
            raise ValueError(
                f"The model that model= returned lacks {missing}, which predictions need. Keep "
                "those variables under their names; pm.do and bt.replace_distribution do."
            )
        if not changed.observed_RVs:
            raise ValueError(
                "The model that model= returned observes nothing, so it cannot learn from the "
                "data. To change the likelihood, use bt.replace_distribution."
            )
        return changed

    def check_whole(self) -> None:
        if self.lost:
            wanted = ", ".join(f"{name}=..." for name in self.lost)
            raise ValueError(
                f"This fit was made with {wanted}, which a saved file cannot hold since it is "
                f"code. Its draws are in idata_. To go on, give it again: set_params({wanted})."
            )

    def completed_by(self, priors: Priors | None, function: ModelChange | None) -> Changes:
        """Restore what a file lost from these arguments, as far as they have it."""
        changes = self
        if "model" in self.lost and function is not None:
            changes = replace(changes, function=function, lost=tuple({*changes.lost} - {"model"}))
        if "priors" in self.lost and priors and set(priors) > set(self.priors):
            changes = replace(changes, priors=priors, lost=tuple({*changes.lost} - {"priors"}))
        return changes

    def to_json(self) -> dict[str, Any]:
        """Each prior as its distribution's name and the parameters of PyMC's own form of it."""
        forms = {name: _form(prior) for name, prior in self.priors.items()}
        lost = {"model": self.function is not None, "priors": None in forms.values()}
        return {
            "priors": {name: form for name, form in forms.items() if form},
            "lost": [name for name, is_lost in lost.items() if is_lost or name in self.lost],
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Changes:
        priors = {
            name: pm.Distribution.dist.__func__(_distributions()[kind], [*map(np.array, values)])
            for name, (kind, values) in saved["priors"].items()
        }
        return cls(priors, None, tuple(saved["lost"]))


def replace_distribution(model: pm.Model, name: str, distribution: pt.TensorVariable) -> pm.Model:
    """A copy of ``model`` in which a free or observed variable has another distribution.

    Parameters
    ----------
    distribution
        Made with ``.dist``, and broadcast to the variable's shape. Its parameters may be other
        variables of ``model``.

    Examples
    --------
    >>> def heavy_tails(model):
    ...     noise = pm.StudentT.dist(4, mu=model["expected"], sigma=model["noise"])
    ...     return bt.replace_distribution(model, "y", noise)
    """
    from pymc.distributions.shape_utils import change_dist_size
    from pymc.distributions.transforms import _default_transform
    from pymc.logprob.abstract import MeasurableOp
    from pymc.model import fgraph as ir
    from pymc.pytensorf import replace_vars_in_graphs, toposort_replace

    if name not in (names := [variable.name for variable in model.basic_RVs]):
        raise ValueError(f"The model has no random variable {name!r}. It has {names}.")
    op = getattr(getattr(distribution, "owner", None), "op", None)
    if not isinstance(op, MeasurableOp) or distribution in model.basic_RVs:
        raise TypeError(
            f"The distribution of {name!r} must be made with .dist, such as pm.Normal.dist(0, 1); "
            f"got {distribution!r}. To fix a variable at a value, use pm.do."
        )
    old, observed = model[name], model[name] in model.observed_RVs
    shape, given = (tuple(_value(v.shape).tolist()) for v in (old, distribution))
    if len(given) > len(shape) or any(a not in (1, b) for a, b in zip(given[::-1], shape[::-1])):  # noqa: B905
        raise ValueError(f"{name!r} has the shape {shape}, but its new distribution has {given}.")
    if not observed and (old.dtype[0] == "f") != (distribution.dtype[0] == "f"):
        raise ValueError(f"{name!r} and its prior must both be continuous, or both be discrete.")

    graph, memo = ir.fgraph_from_model(model, inlined_views=True)
    (new,) = replace_vars_in_graphs([distribution], memo)
    (variable, value), dims = memo[old].owner.inputs, memo[old].owner.op.dims
    if batch := old.ndim - getattr(op, "ndim_supp", 0):
        sizes = (value.shape if observed else shape)[:batch]
        new = change_dist_size(new, sizes)
    if observed:
        new = ir.model_observed_rv(new, value.astype(new.dtype), name, *dims)
    else:
        transform = _default_transform(op, new)
        value = (transform.forward(new, *new.owner.inputs) if transform else new).type()
        value.name = f"{name}_{transform.name}__" if transform else name
        new = ir.model_free_rv(new, value, transform, name, *dims)
    if new.dtype != variable.dtype:  # A graph replaces only like with like.
        outputs = [new if output is memo[old] else output for output in graph.outputs]
        rebuilt = type(graph)(outputs=outputs, clone=False)
        rebuilt._coords, rebuilt._dim_lengths = graph._coords, graph._dim_lengths
        graph = rebuilt
    else:
        toposort_replace(graph, ((memo[old], new),))
    changed = ir.model_from_fgraph(graph, mutate_fgraph=True)
    changed.check_bounds = model.check_bounds
    return changed


def describe(model: pm.Model) -> pd.DataFrame:
    """Each random variable's dimensions and distribution, with the values of fixed parameters."""
    from pymc.printing import str_for_dist

    def distribution(variable: pt.TensorVariable) -> str:
        if variable not in model.observed_RVs and (form := _form(variable)):
            return f"{form[0]}({', '.join(map(_brief, form[1]))})"
        text = str_for_dist(variable).partition(" ~ ")[2]
        # A likelihood's parameters would each list nearly all the other variables.
        listing = re.sub(r"\bf\([^()]*\)", "…", text) if variable in model.observed_RVs else text
        return re.sub(r"\(…(, …)*\)$", "", listing)

    rows = {
        v.name: {
            "dimensions": ", ".join(filter(None, model.named_vars_to_dims.get(v.name, ()))),
            "distribution": distribution(v),
            "role": "likelihood" if v in model.observed_RVs else "prior",
        }
        for v in model.basic_RVs
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("variable")


def _form(variable: pt.TensorVariable) -> tuple[str, list] | None:
    """The name and parameters from which PyMC makes a distribution again, if any do."""
    from pymc.pytensorf import rvs_in_graph

    op = variable.owner.op
    kinds = [name for name, kind in _distributions().items() if kind.rv_type is type(op)]
    if not kinds or (isinstance(op, pm.SymbolicRandomVariable) and not op.extended_signature):
        return None
    parameters = op.dist_params(variable.owner)
    if rvs_in_graph(parameters):
        return None
    return min(kinds, key=len), [_value(p).squeeze().tolist() for p in parameters]


def _distributions() -> dict[str, type[pm.Distribution]]:
    """PyMC's distributions whose random variable is made from their parameters alone."""
    members = inspect.getmembers(pm.distributions, inspect.isclass)
    return {name: kind for name, kind in members if getattr(kind, "rv_type", None) is not None}


def _value(variable: pt.TensorVariable) -> np.ndarray:
    from pytensor.compile.mode import Mode

    return np.asarray(variable.eval(mode=Mode("py", "fast_compile")))


def _brief(parameter: list | float) -> str:
    low, high = np.min(parameter), np.max(parameter)
    return f"{low:.3g}" if low == high else f"{low:.3g} to {high:.3g}"
