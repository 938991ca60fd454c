import json
import re

import numpy as np
import pytest

import jaxrl
from tests import tiny

CASES = [
    "llama_biases",
    "qwen2_window_off_yarn",
    "qwen3_layer_types",
    "ernie_biases",
    "qwen3_moe",
    "ernie_moe",
    "glm_groups_draft",
]
ROOTS = {"qwen2": "qwen2", "ernie4_5": "ernie", "ernie4_5_moe": "ernie"}


def trainers_tensors(folder):
    """What a Paddle trainer would hold, made from the Hugging Face files by hand."""
    files, kind = tiny.read_tensors(folder), json.loads((folder / "config.json").read_text())["model_type"]
    files.setdefault("lm_head.weight", files["model.embed_tokens.weight"])
    fused_mlp = "gate_up_fused_proj" if kind in ("llama", "qwen2", "qwen3") else "up_gate_proj"
    tensors = {}
    for name, tensor in files.items():
        if re.search(r"\.(k|v|up)_proj", name):
            continue
        if "q_proj" in name:
            tensor = np.concatenate([files[name.replace("q_proj", f"{it}_proj")] for it in "qkv"])
        if "gate_proj" in name:
            tensor = np.concatenate([tensor, files[name.replace("gate_proj", "up_proj")]])
        name = name.replace("q_proj", "qkv_proj").replace("gate_proj", fused_mlp)
        name = name.replace("q_norm", "qk_norm.q_norm").replace("attn.k_norm", "attn.qk_norm.k_norm")
        tensor = tensor.reshape(1, -1) if "correction" in name else tensor if "embed_tokens" in name else tensor.T
        tensors[re.sub("^model", ROOTS.get(kind, "model"), name)] = tensor
    return tensors


def open_model(folder, case, **options):
    recorded = tiny.write_recorded(folder, case)
    return jaxrl.RolloutModel(folder, **{"dtype": "float32", "draft_tokens": 2 * ("draft" in case)} | options), recorded


def built_from_training(model, folder):
    training = trainers_tensors(folder)
    mapping = model.get_name_mappings_to_training()
    assert sorted(np.concatenate([np.ravel(names) for names in mapping.values()])) == sorted(training)
    return {
        key: np.stack([training[it] for it in names]) if isinstance(names, list) else training[names]
        for key, names in mapping.items()
    }


@pytest.mark.parametrize(
    ("case", "naming"),
    [*((case, "current") for case in CASES), ("qwen2_window_off_yarn", "older"), ("ernie_moe", "older")],
)
def test_the_mapped_training_tensors_give_exactly_the_state_dict(tmp_path, case, naming):
    model, _ = open_model(tmp_path, case, naming=naming)
    model.load_weights(iter(tiny.read_tensors(tmp_path).items()))
    state, built = model.state_dict(), built_from_training(model, tmp_path)
    for alias in state.keys() - built.keys():
        assert "glm" in case
        built[alias] = built[alias.replace("experts.gate_correction_bias", "gate.e_score_correction_bias")]
    assert tiny.bits(state) == tiny.bits(built)
    for names, tensors in (("training", trainers_tensors(tmp_path)), ("inference", state)):
        model.load_weights({name: tensor * 2 for name, tensor in tensors.items()}.items(), names=names)
        assert tiny.bits(model.state_dict()) == tiny.bits({name: tensor * 2 for name, tensor in state.items()})


EXPERTS = [f"ernie.layers.1.mlp.experts.{expert}.down_proj.weight" for expert in range(8)]
SPARSE, OLDER, HEAD = "ernie.layers.1.mlp", "model.hidden_layers.1.mlp", "model.layers.0.mtp_block"


