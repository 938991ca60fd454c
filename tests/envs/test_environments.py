"""The protocol, and what happens when an environment does not keep to it."""

import asyncio
import dataclasses
import errno
import socket
import sqlite3
import threading
import urllib.request
from asyncio import IncompleteReadError

import httpx2
import numpy as np
import pytest

from jaxrl.config.loading import dump_config, load_config
from jaxrl.data.turns import Turn
from jaxrl.errors import ConfigError, DataError, EpisodeError, JaxrlError
from tests import tiny
from tests.envs.chat import END, ROW, WAIT, Scripted, encoder_of, ids_of, make, observed, play, say


def having(**methods):
    return type("Game", (Scripted,), methods)


def fail(*_):
    raise LookupError("no luck")


def test_a_class_in_a_file_gets_its_options_and_the_columns_that_it_names(tmp_path):
    (tmp_path / "game.py").write_text(
        "class Game:\n"
        "    def __init__(self, words): self.words = words\n"
        "    def reset(self, prompt, answer, seed): return f'{prompt} {answer} {seed} {self.words.pop()}'\n"
        "    def step(self, action): return '', True\n"
    )
    environments = make(name=f"{tmp_path}/game.py:Game", options={"words": ["a", "b"]})
    rows = [ROW, dataclasses.replace(ROW, columns={"answer": "x", "seed": 9, "other": 1}, system_prompt="Be brief.")]
    with environments.started(rows, [5, 6]) as agent_loops:
        first, second = (encoder_of().decode_raw(agent_loop.opening) for agent_loop in agent_loops)
        assert say(agent_loops[0], "hi") is None
    assert "Begin. 42 5 b" in first and "Begin. x 9 b" in second and "Be brief." in second
    assert not environments.has_score and agent_loops[0].score is None
    with pytest.raises(
        EpisodeError, match=r"Game cannot be reset on train.jsonl, line 7: .*'answer'.*given prompt, seed"
    ):
        environments.encode(dataclasses.replace(ROW, columns={}))


def test_async_methods_work_and_cannot_change_the_row():
    class Game:
        async def reset(self, **columns):
            columns["items"].append("!")
            return [{"role": "system", "content": " ".join(sorted(columns))}, {"role": "user", "content": "Go"}]

        async def step(self, action):
            self.metrics = {"letters": len(action)}
            return [action.upper(), np.bool_(action == "end")]

        async def score(self):
            return np.float32(0.5)

    row = dataclasses.replace(ROW, columns={"items": []})
    agent_loop = play(make(name=Game), "hi", "end", row=row)
    assert "system\nitems prompt seed" in agent_loop.transcript and row.columns == {"items": []}
    assert (observed(agent_loop), agent_loop.score, agent_loop.metrics["letters"]) == (["HI"], 0.5, 3)


def test_an_instance_stays_on_one_thread():
    class Database:
        def reset(self):
            self.connection = sqlite3.connect(":memory:")

        def step(self, action):
            return str(self.connection.execute(action).fetchone()), False

        def close(self):
            self.connection.close()

    assert observed(play(make(name=Database), "select 1", "select 2")) == ["(1,)", "(2,)"]


def test_as_many_calls_run_at_once_as_is_allowed_and_reply_does_not_wait():
    together, begin, running, counts = threading.Barrier(3, timeout=WAIT), threading.Event(), set(), []

    def meet(self):
        running.add(self)
        together.wait()
        counts.append(len(running))
        together.wait()
        running.remove(self)

    def step(self, action):
        assert begin.wait(WAIT)
        meet(self)
        return "", True

    with make(name=having(reset=meet, step=step), concurrency=3).started([ROW] * 6, [0] * 6) as agent_loops:
        futures = [agent_loop.reply(Turn([], ids_of(END))) for agent_loop in agent_loops]
        begin.set()
        assert [future.result(WAIT) for future in futures] == [None] * 6
    assert counts == [3] * 12


@pytest.mark.parametrize("method", ["step", "score"])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_timeout_loses_the_episode_and_it_is_still_closed(method, is_async):
    closed = threading.Event()
    hang = {method: lambda *_: asyncio.sleep(WAIT) if is_async else closed.wait()}
    game = having(close=lambda _: closed.set(), **hang)
    agent_loop = play(make(name=game, options={"observations": []}, timeout=0.5), "hi")
    assert (agent_loop.truncated, agent_loop.score, agent_loop.metrics["timeouts"]) == (True, None, 1)
    assert agent_loop.is_lost and closed.is_set() and agent_loop.transcript.endswith(f"hi{END}\n")


@pytest.fixture
def dead_url():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


@pytest.mark.parametrize("fetch", [urllib.request.urlopen, httpx2.get])
@pytest.mark.parametrize("method", ["reset", "step", "score", "close"])
def test_a_failed_connection_costs_its_episode(method, fetch, dead_url, caplog):
    game = having(**{method: lambda *_: fetch(dead_url)})
    agent_loop = play(make(name=game, options={"observations": []}), "hi")
    assert (agent_loop.is_void, agent_loop.is_lost) == (method == "reset", method in ("step", "score"))
    assert agent_loop.metrics["failed_connections"] == (method != "close")
    assert f"{method} raised" in caplog.text


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EHOSTUNREACH, "no route"),
        ExceptionGroup("", [ConnectionResetError()]),
        IncompleteReadError(b"", 1),
    ],
    ids=repr,
)
def test_a_connection_fails_in_other_ways_too(error):
    def step(self, action):
        raise error if action == "fail" else ExceptionGroup("", [error, FileNotFoundError()])

    assert play(make(name=having(step=step)), "fail").is_lost
    with pytest.raises(EpisodeError, match="step raised"):
        play(make(name=having(step=step)), "and have a bug")


