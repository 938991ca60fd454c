"""Checkpoints as they are published: quantised, in mixed types, with fused projections or a tower that is not run."""

import json
import math
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxrl
from jaxrl import convert, train
from jaxrl.errors import ModelError
from jaxrl.models.decoder import causal_logits
from jaxrl.weights.mapping import checkpoint_table
from jaxrl.weights.saved_model import SavedModel
from jaxrl.weights.tensor_files import list_tensors
from tests import tiny
from tests.weights.test_exports import IDS, SHORT, assert_adapter_and_its_base_give, main, read, rewrite

pytestmark = pytest.mark.usefixtures("job")
DOWN = "model.layers.0.mlp.down_proj.weight"
NORM = "model.norm.weight"
STACK = "model.layers.0.mlp.experts.gate_up_proj"


def with_tokenizer(folder, case):
    """Writes a recorded model, with the tokenizer of the job's."""
    tiny.write_recorded(folder, case)
    base = jaxrl.load_config("job.yaml").model.path
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("config.json", "*.safetensors"), dirs_exist_ok=True)
    return folder


def quantise(folder, block):
    """Stores the layers' projections in FP8, as Qwen does with `block` and Mistral without. Returns their values."""
    stored = tiny.read_tensors(folder)
    values = dict(stored)
    for name, weight in values.items():
        if "model.layers" not in name or "_proj" not in name:
            continue
        height, width = block or weight.shape[-2:]
        codes = np.zeros(weight.shape, jnp.float8_e4m3fn)
        scales = np.zeros((*weight.shape[:-2], *map(math.ceil, np.divide(weight.shape[-2:], (height, width)))), "f")
        values[name] = np.zeros_like(weight)
        for *stack, row, column in np.ndindex(scales.shape):
            part = (*stack, slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width))
            scale = scales[*stack, row, column] = np.abs(weight[part]).max() / 448
            codes[part] = weight[part] / scale
            values[name][part] = codes[part].astype(np.float32) * scale
        stored |= {name: codes, f"{name}_scale_inv": scales if block else scales.reshape(())}
        if not block:
            stored[name.replace(".weight", ".activation_scale")] = np.ones((), np.float32)
    safetensors.numpy.save_file(stored, folder / "model.safetensors", {"format": "pt"})
    scheme = "dynamic" if block else "static"
    settings = {"quant_method": "fp8", "activation_scheme": scheme, "weight_block_size": block}
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    return values


@pytest.mark.parametrize(("case", "block"), [("qwen3_moe", (16, 32)), ("phi3_longrope", (32, 16)), ("mistral3", None)])
def test_fp8_files_convert_to_their_exact_values_without_a_quantization_config(job, case, block):
    tiny.write_recorded(job / "source", case)
    config = read("source/config.json")
    values = quantise(job / "source", block)
    assert convert.main(["source", "converted", "--to", "hf"]) == 0
    assert tiny.bits(tiny.read_tensors("converted")) == tiny.bits(values)
    assert read("converted/config.json") == config


def test_a_shard_of_a_stack_of_fp8_matrices_gets_the_scales_of_its_own_blocks(job):
    name = "model.layers.0.mlp.experts.down_proj"
    tiny.write_recorded(job / "model", "qwen3_moe")
    rewrite("model", lambda _: tiny.noise_tensors({name: (3, 10, 13)}))
    values = quantise(job / "model", (4, 5))[name]
    shard = slice(1, 3), slice(3, 9), slice(6, 13)
    np.testing.assert_array_equal(list_tensors(job / "model")[name][shard], values[shard])


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        (
            {"quant_method": "fp8", "weight_block_size": [8, 8]},
            r"_scale_inv has shape \(\d, \d\), but weight_block_size",
        ),
        ({"quant_method": "fp8", "weight_block_size": None}, r"needs \(1, 1\)"),
        (None, "is FP8, but .*config.json has no quantization_config"),
    ],
)
def test_fp8_scales_that_do_not_fit_the_config_are_named(job, settings, told):
    tiny.write_recorded(job / "model", "mistral_window")
    quantise(job / "model", (16, 16))
    tiny.edit_json(job / "model/config.json", quantization_config=settings)
    with pytest.raises(ModelError, match=told):
        jaxrl.load("model")


