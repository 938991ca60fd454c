"""Jobs of two real processes on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxrl import train
from jaxrl.data.prompts import LENGTH_SAMPLE_ROWS
from jaxrl.data.rows import CHECKED_ROWS, sample_evenly
from jaxrl.memgen.saved import SavedMemory
from tests import image_data, tiny
from tests.algorithms.test_carry_over import CARRIED, EPISODES
from tests.algorithms.test_preference import PAIRS
from tests.envs.test_training import ECHO

pytestmark = pytest.mark.usefixtures("job")
# Several commands in one process, which saves each of them the imports. It ends with the first that fails.
COMMANDS = """
import json, sys
from jaxrl.__main__ import main
sys.exit(next(filter(None, (main([*command, *sys.argv[2:]]) for command in json.loads(sys.argv[1]))), 0))
"""
# Only the second host has a callback, as when a script draws or logs on one of them.
CALLBACK = """
import sys, jaxrl
config = jaxrl.load_config("job.yaml", sys.argv[2:])
print(jaxrl.run_training(config, callbacks=[lambda line: line["step"] == 2] if config.hosts.index else []).name)
"""
TOKENISING = """
import json, sys, jaxrl
from jaxrl.data.sft import SFTExample
from jaxrl.data.prompts import TokenLimit, PromptStream
from jaxrl.data.datasets import DataSets
from jaxrl.sharding.distributed import joined
config, encoded = jaxrl.load_config("job.yaml", sys.argv[2:]), []
def encode(row):
    encoded.append(row.place)
    return SFTExample([1], list(row.prompt.encode()), [True] * len(row.prompt))
with joined(config.hosts):
    stream = PromptStream(DataSets(config.data, 0).train, encode, TokenLimit(16), seed=0)
    encoded.clear()
    prompts, position = stream.take(1, 5)
print(json.dumps({"taken": [list(map(repr, prompts.ids)), prompts.dropped, position], "encoded": encoded}))
"""
REWARD = f"rewards=[{__name__}:reward]"
# Adam would blow rounding up to a whole step wherever a gradient is nearly 0.
SMOOTH = "optimizer={name: sgd, learning_rate: 0.1, options: {momentum: 0.9}}"


def reward(completions, id, trainer_state):
    """Notes what it scores, and on host 1 at step 3 does what the file `fault` says."""
    with Path(f"scored-{jax.process_index()}").open("a") as file:
        file.write(json.dumps(id) + "\n")
    if (jax.process_index(), trainer_state.global_step) == (1, 2) and Path("fault").exists():
        for name in Path("fault").read_text().split(", "):
            os.kill(os.getpid(), getattr(signal, name))
    return tiny.share_of_vowels(completions)


def command(*overrides, name="train"):
    return [name, "--config", "job.yaml", *overrides]


def on_one_host(*commands):
    result = tiny.python("-c", COMMANDS, json.dumps(commands), devices=4)
    assert result.returncode == 0, result.stderr


def on_two_hosts(*commands, folders=(".", "."), own=((), ()), devices=2, slurm=False, wait_for=2, script=COMMANDS):
    """Returns each one's exit status and output."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    env = os.environ | {"PYTHONPATH": str(tiny.ROOT), "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    env |= {"JAX_COORDINATOR_BIND_ADDRESS": coordinator}
    outputs, processes = [Path(f"host-{index}.log").resolve() for index in range(2)], []
    try:
        for index, output in enumerate(outputs):
            told = [f"hosts={{coordinator: '{coordinator}', count: 2, index: {index}}}"]
            if slurm:
                told, tasks = [], dict.fromkeys(("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS"), "2")
                env |= tasks | {"SLURM_PROCID": str(index), "SLURM_LOCALID": "0", "SLURM_STEP_NODELIST": "127.0.0.1"}
                env |= {"SLURM_JOB_ID": "1", "JAX_COORDINATOR_PORT": coordinator.partition(":")[2]}
            with output.open("w") as file:
                line = [sys.executable, "-c", script, json.dumps(commands), *told, *own[index]]
                processes.append(subprocess.Popen(line, cwd=folders[index], env=env, stdout=file, stderr=file))
        return [process.wait(timeout=600) for process in processes[:wait_for]], [
            output.read_text() for output in outputs
        ]
    finally:
        for process in processes:
            process.kill()


def assert_close_runs(run, other):
    lines, wanted = (tiny.read_metrics(it, timings=False) for it in (run, other))
    assert [line.pop("stage", None) for line in lines] == [line.pop("stage", None) for line in wanted]
    assert lines == [pytest.approx(line, abs=1e-5, rel=1e-5) for line in wanted]
    memories = [SavedMemory.find(it) for it in (run, other)]
    tensors = (
        [it.tensors for it in memories] if all(memories) else [tiny.read_tensors(f"{it}/hf") for it in (run, other)]
    )
    np.testing.assert_allclose(*map(tiny.flat, tensors), atol=1e-5)


