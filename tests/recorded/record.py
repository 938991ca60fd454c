"""Records what transformers gives for tiny random models: `python -m tests.recorded.record [CASE...]`.

It needs the parity extra.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from tests.tiny import RECORDED, noise_tensors

SIZE = {
    "vocab_size": 128,
    "hidden_size": 48,
    "intermediate_size": 56,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "torch_dtype": "float32",
    "eos_token_id": None,
}
ORIGINAL = {"original_max_position_embeddings": 32, "factor": 4.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 20}
# In the older spelling. transformers writes the newer one.
CONFIGS = {
    "llama_biases": {"model_type": "llama", "rope_theta": 100, "attention_bias": True, "mlp_bias": True},
    "llama_tied_llama3": {
        "model_type": "llama",
        "tie_word_embeddings": True,
        "rope_theta": 100,
        "rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    },
    "llama_linear": {
        "model_type": "llama",
        "num_key_value_heads": None,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    },
    "qwen2_window": {"model_type": "qwen2", "rope_theta": 100, "max_window_layers": 1, **WINDOW},
    "qwen2_window_off_yarn": {
        "model_type": "qwen2",
        "tie_word_embeddings": True,
        "sliding_window": 5,
        "max_window_layers": 1,
        "rope_theta": 100,
        "rope_scaling": {"type": "yarn", **ORIGINAL},
    },
    "qwen3_layer_types": {
        "model_type": "qwen3",
        "head_dim": 16,
        "attention_bias": True,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "rope_scaling": {"type": "yarn", "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False, **ORIGINAL},
        **WINDOW,
    },
    "qwen3_defaults": {"model_type": "qwen3"},
    "ernie_biases": {"model_type": "ernie4_5", "head_dim": 16, "use_bias": True, "tie_word_embeddings": False},
    "ernie_defaults": {"model_type": "ernie4_5"},
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "num_experts": 8,
        "norm_topk_prob": True,
        "mlp_only_layers": [1],
        **EXPERTS,
        **WINDOW,
    },
    "qwen3_moe_unnormalised": {"model_type": "qwen3_moe", "num_experts": 4, "decoder_sparse_step": 2, **EXPERTS},
    "ernie_moe": {"model_type": "ernie4_5_moe", "moe_num_experts": 8, "moe_k": 2, "moe_intermediate_size": 20},
    "ernie_moe_early": {
        "model_type": "ernie4_5_moe",
        "moe_num_experts": 4,
        "moe_k": 3,
        "moe_intermediate_size": 20,
        "moe_num_shared_experts": 1,
        "moe_layer_start_index": 0,
        "moe_layer_end_index": 1,
    },
    "glm_groups_draft": {
        "model_type": "glm4_moe",
        "head_dim": 16,
        "rope_theta": 100,
        "n_routed_experts": 8,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "attention_bias": True,
        "use_qk_norm": True,
        **EXPERTS,
    },
    "glm_defaults": {
        "model_type": "glm4_moe",
        "n_routed_experts": 4,
        "first_k_dense_replace": 2,
        "norm_topk_prob": False,
        **EXPERTS,
    },
}
NO_IDS = {"bos_token_id": None, "pad_token_id": None}
# Short periods and windows, so that a sequence of 20 tokens passes them.
MINISTRAL3 = {
    "model_type": "ministral3",
    "head_dim": 16,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 100.0,
        "factor": 16.0,
        "original_max_position_embeddings": 8,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.3,
    },
}
PIXTRAL = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 2,
}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
    # A row's first output can be near 0, where its norm magnifies rounding. PyTorch's gradient is 7e-6 from its own in
    # float64 with this value, and 7e-5 with 1e-3, which is enough to differ from one processor to another.
    "rms_norm_eps": 1e-2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
SHARED_EXPERT = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 24}
GEMMA4 = {
    "model_type": "gemma4_text",
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 5,
    "final_logit_softcapping": 3.0,
    **NO_IDS,
}
# These also record log-probs and a gradient, for `ROWS`.
TRAINED = {
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2, "attention_bias": True, **WINDOW, **NO_IDS},
    "mistral_window": {"model_type": "mistral", "rope_theta": 100, "head_dim": 16, "sliding_window": 5},
    "mistral3": {"model_type": "mistral3", "text_config": SIZE | MINISTRAL3, "vision_config": PIXTRAL},
    "phi3_longrope": {
        "model_type": "phi3",
        "sliding_window": 5,
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 40,
        "rope_theta": 100,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 4.0, 8.0]},
        **NO_IDS,
    },
    "olmo2": {"model_type": "olmo2", "rope_theta": 100, "attention_bias": True},
    "olmo3": {
        "model_type": "olmo3",
        "num_hidden_layers": 4,
        "sliding_window": 5,
        "rope_scaling": {"rope_type": "yarn", "attention_factor": 1.2, **ORIGINAL},
    },
    "qwen3_5_text": {"model_type": "qwen3_5_text", **HYBRID},
    "qwen3_next": {"model_type": "qwen3_next", "mlp_only_layers": [0], **HYBRID, **SHARED_EXPERT},
    "gemma3_text": {
        "model_type": "gemma3_text",
        "head_dim": 16,
        "query_pre_attn_scalar": 24,
        "sliding_window": 5,
        "sliding_window_pattern": 2,
        "rope_theta": 100,
        "rope_local_base_freq": 20,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        **NO_IDS,
    },
    "gemma4_shared_keys": GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 6,
        "vocab_size_per_layer_input": 128,
    },
    "gemma4_experts": GEMMA4
    | {
        "num_hidden_layers": 2,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 20,
    },
    # MXFP4 needs widths of whole blocks. The limit is low, so that the clamps bite.
    "gpt_oss": {
        "model_type": "gpt_oss",
        "hidden_size": 64,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "head_dim": 8,
        "sliding_window": 5,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,
        "rope_theta": 100,
        "rope_scaling": {"rope_type": "yarn", "truncate": False, **ORIGINAL},
    },
}
CONFIGS |= TRAINED | {
    "ministral_layer_types": {
        "model_type": "ministral",
        "head_dim": 16,
        "sliding_window": 5,
        "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
    },
    "ministral3": MINISTRAL3,
    "qwen3_5_moe_text": {"model_type": "qwen3_5_moe_text", **HYBRID, **SHARED_EXPERT},
}
PROMPT_TOKENS, NEW_TOKENS = 9, 24
# Uneven prompts, and the length of each one's completion.
ROWS = [(2, 14), (13, 4), (7, 14), (11, 1), (4, 9)]


def full_config(case):
    config = CONFIGS[case]
    return config | {"torch_dtype": "float32"} if "text_config" in config else SIZE | config


def auto_class(config):
    import transformers

    is_wrapped = config["model_type"] == "mistral3"
    return transformers.AutoModelForImageTextToText if is_wrapped else transformers.AutoModelForCausalLM


def sketch(gradient):
    """Returns a few random sums of a tensor's entries, which are far smaller to store and change with any entry."""
    return np.random.RandomState(2).normal(size=(4, gradient.size)) @ np.ravel(gradient) / np.sqrt(gradient.size)


