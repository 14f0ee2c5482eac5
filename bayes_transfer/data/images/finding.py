"""Find images in folders, lists and arrays, without decoding them yet."""

from __future__ import annotations

import hashlib
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bayes_transfer.data.images.decoding import (
    ImageSource,
    UnreadableImageError,
    decode,
    looks_like_image,
)
from bayes_transfer.runtime.files import printable

_CLUTTER = {".ds_store", "thumbs.db", "desktop.ini", "__macosx", "@eadir", ".gitkeep"}
# A file with one of these suffixes is meant as a picture, so failing to read it is an error.
_IMAGE_SUFFIX = re.compile(
    r"\.(jpe?g|jpe|jfif|a?png|webp|tiff?|hei[cf]|hif|avif|bmp|gif|p[bgnp]m|jp2|j2k|jxl|svg|psd"
    r"|dcm|dng|cr[23]|nef|arw|orf|raf|rw2)$",
    re.IGNORECASE,
)
_ACCEPTED = "a folder, a list of paths, or a uint8 array of shape N x H x W or N x H x W x 3"


@dataclass(frozen=True)
class ImageSet:
    """Images in a fixed order, with a name for each and, if folders gave them, labels."""

    sources: Sequence[ImageSource]
    names: np.ndarray
    labels: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.sources)

    def unreadable(self, causes: Mapping[int, str]) -> ValueError:
        """The one error that names every image that could not be read."""
        lines = []
        for index, cause in sorted(causes.items()):
            source = self.sources[index]
            where = printable(source) if isinstance(source, Path) else f"image {index}"
            lines.append(f"  {where}: {cause}")
        return ValueError(
            f"Cannot read {len(lines)} of {len(self)} images:\n"
            + "\n".join(lines)
            + "\nReplace or remove them, then run again."
        )


def is_images(X: Any) -> bool:
    """Whether ``X`` is meant as images rather than as a 2-D table of features."""
    if isinstance(X, str | os.PathLike | Image.Image | ImageSet | Iterator):
        return True
    if len(shape := getattr(X, "shape", ())) >= 2:
        return len(shape) > 2
    try:
        first = next(iter(X))
    except (TypeError, StopIteration):
        return False
    return isinstance(first, str | os.PathLike | Image.Image) or np.ndim(first) >= 2


def find_images(images: Any, *, labelled: bool = False, least_classes: int = 2) -> ImageSet:
    """List the images in a folder, a list or an array.

    A folder is searched to any depth and its files are sorted by name. With ``labelled``,
    it must hold one subfolder per class and no other image.
    """
    if isinstance(images, ImageSet):
        return images
    if isinstance(images, str | os.PathLike):
        path = Path(images).expanduser()
        if path.is_dir():
            return _class_folders(path, least_classes) if labelled else _folder(path)
        if not path.exists():
            raise ValueError(f"{printable(path)} does not exist. Check the path.")
        images = [path]
    elif isinstance(images, Image.Image):
        images = [images]
    elif len(getattr(images, "shape", ())) >= 2:
        images = _stack(np.asarray(images))
    elif isinstance(images, Mapping | set) or not np.iterable(images):
        raise TypeError(f"Images must be {_ACCEPTED}; got {type(images).__name__}.")

    sources = [_source(item, index) for index, item in enumerate(images)]
    if not sources:
        raise ValueError(f"No images were given. Pass {_ACCEPTED}.")
    if all(isinstance(source, Path) for source in sources):
        return ImageSet(sources, np.array([printable(source) for source in sources]))
    return ImageSet(sources, np.arange(len(sources)))


def content_key(source: ImageSource) -> bytes:
    """A digest that changes whenever the image does, and not when it is moved or renamed."""
    if isinstance(source, Path):
        try:
            with source.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
        except OSError as error:
            raise UnreadableImageError(error.strerror) from error
    pixels = np.ascontiguousarray(decode(source) if isinstance(source, Image.Image) else source)
    return hashlib.sha256(f"{pixels.shape}{pixels.dtype}".encode() + pixels.tobytes()).digest()


def _stack(array: np.ndarray) -> np.ndarray:
    if array.ndim == 3 and array.shape[2] == 3:
        raise ValueError(
            f"An array of shape {array.shape} looks like one colour image, but a batch is "
            "expected. Pass [image], or image[None]."
        )
    if array.ndim not in (3, 4):
        raise ValueError(f"Images must be {_ACCEPTED}; got an array of shape {array.shape}.")
    return array


