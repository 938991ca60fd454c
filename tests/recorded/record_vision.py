"""Records what transformers' full processors and tiny vision models give: `python -m tests.recorded.record_vision`.

The processors need torchvision, so this runs in an environment of its own.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from examples.colours import IDS
from tests import image_data
from tests.tiny import noise_tensors

TEXT = {
    "vocab_size": 112,
    "hidden_size": 48,
    "intermediate_size": 56,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 100,
    "bos_token_id": None,
    "eos_token_id": 1,
}
TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "patch_size": 4}
DEEPSTACK = TOWER | {"out_hidden_size": 48, "num_position_embeddings": 25, "deepstack_visual_indexes": [0, 2]}
QWEN3 = TEXT | {"head_dim": 16, "rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]}}
ERNIE_IDS = {"image_start_token_id": 2, "image_end_token_id": 3, "video_start_token_id": 6, "video_end_token_id": 7}
ERNIE = TEXT | {"moe_k": 2, "moe_intermediate_size": [20, 12], "moe_num_shared_experts": 1, "pad_token_id": 111}
ERNIE |= {"rope_scaling": {"type": "default", "mrope_section": [2, 2, 2]}}
# As they are published. transformers writes the newer spelling.
CONFIGS = {
    "qwen2_5_vl": IDS
    | TEXT
    | {
        "model_type": "qwen2_5_vl",
        "tie_word_embeddings": True,
        "rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 3]},
        "vision_config": TOWER | {"out_hidden_size": 48, "window_size": 16, "fullatt_block_indexes": [1]},
    },
    "qwen3_vl": IDS | {"model_type": "qwen3_vl", "text_config": QWEN3, "vision_config": DEEPSTACK},
    "qwen3_vl_moe": IDS
    | {
        "model_type": "qwen3_vl_moe",
        "text_config": QWEN3
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "mlp_only_layers": [1]},
        "vision_config": DEEPSTACK,
    },
    "ernie_vl": ERNIE_IDS
    | ERNIE
    | {
        "model_type": "ernie4_5_moe_vl",
        "im_patch_id": 4,
        "video_token_id": 5,
        "moe_num_experts": [4, 4],
        "moe_layer_start_index": [1, 1],
        "moe_layer_end_index": [4, 3],
        "vision_config": {"depth": 3, "hidden_size": 32, "mlp_ratio": 1.25, "num_heads": 2, "patch_size": 4},
    },
}
# transformers cannot read Baidu's form.
READABLE = CONFIGS | {
    "ernie_vl": ERNIE_IDS
    | {"model_type": "ernie4_5_vl_moe", "image_token_id": 4, "video_token_id": 5, "vision_config": TOWER}
    | {"text_config": ERNIE | {"moe_num_experts": 4}}
}
NEW_TOKENS, FPS = 12, 2.0


def build(case, folder):
    from transformers import AutoConfig, AutoModelForImageTextToText

    (folder / "config.json").write_text(json.dumps(READABLE[case]))
    AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder / "saved")
    shapes = {
        name: tensor.shape for name, tensor in safetensors.numpy.load_file(folder / "saved/model.safetensors").items()
    }
    safetensors.numpy.save_file(noise_tensors(shapes), folder / "model.safetensors", {"format": "pt"})
    model = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    new = json.loads((folder / "saved/config.json").read_text())
    return {"old": CONFIGS[case], "new": new, "shapes": shapes}, model


def full_processor(case, folder):
    import transformers

    image_data.write_processor(folder, case)
    family, images, videos, options = {
        "qwen2_5_vl": ("Qwen2_5_VL", "Qwen2VL", "Qwen2VL", {}),
        "ernie_vl": ("Ernie4_5_VLMoe", "Ernie4_5_VLMoe", "Ernie4_5_VLMoe", {"draw_on_frames": False}),
    }.get(case, ("Qwen3VL", "Qwen2VL", "Qwen3VL", {}))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return getattr(transformers, f"{family}Processor")(
        image_processor=getattr(transformers, f"{images}ImageProcessorPil")(**image_data.IMAGE_PROCESSOR),
        video_processor=getattr(transformers, f"{videos}VideoProcessor")(**image_data.VIDEO_PROCESSOR, **options),
        tokenizer=tokenizer,
        chat_template=tokenizer.chat_template,
    )


def process(processor, messages):
    def of(kind):
        return [part[kind] for part in messages[0]["content"] if part["type"] == kind] or None

    options = {}
    if videos := of("video"):
        frames = len(videos[0])
        metadata = {"total_num_frames": frames, "fps": FPS, "frames_indices": list(range(frames))}
        options = {"videos": videos, "video_metadata": [metadata], "do_sample_frames": False}
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return processor(text=[text], images=of("image"), return_tensors="pt", **options)


def record(case, folder):
    import torch

    (described, model), processor, outputs = build(case, folder), full_processor(case, folder), {}
    for name, messages in image_data.conversations().items():
        inputs = process(processor, messages)
        with torch.no_grad():
            greedy = model.generate(
                **inputs, max_new_tokens=NEW_TOKENS, eos_token_id=None, output_logits=True, return_dict_in_generate=True
            )
            kept = {key: inputs[key] for key in inputs if key.startswith(("input_ids", "pixel_values", "image_grid"))}
            kept |= {"logits": model(**inputs).logits[:, -32:], "greedy": greedy.sequences[0, -NEW_TOKENS:]}
            kept["log_probs"] = torch.cat(greedy.logits).log_softmax(-1).max(-1).values
        outputs |= {f"{name}/{key}": tensor.numpy() for key, tensor in kept.items()}
    (image_data.RECORDED / f"{case}.json").write_text(json.dumps(described, sort_keys=True) + "\n")
    np.savez_compressed(image_data.RECORDED / f"{case}.npz", **outputs)


if __name__ == "__main__":
    for case in image_data.CASES:
        with tempfile.TemporaryDirectory() as scratch:
            record(case, Path(scratch))
