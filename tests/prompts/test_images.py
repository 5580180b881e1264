"""Images as people have them are read as a viewer shows them."""

import base64
import functools
import http.server
import io
import struct
import threading
import zlib

import numpy as np
import pytest
import torch
import zoo
from PIL import Image

import contrafuse as cf
from contrafuse.prompts.images import load_image, load_images

SHOWN = np.zeros((16, 32, 3), np.uint8)
SHOWN[:, :16], SHOWN[:8, 16:], SHOWN[8:, 16:] = (200, 40, 40), (40, 40, 200), (255, 255, 255)
GREY = np.repeat(SHOWN[..., :1], 3, axis=2)
IMAGE = Image.fromarray(SHOWN)
JPEG = {"quality": 100, "subsampling": 0}


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    IMAGE.rotate(90, expand=True).save(path, "JPEG", exif=exif, **JPEG)


def rotated_with_a_mistyped_tag(path):
    """Its XResolution is text, which Pillow reads but cannot write."""
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    IMAGE.rotate(90, expand=True).save(path, "JPEG", exif=exif, **JPEG)


def transparent(path):
    pixels = np.dstack([SHOWN, np.full(SHOWN.shape[:2], 255, np.uint8)])
    pixels[8:, 16:] = 0  # black, and invisible
    Image.fromarray(pixels).save(path, "PNG")


def keyed(path):
    palette = Image.fromarray(
        np.select([SHOWN[..., 0] == 200, SHOWN[..., 0] == 40], [0, 1], 2).astype(np.uint8), "P"
    )
    palette.putpalette([200, 40, 40, 40, 40, 200, 0, 0, 0])
    palette.save(path, "PNG", transparency=2)


SAVED = {
    "exif": (rotated, SHOWN),
    "mistyped exif": (rotated_with_a_mistyped_tag, SHOWN),
    "cmyk": (lambda path: IMAGE.convert("CMYK").save(path, "JPEG", **JPEG), SHOWN),
    "grey": (lambda path: Image.fromarray(GREY[..., 0]).save(path, "PNG"), GREY),
    "palette": (lambda path: IMAGE.quantize(4).save(path, "PNG"), SHOWN),
    "transparent": (transparent, SHOWN),
    "transparent palette": (keyed, SHOWN),
    "16-bit": (lambda path: Image.fromarray(GREY[..., 0].astype(np.uint16) * 257).save(path, "PNG"), GREY),
    "16-bit netpbm": (
        lambda path: Image.fromarray(GREY[..., 0].astype(np.uint16) * 257).save(path, "PPM"),
        GREY,
    ),
    "webp": (lambda path: IMAGE.save(path, "WEBP", lossless=True), SHOWN),
    "animated": (
        lambda path: IMAGE.save(path, "GIF", save_all=True, append_images=[IMAGE.rotate(180)]),
        SHOWN,
    ),
}


@pytest.mark.parametrize("kind", SAVED)
def test_files_as_people_save_them(tmp_path, kind):
    save, shown = SAVED[kind]
    path = tmp_path / "ma photo d'été.bmp"  # and the wrong extension
    save(path)
    for source in (path, str(path), path.read_bytes(), Image.open(io.BytesIO(path.read_bytes()))):
        image = load_image(source)
        assert image.mode == "RGB"
        assert np.abs(np.asarray(image).astype(int) - shown).max() <= 2


def test_arrays_and_urls(tmp_path):
    IMAGE.save(tmp_path / "a.png")
    encoded = base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request).start()
        url = f"http://127.0.0.1:{server.server_port}/a.png"
        for source in (
            url,
            f"data:image/png;base64,{encoded}",
            SHOWN,
            torch.from_numpy(SHOWN).permute(2, 0, 1),
        ):
            assert np.array_equal(load_image(source), SHOWN)


@pytest.mark.parametrize("family", ["llava", "idefics3", "qwen3_vl", "mllama"])
@pytest.mark.parametrize("size", [(1, 1), (3, 3), (2, 300), (20_000, 1)])
def test_odd_sizes_are_answered_or_refused_in_a_line(engine_for, family, size):
    try:
        reply = engine_for(family).chat(
            zoo.conversation("What?", zoo.picture(0, size)), "vcd", max_new_tokens=2
        )
    except cf.InputError as refusal:
        assert max(size) / min(size) > 200 and "\n" not in str(refusal)
    else:
        assert len(reply.token_ids) == 2


def bomb():
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR" + struct.pack(">IIBBBBB", 50_000, 50_000, 8, 2, 0, 0, 0))
        + chunk(b"IDAT")
    )


def cut_short():
    zoo.picture(0, 256).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()[:2000]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "not in an image format"),
        (b"<html>", "not in an image format"),
        (cut_short(), "truncated"),
        (bomb(), "exceeds limit"),
    ],
    ids=["missing", "empty", "text", "cut short", "huge"],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    path = tmp_path / "photo.jpg"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(cf.InputError, match=rf"photo\.jpg.*{cause}"):
        load_image(path)


