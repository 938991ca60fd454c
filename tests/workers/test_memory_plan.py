import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks.planned import PlannedJob
from benchmarks.workloads import GROUP_SIZE, KL_COEF, QWEN3_1_7B, SMALL_QWEN3_5, WORKLOADS
from jaxrl import train
from jaxrl.config.loading import load_config
from jaxrl.errors import ConfigError
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.sharding.compilation import Program
from jaxrl.sharding.devices import GIB, Device, oom_hint
from jaxrl.sharding.mesh import MeshConfig, make_abstract_mesh, make_mesh
from tests import tiny

H100 = Device(int(0.9 * 79 * GIB), is_cpu=False)
CPU = Device(64 * GIB, is_cpu=True)
TIGHT = 41 * GIB


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plan_of(shape, prompt_tokens, device=H100, mesh=None, **sections):
    """From a `config.json` alone."""
    Path("config.json").write_text(json.dumps(shape))
    config = load_config(None, ["model.path=."], **sections)
    return PlannedJob.of(config, prompt_tokens, mesh or make_mesh(MeshConfig()), device)


def plan_for(name, device=H100, mesh=None, layers=None, **sections):
    workload = WORKLOADS[name]
    shape = workload.shape | {"tie_word_embeddings": True} | ({"num_hidden_layers": layers} if layers else {})
    rollout = {"prompts": workload.prompts, "group_size": GROUP_SIZE, "max_new_tokens": workload.new_tokens}
    return plan_of(
        shape, workload.prompt_tokens, device, mesh, rollout=rollout, algorithm={"kl_coef": KL_COEF}, **sections
    )


@pytest.mark.parametrize("name", ["uniform", "ragged", "long"])
def test_the_gpu_workloads_are_planned_within_one_card_with_a_slot_for_every_row(name):
    plan = plan_for(name).plan
    assert plan.peak < H100.memory
    assert plan.engine.slots == WORKLOADS[name].prompts * GROUP_SIZE
    assert len(plan.engine.buckets) <= 5


def test_less_memory_gives_smaller_sizes_and_then_remat():
    roomy, tight = plan_for("ragged").plan, plan_for("ragged", Device(TIGHT, is_cpu=False)).plan
    assert tight.peak < TIGHT
    assert tight.engine.pages < roomy.engine.pages
    assert (roomy.update.remat, tight.update.remat) == (False, True)


@pytest.mark.parametrize(
    ("platform", "kernel", "lora"),
    [
        ("cuda", "plain", {}),
        ("cuda", "cudnn", {}),
        ("tpu", "plain", {}),
        ("tpu", "splash", {}),
        ("cuda", "plain", {"rank": 8, "four_bit": True, "dropout": 0.1}),
    ],
)
def test_sampler_and_update_lower_for_accelerators(monkeypatch, platform, kernel, lora):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    # JAX asks the GPU for these while it traces.
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91300)
    monkeypatch.setattr(
        "jax._src.cudnn.fused_attention_stablehlo.is_cuda_compute_capability_equal", lambda it: it == "9.0"
    )
    # cuDNN's call lowers only for devices that are at hand.
    mesh = make_mesh(MeshConfig()) if kernel == "cudnn" else make_abstract_mesh(MeshConfig(data=2, tensor=2), 8)
    job = plan_for("long", mesh=mesh, layers=2, lora=lora, model={"attention": kernel})
    job = job.with_policy(sampling=SamplingParams(0.7, 50, 0.9, 0.01, 1.1, 2.0, 4))
    sampler = job.sampler
    by_size = sampler.decode, sampler.read, sampler.reorder, sampler.move
    for program in (sampler.empty, *(program for programs in by_size for program in programs.values())):
        program.lower(lowering_platforms=(platform,))
    for program in (sampler.prefill, job.runner.trace_outputs(job.plan.update.shapes[0]), job.updates[0]):
        text = program.lower(lowering_platforms=(platform,)).as_text()
        assert ("__cudnn$fmha" in text, "tpu_custom_call" in text) == (kernel == "cudnn", kernel == "splash")


def memory_of(traced):
    return Program("a test", traced).compiled().memory_analysis()


