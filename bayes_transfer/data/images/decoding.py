"""Turn any picture into upright, opaque, 8-bit RGB."""

import io
import re
import threading
import warnings
from contextlib import nullcontext
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
import pi_heif
import tifffile
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

pi_heif.register_heif_opener()

type ImageSource = Path | np.ndarray | Image.Image

# Raster formats only: Pillow would hand PostScript to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF", "BMP", "GIF", "PPM", "JPEG2000")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
RAW_SUFFIX = re.compile(r"\.(dng|cr[23w]|nef|nrw|arw|sr[2w]|orf|raf|rw[2l]|pef|3fr|iiq)$", re.I)
# Images of more pixels than this are decoded one at a time, however many threads read.
_LARGE = 25_000_000
_ONE_LARGE, _OPENING = threading.Lock(), threading.Lock()


class UnreadableImageError(ValueError):
    """One image cannot be decoded; the message gives the cause."""


def looks_like_image(path: Path) -> bool:
    """Whether the file's content, whatever its suffix, starts like an image."""
    try:
        with path.open("rb") as file:
            return file.read(4) in _TIFF_STARTS or bool(_open(file))
    except UnidentifiedImageError:
        return False
    except Exception:  # Damaged, too large or locked: decoding it will name the cause.
        return True


def decode(source: ImageSource, least_side: int | None = None) -> Image.Image:
    """Read one image as a viewer would show it, in sRGB. Of several frames, the first is used.

    With ``least_side``, a large image comes smaller, sooner and in less memory. Its shorter side
    stays at least twice that, so that resizing it to ``least_side`` loses no detail.
    """
    side = least_side and 2 * least_side
    try:
        if not isinstance(source, Path):
            given = Image.fromarray(source) if isinstance(source, np.ndarray) else source
            return _to_rgb(ImageOps.exif_transpose(given), side)
        if RAW_SUFFIX.search(source.name):
            raise ValueError("a camera's RAW file; export it as JPEG or TIFF")
        # Given a name, Pillow maps an uncompressed TIFF into memory and ignores its rotation.
        with source.open("rb") as file:
            image: Any = _deep_tiff(file) or _open(file)
            with _ONE_LARGE if image.width * image.height > _LARGE else nullcontext():
                if side:
                    image.draft(None, (side, side))
                if image.format == "PNG" and image.tile[0].args in ("RGB;16B", "RGBA;16B"):
                    image = _deep_png(source, image)
                ImageOps.exif_transpose(image, in_place=True)
                return _to_rgb(image, side)
    except UnidentifiedImageError as error:
        raise UnreadableImageError(
            "not a JPEG, PNG, WebP, TIFF, HEIC, AVIF, BMP, GIF, PNM or JPEG 2000 image"
        ) from error
    except Image.DecompressionBombError as error:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise UnreadableImageError(f"over the limit of {limit:,} pixels; scale it down") from error
    except Exception as error:  # Decoders raise nearly every built-in type on damaged data.
        raise UnreadableImageError(getattr(error, "strerror", None) or str(error)) from error


def eight_bits(values: np.ndarray, white: float | None = None) -> np.ndarray:
    """Scale by the range of the sensor, not of the picture, so that brightness is kept.

    Floats run from 0 to 1. Unless ``white`` is given, whole numbers have 12 bits if they fit them,
    8, 10 or 14 bits if they reach the top quarter of that range, and otherwise 16.
    """
    low, high = values.min(), values.max()
    if white is None and values.dtype.kind == "f":
        white = 1
    elif white is None:
        reached = (top for top in (255, 1023, 16383) if 0.75 * top < high <= top)
        white = next(reached, 4095 if high <= 4095 else 65535)
        if white < 65535 and not (values % 257).any():  # Eight bits, widened to sixteen.
            white = 65535
    if not (low >= 0 and high <= white):
        raise ValueError(
            f"its pixels run from {low:g} to {high:g}, outside 0 to {white}; "
            "export it with 8 or 16 bits per channel"
        )
    scaled = np.multiply(values, 255 / white, dtype=np.float32)
    return np.rint(scaled, out=scaled).astype(np.uint8)


def _open(file: BinaryIO) -> Image.Image:
    """Open it without Pillow's warning about large images, which ordinary phones set off."""
    file.seek(0)
    with _OPENING, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        return Image.open(file, formats=_FORMATS)


