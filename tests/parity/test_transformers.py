"""Live comparisons with transformers and TRL."""

import json

import numpy as np
import pytest
import safetensors.numpy

import jaxrl
from jaxrl import convert, generate, train
from jaxrl.data.config import DataConfig
from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.readers.sources import read_rows
from jaxrl.weights.saved_model import SavedModel
from tests import tiny
from tests.recorded import record
from tests.weights.test_published import in_mxfp4, quantise

pytestmark = pytest.mark.parity
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_whole(folder):
    from transformers import AutoConfig

    auto_class = record.auto_class(AutoConfig.from_pretrained(folder).to_dict())
    model, report = auto_class.from_pretrained(folder, dtype="float32", output_loading_info=True)
    # transformers passes over a draft head only at the depths of the published models.
    if model.config.model_type == "glm4_moe":
        report["unexpected_keys"] = [name for name in report["unexpected_keys"] if "layers.3." not in name]
    assert not any(report.values()), report
    return model


def logits_of(model, ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor(ids)).logits.numpy()


@pytest.mark.parametrize("case", record.CONFIGS)
def test_the_recordings_are_current_and_transformers_loads_our_export(tmp_path, case):
    recorded = tiny.write_recorded(tmp_path / "source", case)
    _, live = record.run_transformers(record.full_config(case))
    for name, array in live.items():
        np.testing.assert_allclose(recorded[name], array, atol=2e-5)
    assert convert.main([str(tmp_path / "source"), str(tmp_path / "export"), "--to", "hf"]) == 0
    np.testing.assert_allclose(logits_of(load_whole(tmp_path / "export"), live["ids"]), live["logits"], atol=2e-5)


