"""The variational posterior as a map from white noise, in which NUTS samples the exact one.

The coefficients' scales follow the spreads, as in `Conditional.draw`, so the funnels of the
hierarchy are gone. The map decides only how fast the chains mix, and not what they converge to.
"""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from bayes_transfer.inference.options import Transport
from bayes_transfer.regression.model.builder import Centring, common_variables
from bayes_transfer.regression.model.specification import Regression
from bayes_transfer.regression.variational.approximation import Approximation


def transport(fit: Approximation, centring: Centring) -> Transport:
    mode, marginal = fit.conditional, fit.conditional.marginal
    arrays = {name: getattr(marginal, name) for name in ("within", "cross", "total")}
    factor = np.linalg.inv(np.linalg.cholesky(mode.curvature())).T
    arrays |= {"logs": mode.logs[0], "factor": marginal.hierarchy.width[:, None] * factor}
    if (groups := fit.estimate.groups) is not None:
        precision = np.linalg.inv(groups.covariance)
        point = fit.estimate.mean[groups.site]
        arrays |= {
            "group_log": np.array([np.log(groups.spread), groups.precision**-0.5]),
            "group_information": precision - np.eye(precision.shape[1]) / groups.spread**2,
            "group_shift": np.matvec(precision, groups.mean + np.matvec(groups.follows, point)),
            "group_cross": precision @ groups.follows,
            "group_site": groups.site,
        }
    return Transport(partial(_variables, fit.regression, centring), arrays)


def _variables(
    regression: Regression, centring: Centring, white: jax.Array, arrays: Mapping[str, jax.Array]
) -> tuple[dict[str, jax.Array], jax.Array]:
    """The model's free variables on their unconstrained scales, and the log Jacobian."""
    hierarchy, (sites, components, size) = regression.hierarchy, arrays["cross"].shape
    ends = np.cumsum([len(hierarchy.name), size - 1, sites * components])
    for_scales, for_common, for_offsets, for_groups = jnp.split(white, ends)
    logs = arrays["logs"] + arrays["factor"] @ for_scales
    deviation, scale = hierarchy.scales(logs, jnp)
    within = arrays["within"] * scale[..., None] * scale[..., None, :] + jnp.eye(components)
    inner = jnp.linalg.cholesky(within)
    seen = solve_triangular(inner, scale[..., None] * arrays["cross"], lower=True)
    equations = arrays["total"] - jnp.einsum("kci,kcj->ij", seen[..., :-1], seen)
    outer = jnp.linalg.cholesky(equations[:, :-1] + jnp.diag(deviation**-2))
    common = _draw(outer, solve_triangular(outer, equations[:, -1], lower=True) + for_common)
    pull = seen[..., -1] - seen[..., :-1] @ common
    departures = scale * _draw(inner, pull + for_offsets.reshape(sites, components))
    common += hierarchy.mean

    factor = centring.split(jnp.exp(hierarchy.incidence[1] @ logs)[None], sites - 1)[1][0]
    found = {name: logs[places] for name, places in hierarchy.variables.items()}
    found |= {variable.name: common[variable.places] for variable in common_variables(regression)}
    if hierarchy.root is not None:
        found["common_offset"] = hierarchy.whitener @ (common - hierarchy.mean)
    found["offset"] = departures / factor
    jacobian = jnp.log(scale / factor).sum() - _log_determinant(inner) - _log_determinant(outer)
    if regression.groups:
        log_spread = arrays["group_log"] @ jnp.array([1, for_groups[0]])
        own = hierarchy.by_site(common[None], departures[:, None])[:, 0][arrays["group_site"]]
        shift = arrays["group_shift"] - jnp.matvec(arrays["group_cross"], own)
        prior = jnp.eye(regression.outputs) * jnp.exp(-2 * log_spread)
        root = jnp.linalg.cholesky(arrays["group_information"] + prior)
        pull = solve_triangular(root, shift[..., None], lower=True)[..., 0]
        effects = _draw(root, pull + for_groups[1:].reshape(pull.shape))
        found |= {"group_spread": log_spread, "group_offset": effects * jnp.exp(-log_spread)}
        jacobian -= _log_determinant(root) + effects.size * log_spread
    return found, jacobian


def _draw(root: jax.Array, white: jax.Array) -> jax.Array:
    """Turn white noise into a Gaussian whose precision has this Cholesky factor."""
    return solve_triangular(root, white[..., None], lower=True, trans=1)[..., 0]


def _log_determinant(root: jax.Array) -> jax.Array:
    return jnp.log(jnp.diagonal(root, 0, -2, -1)).sum()
