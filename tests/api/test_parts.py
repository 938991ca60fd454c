"""A loop of the user's own."""

import copy
import operator
import re
import sys

import jax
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
        trainer.sample(seed=5)
        trainer.sample(tiny.ROWS[:4])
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


def test_each_sample_is_new_and_a_seed_repeats_one(make):
    def drawn(*prompts, **seed):
        return trainer.sample(*prompts, **seed).token_ids.tobytes()

    trainer = make()
    for prompts in (), (tiny.ROWS[:4],):
        unseeded = [drawn(*prompts) for _ in range(3)]
        assert len(set(unseeded)) == 3
        assert [drawn(*prompts, seed=seed) for seed in (2, 1, 0)] == unseeded[::-1]
        assert drawn(*prompts, seed=-1) not in unseeded
    assert trainer.sample().prompts == trainer.sample(seed=0).prompts


def test_a_seed_draws_anew_in_each_step(make):
    trainer = make(rewards=tiny.nothing)  # So the weights stay as they are.
    first = trainer.sample(tiny.ROWS[:4], seed=3)
    trainer.step()
    assert trainer.sample(tiny.ROWS[:4], seed=3).completions != first.completions


def test_a_loop_that_samples_twice_a_step_resumes_exactly(make):
    def loop(trainer, steps):
        for _ in range(steps):
            first, second = (trainer.score(trainer.sample()) for _ in range(2))
            trainer.update(second, second.scores - first.scores)
        return trainer

    unbroken, run = loop(make(), 3), {"dir": "named", "steps": 3, "save_every": 1}
    assert all(line["grad_norm"] > 0 for line in unbroken.history)
    loop(make(run=run), 1).sample()
    assert outcome(loop(make(run=run), 2)) == outcome(unbroken)


@pytest.mark.parametrize("place", ["a reward", "the cell"])
def test_a_loop_that_is_stopped_after_sampling_carries_on_as_if_unbroken(make, monkeypatch, place):
    def reward(completions):
        if stops:
            raise stops.pop()
        return tiny.share_of_vowels(completions)

    stops = []
    (unbroken := make(rewards=reward)).train()
    trainer = make(rewards=reward)
    rollout = trainer.sample()
    if place == "a reward":
        stops.append(KeyboardInterrupt())
        with pytest.raises(KeyboardInterrupt):
            trainer.score(rollout)
    else:
        monkeypatch.setattr(sys, "last_value", KeyboardInterrupt(), raising=False)  # As IPython leaves it.
    while trainer.steps_left:
        rollout = trainer.score(trainer.sample())
        assert trainer.sample().completions != rollout.completions
        trainer.update(rollout, trainer.advantages(rollout))
    assert outcome(trainer) == outcome(unbroken)


def test_an_edit_to_a_rollout_raises_and_one_to_a_copy_does_not(make, tiny_model):
    chats = [{"prompt": [{"role": "user", "content": word}], "tags": [word]} for word in "abcd"]
    trainer = make(data=chats, rewards=tiny.length)
    rollout = trainer.score(trainer.sample(chats))
    names = "scores", "mask", "token_ids", "log_probs", "entropy", "truncated"
    for array in *(getattr(rollout, name) for name in names), rollout.parts["length"]:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
        array.copy()[0] = 0
    for name in *names, "prompts", "columns", "completions", "parts":
        with pytest.raises(AttributeError):
            setattr(rollout, name, None)
    for edit in [
        lambda: operator.setitem(rollout.completions[0], 0, "a"),
        lambda: operator.setitem(rollout.prompts[0][0], "content", "z"),
        lambda: rollout.prompts.pop(),
        lambda: rollout.columns["tags"][0].append("z"),
        lambda: rollout.parts.update(length=0),
    ]:
        with pytest.raises(jaxrl.JaxrlError, match="A rollout is read-only"):
            edit()
    copy.deepcopy(rollout.prompts)[0][0]["content"] = "z"
    trainer.advantages(rollout)[0] = 0
    assert rollout.prompts == [row["prompt"] for row in chats]
    np.testing.assert_allclose(jax.tree.map(np.negative, rollout.parts)["length"], -rollout.mask.sum(2) / 100)
    (model := jaxrl.RolloutModel(tiny_model)).load_weights()
    greedy = {"temperature": 0, "max_new_tokens": 8}
    assert model.generate(rollout.prompts, **greedy)[0].text == trainer.generate(rollout.prompts, **greedy)[0].text