ARRAYS = {
    **{
        f"0..255 as {dtype}": SHOWN.astype(dtype)
        for dtype in ("f2", "f4", "f8", "i2", "i4", "i8", "u2", "u4")
    },
    **{f"0..1 as {dtype}": (SHOWN / 255).astype(dtype) for dtype in ("f2", "f4", "f8")},
    "fractions of 0..255": SHOWN - np.float32(0.25),
    "16 bits": SHOWN.astype(np.uint16) * 257,
    "alpha": np.dstack([SHOWN * (SHOWN[..., 1:2] < 255), 255 * (SHOWN[..., 1] < 255)]) / 255,
}


@pytest.mark.parametrize("kind", ARRAYS)
def test_arrays_and_tensors_of_every_dtype_range_and_layout(kind):
    last = ARRAYS[kind]
    first = last.transpose(2, 0, 1)
    swapped = last.astype(last.dtype.newbyteorder())
    for source in (last, first, swapped, torch.from_numpy(last), torch.from_numpy(first)):
        assert np.array_equal(load_image(source), SHOWN)
    for source in (last[..., 0], last[..., :1], first[:1], torch.from_numpy(first[:1])):
        assert np.array_equal(np.asarray(load_image(source))[:8], GREY[:8])


def test_booleans_bfloat16_and_gradients():
    assert np.array_equal(load_image(GREY[..., 0] > 100), 255 * (GREY > 100))
    assert np.array_equal(load_image(torch.tensor(SHOWN, dtype=torch.bfloat16, requires_grad=True)), SHOWN)


def test_every_level_survives_division_by_255():
    levels = np.arange(256, dtype=np.uint8).reshape(16, 16)
    for dtype in (np.float16, np.float32):
        assert np.array_equal(np.asarray(load_image((levels / 255).astype(dtype)))[..., 0], levels)


def test_where_both_ends_could_be_channels_each_library_keeps_its_layout():
    pixels = np.zeros((3, 8, 3), np.uint8)
    assert load_image(pixels).size == (8, 3)
    assert load_image(torch.from_numpy(pixels)).size == (3, 8)


@pytest.mark.parametrize("pixels", [GREY / np.float32(255), GREY.astype("f4"), GREY.astype("i4")])
def test_float_and_signed_tiffs(tmp_path, pixels):
    image = Image.fromarray(pixels[..., 0])
    image.save(tmp_path / "a.tiff")
    for source in (image, tmp_path / "a.tiff"):
        assert np.array_equal(load_image(source), GREY)


UNREADABLE = {
    "float32 values run from -0.68.* to 1;": (SHOWN / 127.5 - 1).astype("f4"),
    "float32 values run from .* to 1.05;": (SHOWN / 255 * 1.05).astype("f4"),
    "float32 values run from 400 to 2550": SHOWN.astype("f4") * 10,
    "int32 values run from -60 to 155": SHOWN.astype("i4") - 100,
    "int32 values run from 40000 to": SHOWN.astype("i4") * 1000,
    "NaN or infinite": np.where(SHOWN == 40, np.nan, 0.5).astype("f4"),
    "infinite": np.where(SHOWN == 40, np.inf, 0.5).astype("f4"),
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_values_of_no_known_range_are_refused(tmp_path, cause):
    pixels = UNREADABLE[cause]
    Image.fromarray(pixels[..., 0]).save(tmp_path / "a.tiff")
    for source in (pixels, torch.from_numpy(pixels), tmp_path / "a.tiff"):
        with pytest.raises(cf.InputError, match=f"cannot read .*image.*{cause}"):
            load_image(source)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (SHOWN[None], r"its shape is \(1, 16, 32, 3\)"),
        (np.zeros((8, 8, 8)), "its shape is"),
        (torch.zeros(8), "its shape is"),
        (SHOWN[:0], "32 × 0 pixels"),
        (np.broadcast_to(0.5, (50_000, 50_000)), "the limit is"),
        (SHOWN.astype(complex), "its dtype is complex128"),
    ],
)
def test_an_array_that_is_no_image_is_refused(source, cause):
    with pytest.raises(cf.InputError, match=f"cannot read the image: .*{cause}"):
        load_image(source)


def test_a_server_that_breaks_off_is_named():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nff\r\nshort")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request).start()
        with pytest.raises(cf.InputError, match=r"a\.png'.*IncompleteRead"):
            load_image(f"http://127.0.0.1:{server.server_port}/a.png")


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_many_images_that_fit_pass_the_trial_of_their_start(engine_for, family):
    engine, messages = engine_for(family), zoo.conversation("What?", *[zoo.picture(0, (28, 28))] * 16)
    (branch,) = engine.branches(messages, "plain").values()
    assert branch.inputs["input_ids"].shape[1] > 16


def test_a_request_has_a_limit_on_all_its_pixels(monkeypatch):
    monkeypatch.setattr("contrafuse.prompts.images.MAX_REQUEST_PIXELS", 2 * 16 * 32)
    assert len(list(load_images([SHOWN] * 2))) == 2
    with pytest.raises(
        cf.InputError, match=r"the first 3 images have 1,536 pixels.*limit for a request is 1,024"
    ):
        list(load_images([SHOWN] * 3 + ["never read.png"]))
