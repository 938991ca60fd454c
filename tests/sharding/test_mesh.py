import json
import re

import pytest

from jaxrl import train
from jaxrl.errors import ConfigError
from jaxrl.sharding.mesh import MeshConfig, mesh_shape
from tests import tiny
from tests.weights.test_published import with_tokenizer

COMPARED = ("reward/mean", "completion/length", "grad_norm", "loss", "kl", "entropy")


def test_the_open_axis_takes_the_remaining_devices():
    assert mesh_shape(MeshConfig(data=2, tensor=2), 16) == (2, 4, 2, 1)
    with pytest.raises(ConfigError, match="needs 2 devices, but JAX sees 8"):
        mesh_shape(MeshConfig(fsdp=2), 8)


@pytest.mark.parametrize(
    ("mesh", "prompts", "weight_share", "batch_share"),
    [
        pytest.param("{data: 2, fsdp: 2, tensor: 2}", 4, 1 / 4, 1 / 4, id="2x2x2"),
        pytest.param(
            "{tensor: 4}", 3, 1 / 8, 1 / 2, id="tensor above the KV heads, uneven prompts", marks=pytest.mark.long
        ),
    ],
)
def test_eight_devices_split_the_arrays_and_agree_with_one(job, mesh, prompts, weight_share, batch_share):
    settings = ["algorithm.kl_coef=0.1", f"rollout.prompts={prompts}", "optimizer.learning_rate=1e-3"]
    result = tiny.python("-m", "tests.sharding.probe", *settings, f"mesh={mesh}", devices=8)
    assert result.returncode == 0, result.stderr
    assert "rematerialization" not in result.stderr, "XLA fell back to copying a whole array to every device"
    report, single = json.loads(result.stdout), tiny.make_trainer(*settings, "run.dir=single")
    for split in report["metrics"]:
        alone = single.step().metrics
        assert [split[key] for key in COMPARED] == pytest.approx([alone[key] for key in COMPARED], rel=1e-4, abs=1e-6)

    for tree, matrices in (("params", 15), ("reference", 15), ("optimizer", 30)):
        assert [share for path, share in report[tree].items() if path.endswith("weight")] == [weight_share] * matrices
    assert set(report["cache"].values()) == {1 / 8}
    assert report["packs"] == batch_share
    assert not {"f32[32,32]", "f32[64,32]", "f32[32,64]", "f32[16,32]"} & set(report["gathered"]), "weights gathered"

    # The checkpoint of eight devices goes on with one.
    assert train.main(["--config", "job.yaml", *settings, "run.steps=4"]) == 0
    assert tiny.read_metrics()[-1]["grad_norm"] == pytest.approx(single.step().metrics["grad_norm"], rel=1e-4)


@pytest.mark.long
def test_mask_replay_agrees_across_meshes_and_exchanges_no_whole_logits(job):
    model = tiny.write_model(job / "model", vocab_size=1000, tie_word_embeddings=False)
    settings = [
        f"model.path={model}",
        "rollout.top_k=6",
        "algorithm.kl_coef=0.1",
        "rewards=[tests.image_data:share_of_even_ids]",
    ]
    settings += ["optimizer={name: sgd, learning_rate: 0.05}"]
    result = tiny.python("-m", "tests.sharding.probe", *settings, "mesh={fsdp: 2, tensor: 2}", devices=4)
    assert result.returncode == 0, result.stderr
    assert "rematerialization" not in result.stderr
    for split, one in zip(
        json.loads(result.stdout)["metrics"], tiny.metrics_of(3, *settings, "run.dir=single"), strict=True
    ):
        assert one["grad_norm"] > 0
        assert [split[key] for key in COMPARED] == pytest.approx([one[key] for key in COMPARED], rel=1e-4, abs=1e-6)
    result = tiny.python("-m", "tests.sharding.exchanges", *settings[:2], "run.dir=other", devices=8)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)["tensor"]
    assert 0 < report["in_loops"] <= report["piece"] * 32


@pytest.mark.long
def test_qlora_ppo_with_minibatches_agrees_across_meshes_unless_each_shard_aggregates_alone(job):
    settings = ["lora={rank: 4, four_bit: true, dropout: 0.1}", "algorithm={name: ppo, minibatches: 2, kl_coef: 0.1}"]
    settings += ["optimizer.learning_rate=1e-3", "update.offload_optimizer=true", "run.steps=2"]
    command = "-m", "jaxrl.train", "--config", "job.yaml", *settings, "mesh={tensor: 2}"
    for extra in ([], ["algorithm.aggregation_scope=dp", "run.dir=dp"]):
        result = tiny.python(*command, *extra, devices=4)
        assert result.returncode == 0, result.stderr
    alone, keys = tiny.metrics_of(2, *settings, "run.dir=single")[1], (*COMPARED, "critic/loss", "critic/grad_norm")
    split, apart = tiny.read_metrics()[1], tiny.read_metrics("dp")[1]
    assert [split[key] for key in keys] == pytest.approx([alone[key] for key in keys], rel=1e-3, abs=1e-6)
    assert apart["grad_norm"] != pytest.approx(alone["grad_norm"], rel=1e-2)


