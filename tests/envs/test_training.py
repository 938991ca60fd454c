"""Training and evaluation on episodes."""

import asyncio
import itertools
import json
import random
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import train
from jaxrl.errors import ConfigError, EpisodeError
from tests import tiny
from tests.envs import chat
from tests.reporting.hostile import data_of

pytestmark = pytest.mark.usefixtures("job")
ECHO = (
    "environment={name: tests.envs.test_training:Echo, max_turns: 2, max_context_tokens: 32}",
    "rewards=[environment]",
    "rollout={prompts: 8, group_size: 8, max_new_tokens: 1, temperature: 1}",
)


class Echo:
    """Whatever is said first, it shows one of four letters, and wants that back."""

    def reset(self, seed):
        self.rng, self.shown, self.won = random.Random(seed), None, False
        return "g o"

    def step(self, action):
        if self.shown:
            self.won = action.strip() == self.shown
            return None, True
        self.shown = self.rng.choice("abcd")
        return self.shown, False

    def score(self):
        return float(self.won)


class Broken(Echo):
    def step(self, action):
        raise KeyError("the door")


class Hanging(Echo):
    """Episodes of odd rows never end. The others score their row's number, less `offset`."""

    def __init__(self, offset):
        self.offset = offset

    def reset(self, id):
        self.number = id
        return super().reset(0)

    async def step(self, action):
        await asyncio.sleep(3600 * (self.number % 2))
        return None, True

    def score(self):
        return self.number - self.offset


class Unscored:
    reset, step = Echo.reset, Echo.step


def turns_taken(episode_messages):
    return [sum(message["role"] == "assistant" for message in messages) for messages in episode_messages]


def test_grpo_learns_a_task_that_needs_the_observation():
    history = tiny.metrics_of(90, *ECHO, "optimizer.learning_rate=0.003", "algorithm.entropy_coef=0.05")
    rewards = [step["reward/mean"] for step in history]
    # A policy that does not read the letter is right a quarter of the time, at best.
    assert np.mean(rewards[:3]) < 0.25 < 0.8 < np.mean(rewards[-5:])
    assert {(step["episode/turns"], step["completion/length"]) for step in history} == {(2, 2)}


@pytest.mark.parametrize(
    "algorithm",
    [
        "{name: dapo}",
        "{name: gspo, minibatches: 2}",
        "{name: cispo}",
        "{name: cpgd}",
        "{name: dr_grpo}",
        "{name: rloo, kl_coef: 0.01}",
        "{name: reinforce_pp}",
        "{name: ppo}",
        "{name: distill}",
    ],
)
def test_every_preset_takes_steps_on_episodes(algorithm, tiny_model):
    teacher = [f"teacher.path={tiny_model}"] * ("distill" in algorithm)
    rewards = "rewards=[tests.tiny:share_of_vowels]"
    last = tiny.metrics_of(2, *ECHO, rewards, f"algorithm={algorithm}", *teacher)[-1]
    assert last["episode/turns"] == 2
    assert last["update/applied"] >= 1
    assert np.isfinite(last["loss"])
    assert last["grad_norm"] > 0 or teacher


def test_trainer_and_sampler_agree_over_three_turns_when_the_template_drops_thinking():
    folder = chat.folder_of(chat.HERMES)
    encoder = chat.encoder_of(chat.HERMES)
    tiny.edit_json(folder / "config.json", vocab_size=len(encoder.vocabulary))
    trainer = tiny.make_trainer(
        f"model.path={tiny.with_random_weights(folder)}",
        "environment={name: tests.envs.chat:Scripted, max_context_tokens: 512}",
        "rollout={prompts: 3, group_size: 8, max_new_tokens: 24, temperature: 1.5}",
        "algorithm.minibatches=2",
    )
    rollout = tiny.rollout_of(trainer)
    assert {len(turns) for turns in rollout.turns} == {3}
    np.testing.assert_allclose(rollout.old_log_probs, rollout.sampler_log_probs, atol=1e-4)

    pairs = [pair for turns in rollout.turns for pair in itertools.pairwise(turns)]
    thought = [(it, after) for it, after in pairs if "</think>" in encoder.decode_raw(it.ids)]
    assert thought
    assert not any("</think>" in encoder.decode_raw(after.context) for _, after in thought)
    kept = [it for it, after in pairs if after.context[: len(it.context) + len(it.ids)] == it.context + it.ids]
    assert any(chat.ids_of(encoder.decode_raw(it.ids), encoder) != it.ids for it in kept), "none is non-canonical"

    turns = [turn for episode in rollout.turns for turn in episode]
    rows = [turn.context + turn.ids for turn in turns]
    logits = jaxrl.forward(*jaxrl.load(folder), [row + [0] * (max(map(len, rows)) - len(row)) for row in rows])
    for turn, log_softmax in zip(turns, np.asarray(jax.nn.log_softmax(logits / 1.5)), strict=True):
        want = log_softmax[len(turn.context) - 1 + np.arange(len(turn.ids)), turn.ids]
        np.testing.assert_allclose(turn.log_probs, want, atol=1e-4)