def update_memory(shape, row_tokens, remat):
    """Returns the compiled and the planned bytes that the update works in, for one row of this length."""
    rollout = {"prompts": 1, "group_size": 2, "max_new_tokens": row_tokens - 63}
    update = {"pack_tokens": row_tokens, "remat": remat}
    job = plan_of(shape, 64, CPU, model={"dtype": "float32"}, rollout=rollout, update=update)
    return memory_of(job.updates[0]).temp_size_in_bytes, job.plan.update.work_bytes


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_mixtures_lower_for_accelerators_with_speculation_int8_and_replay(monkeypatch, platform):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    mesh, rollout = (
        make_abstract_mesh(MeshConfig(expert=2, tensor=2), 8),
        {"quantization": "wint8", "routing_replay": True},
    )
    kernels = {"attention": "plain", "expert_kernel": "plain"}
    draft = {"tokens": 2, "loss_coef": 1}
    job = plan_of(tiny.CONFIG | tiny.GLM, 64, mesh=mesh, model=kernels, rollout=rollout, draft=draft)
    sampler = job.sampler
    for program in (sampler.prefill, *sampler.decode.values(), job.updates[0]):
        assert "reduce_scatter" in program.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    "family", [QWEN3_1_7B, pytest.param(SMALL_QWEN3_5, marks=pytest.mark.long)], ids=["attention", "hybrid"]
)
def test_the_updates_memory_grows_linearly_with_the_row_and_as_planned(family):
    shape = family | {"num_hidden_layers": 4, "vocab_size": 4096}
    (short, planned_short), (long, planned_long) = (update_memory(shape, tokens, False) for tokens in (4096, 16384))
    assert 2 < long / short <= 4.2
    assert 0.6 < short / planned_short < 1.1
    assert 0.6 < long / planned_long < 1.1
    assert update_memory(shape, 16384, True)[0] < 0.7 * long


TUNINGS = {}, {"rank": 16}, {"rank": 16, "four_bit": True}


def test_lora_holds_under_a_quarter_of_full_trainings_bytes_and_qlora_under_half_of_that():
    plans = (plan_for("uniform", lora=lora).plan.always for lora in TUNINGS)
    full, lora, qlora = (held["weights"] + held["frozen weights"] + held["optimiser"] for held in plans)
    assert full == pytest.approx(12 * 1_720_574_976)
    assert lora < full / 4
    assert qlora < lora / 2


@pytest.mark.parametrize("lora", ["{rank: 0}", "{rank: 4, four_bit: true}"])
def test_the_plan_counts_the_bytes_that_a_run_really_holds(job, lora):
    settings = "algorithm={name: ppo, kl_coef: 0.1}", "optimizer.ema_decay=0.9", "model.dtype=bfloat16"
    trainer = tiny.make_trainer(*settings, f"lora={lora}")
    arrays = {id(leaf): leaf for leaf in jax.tree.leaves(trainer.state)}
    assert sum(leaf.nbytes for leaf in arrays.values()) == sum(trainer.plan.always.values())


@pytest.mark.long
def test_compiled_programs_keep_the_savings_of_lora_and_qlora():
    """In float32, since on a CPU XLA widens every bfloat16 operand beforehand."""
    shape = QWEN3_1_7B | {"tie_word_embeddings": True, "num_hidden_layers": 6}

    def temporaries(lora):
        rollout = {"prompts": 1, "group_size": 4, "max_new_tokens": 49}
        job = plan_of(shape, 64, CPU, model={"dtype": "float32"}, lora=lora, rollout=rollout)
        plan, sampler = job.plan, job.sampler
        memories = list(map(memory_of, (sampler.prefill, sampler.decode[plan.engine.buckets[0]], job.updates[0])))
        assert memories[1].argument_size_in_bytes < sum(plan.always.values()) + 2 * plan.engine.cache_bytes
        return np.array([memory.temp_size_in_bytes for memory in memories])

    (full, lora, qlora), layer = map(temporaries, TUNINGS), 4 * 2048 * (3 * 6144 + 2 * 2048 + 2 * 1024)
    assert np.all(lora < full + layer / 20)
    assert lora[-1] < full[-1] / 4, "no gradient for what is frozen"
    assert np.all(qlora < lora + layer), "less than one layer is expanded at a time"


