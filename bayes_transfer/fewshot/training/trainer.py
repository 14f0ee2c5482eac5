"""The training loop of a base network."""

from __future__ import annotations

import hashlib
import math
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from bayes_transfer.data import validation
from bayes_transfer.data.images.decoding import UnreadableImageError, decode
from bayes_transfer.data.images.finding import ImageSet, find_images
from bayes_transfer.fewshot.reading import only_labelled
from bayes_transfer.fewshot.training.augmentation import augment
from bayes_transfer.fewshot.training.networks import ARCHITECTURES, SIZES, BaseNetwork
from bayes_transfer.runtime.files import PathLike
from bayes_transfer.runtime.progress import progress
from bayes_transfer.runtime.tensors import choose_device, seeded
from bayes_transfer.storage.checkpoints import Checkpoint

_LEARNING_RATES = {"vgg": 1e-3, "resnet34": 0.1}
_WEIGHT_DECAY = 5e-4
_WARM_UP = 0.03


def train_backbone(
    images: Any,
    y: Any = None,
    *,
    architecture: str = "vgg",
    size: int = 84,
    epochs: int = 60,
    batch_size: int = 64,
    learning_rate: float | None = None,
    checkpoint: PathLike | None = None,
    device: str | None = None,
    progressbar: bool = True,
    random_state: Any = None,
) -> BaseNetwork:
    """Train one of the thesis's networks from scratch on many images of the base classes.

    Parameters
    ----------
    images, y
        As in `FewShotClassifier.fit`. They are held in memory, at ``size`` x ``size`` pixels, and
        are flipped, shifted and recoloured at random.
    architecture
        ``"vgg"`` (Table B.5; Adam) or ``"resnet34"`` (Table B.4; SGD with momentum).
    size
        32, as for CIFAR-100, or 84, as for miniImageNet.
    learning_rate
        The peak, from which it decays to zero: by default 0.001 for Adam and 0.1 for SGD.
    checkpoint
        A file that is written after every epoch. The same call resumes from it, and on a CPU ends
        with the weights that an unbroken run would have. `bayes_transfer.load` opens it too.
    device
        A Torch device; by default CUDA, else MPS, else the CPU.
    """
    validation.one_of("architecture", architecture, ARCHITECTURES)
    if size not in SIZES:
        raise ValueError(f"size must be 32 or 84, to which images are resized; got {size!r}.")
    epochs = validation.positive_integer("epochs", epochs)
    batch_size = validation.positive_integer("batch_size", batch_size, least=2)
    rate = _LEARNING_RATES[architecture] if learning_rate is None else learning_rate
    rate = validation.positive_number("learning_rate", rate)
    file = Checkpoint(checkpoint, "BaseNetwork")
    target, rng = choose_device(device), validation.random_generator(random_state)
    seed = int(random_state if isinstance(random_state, Integral) else rng.integers(2**31))
    seed = file.seed(seed, random_state)

    found, y = only_labelled(find_images(images, labelled=y is None), y)
    classes, labels = validation.read_classes(validation.labels_of(found, y))
    with seeded([seed, 0]):
        network = BaseNetwork(architecture, size, classes)
        pixels = _read(found, network, progressbar)
    network.to(target, memory_format=torch.channels_last)
    optimiser = _optimiser(network, rate)
    digest = hashlib.sha256(pixels.data)
    digest.update(labels.astype("<i8").tobytes() + repr(classes.tolist()).encode())
    run = {
        "images or labels": digest.hexdigest(),
        "architecture": architecture,
        "epochs": epochs,
        "batch_size": batch_size,
        "learning_rate": rate,
        "random_state": seed,
    }
    earlier = file.resume(run, {"state": network, "optimiser": optimiser})
    network.history_ = earlier.get("history", [])

    steps, done = max(len(labels) // batch_size, 1), len(network.history_)
    counts = {"total": epochs * steps, "initial": done * steps}
    with progress(None, "Training", "batch", progressbar, **counts) as bar:
        for epoch in range(done, epochs):
            share = (epoch + (np.arange(steps) + 0.5) / steps) / epochs
            rates = rate * np.minimum(share / _WARM_UP, np.cos(np.pi / 2 * share) ** 2)
            with seeded([seed, epoch + 1], target):
                network.history_.append(_epoch(network, optimiser, pixels, labels, rates, bar))
            bar.set_postfix(network.history_[-1], refresh=False)
            file.write(network._settings())
    return network.cpu().eval()


def _read(images: ImageSet, network: BaseNetwork, progressbar: bool) -> np.ndarray:
    """uint8 (image, 3, side, side), each squeezed to a square."""
    faults, side = {}, network.pretrained_cfg["input_size"][-1]
    pixels = np.empty((len(images), *network.pretrained_cfg["input_size"]), np.uint8)

    def read(index: int) -> None:
        try:
            image = decode(images.sources[index], least_side=side).resize((side, side))
            pixels[index] = np.asarray(image).transpose(2, 0, 1)
        except UnreadableImageError as error:
            faults[index] = str(error)

    with ThreadPoolExecutor(max_workers=4) as pool:
        jobs = pool.map(read, range(len(images)))
        list(progress(jobs, "Reading", "image", progressbar, total=len(images)))
    if faults:
        raise images.unreadable(faults)
    return pixels


def _optimiser(network: BaseNetwork, rate: float) -> torch.optim.Optimizer:
    if network.architecture == "resnet34":
        return torch.optim.SGD(network.parameters(), rate, 0.9, weight_decay=_WEIGHT_DECAY)
    dense = [p for p in network.parameters() if p.ndim == 2]
    others = [p for p in network.parameters() if p.ndim != 2]
    groups = [{"params": dense, "weight_decay": _WEIGHT_DECAY}, {"params": others}]
    return torch.optim.Adam(groups, rate)


def _epoch(
    network: BaseNetwork,
    optimiser: torch.optim.Optimizer,
    pixels: np.ndarray,
    labels: np.ndarray,
    rates: np.ndarray,
    bar: tqdm,
) -> dict[str, float]:
    """One pass over the images, in as many batches as there are learning ``rates``."""
    device, settings = network.head.weight.device, network.pretrained_cfg
    network.train()
    total, hits = 0.0, 0
    batches = np.array_split(torch.randperm(len(labels)).numpy(), len(rates))
    for rows, rate in zip(batches, rates, strict=True):
        batch, truth = (torch.from_numpy(array[rows]).to(device) for array in (pixels, labels))
        logits = network((augment(batch / 255) - settings["mean"][0]) / settings["std"][0])
        loss = torch.nn.functional.cross_entropy(logits, truth)
        if not loss.item() < 100 * math.log(len(network.classes_)):
            raise ValueError(
                f"The loss diverged in epoch {len(network.history_) + 1}. "
                "Train again with a lower learning_rate."
            )
        for group in optimiser.param_groups:
            group["lr"] = float(rate)
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 10.0)
        optimiser.step()
        total += loss.item() * len(rows)
        hits += int((logits.argmax(dim=1) == truth).sum())
        bar.update()
    return {"loss": total / len(labels), "accuracy": hits / len(labels)}
