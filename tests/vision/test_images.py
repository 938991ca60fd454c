"""Images as people have them, and their places in a prompt."""

import base64
import functools
import http.server
import io
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont

from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import Row
from jaxrl.data.sft import SFTEncoder
from jaxrl.data.vision.config import VisionConfig
from jaxrl.data.vision.images import UnreadableError, open_image
from jaxrl.errors import DataError, ModelError
from jaxrl.weights.saved_model import SavedModel
from tests import image_data, tiny

RED, WHITE, GREY = (255, 0, 0), (255, 255, 255), (128, 128, 128)
SMALL, WIDE = image_data.noise_image(16, 16), image_data.noise_image(24, 16)


def as_bytes(image, form="PNG", **options):
    image.save(stream := io.BytesIO(), form, **options)
    return stream.getvalue()


def opened(source, folder=None, fetch_urls=False):
    return open_image(source, Row("a", {}, "train.jsonl, line 7", *filter(None, [folder])), fetch_urls=fetch_urls)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    image_data.write_recorded(folder := tmp_path_factory.mktemp("model"), "qwen2_5_vl")
    return folder


@functools.cache
def encoder_of(folder, chat_template=None, limit=None, **vision):
    return PromptEncoder(SavedModel.open(folder), chat_template, vision=VisionConfig(**vision), limit=limit)


def written(encoder, prompt, **columns):
    """The user's turn, with a # for each token of an image."""
    text = encoder.decode_raw(encoder.encode(Row(prompt, columns, "line 7")))
    for token, short in (("vision_start", "["), ("vision_end", "]"), ("image_pad", "#"), ("video_pad", "*")):
        text = text.replace(f"<|{token}|>", short)
    return text.removeprefix("<|im_start|>user\n").partition("<|im_end|>")[0]


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (as_bytes(Image.new("L", (8, 8), 128)), GREY),
        (as_bytes(Image.new("1", (8, 8), 1)), WHITE),
        (as_bytes(Image.new("I;16", (8, 8), 128 * 257)), GREY),
        (as_bytes(Image.new("I", (8, 8), 128 * 257), "PPM"), GREY),
        (as_bytes(Image.new("I", (8, 8), 128), "TIFF"), GREY),
        (as_bytes(Image.new("F", (8, 8), 128 / 255), "TIFF"), GREY),
        (as_bytes(Image.new("F", (8, 8), 128), "TIFF"), GREY),
        (as_bytes(Image.new("RGB", (8, 8), RED).quantize(), "GIF"), RED),
        (as_bytes(Image.new("RGB", (8, 8), RED).quantize(), transparency=0), WHITE),
        (as_bytes(Image.new("RGBA", (8, 8), (0, 0, 0, 0))), WHITE),
        (as_bytes(Image.new("LA", (8, 8), (0, 127))), GREY),
        (as_bytes(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), RED),
    ],
    ids=[
        *("grey", "bits", "16-bit", "16-bit pgm", "32-bit", "fractions", "floats"),
        *("palette", "clear palette", "clear", "half clear", "cmyk"),
    ],
)
def test_every_mode_comes_out_as_it_looks(content, colour):
    image = opened(content)
    assert (image.mode, image.getpixel((3, 3))) == ("RGB", colour)


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera lay on its side, and a viewer turns the image clockwise.
    np.testing.assert_array_equal(opened(as_bytes(WIDE, exif=exif)), np.rot90(WIDE, -1))


def test_every_way_to_give_an_image_gives_the_same(tmp_path):
    (tmp_path / "sub").mkdir()
    WIDE.save(file := tmp_path / "sub" / "a b.png")
    content = file.read_bytes()
    inline = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    paths = "sub/a b.png", " sub\\a b.png ", file, f"file://{file}", {"bytes": None, "path": "sub/a b.png"}
    for source in (*paths, content, {"bytes": content, "path": "gone.png"}, WIDE, inline):
        np.testing.assert_array_equal(opened(source, tmp_path), WIDE)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "No such file"),
        (b"", "not an image"),
        (b"<html>", "not an image"),
        (as_bytes(WIDE)[:200], "truncated"),
        (as_bytes(Image.new("1", (12_000, 11_000))), "more than 128,000,000 pixels"),
        (as_bytes(Image.new("1", (402, 2))), "200 times"),
    ],
    ids=["missing", "empty", "html", "cut short", "huge", "thin"],
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_image_names_its_row_and_file(tmp_path, content, reason):
    if content is not None:
        (tmp_path / "bad.png").write_bytes(content)
    with pytest.raises(UnreadableError, match=f"train.jsonl, line 7.*bad.png.*{reason}.*skip_unreadable"):
        opened("bad.png", tmp_path)


