"""What only a GPU can show."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.kernels.selection import ATTENTION_KERNELS, AttentionShape, ExpertShape, attention_fault, expert_fault
from tests import tiny

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")]


@pytest.mark.parametrize("case", tiny.CASES)
def test_float32_is_really_float32(tmp_path, case):
    recorded = tiny.write_recorded(tmp_path, case)
    np.testing.assert_allclose(jaxrl.forward(*jaxrl.load(tmp_path), recorded["ids"]), recorded["logits"], atol=1e-4)


@pytest.mark.usefixtures("job")
@pytest.mark.parametrize("attention", ["plain", "auto"])
def test_reward_rises_in_bfloat16(attention):
    trainer = tiny.make_trainer("model.dtype=auto", f"model.attention={attention}", "algorithm.kl_coef=0.001")
    history = [trainer.step().metrics for _ in range(40)]
    assert trainer.models.policy.model.dtype == "bfloat16"
    assert (trainer.models.policy.kernel == "plain") == (attention == "plain")
    assert history[0]["reward/mean"] < 0.4 < 0.8 < np.mean([step["reward/mean"] for step in history[-5:]])
    assert max(step["sampler_gap"] for step in history) < 0.05


@pytest.mark.parametrize("kernel", ATTENTION_KERNELS["gpu"])
@pytest.mark.parametrize("shape", [AttentionShape(2, 128, is_causal=True), AttentionShape(1, 80, is_causal=False)])
def test_attention_kernels_match_the_plain_one_in_value_and_gradient(kernel, shape):
    assert attention_fault(kernel, shape) is None


def test_the_grouped_product_matches_the_plain_one_in_value_and_gradient():
    assert expert_fault("tokamax", ExpertShape(hidden_size=2048, width=768)) is None


def test_a_deterministic_run_resumes_to_the_same_bits(job):
    """Each part has a process of its own, since the setting has to come before the first use of the GPU."""
    command = [sys.executable, "-m", "jaxrl.train", "--config", "job.yaml", "model.dtype=auto", "algorithm.name=ppo"]
    for run in ("{steps: 8, dir: unbroken}", "{steps: 3}", "{steps: 8}"):
        env = os.environ | {"PYTHONPATH": str(tiny.ROOT), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        subprocess.run([*command, f"run={run}", "run.deterministic=true"], env=env, check=True)
    assert tiny.read_metrics("run", timings=False) == tiny.read_metrics("unbroken", timings=False)
    assert tiny.bits(tiny.read_tensors("run/hf")) == tiny.bits(tiny.read_tensors("unbroken/hf"))
