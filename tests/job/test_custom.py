import re

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import train
from tests import tiny

pytestmark = pytest.mark.usefixtures("job")
MINE = """
import numpy as np

def centred(scores):
    return scores - np.nanmean(scores, axis=1, keepdims=True)

def centred_tokens(scores, mask, **_):
    return centred(scores)[..., None] * mask

def reinforce(log_probs, advantages):
    return -advantages * log_probs

def misnamed(rewards): ...
def flat(scores): return scores.ravel()
def infinite(scores): return scores + np.inf
def broken(scores): return 1 / 0
def scalar(log_probs): return log_probs.mean()
def not_jax(log_probs): return np.exp(log_probs)
"""


@pytest.mark.parametrize("estimator", ["centred", "centred_tokens"])
def test_functions_named_in_the_config_equal_their_built_in_twins(job, estimator):
    (job / "mine.py").write_text(MINE)
    own = tiny.metrics_of(3, f"algorithm={{estimator: 'mine.py:{estimator}', loss: 'mine.py:reinforce'}}")
    built_in = tiny.metrics_of(3, "algorithm.estimator=dr_grpo")
    assert [step["grad_norm"] for step in own] == pytest.approx([step["grad_norm"] for step in built_in], rel=1e-3)


def test_functions_passed_in_python_train_log_and_resume():
    def above_median(scores):
        return np.sign(scores - np.median(scores, axis=1, keepdims=True))

    def softly_clipped(log_probs, old_log_probs, advantages):
        return -advantages * jnp.tanh(log_probs - old_log_probs), {"positive": advantages > 0}

    for steps in (20, 30):
        algorithm = {"estimator": above_median, "loss": softly_clipped}
        jaxrl.run_training(jaxrl.load_config("job.yaml", algorithm=algorithm, run={"steps": steps}))
    history = tiny.read_metrics()
    assert [step["step"] for step in history] == list(range(1, 31))
    assert history[0]["reward/mean"] < 0.4 < 0.7 < history[-1]["reward/mean"]
    assert 0 < history[0]["loss/positive"] < 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("estimator=mine.py:centered", "algorithm.estimator: mine.py has no function centered. Did you mean centred?"),
        ("estimator=mine.py:misnamed", "missing a required argument: 'rewards'. It is given scores, mask"),
        ("estimator=mine.py:flat", "shape (16,); it should return an array of shape (4, 4), or of (4, 4, 8)"),
        ("estimator=mine.py:infinite", "algorithm.estimator returned NaN or an infinity"),
        ("estimator=mine.py:broken", "algorithm.estimator raised ZeroDivisionError"),
        ("loss=mine.py:scalar", "algorithm.loss returned an array of shape (); it should return each token's loss"),
        ("loss=mine.py:not_jax", "algorithm.loss raised TracerArrayConversionError"),
    ],
)
def test_a_faulty_function_is_named(job, capsys, override, message):
    (job / "mine.py").write_text(MINE)
    assert train.main(["--config", "job.yaml", f"algorithm.{override}"]) == 1
    assert re.search(f"^error: .*{re.escape(message)}", capsys.readouterr().err)