def test_an_fp8_matrix_without_its_scale_is_named(job):
    tiny.write_recorded(job / "model", "mistral_window")
    rewrite("model", lambda old: old | {DOWN: old[DOWN].astype(jnp.float8_e4m3fn)})
    tiny.edit_json(job / "model/config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(ModelError, match=f"{DOWN}_scale_inv is missing"):
        jaxrl.load("model")


def in_mxfp4(folder):
    """Writes gpt-oss as it is published, with random codes for its experts. Returns each tensor's values."""
    tiny.write_recorded(folder, "gpt_oss")
    stored = {name: tensor.astype(jnp.bfloat16) for name, tensor in tiny.read_tensors(folder).items()}
    values = dict(stored)
    rng = np.random.default_rng(0)
    for name in [name for name in values if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = rng.integers(16, size=(experts, outputs, inputs // 32, 32), dtype=np.uint8)
        scales = rng.integers(120, 125, size=codes.shape[:-1], dtype=np.uint8)
        stored |= {f"{name}_blocks": codes[..., 0::2] + 16 * codes[..., 1::2], f"{name}_scales": scales}
        exact = codes.view(jnp.float4_e2m1fn).astype("f") * scales.view(jnp.float8_e8m0fnu).astype("f")[..., None]
        values[name] = exact.reshape(experts, outputs, inputs).swapaxes(1, 2).astype(jnp.bfloat16)
    safetensors.numpy.save_file(stored, folder / "model.safetensors", {"format": "pt"})
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"}, torch_dtype="bfloat16")
    return values


def test_mxfp4_files_convert_to_their_exact_values_and_keep_what_was_in_float32(job):
    sinks = {"model.layers.1.self_attn.sinks": np.float32(np.arange(4) / 3)}
    values = in_mxfp4(job / "source") | sinks
    rewrite("source", lambda old: old | sinks)
    shard = slice(1, 3), slice(35, 61), slice(6, 13)
    np.testing.assert_array_equal(list_tensors(job / "source")[STACK][shard], values[STACK][shard])
    assert convert.main(["source", "converted", "--to", "hf"]) == 0
    assert tiny.bits(tiny.read_tensors("converted")) == tiny.bits(values)
    assert "quantization_config" not in read("converted/config.json")


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({f"{STACK}_scales": None}, "_scales is missing or is not U8"),
        ({f"{STACK}_blocks": np.zeros((4, 64, 2, 16), "f")}, "_blocks is missing or is not U8"),
        ({f"{STACK}_scales": np.zeros((4, 64, 1), np.uint8)}, "but MXFP4 needs"),
        ({STACK: np.zeros((4, 64, 64), "f")}, "both in MXFP4 and unquantised"),
        ({NORM: np.zeros(64, np.uint8)}, f"{NORM} is U8"),
    ],
)
def test_mxfp4_tensors_that_do_not_fit_together_are_named(job, changes, told):
    in_mxfp4(job / "model")
    rewrite("model", lambda old: {name: tensor for name, tensor in (old | changes).items() if tensor is not None})
    with pytest.raises(ModelError, match=told):
        jaxrl.load("model")


def test_gpt_oss_20b_has_its_published_names_and_a_plan_with_its_parameter_count(job, capsys):
    (job / "published").mkdir()
    shutil.copy(tiny.published_config("gpt-oss-20b"), "published/config.json")
    stored = read(tiny.published_config("gpt-oss-20b.index"))["weight_map"]
    saved = SavedModel.open("published", weights=False)
    written = {entry.name for entry in checkpoint_table(saved.family, saved.spec).written}
    assert written == {name.removesuffix("_blocks").removesuffix("_scales") for name in stored}
    assert train.main(["model.path=published", "--dry-run", "mesh={fsdp: 4, expert: 8}", "--device-gib=80"]) == 0
    printed = capsys.readouterr().out
    assert "20,914,757,184 parameters" in printed
    assert "It fits" in printed


def test_gpt_oss_keeps_its_gate_and_up_columns_in_turns_under_fastdeploys_names(job):
    tiny.write_recorded(job / "model", "gpt_oss")
    stored = tiny.read_tensors("model")
    model = jaxrl.RolloutModel("model", dtype="float32", quantization="wint8")
    model.load_weights()
    state = model.state_dict()
    fused = STACK.replace("gate_up", "up_gate")
    expanded = state[f"{fused}_weight"] * state[f"{fused}_weight_scale"][:, None]
    np.testing.assert_allclose(expanded, stored[STACK], atol=np.abs(stored[STACK]).max() / 250)
    np.testing.assert_array_equal(state[f"{fused}_bias"], stored[f"{STACK}_bias"])
    assert "model.layers.0.self_attn.attn.sinks" in state


def test_a_run_from_fp8_files_trains_the_text_model_and_exports_the_tower_unchanged(job):
    values = quantise(with_tokenizer(job / "base", "mistral3"), None)
    assert main("model.path=base", "optimizer.weight_decay=0.1") == 0
    shutil.rmtree("base")
    assert convert.main(["run/checkpoints/1", "converted", "--to", "hf"]) == 0
    for folder in ("run/hf", "converted"):
        exported = tiny.read_tensors(folder)
        assert exported.keys() == values.keys()
        for name, tensor in exported.items():
            assert np.array_equal(tensor, values[name]) != name.startswith("language_model."), name
        assert "quantization_config" not in read(f"{folder}/config.json")


def test_an_adapter_on_fused_projections_is_exported_and_read_back_under_their_names(job, capsys):
    base = f"model.path={with_tokenizer(job / 'base', 'phi3_longrope')}"
    assert main(base, "lora.rank=4") == 0
    targets = read("run/adapter/adapter_config.json")["target_modules"]
    assert targets == ["down_proj", "gate_up_proj", "o_proj", "qkv_proj"]
    assert_adapter_and_its_base_give("run/adapter", "run/hf")
    trainer = tiny.make_trainer(*SHORT, base, "lora.adapter=run", "run.dir=second")
    start = causal_logits(trainer.models.policy.model, trainer.state.policy.weights.whole, IDS)
    np.testing.assert_allclose(start, jaxrl.forward(*jaxrl.load("run/hf"), IDS), atol=1e-4)
    assert main(base, "lora={rank: 4, targets: q_proj}", "run.dir=third") == 1
    assert "qkv_proj" in capsys.readouterr().err


def test_a_bfloat16_run_exports_in_float32_what_was_stored_so(job):
    frozen = "model.layers.0.input_layernorm.weight"
    tiny.write_model(job / "base", torch_dtype="bfloat16")
    kept = tiny.noise_tensors({NORM: (32,), frozen: (32,)})
    rewrite("base", lambda old: {name: tensor.astype(jnp.bfloat16) for name, tensor in old.items()} | kept)
    assert convert.main(["base", "orbax", "--to", "orbax"]) == 0
    settings = "model={path: orbax, dtype: bfloat16, freeze: input_layernorm}", "optimizer.learning_rate=1e-5"
    assert main(*settings) == 0
    exported = tiny.read_tensors("run/hf")
    assert {name for name, tensor in exported.items() if tensor.dtype == np.float32} == kept.keys()
    np.testing.assert_array_equal(exported[frozen], kept[frozen])
    assert 0 < np.abs(exported[NORM] - kept[NORM]).max() < 2e-5
    assert json.loads((job / "run/hf/config.json").read_text())["torch_dtype"] == "bfloat16"
