import json
import shutil

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import train
from jaxrl.data.positions import PositionLimit
from jaxrl.errors import DataError, ModelError
from jaxrl.models.decoder import parameter_count
from jaxrl.models.families import describe
from jaxrl.weights.saved_model import SavedModel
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


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("SmolLM2-135M-Instruct", 134_515_008),
        ("Qwen2.5-0.5B-Instruct", 494_032_768),
        ("Qwen2.5-1.5B-Instruct", 1_543_714_304),
        ("Qwen3-0.6B", 596_049_920),
        ("Qwen3-1.7B", 1_720_574_976),
        ("Qwen3-8B", 8_190_735_360),
        ("ERNIE-4.5-0.3B-PT", 360_748_032),
        ("Qwen3-30B-A3B", 30_532_122_624),
        ("GLM-4.5-Air", 106_852_245_504),
    ],
)
def test_published_configs_give_the_published_parameter_counts(name, count):
    file = tiny.published_config(name)
    _, spec = describe(json.loads(file.read_text()), name)
    assert parameter_count(spec) == count


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("SmolLM3-3B", 3_075_098_624),
        ("Ministral-3-3B-Instruct-2512", 3_849_090_048),
        ("phi-4", 14_659_507_200),
        ("OLMo-2-1124-7B-Instruct", 7_298_617_344),
        ("Olmo-3.1-32B-Instruct", 32_233_522_176),
        ("Qwen3-30B-A3B-FP8", 30_532_122_624),
    ],
)
def test_a_dry_run_plans_a_published_config_with_its_parameter_count(tmp_path, monkeypatch, capsys, name, count):
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny.published_config(name), "config.json")
    assert train.main(["model.path=.", "--dry-run", "mesh={fsdp: 8, tensor: 4}", "--device-gib=80"]) == 0
    printed = capsys.readouterr().out
    assert f"{count:,} parameters" in printed
    assert "It fits" in printed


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
