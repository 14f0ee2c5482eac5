"""Find images in folders, lists and arrays, without decoding them yet."""

from __future__ import annotations

import glob
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from PIL import Image

from bayes_transfer.data.images.decoding import (
    RAW_SUFFIX,
    ImageSource,
    UnreadableImageError,
    decode,
    eight_bits,
    looks_like_image,
)
from bayes_transfer.runtime.files import printable
from bayes_transfer.runtime.notices import warn
from bayes_transfer.runtime.progress import progress

# A value for each image or row: in their order, or by name as in `data.pairing.paired`.
type PerSample = ArrayLike | pd.Series | pd.DataFrame | xr.DataArray | Mapping

_CLUTTER = {".ds_store", "thumbs.db", "desktop.ini", "__macosx", "@eadir", ".gitkeep"}
# A file with one of these suffixes is meant as a picture, so failing to read it is an error.
IMAGE_SUFFIX = re.compile(
    r"\.(jpe?g|jpe|jfif|a?png|webp|tiff?|hei[cf]|hif|avif|bmp|gif|p[bgnp]m|jp2|j2k|jxl|svg|psd"
    r"|dcm)$",
    re.IGNORECASE,
)
_SPLIT = re.compile(
    r"(train(ing)?|val(id(ation)?)?|dev|eval|test(ing)?|holdout)([-_ ]?(set|data|images))?"
)
_LOSSY = re.compile(r"\.(jpe?g|hei[cf])$", re.IGNORECASE)
_MASK_WORDS = re.compile(r"[-_./](images|masks?|seg)\b|\.\w+$")
_ACCEPTED = (
    "a folder, a pattern such as 'photos/*.jpg', a list of paths, or a uint8 array of shape "
    "N x H x W or N x H x W x 3"
)


