"""Records what transformers' full processors and tiny vision models give: `python -m tests.recorded.record_vision`.

The processors need torchvision, so this runs in an environment of its own. Name cases to record only those.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from examples.colours import IDS
from tests import image_data
from tests.recorded.record import HYBRID, SHARED_EXPERT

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
QWEN3_5 = {key: value for key, value in TEXT.items() if key != "rope_theta"} | HYBRID
QWEN3_5["rope_parameters"] = HYBRID["rope_parameters"] | {"mrope_section": [2, 1, 1]}
QWEN3_5_TOWER = DEEPSTACK | {"depth": 2, "deepstack_visual_indexes": []}
# The window is shorter than an image.
GEMMA = {key: value for key, value in TEXT.items() if key != "rope_theta"} | {"head_dim": 8, "sliding_window": 6}
GEMMA |= {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 3.0,
}
GEMMA_TOWER = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2}
GEMMA4 = {"model_type": "gemma4", "boi_token_id": 2, "eoi_token_id": 3, "image_token_id": 4}
GEMMA4_TOWER = GEMMA_TOWER | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 2, "position_embedding_size": 220}
GEMMA4_TOWER["rope_parameters"] = {"rope_type": "default", "rope_theta": 20.0}
AUDIO_TOWER = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "output_proj_dims": 12}
AUDIO_TOWER["subsampling_conv_channels"] = [8, 3]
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
    "qwen3_5": IDS | {"model_type": "qwen3_5", "text_config": QWEN3_5, "vision_config": QWEN3_5_TOWER},
    "qwen3_5_moe": IDS
    | {"model_type": "qwen3_5_moe", "text_config": QWEN3_5 | SHARED_EXPERT, "vision_config": QWEN3_5_TOWER},
    "gemma3": {
        "model_type": "gemma3",
        "boi_token_index": 2,
        "eoi_token_index": 3,
        "image_token_index": 4,
        "mm_tokens_per_image": 9,
        "text_config": GEMMA | {"query_pre_attn_scalar": 12, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        "vision_config": GEMMA_TOWER | {"image_size": 24, "patch_size": 4},
    },
    "gemma4_per_layer": GEMMA4
    | {
        "text_config": GEMMA
        | {
            "num_hidden_layers": 4,
            "layer_types": 2 * GEMMA["layer_types"],
            "num_kv_shared_layers": 2,
            "global_head_dim": 16,
            "hidden_size_per_layer_input": 6,
            "vocab_size_per_layer_input": 112,
        },
        "vision_config": GEMMA4_TOWER | {"use_clipped_linears": True},
        "audio_config": AUDIO_TOWER,
    },
    "gemma4_bidirectional": GEMMA4
    | {
        "text_config": GEMMA
        | {"global_head_dim": 16, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        "vision_config": GEMMA4_TOWER | {"standardize": True},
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
    image_data.write_noise(folder, shapes, case)
    model = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    new = json.loads((folder / "saved/config.json").read_text())
    return {"old": CONFIGS[case], "new": new, "shapes": shapes}, model


def full_processor(case, folder):
    import transformers

    image_data.write_processor(folder, case)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    shared = {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
    sizes = image_data.image_processor(case)
    if case == "gemma3":
        return transformers.Gemma3Processor(transformers.Gemma3ImageProcessorPil(**sizes), image_seq_length=9, **shared)
    if case in image_data.GEMMA_CASES:
        return transformers.Gemma4Processor(
            feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
            image_processor=transformers.Gemma4ImageProcessorPil(**sizes),
            video_processor=transformers.Gemma4VideoProcessor(),
            **shared,
        )
    family, images, videos, options = {
        "qwen2_5_vl": ("Qwen2_5_VL", "Qwen2VL", "Qwen2VL", {}),
        "ernie_vl": ("Ernie4_5_VLMoe", "Ernie4_5_VLMoe", "Ernie4_5_VLMoe", {"draw_on_frames": False}),
    }.get(case, ("Qwen3VL", "Qwen2VL", "Qwen3VL", {}))
    return getattr(transformers, f"{family}Processor")(
        image_processor=getattr(transformers, f"{images}ImageProcessorPil")(**sizes),
        video_processor=getattr(transformers, f"{videos}VideoProcessor")(**image_data.VIDEO_PROCESSOR, **options),
        **shared,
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


def scored(model, inputs):
    """Returns the log-probs of `COMPLETION`, and their gradient in the patch embedding, through the whole model."""
    import torch

    completion, longer = torch.tensor(image_data.COMPLETION), dict(inputs)
    for key in inputs:
        if key.endswith(("input_ids", "attention_mask", "token_type_ids")):
            tail = completion if key == "input_ids" else torch.full_like(completion, int(key == "attention_mask"))
            longer[key] = torch.cat([inputs[key], tail[None]], dim=1)
    log_probs = model(**longer).logits[0, -len(completion) - 1 : -1].log_softmax(-1)
    kernel = next(weight for name, weight in model.named_parameters() if "patch_embed" in name and "weight" in name)
    chosen = log_probs.gather(1, completion[:, None])[:, 0]
    return {"scores": chosen.detach(), "patch_gradient": torch.autograd.grad(chosen.sum(), kernel)[0]}


def record(case, folder):
    import torch

    (described, model), processor, outputs = build(case, folder), full_processor(case, folder), {}
    for name, messages in image_data.conversations(case).items():
        inputs = process(processor, messages)
        with torch.no_grad():
            greedy = model.generate(
                **inputs, max_new_tokens=NEW_TOKENS, eos_token_id=None, output_logits=True, return_dict_in_generate=True
            )
            kept = {key: inputs[key] for key in inputs if key.startswith(("input_ids", "pixel_values", "image_"))}
            kept |= {"logits": model(**inputs).logits[:, -32:], "greedy": greedy.sequences[0, -NEW_TOKENS:]}
            kept["log_probs"] = torch.cat(greedy.logits).log_softmax(-1).max(-1).values
        if name == "images":
            kept |= scored(model, inputs)
        outputs |= {f"{name}/{key}": tensor.numpy() for key, tensor in kept.items()}
    (image_data.RECORDED / f"{case}.json").write_text(json.dumps(described, sort_keys=True) + "\n")
    np.savez_compressed(image_data.RECORDED / f"{case}.npz", **outputs)


if __name__ == "__main__":
    for case in sys.argv[1:] or image_data.CASES:
        with tempfile.TemporaryDirectory() as scratch:
            record(case, Path(scratch))
