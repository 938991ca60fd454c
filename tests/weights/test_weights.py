import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxrl
from benchmarks.workloads import write_weights
from jaxrl import convert
from jaxrl.errors import FolderError, ModelError
from jaxrl.weights import tensor_files
from jaxrl.weights.atomic import staged
from tests import tiny

EMBED, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def rewrite(folder, change):
    tensors = change({name: np.array(tensor) for name, tensor in tiny.read_tensors(folder).items()})
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return tensors


def there_and_back(folder):
    for source, target, form in (
        ("source", "orbax", "orbax"),
        ("orbax", "paddle", "fastdeploy"),
        ("paddle", "back", "hf"),
    ):
        assert convert.main([str(folder / source), str(folder / target), "--to", form]) == 0
    return tiny.read_tensors(folder / "back")


@pytest.mark.parametrize("case", tiny.CASES)
def test_a_round_trip_through_all_three_forms_changes_no_bit(tmp_path, case):
    tiny.write_recorded(tmp_path / "source", case)
    dtypes = [np.float32, jnp.bfloat16, np.float16]
    # Tensors that are fused with each other have one type.
    mixed = rewrite(
        tmp_path / "source", lambda old: {name: old[name].astype(dtypes[name.count(".") % 3]) for name in old}
    )
    assert tiny.bits(there_and_back(tmp_path)) == tiny.bits(mixed)


def test_an_orbax_folder_loads_and_the_other_files_travel(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "source")
    there_and_back(tmp_path)
    logits = [jaxrl.forward(*jaxrl.load(tmp_path / name), [[7, 8, 9]]) for name in ("source", "orbax", "paddle")]
    np.testing.assert_array_equal(logits[:2], logits[1:])
    assert {file.name for file in (tmp_path / "back").iterdir()} == {file.name for file in tiny_model.iterdir()}
    assert json.loads((tmp_path / "back/config.json").read_text()) == tiny.CONFIG


@pytest.mark.parametrize("case", ["qwen3_moe", "ernie_moe", "glm_groups_draft"])
def test_experts_are_read_as_transformers_holds_them_in_memory_too(tmp_path, case):
    def fused(old):
        for start in {name.partition("experts.0.")[0] for name in old if ".experts.0." in name}:
            gate, up, down = (
                np.stack([old.pop(f"{start}experts.{e}.{part}_proj.weight") for e in range(8)])
                for part in ("gate", "up", "down")
            )
            old |= {
                f"{start}experts.gate_up_proj": np.concatenate([gate, up], axis=1),
                f"{start}experts.down_proj": down,
            }
        return {name.replace("mlp.moe_statics", "mlp.gate.moe_statics"): tensor for name, tensor in old.items()}

    tiny.write_recorded(tmp_path, case)
    want = tiny.flat(jaxrl.load(tmp_path)[1])
    rewrite(tmp_path, fused)
    np.testing.assert_array_equal(tiny.flat(jaxrl.load(tmp_path)[1]), want)


def test_ernies_own_draft_head_is_left_out_with_a_warning(tmp_path, capsys):
    tiny.write_recorded(tmp_path / "source", "ernie_moe")
    rewrite(tmp_path / "source", lambda old: old | {"model.mtp_emb_norm.0.weight": old["model.norm.weight"]})
    assert "model.mtp_emb_norm.0.weight" not in there_and_back(tmp_path)
    assert "warning: Leaving out 1 tensors" in capsys.readouterr().err