@given(st.integers(0, 400), st.binary(min_size=1, max_size=8), st.sampled_from(["PNG", "JPEG", "GIF", "BMP", "WEBP"]))
def test_a_damaged_file_is_an_image_or_a_clear_error(place, damage, form):
    content = as_bytes(WIDE, form)
    try:
        assert opened(content[:place] + damage + content[place + len(damage) :]).mode == "RGB"
    except UnreadableError as error:
        assert "line 7" in str(error)


def test_a_url_is_fetched_only_when_that_is_turned_on(tmp_path):
    WIDE.save(tmp_path / "a.png")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        with pytest.raises(DataError, match=r"vision\.fetch_urls"):
            opened(f"{root}/a.png")
        assert not requests
        np.testing.assert_array_equal(opened(f"{root}/a.png", fetch_urls=True), WIDE)
        with pytest.raises(UnreadableError, match=r"b\.png: HTTP Error 404"):
            opened(f"{root}/b.png?signature=secret", fetch_urls=True)
        server.shutdown()


def parts(*content):
    return [
        {"role": "user", "content": [{"type": "text", "text": it} if isinstance(it, str) else it for it in content]}
    ]


@pytest.mark.parametrize(
    ("prompt", "columns", "expected"),
    [
        ("a", {"image": SMALL}, "[####]a"),
        ("a", {" Images": [SMALL, WIDE]}, "[####][######]a"),
        ("a<image>b<image>", {"images": [WIDE, SMALL]}, "a[######]b[####]"),
        ("a", {"image": SMALL, "image_path": "the-same.png"}, "[####]a"),
        ("a", {"images": [], "image": None, "image_path": ""}, "a"),
        ("a <video>", {}, "a <video>"),
        ("a<video>", {"video": [SMALL] * 3, "image": WIDE}, "[######]a[********]"),
        ("a", {"videos": [[SMALL], [WIDE]]}, "[****][******]a"),
        (parts("a", {"type": "image"}), {"image": SMALL}, "a[####]"),
        (parts({"type": "image", "image": WIDE}, "a", {"type": "image"}), {"image": SMALL}, "[######]a[####]"),
        (parts({"type": "image_url", "image_url": {"url": as_bytes(SMALL)}}), {}, "[####]"),
    ],
)
def test_images_take_their_places(folder, prompt, columns, expected):
    assert written(encoder_of(folder), prompt, **columns) == expected


def test_raw_text_and_named_columns(folder):
    encoder = encoder_of(folder, False, image_columns=("left", "right"))
    marked = "a<|vision_start|><|image_pad|><|vision_end|>b<image>"
    assert written(encoder, marked, left=WIDE, right=SMALL, image="unused") == "a[######]b[####]"
    assert written(encoder_of(folder, image_columns=()), "<image>", image="unused") == "<image>"
    with pytest.raises(DataError, match="no column 'right'"):
        written(encoder, "a", left=WIDE)


@pytest.mark.parametrize(
    ("prompt", "columns", "named"),
    [
        ("<image><image>", {"image": SMALL}, "1 image.*places for 2"),
        ("<image>", {"images": [SMALL, WIDE]}, "2 image.*places for 1"),
        ("<image>", {}, "0 image.*places for 1"),
        ("<|image_pad|>", {}, "0 image.*1 placeholder"),
        ("a", {"video": "clip.mp4"}, "list of frames"),
        ("a", {"image": 7}, "7 for an image"),
        ("a", {"images": [SMALL] * 257}, "vision.max_images"),
        (parts({"type": "audio"}), {}, "type 'audio'"),
    ],
)
def test_a_wrong_count_or_kind_names_the_row(folder, prompt, columns, named):
    with pytest.raises(DataError, match=f"line 7.*{named}"):
        written(encoder_of(folder), prompt, **columns)


