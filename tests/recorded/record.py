"""Records what transformers gives for tiny random models: `python -m tests.recorded.record`, with the parity extra."""

import json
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
}
PROMPT_TOKENS, NEW_TOKENS = 9, 24


def run_transformers(config):
    """Returns the description of a model, and its outputs."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as scratch:
        given, saved = Path(scratch), Path(scratch) / "saved"
        (given / "config.json").write_text(json.dumps(config))
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(given)).save_pretrained(saved)
        shapes = {name: array.shape for name, array in safetensors.numpy.load_file(saved / "model.safetensors").items()}
        safetensors.numpy.save_file(noise_tensors(shapes), given / "model.safetensors", {"format": "pt"})
        model = AutoModelForCausalLM.from_pretrained(given, attn_implementation="eager")
        described = {"old": config, "new": json.loads((saved / "config.json").read_text()), "shapes": shapes}
    ids = torch.tensor(np.random.RandomState(1).randint(3, 128, (2, 20)))
    with torch.no_grad():
        prompts = ids[:, :PROMPT_TOKENS]
        greedy = model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=NEW_TOKENS)
        outputs = {"ids": ids, "logits": model(ids).logits, "prompts": prompts, "greedy": greedy[:, PROMPT_TOKENS:]}
    return described, {name: tensor.numpy() for name, tensor in outputs.items()}


if __name__ == "__main__":
    for case, config in CONFIGS.items():
        described, outputs = run_transformers(SIZE | config)
        (RECORDED / f"{case}.json").write_text(json.dumps(described, sort_keys=True) + "\n")
        np.savez(RECORDED / f"{case}.npz", **outputs)
