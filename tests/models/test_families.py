import json

import jax
import numpy as np
import pytest
from tokenizers import Tokenizer

import jaxrl
from jaxrl import train
from jaxrl.data.positions import PositionLimit
from jaxrl.errors import DataError, ModelError
from jaxrl.models.families import describe
from jaxrl.weights.config import LoraConfig
from jaxrl.weights.saved_model import SavedModel
from jaxrl.weights.trainable import choose_tuning
from tests import tiny


@pytest.mark.parametrize("spelling", ["old", "new"])
@pytest.mark.parametrize("case", tiny.CASES)
def test_logits_match_transformers(tmp_path, case, spelling):
    recorded = tiny.write_recorded(tmp_path, case, spelling)
    logits = jaxrl.forward(*jaxrl.load(tmp_path), recorded["ids"])
    np.testing.assert_allclose(logits, recorded["logits"], atol=1e-4, rtol=0)


def test_the_draft_head_matches_transformers(tmp_path):
    recorded = tiny.write_recorded(tmp_path, "glm_groups_draft")
    np.testing.assert_allclose(
        tiny.draft_logits(*jaxrl.load(tmp_path), recorded["ids"]), recorded["draft_logits"], atol=1e-4, rtol=0
    )


def test_bfloat16_stays_near_float32(tmp_path):
    recorded = tiny.write_recorded(tmp_path, "qwen3_layer_types")
    model, params = jaxrl.load(tmp_path, dtype="bfloat16")
    logits = jaxrl.forward(model, params, recorded["ids"].tolist())
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(params)} == {"bfloat16"}
    assert logits.dtype == np.float32
    assert 1e-4 < np.abs(logits - recorded["logits"]).mean() < 0.05


def family(model_type, **keys):
    return {"model_type": model_type, "architectures": None, **keys}


def test_longrope_stops_where_its_frequencies_would_change_unless_both_sets_are_equal(tmp_path):
    tiny.write_recorded(tmp_path, "phi3_longrope")
    assert PositionLimit.of(SavedModel.open(tmp_path)).tokens == 40
    with pytest.raises(DataError, match=r"41 tokens long.*after 40"):
        jaxrl.forward(*jaxrl.load(tmp_path), [[5] * 41])
    model = jaxrl.RolloutModel(tmp_path)
    model.load_weights()
    with pytest.raises(DataError, match=r"41 tokens long.*after 40"):
        model.generate([[5] * 31], max_new_tokens=10)
    factors = {"short_factor": [2, 4, 8], "long_factor": [2, 4, 8]}
    tiny.edit_json(tmp_path / "config.json", rope_scaling={"type": "longrope", **factors})
    assert PositionLimit.of(SavedModel.open(tmp_path)).tokens == 128


def test_a_model_can_be_its_own_critic_though_its_tokenizer_has_a_token_beyond_its_table(job):
    model = tiny.write_model(job / "model")
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image_soft_token>"])
    tokenizer.save(str(model / "tokenizer.json"))
    settings = [f"model.path={model}", f"critic.path={model}", "algorithm.name=ppo"]
    assert train.main(["--config", "job.yaml", *settings, "--dry-run"]) == 0


def test_a_tensor_with_capitals_in_its_name_can_be_frozen(tmp_path):
    tiny.write_recorded(tmp_path, "qwen3_5_text")
    tuning = choose_tuning(SavedModel.open(tmp_path), LoraConfig(), ["A_log"])
    assert tuning.frozen == ("layer_0/linear_attention/log_rate", "layer_2/linear_attention/log_rate")


@pytest.mark.parametrize(("case", "tokens"), [("llama_linear", 256), ("gemma3_text", 128)])
def test_linear_scaling_stretches_the_position_limit_unless_the_family_states_it_stretched(tmp_path, case, tokens):
    tiny.write_recorded(tmp_path, case)
    assert PositionLimit.of(SavedModel.open(tmp_path)).tokens == tokens


def test_a_scaled_model_that_states_no_length_has_no_position_limit(tmp_path):
    scaling = {"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 32}
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG | {"rope_scaling": scaling}))
    assert PositionLimit.of(SavedModel.open(tmp_path, weights=False)).tokens == np.inf


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "unsupported architecture.*gpt2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "is 'dynamic'"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "needs factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method 'awq'"),
        ({"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "fmt is 'e5m2'"),
        (family("smollm3", no_rope_layers=[1]), "no_rope_layers has 1 entries for 2 layers"),
        (family("olmo3", sliding_window=None), "sliding_window is null"),
        (family("olmo3", rope_parameters={"sliding_attention": {"rope_type": "dynamic"}}), "is 'dynamic'"),
        (family("olmo2", rope_parameters={"sliding_attention": {}}), "differ by kind of layer"),
        (family("phi3", rope_scaling={"type": "su", "short_factor": [1]}), "needs 4 numbers in short_factor"),
        (family("mistral3", text_config={"model_type": "mistral4"}), "text_config.model_type is 'mistral4'"),
        (family("qwen3_5_text", layer_types=["linear_attention"]), "layer_types has 1 entries for 2 layers"),
        (family("qwen3_next", layer_types=["sliding_attention"] * 2), "layer_types.0 is 'sliding_attention'"),
        (family("qwen3_5_text", linear_num_key_heads=3), "linear_num_key_heads does not divide"),
        (family("qwen3_5_text", attn_output_gate=False), "attn_output_gate is False"),
        (family("gemma3_text", attn_logit_softcapping=50), "attn_logit_softcapping is 50"),
        (family("gemma3_text", use_bidirectional_attention=True), "use_bidirectional_attention is True"),
        (family("gemma3_text", hidden_activation="gelu"), "hidden_activation is 'gelu'"),
        (family("gemma4_text", use_bidirectional_attention="all"), "use_bidirectional_attention is 'all'"),
        (family("gemma4_text", num_kv_shared_layers=1), "without keys to reuse"),
        (family("gemma4_text", enable_moe_block=True), "enable_moe_block needs num_experts"),
        (family("gemma4_text", per_layer_config={"1": {"hidden_size": 8}}), "per_layer_config.1.hidden_size"),
        ({"num_key_value_heads": 3}, "does not divide"),
        (tiny.GLM | {"n_group": 3}, "8 experts do not form 3 groups"),
        (tiny.QWEN3_MOE | {"num_experts_per_tok": 9}, "should use 9 experts"),
        (tiny.ERNIE_MOE | {"use_bias": True}, "use_bias is True"),
        ({"hidden_size": "wide"}, "hidden_size is 'wide'"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(change, named):
    with pytest.raises(ModelError, match=f"config.json.*{named}"):
        describe(tiny.CONFIG | change, "config.json")


@pytest.mark.parametrize("ids", [[1, 2], [[1.5]], [[32]], [[-1]], [[]], [[1, 2], [3]]])
def test_forward_refuses_what_are_not_token_ids(tiny_model, ids):
    with pytest.raises(DataError, match="input_ids"):
        jaxrl.forward(*jaxrl.load(tiny_model), ids)