def _source(item: Any, index: int) -> ImageSource:
    if isinstance(item, str | os.PathLike):
        return Path(item).expanduser()
    if isinstance(item, Image.Image):
        return item
    pixels = np.asarray(item)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.size == 0 or not (pixels.ndim == 2 or pixels.shape[2:] in ((3,), (4,))):
        raise ValueError(
            f"Image {index} has shape {pixels.shape}, but must be H x W or H x W x 3. "
            "If the channels come first, move them last with np.moveaxis(images, 1, -1)."
        )
    if pixels.dtype == np.uint16:
        return np.rint(pixels / 257).astype(np.uint8)
    if pixels.dtype != np.uint8:
        raise TypeError(
            f"Image {index} has dtype {pixels.dtype}, whose range is ambiguous. Scale the pixels "
            "to 0..255 and convert them with .astype('uint8')."
        )
    return pixels


def _folder(root: Path) -> ImageSet:
    paths = _images_below([root])[0]
    if not paths:
        raise ValueError(f"{printable(root)} holds no images. Check the path.")
    sorted_into_folders = all(path.parent != root for path in paths)
    return _in_folder(root, paths, labelled=sorted_into_folders)


def _class_folders(root: Path, least_classes: int) -> ImageSet:
    entries = _entries(root)
    folders = [entry for entry in entries if entry.is_dir()]
    layout = f"Use one subfolder per class, such as {printable(root / 'cat' / '1.jpg')}"
    if not folders:
        raise ValueError(f"{printable(root)} has no class subfolders. {layout}, or pass labels.")
    if loose := [entry for entry in entries if not entry.is_dir() and _is_image(entry)]:
        raise ValueError(
            f"These images are in no class folder: {_listed(loose)}. {layout}, and move them there."
        )
    if len(folders) < least_classes:
        raise ValueError(
            f"{printable(root)} has a single subfolder, {printable(folders[0].name)!r}, but at "
            f"least 2 classes are needed. {layout}; if the classes lie inside it, pass that folder."
        )
    groups = dict(zip(folders, _images_below(folders), strict=True))
    if empty := [folder for folder, paths in groups.items() if not paths]:
        raise ValueError(
            f"These class folders hold no images: {_listed(empty)}. Add images or remove them."
        )
    return _in_folder(root, [path for group in groups.values() for path in group], labelled=True)


def _in_folder(root: Path, paths: list[Path], labelled: bool) -> ImageSet:
    names = [printable(path.relative_to(root).as_posix()) for path in paths]
    # macOS stores accents apart from their letters; the class is the same on every system.
    labels = [unicodedata.normalize("NFC", name.partition("/")[0]) for name in names]
    return ImageSet(paths, np.array(names), np.array(labels) if labelled else None)


def _images_below(folders: Sequence[Path]) -> list[list[Path]]:
    groups, skipped = [], []
    for folder in folders:
        verdicts = {path: _is_image(path) for path in _walk(folder, frozenset())}
        groups.append([path for path, is_image in verdicts.items() if is_image])
        skipped += [path for path, is_image in verdicts.items() if not is_image]
    if skipped:
        warnings.warn(f"Skipped files that are not images: {_listed(skipped)}.", stacklevel=2)
    return groups


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in ancestors:  # A link back up the tree.
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _walk(entry, ancestors | {real})
        else:
            yield entry


def _entries(folder: Path) -> list[Path]:
    def is_clutter(entry: Path) -> bool:
        hidden = entry.name.startswith("._") or (entry.name.startswith(".") and entry.is_dir())
        return hidden or entry.name.lower() in _CLUTTER

    entries = (entry for entry in folder.iterdir() if not is_clutter(entry))
    return sorted(entries, key=lambda entry: entry.name)


def _is_image(path: Path) -> bool:
    if path.exists() and not path.is_file():  # Reading a pipe would block.
        return False
    return bool(_IMAGE_SUFFIX.search(path.name)) or looks_like_image(path)


def _listed(paths: Sequence[Path], most: int = 20) -> str:
    rest = f" and {len(paths) - most} more" if len(paths) > most else ""
    return ", ".join(printable(path) for path in paths[:most]) + rest
