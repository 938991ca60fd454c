"""Defines the dense text families that differ from Llama only in their settings."""

from collections.abc import Mapping

from jaxrl.models.families.family import Family

TENSOR_NAMES = {
    "embed": "model.embed_tokens",
    "layer_{n}/attention_norm": "model.layers.{n}.input_layernorm",
    "layer_{n}/attention/query": "model.layers.{n}.self_attn.q_proj",
    "layer_{n}/attention/key": "model.layers.{n}.self_attn.k_proj",
    "layer_{n}/attention/value": "model.layers.{n}.self_attn.v_proj",
    "layer_{n}/attention/output": "model.layers.{n}.self_attn.o_proj",
    "layer_{n}/attention/query_norm": "model.layers.{n}.self_attn.q_norm",
    "layer_{n}/attention/key_norm": "model.layers.{n}.self_attn.k_norm",
    "layer_{n}/mlp_norm": "model.layers.{n}.post_attention_layernorm",
    "layer_{n}/mlp/gate": "model.layers.{n}.mlp.gate_proj",
    "layer_{n}/mlp/up": "model.layers.{n}.mlp.up_proj",
    "layer_{n}/mlp/down": "model.layers.{n}.mlp.down_proj",
    "norm": "model.norm",
    "head": "lm_head",
}


def in_layers(names: Mapping[str, str]) -> dict[str, str]:
    """Returns the full paths and names of what every decoder layer has under these."""
    return {f"layer_{{n}}/{path}": f"model.layers.{{n}}.{name}" for path, name in names.items()}


def nested_names(names: Mapping[str, str]) -> dict[str, str]:
    """Returns the names that a decoder's tensors have inside a multimodal model."""
    return {path: name.replace("model.", "model.language_model.", 1) for path, name in names.items()}


LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    tensor_names=TENSOR_NAMES,
    switches={"qkv_bias": "attention_bias", "output_bias": "attention_bias", "mlp_bias": "mlp_bias"},
)

QWEN2 = Family(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    tensor_names=TENSOR_NAMES,
    paddle_root="qwen2",
    has_older_paddle_names=True,
    switches={"qkv_bias": True},
    defaults={"num_key_value_heads": 32},
    has_windows=True,
)

QWEN3 = Family(
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    tensor_names=TENSOR_NAMES,
    switches={"qkv_bias": "attention_bias", "output_bias": "attention_bias", "qk_norm": True},
    defaults={"num_key_value_heads": 32, "head_dim": 128},
    has_windows=True,
)

ERNIE_4_5 = Family(
    model_type="ernie4_5",
    architecture="Ernie4_5ForCausalLM",
    tensor_names=TENSOR_NAMES,
    paddle_root="ernie",
    paddle_mlp="up_gate_proj",
    has_older_paddle_names=True,
    switches={"qkv_bias": "use_bias", "output_bias": "use_bias", "mlp_bias": "use_bias"},
    defaults={
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000.0,
        "tie_word_embeddings": True,
    },
    adjacent_rope_pairs=True,
)
