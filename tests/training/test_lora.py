import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import yaml

import jaxrl
from jaxrl import train
from jaxrl.kernels.quantised import NF4, project_quantised
from jaxrl.models.decoder import Decoder, causal_logits, placed_weights
from jaxrl.models.lora import Dropout
from jaxrl.models.trainable import by_path
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from jaxrl.weights.config import LoraConfig
from jaxrl.weights.peft import Base, PeftAdapter, write_adapter
from jaxrl.weights.saved_model import SavedModel
from jaxrl.weights.trainable import choose_tuning, load_params, read_tuned
from tests import tiny
from tests.weights.test_published import with_tokenizer

pytestmark = pytest.mark.usefixtures("job")
IDS = np.array([[1, 4, 7, 20, 9, 3, 5, 11]])
LORA = "lora={rank: 4, alpha: 6}"
# As the QLoRA paper lists them, in its appendix E.
LEVELS = [
    -1,
    -0.6962,
    -0.5251,
    -0.3949,
    -0.2844,
    -0.1848,
    -0.0911,
    0,
    0.0796,
    0.1609,
    0.2461,
    0.3379,
    0.4407,
    0.5626,
    0.723,
    1,
]


def main(*arguments):
    return train.main(["--config", "job.yaml", *arguments])


def logits(path):
    return jaxrl.forward(*jaxrl.load(path), IDS)


def write_noisy_adapter(base, folder, **settings):
    """Exports an adapter with noise in both factors. Returns the logits of the adapted model."""
    saved = SavedModel.open(base)
    model = Decoder(saved.spec, tuning=choose_tuning(saved, LoraConfig(rank=3, alpha=6, experts=True, **settings), ()))
    mesh = make_mesh(MeshConfig())
    rng = np.random.default_rng(0)
    weights = load_params(
        saved, placed_weights(model, mesh), mesh, lambda _, shape: rng.normal(size=shape) / 10 if shape else np.array(2)
    )
    Path(folder).mkdir()
    write_adapter(Path(folder), saved, model.tuning, weights.trained, Base(saved.origin, ""))
    return causal_logits(model, weights.whole, IDS)


def logits_with_adapter(base, folder):
    saved = SavedModel.open(base)
    adapter = PeftAdapter.open(folder, saved)
    model = Decoder(saved.spec, tuning=adapter.tuning)
    weights = read_tuned(saved, model, make_mesh(MeshConfig()), np.random.default_rng(0), adapter)
    return causal_logits(model, weights.whole, IDS)


def test_four_bits_hold_the_nearest_level_of_each_block_and_multiply_as_their_expansion():
    weight = (
        np.random.default_rng(0).normal(size=(6, 128)).astype(np.float32)
        * np.repeat([1, 0], 64)
        * np.arange(6)[:, None]
    )
    quantised, blocks = NF4.of(jnp.float32(weight)), weight.reshape(6, 2, 64, 1)
    choices = np.abs(blocks).max(2, keepdims=True) * LEVELS
    nearest = np.take_along_axis(
        choices, np.abs(choices - blocks).argmin(-1).swapaxes(1, 2).swapaxes(1, 2)[:, :, None], -1
    )
    np.testing.assert_allclose(quantised.expand("float32"), nearest.reshape(6, 128), atol=2e-3)
    assert quantised.codes.nbytes == weight.size // 2

    inputs = jnp.array(np.random.default_rng(1).normal(size=(2, 3, 128)), jnp.float32)
    got = jax.value_and_grad(lambda at: jnp.sin(project_quantised(at, quantised)).sum())(inputs)
    want = jax.value_and_grad(lambda at: jnp.sin(at @ quantised.expand("float32").T).sum())(inputs)
    jax.tree.map(lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=1e-3), got, want)


@pytest.mark.parametrize("settings", [LORA, "lora={rank: 4, alpha: 6, four_bit: true}", "model.freeze=mlp"])
def test_export_and_checkpoint_both_give_the_trained_models_logits(job, tiny_model, settings):
    assert main(settings) == 0
    trainer = tiny.make_trainer(settings)
    want = causal_logits(trainer.models.policy.model, trainer.state.policy.weights.whole, IDS)
    assert np.abs(want - logits(tiny_model)).max() > 0.05
    for path in ("run/hf", "run/checkpoints/3"):
        np.testing.assert_allclose(logits(path), want, atol=1e-4)


