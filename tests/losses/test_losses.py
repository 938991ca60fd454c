import json
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.config.sections import AlgorithmConfig
from jaxrl.losses.advantages import group_advantages
from jaxrl.losses.aggregation import token_mean
from jaxrl.losses.kl import kl_estimate
from jaxrl.losses.policy import ppo_loss
from jaxrl.training.experience import Experience
from jaxrl.training.objective import objective
from tests.tiny import ROOT

GOLDEN = json.loads((ROOT / "tests/golden/algorithms.json").read_text())


def golden(name):
    case = next(case for case in GOLDEN["cases"] if case["name"] == name)
    inputs = {key: jnp.array(value, bool if key == "mask" else float) for key, value in case["inputs"].items()}
    return case["parameters"], inputs, case["expected"]


def assert_close(got, want):
    np.testing.assert_allclose(got, want, **GOLDEN["tolerance"])


def test_golden_group_norm():
    parameters, inputs, expected = golden("group_group_norm")
    advantages = group_advantages(inputs["scores"].reshape(-1, parameters["group_size"]))
    assert_close(advantages.reshape(-1, 1) * inputs["mask"], expected["advantages"])


@pytest.mark.parametrize("name", ["ppo_token-mean_empty_row", "ppo_areal", "ppo_on_policy", "ppo_clip_higher"])
def test_golden_ppo(name):
    parameters, inputs, expected = golden(name)
    mask, clips = inputs["mask"], {"clip_low": parameters["eps_low"], "clip_high": parameters["eps_high"]}

    def loss(log_probs):
        return token_mean(
            ppo_loss(log_probs, inputs["old_logp"], inputs["advantages"], mask, **clips), mask, mask.sum()
        )

    assert_close(loss(inputs["logp"]), expected["loss"])
    assert_close(jax.grad(loss)(inputs["logp"]), expected["grad_logp"])


@pytest.mark.parametrize("name", ["kl_k1", "kl_k2", "kl_k3", "kl_k3_extreme"])
def test_golden_kl(name):
    parameters, inputs, expected = golden(name)

    def kl(log_probs):
        return kl_estimate(log_probs, inputs["ref_logp"], inputs["mask"], parameters["kl_estimator"])

    assert_close(kl(inputs["logp"]), expected["kl"])
    assert_close(jax.grad(lambda log_probs: kl(log_probs).sum())(inputs["logp"]), expected["grad_logp"])


@given(st.lists(st.none() | st.integers(-1000, 1000).map(lambda value: value / 8), min_size=6, max_size=6))
def test_advantages_standardise_the_scored_rewards(rewards):
    scored = [reward for reward in rewards if reward is not None]
    spread = statistics.stdev(scored) + 1e-6 if len(scored) > 1 else 1
    want = [0 if reward is None else (reward - statistics.mean(scored)) / spread for reward in rewards]
    np.testing.assert_allclose(group_advantages(jnp.array(np.array([rewards], float)))[0], want, atol=1e-4)


@pytest.mark.parametrize("group", [[0.1] * 7, [0.9] * 7, [1e9 / 3] * 7, [0.3] + [np.nan] * 6, [np.nan] * 7])
def test_nothing_to_compare_gives_advantages_of_exactly_zero(group):
    assert not jax.jit(group_advantages)(jnp.array([group])).any()


def loss_and_gradient(estimator, mask, junk):
    values = np.random.default_rng(0).normal(size=(4, 3, 5)).astype(np.float32)
    log_probs, *rest = np.where(mask, values, np.float32(junk))
    algorithm = AlgorithmConfig(kl_coef=0.1, kl_estimator=estimator)
    return jax.value_and_grad(objective, 1, has_aux=True)(algorithm, log_probs, Experience(mask, *rest), mask.sum())


@pytest.mark.parametrize("junk", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("estimator", ["k1", "k2", "k3"])
def test_what_lies_behind_the_mask_changes_nothing(estimator, junk):
    mask = np.arange(5) < np.array([[5], [2], [0]])
    dirty, clean = loss_and_gradient(estimator, mask, junk), loss_and_gradient(estimator, mask, 0)
    assert np.all(clean[1][mask] != 0)
    jax.tree.map(np.testing.assert_array_equal, dirty, clean)


def test_a_fully_masked_batch_has_zero_loss_and_gradient():
    (loss, _), gradient = loss_and_gradient("k3", np.zeros((3, 5), bool), np.nan)
    assert loss == 0
    assert not gradient.any()
