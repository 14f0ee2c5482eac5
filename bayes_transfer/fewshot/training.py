"""The training loop of a base network."""

import hashlib
import math
from numbers import Integral

import numpy as np
import torch
from tqdm import tqdm

from bayes_transfer.backbones.trained import ARCHITECTURES, MEAN, SD, SIZES, BaseNetwork
from bayes_transfer.data import validation
from bayes_transfer.data.images.decoding import decode
from bayes_transfer.data.images.finding import ImageSet, PerSample
from bayes_transfer.fewshot.reading import labelled_images
from bayes_transfer.runtime.files import PathLike
from bayes_transfer.runtime.progress import progress
from bayes_transfer.runtime.tensors import choose_device, seeded
from bayes_transfer.runtime.types import ImagesLike, Seed
from bayes_transfer.storage.checkpoints import Checkpoint

# The usual settings of Adam and of SGD, with a warm-up over this share of the steps.
_LEARNING_RATES = {"vgg": 1e-3, "resnet34": 0.1}
_WEIGHT_DECAY = 5e-4
_WARM_UP = 0.03
# How far `augment` may scale brightness, contrast and saturation, and its noise on each channel.
_JITTER, _LIGHTING = 0.25, 0.03


def train_backbone(
    images: ImagesLike | ImageSet,
    y: PerSample | None = None,
    *,
    architecture: str = "vgg",
    size: int = 84,
    epochs: int = 60,
    batch_size: int = 64,
    learning_rate: float | None = None,
    checkpoint: PathLike | None = None,
    device: str | None = None,
    progressbar: bool = True,
    random_state: Seed = None,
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

    found, names = labelled_images(images, y)
    classes, labels = validation.read_classes(names)
    with seeded([seed, 0]):
        network = BaseNetwork(architecture, size, classes)
    pixels = _read(found, size, progressbar)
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


def augment(pixels: torch.Tensor) -> torch.Tensor:
    """Flip, shift and recolour images (image, 3, side, side) from 0 to 1, as in section B.2."""
    n, _, side, _ = pixels.shape
    device, margin = pixels.device, round(side * 8 / 84)

    places = torch.arange(side, device=device) + torch.randint(2 * margin + 1, (2, n, 1)).to(device)
    flipped = torch.rand(n, 1).to(device) < 0.5
    rows, columns = places[0], torch.where(flipped, places[1].flip(1), places[1])
    framed = torch.nn.functional.pad(pixels, [margin] * 4, value=0.5).permute(0, 2, 3, 1)
    each = torch.arange(n, device=device)[:, None, None]
    pixels = framed[each, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)

    brightness, contrast, saturation = 1 + _JITTER * (2 * torch.rand(3, n, 1, 1, 1).to(device) - 1)
    pixels = torch.lerp(pixels.mean(dim=1, keepdim=True), pixels, saturation)
    pixels = torch.lerp(pixels.mean(dim=(1, 2, 3), keepdim=True), pixels, contrast)
    return (brightness * pixels + _LIGHTING * torch.randn(n, 3, 1, 1).to(device)).clamp_(0, 1)


def _read(images: ImageSet, side: int, progressbar: bool) -> np.ndarray:
    """The images as uint8 (image, 3, side, side), each squeezed to a square."""
    pixels = np.empty((len(images), 3, side, side), np.uint8)

    def read(row: int) -> None:
        image = decode(images.sources[row], least_side=side).resize((side, side))
        pixels[row] = np.asarray(image).transpose(2, 0, 1)

    if faults := images.faults(read, progressbar):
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
    device = network.head.weight.device
    network.train()
    total, hits = 0.0, 0
    batches = np.array_split(torch.randperm(len(labels)).numpy(), len(rates))
    for rows, rate in zip(batches, rates, strict=True):
        batch, truth = (torch.from_numpy(array[rows]).to(device) for array in (pixels, labels))
        logits = network((augment(batch / 255) - MEAN) / SD)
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