def test_a_bfloat16_run_exports_what_its_adapters_learnt_without_rounding_it_away(tiny_model):
    assert main(LORA, "model.dtype=bfloat16", "optimizer.learning_rate=1e-5") == 0
    name, factors = "model.layers.0.mlp.up_proj", tiny.read_tensors("run/adapter")
    learnt = 1.5 * factors[f"base_model.model.{name}.lora_B.weight"] @ factors[f"base_model.model.{name}.lora_A.weight"]
    base = np.float32(tiny.read_tensors(tiny_model)[f"{name}.weight"].astype(jnp.bfloat16))
    assert np.linalg.norm(tiny.read_tensors("run/hf")[f"{name}.weight"] - base - learnt) < 0.01 * np.linalg.norm(learnt)


def test_adapters_go_only_on_their_targets_and_the_base_is_held_once():
    trainer = tiny.make_trainer(LORA, "lora.targets=[q_proj, layer_1/mlp/down]", "algorithm={name: ppo, kl_coef: 0.1}")
    first, second = trainer.step().metrics, trainer.step().metrics
    assert abs(first["kl"]) < 1e-7 < abs(second["kl"])
    state, adapters = trainer.state, 2 * 4 * (32 + 32) + 4 * (64 + 32)
    assert [tiny.flat(tree).size for tree in (state.policy.params, state.reference, state.critic.params)] == [
        adapters,
        adapters,
        adapters + 32,
    ]
    assert all(jax.tree.leaves(jax.tree.map(lambda one, other: one is other, state.policy.frozen, state.critic.frozen)))


def test_adapters_on_four_bit_experts_are_sampled_with_trained_merged_and_read_back(job):
    base = with_tokenizer(job / "base", "gpt_oss")
    settings = f"model.path={base}", "lora={rank: 2, experts: true, targets: experts, four_bit: true}"
    assert main(*settings) == 0
    assert max(step["sampler_gap"] for step in tiny.read_metrics()) < 1e-4
    factors = tiny.read_tensors("run/adapter")
    assert len(factors) == 2 * 4
    assert all(np.any(factor) for factor in factors.values())
    want = logits_with_adapter("run/base", "run/adapter")
    assert np.abs(want - logits("run/base")).max() > 0.05
    for path in ("run/hf", "run/checkpoints/3"):
        np.testing.assert_allclose(logits(path), want, atol=1e-4)


def test_an_adapter_on_one_half_of_the_experts_fused_matrix_is_read_back_with_the_other_at_zero(job):
    tiny.write_recorded(job / "base", "gemma4_experts")
    want = write_noisy_adapter("base", "adapter", targets=["layer_0/mlp/experts/up", "layer_1/mlp/experts/down"])
    np.testing.assert_allclose(logits_with_adapter("base", "adapter"), want, atol=1e-5)


def test_experts_are_matched_by_either_name_unless_left_out_and_alone_refuse_dropout(job):
    def adapted(**settings):
        modules = choose_tuning(SavedModel.open("base"), LoraConfig(rank=2, **settings), ["layer_1"]).adapted
        return {module.removeprefix("layer_0/mlp/") for module in modules}

    tiny.write_recorded(job / "base", "gemma4_experts")
    assert adapted(targets="gate_up_proj", experts=True) == {"experts/gate", "experts/up"}
    assert adapted(targets="up_proj", experts=True) == {"shared/up", "experts/up"}
    assert adapted(targets="up_proj", experts=False) == {"shared/up"}
    with pytest.raises(jaxrl.JaxrlError, match="dropout cannot apply"):
        adapted(targets="experts", experts=True, dropout=0.1)


def test_experts_get_adapters_by_default_but_not_in_a_run_that_was_stored_before_they_could(job, capsys):
    settings = f"model.path={tiny.write_model(job / 'base', **tiny.QWEN3_MOE)}", LORA, "algorithm.name=sft"
    assert "layer_0/mlp/experts/up" in choose_tuning(SavedModel.open("base"), LoraConfig(rank=4), ()).adapted
    assert main(*settings, "lora.experts=false", "run.steps=1") == 0
    for file in (job / "run").rglob("config.yaml"):
        stored = yaml.safe_load(file.read_text())
        del stored["lora"]["experts"]
        file.write_text(yaml.safe_dump(stored))
    assert main(*settings, "lora.experts=true", "run.steps=2") == 1
    assert "lora.experts was False and is now True" in capsys.readouterr().err
    assert main(*settings, "run={dir: second, init_from: run, steps: 1}") == 0
    assert main(*settings, "run.steps=2") == 0
    assert not [name for run in ("run", "second") for name in tiny.read_tensors(f"{run}/adapter") if "experts" in name]


