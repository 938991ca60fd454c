import itertools
import statistics

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jaxrl.algorithms.objective import PolicyBatch, PolicyObjective, ValueBatch, ValueObjective
from jaxrl.config.loading import load_config
from jaxrl.losses import advantages, shaping
from jaxrl.losses.aggregation import episode_weights
from jaxrl.losses.statistics import RewardMoments
from jaxrl.reporting.text_scores import repeat_score
from jaxrl.workers.policy import Predictions

EIGHTHS = st.integers(-1000, 1000).map(lambda value: value / 8)
BASELINES = [
    advantages.group_norm,
    advantages.centred,
    advantages.leave_one_out,
    lambda scores: advantages.cpgd(scores, "std"),
    lambda scores: advantages.group_norm(scores, by_batch=True),
]


@given(st.lists(st.none() | EIGHTHS, min_size=6, max_size=6))
def test_group_baselines_use_only_the_scored_rewards(rewards):
    scored, groups = [reward for reward in rewards if reward is not None], np.array([rewards], float)
    spread = statistics.stdev(scored) + 1e-6 if len(scored) > 1 else 1
    want = [0 if reward is None else (reward - statistics.mean(scored)) / spread for reward in rewards]
    np.testing.assert_allclose(advantages.group_norm(groups)[0], want, atol=1e-9)
    others = len(scored) - 1
    want = [0 if reward is None or not others else reward - (sum(scored) - reward) / others for reward in rewards]
    np.testing.assert_allclose(advantages.leave_one_out(groups)[0], want, atol=1e-9)


@pytest.mark.parametrize("group", [[0.1] * 7, [0.9] * 7, [1e9 / 3] * 7, [0.3] + [np.nan] * 6, [np.nan] * 7])
def test_nothing_to_compare_gives_advantages_of_exactly_zero(group):
    scores = np.array([group])
    assert not any(baseline(scores).any() for baseline in BASELINES)
    assert not advantages.whitened(scores, ~np.isnan(scores)).any()


@given(arrays(float, (2, 7), elements=EIGHTHS), arrays(bool, 7), st.sampled_from([1.0, 0.9]), st.floats(0, 1))
def test_gae_is_the_discounted_sum_of_errors_over_the_unmasked_tokens(rows, mask, gamma, decay):
    rewards, values = rows[:, mask]
    errors = rewards + gamma * np.append(values, 3.0)[1:] - values
    dirty = np.where(mask, rows, np.nan)
    got = advantages.generalised_advantages(dirty[:1], dirty[1:], mask[None], gamma, decay, 3.0)[0]
    returns = advantages.discounted_returns(dirty[:1], mask[None], gamma)[0]
    for result, terms, factor in ((got, errors, gamma * decay), (returns, rewards, gamma)):
        want = [sum(term * factor**k for k, term in enumerate(terms[start:])) for start in range(len(terms))]
        np.testing.assert_allclose(result[mask], want, atol=1e-8)
        assert not result[~mask].any()


@given(st.lists(st.lists(EIGHTHS, max_size=5), min_size=1, max_size=5))
def test_running_moments_equal_those_of_everything_at_once(batches):
    moments, seen = RewardMoments(), list(itertools.chain(*batches))
    for batch in batches:
        moments = moments.including(np.array(batch))
    assert moments.mean == pytest.approx(statistics.mean(seen or [0]), abs=1e-9)
    assert moments.std == pytest.approx(statistics.stdev(seen) if len(set(seen)) > 1 else 1)


@given(st.text("abé", max_size=30))
def test_the_repeat_score_counts_substrings(text):
    substrings = [text[start:end] for start, end in itertools.combinations(range(len(text) + 1), 2)]
    assert repeat_score(text) == pytest.approx(1 - len(set(substrings)) / len(substrings) if text else 0)


def test_the_entropy_filter_keeps_a_whole_share_and_the_earlier_of_ties():
    kept = shaping.high_entropy_mask(np.ones((1, 100)), np.ones((1, 100), bool), 0.29)
    assert kept[0].tolist() == [True] * 29 + [False] * 71


def test_shards_that_aggregate_alone_are_averaged_and_an_empty_one_adds_nothing():
    weights = episode_weights(np.array([1, 3, 8, 0, 0, 0]), "token-mean", shards=3)
    np.testing.assert_allclose(weights, [1 / 12, 1 / 12, 1 / 24, 0, 0, 0], rtol=1e-6)


def losses_and_gradients(algorithm, mask, junk):
    values = np.random.default_rng(0).normal(size=(6, 3, 5)).astype(np.float32)
    outputs, entropy, *rest = np.where(mask, values, np.float32(junk))
    weight = episode_weights(mask.sum(1))
    policy = PolicyObjective.of(load_config(model={"path": "x"}, algorithm=algorithm | {"minibatches": 2}))

    def loss(outputs):
        metrics = policy(Predictions(outputs, entropy), PolicyBatch(mask, mask, *rest, *[weight] * 4))
        critic = ValueObjective(0.2)(outputs, ValueBatch(mask, *rest[:2], weight, weight))
        return metrics["loss"] + critic["loss"], (metrics, critic)

    return jax.value_and_grad(loss, has_aux=True)(outputs)


ALGORITHMS = [
    {"loss": "ppo", "dual_clip": 2, "kl_estimator": "k1", "importance_level": "sequence"},
    {"loss": "gspo", "kl_estimator": "k2", "kl_ratio_weighted": True},
    {"loss": "cispo", "importance_level": "token", "importance_mode": "mask"},
    {"loss": "cpg"},
]


@pytest.mark.parametrize("junk", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=lambda algorithm: algorithm["loss"])
def test_what_lies_behind_the_mask_changes_nothing(algorithm, junk):
    mask = np.arange(5) < np.array([[5], [2], [0]])
    dirty, clean = losses_and_gradients(algorithm, mask, junk), losses_and_gradients(algorithm, mask, 0)
    assert np.all(clean[1][mask] != 0)
    jax.tree.map(np.testing.assert_array_equal, dirty, clean)


@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=lambda algorithm: algorithm["loss"])
def test_a_fully_masked_batch_has_zero_loss_and_gradient(algorithm):
    (loss, _), gradient = losses_and_gradients(algorithm, np.zeros((3, 5), bool), np.nan)
    assert loss == 0
    assert not gradient.any()