def test_a_text_model_refuses_images(tiny_model):
    for prompt, columns in (("a", {"image": SMALL}), (parts({"type": "image", "image": SMALL}), {})):
        with pytest.raises(DataError, match=r"line 7.*reads only text"):
            written(encoder_of(tiny_model), prompt, **columns)
    assert encoder_of(tiny_model, image_columns=()).encode(Row("a", {"image": "python:3"}, "line 7"))


def test_a_model_without_a_processor_says_so(tmp_path):
    image_data.write_recorded(tmp_path, "qwen3_vl")
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(ModelError, match=r"no preprocessor_config\.json"):
        written(encoder_of(tmp_path), "a", image=SMALL)


@given(st.lists(st.tuples(st.integers(20, 90), st.integers(20, 90)), min_size=1, max_size=3), st.integers(60, 100))
def test_large_images_are_scaled_down_to_fit_and_no_further(folder, sizes, limit):
    row = Row("a", {"images": [Image.new("RGB", size) for size in sizes]}, "line 7")
    natural, fitted = (len(encoder_of(folder, limit=limit, fit=fit).encode(row)) for fit in (False, True))
    assert fitted == natural if natural <= limit else limit - 12 * len(sizes) < fitted <= limit


def test_ernie_has_the_time_drawn_on_each_frame_in_its_own_font(tmp_path):
    def pixels(video, fps=2.0):
        encoder = PromptEncoder(SavedModel.open(tmp_path), None, vision=VisionConfig(fps=fps))
        return np.concatenate(
            [media_item.read() for media_item in encoder.encode(Row("a", {"video": video}, "")).media_items]
        )

    image_data.write_recorded(tmp_path, "ernie_vl")
    frames, typeface = (
        [image_data.noise_image(700, 120, seed) for seed in range(3)],
        ImageFont.load_default().font_bytes,
    )
    font = ImageFont.truetype(io.BytesIO(typeface), 12)
    drawn = [frame.copy() for frame in frames]
    for frame, time in zip(drawn, ["00:00:00.00", "00:33:20.00", "01:06:40.00"], strict=True):
        ImageDraw.Draw(frame).text((0, 0), f"time: {time}", "black", font, stroke_width=1, stroke_fill="white")
    bare, expected = pixels(frames), pixels(drawn)
    (file := tmp_path / "Roboto-Regular.ttf").write_bytes(typeface)
    np.testing.assert_array_equal(pixels(frames, fps=1 / 2000), expected)
    tiny.edit_json(tmp_path / "video_preprocessor_config.json", draw_on_frames=False)
    np.testing.assert_array_equal(pixels(frames), bare)
    tiny.edit_json(tmp_path / "video_preprocessor_config.json", draw_on_frames=True)
    file.unlink()
    with pytest.raises(ModelError, match=r"lacks Roboto-Regular\.ttf"):
        pixels(frames)


def test_limits_on_pixels(folder):
    assert written(encoder_of(folder, max_pixels=8**2), "a", image=SMALL) == "[#]a"
    assert written(encoder_of(folder, min_pixels=24**2), "a", image=SMALL) == "[#########]a"


@pytest.mark.parametrize(("all_tokens", "learnt"), [(False, "b<|im_end|>d<|im_end|>"), (True, None)])
def test_sft_sees_every_turns_image_and_learns_no_placeholder(folder, all_tokens, learnt):
    turns = zip(["user", "assistant"] * 2, ["<image>a", "b", "c<image>", "d"], strict=True)
    row = Row([{"role": role, "content": text} for role, text in turns], {"images": [SMALL, WIDE]}, "line 7")
    example = SFTEncoder(encoder := encoder_of(folder), "answer", all_tokens)(row)
    targets = encoder.decode_raw(np.compress(example.is_target, example.rest))
    assert encoder.decode_raw(example.context + example.rest).count("<|image_pad|>") == 10
    assert [media_item.grid.tokens for media_item in example.context.media_items] == [4, 6]
    assert "<|image_pad|>" not in targets and targets == (learnt or targets)
