"""What other libraries are handed. `tests/parity` has them load it."""

import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxrl
from jaxrl import convert, train
from tests import image_data, tiny

pytestmark = pytest.mark.usefixtures("job")
IDS = np.array([[1, 4, 7, 20, 9, 3, 5, 11]])
EMBED = "model.embed_tokens.weight"
SHORT = "run.steps=1", "algorithm.name=sft"


def main(*arguments):
    return train.main(["--config", "job.yaml", *SHORT, *arguments])


def read(file):
    return json.loads(Path(file).read_text())


def rewrite(folder, change):
    tensors = change({name: np.array(tensor) for name, tensor in tiny.read_tensors(folder).items()})
    safetensors.numpy.save_file(tensors, Path(folder, "model.safetensors"))


def double(folder):
    rewrite(folder, lambda old: {name: 2 * tensor for name, tensor in old.items()})


def in_bfloat16(folder):
    tiny.write_model(folder, torch_dtype="bfloat16")
    rewrite(folder, lambda old: {name: tensor.astype(jnp.bfloat16) for name, tensor in old.items()})
    return folder


def as_loaded(folder):
    """A loader rounds every tensor to the type that the config gives."""
    dtype = jnp.dtype(read(Path(folder, "config.json"))["torch_dtype"])
    return {name: tensor.astype(dtype) for name, tensor in tiny.read_tensors(folder).items()}


@pytest.mark.parametrize("settings", ["lora.rank=4", "model.freeze=embed"])
def test_a_converted_checkpoint_loads_as_its_runs_own_export(job, capsys, settings):
    assert main(f"model.path={in_bfloat16(job / 'base')}", settings, "optimizer.learning_rate=1e-5") == 0
    assert "--dtype float32" in capsys.readouterr().out
    assert convert.main(["run/checkpoints/1", "converted", "--to", "hf"]) == 0
    assert "--dtype float32" in capsys.readouterr().out
    assert tiny.bits(as_loaded("converted")) == tiny.bits(tiny.read_tensors("run/hf"))


def test_a_config_that_gives_a_narrower_type_than_its_matrices_is_corrected(job):
    tiny.write_model(job / "source", torch_dtype="bfloat16")
    rewrite(
        "source",
        lambda old: {name: tensor.astype(jnp.bfloat16) if "embed" in name else tensor for name, tensor in old.items()},
    )
    assert convert.main(["source", "converted", "--to", "hf"]) == 0
    assert read("converted/config.json")["torch_dtype"] == "float32"


def test_a_converted_checkpoint_stops_where_its_run_did():
    assert main("rollout.stop_ids=[9]") == 0
    assert convert.main(["run/checkpoints/1", "converted", "--to", "hf"]) == 0
    assert read("converted/generation_config.json")["eos_token_id"] == [tiny.EOS, tiny.END, 9]


@pytest.mark.parametrize("settings", ["lora.rank=4", "model.freeze=mlp"])
def test_trained_weights_are_not_put_on_a_base_that_has_changed(job, capsys, settings):
    assert main(f"model.path={tiny.write_model(job / 'base')}", settings) == 0
    shutil.copytree("base", "original")
    double("base")
    with pytest.raises(jaxrl.JaxrlError, match=r"its base .*base has changed"):
        jaxrl.load("run/checkpoints/1")
    assert convert.main(["run/checkpoints/1", "converted", "--to", "hf"]) == 1
    assert "has changed" in capsys.readouterr().err
    tiny.edit_json(job / "run/checkpoints/1/tuning.json", base="original")
    ours, exported = (jaxrl.forward(*jaxrl.load(path), IDS) for path in ("run/checkpoints/1", "run/hf"))
    np.testing.assert_array_equal(ours, exported)


def test_an_adapter_goes_on_another_model_but_not_on_its_own_base_once_changed(job, capsys):
    assert main(f"model.path={tiny.write_model(job / 'base')}", "lora.rank=4") == 0
    double("base")
    assert main("model.path=base", "lora.adapter=run", "run.dir=second") == 1
    assert "has changed since this adapter was trained" in capsys.readouterr().err
    assert main(f"model.path={shutil.copytree('base', 'other')}", "lora.adapter=run", "run.dir=second") == 0


def assert_adapter_and_its_base_give(adapter, merged):
    """Adds the factors to the base's own safetensors, as PEFT does."""
    config, factors = read(Path(adapter, "adapter_config.json")), tiny.read_tensors(adapter)
    base, want = tiny.read_tensors(config["base_model_name_or_path"]), tiny.read_tensors(merged)
    assert base.keys() == want.keys()
    for name, weight in base.items():
        a, b = (factors.get(f"base_model.model.{name[:-7]}.lora_{factor}.weight") for factor in "AB")
        learnt = 0 if a is None else config["lora_alpha"] / config["r"] * b @ a
        np.testing.assert_allclose(weight + learnt, want[name], atol=1e-6)


