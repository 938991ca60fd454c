"""Each preset learns, on a tiny model."""

import zlib

import numpy as np
import pytest

from tests import tiny

pytestmark = pytest.mark.usefixtures("job")


def start_and_end(history, key):
    values = [step[key] for step in history]
    return np.mean(values[:3]), np.mean(values[-5:])


@pytest.mark.parametrize(
    "settings",
    [
        "algorithm={name: dapo, minibatches: 2}",
        "algorithm.name=dr_grpo",
        "algorithm={name: gspo, minibatches: 2}",
        "algorithm={name: cispo, minibatches: 2}",
        "algorithm={name: cpgd, minibatches: 2}",
        "algorithm={name: rloo, kl_coef: 0.001}",
        "algorithm={name: reinforce_pp, kl_coef: 0.001}",
        "algorithm={name: ppo, kl_coef: 0.001, minibatches: 2}",
        "algorithm.estimator=reinforce_baseline",
        pytest.param("algorithm={name: dppo, minibatches: 2}", marks=pytest.mark.long),
        pytest.param("algorithm={name: dppo, loss: dppo_kl, minibatches: 2}", marks=pytest.mark.long),
        pytest.param("algorithm={name: sapo, minibatches: 2}", marks=pytest.mark.long),
    ],
)
def test_reward_rises(settings):
    start, end = start_and_end(tiny.metrics_of(40, settings, "optimizer.learning_rate=0.005"), "reward/mean")
    assert start < 0.4 < 0.7 < end


def large_noise(completion_ids):
    return [1000 * (zlib.crc32(bytes(ids)) % 2) for ids in completion_ids]


@pytest.mark.long
def test_gdpo_learns_a_reward_that_another_would_drown_in_a_sum():
    rewards = f"rewards=[tests.tiny:share_of_vowels, {{name: '{__name__}:large_noise', weight: 0.3}}]"
    history = tiny.metrics_of(40, "algorithm.name=gdpo", rewards, "optimizer.learning_rate=0.005")
    start, end = start_and_end(history, "reward/share_of_vowels")
    assert start < 0.4 < 0.7 < end


# A frozen head this small cannot be confident at a higher temperature.
ADAPTERS = "lora={rank: 4, alpha: 8}", "rollout.temperature=0.4", "optimizer.learning_rate=0.002"


@pytest.mark.parametrize("four_bit", [False, True])
@pytest.mark.long
def test_reward_rises_through_adapters(four_bit):
    start, end = start_and_end(tiny.metrics_of(40, *ADAPTERS, f"lora.four_bit={four_bit}"), "reward/mean")
    assert start < 0.4 < 0.7 < end


@pytest.mark.long
def test_ppo_learns_through_adapters_and_its_critic_learns_the_return():
    history = tiny.metrics_of(60, "algorithm.name=ppo", *ADAPTERS, "critic.learning_rate=0.005")
    assert start_and_end(history, "reward/mean")[1] > 0.7
    assert history[0]["critic/value"] == 0
    assert start_and_end(history, "critic/value")[1] == pytest.approx(
        start_and_end(history, "reward/mean")[1], abs=0.15
    )


@pytest.mark.long
def test_distillation_lowers_the_kl_to_a_teacher_of_another_size_without_any_reward(job):
    teacher = tiny.write_model(job / "teacher", hidden_size=16, tie_word_embeddings=False)
    tiny.write_rows(job / "train.jsonl", [{"prompt": row["prompt"]} for row in tiny.ROWS])
    settings = "algorithm.name=distill", f"teacher.path={teacher}", "rewards=[exact_match]"
    history = tiny.metrics_of(
        60, *settings, "rollout={temperature: 1, group_size: 1, prompts: 32}", "optimizer.learning_rate=0.003"
    )
    start, end = start_and_end(history, "teacher_kl")
    assert end < 0.6 * start


def test_sft_lowers_its_loss(job):
    tiny.write_rows(job / "train.jsonl", [row | {"answer": f"{row['prompt'][0]} z"} for row in tiny.ROWS])
    start, end = start_and_end(tiny.metrics_of(60, "algorithm.name=sft"), "loss")
    assert end < 0.3 * start
