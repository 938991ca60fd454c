"""What only Gemma's processors and files have."""

import json

import numpy as np
import pytest

import jaxrl
from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import Row
from jaxrl.data.sft import SFTEncoder
from jaxrl.data.vision.config import VisionConfig
from jaxrl.errors import ConfigError, DataError, ModelError
from jaxrl.models.decoder import parameter_count
from jaxrl.models.families import describe
from jaxrl.weights.config import LoraConfig
from jaxrl.weights.loader import lazy_params
from jaxrl.weights.peft import _target_modules
from jaxrl.weights.saved_model import SavedModel
from jaxrl.weights.trainable import choose_tuning
from tests import image_data, tiny
from tests.image_data import GEMMA_CASES, each_case
from tests.vision.test_families import leaves, save

IMAGE = image_data.noise_image(30, 20)
BOTH = GEMMA_CASES[:2]


def encoder_of(folder, case, chat_template=None, limit=None, **vision):
    image_data.write_recorded(folder, case)
    return PromptEncoder(SavedModel.open(folder), chat_template, vision=VisionConfig(**vision), limit=limit)


def as_processors_give(media_item, spec):
    """Returns Gemma 3's whole image, or Gemma 4's patches row by row with their channels last."""
    size, (_, rows, columns) = spec.patch_size, media_item.grid
    patches = media_item.read().reshape(rows, columns, spec.merge, spec.merge, 3, size, size)
    if spec.sizing == "square":
        return patches.transpose(4, 0, 2, 5, 1, 3, 6).reshape(3, rows * spec.token_side, -1)
    return patches.transpose(0, 2, 1, 3, 5, 6, 4).reshape(-1, spec.patch_values)


@each_case(BOTH)
def test_ids_and_pixels_equal_those_of_the_full_processor(tmp_path, case):
    recorded, saved = image_data.write_recorded(tmp_path, case), SavedModel.open(tmp_path)
    encoder = PromptEncoder(saved, None)
    ids = {name: encoder.encode(Row(it, {}, name)) for name, it in image_data.conversations(case).items()}
    assert ids == {name: recorded[f"{name}/input_ids"][0].tolist() for name in ids}
    for media_item, expected in zip(ids["images"].media_items, recorded["images/pixel_values"], strict=True):
        pixels = as_processors_give(media_item, saved.spec.vision)
        np.testing.assert_array_equal(pixels, expected[: len(pixels)])
        assert not expected[len(pixels) :].any()


@pytest.mark.parametrize("marker", ["<image>", "<|vision_start|>"])
def test_a_plain_text_gets_the_same_tokens_around_its_image(tmp_path, marker):
    encoder = encoder_of(tmp_path, "gemma3", chat_template=False)
    text = encoder.decode_raw(encoder.encode(Row(f"a{marker}b", {"image": IMAGE}, "")))
    assert text == f"a\n\n<|vision_start|>{'<|image_pad|>' * 9}<|vision_end|>\n\nb"


@each_case(BOTH)
def test_sft_has_the_ids_of_generation_and_learns_only_the_reply(tmp_path, case):
    encoder, row = encoder_of(tmp_path, case), Row("a<image>", {"image": IMAGE, "answer": "b"}, "")
    example = SFTEncoder(encoder, "answer", False)(row)
    assert example.context == encoder.encode(row)
    assert encoder.decode_raw(np.compress(example.is_target, example.rest)) == "b<|im_end|>"


def test_gemma4s_budget_follows_the_settings_and_the_room_in_a_prompt(tmp_path):
    def tokens(**settings):
        ids = encoder_of(tmp_path, BOTH[1], **settings).encode(Row("a", {"image": IMAGE}, ""))
        return ids.media_items[0].grid.tokens, len(ids)

    assert tokens() == tokens(limit=48) == (6 * 10, 82)
    assert tokens(max_pixels=24 * 6**2) == (4 * 6, 46)
    assert tokens(limit=46, min_pixels=1) == (4 * 6, 46)
    assert tokens(limit=45, min_pixels=1) == (3 * 5, 37)
    with pytest.raises(DataError, match="more than 220 patches long"):
        tokens(max_pixels=10**6)


