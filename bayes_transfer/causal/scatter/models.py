"""The location-scale noise model in PyMC."""

from __future__ import annotations

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_transfer.causal.scatter.location_scale import COSINES, FREQUENCIES, Mode


def pair_model(cause: np.ndarray, effect: np.ndarray, modes: tuple[Mode, Mode]) -> pm.Model:
    """One direction, for standardised variables::

        cause  = m + exp(s) * noise_1
        effect = f(cause) + exp(g(cause)) * noise_2

        density of a noise at z = logistic(z) * exp(sum_k shape_k cos(k pi u)) / normaliser

    Here ``u`` is the logistic distribution function at ``z``, so a noise can be skewed, flat or
    have several modes. ``f`` is a line plus polynomials, and ``g`` a constant plus polynomials. All
    coefficients have normal priors that shrink with their order. The terms and the priors'
    amplitudes are those of ``modes``, the fits of the cause and of the effect, and the sampler
    starts there.
    """
    with pm.Model(coords={"row": np.arange(len(cause))}) as model:
        for name, values, mode in zip(("cause", "effect"), (cause, effect), modes, strict=True):
            design = mode.design
            parts = zip(design.split(mode.deviations), design.split(mode.coefficients), strict=True)
            location, scale, shape = (
                pm.Normal(f"{name}_{part}", 0, deviation, initval=start)
                for part, (deviation, start) in zip(
                    ("location", "scale", "shape"), parts, strict=True
                )
            )
            centre, width = design.location @ location, pt.exp(design.scale @ scale)
            pm.Logistic(name, centre, width, observed=values, dims="row")
            level = pt.sigmoid((values - centre) / width)
            normaliser = pt.logsumexp(COSINES @ shape) - np.log(len(COSINES))
            tilt = pt.cos(level[:, None] * FREQUENCIES) @ shape - normaliser
            pm.Potential(f"{name}_tilt", tilt.sum())
    return model
