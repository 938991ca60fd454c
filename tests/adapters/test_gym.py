"""Environments whose `step` returns five values."""

import importlib.util
import logging
import random
import sys
import threading
import time

import numpy as np
import pytest

import jaxrl
from jaxrl.checkpoint.code_fingerprints import fingerprint_code
from jaxrl.data.readers.problems import BLANK_PROMPT
from jaxrl.data.rows import Row
from jaxrl.data.turns import Turn
from jaxrl.errors import ConfigError, EpisodeError
from jaxrl.job.job import Job
from tests import tiny
from tests.envs.chat import END, WAIT, encoder_of, ids_of, make, observed, play

BLANK = Row(BLANK_PROMPT, {}, "problem 1")


class Dice:
    """Draws from both global generators, and pauses in between, so that other threads get their chance."""

    def reset(self, seed=None):
        return self._roll(), {}

    def step(self, action):
        return self._roll(), random.random(), False, False, {}

    def _roll(self):
        first = random.randrange(10**6)
        time.sleep(random.SystemRandom().random() / 500)
        return f"{first} {np.random.randint(10**6)} {random.randrange(10**6)}"


class Walk:
    """Its observations and actions are numbers. It ends at 3, and is cut off below 0."""

    def __init__(self, cost=0.25):
        self.cost = cost

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return self.place, {"seed": seed}

    def step(self, action):
        self.place += action
        return self.place, np.float32(1 if self.place == 3 else -self.cost), self.place == 3, self.place < 0, {}


def parse_step(reply):
    return int(reply)


def describe(observation, info):
    return f"At {observation}{info.get('seed', '')}."


def walk(**config):
    return make(api="gym", name=Walk, parse_action=parse_step, format_observation=describe, **config)


def play_together(environments, seeds, replies):
    """Returns each episode's whole transcript and score, with all of a turn's steps under way at once."""
    with environments.started([BLANK] * len(seeds), seeds) as agent_loops:
        going = agent_loops
        for reply in replies:
            answers = [agent_loop.reply(Turn([], ids_of(reply + END), is_cut=False)) for agent_loop in going]
            going = [agent_loop for agent_loop, answer in zip(going, answers, strict=True) if answer.result(WAIT)]
    assert not going
    return [(agent_loop.transcript, agent_loop.score) for agent_loop in agent_loops]


def test_the_score_is_the_sum_of_the_steps_rewards_and_a_reply_that_is_no_action_takes_no_step():
    won = play(walk(), "1", "far", "<think>3?</think> 1", "1", seed=7)
    assert "user\nBegin.\n\nAt 07.<|im_end|>" in encoder_of().decode_raw(won.opening)
    assert observed(won) == ["At 1.", "Error: invalid literal for int() with base 10: 'far'", "At 2."]
    assert (won.score, won.truncated, won.metrics["invalid_actions"]) == (0.5, False, 1)
    cut_off = play(walk(options={"cost": 2}), "-1")
    assert (cut_off.score, cut_off.truncated) == (-2, True)
    out_of_turns = play(walk(max_turns=2), "1", "1")
    assert (out_of_turns.score, out_of_turns.truncated) == (-0.5, True)


def test_an_episode_follows_from_its_seed_whatever_else_is_played():
    environments = make(api="gym", name=Dice, max_turns=3)
    together = play_together(environments, [0, 1, 2] * 8, "abc")
    alone = [play_together(environments, [seed], "abc")[0] for seed in range(3)]
    assert together == alone * 8 and len(set(alone)) == 3


def test_without_seed_globals_plain_methods_run_at_the_same_time():
    barrier = threading.Barrier(3, timeout=10)

    class Meeting(Dice):
        def step(self, action):
            barrier.wait()
            return "", 1, True, False, {}

    episodes = play_together(make(api="gym", name=Meeting, seed_globals=False), [0] * 3, "a")
    assert [score for _, score in episodes] == [1] * 3


