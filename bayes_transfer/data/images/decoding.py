"""Turn any picture into upright, opaque, 8-bit RGB."""

from __future__ import annotations

import io
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

pillow_heif.register_heif_opener()

type ImageSource = Path | np.ndarray | Image.Image

# Raster formats only: Pillow would hand PostScript to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF", "BMP", "GIF", "PPM", "JPEG2000")


class UnreadableImageError(ValueError):
    """One image cannot be decoded; the message gives the cause."""


def looks_like_image(path: Path) -> bool:
    """Whether the file's content, whatever its suffix, starts like an image."""
    try:
        with Image.open(path, formats=_FORMATS):
            return True
    except UnidentifiedImageError:
        return False
    except Exception:  # Damaged, too large or locked: decoding it will name the cause.
        return True


def decode(source: ImageSource, enough: int | None = None) -> Image.Image:
    """Read one image as a viewer would show it. Of several frames, the first is used.

    A JPEG may come smaller, and much sooner, with sides of at least ``enough`` pixels.
    """
    try:
        if isinstance(source, Path):
            with Image.open(source, formats=_FORMATS) as opened:
                if enough:
                    opened.draft(None, (enough, enough))
                return _to_rgb(opened)
        return _to_rgb(Image.fromarray(source) if isinstance(source, np.ndarray) else source)
    except UnidentifiedImageError as error:
        raise UnreadableImageError(
            "not a JPEG, PNG, WebP, TIFF, HEIC, AVIF, BMP, GIF, PNM or JPEG 2000 image"
        ) from error
    except Image.DecompressionBombError as error:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise UnreadableImageError(f"over the limit of {limit:,} pixels; scale it down") from error
    except Exception as error:  # Decoders raise nearly every built-in type on damaged data.
        raise UnreadableImageError(getattr(error, "strerror", None) or str(error)) from error


def thumbnail(source: ImageSource, side: int = 160) -> bytes:
    """A JPEG that fits a square of ``side`` pixels and carries none of the original's metadata."""
    small = decode(source, enough=2 * side).copy()
    small.thumbnail((side, side))
    small.info = {}
    small.save(buffer := io.BytesIO(), "JPEG", quality=85, subsampling=0)
    return buffer.getvalue()


def _to_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_eight_bits(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        image = _apply_profile(image, profile)
    if image.has_transparency_data:
        return _composite(image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale by the range of the format, not of the picture, so that brightness is kept."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(
            f"its pixels run from {values.min():g} to {values.max():g}, outside 0 to {white}; "
            "export it with 8 or 16 bits per channel"
        )
    grey = Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]).convert("L"))
    return grey


def _apply_profile(image: Image.Image, profile: bytes) -> Image.Image:
    try:
        converted = ImageCms.profileToProfile(
            image,
            ImageCms.ImageCmsProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            outputMode="RGB",
        )
    except (OSError, ImageCms.PyCMSError):  # Viewers ignore a broken profile too.
        return image
    return converted or image


def _composite(image: Image.Image) -> Image.Image:
    """Lay the image on white, or on black if it is white ink that would vanish on white."""

    def over(colour: str) -> Image.Image:
        return Image.alpha_composite(Image.new("RGBA", image.size, colour), image).convert("RGB")

    on_white = over("white")
    vanished = np.asarray(on_white).min() >= 245 and np.asarray(image.getchannel("A")).any()
    return over("black") if vanished else on_white