@pytest.mark.long
@pytest.mark.parametrize("case", ["smollm3", "mistral3", "phi3_longrope", "olmo3"])
def test_fused_projections_and_norms_over_all_heads_agree_across_meshes(job, case):
    settings = [f"model.path={with_tokenizer(job / 'model', case)}", "algorithm.kl_coef=0.1"]
    # Adam would turn the rounding noise in a gradient near zero into a whole step.
    settings += ["optimizer={name: sgd, learning_rate: 0.05}"]
    result = tiny.python("-m", "tests.sharding.probe", *settings, "mesh={fsdp: 2, tensor: 2}", devices=4)
    assert result.returncode == 0, result.stderr
    assert "rematerialization" not in result.stderr
    report = json.loads(result.stdout)
    for split, one in zip(report["metrics"], tiny.metrics_of(3, *settings, "run.dir=single"), strict=True):
        assert [split[key] for key in COMPARED] == pytest.approx([one[key] for key in COMPARED], rel=1e-4, abs=1e-6)
    assert {share for path, share in report["params"].items() if path.endswith("weight")} == {1 / 4}
    assert not [gathered for gathered in report["gathered"] if re.fullmatch(r"f32\[\d+,48\]", gathered)]


@pytest.mark.long
@pytest.mark.parametrize(
    ("case", "mesh"),
    [
        ("qwen3_5_text", "{fsdp: 2, tensor: 2}"),
        ("qwen3_next", "{expert: 2, tensor: 2}"),
        ("gemma3_text", "{fsdp: 2, tensor: 2}"),
        ("gemma4_shared_keys", "{fsdp: 2, tensor: 2}"),
        ("gemma4_experts", "{expert: 2, tensor: 2}"),
        ("gpt_oss", "{expert: 2, tensor: 2}"),
    ],
)
def test_recurrent_states_reused_keys_and_sinks_agree_across_meshes(job, case, mesh):
    settings = [f"model.path={with_tokenizer(job / 'model', case)}", "algorithm.kl_coef=0.1"]
    settings += ["optimizer={name: sgd, learning_rate: 0.05}"]
    result = tiny.python("-m", "tests.sharding.probe", *settings, f"mesh={mesh}", devices=4)
    assert result.returncode == 0, result.stderr
    assert "rematerialization" not in result.stderr
    report = json.loads(result.stdout)
    for split, one in zip(report["metrics"], tiny.metrics_of(3, *settings, "run.dir=single"), strict=True):
        assert [split[key] for key in COMPARED] == pytest.approx([one[key] for key in COMPARED], rel=1e-4, abs=1e-6)
    assert all(share == 1 / 4 for path, share in report["cache"].items() if path.endswith("matrix"))


@pytest.mark.long
def test_meshes_with_1_2_and_4_along_expert_agree_and_decoding_gathers_no_weights(job):
    model = tiny.write_model(job / "model", **tiny.GLM)
    settings = [
        f"model.path={model}",
        "algorithm.kl_coef=0.1",
        "optimizer.learning_rate=1e-3",
        "rollout.routing_replay=true",
    ]
    alone = tiny.metrics_of(3, *settings)
    for number, (mesh, share) in enumerate(
        [("{expert: 2, tensor: 2}", 1 / 8), ("{expert: 4, fsdp: 1, data: 2}", 1 / 4)]
    ):
        result = tiny.python("-m", "tests.sharding.probe", *settings, f"mesh={mesh}", f"run.dir={number}", devices=8)
        assert result.returncode == 0, result.stderr
        assert "rematerialization" not in result.stderr
        report = json.loads(result.stdout)
        for split, one in zip(report["metrics"], alone, strict=True):
            assert [split[key] for key in COMPARED] == pytest.approx([one[key] for key in COMPARED], rel=1e-3, abs=1e-6)
        assert report["params"]["layer_1/mlp/experts/down/weight"] == share
        shapes = [re.findall(r"\d+", gathered)[1:] for gathered in report["gathered"]]
        assert shapes, "tokens are pooled"
        assert not [shape for shape in shapes if min(map(int, shape[-2:])) >= 8], "weights gathered"


def test_a_micro_batch_exchanges_no_gradient_unless_memory_is_short_and_never_whole_logits(job):
    model = tiny.write_model(job / "model", vocab_size=1000, tie_word_embeddings=False)
    result = tiny.python("-m", "tests.sharding.exchanges", f"model.path={model}", devices=8)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["data and fsdp"]["local_axes"] == ["data", "fsdp"]
    assert report["data and fsdp"]["largest"] == 1, "only the metrics"
    assert report["short of memory"]["local_axes"] == []
    assert report["short of memory"]["largest"] >= 1000 * 32
    assert report["short of memory"]["in_loops"] == 0
    assert 0 < report["tensor"]["in_loops"] <= report["tensor"]["piece"] * 32, (
        "hidden states at most, not 1,000 logits a token"
    )


def test_the_libraries_kernels_agree_with_the_plain_ones_on_a_mesh():
    result = tiny.python("-m", "tests.sharding.library_kernels", devices=8)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == pytest.approx({"splash": 0, "megablox": 0}, abs=1e-4)


def test_an_expert_axis_needs_experts(job, capsys):
    assert train.main(["--config", "job.yaml", "mesh.expert=2", "--dry-run"]) == 1
    assert "has no experts" in capsys.readouterr().err