@pytest.mark.long
def test_each_host_tokenises_its_own_rows_and_both_get_the_prompts_of_one_host():
    statuses, outputs = on_two_hosts(script=TOKENISING)
    assert statuses == [0, 0], outputs
    reports = [json.loads(output.splitlines()[-1]) for output in outputs]
    alone = json.loads(tiny.python("-c", TOKENISING, "[]").stdout)
    assert reports[0]["taken"] == reports[1]["taken"] == alone["taken"]
    assert alone["taken"][1] > 0, "some were too long"
    first, second = (set(report["encoded"]) for report in reports)
    assert first and second and not first & second


def test_two_hosts_do_what_one_with_their_devices_does_and_one_device_goes_on(job):
    settings = [REWARD, SMOOTH, "data.eval=eval.jsonl", "algorithm={name: ppo, kl_coef: 0.1}", "run.eval_every=2"]
    meshed = [*settings, "mesh.tensor=2"]
    on_one_host(command(*meshed, "run={steps: 4, dir: one}"))
    alone = (job / "scored-0").read_text().splitlines()
    (job / "scored-0").unlink()
    evaluation = command(*meshed, "model.path=run", "--output", "results", name="evaluate")
    statuses, outputs = on_two_hosts(command(*meshed, "run.steps=2"), command(*meshed, "run.steps=4"), evaluation)
    assert statuses == [0, 0], outputs
    assert ("Resuming from step 2 of 4" in outputs[0], "step" in outputs[1]) == (True, False)
    assert_close_runs("run", "one")
    results = json.loads((job / "results/results.json").read_text())["metrics"]
    assert results["eval/accuracy"] == tiny.read_metrics()[-1]["eval/accuracy"]

    shares = [(job / f"scored-{index}").read_text().splitlines()[:-1] for index in range(2)]
    halves = [(json.loads(first), json.loads(second)) for first, second in zip(*shares, strict=True)]
    assert [first + second for first, second in halves] == list(map(json.loads, alone))
    assert all(len(first) == len(second) for first, second in halves)
    assert {path.name for path in job.glob("run/checkpoints/4/params/ocdbt.*")} == {
        "ocdbt.process_0",
        "ocdbt.process_1",
    }

    shutil.rmtree(job / "run/checkpoints/4")
    assert train.main(command(*settings, "run.steps=4")[1:]) == 0
    assert_close_runs("run", "one")


@pytest.mark.long
@pytest.mark.parametrize("settings", [EPISODES, CARRIED], ids=["episodes", "single turns"])
def test_two_hosts_carry_over_and_resume_as_one_host_does_without_a_break(job, settings):
    settings = [*settings, "rollout.slots=6", SMOOTH, "run.steps=4", "mesh.tensor=2"]
    on_one_host(command(*settings, "run.dir=one"))
    for script, own in ((CALLBACK, settings), (COMMANDS, [])):
        statuses, outputs = on_two_hosts(command(*settings), own=[own] * 2, script=script)
        assert statuses == [0, 0], outputs
    assert ("Resuming from step 2 of 4" in outputs[0], "sampled anew" in outputs[0]) == (True, False)
    assert tiny.read_metrics()[-1]["rollout/staleness"] > 0
    assert_close_runs("run", "one")


@pytest.mark.long
def test_two_hosts_learn_from_pairs_as_one_device_does(job):
    tiny.write_rows(job / "train.jsonl", PAIRS)
    settings = SMOOTH, "rollout.prompts=5", "data.holdout=0.25"
    names = "dpo", "reward_model"
    commands = [command(*settings, f"algorithm.name={name}", f"run.dir={name}") for name in names]
    statuses, outputs = on_two_hosts(*commands)
    assert statuses == [0, 0], outputs
    for name, arguments in zip(names, commands, strict=True):
        assert train.main([*arguments[1:], f"run.dir={name}-alone"]) == 0
        assert_close_runs(name, f"{name}-alone")


@pytest.mark.parametrize(
    ("fault", "statuses", "saved"),
    [
        ("SIGTERM", [143, 143], ["2"]),
        pytest.param("no such signal", [1, 1], ["2"], marks=pytest.mark.long),
        pytest.param("SIGKILL", [1, -9], [], marks=pytest.mark.long),
        pytest.param("SIGTERM, no such signal", [143, 143], ["2"], marks=pytest.mark.long),
    ],
)
def test_a_fault_on_one_host_ends_the_job_on_both(job, fault, statuses, saved):
    (job / "fault").write_text(fault)
    found, outputs = on_two_hosts(command(REWARD, "run.steps=5"), devices=1, slurm=fault == "SIGTERM")
    assert (found, [path.name for path in job.glob("run/checkpoints/*")]) == (statuses, saved), outputs
    message = {143: "Saved step 2", -9: "has lost another host", 1: "On host 1: rewards.0"}[statuses[1]]
    assert (message in outputs[0], "Traceback" in outputs[0]) == (True, False), outputs


