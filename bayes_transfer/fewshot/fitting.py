"""From a posed task to draws of `softmax_model`, by the reduced model where it applies."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import xarray as xr
from scipy import optimize, special

from bayes_transfer.fewshot.model import reduced
from bayes_transfer.fewshot.model.builder import Rows, softmax_model, with_weights
from bayes_transfer.fewshot.model.posing import Posed
from bayes_transfer.fewshot.model.temperature import transported
from bayes_transfer.fewshot.weights.problems import Completion, problem_for
from bayes_transfer.inference import forward
from bayes_transfer.inference.changes import Changes
from bayes_transfer.inference.options import Options
from bayes_transfer.inference.sampling import infer, method_named
from bayes_transfer.labels.categorical import PREDICTIVE_DRAWS
from bayes_transfer.priors.base import WeightPrior

# Fewer draws of whole weights are kept, down to 100, where they would exceed this many numbers.
_MAX_WEIGHTS = 2**26
# The default draws of this many parameters take 2 GiB.
MAX_SAMPLED = 2**17


def fit(
    posed: Posed,
    coords: Mapping[str, np.ndarray],
    changes: Changes,
    options: Options,
    rng: np.random.Generator,
) -> tuple[xr.DataTree, np.ndarray | None]:
    """The posterior; and if it holds only a projection of the deviations, some whole draws."""
    task, deviations = posed.task, None
    if changes:
        model = changes.apply(softmax_model(task, coords, posed.prior), needs=["label"])
        idata = infer(with_weights(model), options, rng, coords)
    elif posed.prior is not None and "design" in task.rows:
        idata, deviations = _under_weight_prior(posed, posed.prior, coords, options, rng)
    else:
        idata = _with_gaussian_deviations(posed, coords, options, rng)
    groups = {name: node.to_dataset() for name, node in idata.children.items()}
    groups["posterior"] = groups["posterior"].drop_vars(["normal", "trust_normal"], errors="ignore")
    if not changes:  # The reduced model's data have other shapes; `idata_` adds the plain ones.
        del groups["constant_data"]
    return xr.DataTree.from_dict(groups), deviations


def whole_deviations(
    complete: Completion, standard: np.ndarray, width: int, rng: np.random.Generator
) -> np.ndarray:
    """Complete draws of the sampled coordinates to float32 deviations (draw, class, feature)."""
    size = len(standard) * standard.shape[1] * width
    parts = np.array_split(standard, min(len(standard), 1 + size // 2**23))
    return np.concatenate([complete(part, rng).astype("f4") for part in parts])


def _with_gaussian_deviations(
    posed: Posed, coords: Mapping[str, np.ndarray], options: Options, rng: np.random.Generator
) -> xr.DataTree:
    task, marginal = posed.task, posed.marginal
    assert marginal is not None
    if task.loadings is None:
        recipe = reduced.recipe_of(task, marginal)
        if "presence" in task.rows or task.trust:  # The pulls or the trust are to be found too.
            return infer(recipe, options, rng, coords)
        coefficients, peak = recipe.data["transport"], np.log(marginal.mode)
        normal = optimize.brentq(lambda z: transported(z, coefficients, np)[0] - peak, -1e4, 1e4)
        return infer(replace(recipe, mode=np.array([normal])), options, rng, coords)
    jump, prior = None, task.temperature
    chains = method_named(options.inference).chains
    if prior is not None and prior.null and chains and _doubtful(task.rows, marginal.typical):
        marginal, jump = marginal.widened(prior), reduced.redraw_temperature
    recipe = replace(reduced.recipe_of(task, marginal), standardised=True, jump=jump)
    sizes = {"component": task.rows["design"].shape[1], "contrast": task.loadings.shape[1]}
    idata = infer(recipe, options, rng, {**coords, **{k: np.arange(n) for k, n in sizes.items()}})
    *runs, _, contrasts = idata["posterior"]["deviation"].shape
    unseen = rng.standard_normal((*runs, task.rows["unseen_design"].shape[1], contrasts), "f4")
    idata["posterior"]["unseen"] = xr.DataArray(
        unseen, {"direction": range(unseen.shape[2])}, ("chain", "draw", "direction", "contrast")
    )
    return idata


def _doubtful(rows: Rows, temperature: np.ndarray) -> bool:
    """Whether the temperature may have a second mode near zero. This only guides the sampler.

    The deviations can explain a part of each label without the scores, which the approximate
    marginal leaves out. So the log likelihood that the scores add must grow with the examples.
    """
    own = np.arange(len(rows["labels"])), rows["labels"]
    logits = np.stack([rows["offsets"], rows["offsets"] + temperature * rows["scores"]])
    without, with_scores = special.log_softmax(logits, axis=2)[:, *own]
    return bool(np.sum(rows.get("weight", 1) * (with_scores - without - 0.5)) < 10)


def _under_weight_prior(
    posed: Posed,
    prior: WeightPrior,
    coords: Mapping[str, np.ndarray],
    options: Options,
    rng: np.random.Generator,
) -> tuple[xr.DataTree, np.ndarray]:
    task, method = posed.task, method_named(options.inference)
    own, complete = problem_for(prior._state.density, task.rows, point=not method.spread)
    classes, width = task.rows["offsets"].shape[1], task.rows["design"].shape[1]
    if method.chains and (sampled := own.data["design"].shape[1] * classes) > MAX_SAMPLED:
        raise ValueError(
            f"Under this prior NUTS would sample {sampled:,} weights; the limit is "
            f"{MAX_SAMPLED:,}. Use inference='map', or the default prior."
        )
    idata = infer(reduced.recipe_of(task, posed.marginal, own), options, rng, coords)
    kept = min(PREDICTIVE_DRAWS, max(_MAX_WEIGHTS // (classes * width), 100))
    standard = forward.thinned(idata["posterior"].to_dataset(), kept)["standard"].to_numpy()[0]
    return idata, whole_deviations(complete, standard, width, rng)
