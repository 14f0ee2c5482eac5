"""Read images that must all have one size, pixel for pixel."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from bayes_transfer.data.images.decoding import UnreadableImageError, decode
from bayes_transfer.data.images.finding import find_images
from bayes_transfer.runtime.progress import progress
from bayes_transfer.runtime.types import ImagesLike

SMALLEST_SIDE, MOST_PIXELS = 8, 256 * 256


def read_pixels(
    images: ImagesLike, *, colour: bool = False, progressbar: bool = False
) -> np.ndarray:
    """uint8 (image, row, column), or (image, row, column, 3) in colour.

    Arrays keep their channels. Files are greyscale if no pixel of any has a colour, whatever their
    format says, unless ``colour`` is asked for.
    """
    found, faults = find_images(images), {}

    def read(index: int) -> np.ndarray | None:
        source = found.sources[index]
        try:
            as_given = isinstance(source, np.ndarray) and source.shape[2:] != (4,)
            pixels = np.asarray(source if as_given else decode(source))
            _check_size(pixels.shape)
        except UnreadableImageError as error:
            faults[index] = str(error)
            return None
        grey = not (as_given or colour) and (pixels == pixels[..., :1]).all()
        return pixels[..., 0].copy() if grey else pixels

    arrays = all(isinstance(source, np.ndarray) for source in found.sources)
    if isinstance(first := found.sources[0], np.ndarray):
        _check_size(first.shape, subject="The images have")
    with ThreadPoolExecutor(max_workers=4) as pool:
        jobs = (map if arrays else pool.map)(read, range(len(found)))
        decoded = list(progress(jobs, "Reading", "image", progressbar, total=len(found)))
    if faults:
        raise found.unreadable(faults)

    sizes = [pixels.shape if arrays else pixels.shape[:2] for pixels in decoded]
    usual, count = Counter(sizes).most_common(1)[0]
    if count < len(sizes):
        odd = [f"{name} ({describe(s)})" for name, s in zip(found.names, sizes, strict=True)]
        odd = [text for text, size in zip(odd, sizes, strict=True) if size != usual]
        raise ValueError(
            f"The images must all be alike in size and channels. Most are {describe(usual)}, but "
            f"{len(odd)} differ: {', '.join(odd[:10])}. Resize or convert those, or remove them."
        )
    if len({pixels.ndim for pixels in decoded}) > 1:
        decoded = [np.broadcast_to(np.atleast_3d(p), (*usual, 3)) for p in decoded]
    return np.stack(decoded)


def describe(shape: tuple[int, ...]) -> str:
    """One image's ``shape`` in words, with the width first."""
    return f"{shape[1]} x {shape[0]} pixels" + " in colour" * (len(shape) == 3)


def check_alike(shape: tuple[int, ...], what: str, expected: tuple[int, ...], other: str) -> None:
    """Refuse images, called ``what``, whose shape is not that of the ``other`` ones."""
    if shape != expected:
        words = [describe(s) + " in greyscale" * (len(s) == 2) for s in (shape, expected)]
        fix = "Resize or pad" if shape[:2] != expected[:2] else "Convert"
        raise ValueError(
            f"{what} are {words[0]}, but {other} are {words[1]}. Their size and channels must be "
            f"the same. {fix} them to match."
        )


def _check_size(shape: tuple[int, ...], subject: str = "it has") -> None:
    rows, columns = shape[:2]
    if min(rows, columns) < SMALLEST_SIDE or rows * columns > MOST_PIXELS:
        raise UnreadableImageError(
            f"{subject} {columns} x {rows} pixels, but experts need sides of at least "
            f"{SMALLEST_SIDE} and at most {MOST_PIXELS:,} pixels in all; resize to such as 64 x 64"
        )