@pytest.mark.parametrize("start", ["first", "first/hf"])
def test_an_adapter_trained_from_a_run_has_a_base_that_outlasts_that_run(start):
    assert main("run.dir=first") == 0
    assert main(f"model.path={start}", "lora.rank=4") == 0
    trainer = jaxrl.Trainer(jaxrl.load_config("job.yaml", [*SHORT, f"model.path={start}", "lora.rank=4"]))
    trainer.save("saved")
    shutil.rmtree("first")
    assert_adapter_and_its_base_give("run/adapter", "run/hf")
    shutil.rmtree("run")
    assert_adapter_and_its_base_give("saved/adapter", "saved")


def test_a_qlora_adapter_names_the_rounded_base_that_it_was_trained_on():
    assert main("lora={rank: 4, four_bit: true}") == 0
    assert_adapter_and_its_base_give("run/adapter", "run/hf")


def test_an_adapter_names_an_ordinary_base_unless_that_changes_during_the_run(job):
    assert main(f"model.path={tiny.write_model(job / 'model')}", "lora.rank=4") == 0
    assert read("run/adapter/adapter_config.json")["base_model_name_or_path"] == str(job / "model")
    assert not (job / "run/base").exists()
    config = jaxrl.load_config("job.yaml", [*SHORT, "model.path=model", "lora.rank=4", "run.dir=second"])
    jaxrl.run_training(config, callbacks=lambda _: double("model"))
    assert_adapter_and_its_base_give("second/adapter", "second/hf")


@pytest.mark.parametrize(
    ("family", "declared", "written"),
    [
        (tiny.GLM, {"num_nextn_predict_layers": 1}, {"num_nextn_predict_layers": 0}),
        (tiny.GLM, {"num_mtp_layers": 1}, {"num_mtp_layers": 0}),
        (tiny.GLM, {}, {"num_nextn_predict_layers": 0}),
        (tiny.ERNIE_MOE, {"num_nextn_predict_layers": 1}, {"num_nextn_predict_layers": 0}),
    ],
)
def test_a_config_declares_a_draft_head_only_if_the_files_have_one(job, family, declared, written):
    tiny.write_model(job / "source", **family, **declared)
    if family is tiny.GLM:
        assert convert.main(["source", "whole", "--to", "hf"]) == 0
        assert read("whole/config.json") == read("source/config.json")
    rewrite(
        "source", lambda old: {name: tensor for name, tensor in old.items() if not name.startswith("model.layers.2.")}
    )
    assert convert.main(["source", "converted", "--to", "hf"]) == 0
    assert read("converted/config.json") == read("source/config.json") | written


def test_ernie_vl_in_baidus_form_keeps_its_names_and_the_code_that_its_config_names(job):
    image_data.write_recorded(source := job / "source", "ernie_vl")
    rewrite(
        source, lambda old: {name.replace("model.vision_model", "vision_model"): tensor for name, tensor in old.items()}
    )
    tiny.edit_json(source / "config.json", auto_map={"AutoModel": "modeling_ernie.Model"})
    code = {"modeling_ernie.py": "from .configuration_ernie import Config\n", "configuration_ernie.py": "raise Error\n"}
    for name, text in (code | {"my_script.py": ""}).items():
        (source / name).write_text(text)
    for folder, form in (("source", "orbax"), ("orbax", "fastdeploy"), ("fastdeploy", "hf")):
        assert convert.main([folder, form, "--to", form]) == 0
    assert tiny.bits(tiny.read_tensors("hf")) == tiny.bits(tiny.read_tensors(source))
    assert {file.name: file.read_text() for file in job.glob("hf/*.py")} == code
    # An Orbax model that does not say how its source was laid out goes by its `model_type`.
    (job / "orbax/jaxrl.json").write_text('{"format": 1, "kind": "model", "draft": false}')
    assert convert.main(["orbax", "again", "--to", "hf"]) == 0
    assert tiny.read_tensors("again").keys() == tiny.read_tensors(source).keys()


def test_a_memory_is_not_put_on_a_reasoner_that_has_changed(job):
    settings = [f"model.path={tiny.write_model(job / 'base')}", "data.train=train.jsonl", "run.dir=run"]
    assert train.main([*settings, "rollout.max_new_tokens=4", "memory.stages={weaver_sft: {run: {steps: 1}}}"]) == 0
    jaxrl.Memory("run")
    double("base")
    with pytest.raises(jaxrl.JaxrlError, match="base has changed since the memory"):
        jaxrl.Memory("run")