@pytest.mark.parametrize(
    ("case", "naming", "want"),
    [
        (
            "qwen2_window",
            "current",
            {
                "qwen2.embed_tokens.embeddings.weight": "qwen2.embed_tokens.weight",
                "lm_head.linear.weight": "lm_head.weight",
                "qwen2.layers.2.self_attn.qkv_proj.bias": "qwen2.layers.2.self_attn.qkv_proj.bias",
                "qwen2.layers.2.mlp.up_gate_proj.weight": "qwen2.layers.2.mlp.gate_up_fused_proj.weight",
            },
        ),
        (
            "qwen2_window",
            "older",
            {
                "model.embeddings.word_embeddings.weight": "qwen2.embed_tokens.weight",
                "lm_head.out_linear.weight": "lm_head.weight",
                "model.norm.ln_weight": "qwen2.norm.weight",
                "model.layers.0.self_attn.qkv_proj.linear_bias": "qwen2.layers.0.self_attn.qkv_proj.bias",
                "model.layers.0.mlp.gate_up_proj.linear_weight": "qwen2.layers.0.mlp.gate_up_fused_proj.weight",
            },
        ),
        (
            "ernie_moe",
            "current",
            {
                "ernie.layers.0.mlp.up_gate_proj.weight": "ernie.layers.0.mlp.up_gate_proj.weight",
                f"{SPARSE}.experts.gate_correction_bias": f"{SPARSE}.moe_statics.e_score_correction_bias",
                f"{SPARSE}.experts.down_proj_weight": EXPERTS,
            },
        ),
        (
            "ernie_moe",
            "older",
            {
                "model.hidden_layers.1.input_layernorm.ln_weight": "ernie.layers.1.input_layernorm.weight",
                f"{OLDER}.fused_moe.gate_weight": f"{SPARSE}.gate.weight",
                f"{OLDER}.fused_moe.gate_correction_bias": f"{SPARSE}.moe_statics.e_score_correction_bias",
                f"{OLDER}.fused_moe.moe_ffn2_weight": EXPERTS,
                f"{OLDER}.shared_experts.gate_up_proj.linear_weight": f"{SPARSE}.shared_experts.up_gate_proj.weight",
            },
        ),
        (
            "glm_groups_draft",
            "current",
            {
                "model.layers.0.eh_proj.linear.weight": "model.layers.3.eh_proj.weight",
                "model.layers.0.shared_head.norm.weight": "model.layers.3.shared_head.norm.weight",
                f"{HEAD}.self_attn.qk_norm.q_norm.weight": "model.layers.3.self_attn.qk_norm.q_norm.weight",
                f"{HEAD}.mlp.gate.e_score_correction_bias": "model.layers.3.mlp.gate.e_score_correction_bias",
            },
        ),
    ],
)
def test_names_are_fastdeploys(tmp_path, case, naming, want):
    mapping = open_model(tmp_path, case, naming=naming)[0].get_name_mappings_to_training(trainer_degree=2)
    assert {name: mapping.get(name) for name in want} == want


@pytest.mark.parametrize("draft_quantization", ["same", None])
def test_wint8_quantises_projections_and_each_expert_by_output_channel(tmp_path, draft_quantization):
    model, _ = open_model(tmp_path, "glm_groups_draft", quantization="wint8", draft_quantization=draft_quantization)
    model.load_weights()
    state, exact = model.state_dict(), built_from_training(model, tmp_path)
    want = [
        name
        for name in exact
        if re.search(r"(qkv|o|gate|down)_proj.weight", name) and (draft_quantization or "mtp" not in name)
    ]
    assert (
        sorted(model.get_quantization_infer_keys())
        == sorted(want)
        == sorted(name[:-6] for name in state if "_scale" in name)
    )
    for name, weight in exact.items():
        if name in want:
            scale = np.abs(weight).max(-2) / np.float32(127)
            np.testing.assert_array_equal(state[f"{name}_scale"], scale, strict=True)
            steps = np.float64(weight / scale[..., None, :])
            weight = np.int8(np.sign(steps) * np.floor(np.abs(steps) + 0.5))
        np.testing.assert_array_equal(state[name], weight, strict=True)


@pytest.mark.parametrize("grouped", [False, True])
def test_projections_may_come_fused(tmp_path, grouped):
    model, _ = open_model(tmp_path, "qwen2_window")
    model.load_weights()
    want, files = model.state_dict(), tiny.read_tensors(tmp_path)
    for name in [name for name in files if "q_proj" in name]:
        parts = [files.pop(name.replace("q_proj", f"{it}_proj")) for it in "qkv"]
        by_head = [np.split(part, 2)[head] for head in range(2) for part in parts]
        files[name.replace("q_proj", "qkv_proj")] = np.concatenate(by_head if grouped else parts)
    for name in [name for name in files if "gate_proj" in name]:
        files[name.replace("gate_proj", "up_gate_proj")] = np.r_[
            files.pop(name), files.pop(name.replace("gate_proj", "up_proj"))
        ]
    model.load_weights(files.items(), grouped_qkv=grouped)
    assert tiny.bits(model.state_dict()) == tiny.bits(want)


