"""Tiny models of the vision families, and rows with images for them."""

import json

import numpy as np
import safetensors.numpy
from PIL import Image

from examples import colours
from tests import tiny

RECORDED = tiny.RECORDED / "vision"
CASES = ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "ernie_vl"]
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
SIZES = {"patch_size": 4, "merge_size": 2, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
IMAGE_PROCESSOR = SIZES | {"size": {"shortest_edge": 16**2, "longest_edge": 48**2}}
VIDEO_PROCESSOR = SIZES | {"size": {"shortest_edge": 8**2, "longest_edge": 80**2}}


def noise_image(width, height, seed=0):
    return Image.fromarray(np.random.RandomState(seed + width).randint(0, 256, (height, width, 3), np.uint8))


def _user(*parts):
    def content(part):
        kind = "text" if isinstance(part, str) else "video" if isinstance(part, list) else "image"
        return {"type": kind, kind: part}

    return [{"role": "user", "content": list(map(content, parts))}]


def conversations():
    """Images that are scaled down, up and hardly at all; and a video of an odd length that is not scaled."""
    video = [noise_image(24, 16, seed) for seed in range(5)]
    return {
        "images": _user("Look:", noise_image(100, 61), " and ", noise_image(9, 13), noise_image(26, 43), "Why?"),
        "video": _user(noise_image(17, 24), "Then:", video, "How?"),
        "text": _user("Nothing to see."),
    }


def write_processor(folder, case):
    is_ernie = case == "ernie_vl"
    special = [*colours.SPECIAL, "<|video_start|>", "<|video_end|>"]
    names = {"extra_special_tokens": ERNIE_TOKENS} if is_ernie else {}
    colours.write_tokenizer(folder, special, ERNIE_TEMPLATE if is_ernie else colours.TEMPLATE, **names)
    (folder / "preprocessor_config.json").write_text(json.dumps(IMAGE_PROCESSOR))
    (folder / "video_preprocessor_config.json").write_text(json.dumps(VIDEO_PROCESSOR))


def write_recorded(folder, case, spelling="old"):
    """Writes the model that transformers ran for `recorded/vision/`. Returns what it gave."""
    described = json.loads((RECORDED / f"{case}.json").read_text())
    write_processor(folder, case)
    (folder / "config.json").write_text(json.dumps(described[spelling]))
    safetensors.numpy.save_file(tiny.noise_tensors(described["shapes"]), folder / "model.safetensors", {"format": "pt"})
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
