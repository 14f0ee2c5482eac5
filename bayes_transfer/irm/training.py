"""Training in two stages: hidden layers on the mean risk, then the last layer under the penalty.

The penalty is a difference between environments, which minibatches measure too noisily for the
strengths that it needs. On frozen features the whole training set is a cheap batch. The
strength is then chosen without seeing a test environment.
"""

import copy
import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
import torch
from scipy import special, stats
from torch import Tensor, nn

from bayes_transfer.irm import forward
from bayes_transfer.irm.base import Examples
from bayes_transfer.irm.objectives import batch_objective, losses, scale_slopes
from bayes_transfer.runtime.notices import warn
from bayes_transfer.runtime.progress import progress
from bayes_transfer.runtime.tensors import seeded
from bayes_transfer.storage.checkpoints import Checkpoint

# Training stops after this many epochs without a lower held-out loss.
_PATIENCE = 4
_WEIGHT_DECAY = 0.05
_ITERATIONS = 100
# For each rule of selection: the column of `candidates_` that it minimises, and its description.
RULES = {
    "invariance": ("extrapolated_loss", "training environments: extrapolated loss"),
    "loss": ("loss", "training environments: held-out loss"),
    "validation": ("validation_loss", "the validation set"),
}
# The selection assumes that a new environment may lie this many times further from the average
# environment than the training ones do.
EXTRAPOLATION = 10


@dataclass(frozen=True)
class Rows:
    """``y`` has class positions or standardised values; ``held_out`` rows are not trained on."""

    X: np.ndarray
    y: np.ndarray
    environment: np.ndarray
    held_out: np.ndarray
    loss: str

    @property
    def outputs(self) -> int:
        return int(self.y.max()) + 1 if self.loss == "multiclass" else 1

    @property
    def evaluated(self) -> np.ndarray:
        """The held-out rows; all, if there are too few rows to spare any."""
        return self.held_out if self.held_out.any() else ~self.held_out

    def weights(self, chosen: np.ndarray) -> np.ndarray:
        """For some rows, weights that sum to one and count every environment equally."""
        counts = np.bincount(self.environment[chosen])
        return 1 / (counts[self.environment[chosen]] * np.count_nonzero(counts))


@dataclass(frozen=True)
class Recipe:
    """The settings that determine the hidden layers, which a checkpoint must match."""

    hidden: Sequence[int]
    epochs: int
    batch_size: int
    learning_rate: float
    random_state: int


