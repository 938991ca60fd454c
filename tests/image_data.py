"""Tiny models of the vision families, and rows with images for them."""

import json

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image
from tokenizers import Tokenizer

from examples import colours
from tests import tiny

RECORDED = tiny.RECORDED / "vision"
GEMMA_CASES = ["gemma3", "gemma4_per_layer", "gemma4_bidirectional"]
CASES = ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "ernie_vl", "qwen3_5", "qwen3_5_moe", *GEMMA_CASES]
ERNIE_TOKENS = {
    "image_start_token": "<|vision_start|>",
    "image_end_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "video_start_token": "<|video_start|>",
    "video_end_token": "<|video_end|>",
}
ERNIE_TEMPLATE = colours.TEMPLATE.replace(
    "'<|vision_start|><|' ~",
    "'<|video_start|><|video_pad|><|video_end|>' if part.type == 'video' else '<|vision_start|><|' ~",
)
GEMMA_TOKENS = {
    "boi_token": "<|vision_start|>",
    "eoi_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "boa_token": "<|video_start|>",
    "eoa_token": "<|video_end|>",
}
# Gemma's templates trim each text, and write one token for an image.
GEMMA_TEMPLATE = colours.TEMPLATE.replace("part.text if", "part.text | trim if").replace(
    "<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>", "IMAGE"
)
GEMMA3_PROCESSOR = {"size": {"height": 24, "width": 24}}
GEMMA4_PROCESSOR = {"patch_size": 2, "max_soft_tokens": 70}
COMPLETION = list(range(20, 100, 8))
SIZES = {"patch_size": 4, "merge_size": 2, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
IMAGE_PROCESSOR = SIZES | {"size": {"shortest_edge": 16**2, "longest_edge": 48**2}}
VIDEO_PROCESSOR = SIZES | {"size": {"shortest_edge": 8**2, "longest_edge": 80**2}}


def each_case(cases=CASES, long=()):
    """Parametrises a test by `case`, and marks those in `long` so."""
    return pytest.mark.parametrize("case", [pytest.param(it, marks=[pytest.mark.long] * (it in long)) for it in cases])


def noise_image(width, height, seed=0):
    return Image.fromarray(np.random.RandomState(seed + width).randint(0, 256, (height, width, 3), np.uint8))


def _user(*parts):
    def content(part):
        kind = "text" if isinstance(part, str) else "video" if isinstance(part, list) else "image"
        return {"type": kind, kind: part}

    return [{"role": "user", "content": list(map(content, parts))}]


def conversations(case=""):
    """Images that are scaled down, up and hardly at all; and a video of an odd length that is not scaled."""
    video = [noise_image(24, 16, seed) for seed in range(5)]
    rows = {
        "images": _user("Look:", noise_image(100, 61), " and ", noise_image(9, 13), noise_image(26, 43), "Why?"),
        "video": _user(noise_image(17, 24), "Then:", video, "How?"),
        "text": _user("Nothing to see."),
    }
    return {name: row for name, row in rows.items() if name != "video" or case not in GEMMA_CASES}


def image_processor(case):
    if case not in GEMMA_CASES:
        return IMAGE_PROCESSOR
    return GEMMA3_PROCESSOR if case == "gemma3" else GEMMA4_PROCESSOR


def image_inputs(recorded):
    """Returns what transformers' processor made of the row with images, in the order that `jaxrl.forward` takes."""
    keys = "input_ids", "pixel_values", "image_grid_thw", "image_position_ids"
    return {key: recorded[f"images/{key}"] for key in keys if f"images/{key}" in recorded}


def write_processor(folder, case):
    special = [*colours.SPECIAL, "<|video_start|>", "<|video_end|>"]
    if case in GEMMA_CASES:
        template = GEMMA_TEMPLATE.replace("IMAGE", GEMMA_TOKENS["boi_token" if case == "gemma3" else "image_token"])
        colours.write_tokenizer(folder, special, template, extra_special_tokens=GEMMA_TOKENS)
        # As in Gemma's vocabulary, so that the line breaks around an image join their neighbours.
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_tokens(["\n" * count for count in (2, 3, 4)])
        tokenizer.save(str(folder / "tokenizer.json"))
    elif case == "ernie_vl":
        colours.write_tokenizer(folder, special, ERNIE_TEMPLATE, extra_special_tokens=ERNIE_TOKENS)
    else:
        colours.write_tokenizer(folder, special)
    (folder / "preprocessor_config.json").write_text(json.dumps(image_processor(case)))
    (folder / "video_preprocessor_config.json").write_text(json.dumps(VIDEO_PROCESSOR))


def write_noise(folder, shapes, case):
    """Gemma 4's bounds are put where they clip some values. It does not scale its scores, so its queries are small."""
    tensors = tiny.noise_tensors({name: tuple(shape) or (1,) for name, shape in shapes.items()}, case)
    for name, tensor in tensors.items():
        centre = {"_min": -1.5, "_max": 1.5}.get(name[-4:], 0)
        scale = 0.25 if case.startswith("gemma4") and name.endswith("q_norm.weight") else 1
        tensors[name] = (scale * tensor + centre).reshape(shapes[name])
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_recorded(folder, case, spelling="old"):
    """Writes the model that transformers ran for `recorded/vision/`. Returns what it gave."""
    described = json.loads((RECORDED / f"{case}.json").read_text())
    write_processor(folder, case)
    (folder / "config.json").write_text(json.dumps(described[spelling]))
    write_noise(folder, described["shapes"], case)
    return np.load(RECORDED / f"{case}.npz")


def write_rows(folder, count=12):
    """Rows with none, one or two images, of many sizes."""
    rng, rows = np.random.default_rng(0), []
    for number in range(count):
        files = [f"{number}-{it}.png" for it in range(number % 3)]
        for file in files:
            noise_image(*rng.integers(10, 44, 2).tolist(), seed=number).save(folder / file)
        rows.append({"prompt": "abcdef"[: 1 + number % 5], "images": files, "answer": "ok"})
    return tiny.write_rows(folder / "train.jsonl", rows)


def share_of_even_ids(completion_ids):
    return [np.mean(np.array(ids) % 2 == 0) for ids in completion_ids]
