"""The vision families, live against transformers and PEFT. Their processors' outputs are the recorded ones."""

import dataclasses
import importlib.resources
import itertools

import jax
import numpy as np
import pytest
from transformers import AutoTokenizer

import jaxrl
from jaxrl import convert, train
from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import Row
from jaxrl.data.vision.processor import ImageProcessor
from jaxrl.models.trainable import by_path, from_paths, is_buffer
from jaxrl.weights.saved_model import SavedModel
from tests import image_data, tiny
from tests.weights.test_exports import rewrite

pytestmark = pytest.mark.parity
NEWER = ["qwen3_5", "qwen3_5_moe", *image_data.GEMMA_CASES]
# The second puts line breaks around an image.
GEMMA4_TEMPLATES = "gemma4", "gemma4_v2"


def load_whole(folder):
    from transformers import AutoModelForImageTextToText

    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def their_logits(model, recorded, case):
    import torch

    inputs = {key: torch.tensor(value) for key, value in image_data.image_inputs(recorded).items()}
    inputs["token_type_ids" if case == "gemma3" else "mm_token_type_ids"] = (inputs["input_ids"] == 4).int()
    if case == "ernie_vl":
        inputs["moe_mm_token_type_ids"] = torch.isin(inputs["input_ids"], torch.tensor([2, 3, 4])).int()
    return model(**inputs).logits


@image_data.each_case()
def test_tensors_are_read_as_transformers_holds_them(tmp_path, case):
    image_data.write_recorded(tmp_path, case, "new")
    by_file, by_memory = jaxrl.RolloutModel(tmp_path), jaxrl.RolloutModel(tmp_path)
    by_file.load_weights()
    by_memory.load_weights(load_whole(tmp_path).state_dict())
    assert tiny.bits(by_memory.state_dict()) == tiny.bits(by_file.state_dict())


@image_data.each_case([*(case for case in image_data.CASES if case not in NEWER), "gemma4_per_layer"])
def test_gradients_match(tmp_path, case):
    recorded = image_data.write_recorded(tmp_path, case, "new")
    theirs, (model, params) = load_whole(tmp_path), jaxrl.load(tmp_path)
    by_file, by_memory = jaxrl.RolloutModel(tmp_path), jaxrl.RolloutModel(tmp_path)
    for module in theirs.modules():
        # PyTorch gives the padding token's embedding no gradient, and here that token begins a turn.
        module.padding_idx = None
    their_logits(theirs, recorded, case).square().mean().backward()
    inputs = image_data.image_inputs(recorded).values()
    grads = jax.jit(jax.grad(lambda params: (jaxrl.forward(model, params, *inputs) ** 2).mean()))(params)
    grads = from_paths({path: leaf * (not is_buffer(path)) for path, leaf in by_path(grads).items()})
    by_file.load_weights(tiny.by_tensor_name(SavedModel.open(tmp_path), grads))
    stored = theirs.state_dict(keep_vars=True)
    by_memory.load_weights({name: 0 * it if it.grad is None else it.grad for name, it in stored.items()})
    for name, expected in by_memory.state_dict().items():
        np.testing.assert_allclose(by_file.state_dict()[name], expected, atol=1e-4, rtol=0, err_msg=name)


@image_data.each_case(["qwen2_5_vl", "ernie_vl", "gemma4_bidirectional"])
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
    ours = jaxrl.forward(*jaxrl.load("run"), *image_data.image_inputs(recorded).values())
    assert np.abs(ours[:, -32:] - recorded["images/logits"]).max() > 0.05
    adapted = PeftModel.from_pretrained(load_whole("model"), "run/adapter")
    for model in (adapted, load_whole("run/hf")):
        np.testing.assert_allclose(their_logits(model, recorded, case).detach(), ours, atol=1e-4, rtol=0)


@image_data.each_case(NEWER)
def test_transformers_loads_an_export_whole(tmp_path, case):
    recorded = image_data.write_recorded(source := tmp_path / "source", case, "new")
    assert convert.main([str(source), str(tmp_path / "export"), "--to", "hf"]) == 0
    logits = their_logits(load_whole(tmp_path / "export"), recorded, case).detach()
    np.testing.assert_allclose(logits[:, -32:], recorded["images/logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("budget", [70, 280, 1120])
def test_gemma4_gives_every_shape_of_image_the_size_that_transformers_does(tmp_path, budget):
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

    image_data.write_recorded(tmp_path, "gemma4_bidirectional")
    processor = ImageProcessor.open(SavedModel.open(tmp_path), "image")
    spec = dataclasses.replace(processor.spec, patch_size=16, axis_positions=10_240)
    processor = dataclasses.replace(processor, spec=spec)
    for height, width in itertools.product([1, 7, 48, 100, 199, 480, 640, 672, 960, 1080, 4032], repeat=2):
        rows, columns = processor.grid_size(height, width, 0, budget * 48**2)
        assert (48 * rows, 48 * columns) == get_aspect_ratio_preserving_size(height, width, 16, 9 * budget, 3)


@pytest.mark.parametrize(
    ("case", "name"), [("gemma3", "gemma3"), *(("gemma4_per_layer", it) for it in GEMMA4_TEMPLATES)]
)
def test_a_published_template_gets_what_its_processor_adds_to_an_image(tmp_path, case, name):
    image_data.write_recorded(tmp_path, case)
    template = (importlib.resources.files("trl") / f"chat_templates/{name}.jinja").read_text()
    template = template.replace("<start_of_image>", "<|vision_start|>").replace("<|image|>", "<|image_pad|>")
    (tmp_path / "chat_template.jinja").write_text(template)
    messages, tokenizer = image_data.conversations()["images"], AutoTokenizer.from_pretrained(tmp_path)
    ids = PromptEncoder(SavedModel.open(tmp_path), None).encode(Row(messages, {}, ""))
    written, margin = ("<|vision_start|>", "\n\n") if case == "gemma3" else ("<|image_pad|>", "")
    text, *pieces = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False).split(written)
    for item, piece in zip(ids.media_items, pieces, strict=True):
        text += f"{margin}<|vision_start|>{'<|image_pad|>' * item.grid.tokens}<|vision_end|>{margin}{piece}"
    assert ids == tokenizer(text, add_special_tokens=False)["input_ids"]


def test_transformers_loads_ernie_vl_with_its_tower_where_baidu_has_it(tmp_path):
    recorded = image_data.write_recorded(source := tmp_path / "source", "ernie_vl", "new")
    rewrite(source, lambda old: {name.replace("model.vision_model", "vision_model"): it for name, it in old.items()})
    assert convert.main([str(source), str(tmp_path / "export"), "--to", "hf"]) == 0
    logits = their_logits(load_whole(tmp_path / "export"), recorded, "ernie_vl").detach()
    np.testing.assert_allclose(logits[:, -32:], recorded["images/logits"], atol=1e-4, rtol=0)
