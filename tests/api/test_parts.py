"""A loop of the user's own."""

import re

import numpy as np
import pytest

import jaxrl
from tests import tiny
from tests.api.outcome import outcome


def reinforce(log_probs, advantages):
    return -advantages * log_probs


@pytest.mark.parametrize(
    "sections",
    [
        {"algorithm": {"kl_coef": 0.1}, "data": {"train": tiny.ROWS, "eval": tiny.ROWS[:6]}},
        {"algorithm": {"name": "dapo", "minibatches": 2}, "rewards": tiny.vowels_in_even_rows},
        {"algorithm": "ppo", "lora": {"rank": 2}, "shaping": {"running_norm": True}},
    ],
    ids=["grpo", "dapo", "ppo"],
)
def test_a_loop_from_the_parts_equals_the_built_in_one(make, sections):
    (built_in := make(**sections)).train()
    trainer = make(**sections)
    while trainer.steps_left:
        trainer.sample()
        rollout = trainer.score(trainer.sample())
        advantages = trainer.advantages(rollout)
        trainer.loss(rollout, advantages)
        metrics = trainer.update(rollout, advantages)
    assert outcome(trainer) == outcome(built_in)
    assert metrics["time/step"] > metrics["time/rollout"] + metrics["time/reward"]


def test_own_advantages_and_an_own_loss_equal_the_same_in_a_config(make):
    def centred(scores):
        return scores - scores.mean(1, keepdims=True)

    (configured := make(algorithm={"estimator": centred, "loss": reinforce})).train()
    trainer = make()
    while trainer.steps_left:
        rollout = trainer.score(trainer.sample())
        trainer.update(rollout, centred(rollout.scores), loss=lambda log_probs, advantages: -advantages * log_probs)
    assert outcome(trainer) == outcome(configured)


def test_the_loss_is_the_formula_and_follows_a_value_that_changes(make):
    def scaled(log_probs, advantages):
        return -scale[0] * advantages * log_probs

    trainer, scale = make(), [1.0]
    rollout = trainer.score(trainer.sample())
    advantages = np.where(rollout.mask, rollout.entropy, np.nan)
    expected = -(rollout.entropy * rollout.log_probs).sum() / rollout.mask.sum()
    assert trainer.loss(rollout, advantages, loss=scaled)["loss"] == pytest.approx(expected, rel=1e-4)
    scale[0] = 3.0
    found = trainer.loss(rollout, advantages, loss=scaled)
    assert found["loss"] == pytest.approx(3 * expected, rel=1e-4)
    assert found.items() <= trainer.update(rollout, advantages, loss=scaled).items()


def test_given_prompts_take_the_place_of_the_data(make):
    trainer = make(rewards=[tiny.vowels_in_even_rows, tiny.length])
    rollout = trainer.score(trainer.sample(tiny.ROWS[4:8]))
    assert (rollout.prompts, rollout.columns["id"]) == ([it["prompt"] for it in tiny.ROWS[4:8]], [4, 5, 6, 7])
    shares = np.array(list(map(tiny.share_of_vowels, rollout.completions)))
    np.testing.assert_allclose(rollout.parts["vowels_in_even_rows"], shares * [[1], [0], [1], [0]])
    np.testing.assert_allclose(rollout.scores, rollout.parts["vowels_in_even_rows"] + rollout.mask.sum(2) / 100)
    spoken = [tiny.WORDS[id_] for id_ in rollout.token_ids[2, 3] if id_ >= len(tiny.SPECIAL)]
    assert spoken == rollout.completions[2][3].split()


def test_a_part_out_of_order_or_misshapen_is_refused(make):
    trainer = make()
    bare = trainer.sample()
    rollout = trainer.score(bare)
    for call, message in [
        (lambda: trainer.advantages(bare), "no scores yet"),
        (lambda: make().score(bare), "what this trainer's sample or score returned"),
        (lambda: trainer.update(rollout, rollout.scores.ravel()), "(16,); it should have (4, 4), or (4, 4, 8)"),
        (lambda: trainer.update(rollout, "high"), "it should be an array of numbers"),
        (lambda: trainer.update(rollout, rollout.scores * np.nan), "holds NaN or an infinity"),
        (lambda: trainer.update(rollout, rollout.scores, loss="gspo"), "it should be a function"),
        (lambda: trainer.update(rollout, rollout.scores, loss=lambda log_probs: log_probs.sum()), "each token's loss"),
        (lambda: [trainer.update(rollout, rollout.scores) for _ in range(2)], "the weights have changed since"),
    ]:
        with pytest.raises(jaxrl.JaxrlError, match=re.escape(message)):
            call()
    assert trainer.steps_done == 1