@dataclass(frozen=True)
class ImageSet:
    """Images in a fixed order, with a name for each and, if folders gave them, labels.

    Attributes
    ----------
    names : paths that never show a folder above the one that was given, or else positions
    listed : whether the order is that of a folder's listing, and so not the user's
    index : the index of the Series in which the images came, if they did
    """

    sources: Sequence[ImageSource]
    names: np.ndarray
    labels: np.ndarray | None = None
    listed: bool = False
    index: pd.Index | None = None

    def __len__(self) -> int:
        return len(self.sources)

    def take(self, rows: Sequence[int]) -> ImageSet:
        """The images at these positions."""
        rows = list(rows)
        labels, index = (None if x is None else x[rows] for x in (self.labels, self.index))
        sources = [self.sources[row] for row in rows]
        return ImageSet(sources, self.names[rows], labels, self.listed, index)

    def faults(
        self, read: Callable[[int], None] | None = None, progressbar: bool = False
    ) -> dict[int, str]:
        """Why each unreadable image cannot be read, by its position.

        Threads call ``read`` with each position; by default they decode the image and discard it.
        """

        def cause(row: int) -> str | None:
            try:
                read(row) if read else decode(self.sources[row], least_side=1)
            except UnreadableImageError as error:
                return str(error)
            return None

        with ThreadPoolExecutor(max_workers=4) as pool:
            jobs = pool.map(cause, range(len(self)))
            causes = progress(jobs, "Reading", "image", progressbar, total=len(self))
            return {row: text for row, text in enumerate(causes) if text is not None}

    @property
    def files(self) -> list[Path]:
        """Those of the sources that are files."""
        return [source for source in self.sources if isinstance(source, Path)]

    def without(self, faults: Mapping[int, str]) -> ImageSet:
        """The images apart from those with ``faults``, which one warning names."""
        if len(faults) == len(self):
            raise self.unreadable(faults)
        names = [f"{self.names[row]} ({cause})" for row, cause in sorted(faults.items())]
        _warn("Skipped unreadable images", names)
        return self.take([row for row in range(len(self)) if row not in faults])

    def unreadable(self, causes: Mapping[int, str]) -> ValueError:
        """The one error that names every image that could not be read."""
        paths = {row: x for row, x in enumerate(self.sources) if isinstance(x, Path)}
        lines = [f"  {paths.get(row, f'image {row}')}: {causes[row]}" for row in sorted(causes)]
        return ValueError(
            f"Cannot read {len(lines)} of {len(self)} images:\n"
            + printable("\n".join(lines))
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
    """List the images in a folder, a glob pattern, a list or an array.

    A folder is searched to any depth and its files are sorted by name. With ``labelled``,
    it must hold one subfolder per class and no other image.
    """
    if isinstance(images, ImageSet):
        return images
    index, listed = images.index if isinstance(images, pd.Series) else None, False
    if isinstance(images, str | os.PathLike):
        path = Path(images).expanduser()
        if path.is_dir():
            return _class_folders(path, least_classes) if labelled else _folder(path)
        if _is_pattern(path):
            return _pattern(path, labelled)
        if not path.exists():
            raise ValueError(f"{printable(path)} does not exist. Check the path.")
        images = [path]
    elif isinstance(images, Image.Image):
        images = [images]
    elif len(getattr(images, "shape", ())) >= 2:
        images = _stack(np.asarray(images))
    elif isinstance(images, Mapping | set) or not np.iterable(images):
        raise TypeError(f"Images must be {_ACCEPTED}; got {type(images).__name__}.")

    sources = [_source(item, row) for row, item in enumerate(images)]
    if any(map(_is_pattern, sources)):
        found = (_pattern(x, False).sources if _is_pattern(x) else [x] for x in sources)
        sources, index, listed = [source for some in found for source in some], None, True
    if not sources:
        raise ValueError(f"No images were given. Pass {_ACCEPTED}.")
    paths = [source for source in sources if isinstance(source, Path)]
    names = _short_names(paths) if len(paths) == len(sources) else np.arange(len(sources))
    return ImageSet(sources, names, listed=listed, index=index)


def _short_names(paths: list[Path]) -> np.ndarray:
    """Paths below the working folder stay. Others keep as many last parts as tell them apart."""
    if not any(path.is_absolute() or ".." in path.parts for path in paths):
        return np.array([printable(path.as_posix()) for path in paths])
    parts = [Path(os.path.abspath(path)).parts[1:] for path in paths]  # noqa: PTH100
    depth, files = 1, len(set(parts))
    while depth < max(map(len, parts)) and len({own[-depth:] for own in parts}) < files:
        depth += 1
    return np.array([printable("/".join(own[-depth:])) for own in parts])


def _stack(array: np.ndarray) -> np.ndarray:
    if array.ndim == 3 and array.shape[2] == 3:
        raise ValueError(
            f"An array of shape {array.shape} looks like one colour image, but a batch is "
            "expected. Pass [image], or image[None]."
        )
    if array.ndim not in (3, 4):
        raise ValueError(f"Images must be {_ACCEPTED}; got an array of shape {array.shape}.")
    return array


def _source(item: object, index: int) -> ImageSource:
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
        return eight_bits(pixels)
    if pixels.dtype != np.uint8:
        raise TypeError(
            f"Image {index} has dtype {pixels.dtype}, whose range is ambiguous. Scale the pixels "
            "to 0..255 and convert them with .astype('uint8')."
        )
    return pixels


def _is_pattern(source: object) -> TypeGuard[Path]:
    return isinstance(source, Path) and glob.has_magic(str(source)) and not source.exists()


def _pattern(pattern: Path, labelled: bool) -> ImageSet:
    """The images that match, named from the folder above the first wildcard."""
    root = next(p for p in pattern.parents if p.is_dir() or not glob.has_magic(str(p)))
    found = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    matches = {root / name for name in found}
    # The listing leaves out clutter and links back into the tree, as it does for a folder.
    tops = {Path(name).parts[0] for name in found}
    entries = [entry for entry in _entries(root, (root,)) if entry.name in tops] if found else []
    files = [
        file
        for entry in entries
        for file in (_walk(entry, (root,)) if entry.is_dir() else [entry])
        if not matches.isdisjoint((file, *file.parents))
    ]
    if not (paths := _images_among([files])[0]):
        raise ValueError(f"No image matches {printable(pattern)}. Check the pattern.")
    if labelled:
        _refuse_splits(root, [entry for entry in entries if entry.is_dir()])
    return _in_folder(root, paths)


def _splits(folders: Iterable[str]) -> list[str]:
    """The folders with names such as train and test, if there are several. One may be a class."""
    names = sorted({name for name in folders if _SPLIT.fullmatch(name.lower())})
    return names if len(names) > 1 else []


def _refuse_splits(root: Path, folders: list[Path]) -> None:
    if names := _splits(folder.name for folder in folders):
        training = next((name for name in names if name.lower().startswith("train")), names[0])
        raise ValueError(
            f"{printable(root)} holds the folders {names}, which are parts of a data set and not "
            f"classes. Pass one of them, such as {printable(root / training)}. If they are "
            "classes, rename them or pass labels."
        )


def _folder(root: Path) -> ImageSet:
    if not (paths := _images_among([_walk(root, ())])[0]):
        raise ValueError(f"{printable(root)} holds no images. Check the path.")
    return _in_folder(root, paths)


def _class_folders(root: Path, least_classes: int) -> ImageSet:
    entries = _entries(root, (root,))
    folders = [entry for entry in entries if entry.is_dir()]
    layout = f"Use one subfolder per class, such as {printable(root / 'cat' / '1.jpg')}"
    if not folders:
        raise ValueError(f"{printable(root)} has no class subfolders. {layout}, or pass labels.")
    _refuse_splits(root, folders)
    if loose := [entry for entry in entries if not entry.is_dir() and _is_image(entry)]:
        raise ValueError(
            f"These images are in no class folder: {_listed(loose)}. {layout}, and move them there."
        )
    if len(folders) < least_classes:
        raise ValueError(
            f"{printable(root)} has a single subfolder, {printable(folders[0].name)!r}, but at "
            f"least 2 classes are needed. {layout}; if the classes lie inside it, pass that folder."
        )
    groups = _images_among([_walk(folder, (root,)) for folder in folders])
    if empty := [folder for folder, paths in zip(folders, groups, strict=True) if not paths]:
        raise ValueError(
            f"These class folders hold no images: {_listed(empty)}. Add images or remove them."
        )
    return _in_folder(root, [path for group in groups for path in group])


def _in_folder(root: Path, paths: list[Path]) -> ImageSet:
    names = [printable(path.relative_to(root).as_posix()) for path in paths]
    # macOS stores accents apart from their letters; the class is the same on every system.
    labels = [unicodedata.normalize("NFC", name.partition("/")[0]) for name in names]
    labelled = all(path.parent != root for path in paths) and not _splits(labels)
    return ImageSet(paths, np.array(names), np.array(labels) if labelled else None, listed=True)


def _images_among(listings: Iterable[Iterable[Path]]) -> list[list[Path]]:
    """The images of each listing. One warning names all the files that are not images."""
    groups, skipped = [], []
    for listing in listings:
        verdicts = {path: _is_image(path) for path in listing}
        groups.append(each_once([path for path, is_image in verdicts.items() if is_image]))
        skipped += [path for path, is_image in verdicts.items() if not is_image]
    _warn("Skipped files that are not images", skipped)
    return groups


def each_once(images: list[Path]) -> list[Path]:
    """Leave out the RAW files, previews and masks of photos that are in the list too."""
    twins = {p for p in images if RAW_SUFFIX.search(p.name) or p.suffix.lower() == ".thm"}
    photos = {path.stem.lower() for path in images if path not in twins}
    images = [p for p in images if p not in twins or p.stem.lower() not in photos]
    namesakes = defaultdict(set)  # A photo and its mask differ only in `_MASK_WORDS`.
    for path in images:
        namesakes[_MASK_WORDS.sub("", path.as_posix().lower())].add(path)
    masks, pairs = set(), []
    for group in (group for group in namesakes.values() if len(group) > 1):
        masks |= found if (found := {*filter(_is_mask, group)}) != group else set()
        pairs.append(" and ".join(f"{p}{' (skipped)' * (p in masks)}" for p in sorted(group)))
    _warn("Some files share a name. Masks are skipped, and the rest count as photos", pairs)
    return [path for path in images if path not in masks]


def _is_mask(path: Path) -> bool:
    """A mask has few colours. It is not saved as JPEG or HEIC, which would blur them."""
    with suppress(UnreadableImageError):
        return not _LOSSY.search(path.name) and bool(decode(path).getcolors(32))
    return False


def _warn(text: str, files: Sequence[Path | str]) -> None:
    if files:
        warn(f"{text}: {_listed(files)}.")


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    for entry in _entries(folder, (*above, folder)):
        yield from _walk(entry, (*above, folder)) if entry.is_dir() else [entry]


def _entries(folder: Path, walked: tuple[Path, ...]) -> list[Path]:
    """A folder's entries, apart from clutter and from links into or above the ``walked`` ones."""

    def is_clutter(entry: Path) -> bool:
        hidden = entry.name.startswith("._") or (entry.name.startswith(".") and entry.is_dir())
        return hidden or entry.name.lower() in _CLUTTER

    def leads_back(entry: Path) -> bool:
        if not (entry.is_symlink() and entry.is_dir()):
            return False
        target = entry.resolve()
        return any(
            target.is_relative_to(real) or real.is_relative_to(target)
            for real in map(Path.resolve, walked)
        )

    entries = (entry for entry in folder.iterdir() if not (is_clutter(entry) or leads_back(entry)))
    return sorted(entries, key=lambda entry: entry.name)


def _is_image(path: Path) -> bool:
    if path.exists() and not path.is_file():  # Reading a pipe would block.
        return False
    named = IMAGE_SUFFIX.search(path.name) or RAW_SUFFIX.search(path.name)
    return bool(named) or looks_like_image(path)


def _listed(paths: Sequence[Path | str], most: int = 20) -> str:
    rest = f" and {len(paths) - most} more" if len(paths) > most else ""
    return ", ".join(printable(path) for path in paths[:most]) + rest
