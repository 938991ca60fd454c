"""Environments and tools that were written for TRL."""

import asyncio
import dataclasses
import json
import random
import re
import sqlite3
import threading

import numpy as np
import pytest

import jaxrl
from examples.environments.basket import Basket
from jaxrl.data.readers.problems import BLANK_PROMPT
from jaxrl.data.rows import Row
from jaxrl.envs.agent_loop import EpisodeResult
from jaxrl.errors import ConfigError, DataError, EpisodeError
from jaxrl.job.job import Job
from jaxrl.rewards.reward import TrainerState
from tests import tiny
from tests.envs import chat
from tests.envs.chat import HERMES, encoder_of, make, observed, play, say

ROW = Row([{"role": "user", "content": "Count."}], {"goal": 5}, "train.jsonl, line 1")
BLANK = Row(BLANK_PROMPT, {}, "problem 1")


class Counter:
    def reset(self, goal, **others):
        self.count, self.goal, self.others = 0, goal, sorted(others)
        return f" Reach {goal}."

    def increment(self, step: int) -> int:
        """Adds to the count.

        Args:
            step: How much.
        """
        self.count += step
        return self.count

    async def double(self) -> str:
        """Doubles the count."""
        await asyncio.sleep(0)
        self.count *= 2
        return f"Now {self.count}."

    def close(self) -> str:
        """Closes the shop."""
        self.count = -1
        return "Closed."

    def get_reward(self):
        return float(self.count == self.goal)

    def _hidden(self):
        raise AssertionError

    @property
    def costly(self):
        raise AssertionError


def shout(text: str) -> str:
    """Shouts.

    Args:
        text: What.
    """
    return text.upper()


def count_of(environments, **_):
    return [environment.count / 10 for environment in environments]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def opening_of(agent_loop):
    return encoder_of().decode_raw(agent_loop.opening)


def test_public_methods_are_tools_of_each_episodes_own_instance():
    with make(HERMES, factory=Counter, tools=[shout]).started([ROW, ROW], [1, 1]) as (first, second):
        say(first, call("increment", step=2) + call("double"))
        say(second, call("increment", step=7) + call("shout", text="hi") + call("get_reward"))
        say(first, call("increment", step=1))
        assert say(first, "Done.") is None and say(second, "Done.") is None
    assert re.findall(r'"name": "(\w+)"', opening_of(first)) == ["shout", "close", "double", "increment"]
    assert "user\nCount. Reach 5.<|im_end|>" in opening_of(first)
    assert observed(first) == ["2", "Now 4.", "5"]
    assert observed(second)[:2] == ["7", "HI"] and "there is no tool get_reward" in observed(second)[2]
    assert (first.score, second.score) == (1, 0)
    assert first.lease.environment.count == 5, "close is a tool, and nothing else calls it"
    assert first.lease.environment.others == ["prompt"]


def test_instances_are_reused_on_one_thread_but_not_while_a_result_refers_to_them():
    made = []

    class Database:
        def __init__(self):
            made.append(self)
            self._connection = sqlite3.connect(":memory:")

        def reset(self, goal):
            self.goal = self._connection.execute("select ?", [goal]).fetchone()[0]

    environments = make(factory=Database)

    def results_for(goal):
        with environments.started([dataclasses.replace(ROW, columns={"goal": goal})] * 4, [0] * 4) as agent_loops:
            assert [say(agent_loop, "Hi") for agent_loop in agent_loops] == [None] * 4
        return [EpisodeResult(**json.loads(json.dumps(dataclasses.asdict(loop)))) for loop in agent_loops]

    kept = results_for(-1)
    for goal in range(10):
        results_for(goal)
    assert [result.lease.environment.goal for result in kept] == [-1] * 4
    assert len(made) <= 12


def test_an_instance_whose_tool_hung_is_not_used_again():
    release = threading.Event()

    class Hanging(Counter):
        def wait(self) -> str:
            """Never returns."""
            self.has_hung = True
            release.wait()

    environments = make(HERMES, factory=Hanging, timeout=0.5)
    assert "did not finish" in observed(play(environments, call("wait"), "Bye.", row=ROW))[0]
    release.set()
    for _ in range(3):
        assert not hasattr(play(environments, "Bye.", row=ROW).lease.environment, "has_hung")


def test_a_group_gets_one_problem_from_the_global_generator_and_leaves_it_alone():
    seeds = np.repeat(range(6), 4).tolist()
    state = random.getstate()
    environments = make(HERMES, factory=Basket)
    runs = []
    for _ in range(2):
        with environments.started([BLANK] * 24, seeds) as agent_loops:
            runs.append(list(map(opening_of, agent_loops)))
    assert runs[0] == runs[1] == np.repeat(runs[0][::4], 4).tolist()
    assert len(set(runs[0])) > 3 and random.getstate() == state


