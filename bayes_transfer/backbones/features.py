"""Images and texts to feature vectors, in batches of bounded size."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import batched, chain
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from bayes_transfer.backbones import zoo
from bayes_transfer.backbones.cache import FeatureCache, Identity, content_key, recall, remember
from bayes_transfer.backbones.framing import FRAMINGS
from bayes_transfer.data.images.decoding import UnreadableImageError
from bayes_transfer.data.images.finding import IMAGE_SUFFIX, ImageSet, find_images, is_images
from bayes_transfer.data.texts import TextSet, find_texts, is_texts
from bayes_transfer.data.validation import one_of, positive_integer
from bayes_transfer.runtime.progress import progress
from bayes_transfer.runtime.types import ImagesLike
from bayes_transfer.runtime.workers import spread, threads

if TYPE_CHECKING:
    from dask.distributed import Client

    from bayes_transfer.backbones.base import Backbone
    from bayes_transfer.backbones.networks import SoftmaxLayer

type SampleSet = ImageSet | TextSet


def extract_features(
    images: ImagesLike | Iterable[str] | SampleSet,
    backbone: zoo.BackboneLike = zoo.DEFAULT,
    *,
    framing: str = "whole",
    unreadable: str = "raise",
    batch_size: int | None = None,
    device: str | None = None,
    cache: bool = True,
    progressbar: bool = True,
    client: Client | None = None,
) -> xr.DataArray:
    """Compute a pretrained network's features: the activations that feed its softmax layer.

    Parameters
    ----------
    images
        A folder (searched to any depth, sorted by name), a list of paths, arrays or Pillow
        images, or a uint8 array of shape N x H x W or N x H x W x 3. For a backbone that reads
        texts, a list, an array or a Series of strings; an empty one gets a row of NaN.
    backbone
        ``"dinov2-small"``, the quicker ``"resnet18"``, ``"resnet50"``, ``"siglip"``, any timm
        model's name, a network from `train_backbone` or its ``.nc`` file, or a ``torch.nn.Module``.
        A model from timm or torchvision loses its classifier. A module gets 224 x 224 pixels with
        ImageNet's mean and deviation, unless it has a dict ``pretrained_cfg`` with its own
        ``input_size``, ``mean`` and ``std``, as timm's models do. For texts: ``"minilm"``,
        ``"mpnet"``, ``"multilingual"``, or any sentence-transformers model's name or folder.
    framing
        ``"whole"`` shows the network the whole frame, and a long one in tiles whose features are
        averaged. ``"crop"`` shows it the centre crop with which it was published.
    unreadable
        ``"raise"``, or ``"skip"`` to warn and give each unreadable image a row of NaN.
    batch_size
        Images per forward pass; by default 8 on a CPU and 128 on a GPU. Texts go by 256.
    device
        A Torch device; by default CUDA, else MPS, else the CPU.
    cache
        Keep features on disk, keyed by content, backbone, framing, device and precision.
    progressbar
        Show progress on jobs that take more than a second.
    client
        A ``dask.distributed.Client``, whose workers then run the network. Samples are read here and
        sent to them in batches, so they need neither the files nor a download.

    Returns
    -------
    xarray.DataArray
        float32 over ``(sample, feature)``. ``sample`` holds the file names, if there are any.
        Its attributes name the ``backbone`` and the ``framing``, which a classifier checks.

    Raises
    ------
    ValueError
        If images cannot be read. All of them are named at once.
    """
    skip = one_of("unreadable", unreadable, ("raise", "skip")) == "skip"
    listed = find_samples(images, backbone)
    settings = backbone, framing, device, progressbar, batch_size, cache, client
    if isinstance(listed, TextSet):
        features = embed(listed, *settings)[0]
        return listed.gaps.spread(features) if listed.gaps else features
    faults = listed.faults() if skip else {}
    features = embed(listed.without(faults), *settings)[0]
    if not faults:
        return features
    rows = np.arange(len(listed))
    features = features.assign_coords(sample=np.delete(rows, list(faults))).reindex(sample=rows)
    return features.assign_coords(sample=listed.names)


def is_samples(X: Any) -> bool:
    """Whether ``X`` is meant as images or texts, rather than as a table of features."""
    return is_texts(X) or is_images(X)


def find_samples(X: Any, backbone: zoo.BackboneLike | None, **how: Any) -> SampleSet:
    """Strings are texts if the backbone reads only those, and else paths; see `find_images`."""
    X = list(X) if isinstance(X, Iterator) else X
    files = _name_files(X) if is_texts(X) and not isinstance(X, TextSet) else []
    if zoo.reads(backbone) == "texts":
        if all(files) if files else is_images(X):
            raise ValueError(
                f"These are images or the names of files, but the backbone {backbone} reads texts. "
                f"For images, pass backbone={zoo.DEFAULT!r}. For texts, pass the strings "
                "themselves, as a list or a column of a table."
            )
        return find_texts(X)
    if isinstance(X, TextSet) or (files and not any(files) and not isinstance(X, str)):
        raise ValueError(
            "These strings name no files, and this is no backbone for texts. For those, pass "
            f"backbone={zoo.FOR_TEXTS!r}, or a sentence-transformers model's name or folder."
        )
    return find_images(X, **how)


def _name_files(X: Any) -> list[bool]:
    """Whether each of the first strings names a file or pictures. A lone one may name a folder."""
    exists = os.path.exists if isinstance(X, str) else os.path.isfile
    strings = [x for x in np.ravel(np.asarray(X, object))[:100] if isinstance(x, str)]
    return [
        exists(os.path.expanduser(x))  # noqa: PTH111
        or bool(re.search(r"[/\\]\*", x) or (IMAGE_SUFFIX.search(x) and x.count(" ") < 2))
        for x in strings
    ]


def softmax_weights(backbone: zoo.BackboneLike | None = zoo.WITH_SOFTMAX) -> np.ndarray:
    """The weights (base class, feature) of a backbone's own softmax layer, to fit a prior to."""
    return softmax_layer(backbone).weights.copy()