def test_a_delta_nets_gates_get_adapters_but_are_never_quantised_and_its_convolution_is_left_alone(job):
    tiny.write_recorded(job / "base", "qwen3_5_text")
    saved = SavedModel.open("base")
    model = Decoder(saved.spec, tuning=choose_tuning(saved, LoraConfig(rank=2, four_bit=True), ()))
    trained, frozen = (part["layer_0"]["linear_attention"] for part in model.weight_shapes())
    assert trained.keys() == {"qkv", "z", "beta", "time_step", "output"}
    in_int8 = InferenceModel(model, int8=True).quantises
    for path, leaf in by_path(frozen).items():
        is_large = path in ("qkv/weight", "z/weight", "output/weight")
        assert isinstance(leaf, NF4) == in_int8(f"layer_0/linear_attention/{path}") == is_large


def test_dropout_drops_its_share_and_keeps_the_mean():
    keys = jax.random.split(jax.random.key(0), (2, 50))
    kept = Dropout(keys, jnp.uint32(1), 0.25)(jnp.ones((2, 50, 200)))
    assert (np.mean(kept == 0), kept.mean()) == pytest.approx((0.25, 1), abs=0.02)


def test_dropout_changes_the_gradient_but_not_with_the_packing():
    settings = LORA, "optimizer={name: sgd, learning_rate: 0.1}"
    plain = tiny.metrics_of(2, *settings)[1]
    whole, split = (
        tiny.metrics_of(2, *settings, "lora.dropout=0.5", f"update.pack_tokens={size}")[1] for size in (200, 24)
    )
    assert whole["grad_norm"] == pytest.approx(split["grad_norm"], rel=1e-4) != plain["grad_norm"]
    assert (whole["sampler_gap"], whole["importance_ratio"]) == pytest.approx((0, 1), abs=1e-5)


def test_training_starts_from_an_adapter_which_is_then_the_reference(job):
    assert main(LORA, "lora.targets=[v_proj, layer_0/mlp]") == 0
    trainer = tiny.make_trainer("lora.adapter=run", "algorithm.kl_coef=0.1", "run.dir=second")
    start = causal_logits(trainer.models.policy.model, trainer.state.policy.weights.whole, IDS)
    np.testing.assert_allclose(start, logits("run/hf"), atol=1e-4)
    assert trainer.step().metrics["kl"] < 1e-9


def test_an_adapter_that_cannot_be_used_is_refused_with_its_cause(job, capsys):
    assert main(LORA, "run.steps=1") == 0
    config, tensors = (
        json.loads((job / "run/adapter/adapter_config.json").read_text()),
        tiny.read_tensors("run/adapter"),
    )
    head = {"base_model.model.lm_head.weight": np.zeros((32, 32), np.float32)}
    for changes, extra, override, message in [
        ({"use_dora": True}, {}, "run.seed=0", "sets use_dora"),
        ({"peft_type": "IA3"}, {}, "run.seed=0", "peft_type is 'IA3'"),
        ({"init_lora_weights": "pissa"}, {}, "run.seed=0", "init_lora_weights"),
        ({"r": 8}, {}, "run.seed=0", "has shape"),
        ({}, head, "run.seed=0", "unexpected, such as base_model.model.lm_head.weight"),
        ({}, {}, "lora.rank=8", "lora.rank is 8, but that of lora.adapter is 4"),
        ({}, {}, "model.path=run/adapter", "give it as lora.adapter"),
    ]:
        (job / "run/adapter/adapter_config.json").write_text(json.dumps(config | changes))
        safetensors.numpy.save_file(tensors | extra, job / "run/adapter/adapter_model.safetensors")
        assert main("lora.adapter=run/adapter", "run.dir=second", override) == 1
        assert message in capsys.readouterr().err


def test_a_checkpoint_whose_base_is_gone_says_so(job):
    assert main(LORA, f"model.path={tiny.write_model(job / 'base')}", "run.steps=1") == 0
    shutil.rmtree(job / "base")
    with pytest.raises(jaxrl.JaxrlError, match=r"only the weights that were trained.*no folder .*base"):
        jaxrl.load("run/checkpoints/1")
    np.testing.assert_array_equal(logits("run"), logits("run/hf"))
