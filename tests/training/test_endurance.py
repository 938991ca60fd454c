"""Runs that are killed again and again, and runs that go on for long. `make test-long` has the full lengths."""

import gc
import statistics

import jax
import psutil
import pytest

import jaxrl
from jaxrl import train
from jaxrl.training.loop import train_model
from tests import tiny
from tests.training.killer import STEPS_PER_KILL

pytestmark = pytest.mark.usefixtures("job")
BUSY = ("data.eval=eval.jsonl", "algorithm.kl_coef=0.1", "optimizer.schedule=cosine", "trajectories.save=2")
PRESETS = {"grpo": ["algorithm.name=grpo"], "ppo": ["algorithm={name: ppo, minibatches: 2}", "critic.value_norm=exp"]}
PRESETS["carried"] = ["rollout={max_staleness: 2, max_new_tokens: 48, slots: 12}", "optimizer.learning_rate=0.001"]


@pytest.mark.parametrize(
    ("preset", "kills"),
    [
        pytest.param("ppo", 3, marks=pytest.mark.long),
        ("grpo", 2),
        *(pytest.param(it, 20, marks=pytest.mark.long) for it in PRESETS),
    ],
)
def test_a_run_that_is_killed_at_any_moment_ends_as_an_unbroken_one(job, preset, kills):
    run = f"run={{steps: {STEPS_PER_KILL * kills}, save_every: 2, eval_every: 3, keep_best: eval/accuracy}}"
    settings = [*BUSY, *PRESETS[preset], run, "run.keep_checkpoints=1"]
    assert train.main(["--config", "job.yaml", *settings, "run.dir=unbroken"]) == 0
    killer = tiny.python("-m", "tests.training.killer", len(preset), kills, *settings)
    assert (killer.returncode, "damaged" in killer.stderr) == (0, False), killer.stderr
    assert int(killer.stdout.splitlines()[-1]) >= kills // 3

    assert tiny.read_metrics("run", timings=False) == tiny.read_metrics("unbroken", timings=False)
    for name in ("hf", "critic"):
        assert tiny.bits(tiny.read_tensors(f"run/{name}")) == tiny.bits(tiny.read_tensors(f"unbroken/{name}"))
    for log in ("answers.jsonl", "trajectories.jsonl"):
        assert (job / "run" / log).read_text() == (job / "unbroken" / log).read_text()
    left, wanted = ({path.resolve().name for path in job.glob(f"{it}/checkpoints/*")} for it in ("run", "unbroken"))
    assert (left, list(job.glob("run/.unfinished-*"))) == (wanted, [])


@pytest.mark.parametrize("steps", [150, pytest.param(2000, marks=pytest.mark.long)])
def test_a_long_run_holds_no_more_at_its_end_than_early_on(steps):
    process, readings = psutil.Process(), []

    def read(metrics):
        # Just before a save, when the one before it is long done.
        if metrics["step"] % 50 == 49:
            gc.collect()
            held = process.memory_info().rss / 2**20, process.num_fds(), process.num_threads(), len(jax.live_arrays())
            readings.append(held)

    run = f"run={{steps: {steps}, save_every: 25, eval_every: 25}}"
    train_model(jaxrl.load_config("job.yaml", [*BUSY, run, "optimizer.learning_rate=1e-4"]), [read])
    early, late = readings[len(readings) // 4], readings[-1]
    times = [line["time/step"] for line in tiny.read_metrics()[1:]]
    quarters = [statistics.median(times[at : at + steps // 4]) for at in range(0, steps - 3, steps // 4)]
    print(f"MiB, files, threads and arrays: {early}, then {late}. Median seconds a step, by quarter: {quarters}")
    assert late[0] - early[0] < 64
    assert late[1] - early[1] <= 4
    assert late[2] - early[2] <= 8
    assert late[3] <= early[3]