def softmax_layer(backbone: zoo.BackboneLike | None) -> SoftmaxLayer:
    from bayes_transfer.backbones.networks import load_backbone

    if backbone is None or not (layer := getattr(load_backbone(backbone), "layer", None)):
        name = backbone if isinstance(backbone, str | None) else type(backbone).__name__
        raise ValueError(
            f"This needs the backbone's softmax weights, and backbone={name} offers none. Use a "
            "model that has its classifier, or bring base weights of your own, as in "
            "prior=bt.fewshot.GaussianPrior().fit(weights). The default prior needs none."
        )
    return layer


def embed(
    samples: SampleSet,
    backbone: zoo.BackboneLike,
    framing: str,
    device: str | None,
    progressbar: bool,
    batch_size: int | None = None,
    cache: bool = True,
    client: Client | None = None,
    expected: np.ndarray | None = None,
) -> tuple[xr.DataArray, np.ndarray]:
    """`extract_features` for listed samples, and the backbone's signature.

    That must match any that is ``expected``. If the cache has all features, no network is loaded.
    """
    if batch_size is not None:
        batch_size = positive_integer("batch_size", batch_size)
    framing = one_of("framing", framing, FRAMINGS)
    faults: dict[int, str] = {}
    texts = isinstance(samples, TextSet)
    unit = "text" if texts else "image"

    def cache_of(known: Identity | None) -> FeatureCache:
        if known is None or not cache:
            return FeatureCache(None)
        return FeatureCache(f"{known.fingerprint} {framing}", known.device, known.precision)

    def attempt[T](step: Callable[[Any], T], index: int) -> T | None:
        try:
            return step(samples.sources[index])
        except UnreadableImageError as error:
            faults[index] = str(error)
            return None

    read = _in_turn if texts else _ahead  # Threads would only slow the reading of texts.
    each = read(partial(attempt, content_key), batched(range(len(samples)), 64))
    hashed = chain.from_iterable(each)
    keys = list(progress(hashed, "Reading", unit, progressbar, total=len(samples)))
    index_of = {key: index for index, key in enumerate(keys) if key is not None}
    known = recall(backbone, texts, device) if client is None else None
    vectors = cache_of(known).get(list(index_of))
    if known is not None and len(vectors) == len(index_of):
        known.check(expected)
    else:
        from bayes_transfer.backbones.networks import load_backbone
        from bayes_transfer.runtime.tensors import choose_device

        network, place = load_backbone(backbone, texts), choose_device("cpu" if client else device)
        precision = "float32" if client else network.precision_on(place)
        how = f"workers {device}" if client else place.type, precision
        known = Identity(network.name, network.fingerprint, network.signature, *how)
        known.check(expected)
        if cache and client is None:
            remember(backbone, texts, device, known)
        vectors = (store := cache_of(known)).get(list(index_of))

        missing = [key for key in index_of if key not in vectors]
        if isinstance(samples, TextSet):  # Texts of one length need no padding.
            missing.sort(key=lambda key: len(samples.sources[index_of[key]]))
        usual = 256 if texts else 8 if place.type == "cpu" else 128
        batches = list(batched(missing, batch_size or usual))
        prepare = partial(attempt, partial(network.prepare, framing=framing))
        prepared = read(prepare, ([index_of[key] for key in batch] for batch in batches))
        # After one unreadable image, the rest are only decoded, so that the error names them all.
        wanted = ([x for x in pixels if x is not None] for pixels in prepared if not faults)
        results = spread(_embed, (network, device, precision), wanted, client)
        # Small arrays that outlive their batches would fragment the heap, by 0.5 MB an image.
        block = np.empty((len(missing), len(known.signature)), np.float32)
        vectors.update(zip(missing, block, strict=True))
        with progress(None, "Features", unit, progressbar, total=len(missing)) as bar:
            for features, batch in zip(results, batches, strict=False):
                for key, row in zip(batch, features, strict=True):
                    vectors[key][:] = row
                store.put({key: vectors[key] for key in batch})
                bar.update(len(batch))
    if faults and isinstance(samples, ImageSet):
        copies = {i: index_of[key] for i, key in enumerate(keys) if key is not None}
        raise samples.unreadable(faults | {i: faults[j] for i, j in copies.items() if j in faults})

    table = xr.DataArray(
        np.stack([vectors[key] for key in keys if key is not None]),
        dims=("sample", "feature"),
        coords={"sample": samples.names},
        name="features",
        attrs={"backbone": known.name, "framing": framing},
    )
    return table, known.signature


def _embed(network: tuple[Backbone, str | None, str], prepared: list) -> np.ndarray:
    from bayes_transfer.runtime.tensors import choose_device

    backbone, device, precision = network
    return backbone.embed(prepared, choose_device(device), precision)


def _in_turn[T](read: Callable[[int], T], batches: Iterable[Iterable[int]]) -> Iterator[list[T]]:
    return ([*map(read, batch)] for batch in batches)


def _ahead[T](read: Callable[[int], T], batches: Iterable[Iterable[int]]) -> Iterator[list[T]]:
    """Yield each batch while threads read the next two. Forking would hang after JAX."""
    with threads(16) as pool:
        waiting: deque[Iterator[T]] = deque()
        for batch in batches:
            waiting.append(pool.map(read, batch))
            if len(waiting) > 2:
                yield list(waiting.popleft())
        yield from map(list, waiting)
