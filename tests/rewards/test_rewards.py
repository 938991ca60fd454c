import asyncio
import re

import numpy as np
import pytest

from jaxrl.data.rows import Row
from jaxrl.errors import DataError, JaxrlError, RewardError
from jaxrl.rewards.config import RewardConfig
from jaxrl.rewards.manager import RewardManager
from jaxrl.rewards.reward import TrainerState

CHAT = [{"role": "user", "content": "q"}]
ROWS = [Row("p", {"answer": "x", "level": 1}, "line 1"), Row(CHAT, {"answer": "y", "level": 2}, "line 2")]


@pytest.fixture
def score(tmp_path):
    def score(source, *weights, rows=ROWS):
        """Scores two completions with the functions f0, f1 and so on of `source`."""
        (tmp_path / "mine.py").write_text(source)
        configs = [RewardConfig(name=f"{tmp_path}/mine.py:f{n}", weight=w) for n, w in enumerate(weights or [1])]
        reward_manager = RewardManager(configs, "answer")
        reward_manager.check(rows)
        return reward_manager(rows, ["x", "z"], [[7, 2], [8]], TrainerState(3, 10, 0.5))

    return score


def test_a_reward_is_called_as_trl_calls_it(score):
    scores = score("""
def f0(log_metric, log_extra, trainer_state, **rest):
    log_extra("given", [rest, (trainer_state.global_step, trainer_state.max_steps, trainer_state.epoch)])
    log_metric("mine", 1)
    log_metric("mine", 2)
    return [True, 0]
""")
    given = {
        "prompts": ["p", CHAT],
        "completions": ["x", [{"role": "assistant", "content": "z"}]],
        "completion_ids": [[7, 2], [8]],
        "answer": ["x", "y"],
        "level": [1, 2],
    }
    assert scores.extras == {"given": [given, (3, 10, 0.5)]}
    assert scores.metrics == {"mine": 1.5}
    assert scores.total.tolist() == [1, 0]


def test_terms_are_weighted_and_no_score_is_not_a_zero(score):
    source = """
import numpy
def f0(level): return numpy.array([level[0] + 1, numpy.nan])
async def f1(completions): return [3, None]
def f2(**_): return [None, None]
"""
    np.testing.assert_array_equal(score(source, 1, 0.5, 9).total, [3.5, np.nan])


def test_rewards_run_together_and_a_plain_one_may_use_signals(score):
    source = """
import asyncio, signal, threading
meeting, both = threading.Barrier(2, timeout=60), asyncio.Barrier(2)
def f0(**_):
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    meeting.wait()
    return [1, 0]
async def f1(**_):
    await asyncio.wait_for(both.wait(), 60)
    await asyncio.to_thread(meeting.wait)
    return [10, 0]
class Waiting:
    async def __call__(self, **_):
        await asyncio.wait_for(both.wait(), 60)
        return [100, 0]
f2 = Waiting()
f3 = lambda **_: asyncio.sleep(0, [1000, 0])
"""
    assert score(source, 1, 1, 1, 1).total.tolist() == [1111, 0]


def test_an_async_reward_works_where_a_loop_is_running_as_in_a_notebook(score):
    async def cell():
        return score("async def f0(**_): return [1, 2]")

    assert asyncio.run(cell()).total.tolist() == [1, 2]


def test_a_reward_cannot_change_what_others_see(score):
    source = """
def f0(prompts, completions):
    prompts[1].extend(completions[1])
    return [0, 0]
def f1(prompts): return [len(prompt) for prompt in prompts]
"""
    assert score(source, 1, 1).total.tolist() == [1, 1]
    assert len(CHAT) == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f0(**_):\n    raise KeyError('my text')", r"raised KeyError: 'my text' \(.*mine.py, line 2\)"),
        ("def f0(**_): raise SystemExit(0)", "raised SystemExit"),
        ("async def f0(**_):\n    raise SystemExit('my text')", r"raised SystemExit: my text \(.*mine.py, line 2\)"),
        ("def f0(**_): return [1]", "each of the 2 completions, and this has 1"),
        ("def f0(**_): return 1.0", "should return a list"),
        ("def f0(**_): pass", "returned None"),
        ("def f0(**_): return ['1', '0']", "a number or None"),
        ("def f0(**_): return [0, float('-inf')]", "returned -inf for line 2"),
        ("def f0(solution, **_): pass", "missing a required argument: 'solution'.*answer, level"),
        ("def f00(**_): pass", "has no function f0. Did you mean f00"),
        ("def f0(:", r"SyntaxError.*line 1"),
        ("import no_such_package", "No module named 'no_such_package'"),
    ],
)
def test_a_faulty_reward_is_named_with_its_fault(score, source, message):
    with pytest.raises(RewardError, match=f"rewards.0.*{message}"):
        score(source)


@pytest.mark.parametrize(
    ("name", "message"), [("exact_macth", "Did you mean exact_match?"), ("absent.py:f", "no file absent.py")]
)
def test_an_unknown_reward_is_refused(name, message):
    with pytest.raises(JaxrlError, match=re.escape(message)):
        RewardManager([RewardConfig(name=name)], "answer")


def test_a_column_may_not_hide_an_argument(score):
    with pytest.raises(DataError, match="column 'completions'"):
        score("def f0(**_): pass", rows=[Row("p", {"completions": []}, "line 1")])