def test_a_step_that_hangs_holds_up_the_others_only_until_its_timeout():
    release = threading.Event()

    class Stuck(Dice):
        def reset(self, seed):
            self.seed = seed
            return "Go.", {}

        def step(self, action):
            release.wait(0 if self.seed else None)
            return "", 1, True, False, {}

    episodes = play_together(make(api="gym", name=Stuck, timeout=0.5), [0, 1, 2], "a")
    release.set()
    assert [score for _, score in episodes] == [None, 1, 1]


def test_what_cannot_work_is_named(job, monkeypatch):
    def giving(*result):
        return make(api="gym", name=type("Game", (Dice,), {"step": lambda *_: result}))

    with pytest.raises(EpisodeError, match=r"step returned .* \(observation, reward, terminated, truncated, info\)"):
        play(giving("Hi", 0, False, {}), "a")
    with pytest.raises(EpisodeError, match=r"step gave the reward nan"):
        play(giving("Hi", float("nan"), False, False, {}), "a")
    with pytest.raises(EpisodeError, match=r"an observation is 0; environment.format_observation should"):
        play(make(api="gym", name=Walk))
    with pytest.raises(ConfigError, match=r"environment.parse_action cannot apply: it needs environment.api"):
        make(name=Walk, parse_action=parse_step)
    with pytest.raises(ConfigError, match=r"data.train is problems:8, but there is no environment"):
        Job.open(jaxrl.load_config("job.yaml", ["data.train=problems:8"]))
    monkeypatch.setitem(sys.modules, "gem", None)
    with pytest.raises(ConfigError, match=r"environment.name \(gem:make\) needs gem, .* 'jaxrl\[gem\]'"):
        make(api="gym", name="gem:make")


@pytest.mark.parity
@pytest.mark.parametrize(
    ("game", "replies"),
    [
        ("GuessTheNumber-v0-easy", [rf"\boxed{{{number}}}" for number in (5, 2, 8, 3)]),
        # It lays its mines in the first step, and shows its board only in `info`.
        ("Minesweeper-v0-easy", [rf"\boxed{{reveal {cell}}}" for cell in ("0 0", "4 4", "2 2", "0 4")]),
    ],
)
def test_games_of_gem_played_at_once_go_as_they_do_one_by_one(game, replies, monkeypatch):
    if not importlib.util.find_spec("gem"):  # Not `importorskip`: the first import is under test.
        pytest.skip("It needs gem-llm.")
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    environments = make(api="gym", name="gem:make", options={"env_id": f"game:{game}"}, max_turns=4)
    assert not logging.getLogger().handlers
    seeds = list(range(6)) * 4
    episodes = play_together(environments, seeds, replies)
    for seed, (transcript, score) in zip(seeds, episodes, strict=True):
        own = sys.modules["gem"].make(f"game:{game}")
        observation, info = own.reset(seed)
        total = 0
        for reply in replies:
            assert observation.strip() in transcript and info["suffix"] in transcript
            observation, reward, terminated, truncated, info = own.step(reply)
            total += reward
            if terminated or truncated:
                break
        assert score == pytest.approx(total)
    assert len({score for _, score in episodes}) > 1


@pytest.mark.parity
@pytest.mark.parametrize(
    ("config", "module"), [("gem", "gem"), ("openenv", "openenv.core"), ("reasoning-gym", "reasoning_gym")]
)
def test_a_shipped_config_opens_and_its_rewards_can_score_its_rows(job, config, module):
    pytest.importorskip(module, exc_type=ImportError)
    overrides = [f"model.path={tiny.write_model(job / 'model')}", "data.max_rows=8", "data.eval=null"]
    opened = Job.open(jaxrl.load_config(config, overrides))
    assert len(opened.stream.rows) == 8 and min(map(len, opened.stream.length_sample.ids)) > 8


def test_a_class_that_uses_pydantic_models_has_one_fingerprint_until_it_is_edited():
    source = "import pydantic\nclass Move(pydantic.BaseModel):\n    row: int\nclass Game:\n    step = lambda _: Move"

    def loaded(text):
        names = {"__name__": __name__}
        exec(text, names)
        return names["Game"]

    first, again, edited = map(loaded, [source, source, source.replace("row", "column")])
    assert fingerprint_code(first) == fingerprint_code(again) != fingerprint_code(edited)