def test_a_run_takes_a_class_scores_by_it_and_keeps_the_conversations():
    config = jaxrl.load_config(
        "job.yaml",
        [*ECHO, "rewards=[environment, tests.envs.test_training:turns_taken]", "data.eval=eval.jsonl", "run.steps=1"],
        environment={"name": Echo},
        trajectories={"save": 2},
    )
    jaxrl.run_training(config)
    last = tiny.read_metrics()[-1]
    assert last["reward/turns_taken"] == last["eval/episode/turns"] == 2
    for name in ("answers", "trajectories"):
        record = json.loads(Path(f"run/{name}.jsonl").read_text().splitlines()[0])
        assert [message["role"] for message in record["messages"]] == ["assistant", "user", "assistant"]
    group = data_of(Path("run"))["groups"][0]
    (_, first), (told, none), (_, second) = group["completions"][0]["pieces"]
    assert "g o" in group["prompt"][0][1]
    assert (told.split()[0], none) == ("user:", None) and first > 0 < second


@pytest.mark.parametrize(("offset", "scores"), [(-1, [1, 0, 3, 0, 5, 0]), (2, [-2, -2, 0, -2, 2, -2])])
def test_an_episode_that_times_out_cannot_raise_an_evaluation(offset, scores):
    environment = {"name": Hanging, "options": {"offset": offset}, "timeout": 1}
    config = jaxrl.load_config("job.yaml", [*ECHO, "data.eval=eval.jsonl"], environment=environment)
    metrics = jaxrl.Trainer(config).evaluate()
    assert metrics["eval/accuracy"] == metrics["eval/reward"] == pytest.approx(np.mean(scores))
    assert metrics["eval/episode/timeouts"] == 0.5


class Risky(Echo):
    """A reply of a to f makes it fail. Any other scores 1 or -1."""

    def __init__(self, fault):
        self.fault = fault

    async def step(self, action):
        self.won = action.strip() > "p"
        if "a" <= action.strip() <= "f":
            await asyncio.sleep(3600 * (self.fault == "hang"))
            raise ConnectionResetError
        return None, True

    def score(self):
        return 1 if self.won else -1


@pytest.mark.parametrize("fault", ["hang", "disconnect"])
def test_a_reply_that_breaks_its_environment_does_no_better_than_one_that_loses(fault):
    environment = f"environment={{name: {__name__}:Risky, options: {{fault: {fault}}}, timeout: 2}}"
    batch = tiny.rollout_of(tiny.make_trainer(*ECHO, environment, "shaping.mask_truncated=true"))
    texts = np.array(batch.texts)
    breaks = (texts >= "a") & (texts <= "f")
    np.testing.assert_array_equal(batch.rewards, np.where(texts > "p", 1, -1))
    has_winner = np.repeat((texts > "p").reshape(8, 8).any(1), 8)
    assert (breaks & has_winner).any() and (batch.advantages[breaks & has_winner, 0] < 0).all()


class Flaky(Echo):
    resets = itertools.count()

    def reset(self, seed):
        if next(self.resets) % 5 == 0:
            raise ConnectionRefusedError
        return super().reset(seed)


def test_an_episode_that_cannot_be_opened_is_left_out_and_counted():
    rewards = "rewards=[environment, tests.tiny:share_of_vowels]"
    (metrics,) = tiny.metrics_of(1, *ECHO, f"environment.name={__name__}:Flaky", rewards)
    assert metrics["reward/unscored"] == 64 * metrics["episode/failed_connections"] in (12, 13)


def test_the_environments_score_is_the_reward_unless_another_is_named():
    config = jaxrl.load_config(None, ["model.path=any", "environment.name=vault"])
    assert [reward.name for reward in config.rewards] == ["environment"]


@pytest.mark.parametrize(
    ("setting", "error", "message"),
    [
        ("environment.name=tests.envs.test_training:Broken", EpisodeError, r"Broken.*train.jsonl.*the door"),
        ("environment.name=tests.envs.test_training:Unscored", ConfigError, "has a method score"),
        ("algorithm.name=sft", ConfigError, "environment.name .* only in evaluations"),
        ("algorithm={name: ppo, bootstrap_truncated: true}", ConfigError, "works on single turns"),
        ("data.max_prompt_tokens=5", jaxrl.JaxrlError, "Every prompt is longer .* has 6 tokens"),
    ],
)
def test_what_cannot_work_is_named(setting, error, message):
    with pytest.raises(error, match=message):
        tiny.metrics_of(1, *ECHO, setting)


class Dawdling(Echo):
    """Takes longer in some episodes than in others, and differently in each run."""

    def step(self, action):
        time.sleep(random.SystemRandom().choice([0, 0, 0.08]))
        return super().step(action)


def test_a_run_of_episodes_resumes_to_the_same_bits_however_long_its_environments_take():
    command = ["--config", "job.yaml", *ECHO, f"environment.name={__name__}:Dawdling", "rollout.max_new_tokens=3"]
    command += ["rewards=[tests.tiny:share_of_vowels]", "rollout={prompts: 4, group_size: 4}"]
    assert (
        train.main([*command, "run.dir=unbroken"]) == train.main([*command, "run.steps=1"]) == train.main(command) == 0
    )
    assert tiny.read_metrics("run", timings=False) == tiny.read_metrics("unbroken", timings=False)
    assert tiny.bits(tiny.read_tensors("run/hf")) == tiny.bits(tiny.read_tensors("unbroken/hf"))
