"""Images to feature vectors, in batches of bounded size."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from bayes_transfer.data.images.decoding import ImageSource, UnreadableImageError, decode
from bayes_transfer.data.images.finding import ImageSet, content_key, find_images
from bayes_transfer.data.validation import positive_integer
from bayes_transfer.fewshot import identity
from bayes_transfer.fewshot.feature_cache import FeatureCache
from bayes_transfer.fewshot.identity import Identity
from bayes_transfer.runtime.progress import progress
from bayes_transfer.runtime.workers import spread

if TYPE_CHECKING:
    import torch

    from bayes_transfer.fewshot.backbones import Backbone, SoftmaxLayer


def extract_features(
    images: Any,
    backbone: str | torch.nn.Module = "resnet18",
    *,
    batch_size: int | None = None,
    device: str | None = None,
    cache: bool = True,
    progressbar: bool = True,
    client: Any = None,
) -> xr.DataArray:
    """Compute the activations that feed a pretrained network's softmax layer.

    Parameters
    ----------
    images
        A folder (searched to any depth, sorted by name), a list of paths, arrays or Pillow
        images, or a uint8 array of shape N x H x W or N x H x W x 3.
    backbone
        ``"resnet18"``, ``"resnet50"``, ``"dinov2-small"``, any timm model's name, a network
        from `train_backbone` or its ``.nc`` file, or a ``torch.nn.Module``.
        A module gets 224 x 224 crops with ImageNet's mean and deviation,
        unless it has a dict ``pretrained_cfg`` with its own ``input_size``, ``mean``, ``std``
        and ``crop_pct``, as timm's models do.
    batch_size
        Images per forward pass; by default 8 on a CPU and 64 on a GPU.
    device
        A Torch device; by default CUDA, else MPS, else the CPU.
    cache
        Keep features on disk, keyed by image content and backbone.
    progressbar
        Show progress on jobs that take more than a second.
    client
        A ``dask.distributed.Client``, whose workers then run the network. Images are read here and
        sent to them in batches, so they need neither the files nor a download.

    Returns
    -------
    xarray.DataArray
        float32 over ``(sample, feature)``. ``sample`` holds the file names, if there are any.

    Raises
    ------
    ValueError
        If images cannot be read. All of them are named at once.
    """
    options: dict[str, Any] = {"batch_size": batch_size, "device": device, "client": client}
    return embed_images(
        find_images(images), backbone, cache=cache, progressbar=progressbar, **options
    )[0]


def softmax_weights(backbone: Any = "resnet18") -> np.ndarray:
    """The weights (base class, feature) of a backbone's own softmax layer, to fit a prior to."""
    return softmax_layer(backbone).weights.copy()


def softmax_layer(backbone: Any) -> SoftmaxLayer:
    from bayes_transfer.fewshot.backbones import load_backbone

    if backbone is None or (layer := load_backbone(backbone).layer) is None:
        name = backbone if isinstance(backbone, str | None) else type(backbone).__name__
        raise ValueError(
            f"This needs the backbone's softmax weights, and backbone={name} offers none. Use a "
            "timm model that has its classifier, or bring base weights of your own, as in "
            "prior=bt.fewshot.GaussianPrior().fit(weights). The default prior needs none."
        )
    return layer


def embed_images(
    images: ImageSet,
    backbone: Any,
    *,
    expected: np.ndarray | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    cache: bool = True,
    progressbar: bool = True,
    client: Any = None,
) -> tuple[xr.DataArray, np.ndarray]:
    """`extract_features` for listed images, with the backbone's signature, which must be as
    ``expected``. If the cache has all the features, the network is not loaded."""
    if batch_size is not None:
        batch_size = positive_integer("batch_size", batch_size)
    faults: dict[int, str] = {}

    def attempt[T](step: Callable[[ImageSource], T], index: int) -> T | None:
        try:
            return step(images.sources[index])
        except UnreadableImageError as error:
            faults[index] = str(error)
            return None

    rows = progress(range(len(images)), "Reading", "image", progressbar)
    keys = [attempt(content_key, index) for index in rows]
    index_of = {key: index for index, key in enumerate(keys) if key is not None}
    known = identity.recall(backbone) if cache and device is None else None
    store = FeatureCache(None if known is None else known.fingerprint)
    vectors = store.get(list(index_of))
    if known is not None and len(vectors) == len(index_of):
        _check_signature(known, expected)
    else:
        from bayes_transfer.fewshot.backbones import load_backbone
        from bayes_transfer.runtime.tensors import choose_device

        network = load_backbone(backbone)
        recalled, known = known, Identity(network.name, network.fingerprint, network.signature)
        _check_signature(known, expected)
        if cache:
            identity.remember(backbone, known)
            if recalled is None or recalled.fingerprint != known.fingerprint:
                store = FeatureCache(known.fingerprint)
                vectors = store.get(list(index_of))

        def prepare(index: int) -> np.ndarray | None:
            return attempt(lambda source: network.prepare(decode(source)), index)

        on_cpu = client is not None or choose_device(device).type == "cpu"
        missing = [key for key in index_of if key not in vectors]
        batches = list(batched(missing, batch_size or (8 if on_cpu else 64)))
        prepared = _read_ahead(prepare, [[index_of[key] for key in batch] for batch in batches])
        # After a fault, the rest are only read, to name every other one.
        results = spread(_embed, (network, device), (p for p in prepared if not faults), client)
        # Small arrays that outlive their batches would fragment the heap, by 0.5 MB an image.
        block = np.empty((len(missing), len(known.signature)), np.float32)
        vectors.update(zip(missing, block, strict=True))
        with progress(None, "Features", "image", progressbar, total=len(missing)) as bar:
            for features, batch in zip(results, batches, strict=False):
                for key, row in zip(batch, features, strict=True):
                    vectors[key][:] = row
                store.put({key: vectors[key] for key in batch})
                bar.update(len(batch))
    if faults:
        copies = {i: index_of[key] for i, key in enumerate(keys) if key is not None}
        raise images.unreadable(faults | {i: faults[j] for i, j in copies.items() if j in faults})

    table = xr.DataArray(
        np.stack([vectors[key] for key in keys if key is not None]),
        dims=("sample", "feature"),
        coords={"sample": images.names},
        name="features",
        attrs={"backbone": known.name},
    )
    return table, known.signature


def _check_signature(known: Identity, expected: np.ndarray | None) -> None:
    if expected is not None and expected.size and not known.has_signature(expected):
        raise ValueError(
            f"The backbone {known.name} gives other features than the one that this classifier "
            "was fitted with. Restore that one, or fit again."
        )


def _embed(network: tuple[Backbone, str | None], pixels: list[Any]) -> np.ndarray:
    from bayes_transfer.runtime.tensors import choose_device

    backbone, device = network
    return backbone.embed(pixels, choose_device(device))


def _read_ahead[T](read: Callable[[int], T], batches: list[list[int]]) -> Iterator[list[T]]:
    """Yield each batch while threads read the next. Threads, since forking after JAX hangs."""
    with ThreadPoolExecutor(max_workers=4) as pool:
        current = None
        for batch in batches:
            following = pool.map(read, batch)
            if current is not None:
                yield list(current)
            current = following
        if current is not None:
            yield list(current)