def train_hidden_layers(
    rows: Rows, recipe: Recipe, device: torch.device, checkpoint: Checkpoint, progressbar: bool
) -> tuple[dict[str, np.ndarray], list[float]]:
    """The layers' weights at the epoch of least held-out loss, and that loss after every epoch."""
    if not recipe.hidden:
        return {}, []
    with seeded(recipe.random_state):
        widths = pairwise([rows.X.shape[1], *recipe.hidden, rows.outputs])
        layers = [part for pair in widths for part in (nn.Linear(*pair), nn.ReLU())]
    network = nn.Sequential(*layers[:-1]).to(device)
    optimiser = torch.optim.AdamW(
        network.parameters(), recipe.learning_rate, weight_decay=_WEIGHT_DECAY, fused=True
    )
    best = copy.deepcopy(network[:-1])
    run = {**asdict(recipe), "hidden": list(recipe.hidden), "data": _digest(rows)}
    parts = {"state": network, "moments": optimiser, "best": best}
    history = checkpoint.resume(run, parts, may_differ=["epochs"]).get("history", [])

    X, y = torch.from_numpy(rows.X).to(device), _targets(rows.y, rows.loss, "f4").to(device)
    trained, evaluated = ~rows.held_out, rows.evaluated
    places = np.flatnonzero(trained)
    shares = np.zeros(len(y), "f4")
    shares[trained] = rows.weights(trained) * len(places)
    weights = torch.from_numpy(shares).to(device)
    steps = math.ceil(len(places) / min(recipe.batch_size, max(len(places) // 16, 8)))
    with progress(range(len(history), recipe.epochs), "Training", "epoch", progressbar) as bar:
        for epoch in bar:
            if history and len(history) - 1 - np.argmin(history) >= _PATIENCE:
                break
            order = np.random.default_rng([recipe.random_state, epoch]).permutation(places)
            for batch in torch.from_numpy(order).to(device).tensor_split(steps):
                optimiser.zero_grad()
                (weights[batch] * losses(network(X[batch]), y[batch], rows.loss)).mean().backward()
                optimiser.step()
            with torch.no_grad():
                errors = losses(network(X[evaluated]), y[evaluated], rows.loss).numpy(force=True)
            history.append(float(rows.weights(evaluated) @ errors))
            if not np.median(errors) < 100 * (1 + math.log(rows.outputs)) or not history[-1] < 1e6:
                raise ValueError(
                    f"The loss diverged in epoch {epoch + 1}. Fit again with a lower "
                    "learning_rate, or check the data for extreme values."
                )
            if history[-1] == min(history):
                best.load_state_dict(network[:-1].state_dict())
            bar.set_postfix(held_out_loss=history[-1], refresh=False)
            checkpoint.write({"history": history})
    return {name: value.numpy(force=True) for name, value in best.state_dict().items()}, history


def last_layers(
    rows: Rows, method: str, strengths: Sequence[float], ridge: float, device: torch.device
) -> Iterator[np.ndarray]:
    """For each strength in turn, (feature + 1, output): the weights, and the bias below them.

    ``rows.X`` holds the frozen features. Each fit starts from the one before, and the first from
    that without a penalty. L-BFGS runs on whitened features, where it needs few steps. A fit that
    diverges gives NaN.
    """
    trained = ~rows.held_out
    features = rows.X[trained]
    mean = features.mean(axis=0)
    features -= mean
    variance, axes = np.linalg.eigh((features.T @ features).astype(float) / len(features))
    whitening = (axes / np.sqrt(np.maximum(variance, 0) + 10 * ridge + 1e-6)).astype("f4")
    Z, basis = (torch.from_numpy(a).to(device) for a in (features @ whitening, whitening))
    y = _targets(rows.y[trained], rows.loss, "f4").to(device)
    environment = torch.tensor(rows.environment[trained], device=device)
    layer = torch.zeros(Z.shape[1] + 1, rows.outputs, device=device, requires_grad=True)

    def descend(strength: float) -> None:
        optimiser = torch.optim.LBFGS(
            [layer], max_iter=_ITERATIONS, history_size=20, line_search_fn="strong_wolfe"
        )

        def closure() -> Tensor:
            optimiser.zero_grad()
            outputs = torch.addmm(layer[-1], Z, layer[:-1])
            value = batch_objective(outputs, y, environment, rows.loss, method, strength, False)
            # Undo the objective's division by 1 + strength, so that the ridge keeps its weight.
            value = value * (1 + strength * (method in ("irm", "vrex")))
            value = value + ridge * (basis @ layer[:-1]).square().sum()
            value.backward()
            return value

        try:
            optimiser.step(closure)
        except RuntimeError as error:  # The line search's step no longer fits in a float32.
            if "overflow" not in str(error):
                raise
            layer.data.fill_(torch.nan)

    if strengths[0]:
        descend(0)
    for strength in strengths:
        start = layer.detach().clone()
        descend(strength)
        found = layer.numpy(force=True).astype(float)
        yield np.r_[whitening @ found[:-1], found[-1:] - mean @ whitening @ found[:-1]]
        if not np.isfinite(found).all():
            layer.data = start


def _targets(y: np.ndarray, loss: str, dtype: str) -> Tensor:
    """Class positions, or else a column of numbers like the network's one output."""
    return torch.tensor(y.astype(int) if loss == "multiclass" else y[:, None].astype(dtype))


def _digest(rows: Rows) -> str:
    digest = hashlib.sha256(np.ascontiguousarray(rows.X).data)
    digest.update(np.c_[rows.y, rows.environment, rows.held_out].astype("<f8").tobytes())
    return digest.hexdigest()


class TrainingWarning(UserWarning):
    """Training gave a predictor that is no better than a constant, or some of it diverged."""


def instability(slopes: np.ndarray, environment: np.ndarray) -> float:
    """The standard deviation over environments of their mean ``slopes``, beyond sampling noise.

    ``slopes`` are each row's derivative of the loss with respect to the scale of the outputs. An
    invariant predictor has the same mean in every environment, however noisy each is. The 95th
    percentile of the variance that sampling noise alone would give is subtracted.
    """
    counts = np.bincount(environment)
    means = np.bincount(environment, slopes) / counts
    squares = np.bincount(environment, (slopes - means[environment]) ** 2)
    # Adding the overall variance as one pseudo-observation stabilises a tiny environment's own.
    noise = np.mean((squares + slopes.var()) / counts**2)
    allowance = noise * stats.chi2.ppf(0.95, len(counts) - 1) / len(counts)
    return float(np.sqrt(np.maximum(means.var() - allowance, 0)))


def hold_out(examples: Examples, share: float, seed: int) -> np.ndarray:
    """A random share of each environment's rows, rounded down within each class."""
    strata = examples.environment
    if examples.classes is not None:
        strata = strata * len(examples.classes) + examples.y.astype(int)
    draws = pd.Series(np.random.default_rng(seed).random(len(strata)))
    return (draws.groupby(strata).rank() <= share * np.bincount(strata)[strata]).to_numpy(copy=True)


def evaluate(
    head: np.ndarray, rows: Rows, validation: tuple[np.ndarray, np.ndarray] | None
) -> dict[str, float]:
    """One row of ``candidates_``."""
    outputs = forward.apply(head, rows.X)
    weights, y = rows.weights(rows.evaluated), rows.y[rows.evaluated]
    given = torch.tensor(outputs), _targets(rows.y, rows.loss, "f8"), rows.loss
    loss = weights @ losses(*given).numpy()[rows.evaluated]
    spread = instability(scale_slopes(*given).numpy(), rows.environment)
    scores = {"loss": loss}
    if rows.loss == "squared":
        constant = weights @ (y - weights @ y) ** 2
    else:
        constant = special.entr(np.bincount(y.astype(int), weights)).sum()
        scores["accuracy"] = weights @ (forward.logits(outputs[rows.evaluated]).argmax(axis=1) == y)
    scores |= {"instability": spread, "extrapolated_loss": loss + EXTRAPOLATION * spread}
    scores["collapsed"] = bool(loss > 0.995 * constant)
    if validation is not None:
        outputs, y = forward.apply(head, validation[0]), validation[1]
        truth = _targets(y, rows.loss, "f8")
        scores["validation_loss"] = losses(torch.tensor(outputs), truth, rows.loss).numpy().mean()
        if rows.loss != "squared":
            scores["validation_accuracy"] = np.mean(forward.logits(outputs).argmax(axis=1) == y)
    return scores


def choose(table: pd.DataFrame, rule: str) -> int:
    """The position of the best candidate, with a warning if any diverged or the best collapsed."""
    scores = table[RULES[rule][0]].to_numpy()
    if not (sound := np.isfinite(scores)).all():
        message = (
            f"The loss diverged at the strengths {table.index[~sound].tolist()}. Use lower ones, "
            "or check the data for extreme values."
        )
        if not sound.any():
            raise ValueError(message)
        warn(message, TrainingWarning)
    best = int(np.where(sound, scores, np.inf).argmin())
    if table["collapsed"].iloc[best]:
        cause = (
            "The penalty may have collapsed it, which happens if nothing is invariant: compare "
            "`candidates_`, or try a lower strength."
            if table.index[best]
            else "There may be nothing to learn, or too few samples."
        )
        warn(
            f"At strength {table.index[best]:g}, the predictor does no better than a constant on "
            f"held-out rows. {cause}",
            TrainingWarning,
        )
    return best
