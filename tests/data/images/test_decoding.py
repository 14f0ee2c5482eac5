from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

from bayes_transfer.backbones.framing import thumbnail
from bayes_transfer.data.images.decoding import UnreadableImageError, decode
from tests.samples import picture


def difference(path, expected):
    return np.abs(np.asarray(decode(path), float) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize(
    ("name", "mode", "tolerance"),
    [
        ("a.PNG", "RGB", 0),
        ("a.png", "L", 0),
        ("a.png", "P", 0),
        ("a.png", "1", 0),
        ("a.png", "LA", 0),
        ("a.Jpeg", "RGB", 3),
        ("a.jpg", "CMYK", 3),
        ("a.TIF", "CMYK", 0),
        ("a.tiff", "RGB", 0),
        ("a.WebP", "RGB", 4),
        ("a.bmp", "RGB", 0),
        ("a.gif", "P", 0),
    ],
)
def test_formats_and_modes(tmp_path, name, mode, tolerance):
    image = picture().convert(mode)
    image.save(tmp_path / name)
    assert difference(tmp_path / name, image) <= tolerance


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270"), (2, "FLIP_LEFT_RIGHT")],
)
def test_exif_rotation_is_honoured(tmp_path, suffix, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / f"a.{suffix}"
    picture().transpose(Image.Transpose[stored]).save(path, exif=exif.tobytes())
    assert difference(path, picture()) < 5


@pytest.mark.parametrize("name", ["upright.heic", "turned.heic"])
def test_heic(name):
    """Both files hold `picture()`. The second is stored on its side, as a phone stores it."""
    assert difference(Path(__file__).with_name("fixtures") / name, picture()) < 4


@pytest.mark.parametrize(
    ("name", "dtype", "scale"),
    [
        ("a.png", "<u2", 257),
        ("a.tif", "<u2", 257),
        ("a.tif", ">u2", 257),
        ("a.pgm", "<u2", 257),
        ("a.tif", "f4", 1 / 255),
    ],
)
def test_deep_pixels_are_scaled_not_clipped(tmp_path, name, dtype, scale):
    grey = picture().convert("L")
    Image.fromarray((np.asarray(grey, float) * scale).astype(dtype)).save(tmp_path / name)
    assert difference(tmp_path / name, grey) == 0


def test_float_pixels_of_unknown_range_are_refused(tmp_path):
    Image.fromarray(np.full((4, 4), 900, "f4")).save(tmp_path / "a.tif")
    with pytest.raises(UnreadableImageError, match="900"):
        decode(tmp_path / "a.tif")


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0)])
def test_a_drawing_on_transparency_stays_visible(tmp_path, mode, ink, paper):
    pixels = np.full((8, 8, 4), ink, np.uint8)
    pixels[..., 3] = 255 * np.eye(8)
    Image.fromarray(pixels).convert(mode).save(tmp_path / "a.png")
    np.testing.assert_array_equal(
        np.asarray(decode(tmp_path / "a.png"))[..., 0], np.where(np.eye(8), ink, paper)
    )


def test_a_profile_that_does_not_fit_is_ignored(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    picture().convert("CMYK").save(tmp_path / "a.tif", icc_profile=profile)
    assert difference(tmp_path / "a.tif", picture()) == 0


def test_content_is_trusted_over_the_suffix(tmp_path):
    picture().save(tmp_path / "a.jpg", format="PNG")
    assert difference(tmp_path / "a.jpg", picture()) == 0


def test_the_pixel_limit_is_stated(tmp_path, monkeypatch):
    picture().save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500)
    with pytest.raises(UnreadableImageError, match="limit of 1,000 pixels"):
        decode(tmp_path / "a.png")


def test_thumbnails_carry_no_metadata(tmp_path):
    exif = Image.Exif()
    exif[0x010E] = "private place"
    picture().save(tmp_path / "a.jpg", exif=exif, comment="private place")
    assert b"private" not in thumbnail(tmp_path / "a.jpg", "whole")