def _deep_tiff(file: BinaryIO) -> Image.Image | None:
    """A TIFF of over eight bits per channel, which Pillow truncates or does not read."""
    if file.read(4) not in _TIFF_STARTS:
        return None
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        _check_channels(tiff)
        page, kinds = tiff.pages.first, tifffile.PHOTOMETRIC
        plain = page.photometric in (kinds.MINISWHITE, kinds.MINISBLACK, kinds.RGB)
        if not plain or np.max(page.bitspersample) <= 8:
            return None
        if page.imagewidth * page.imagelength > 2 * (Image.MAX_IMAGE_PIXELS or np.inf):
            raise Image.DecompressionBombError
        with _ONE_LARGE:
            values = page.asarray()
            values = np.moveaxis(values, page.axes.index("S"), -1) if "S" in page.axes else values
            image = _from_deep(
                values,
                colours=3 if page.photometric == kinds.RGB else 1,
                alpha=any(page.extrasamples),
                white=2**page.bitspersample - 1 if page.bitspersample < 16 else None,
            )
        if page.photometric == kinds.MINISWHITE:
            image = ImageOps.invert(image.convert("L"))
        image.info["icc_profile"] = page.iccprofile
        image.getexif()[0x0112] = int(page.tags.valueof("Orientation", 1))
        return image


def _check_channels(tiff: tifffile.TiffFile) -> None:
    """Refuse a TIFF whose first picture, as grey or colour with alpha, lacks some of its channels.

    Grey pages of one size may be channels, unless the file says that they are times or slices.
    """
    page, series, kinds = tiff.pages.first, tiff.series[0], tifffile.PHOTOMETRIC
    grey = page.samplesperpixel == 1 and page.bitspersample > 1
    stacked = grey and len(tiff.pages) > 1 and tiff.pages[1].shape == page.shape
    declared = "C" in series.axes and series.size > page.size
    if declared or (stacked and {*series.axes}.isdisjoint("TZ")):
        raise ValueError("its pages are a stack of channels; merge them as RGB, or export one")
    colours: dict[int, int] = {kinds.RGB: 3, kinds.YCBCR: 3, kinds.CIELAB: 3, kinds.SEPARATED: 4}
    if page.samplesperpixel > colours.get(page.photometric, 1) + any(page.extrasamples):
        raise ValueError(f"it has {page.samplesperpixel} channels; export it as greyscale or RGB")


def _deep_png(path: Path, opened: Image.Image) -> Image.Image:
    """Pillow keeps only the upper eight bits of colour, of which 12-bit data fills four."""
    values = imagecodecs.png_decode(path.read_bytes())
    image = _from_deep(values, colours=3, alpha=values.shape[2] == 4)
    image.info = {key: value for key, value in opened.info.items() if key != "transparency"}
    return image


def _from_deep(
    values: np.ndarray, colours: int, alpha: bool, white: float | None = None
) -> Image.Image:
    values = np.atleast_3d(values)
    pixels = eight_bits(values[..., :colours], white)
    image = Image.fromarray(pixels if colours == 3 else pixels[..., 0])
    if alpha:
        image.putalpha(Image.fromarray(eight_bits(values[..., colours])))
    return image


def _to_rgb(image: Image.Image, side: int | None) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode == "F" or image.mode.startswith("I"):
        values, clear = np.asarray(image), image.info.get("transparency")
        image = Image.fromarray(eight_bits(values))
        if clear is not None:
            image.putalpha(Image.fromarray(values != clear).convert("L"))
    if image.has_transparency_data and image.mode != "RGBA":
        image = image.convert("RGBA")
    elif image.mode not in ("RGB", "RGBA", "L", "CMYK"):
        image = image.convert("RGB")
    if side and (factor := min(image.size) // side) > 1:
        image = image.reduce(factor)
    if image.mode == "RGBA":
        image = _composite(image)
    if profile and (transform := _to_srgb(profile, image.mode)):
        image = transform.apply(image)
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        return ImageCms.buildTransform(own, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):  # Viewers ignore a broken profile too.
        return None


def _composite(image: Image.Image) -> Image.Image:
    """Lay the image on white, or on black if it is white ink that would vanish on white."""

    def over(colour: str) -> Image.Image:
        return Image.alpha_composite(Image.new("RGBA", image.size, colour), image).convert("RGB")

    on_white = over("white")
    vanished = np.asarray(on_white).min() >= 245 and np.asarray(image.getchannel("A")).any()
    return over("black") if vanished else on_white
