"""Pictures into and out of `fewmul run`. Pillow is the judge."""

import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from builder import F32, Net
from command import DENOISE, call, echo_model, fed, refusal

FREE = "batch", 3, "height", "width"
FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


@pytest.fixture
def photo():
    """Part of a photograph, 150 by 101, also saved as photo.png."""
    picture = Image.open(DENOISE / "original.png").convert("RGB").crop((40, 30, 190, 131))
    picture.save("photo.png")
    return picture


def levels(picture):
    """As NCHW, from 0 to 255."""
    return np.atleast_3d(np.asarray(picture, F32)).transpose(2, 0, 1)[None]


def assert_resized_alike(actual, expected):
    # Pillow rounds to 8 bits after each of its two passes.
    np.testing.assert_allclose(actual * 255, levels(expected), atol=1.25)


def test_the_denoiser_gains_6_db():
    def psnr(path):
        error = levels(Image.open(path)) - levels(Image.open(DENOISE / "original.png"))
        return 10 * np.log10(255**2 / np.mean(error**2))

    done = call("run", DENOISE / "denoiser.onnx", DENOISE / "noisy.png", "-o", "clean.png")
    assert (done.stdout, done.stderr) == ("wrote clean.png\n", "")
    assert psnr("clean.png") >= psnr(DENOISE / "noisy.png") + 6


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("size", [(32, 48), (200, 170)])
def test_stretching(photo, name, size):
    actual = fed(echo_model(1, 3, size[1], size[0]), "photo.png", "--filter", name)
    assert_resized_alike(actual, photo.resize(size, FILTERS[name]))


@pytest.mark.parametrize("upright", [False, True])
@pytest.mark.parametrize("fraction", [0.875, 0.95, 1])
def test_cropping_as_timm_does(photo, fraction, upright):
    if upright:
        photo = photo.transpose(Image.Transpose.TRANSPOSE)
        photo.save("photo.png")
    short = int(56 / fraction)
    size = [int(short * side / min(photo.size)) for side in photo.size]
    left, top = (round((side - 56) / 2) for side in size)
    expected = photo.resize(size, FILTERS["bicubic"]).crop((left, top, left + 56, top + 56))
    model = echo_model(1, 3, 56, 56, fit="crop", crop_fraction=str(fraction), filter="bicubic")
    assert_resized_alike(fed(model, "photo.png"), expected)


def test_free_sizes_follow_the_picture_unless_a_shape_is_given(photo):
    model = echo_model(*FREE, crop_fraction="0.5")
    np.testing.assert_array_equal(fed(model, "photo.png"), levels(photo) / 255)
    actual = fed(model, "photo.png", "--shape", "1,3,20,30", "--fit", "stretch")
    assert_resized_alike(actual, photo.resize((30, 20), FILTERS["bilinear"]))
    assert fed(echo_model(1, 3, 32, "width"), "photo.png").shape == (1, 3, 32, 48)


def test_channels_last_and_grey(photo):
    actual = fed(echo_model(1, None, None, 3), "photo.png")
    np.testing.assert_array_equal(actual[0], np.asarray(photo, F32) / 255)
    actual = fed(echo_model(1, 1, None, None), "photo.png")
    np.testing.assert_allclose(actual * 255, levels(photo.convert("L")), atol=0.51)


def test_flags_override_metadata(photo):
    model = echo_model(*FREE, divisor="2", mean="1, 2, 3", std="4", channels="BGR")
    mean = F32([1, 2, 3])[:, None, None]
    actual = fed(model, "photo.png")
    np.testing.assert_allclose(actual, (levels(photo)[:, ::-1] / 2 - mean) / 4, atol=1e-5)
    actual = fed(model, "photo.png", "--mean", "-1", "--channels", "rgb")
    np.testing.assert_allclose(actual, (levels(photo) / 2 + 1) / 4, atol=1e-5)


def test_a_guessed_preparation_is_announced_once(photo):
    model = echo_model(*FREE)
    assert call("run", model, "photo.png", "photo.png").stderr.count("--mean 0 --std 1") == 1
    assert call("run", model, "photo.png", "--mean", "0").stderr == ""
    assert call("run", echo_model(*FREE, std="1"), "photo.png").stderr == ""