RGB = np.asarray(picture(tint=(100, 100, 100)))
GREY = RGB[..., 0]


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (np.rot90(GREY), {"extratags": [(274, "H", 1, 6)]}, GREY),
        (np.rot90(GREY) * np.uint16(257), {"extratags": [(274, "H", 1, 6)]}, GREY),
        (~GREY * np.uint16(257), {"photometric": "miniswhite"}, GREY),
        (GREY / 255, {}, GREY),
        ((RGB / 255).astype("f4"), {"photometric": "rgb"}, RGB),
        (RGB * np.uint16(16), {"compression": "lzw"}, RGB),
        (np.moveaxis(RGB, 2, 0) * np.uint16(257), {"photometric": "rgb", "planarconfig": 2}, RGB),
    ],
)
def test_scientific_tiffs(tmp_path, stored, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    assert difference(tmp_path / "a.tif", Image.fromarray(expected)) < 1


PLANES = np.stack([GREY, ~GREY, GREY // 2, GREY // 3, GREY // 4])


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
@pytest.mark.parametrize(
    ("stored", "options"),
    [
        (PLANES[:2], {"imagej": True}),
        (PLANES[:3], {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}}),
        (PLANES[:4].reshape(2, 2, *GREY.shape), {"imagej": True, "metadata": {"axes": "TCYX"}}),
        (PLANES, {"metadata": None}),
        (PLANES[:2], {"planarconfig": "separate", "photometric": "minisblack"}),
        (np.dstack(PLANES[:3]), {"planarconfig": "contig", "photometric": "minisblack"}),
        (np.dstack(PLANES[:4]), {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        (np.dstack(PLANES), {"photometric": "rgb", "extrasamples": ["unassalpha", "unspecified"]}),
    ],
)
def test_no_channel_is_dropped(tmp_path, stored, options, scale):
    tifffile.imwrite(tmp_path / "a.tif", stored * scale, **options)
    with pytest.raises(UnreadableImageError, match="channels"):
        decode(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (PLANES, {"imagej": True, "metadata": {"axes": "TYX"}}, GREY),
        (np.stack([RGB, ~RGB]), {}, RGB),
        (np.stack([RGB, ~RGB]), {"imagej": True, "metadata": {"axes": "TYXS"}}, RGB),
        (RGB, {"ome": True}, RGB),
        (GREY[None], {"ome": True, "metadata": {"axes": "CYX"}}, GREY),
        (GREY[None], {"metadata": {"axes": "CYX"}}, GREY),
        (RGB, {"metadata": {"axes": "YXC"}}, RGB),
        (np.dstack([RGB, np.full_like(GREY, 255)]), {}, RGB),
    ],
)
def test_frames_and_alpha_are_not_channels(tmp_path, stored, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    assert difference(tmp_path / "a.tif", Image.fromarray(expected)) == 0


@pytest.mark.parametrize("pixels", [GREY, RGB])
@pytest.mark.parametrize("scale", [4, 16, 64, 257])
def test_a_sensor_of_fewer_bits_than_its_file(tmp_path, pixels, scale):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(pixels * np.uint16(scale)))
    assert difference(tmp_path / "a.png", Image.fromarray(pixels)) < 1


def test_a_dark_picture_stays_dark(tmp_path):
    Image.fromarray(GREY // 20 * np.uint16(257)).save(tmp_path / "a.png")
    assert difference(tmp_path / "a.png", Image.fromarray(GREY // 20)) == 0


def test_an_rgb_profile_is_applied(tmp_path):
    """The profile is sRGB's, with the red and the blue primary exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    Image.fromarray(RGB[..., ::-1]).save(tmp_path / "a.png", icc_profile=profile)
    assert difference(tmp_path / "a.png", Image.fromarray(RGB)) < 1


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_a_large_image_is_decoded_at_the_size_that_is_needed(tmp_path, suffix):
    picture(size=(1500, 1000)).save(path := tmp_path / f"a.{suffix}")
    small = decode(path, least_side=50)
    assert 100 <= small.height < 200 and small.width / small.height == pytest.approx(1.5, 0.01)
    assert np.abs(np.asarray(small, float) - picture(size=small.size)).mean() < 2