@pytest.mark.long
def test_a_bad_row_that_the_first_check_missed_saves_the_step_before(job):
    count = 2 * CHECKED_ROWS
    bad = set(range(1, count, 40)) - {*sample_evenly(range(count)), *sample_evenly(range(count), LENGTH_SAMPLE_ROWS)}
    tiny.write_rows(job / "train.jsonl", [{"prompt": "<user> a" if at in bad else "a"} for at in range(count)])
    statuses, outputs = on_two_hosts(command("run.steps=99"), devices=1)
    assert (statuses, "would be wrapped twice" in outputs[0]) == ([1, 1], True), outputs
    assert [path.name for path in job.glob("run/checkpoints/*")] == [str(tiny.read_metrics()[-1]["step"])]


@pytest.mark.long
def test_a_host_that_freezes_ends_the_job(job):
    (job / "fault").write_text("SIGSTOP")
    statuses, outputs = on_two_hosts(command(REWARD, "run.steps=5", "hosts.timeout=10"), devices=1, wait_for=1)
    assert statuses[0] != 0, outputs


@pytest.mark.long
def test_a_callback_on_one_host_ends_the_run_on_both(job):
    statuses, outputs = on_two_hosts(own=[["run.steps=5"]] * 2, devices=1, script=CALLBACK)
    assert (statuses, ["hf" in output.splitlines() for output in outputs]) == ([0, 0], [True, True]), outputs
    assert [path.name for path in job.glob("run/checkpoints/*")] == ["2"]
    assert (tiny.read_metrics()[-1]["step"], (job / "run/hf/config.json").exists()) == (2, True)


@pytest.mark.long
def test_hosts_that_see_different_folders_are_refused(job):
    other = shutil.copytree(job, job.with_name(f"{job.name}-other"))
    statuses, outputs = on_two_hosts(command("hosts.timeout=10"), folders=(job, other), devices=1)
    assert (statuses, ["is another folder here" in output for output in outputs]) == ([1, 1], [True, True]), outputs
    assert not (job / "run").exists()


def test_hosts_with_different_settings_are_refused():
    statuses, outputs = on_two_hosts(command(), own=((), ["run.seed=1"]), devices=1)
    assert (statuses, ["have different settings" in output for output in outputs]) == ([1, 1], [True, True]), outputs


def _experts(job):
    return [
        f"model.path={tiny.write_model(job / 'moe', **tiny.QWEN3_MOE)}",
        "mesh.expert=2",
        "rollout.routing_replay=true",
    ]


def _media_items_of(job):
    image_data.write_recorded(job / "model", "qwen2_5_vl")
    image_data.write_rows(job)
    return ["model.path=model", "rewards=[tests.image_data:share_of_even_ids]", "vision.train=true"]


def _memory(_):
    memory = (
        "{prompt_latents: 2, max_insertions: 1, inference_latents: 1, delimiters: [a, e], gate_prompt: true, rank: 2}"
    )
    return [f"memory={memory}", "memory.stages=[weaver_sft, weaver_grpo, trigger_grpo]", "data.eval=eval.jsonl"]


MODES = {
    "episodes": lambda _: [*ECHO, "rewards=[tests.tiny:share_of_vowels]"],
    "agents": lambda _: [
        "environment={agent: tests.serving.test_agents:dawdle, max_context_tokens: 64}",
        "rewards=[environment]",
    ],
    "lora": lambda _: ["lora.rank=2", "algorithm={name: dapo, minibatches: 2}", "rollout.stop_strings=[e]"],
    "sft": lambda _: ["algorithm.name=sft", "run.export_every=1", "update.offload_optimizer=true"],
    "mask replay": lambda _: ["rollout={top_p: 0.9, mask_replay_width: 16, max_staleness: 1}"],
    "mask replay in episodes": lambda _: [*ECHO, "rewards=[tests.tiny:share_of_vowels]", "rollout.top_k=6"],
    "top-k distillation": lambda job: [
        "algorithm={name: top_k_distill, distill_top_k: 4}",
        f"teacher.path={tiny.write_model(job / 'teacher', num_hidden_layers=1)}",
        "mesh.tensor=2",
    ],
    "experts": _experts,
    "images": _media_items_of,
    "memory": _memory,
}


@pytest.mark.long
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_does_on_two_hosts_what_it_does_on_one(job, mode):
    settings = [SMOOTH, "run.steps=2", *MODES[mode](job)]
    on_one_host(command(*settings, "run.dir=one"))
    statuses, outputs = on_two_hosts(command(*settings))
    assert statuses == [0, 0], outputs
    assert_close_runs("run", "one")
