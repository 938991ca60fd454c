"""Writes a tiny random Qwen2.5-VL, and a task whose answer is only in the image, for `configs/colours.yaml`."""

import argparse
import json
import string
from pathlib import Path

import jax
import numpy as np
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, decoders, models

from benchmarks.workloads import write_weights
from jaxrl.models.decoder import Decoder, random_params
from jaxrl.weights.saved_model import SavedModel

COLOURS = {"r": (220, 40, 40), "g": (40, 180, 60), "b": (40, 70, 220), "y": (230, 210, 40)}
SPECIAL = [f"<|{name}|>" for name in ("im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% for part in ([{'type': 'text', 'text': m.content}] if m.content is string else m.content) %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
IDS = {
    "eos_token_id": 1,
    "vision_start_token_id": 2,
    "vision_end_token_id": 3,
    "image_token_id": 4,
    "video_token_id": 5,
}
CONFIG = IDS | {
    "model_type": "qwen2_5_vl",
    "bos_token_id": None,
    "vocab_size": 112,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
    "vision_config": {
        "depth": 2,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_heads": 2,
        "out_hidden_size": 64,
        "fullatt_block_indexes": [1],
    },
}


def write_tokenizer(folder: Path, special: list[str] = SPECIAL, template: str = TEMPLATE, **names: str) -> None:
    """Each character is a token."""
    folder.mkdir(parents=True, exist_ok=True)
    tokens = [*special, *string.printable]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    keys = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": special[1], "pad_token": special[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(keys | names))
    (folder / "chat_template.jinja").write_text(template)


def write_model(folder: Path) -> None:
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "preprocessor_config.json").write_text(json.dumps({"min_pixels": 28**2, "max_pixels": 112**2}))
    model = Decoder(SavedModel.open(folder, weights=False).spec)
    write_weights(folder, jax.jit(random_params, static_argnums=0)(model, jax.random.key(0)))


def draw(colour: str, rng: np.random.Generator) -> Image.Image:
    """An ellipse on grey, each of any size."""
    size = rng.integers(28, 90, 2)
    image = Image.new("RGB", tuple(size), (int(rng.integers(90, 160)),) * 3)
    corners = np.r_[size * rng.uniform(0, 0.25, 2), size * rng.uniform(0.75, 1, 2)]
    ImageDraw.Draw(image).ellipse(corners.tolist(), tuple(np.add(COLOURS[colour], rng.integers(-25, 25, 3)).tolist()))
    return image


def write_task(folder: Path) -> None:
    """`shuffled.jsonl` is the test set with its images handed round."""
    rng = np.random.default_rng(0)
    rows = []
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for number, colour in enumerate([*COLOURS] * 96):
        draw(colour, rng).save(folder / f"images/{number}.png")
        rows.append({"prompt": "Colour?", "image": f"images/{number}.png", "answer": colour})
    test = rows[256:]
    shuffled = [row | {"image": test[other]["image"]} for row, other in zip(test, rng.permutation(128), strict=True)]
    for name, part in (("train", rows[:256]), ("test", test), ("shuffled", shuffled)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m examples.colours", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("runs/colours-task"))
    folder = parser.parse_args().folder
    write_model(folder / "model")
    write_task(folder)
    print(f"Wrote {folder}. Now run: jaxrl train --config colours")