@pytest.mark.parametrize(
    "case", ["qwen3_moe", "qwen3_moe_unnormalised", "ernie_moe_early", "ernie_moe", "glm_groups_draft"]
)
def test_gradients_match_transformers(tmp_path, case):
    import jax
    import torch

    ids, (_, theirs, draft) = (
        tiny.write_recorded(tmp_path, case)["ids"],
        record.build(record.SIZE | record.CONFIGS[case]),
    )
    probe = np.random.default_rng(0).normal(size=(2, 20, 128)).astype(np.float32) / 10
    total = (theirs(torch.tensor(ids)).logits * torch.tensor(probe)).sum()
    if draft:
        total += (record.draft_logits(theirs, draft, torch.tensor(ids)) * torch.tensor(probe[:, 1:])).sum()
    total.backward()
    model, params = jaxrl.load(tmp_path)

    def ours(params):
        drafted = (tiny.draft_logits(model, params, ids) * probe[:, 1:]).sum() if draft else 0
        return (jaxrl.forward(model, params, ids) * probe).sum() + drafted

    # Saved as a model under the names that they have in memory, their gradients are read into our tree.
    named = dict(theirs.named_parameters()) | {name: it for name, it in theirs.named_buffers() if "correction" in name}
    for name, tensor in draft.layers[0].state_dict(keep_vars=True).items() if draft else ():
        named["model.layers.3." + name.replace("mtp_block.", "").replace("post_norm", "shared_head.norm")] = tensor
    gradients = {
        name: np.zeros(it.shape, np.float32) if it.grad is None else it.grad.numpy() for name, it in named.items()
    }
    got = jax.grad(ours)(params)
    safetensors.numpy.save_file(gradients, tmp_path / "model.safetensors")
    assert np.abs(tiny.flat(got)).max() > 0.5
    np.testing.assert_allclose(tiny.flat(got), tiny.flat(jaxrl.load(tmp_path)[1]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("case", "block"), [("qwen3_moe", (4, 4)), ("mistral3", None)])
def test_transformers_expands_fp8_files_as_we_do_and_loads_their_export(tmp_path, case, block):
    recorded = tiny.write_recorded(tmp_path / "source", case)
    quantise(tmp_path / "source", block)
    ours = jaxrl.forward(*jaxrl.load(tmp_path / "source", dtype="float32"), recorded["ids"])
    assert convert.main([str(tmp_path / "source"), str(tmp_path / "export"), "--to", "hf"]) == 0
    assert np.abs(ours - recorded["logits"]).max() > 0.01
    for folder in ("source", "export"):
        np.testing.assert_allclose(logits_of(load_whole(tmp_path / folder), recorded["ids"]), ours, atol=1e-4, rtol=0)


def test_transformers_expands_mxfp4_files_as_we_do_and_loads_their_export(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    in_mxfp4(tmp_path / "source")
    stored = tiny.read_tensors(tmp_path / "source")
    assert convert.main([str(tmp_path / "source"), str(tmp_path / "export"), "--to", "hf"]) == 0
    exported = load_whole(tmp_path / "export")
    stacks = {name: weight for name, weight in exported.state_dict().items() if name.endswith("_proj")}
    assert len(stacks) == 4
    for name, weight in stacks.items():
        blocks, scales = (torch.tensor(stored[f"{name}_{part}"]) for part in ("blocks", "scales"))
        np.testing.assert_array_equal(weight, convert_moe_packed_tensors(blocks, scales).float())
    ids = [[5, 9, 77, 3, 21, 8, 100, 4]]
    ours = jaxrl.forward(*jaxrl.load(tmp_path / "source", dtype="float32"), ids)
    np.testing.assert_allclose(ours, logits_of(exported, ids), atol=1e-4, rtol=0)


def test_a_rollout_model_takes_a_pytorch_trainers_parameters(tmp_path):
    recorded = tiny.write_recorded(tmp_path, "qwen3_moe")
    theirs, ours = load_whole(tmp_path), jaxrl.RolloutModel(tmp_path, dtype="float32")
    ours.load_weights(theirs.named_parameters())
    greedy = ours.generate(recorded["prompts"], max_new_tokens=24, temperature=0)
    assert [completion.token_ids for completion in greedy] == recorded["greedy"].tolist()
    ours.load_weights(theirs.bfloat16().named_parameters())
    np.testing.assert_array_equal(ours.state_dict()["model.norm.weight"], theirs.model.norm.weight.float().detach())


def test_transformers_loads_a_trained_model_with_its_tokenizer(job):
    from transformers import AutoTokenizer

    assert train.main(["--config", "job.yaml"]) == 0
    messages = [{"role": "user", "content": "a b c"}]
    ids = AutoTokenizer.from_pretrained("run/hf").apply_chat_template([messages], add_generation_prompt=True)[
        "input_ids"
    ]
    model = load_whole("run/hf")
    assert model.generation_config.eos_token_id == [tiny.EOS, tiny.END]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    np.testing.assert_allclose(jaxrl.forward(*jaxrl.load("run"), ids), logits_of(model, ids), atol=1e-4)


def test_smollm2_gives_the_same_ids_logits_and_greedy_text(capsys):
    from transformers import AutoTokenizer

    model, tokenizer = load_whole(SMOLLM2), AutoTokenizer.from_pretrained(SMOLLM2)
    rows = read_rows(str(tiny.ROOT / "data/quickstart/test.jsonl"), "data.eval", DataConfig())
    encoder = PromptEncoder(SavedModel.open(SMOLLM2), None)
    ids = [encoder.encode(row) for row in rows]
    assert ids == tokenizer.apply_chat_template([row.prompt for row in rows], add_generation_prompt=True)["input_ids"]
    np.testing.assert_allclose(
        jaxrl.forward(*jaxrl.load(SMOLLM2), ids[:1]), logits_of(model, ids[:1]), atol=1e-3, rtol=0
    )

    question = "Why is the sky blue?"
    messages = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**inputs, max_new_tokens=48, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert generate.main([SMOLLM2, question, "--max-new-tokens", "48"]) == 0
    assert capsys.readouterr().out == tokenizer.decode(answer, skip_special_tokens=True) + "\n"


def test_smollm2_survives_a_round_trip_bit_for_bit(tmp_path):
    assert convert.main([SMOLLM2, str(tmp_path / "orbax"), "--to", "orbax"]) == 0
    assert convert.main([str(tmp_path / "orbax"), str(tmp_path / "back"), "--to", "hf"]) == 0
    source = SavedModel.open(SMOLLM2)
    assert tiny.bits(tiny.read_tensors(tmp_path / "back")) == tiny.bits(tiny.read_tensors(source.folder))
    assert json.loads((tmp_path / "back/config.json").read_text()) == source.config
