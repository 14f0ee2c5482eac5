"""Training in two stages: hidden layers on the mean risk, then the last layer under the penalty.

The penalty is a difference between environments, which minibatches measure too noisily for the
strengths that it needs. On frozen features the whole training set is a cheap batch.
"""

from __future__ import annotations

import copy
import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from bayes_transfer.irm import objectives
from bayes_transfer.runtime.progress import progress
from bayes_transfer.runtime.tensors import seeded
from bayes_transfer.storage.checkpoints import Checkpoint

# Training stops after this many epochs without a lower held-out loss.
_PATIENCE = 4
_WEIGHT_DECAY = 0.05
_ITERATIONS = 100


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

    def on(self, device: torch.device, chosen: np.ndarray) -> tuple[Tensor, Tensor]:
        """The targets and the environments of the ``chosen`` rows, as tensors on ``device``."""
        y = self.y[chosen].astype(int if self.loss == "multiclass" else "f4")
        return torch.tensor(y, device=device), torch.tensor(self.environment[chosen], device=device)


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
    network = _network([rows.X.shape[1], *recipe.hidden, rows.outputs], recipe.random_state)
    network.to(device)
    optimiser = torch.optim.AdamW(
        network.parameters(), recipe.learning_rate, weight_decay=_WEIGHT_DECAY, fused=True
    )
    best = copy.deepcopy(network[:-1])
    run = {**asdict(recipe), "hidden": list(recipe.hidden), "data": _digest(rows)}
    parts = {"state": network, "moments": optimiser, "best": best}
    history = checkpoint.resume(run, parts, may_differ=["epochs"]).get("history", [])

    X, everything = torch.from_numpy(rows.X).to(device), np.ones(len(rows.y), bool)
    y, (trained, evaluated) = rows.on(device, everything)[0], (~rows.held_out, rows.evaluated)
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
                (weights[batch] * _losses(network(X[batch]), y[batch], rows.loss)).mean().backward()
                optimiser.step()
            with torch.no_grad():
                errors = _losses(network(X[evaluated]), y[evaluated], rows.loss).numpy(force=True)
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
    y, environment = rows.on(device, trained)
    layer = torch.zeros(Z.shape[1] + 1, rows.outputs, device=device, requires_grad=True)

    def descend(strength: float) -> None:
        optimiser = torch.optim.LBFGS(
            [layer], max_iter=_ITERATIONS, history_size=20, line_search_fn="strong_wolfe"
        )

        def closure() -> Tensor:
            optimiser.zero_grad()
            outputs = _squeezed(torch.addmm(layer[-1], Z, layer[:-1]))
            value = objectives.batch_objective(
                outputs, y, environment, rows.loss, method, strength, 0
            )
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


def row_scores(outputs: np.ndarray, y: np.ndarray, loss: str) -> tuple[np.ndarray, np.ndarray]:
    """Each row's loss, and its derivative with respect to the scale of the outputs."""
    targets = torch.tensor(y.astype(int if loss == "multiclass" else float))
    given = _squeezed(torch.tensor(outputs)), targets, loss
    return objectives.losses(*given).numpy(), objectives.scale_slopes(*given).numpy()


def _network(widths: list[int], seed: int) -> nn.Sequential:
    with seeded(seed):
        layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _squeezed(outputs: Tensor) -> Tensor:
    return outputs[:, 0] if outputs.shape[1] == 1 else outputs


def _losses(outputs: Tensor, y: Tensor, loss: str) -> Tensor:
    return objectives.losses(_squeezed(outputs), y, loss)


def _digest(rows: Rows) -> str:
    digest = hashlib.sha256(np.ascontiguousarray(rows.X).data)
    digest.update(np.c_[rows.y, rows.environment, rows.held_out].astype("<f8").tobytes())
    return digest.hexdigest()