def test_dry_run_plans_a_mesh_that_is_not_at_hand_from_the_config_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_1_7B | {"tie_word_embeddings": True}))

    def plan(*arguments, status=0):
        assert train.main(["model.path=.", "--dry-run", *arguments]) == status
        printed = capsys.readouterr().out
        return float(re.search(r"always +weights +([\d.]+)", printed)[1]), printed

    whole, small_card = plan("--device-gib=16", status=1)
    split, large_cards = plan("mesh.fsdp=8", "--device-gib=80")
    assert whole == pytest.approx(4 * 1_720_574_976 / GIB, abs=0.01)
    assert split == pytest.approx(whole / 8, abs=0.01)
    assert "does not fit" in small_card
    assert "It fits" in large_cards
    assert plan("--devices=8", "--device-gib=80")[0] == split
    assert [file.name for file in tmp_path.iterdir()] == ["config.json"]


@pytest.mark.parametrize(
    ("settings", "advised"),
    [
        ("--device-gib=4", "update.offload_optimizer=true"),
        ("--device-gib=3 lora.rank=16 update.pack_tokens=500000", "update.pack_tokens=null"),
        ("--device-gib=1 --devices=8", "mesh.tensor"),
        ("--device-gib=0.25", "--devices"),
    ],
)
def test_a_job_that_does_not_fit_fails_and_fits_with_each_way_that_is_advised(capsys, settings, advised):
    Path("config.json").write_text(json.dumps(QWEN3_1_7B | {"num_hidden_layers": 4, "vocab_size": 4096}))
    command = ["model.path=.", "--dry-run", *settings.split()]
    assert train.main(command) == 1
    ways = re.findall("`(.*?)`", capsys.readouterr().err)
    assert any(advised in way for way in ways), ways
    for way in ways:
        assert train.main([*command, *way.split()]) == 0
        assert "It fits." in capsys.readouterr().out


@pytest.mark.parametrize("name", ["Qwen3-30B-A3B", "GLM-4.5-Air"])
@pytest.mark.long
def test_the_large_mixtures_lower_on_64_devices_without_allocating(name):
    shutil.copy(tiny.published_config(name), "config.json")
    settings = ["model.path=.", "mesh={fsdp: 4, tensor: 2, expert: 8}", "rollout={prompts: 64, max_new_tokens: 2048}"]
    result = tiny.python("-m", "tests.sharding.lower", *settings, *["draft.tokens=2"] * ("GLM" in name), devices=64)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["partitioned"] == [True, True]
    assert json.loads(result.stdout)["allocated"] < 2**20


def test_the_shipped_config_for_qwen3_30b_fits_its_32_cards(capsys):
    shutil.copy(tiny.published_config("Qwen3-30B-A3B"), "config.json")
    config = str(tiny.ROOT / "configs/qwen3-30b-a3b-dapo.yaml")
    assert train.main(["--config", config, "model.path=.", "--dry-run", "--device-gib=80"]) == 0
    assert re.search(r"2048 tokens long.*Plan for 32 accelerator.*It fits", capsys.readouterr().out, re.S)


def test_dry_run_checks_the_data_too(job, capsys):
    tiny.write_rows(job / "train.jsonl", [{"prompt": 7}])
    assert train.main(["--config", "job.yaml", "--dry-run"]) == 1
    assert "line 1" in capsys.readouterr().err


def test_dry_run_gives_the_sizes_that_training_takes_also_with_one_very_long_prompt(job, capsys):
    tiny.write_rows(job / "train.jsonl", [*tiny.ROWS, {"prompt": "a " * 100}])
    assert train.main(["--config", "job.yaml", "--dry-run"]) == 0
    assert f"update.pack_tokens={tiny.make_trainer().plan.update.tokens} " in capsys.readouterr().out


def test_running_out_of_memory_says_what_to_lower():
    with pytest.raises(ConfigError, match=r"while sampling: lower this"), oom_hint("sampling", "lower this"):
        jax.numpy.zeros((2**25, 2**25)).block_until_ready()
