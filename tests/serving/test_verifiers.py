"""Tasksets and environments of the real verifiers package, played through a run's endpoint."""

import socket
from pathlib import Path

import numpy as np
import psutil
import pytest

import jaxrl
from jaxrl.data.config import DataConfig, Source
from jaxrl.data.readers.sources import read_rows
from jaxrl.errors import ConfigError, DataError, EpisodeError
from tests import tiny
from tests.envs import chat
from tests.serving.agents import extends, make, play

pytestmark = pytest.mark.parity
OPPOSITES = tiny.ROOT / "examples/environments/opposites.py"
VOWELS, SECRET, VENDOR = (
    Path(__file__).parent / f"tasksets/{name}.py" for name in ("vowel_game", "secret_number", "vendor_defaults")
)
LOCAL_JUDGE = {"base_url": "http://127.0.0.1:1/v1"}


@pytest.fixture(autouse=True)
def stays_on_this_machine(monkeypatch):
    """Fails a test that would look a host up, connect to one, or have verifiers download its tools."""
    attempts = []

    def refuse(what):
        attempts.append(what)
        raise OSError(f"The tests refuse {what}.")

    def guarded(original, host_of):
        def call(*arguments, **options):
            host = host_of(*arguments)
            return original(*arguments, **options) if host in ("127.0.0.1", b"127.0.0.1") else refuse(host)

        return call

    monkeypatch.setattr(socket, "getaddrinfo", guarded(socket.getaddrinfo, lambda host, *_: host))
    monkeypatch.setattr(socket.socket, "connect", guarded(socket.socket.connect, lambda _, address: address[0]))
    monkeypatch.setattr("verifiers.v1.runtimes.base.Runtime.prepare_uv_script", lambda *_, **__: refuse("uv"))
    monkeypatch.delenv("PRIME_INFERENCE_URL", raising=False)
    yield
    assert not attempts


def rows_of(file, max_rows=None, **options):
    return read_rows(Source(path=f"verifiers:{file}", options=options, max_rows=max_rows), "data.train", DataConfig())


def test_a_tasksets_tasks_are_the_rows():
    train, test = rows_of(OPPOSITES), rows_of(OPPOSITES, split="test")
    assert (len(train), len(test)) == (36, 12)
    assert test[1].prompt == "What is the opposite of white? Reply with one word."
    assert (test[1].source, len(rows_of(VOWELS, max_rows=7))) == ("opposites", 7)


@pytest.mark.parametrize(("reply", "reward"), [("Black.", 1), ("white", 0), ("black or white", 0), ("", 0)])
def test_the_reward_is_the_tasks_own(reply, reward):
    row = rows_of(OPPOSITES, split="test")[1]
    episode, (turn,) = play(make("verifiers"), reply, row=row)
    assert turn.context == chat.encoder_of().encode(row)
    assert episode.score == episode.metrics["correct"] == reward


def test_an_environment_of_several_turns_keeps_the_sampled_ids_and_weighs_its_rewards():
    episode, (first, second) = play(make("verifiers"), "hello", "hello", row=rows_of(VOWELS, 1)[0])
    assert extends(second, first)
    assert (episode.score, episode.metrics["vowels"], episode.metrics["replies"]) == (2, 1, 2)


@pytest.mark.parametrize("limit", [{"max_turns": 1}, {"max_context_tokens": 48}])
def test_an_episode_that_meets_a_limit_is_still_scored(limit):
    episode, _ = play(make("verifiers", **limit), "hello", row=rows_of(VOWELS, 1)[0])
    assert (episode.score, episode.is_lost) == (2, False)


def test_the_model_calls_a_tool_server():
    call = '<tool_call>{"name":"safe_look","arguments":{"drawer":6}}</tool_call>'
    episode, (first, second) = play(make("verifiers"), call, "42", row=rows_of(SECRET)[0])
    opening = chat.encoder_of().decode_raw(first.context)
    assert "Says what is in a drawer." in opening and "Be brief." in opening and "bash" not in opening
    assert extends(second, first)
    assert (episode.messages[1], episode.score) == ({"role": "tool", "content": "42"}, 1)