def test_weights_split_over_files_are_written_and_read(tmp_path):
    recorded = tiny.write_recorded(tmp_path, "llama_biases")
    _, params = jaxrl.load(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    write_weights(tmp_path, params, file_bytes=60_000)
    files = sorted(tmp_path.glob("*.safetensors"))
    assert len(files) > 2
    np.testing.assert_allclose(jaxrl.forward(*jaxrl.load(tmp_path), recorded["ids"]), recorded["logits"], atol=1e-4)
    files[1].unlink()
    with pytest.raises(ModelError, match=files[1].name):
        jaxrl.load(tmp_path)


@pytest.mark.parametrize("keep_embedding", [True, False])
def test_a_tied_matrix_is_one_parameter_under_whichever_names(tmp_path, keep_embedding):
    recorded = tiny.write_recorded(tmp_path, "llama_tied_llama3")
    rewrite(tmp_path, lambda old: {HEAD: old[EMBED]} | {k: v for k, v in old.items() if k != EMBED or keep_embedding})
    model, params = jaxrl.load(tmp_path)
    assert "head" not in params
    np.testing.assert_allclose(jaxrl.forward(model, params, recorded["ids"]), recorded["logits"], atol=1e-4)


def test_a_head_of_its_own_is_kept_and_the_config_says_so(tmp_path):
    tiny.write_recorded(tmp_path / "source", "llama_biases")
    tiny.edit_json(tmp_path / "source/config.json", tie_word_embeddings=True)
    assert tiny.bits(there_and_back(tmp_path)) == tiny.bits(tiny.read_tensors(tmp_path / "source"))
    assert json.loads((tmp_path / "back/config.json").read_text())["tie_word_embeddings"] is False


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda old: {name: old[name] for name in old if name != HEAD}, f"1 missing, such as {HEAD}"),
        (lambda old: old | {"score.weight": old[HEAD]}, "1 unexpected, such as score.weight"),
        (lambda old: old | {HEAD: old[HEAD][:5]}, rf"{HEAD} has shape \(5, 48\)"),
        (lambda old: old | {HEAD: old[HEAD].astype(np.int8)}, f"{HEAD} is I8"),
    ],
)
def test_weights_that_do_not_match_the_config_are_named(tmp_path, change, message):
    tiny.write_recorded(tmp_path, "llama_biases")
    rewrite(tmp_path, change)
    with pytest.raises(ModelError, match=message):
        jaxrl.load(tmp_path)


def test_damaged_files_are_named(tmp_path):
    tiny.write_recorded(tmp_path, "llama_biases")
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ModelError, match=r"model\.safetensors is missing or damaged"):
        jaxrl.load(tmp_path)
    weights.unlink()
    (tmp_path / tensor_files.INDEX_FILE).write_text(json.dumps({"weight_map": {HEAD: "../elsewhere.safetensors"}}))
    with pytest.raises(ModelError, match="only files beside it"):
        jaxrl.load(tmp_path)
    (tmp_path / "config.json").write_text('{\n"a": 1,\n}')
    with pytest.raises(ModelError, match=r"config\.json, line [23]"):
        jaxrl.load(tmp_path)


def test_convert_overwrites_nothing(tiny_model, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    assert convert.main([str(tiny_model), str(tmp_path), "--to", "hf"]) == 1
    assert "not empty" in capsys.readouterr().err
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_a_write_that_fails_leaves_the_old_folder_and_no_trace(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/old").touch()
    with pytest.raises(FolderError, match="Cannot write"), staged(tmp_path / "model", replace=True) as scratch:
        (scratch / "no such folder/file").touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["model", "old"]


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "jaxrl.json").write_text('{"format": 2, "kind": "model"}')
    with pytest.raises(FolderError, match=r"format 2.*Upgrade"):
        jaxrl.load(tmp_path)


def test_a_fastdeploy_folder_without_router_types_is_reported_as_damaged(tiny_model, tmp_path):
    assert convert.main([str(tiny_model), str(tmp_path / "model"), "--to", "fastdeploy"]) == 0
    marker_file = tmp_path / "model/jaxrl.json"
    marker = json.loads(marker_file.read_text())
    del marker["router_types"]
    marker_file.write_text(json.dumps(marker))
    with pytest.raises(FolderError, match="damaged: it gives no router_types"):
        jaxrl.load(tmp_path / "model")