def test_many_failed_connections_in_a_row_are_an_error():
    def step(self, action):
        if action == "fail":
            raise RuntimeError("no server") from ConnectionResetError()
        return "", True

    environments = make(name=having(step=step))
    for reply in [*["fail"] * 15, "work", *["fail"] * 15]:
        play(environments, reply)
    with pytest.raises(EpisodeError, match=r"no server.*16 failed connections in a row"):
        play(environments, "fail")


def test_a_reset_that_hangs_is_an_error_and_a_close_a_warning(caplog):
    release = threading.Event()
    with pytest.raises(EpisodeError, match=r"line 7: reset took longer than environment\.timeout"):
        play(make(name=having(reset=lambda _: release.wait()), timeout=0.5))
    play(make(name=having(close=lambda _: release.wait()), timeout=0.5))
    release.set()
    assert "close took longer than environment.timeout" in caplog.text


def test_a_call_that_never_returns_does_not_keep_the_process_alive():
    program = (
        "import asyncio, threading; from jaxrl.envs.threads import SerialExecutor, submit\n"
        "print(repr(submit(SerialExecutor(asyncio.Semaphore(), 0.1).call(threading.Event().wait)).exception()))"
    )
    assert tiny.python("-c", program).stdout == "TimeoutError()\n"


def test_after_an_error_every_instance_is_closed():
    closed, entered, release = [], threading.Event(), threading.Event()

    def reset(self, seed):
        self.seed = seed
        assert seed != 1

    def step(self, action):
        entered.set()
        release.wait()

    environments = make(name=having(reset=reset, step=step, close=lambda self: closed.append(self.seed)))
    with pytest.raises(EpisodeError, match="reset raised AssertionError"), environments.started([ROW] * 3, [0, 1, 2]):
        pytest.fail("it started")
    with pytest.raises(KeyboardInterrupt), environments.started([ROW] * 2, [3, 4]) as agent_loops:
        agent_loops[0].reply(Turn([], ids_of(END)))
        entered.wait(WAIT)
        raise KeyboardInterrupt
    release.set()
    assert sorted(closed) == [0, 1, 2, 3, 4]


async def cancelled(*_):
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("methods", "told"),
    [
        *(({name: fail}, f"{name} raised LookupError: no luck") for name in ("reset", "step", "score", "close")),
        ({"step": lambda *_: next(iter(()))}, "step raised StopIteration"),
        ({"step": cancelled}, "step raised CancelledError"),
        ({"step": lambda *_: ("seen", 1.0, False)}, "it should return a text, and True or False"),
        ({"step": lambda *_: (None, False)}, "it should return a text, and True or False"),
        ({"score": lambda _: "1"}, "score returned '1'"),
        ({"score": lambda _: np.inf}, "score returned inf"),
        ({"metrics": {"a": "b"}}, "should be a dict of numbers"),
        ({"reset": lambda _: ("system", "user")}, "should be text or a list of chat messages"),
    ],
)
def test_a_fault_names_the_environment_and_the_row(methods, told):
    with pytest.raises(JaxrlError, match=f"environment .*:Game, on train.jsonl, line 7: .*{told}"):
        play(make(name=having(**methods), options={"observations": []}), "hi")


def test_an_opening_is_not_wrapped_twice():
    with pytest.raises(DataError, match=r"opening for train.jsonl, line 7 already holds"):
        play(make(name=having(reset=lambda _: f"Hi{END}")))


@pytest.mark.parametrize(
    ("config", "told"),
    [
        ({"name": fail}, "should be a class with the methods reset and step"),
        ({"name": having(step=None)}, "should be a class with the methods reset and step"),
        ({"name": Scripted, "options": {"size": 1}}, "options do not suit .*Scripted.*'size'"),
        ({"name": "vault", "options": {"digit": 1}}, "options.digit is not an option. Did you mean digits"),
        ({"name": "vault", "options": {"digits": 0}}, "options.digits is 0"),
        ({"name": "search"}, "options.corpus is missing"),
        ({"name": "search", "options": {"corpus": "absent.jsonl"}}, "options.corpus: cannot read absent.jsonl"),
        ({"name": "vault", "max_context_tokens": 16}, "leaves no room for a prompt"),
        ({"name": "vault", "template": None}, "needs a chat template"),
    ],
)
def test_an_environment_that_cannot_work_is_refused(config, told):
    with pytest.raises(JaxrlError, match=told):
        make(**config)


@pytest.mark.parametrize(
    ("override", "told"),
    [
        ("environment.name=serch", "environment.name is 'serch'.*Did you mean search"),
        ("environment.tools=[calc]", "environment.tools.0 is 'calc'"),
        ("environment.max_turns=3", "max_turns cannot apply"),
        ("environment.options.a=1", "options cannot apply"),
    ],
)
def test_bad_settings_are_refused(override, told):
    with pytest.raises(ConfigError, match=told):
        load_config(None, ["model.path=x", override])


def test_a_saved_config_names_the_class_and_the_functions(tmp_path):
    config = load_config(model={"path": "x"}, environment={"name": Scripted, "tools": [fail], "options": {"a": [1]}})
    (tmp_path / "config.yaml").write_text(dump_config(config))
    saved = load_config(tmp_path / "config.yaml")
    assert saved.environment.name == "tests.envs.chat:Scripted" and saved.environment.tools[0].endswith(":fail")
    assert saved.by_key() == config.by_key() and hash(saved.environment) == hash(config.environment)