def test_an_unused_draft_head_is_passed_over_and_a_tied_head_has_to_agree(tmp_path):
    drafting, _ = open_model(tmp_path / "glm", "glm_groups_draft")
    drafting.load_weights()
    plain, _ = open_model(tmp_path / "glm", "glm_groups_draft", draft_tokens=0)
    plain.load_weights(drafting.state_dict(), names="inference")
    assert tiny.bits(plain.state_dict()).items() < tiny.bits(drafting.state_dict()).items()

    tied, _ = open_model(tmp_path, "llama_tied_llama3")
    with pytest.raises(jaxrl.JaxrlError, match=r"lm_head\.weight is tied"):
        tied.load_weights(tiny.read_tensors(tmp_path) | {"lm_head.weight": np.ones((128, 48))})


@pytest.mark.parametrize("prompts", ["text", [], [1, 2, 3], [[]], [[1.5]], [[128]], [[1], [[2]]]])
def test_generate_refuses_what_are_not_prompts(tmp_path, prompts):
    model, _ = open_model(tmp_path, "llama_biases")
    model.load_weights()
    with pytest.raises(jaxrl.JaxrlError, match="should be"):
        model.generate(prompts)


def test_a_bad_load_names_the_tensor_and_leaves_the_old_weights(tmp_path):
    model, _ = open_model(tmp_path, "qwen3_moe")
    with pytest.raises(jaxrl.JaxrlError, match="no weights yet"):
        model.state_dict()
    model.load_weights()
    before, expert = tiny.bits(model.state_dict()), "model.layers.0.mlp.experts.5.up_proj.weight"
    new = [(name, tensor + 1) for name, tensor in tiny.read_tensors(tmp_path).items() if name != expert]
    for extra, message in [
        ([], f"1 missing, such as {expert}"),
        ([(expert, np.ones((20, 48))), ("model.typo", np.ones(1))], "1 unexpected, such as model.typo"),
        ([(expert, np.ones((48, 20)))], rf"{expert} has shape \(48, 20\) instead of \(20, 48\)"),
        ([(expert, np.ones((20, 48), np.int8))], f"{expert} is int8"),
        ([(expert, np.ones((20, 48)))] * 2, f"{expert} is given twice"),
    ]:
        with pytest.raises(jaxrl.JaxrlError, match=message):
            model.load_weights(new + extra)
        assert tiny.bits(model.state_dict()) == before


@pytest.mark.parametrize(("case", "draft_tokens"), [("ernie_moe", 0), ("glm_groups_draft", 0), ("glm_groups_draft", 2)])
def test_it_generates_transformers_greedy_tokens_from_the_weights_that_it_is_given(tmp_path, case, draft_tokens):
    model, recorded = open_model(tmp_path, case, draft_tokens=draft_tokens)
    files = tiny.read_tensors(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    for factor in (-1, 1):
        model.load_weights((name, factor * tensor) for name, tensor in files.items())
        completions = model.generate(recorded["prompts"], max_new_tokens=24, temperature=0)
        assert ([completion.token_ids for completion in completions] == recorded["greedy"].tolist()) == (factor == 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "wint4"}, "quantization is 'wint4'"),
        ({"dtype": "bf16"}, "dtype is 'bf16'"),
        ({"tensor_parallel_size": 2}, "should divide the 1 devices"),
        ({"draft_quantization": "wint8"}, "without draft_tokens"),
        ({"naming": "older"}, "cover only Qwen2 and ERNIE"),
        ({"draft_tokens": 2}, "no multi-token-prediction head"),
    ],
)
def test_what_cannot_apply_is_refused(tmp_path, options, message):
    with pytest.raises(jaxrl.JaxrlError, match=message):
        open_model(tmp_path, "qwen3_moe", **options)
