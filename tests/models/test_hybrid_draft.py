"""The draft head of Qwen3.5 and Qwen3-Next, which transformers passes over when it loads them."""

import json

import numpy as np
import pytest

import jaxrl
from jaxrl import convert
from tests import tiny
from tests.recorded import record
from tests.weights.test_weights import rewrite, there_and_back

OWN = {"fc": (48, 96), "norm": (48,), "pre_fc_norm_embedding": (48,), "pre_fc_norm_hidden": (48,)}
FULL_LAYER = "model.layers.1."


def add_head(folder):
    """Adds a head, under the names that vLLM reads, whose layer has the shapes of the model's full one."""

    def with_head(old):
        layer = {name.replace(FULL_LAYER, "mtp.layers.0."): old[name].shape for name in old if FULL_LAYER in name}
        return old | tiny.noise_tensors(layer | {f"mtp.{name}.weight": shape for name, shape in OWN.items()}, "qwen3_5")

    return rewrite(folder, with_head)


@pytest.mark.parity
@pytest.mark.parametrize("case", ["qwen3_5_text", "qwen3_next"])
def test_it_computes_what_transformers_own_layer_does_between_its_norms(tmp_path, case):
    import torch

    ids = tiny.write_recorded(tmp_path, case)["ids"]
    head = {name.removeprefix("mtp."): tensor for name, tensor in add_head(tmp_path).items() if name.startswith("mtp.")}

    # A model of the head's one layer and its last norm.
    body = {f"model.{name}": tensor for name, tensor in head.items() if name.startswith(("layers.", "norm."))}
    tiny.write_recorded(tmp_path / "head", case)
    rewrite(tmp_path / "head", lambda old: {name: old[name] for name in old if ".layers." not in name} | body)
    tiny.edit_json(
        tmp_path / "head/config.json", num_hidden_layers=1, layer_types=["full_attention"], mlp_only_layers=[]
    )
    load = record.auto_class(record.CONFIGS[case]).from_pretrained
    model, one_layer = load(tmp_path), load(tmp_path / "head")

    def normed(hidden, name):
        weight = 1 + torch.tensor(head[f"{name}.weight"])
        return torch.nn.functional.rms_norm(hidden, (48,), weight, model.config.rms_norm_eps)

    with torch.no_grad():
        tokens = torch.tensor(ids)
        embeddings = normed(model.model.embed_tokens(tokens[:, 1:]), "pre_fc_norm_embedding")
        states = normed(model.model(tokens).last_hidden_state[:, :-1], "pre_fc_norm_hidden")
        merged = torch.cat([embeddings, states], dim=-1) @ torch.tensor(head["fc.weight"]).T
        want = one_layer(inputs_embeds=merged, use_cache=False).logits
    np.testing.assert_allclose(tiny.draft_logits(*jaxrl.load(tmp_path), ids), want, atol=1e-4, rtol=0)


def test_it_survives_a_round_trip_through_all_three_forms(tmp_path):
    tiny.write_recorded(tmp_path / "source", "qwen3_next")
    stored = add_head(tmp_path / "source")
    assert tiny.bits(there_and_back(tmp_path)) == tiny.bits(stored)
    assert "num_nextn_predict_layers" not in json.loads((tmp_path / "back/config.json").read_text())


@pytest.mark.parametrize("is_fused", [False, True], ids=["as in Qwen3.5", "as in Qwen3.6"])
def test_its_experts_are_exported_as_they_were_stored(tmp_path, is_fused):
    text = tiny.CONFIG | record.HYBRID | record.SHARED_EXPERT | {"model_type": "qwen3_5_moe_text"}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "num_position_embeddings": 4}
    config = {"model_type": "qwen3_5_moe", "architectures": None, "text_config": text | {"architectures": None}}
    tiny.write_model(tmp_path / "source", **config, vision_config=tower)

    def one_by_one(old):
        experts = "mtp.layers.0.mlp.experts."
        gate, up = np.split(old.pop(f"{experts}gate_up_proj"), 2, axis=1)
        stacks = {"gate": gate, "up": up, "down": old.pop(f"{experts}down_proj")}
        return old | {f"{experts}{e}.{part}_proj.weight": stacks[part][e].copy() for part in stacks for e in range(4)}

    stored = rewrite(tmp_path / "source", dict if is_fused else one_by_one)
    assert stored["model.language_model.layers.0.mlp.experts.gate_up_proj"].shape == (4, 40, 32)
    assert tiny.bits(there_and_back(tmp_path)) == tiny.bits(stored)

    rewrite(tmp_path / "source", lambda old: {name: old[name] for name in old if not name.startswith("mtp.")})
    assert convert.main([str(tmp_path / "source"), str(tmp_path / "headless"), "--to", "hf"]) == 0
    assert json.loads((tmp_path / "headless/config.json").read_text())["text_config"]["mtp_num_hidden_layers"] == 0
