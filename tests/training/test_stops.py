"""Signals, a second process, and runs that are sick."""

import os
import signal
import time

import jax.numpy as jnp
import pytest
import safetensors.numpy

from jaxrl import train
from jaxrl.reporting.health import HealthCheck
from jaxrl.weights import atomic
from jaxrl.workers.model_state import ModelState
from tests import tiny

pytestmark = pytest.mark.usefixtures("job")
SETTINGS = (
    "rewards=[tests.training.test_stops:reward]",
    "run.steps=4",
    "algorithm.minibatches=2",
    "data.eval=eval.jsonl",
)
ON_SCORING = {}


def main(*overrides):
    return train.main(["--config", "job.yaml", *overrides])


def reward(completions, trainer_state):
    ON_SCORING.pop(trainer_state.global_step, lambda: None)()
    return tiny.share_of_vowels(completions)


def send(*numbers):
    for number in numbers:
        os.kill(os.getpid(), number)


@pytest.fixture(autouse=True)
def signals_as_in_a_terminal():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    ("when", "numbers", "saved"),
    [
        ("scoring step 3", [signal.SIGTERM], ["2"]),
        ("updating step 3", [signal.SIGINT], ["3"]),
        ("updating step 3", [signal.SIGTERM, signal.SIGTERM], ["3"]),
        ("updating step 3", [signal.SIGINT, signal.SIGINT], []),
        ("the last evaluation", [signal.SIGTERM], ["4"]),
    ],
)
def test_a_signal_saves_the_last_whole_step_and_changes_nothing_of_the_result(job, monkeypatch, when, numbers, saved):
    assert main(*SETTINGS, "run.dir=unbroken") == 0
    apply_gradients, calls = ModelState.apply_gradients, []

    def stepped_and_signalled(*given, **options):
        calls.append(apply_gradients(*given, **options))
        send(*numbers if len(calls) == 5 else ())
        return calls[-1]

    if when.startswith("updating"):
        monkeypatch.setattr(ModelState, "apply_gradients", stepped_and_signalled)
    else:
        ON_SCORING[2 if when.startswith("scoring") else 4] = lambda: send(*numbers)
    assert main(*SETTINGS) == 128 + numbers[0]
    assert [path.name for path in job.glob("run/checkpoints/*")] == saved
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    assert main(*SETTINGS) == 0
    assert tiny.read_metrics("run", timings=False) == tiny.read_metrics("unbroken", timings=False)
    assert tiny.bits(tiny.read_tensors("run/hf")) == tiny.bits(tiny.read_tensors("unbroken/hf"))


@pytest.mark.parametrize(("kept", "saved"), [(3, ["3"]), (0, [])])
def test_a_signal_waits_for_the_last_checkpoint_and_the_export(job, monkeypatch, kept, saved):
    publish = atomic.publish

    def signalled_and_published(*paths):
        time.sleep(0.5)  # Until the main thread has nothing left to do but wait.
        send(signal.SIGTERM)
        time.sleep(0.5)
        publish(*paths)

    monkeypatch.setattr(atomic, "publish", signalled_and_published)
    assert main(f"run.keep_checkpoints={kept}") == 143
    assert [path.name for path in job.glob("run/checkpoints/*")] == saved
    assert ((job / "run/hf/model.safetensors").exists(), (job / "run/exports").exists()) == (True, False)


def test_a_second_process_on_the_folder_is_refused():
    second = []
    ON_SCORING[1] = lambda: second.append(tiny.python("-m", "jaxrl.train", "--config", "job.yaml", *SETTINGS))
    assert main(*SETTINGS) == 0
    assert (second[0].returncode, "in use by another process" in second[0].stderr) == (1, True)
    assert [line["step"] for line in tiny.read_metrics()] == [0, 1, 2, 3, 4]


def test_a_job_that_is_refused_leaves_no_folder(job):
    assert main("run.dir=new/deeper", "data.train=absent.jsonl") == 1
    assert not (job / "new").exists()


def not_finite(log_probs, **_):
    return log_probs * jnp.nan


def test_steps_that_are_not_finite_are_counted_and_five_in_a_row_end_the_run(job, capsys):
    assert main("algorithm.loss=tests.training.test_stops:not_finite", "run.steps=9") == 1
    assert "not been finite for 5 steps in a row, up to step 5" in capsys.readouterr().err
    assert [line["update/non_finite"] for line in tiny.read_metrics()] == [1] * 5
    assert not (job / "run/hf").exists()


def test_a_policy_that_no_longer_explores_is_warned_of(capsys):
    assert main("rollout.temperature=0.0001") == 0
    assert "Entropy has collapsed" in capsys.readouterr().err


@pytest.mark.parametrize(("gaps", "warnings"), [([0.2] * 9, 1), ([0.2] * 4 + [0.02] + [0.2] * 4, 0)])
def test_a_sampler_that_stays_far_from_the_trainer_is_warned_of_once(caplog, gaps, warnings):
    check, history = HealthCheck(9), [{"sampler_gap": gap} for gap in gaps]
    for steps in range(1, 10):
        check(history[:steps])
    assert caplog.text.count("sampler_gap") == warnings


def test_a_sampler_that_really_drifts_is_warned_of(job, capsys):
    """One outlier in each row of a matrix leaves the others few of their eight bits."""
    model = tiny.write_model(job / "sharp")
    sharp = {name: it * (6 if it.ndim > 1 else 1) for name, it in tiny.read_tensors(model).items()}
    for name in (name for name in sharp if "down_proj" in name):
        sharp[name][:, 0], sharp[name.replace("down", "up")][0] = 200, 0
    safetensors.numpy.save_file(sharp, model / "model.safetensors")
    settings = f"model.path={model}", "rollout.temperature=2", "optimizer.learning_rate=1e-6"
    assert main(*settings, "run.dir=exact") == 0
    assert "sampler_gap" not in capsys.readouterr().err
    assert main(*settings, "rollout.quantization=wint8") == 0
    assert "far from the trainer's (sampler_gap)" in capsys.readouterr().err, tiny.read_metrics()