def test_settings_that_cannot_work_are_named(photo):
    message = refusal("run", echo_model(*FREE, fit="pad"), "photo.png")
    assert message == "the model's metadata has fewmul.fit='pad': expected stretch or crop"
    message = refusal("run", echo_model(1, 1, 8, 8), "photo.png", "--mean", "1,2,3", status=2)
    assert "takes one channel" in message
    assert "1 or 3 channels" in refusal("run", echo_model(1, 4, 8, 8), "photo.png", status=2)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("grey.png", "L", {}),
        ("one-bit.png", "1", {}),
        ("palette.png", "P", {}),
        ("alpha.PNG", "RGBA", {}),
        ("baseline.jpg", "RGB", {"subsampling": 0}),
        ("progressive.JPEG", "RGB", {"subsampling": 0, "progressive": True}),
        ("cmyk.jpg", "CMYK", {}),
        ("lossless.webp", "RGB", {"lossless": True}),
        ("plain.bmp", "RGB", {}),
        ("lzw.tif", "RGB", {"compression": "tiff_lzw"}),
        ("big.tif", "RGB", {"big_tiff": True}),
        ("misnamed.dat", "RGB", {"format": "png"}),
    ],
)
def test_files_as_people_have_them(photo, name, mode, options):
    photo.convert(mode).save(name, **options)
    # JPEG leaves its decoders some freedom in rounding.
    tolerance = 4 if Image.open(name).format == "JPEG" else 1e-3
    expected = levels(Image.open(name).convert("RGB"))
    np.testing.assert_allclose(fed(echo_model(*FREE), name) * 255, expected, atol=tolerance)


def test_16_bits_are_kept():
    deep = np.random.default_rng(0).integers(0, 65536, (9, 7), np.uint16)
    Image.fromarray(deep).save("deep.png")
    actual = fed(echo_model(1, 1, None, None), "deep.png")
    np.testing.assert_allclose(actual[0, 0] * 65535, deep, atol=0.1)


@pytest.mark.parametrize("name", ["stack.tif", "moving.png", "moving.webp"])
def test_several_pages_or_frames_are_refused(photo, name):
    photo.save(name, save_all=True, append_images=[ImageOps.invert(photo), photo])
    expected = "has 3 pages" if name == "stack.tif" else "is an animation"
    assert expected in refusal("run", echo_model(*FREE), name)


@pytest.mark.parametrize(
    ("mode", "options", "message"),
    [
        ("F", {}, "holds floats"),
        ("I", {}, "holds signed integers"),
        ("RGBX", {}, "has channels beside its colours"),
        ("L", {"description": "ImageJ=1.54\nimages=40\n"}, "has 40 pages"),
        ("L", {"description": '{"shape": [6, 101, 150], "truncated": true}'}, "has 6 pages"),
        ("L", {"tiffinfo": {32997: 5}}, "has 5 pages"),
    ],
)
def test_a_tiff_that_is_more_than_a_picture_is_refused(photo, mode, options, message):
    photo.convert(mode).save("in.tif", **options)
    assert message in refusal("run", echo_model(*FREE), "in.tif")


def test_a_jpegs_further_pictures_are_named(photo):
    photo.save("stereo.jpg", "MPO", save_all=True, append_images=[photo])
    assert "only the first is read" in call("run", echo_model(*FREE), "stereo.jpg").stderr


def test_a_tiffs_thumbnail_is_no_page(photo):
    thumbnail = photo.resize((15, 10))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    photo.save("in.tif", save_all=True, append_images=[thumbnail])
    np.testing.assert_array_equal(fed(echo_model(*FREE), "in.tif"), levels(photo) / 255)