@pytest.mark.parametrize(
    ("case", "row", "named"),
    [
        ("gemma3", Row("a", {"video": [IMAGE, IMAGE]}, "line 7"), "line 7 has a video"),
        ("gemma3", Row("a<|image_pad|>", {"image": IMAGE}, "line 7"), "line 7 has 1 image.* but 2 placeholder"),
        ("gemma4_per_layer", Row("a", {"video": [IMAGE, IMAGE]}, "line 7"), "line 7 has a video"),
        ("gemma4_per_layer", Row("a", {"audio": "a.wav"}, "line 7"), "line 7 has audio"),
        ("gemma4_per_layer", Row([{"role": "user", "content": [{"type": "audio"}]}], {}, "line 7"), "type 'audio'"),
    ],
)
def test_what_the_model_is_not_given_is_refused_by_name(tmp_path, case, row, named):
    with pytest.raises(DataError, match=named):
        encoder_of(tmp_path, case).encode(row)


def test_gemma3_has_one_size_of_image(tmp_path):
    with pytest.raises(ConfigError, match=r"vision\.max_pixels cannot apply.* 24 by 24"):
        encoder_of(tmp_path, "gemma3", max_pixels=100)
    for change, named in [({"do_pan_and_scan": True}, "do_pan_and_scan"), ({"size": None}, "a width of 24")]:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(image_data.GEMMA3_PROCESSOR | change))
        with pytest.raises(ModelError, match=named):
            PromptEncoder(SavedModel.open(tmp_path), None).encode(Row("a", {"image": IMAGE}, ""))


@each_case(BOTH)
def test_forward_refuses_images_in_another_form(tmp_path, case):
    ids, pixels, *places = image_data.image_inputs(image_data.write_recorded(tmp_path, case)).values()
    wrong = [(pixels, np.array([[1, 6, 6]])), (pixels[:, 1:], *places), *((pixels, it[..., ::-1]) for it in places)]
    model, params = jaxrl.load(tmp_path)
    for inputs in wrong:
        with pytest.raises(DataError, match=r"pixel_values|image_position_ids"):
            jaxrl.forward(model, params, ids, *inputs)


def test_keys_that_a_layer_takes_from_another_may_be_in_the_files(tmp_path):
    image_data.write_recorded(tmp_path, "gemma4_per_layer")
    expected, tensors = leaves(tmp_path), tiny.read_tensors(tmp_path)
    name = "model.language_model.layers.{}.self_attn.k_proj.weight"
    save(tmp_path, tensors | {name.format(2): tensors[name.format(0)]})
    assert leaves(tmp_path) == expected


def test_a_missing_bound_is_named(tmp_path):
    image_data.write_recorded(tmp_path, "gemma4_per_layer")
    name = "model.vision_tower.encoder.layers.0.mlp.up_proj.input_max"
    save(tmp_path, {key: tensor for key, tensor in tiny.read_tensors(tmp_path).items() if key != name})
    with pytest.raises(ModelError, match=f"1 missing, such as {name}"):
        lazy_params(SavedModel.open(tmp_path))


def test_an_adapter_for_the_decoder_does_not_name_the_towers_projections(tmp_path):
    image_data.write_recorded(tmp_path, "gemma4_bidirectional")
    saved = SavedModel.open(tmp_path)
    tuning = choose_tuning(saved, LoraConfig(rank=2, targets=["q_proj"]), ())
    expected = [f"model.language_model.layers.{index}.self_attn.q_proj" for index in range(2)]
    assert _target_modules(saved, tuning.adapted) == expected


@pytest.mark.parametrize(("name", "count"), [("gemma-4-E2B-it", 5_104_297_504), ("gemma-4-26B-A4B-it", 25_805_933_872)])
def test_published_configs_have_as_many_parameters_as_in_transformers(name, count):
    config = json.loads(tiny.published_config(name).read_text())
    family, spec = describe(config, name)
    assert parameter_count(spec) == count
    assert family.text_keys(config)["eos_token_id"] == [1, 106]