def test_a_part_out_of_order_or_misshapen_is_refused(make):
    trainer = make()
    bare = trainer.sample()
    rollout = trainer.score(bare)
    for call, message in [
        (lambda: trainer.sample(seed=0.5), "seed is 0.5; it should be a whole number"),
        (lambda: trainer.advantages(bare), "no scores yet"),
        (lambda: make().score(bare), "what this trainer's sample or score returned"),
        (lambda: trainer.update(rollout, rollout.scores.ravel()), "(16,); it should have (4, 4), or (4, 4, 8)"),
        (lambda: trainer.update(rollout, "high"), "it should be an array of numbers"),
        (lambda: trainer.update(rollout, rollout.scores * np.nan), "holds NaN or an infinity"),
        (lambda: trainer.update(rollout, rollout.scores, loss="gspo"), "it should be a function"),
        (lambda: trainer.update(rollout, rollout.scores, loss=lambda log_probs: log_probs.sum()), "each token's loss"),
        (lambda: trainer.update(rollout, rollout.scores, loss=lambda ref_log_probs: ref_log_probs), "has no reference"),
    ]:
        with pytest.raises(jaxrl.JaxrlError, match=re.escape(message)):
            call()
    assert trainer.steps_done == 0


def test_a_loss_gets_the_samplers_and_the_references_log_probs_the_ids_and_the_staleness(make, tiny_model):
    def watching(log_probs, old_log_probs, advantages, sampler_log_probs, ref_log_probs, token_ids, staleness):
        seen = {"old": old_log_probs, "sampler": sampler_log_probs, "ref": ref_log_probs, "ids": token_ids}
        return -advantages * log_probs, seen | {"staleness": staleness}

    trainer = make(algorithm={"loss": watching}, rollout={"prompts": 4, "group_size": 4, "max_new_tokens": 8})
    trainer.step()
    rollout = trainer.score(trainer.sample())
    reference = []
    for prompt, group, masks in zip(rollout.prompts, rollout.token_ids, rollout.mask, strict=True):
        context = tiny.prompt_ids(prompt)
        for ids, mask in zip(group, masks, strict=True):
            reference += tiny.next_token_log_probs(tiny_model, [*context, *ids[mask]])[len(context) - 1 :].tolist()
    sampler = rollout.log_probs[rollout.mask].mean()
    assert abs(np.mean(reference) - sampler) > 0.01
    for age in range(2):
        metrics = trainer.update(rollout, rollout.scores)
        found = [metrics[f"loss/{name}"] for name in ("old", "sampler", "ref", "ids", "staleness")]
        ids = rollout.token_ids[rollout.mask].mean()
        assert found == pytest.approx([sampler, sampler, np.mean(reference), ids, age], rel=1e-4)


def test_a_replayed_rollout_is_clipped_against_the_weights_that_sampled_it(make):
    """So replaying it once is a second epoch over it."""
    trainer = make()
    rollout = trainer.score(trainer.sample())
    first, replayed = (trainer.update(rollout, trainer.advantages(rollout)) for _ in range(2))
    both = make(algorithm={"update_epochs": 2}).step()
    assert (replayed["clip_fraction"] > 0.05, replayed["rollout/staleness"]) == (True, 1)
    for key in ("loss", "grad_norm", "clip_fraction"):
        assert (first[key] + replayed[key]) / 2 == pytest.approx(both[key], rel=1e-3)


def test_a_replay_moves_past_the_prompts_that_its_step_sampled_and_no_others(make):
    trainer = make(run={"steps": 4})
    oldest = trainer.score(trainer.sample())
    epochs = [trainer.update(oldest, oldest.scores)["data/epoch"]]
    for seed in (None, 0, None):
        trainer.sample(seed=seed)
        epochs.append(trainer.update(oldest, oldest.scores)["data/epoch"])
    assert np.multiply(epochs, len(tiny.ROWS)) == pytest.approx([4, 8, 8, 12])