def test_premultiplied_alpha_is_undone():
    Image.new("RGBA", (8, 8), (10, 20, 51, 51)).save("in.tif")
    straight, premultiplied = (struct.pack("<HHIH", 338, 3, 1, kind) for kind in (2, 1))
    Path("in.tif").write_bytes(Path("in.tif").read_bytes().replace(straight, premultiplied))
    call("run", echo_model(*FREE), "in.tif", "-o", "out.png")
    assert Image.open("out.png").getpixel((0, 0)) == (50, 100, 255, 51)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(photo, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    photo.save("turned.jpg", exif=exif, subsampling=0)
    upright = ImageOps.exif_transpose(Image.open("turned.jpg"))
    np.testing.assert_allclose(fed(echo_model(*FREE), "turned.jpg") * 255, levels(upright), atol=4)


@pytest.mark.parametrize("extension", ["png", "jpg", "webp", "bmp", "tiff"])
def test_a_truncated_picture_is_refused(photo, extension):
    path = Path(f"cut.{extension}")
    photo.save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    assert refusal("run", echo_model(*FREE), path).startswith(f"cannot read '{path}'")


@pytest.mark.parametrize("dims", [FREE, (1, None, None, 3)])
@pytest.mark.parametrize("name", ["out.png", "out.BMP", "out.tif", "out.webp"])
def test_writing_undoes_the_normalisation(photo, name, dims):
    model = echo_model(*dims, mean="0.4,0.5,0.6", std="0.2,0.3,0.4", channels="bgr")
    call("run", model, "photo.png", "-o", name)
    np.testing.assert_array_equal(Image.open(name), photo)
    assert os.stat(name).st_mode == os.stat("photo.png").st_mode


@pytest.mark.parametrize(
    ("dtype", "divisor"), [(np.float16, 255), (np.float64, 255), (np.uint8, 1)]
)
def test_pictures_for_other_element_types(photo, dtype, divisor):
    model = echo_model(*FREE, dtype=dtype)
    expected = (levels(photo) / divisor).astype(dtype)
    np.testing.assert_array_equal(fed(model, "photo.png"), expected, strict=True)
    notes = call("run", model, "photo.png", "-o", "out.png").stderr
    assert ("--divisor 255" in notes) == (divisor == 255)
    np.testing.assert_array_equal(Image.open("out.png"), photo)


def test_bytes_are_rounded_and_clamped(photo):
    actual = fed(echo_model(*FREE, dtype=np.uint8), "photo.png", "--mean", 100.25, "--std", 0.25)
    np.testing.assert_array_equal(actual, np.clip(4 * levels(photo) - 401, 0, 255))


def claim_size(extension, side):
    """Saves a tiny picture whose header says that it is a square of this side."""
    path = Path(f"huge.{extension}")
    Image.new("RGB", (8, 8)).save(path)
    content = bytearray(path.read_bytes())
    if extension == "png":
        struct.pack_into(">II", content, 16, side, side)
        struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    elif extension == "jpg":
        struct.pack_into(">HH", content, content.index(b"\xff\xc0") + 5, side, side)
    else:
        struct.pack_into("<ii", content, 18, side, side)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("extension", ["png", "jpg", "bmp"])
def test_a_huge_picture_is_refused_by_its_header(extension):
    model = echo_model(*FREE)
    assert "20000x20000 pixels" in refusal("run", model, claim_size(extension, 20_000))
    message = refusal("run", model, claim_size(extension, 10_000), "--memory-limit", "512M")
    assert "over the memory limit" in message


def test_a_huge_size_to_resize_to_is_refused(photo):
    arguments = "run", echo_model(*FREE), "photo.png", "--memory-limit", "64M", "--shape"
    assert "over the memory limit" in refusal(*arguments, "1,3,9000,9000")
    assert "pixels" in refusal(*arguments, "1,3,20000,20000", status=2)


def test_a_picture_gets_a_name_if_none_is_given(photo):
    model = echo_model(*FREE)
    assert "min" in call("run", model, "photo.png", "--output-kind", "tensor").stdout
    assert sorted(os.listdir()) == ["echo.onnx", "photo.png"]
    assert call("run", model, "photo.png").stdout == "wrote photo-identity0.png\n"
    np.testing.assert_array_equal(Image.open("photo-identity0.png"), photo)


def test_a_table_of_boxes_is_not_taken_for_a_picture(photo):
    net = Net()
    net.save("boxes.onnx", net.op("Reshape", net.input(1, 3, 8, 8), net.ints(1, 1, -1, 4)))
    assert "float32[1, 1, 48, 4]" in call("run", "boxes.onnx", "photo.png").stdout


def test_scores_cannot_be_written_as_a_picture(photo):
    net = Net()
    net.save("flat.onnx", net.op("Flatten", net.input(1, 3, 8, 8)))
    message = refusal("run", "flat.onnx", "photo.png", "-o", "out.png", status=2)
    assert "(1x192) is not one picture" in message