def build(config):
    """Returns the description of a model, the model, and its draft head. Only GLM with groups is given one."""
    from transformers import AutoConfig
    from transformers.modeling_layers import MtpModel

    with tempfile.TemporaryDirectory() as scratch:
        given, saved, has_draft = Path(scratch), Path(scratch) / "saved", "n_group" in config
        (given / "config.json").write_text(json.dumps(config))
        auto_class(config).from_config(AutoConfig.from_pretrained(given)).save_pretrained(saved)
        shapes = {name: array.shape for name, array in safetensors.numpy.load_file(saved / "model.safetensors").items()}
        if has_draft:
            own = {"enorm": (48,), "hnorm": (48,), "shared_head.norm": (48,), "eh_proj": (48, 96)}
            shapes |= {name.replace("layers.2.", "layers.3."): shape for name, shape in shapes.items()}
            shapes |= {f"model.layers.3.{name}.weight": shape for name, shape in own.items()}
        tensors = noise_tensors(shapes, config["model_type"])
        safetensors.numpy.save_file(tensors, given / "model.safetensors", {"format": "pt"})
        model, draft = auto_class(config).from_pretrained(given, attn_implementation="eager"), None
        if has_draft:
            model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3.*"]
            draft = MtpModel.from_pretrained(model)
        return {"old": config, "new": json.loads((saved / "config.json").read_text()), "shapes": shapes}, model, draft


def draft_logits(model, draft, ids):
    import torch

    hidden, positions = model.model(ids).last_hidden_state, torch.arange(ids.shape[1]).expand(ids.shape)
    states = draft.forward_layer(0, hidden[:, :-1], positions[:, 1:], None, input_ids=ids[:, 1:])
    return model.lm_head(states[0] if isinstance(states, tuple) else states)


def run_rows(model):
    """Completes each of `ROWS` alone and greedily. Returns the tokens, their log-probs, and the gradient of the sum."""
    import torch

    rng = np.random.RandomState(3)
    row_ids = np.zeros((len(ROWS), 32), np.int64)
    log_probs = np.zeros((len(ROWS), 14), np.float32)
    for row, (prompt_length, length) in enumerate(ROWS):
        prompt = torch.tensor(rng.randint(12, 128, (1, prompt_length)))
        ids = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=length)
        logits = model(ids).logits[0, prompt_length - 1 : -1]
        chosen = logits.log_softmax(-1)[range(length), ids[0, prompt_length:]]
        chosen.sum().backward()
        row_ids[row, : ids.shape[1]] = ids[0]
        log_probs[row, :length] = chosen.detach()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return {
        "row_ids": row_ids,
        "row_log_probs": log_probs,
        "gradient_sketches": np.array([sketch(gradients[name].numpy()) for name in sorted(gradients)]),
    }


def run_transformers(config):
    """Returns the description of a model, and its outputs."""
    import torch

    described, model, draft = build(config)
    ids = torch.tensor(np.random.RandomState(1).randint(3, 128, (2, 20)))
    with torch.no_grad():
        prompts = ids[:, :PROMPT_TOKENS]
        greedy = model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=NEW_TOKENS)
        outputs = {"ids": ids, "logits": model(ids).logits, "prompts": prompts, "greedy": greedy[:, PROMPT_TOKENS:]}
        outputs |= {"draft_logits": draft_logits(model, draft, ids)} if draft else {}
    arrays = {name: tensor.numpy() for name, tensor in outputs.items()}
    if config["model_type"] in {case["model_type"] for case in TRAINED.values()}:
        arrays |= run_rows(model)
    return described, arrays


if __name__ == "__main__":
    for case in sys.argv[1:] or CONFIGS:
        described, outputs = run_transformers(full_config(case))
        (RECORDED / f"{case}.json").write_text(json.dumps(described, sort_keys=True) + "\n")
        np.savez(RECORDED / f"{case}.npz", **outputs)