def test_a_rows_environment_column_picks_among_several_factories():
    environments = make(HERMES, factory={"count": Counter, "fill": lambda: Basket()})
    rows = [dataclasses.replace(ROW, columns={"goal": 1, "environment": name}) for name in ("count", "fill", "fil")]
    with environments.started(rows[:2], [0, 0]) as (counter, basket):
        assert "add_apples" not in opening_of(counter) and "increment" not in opening_of(basket)
        say(basket, call("add_apples", count=0))
    assert observed(basket)[0].startswith("The basket now holds") and counter.lease.environment.others == ["prompt"]
    with pytest.raises(DataError, match=r"line 1 has 'fil' in the column 'environment'.* Did you mean fill\?"):
        environments.encode(rows[2])


def test_a_tools_content_parts_are_joined():
    def parts() -> list:
        """Says two things."""
        return [{"type": "text", "text": "One. "}, {"type": "text", "text": "Two."}]

    assert observed(play(make(HERMES, tools=[parts]), call("parts"))) == ["One. Two."]


def test_what_cannot_work_is_named():
    class Silent:
        def reset(self):
            pass

    class Undocumented(Silent):
        def helper(self, x):
            pass

    def photo() -> list:
        """Takes one."""
        return [{"type": "image", "image": object()}]

    with pytest.raises(EpisodeError, match=r"the public method helper cannot be described"):
        make(HERMES, factory=Undocumented)
    with pytest.raises(EpisodeError, match=r"environment.factory made .* with a method reset"):
        make(factory=lambda: 3)
    with pytest.raises(EpisodeError, match=r"problem 1: reset gave no prompt"):
        make(factory=Silent).encode(BLANK)
    with pytest.raises(ConfigError, match=r"environment.factory cannot apply: the model's chat template ignores tools"):
        make(factory=Counter)
    with pytest.raises(ConfigError, match=r"environment.name and environment.factory each name an environment"):
        make(name="vault", factory=Counter)
    with pytest.raises(EpisodeError, match=r"observations are text only"):
        play(make(HERMES, tools=[photo]), call("photo"))


def test_the_shipped_config_trains_without_data_and_get_reward_joins_the_listed_rewards(job):
    def wanted(environments):
        return [environment.wanted for environment in environments]

    model = tiny.with_random_weights(chat.folder_of(HERMES))
    overrides = [f"model.path={model}", "rollout={prompts: 2, group_size: 2, max_new_tokens: 2}", "data.eval=null"]
    config = jaxrl.load_config(
        "trl-environment", [*overrides, "run={dir: run, steps: 1, eval_every: 0}"], rewards=wanted
    )
    jaxrl.run_training(config)
    (step,) = tiny.read_metrics()
    assert step["reward/environment"] == 0 and 1 <= step["reward/wanted"] == step["reward/mean"] <= 18


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
@pytest.mark.parity
def test_an_episode_has_the_tokens_and_rewards_that_trl_gives_it(job, template):
    import trl
    from datasets import Dataset

    text = getattr(trl.chat_template_utils, f"{template}_chat_template")
    model = tiny.with_random_weights(chat.folder_of(text))
    replies = [
        call("increment", step=2) + "\n" + call("shout", text="hi"),
        call("double"),
        call("increment", step=1),
        "5",
    ]
    rows = [{"prompt": ROW.prompt, "goal": 5}] * 2
    contexts = []
    rewards = []

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            contexts.append(prompt_ids[0])
            return [chat.ids_of(replies[len(contexts) - 1] + chat.END) for _ in prompt_ids], None, None

        def _calculate_rewards(self, *arguments, **named):
            rewards.append(super()._calculate_rewards(*arguments, **named))
            return rewards[0]

    settings = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 1000}
    settings |= {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
    trainer = Replaying(
        str(model),
        reward_funcs=count_of,
        args=trl.GRPOConfig("trl", **settings),
        train_dataset=Dataset.from_list(rows),
        tools=[shout],
        environment_factory=Counter,
    )
    trainer.model.train()
    trainer._generate_and_score_completions(rows)

    environment = {"factory": Counter, "tools": [shout]}
    data = {"train": rows, "max_prompt_tokens": 2048}
    ours = Job.open(jaxrl.load_config("job.yaml", model=model, data=data, environment=environment, rewards=count_of))
    with ours.environments.started([ours.rows[0]], [0]) as (agent_loop,):
        our_contexts = [agent_loop.opening, *(say(agent_loop, reply) for reply in replies)]
    scores = ours.reward_manager([ours.rows[0]], ["5"], [[7]], TrainerState(), [agent_loop])
    decode = encoder_of().decode_raw
    assert list(map(decode, our_contexts[:3])) == list(map(decode, contexts[:3]))
    assert our_contexts == [*contexts, None]
    assert [scores.parts[name][0] for name in ("count_of", "environment")] == rewards[0][0].tolist() == [0.5, 1]
