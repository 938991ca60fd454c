"""What only a GPU can show."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.kernels.attention import fused_attention, plain_attention
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from tests import tiny

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")]


@pytest.mark.parametrize("case", tiny.CASES)
def test_float32_is_really_float32(tmp_path, case):
    recorded = tiny.write_recorded(tmp_path, case)
    np.testing.assert_allclose(jaxrl.forward(*jaxrl.load(tmp_path), recorded["ids"]), recorded["logits"], atol=1e-4)


@pytest.mark.usefixtures("job")
@pytest.mark.parametrize("attention", ["plain", "cudnn"])
def test_reward_rises_in_bfloat16(attention):
    trainer = tiny.make_trainer("model.dtype=auto", f"model.attention={attention}", "algorithm.kl_coef=0.001")
    history = [trainer.step().metrics for _ in range(40)]
    assert (trainer.networks.policy.model.dtype, trainer.networks.policy.kernel) == ("bfloat16", attention)
    assert history[0]["reward/mean"] < 0.4 < 0.8 < np.mean([step["reward/mean"] for step in history[-5:]])
    assert max(step["sampler_gap"] for step in history) < 0.05


def test_cudnn_matches_plain_attention_in_value_and_gradient():
    rng = np.random.default_rng(0)
    shapes = [(8, 256, 16, 128), (8, 1024, 8, 128), (8, 1024, 8, 128), (8, 256, 16, 128)]
    *inputs, weights = (jnp.array(rng.normal(size=shape), jnp.bfloat16) for shape in shapes)
    visible = jnp.array(rng.random((8, 256, 1024)) < 0.3)

    def value_and_gradients(kernel, inputs):
        output, backward = jax.vjp(lambda *inputs: kernel(*inputs, visible), *inputs)
        return [np.float32(array) for array in (output, *backward(weights.astype(output.dtype)))]

    with jax.set_mesh(make_mesh(MeshConfig(), jax.devices()[:1])):
        fused = value_and_gradients(jax.jit(fused_attention), inputs)
    for got, want in zip(fused, value_and_gradients(plain_attention, map(jnp.float32, inputs)), strict=True):
        assert np.linalg.norm(got - want) < 0.02 * np.linalg.norm(want)


def test_a_deterministic_run_resumes_to_the_same_bits(job):
    """Each part has a process of its own, since the setting has to come before the first use of the GPU."""
    command = [sys.executable, "-m", "jaxrl.train", "--config", "job.yaml", "model.dtype=auto", "algorithm.name=ppo"]
    for run in ("{steps: 8, dir: unbroken}", "{steps: 3}", "{steps: 8}"):
        env = os.environ | {"PYTHONPATH": str(tiny.ROOT), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        subprocess.run([*command, f"run={run}", "run.deterministic=true"], env=env, check=True)
    assert tiny.read_metrics("run", timings=False) == tiny.read_metrics("unbroken", timings=False)
    assert tiny.bits(tiny.read_tensors("run/hf")) == tiny.bits(tiny.read_tensors("unbroken/hf"))
