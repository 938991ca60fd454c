"""The vision families, live against transformers and PEFT. Their processors' outputs are the recorded ones."""

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import convert, train
from jaxrl.weights.saved_model import SavedModel
from tests import image_data, tiny
from tests.weights.test_exports import rewrite

pytestmark = pytest.mark.parity
KEYS = "input_ids", "pixel_values", "image_grid_thw"


def load_whole(folder):
    from transformers import AutoModelForImageTextToText

    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def their_logits(model, recorded, case):
    import torch

    inputs = {key: torch.tensor(recorded[f"images/{key}"]) for key in KEYS}
    inputs["mm_token_type_ids"] = (inputs["input_ids"] == 4).int()
    if case == "ernie_vl":
        inputs["moe_mm_token_type_ids"] = torch.isin(inputs["input_ids"], torch.tensor([2, 3, 4])).int()
    return model(**inputs).logits


@pytest.mark.parametrize("case", image_data.CASES)
def test_gradients_match_and_tensors_are_read_as_transformers_holds_them(tmp_path, case):
    recorded = image_data.write_recorded(tmp_path, case, "new")
    theirs, (model, params) = load_whole(tmp_path), jaxrl.load(tmp_path)
    by_file, by_memory = jaxrl.RolloutModel(tmp_path), jaxrl.RolloutModel(tmp_path)
    by_file.load_weights()
    by_memory.load_weights(theirs.state_dict())
    assert tiny.bits(by_memory.state_dict()) == tiny.bits(by_file.state_dict())

    their_logits(theirs, recorded, case).square().mean().backward()
    inputs = [recorded[f"images/{key}"] for key in KEYS]
    grads = jax.jit(jax.grad(lambda params: (jaxrl.forward(model, params, *inputs) ** 2).mean()))(params)
    by_file.load_weights(tiny.by_tensor_name(SavedModel.open(tmp_path), grads))
    by_memory.load_weights({name: 0 * it if it.grad is None else it.grad for name, it in theirs.named_parameters()})
    for name, expected in by_memory.state_dict().items():
        np.testing.assert_allclose(by_file.state_dict()[name], expected, atol=1e-4, rtol=0, err_msg=name)


@pytest.mark.parametrize("case", ["qwen2_5_vl", "ernie_vl"])
def test_peft_loads_our_adapter_with_the_towers_and_transformers_our_merged_model(tmp_path, monkeypatch, case):
    from peft import PeftModel

    monkeypatch.chdir(tmp_path)
    recorded = image_data.write_recorded(tmp_path / "model", case, "new")
    settings = [
        "model.path=model",
        f"data.train={image_data.write_rows(tmp_path)}",
        "algorithm.name=sft",
        "lora.rank=2",
    ]
    settings.append("model.dtype=float32")
    assert (
        train.main([*settings, "vision.train=true", "optimizer.learning_rate=0.003", "run={dir: run, steps: 2}"]) == 0
    )
    ours = jaxrl.forward(*jaxrl.load("run"), *(recorded[f"images/{key}"] for key in KEYS))
    assert np.abs(ours[:, -32:] - recorded["images/logits"]).max() > 0.05
    adapted = PeftModel.from_pretrained(load_whole("model"), "run/adapter")
    for model in (adapted, load_whole("run/hf")):
        np.testing.assert_allclose(their_logits(model, recorded, case).detach(), ours, atol=1e-4, rtol=0)


def test_transformers_loads_ernie_vl_with_its_tower_where_baidu_has_it(tmp_path):
    recorded = image_data.write_recorded(source := tmp_path / "source", "ernie_vl", "new")
    rewrite(source, lambda old: {name.replace("model.vision_model", "vision_model"): it for name, it in old.items()})
    assert convert.main([str(source), str(tmp_path / "export"), "--to", "hf"]) == 0
    logits = their_logits(load_whole(tmp_path / "export"), recorded, "ernie_vl").detach()
    np.testing.assert_allclose(logits[:, -32:], recorded["images/logits"], atol=1e-4, rtol=0)
