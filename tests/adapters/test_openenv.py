"""OpenEnv's environments, in this process and behind its own server on loopback."""

import contextlib
import importlib
import socket
import sys
import threading
import time

import pydantic
import pytest

from jaxrl.errors import ConfigError, EpisodeError
from tests.adapters.test_gym import BLANK, play_together
from tests.envs.chat import make, observed, play, say

parity = pytest.mark.parity


@contextlib.contextmanager
def serving(app):
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        while thread.is_alive() and not server.started:
            time.sleep(0.01)

        def stop():
            server.should_exit = True
            thread.join()

        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", stop
        finally:
            stop()


@pytest.fixture(scope="module")
def package():
    pytest.importorskip("openenv.core", exc_type=ImportError)


@pytest.fixture(scope="module")
def example(package):
    return importlib.import_module("examples.environments.number_guess")


@pytest.fixture(scope="module")
def board(package):
    """An async environment whose actions and observations have several fields, and a function that makes its app."""
    from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

    class Move(Action):
        row: int = pydantic.Field(ge=0)
        column: int

    class View(Observation):
        moves: list[int]
        level: str

    class Board(Environment[Move, View, State]):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = State()

        def reset(self, seed=None, answer="easy"):
            self.moves, self.level = [], answer
            return View(moves=[], level=answer, metadata={"solution": "SECRET"})

        def step(self, action):
            raise AssertionError

        async def step_async(self, action):
            self.moves.append(action.row // action.column)
            return View(moves=self.moves, level=self.level, reward=0.5, done=len(self.moves) == 2)

    return Board, lambda sessions: create_fastapi_app(Board, Move, View, max_concurrent_envs=sessions)


@contextlib.contextmanager
def opened(where, env_class, app, **config):
    if where == "here":
        yield make(api="openenv", name=env_class, **config)
    else:
        with serving(app) as (url, _):
            yield make(api="openenv", url=url, **config)


@parity
@pytest.mark.parametrize("where", ["here", "served"])
def test_episodes_played_at_once_go_as_the_class_itself_plays_them(where, example):
    seeds = list(range(8)) * 2
    with opened(where, example.NumberGuess, example.make_app(), max_turns=3) as environments:
        episodes = play_together(environments, seeds, "573")
    for seed, (transcript, score) in zip(seeds, episodes, strict=True):
        own = example.NumberGuess()
        seen = [own.reset(seed)]
        while len(seen) <= 3 and not seen[-1].done:
            seen.append(own.step(example.GuessAction(text="573"[len(seen) - 1])))
        assert [part.partition("<")[0] for part in transcript.split("user\n")[1:]] == [one.hint for one in seen[:-1]]
        assert score == (seen[-1].reward or 0)
    assert {score for _, score in episodes} == {0, 1}


@parity
@pytest.mark.parametrize("where", ["here", "served"])
def test_an_action_of_several_fields_is_json_and_a_bad_one_is_answered(where, board):
    with opened(where, board[0], board[1](4)) as environments:
        good = 'So:\n```json\n{"row": 6, "column": 2}\n```'
        episode = play(environments, "up", '{"row": -1, "column": 1}', good, good)
        with pytest.raises(EpisodeError, match=r"line 7: step raised .*by zero"):
            play(environments, '{"row": 1, "column": 0}')
    assert observed(episode) == [
        "Error: reply with one JSON object, with the keys row, column",
        "Error: row: Input should be greater than or equal to 0",
        '{"moves": [3], "level": "42"}',
    ]
    assert (episode.score, episode.metrics["invalid_actions"]) == (1, 2) and "SECRET" not in episode.transcript


@parity
def test_a_server_needs_a_session_for_each_episode_and_gets_them_back(board, monkeypatch):
    monkeypatch.setattr("jaxrl.envs.adapters.openenv_client._PAUSES_WHEN_FULL", (0.05, 0.2, 0.2))
    with opened("served", None, board[1](2), max_turns=1) as environments:
        for _ in range(5):
            play_together(environments, [0, 0], "a")
        with pytest.raises(EpisodeError, match=r"allows 2 sessions.* Raise its max_concurrent_envs"):
            play_together(environments, [0, 0, 0], "a")


@parity
def test_an_episode_whose_server_goes_away_is_lost_and_a_server_that_is_down_is_named(example):
    with serving(example.make_app()) as (url, stop):
        environments = make(api="openenv", url=url)
        with environments.started([BLANK], [0]) as (agent_loop,):
            stop()
            assert say(agent_loop, "1") is None
    assert agent_loop.is_lost and agent_loop.metrics["failed_connections"] == 1
    assert play(environments, "1").is_void
    with pytest.raises(EpisodeError, match=r"environment.url: .* does not answer as a server of OpenEnv"):
        make(api="openenv", url=url)


@parity
def test_an_mcp_environment_is_played_through_parse_action(package):
    from fastmcp import FastMCP
    from openenv.core.env_server import Observation, State
    from openenv.core.env_server.mcp_environment import MCPEnvironment

    class Mirror(MCPEnvironment):
        state = State()

        def __init__(self):
            server = FastMCP("mirror")
            server.tool(lambda text: text[::-1], name="mirror")
            super().__init__(server)

        def reset(self, seed=None):
            return Observation()

        def _step_impl(self, action, timeout_s=None):
            raise AssertionError

    with pytest.raises(ConfigError, match=r"takes MCP tool calls.* Set environment.parse_action"):
        make(api="openenv", name=Mirror)
    environments = make(
        api="openenv",
        name=Mirror,
        parse_action=lambda reply: {"type": "call_tool", "tool_name": "mirror", "arguments": {"text": reply}},
    )
    assert "desserts" in observed(play(environments, "stressed"))[0]


def test_a_missing_package_and_a_doubtful_address_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "openenv", None)
    with pytest.raises(ConfigError, match=r"needs openenv, .* 'jaxrl\[openenv\]'"):
        make(api="openenv", name="examples.environments.number_guess:NumberGuess")
    with pytest.raises(ConfigError, match=r"environment.url should be .* without a password"):
        make(api="openenv", url="http://me:secret@127.0.0.1:1")
    with pytest.raises(ConfigError, match=r"environment.url cannot apply: it needs environment.api: openenv"):
        make(url="http://127.0.0.1:1")