def test_a_fault_in_a_reward_stops_the_run():
    with pytest.raises(EpisodeError, match=r"task 0: .*TaskError.*the door"):
        play(make("verifiers"), "hello", "crash", row=rows_of(VOWELS, 1)[0])


def test_episodes_leave_no_connection_open():
    factory = make("verifiers")
    row = rows_of(OPPOSITES)[0]
    play(factory, "cold", row=row)
    before = psutil.Process().num_fds()
    for _ in range(20):
        play(factory, "cold", row=row)
    assert psutil.Process().num_fds() < before + 10


def test_a_tiny_model_learns_an_environment(job):
    history = tiny.metrics_of(
        15,
        f"data.train={{path: 'verifiers:{VOWELS}', max_rows: 4}}",
        "environment={agent: verifiers, max_context_tokens: 32}",
        "rewards=[environment]",
        "rollout={prompts: 2, group_size: 8, max_new_tokens: 1, temperature: 1}",
    )
    rewards = [step["reward/mean"] for step in history]
    assert np.mean(rewards[:3]) < 0.4 < 0.8 < np.mean(rewards[-3:])


def test_the_shipped_config_trains_from_any_folder(job, tiny_model):
    changes = [f"model.path={tiny_model}", "rollout={prompts: 1, group_size: 2}", "run={dir: run, steps: 1}"]
    jaxrl.run_training(jaxrl.load_config("verifiers", changes))
    assert tiny.read_metrics()[-1]["eval/episode/turns"] == 1


@pytest.mark.parametrize(
    ("file", "taskset", "options", "message"),
    [
        (VENDOR, {}, {}, r"taskset.judge would send the model's replies to pinference.ai"),
        (VENDOR, {"judge": LOCAL_JUDGE}, {}, r"taskset.tools.runtime would run on another machine \(prime\)"),
        (OPPOSITES, {"task": {"judges": [{"id": "reference"}]}}, {}, "judges.0 would send"),
        (OPPOSITES, {}, {"agent": {"harness": {"id": "bash"}}}, "runs commands that the model writes"),
        (OPPOSITES, {}, {"id": "user-sim"}, r"2 are left to it \(assistant, user\)"),
        (OPPOSITES, {}, {"id": "user-sim", "user": {"client": {"type": "eval"}}}, "user.client would send"),
        (OPPOSITES, {}, {"agent": {"max_turn": 1}}, "environment.options.agent.max_turn is 1"),
        (OPPOSITES, {}, {"taskset": {"id": "other"}}, "environment.options.taskset cannot apply"),
    ],
)
def test_a_setting_that_would_leave_the_machine_or_cannot_work_is_refused_at_the_start(file, taskset, options, message):
    with pytest.raises(ConfigError, match=message):
        make("verifiers", options=options).encode(rows_of(file, **taskset)[0])


def test_a_judge_that_a_task_makes_by_itself_has_no_address():
    rows_of(OPPOSITES)
    from verifiers.v1 import Judge

    assert Judge().config.base_url.startswith("unset:")


def test_data_that_cannot_be_played_is_named():
    with pytest.raises(DataError, match=r"has no end. Set data.train.max_rows"):
        rows_of(VOWELS)
    with pytest.raises(ConfigError, match=r"data.train.options.split is 'dev'"):
        rows_of(OPPOSITES, split="dev")
    with pytest.raises(ConfigError, match="must already be installed"):
        rows_of("no_such_taskset")
    with pytest.raises(DataError, match="is no task of verifiers"):
        make("verifiers").encode(chat.ROW)
    wrapped = read_rows(f"verifiers:{OPPOSITES}", "data.train", DataConfig(input_template="Say: {prompt}"))
    with pytest.raises(DataError, match="input_template cannot apply"):
        make("verifiers").encode(wrapped[0])
