"""The vision families against what transformers gave, and through every form on disk."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxrl
from jaxrl import convert
from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import Row
from jaxrl.data.vision.processor import ImageProcessor
from jaxrl.errors import ConfigError, DataError, ModelError
from jaxrl.models.decoder import parameter_count
from jaxrl.models.families import describe
from jaxrl.weights.loader import lazy_params
from jaxrl.weights.saved_model import SavedModel
from tests import image_data, tiny
from tests.image_data import each_case

# Each differs little from another case.
SIMILAR = "qwen3_5_moe", "gemma4_bidirectional"
# Exports have the published names, which transformers does not give to a model that it made itself.
PUBLISHED_NAMES = {
    "gemma3": "vision_tower.vision_model.post_layernorm.weight",
    "qwen3_5_moe": "model.language_model.layers.0.mlp.experts.gate_up_proj",
}


def leaves(folder):
    return tiny.bits({path: leaf[:] for path, leaf in lazy_params(SavedModel.open(folder)).items()})


def save(folder, tensors):
    safetensors.numpy.save_file({k: np.asarray(v, order="C") for k, v in tensors.items()}, folder / "model.safetensors")


@each_case()
def test_logits_match_transformers(tmp_path, case):
    recorded = image_data.write_recorded(tmp_path, case)
    logits = jaxrl.forward(*jaxrl.load(tmp_path), *image_data.image_inputs(recorded).values())
    np.testing.assert_allclose(logits[:, -32:], recorded["images/logits"], atol=1e-4, rtol=0)


@each_case()
def test_both_spellings_of_the_config_describe_one_model(case):
    described = json.loads((image_data.RECORDED / f"{case}.json").read_text())
    assert describe(described["old"], "old") == describe(described["new"], "new")


@each_case([case for case in image_data.CASES if case not in image_data.GEMMA_CASES])
def test_ids_and_pixels_equal_those_of_the_full_processor(tmp_path, case):
    recorded = image_data.write_recorded(tmp_path, case)
    encoder = PromptEncoder(SavedModel.open(tmp_path), None)
    ids = {name: encoder.encode(Row(it, {}, name)) for name, it in image_data.conversations().items()}
    assert ids == {name: recorded[f"{name}/input_ids"][0].tolist() for name in ids}
    images, video = (
        np.concatenate([media_item.read() for media_item in it])
        for it in (ids["images"].media_items, ids["video"].media_items[1:])
    )
    np.testing.assert_array_equal(images, recorded["images/pixel_values"])
    # torchvision normalises in one step rather than two.
    np.testing.assert_allclose(video, recorded["video/pixel_values_videos"], atol=1e-6, rtol=0)


@each_case(long=[*SIMILAR, "gemma3"])
def test_greedy_decoding_of_a_mixed_batch_matches_generate_on_each_row_alone(tmp_path, case):
    recorded, rows = image_data.write_recorded(tmp_path, case), image_data.conversations(case)
    model = jaxrl.RolloutModel(tmp_path, dtype="float32")
    model.load_weights()
    completions = model.generate(list(rows.values()), temperature=0, max_new_tokens=12, ignore_eos=True)
    for name, completion in zip(rows, completions, strict=True):
        assert completion.token_ids == recorded[f"{name}/greedy"].tolist()
        np.testing.assert_allclose(completion.log_probs, recorded[f"{name}/log_probs"], atol=1e-4, rtol=0)


@each_case(long=SIMILAR)
def test_round_trips_change_no_bit(tmp_path, case):
    image_data.write_recorded(source := tmp_path / "source", case)
    for form in ("orbax", "fastdeploy", "hf"):
        assert convert.main([str(source), str(tmp_path / form), "--to", form]) == 0
        source = tmp_path / form
    assert leaves(source) == leaves(tmp_path / "source")
    exported = tiny.read_tensors(source)
    if case in PUBLISHED_NAMES:
        assert PUBLISHED_NAMES[case] in exported
    else:
        assert tiny.bits(exported) == tiny.bits(tiny.read_tensors(tmp_path / "source"))
    assert json.loads((source / "preprocessor_config.json").read_text()) == image_data.image_processor(case)


def test_experts_as_published_for_qwen3_vl_are_read_and_written_back_that_way(tmp_path):
    image_data.write_recorded(source := tmp_path / "source", "qwen3_vl_moe")
    expected = leaves(source)
    save(source, {k: v.swapaxes(1, 2) if ".experts." in k else v for k, v in tiny.read_tensors(source).items()})
    assert leaves(source) == expected
    convert.main([str(source), str(tmp_path / "orbax"), "--to", "orbax"])
    convert.main([str(tmp_path / "orbax"), str(tmp_path / "back"), "--to", "hf"])
    assert tiny.bits(tiny.read_tensors(tmp_path / "back")) == tiny.bits(tiny.read_tensors(source))


def test_ernies_tower_may_lie_beside_the_language_model(tmp_path):
    image_data.write_recorded(tmp_path, "ernie_vl")
    expected = leaves(tmp_path)
    save(tmp_path, {k.replace("model.vision_model", "vision_model"): v for k, v in tiny.read_tensors(tmp_path).items()})
    assert leaves(tmp_path) == expected


@pytest.mark.parametrize(
    ("case", "degree"), [*((it, 1) for it in image_data.CASES if it not in SIMILAR), ("ernie_vl", 2)]
)
def test_inference_tensors_follow_from_their_training_tensors(tmp_path, case, degree):
    image_data.write_recorded(tmp_path, case)
    model = jaxrl.RolloutModel(tmp_path, dtype="float32")
    model.load_weights()
    state, mapping, training = model.state_dict(), model.get_name_mappings_to_training(degree), {}
    assert state.keys() == mapping.keys()
    for name, source in mapping.items():
        training |= dict(zip(source, state[name], strict=True)) if isinstance(source, list) else {source: state[name]}
    fed = jaxrl.RolloutModel(tmp_path, dtype="float32")
    fed.load_weights(training, names="training", trainer_degree=degree)
    assert tiny.bits(fed.state_dict()) == tiny.bits(state)


@pytest.mark.parametrize(
    ("degree", "text", "image"), [(None, "0123", "4567"), (2, "0145", "2367"), (4, "0246", "1357")]
)
def test_ernie_numbers_its_experts_rank_by_rank(tmp_path, degree, text, image):
    image_data.write_recorded(tmp_path, "ernie_vl")
    mapping = jaxrl.RolloutModel(tmp_path).get_name_mappings_to_training(degree)
    for kind, numbers in (("text", text), ("image", image)):
        names = [f"ernie.layers.1.mlp.experts.{number}.up_gate_proj.weight" for number in numbers]
        assert mapping[f"ernie.layers.1.mlp.{kind}_fused_moe.experts.up_gate_proj_weight"] == names
    with pytest.raises(ConfigError, match="does not divide 4 experts"):
        jaxrl.RolloutModel(tmp_path).get_name_mappings_to_training(3)


@pytest.mark.parametrize(
    ("case", "name", "training", "shape"),
    [
        (
            "qwen2_5_vl",
            "model.layers.0.mlp.up_gate_proj.weight",
            "model.layers.0.mlp.gate_up_fused_proj.weight",
            (48, 112),
        ),
        ("qwen2_5_vl", "visual.blocks.0.mlp.gate_proj.weight", None, (32, 40)),
        ("qwen2_5_vl", "visual.patch_embed.proj.weight", None, (32, 3, 2, 4, 4)),
        ("qwen3_vl", "model.embed_tokens.embeddings.weight", "model.embed_tokens.weight", (112, 48)),
        ("qwen3_vl", "visual.pos_embed.weight", None, (25, 32)),
        ("qwen3_vl_moe", "model.layers.1.mlp.up_gate_proj.weight", None, (48, 112)),
        ("ernie_vl", "ernie.layers.1.mlp.image_fused_moe.gate.weight", "ernie.layers.1.mlp.gate.weight_1", (48, 4)),
        (
            "ernie_vl",
            "ernie.layers.1.mlp.gate_correction_bias",
            "ernie.layers.1.mlp.moe_statics.e_score_correction_bias",
            (2, 4),
        ),
        ("ernie_vl", "ernie.layers.1.mlp.shared_experts.down_proj.weight", None, (20, 48)),
        ("ernie_vl", "vision_model.patch_embed.proj.weight", None, (48, 32)),
        ("ernie_vl", "resampler_model.temporal_linear.0.weight", None, (256, 128)),
    ],
)
def test_fastdeploys_names_and_shapes(tmp_path, case, name, training, shape):
    image_data.write_recorded(tmp_path, case)
    model = jaxrl.RolloutModel(tmp_path)
    model.load_weights()
    assert (model.get_name_mappings_to_training()[name], model.state_dict()[name].shape) == (training or name, shape)


def test_int8_leaves_the_tower_alone(tmp_path):
    image_data.write_recorded(tmp_path, "ernie_vl")
    keys = jaxrl.RolloutModel(tmp_path, quantization="wint8").get_quantization_infer_keys()
    assert "ernie.layers.1.mlp.image_fused_moe.experts.down_proj_weight" in keys
    assert all(key.startswith("ernie.layers.") for key in keys)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("Qwen2.5-VL-3B-Instruct", 3_754_622_976),
        ("Qwen3-VL-2B-Instruct", 2_127_532_032),
        ("Qwen3-VL-30B-A3B-Instruct", 31_070_754_032),
        ("ERNIE-4.5-VL-28B-A3B-Base-PT", 29_399_290_880),
    ],
)
def test_published_configs_and_processors_load(tmp_path, name, count):
    file = tiny.published_config(name)
    image_data.write_processor(tmp_path, "qwen2_5_vl")
    (tmp_path / "config.json").write_bytes(file.read_bytes())
    saved = SavedModel.open(tmp_path, weights=False)
    assert parameter_count(saved.spec) == count
    if (processor := file.with_name(f"{name}.preprocessor.json")).exists():
        (tmp_path / "preprocessor_config.json").write_bytes(processor.read_bytes())
        areas = ImageProcessor.open(SavedModel.open(tmp_path, weights=False), "image").areas(1)
        assert areas in ((3136, 12845056), (65536, 16777216), (3136, 4816896))


@pytest.mark.parametrize(
    ("case", "change", "named"),
    [
        ("qwen2_5_vl", {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}, "mrope_section"),
        ("qwen2_5_vl", {"vision_config": {"hidden_act": "gelu"}}, "vision_config.hidden_act is 'gelu'"),
        ("qwen3_vl", {"vision_config": {"depth": 3}}, "deepstack_visual_indexes"),
        ("qwen3_vl", {"text_config": "big"}, "text_config"),
        ("ernie_vl", {"moe_num_experts": [4, 8]}, "same for text and images"),
        ("gemma3", {"mm_tokens_per_image": 16}, "mm_tokens_per_image is 16"),
        ("gemma3", {"vision_config": {"model_type": "clip_vision_model"}}, "vision_config.model_type"),
        ("gemma4_per_layer", {"vision_config": {"num_key_value_heads": 4}}, "num_key_value_heads"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(case, change, named):
    with pytest.raises(ModelError, match=named):
        describe(json.loads((image_data.RECORDED / f"{case}.json").read_text())["old"] | change, "config.json")


def test_forward_refuses_images_that_do_not_fit_their_ids(tmp_path):
    recorded = image_data.write_recorded(tmp_path, "qwen2_5_vl")
    model, params = jaxrl.load(tmp_path)
    ids, pixels, grids = (recorded[f"images/{key}"] for key in ("input_ids", "pixel_values", "image_grid_thw"))
    for inputs, named in [
        ((ids, pixels, None), "image_grid_thw should"),
        ((ids, pixels[:-1], grids), "pixel_values has shape"),
        ((ids[:, :20], pixels, grids), "image placeholders"),
        ((ids, pixels, grids[::-1]), "do not lie together"),
    ]:
        with pytest.raises(DataError, match=named):
            jaxrl.forward(model, params, *inputs)
    with pytest.raises(DataError, match="cannot be traced"):
        jax.jit(lambda ids: jaxrl.forward(model, params, ids, pixels, grids))(ids)
