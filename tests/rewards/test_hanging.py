"""Reward functions that never return."""

import asyncio
import concurrent.futures
import logging
import re
import signal
import threading

import pytest

import jaxrl
from jaxrl.errors import RewardError
from jaxrl.rewards import watchdog
from tests import tiny
from tests.rewards.scoring import make_reward_manager, score


def waits(completions):
    threading.Event().wait()


def spins(completions):
    while True:
        pass


def backtracks(completions):
    return [bool(re.fullmatch("(a+)+b", "a" * 99))]


def hides_the_stop(completions):
    try:
        threading.Event().wait()
    except BaseException:  # noqa: BLE001
        return [0]


async def awaits(completions):
    await asyncio.Event().wait()


def wraps(completions):
    return awaits(completions)


def on_a_thread(function, *arguments):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@pytest.mark.parametrize("function", [waits, spins, backtracks, hides_the_stop, awaits, wraps])
def test_a_function_is_stopped_at_its_timeout(function):
    with pytest.raises(
        RewardError, match=rf"{function.__name__}\) did not return within 0.2 seconds.*rewards.0.timeout"
    ):
        score({"name": function, "timeout": 0.2}, "a")
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)


def test_an_async_function_that_blocks_its_loop_is_given_up_on(monkeypatch):
    async def blocks(completions):
        release.wait()

    release = threading.Event()
    monkeypatch.setattr("jaxrl.rewards.background._CLEANUP_SECONDS", 0)
    try:
        with pytest.raises(RewardError, match="did not return within"):
            score({"name": blocks, "timeout": 0.2}, "a")
    finally:
        release.set()


@pytest.mark.parametrize("function", [waits, awaits])
def test_the_timeout_holds_on_any_thread(function):
    with pytest.raises(RewardError, match="did not return within"):
        on_a_thread(score, {"name": function, "timeout": 0.2}, "a")


def test_within_its_timeout_a_function_scores_fails_and_uses_signals_as_without_one():
    def inverse(completions):
        return [1 / len(text) for text in completions]

    def alarmed(completions):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return [signal.alarm(0) + 1]

    reward_manager = make_reward_manager({"name": inverse, "timeout": 600})
    assert score(reward_manager, "ab") == on_a_thread(score, reward_manager, "ab") == 0.5
    with pytest.raises(RewardError, match="raised ZeroDivisionError"):
        on_a_thread(score, reward_manager, "")
    assert score({"name": alarmed, "timeout": 600}, "a") == 1


@pytest.mark.parametrize("is_async", [False, True])
def test_a_long_wait_is_announced_while_it_lasts(monkeypatch, is_async):
    def slow(completions):
        return [heard.wait(60)]

    async def slow_async(completions):
        return await asyncio.to_thread(slow, completions)

    heard, said, handler = threading.Event(), [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage()) or heard.set()
    monkeypatch.setattr(watchdog, "PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(watchdog.logger, "handlers", [handler])
    assert score(slow_async if is_async else slow, "a") == 1
    assert re.fullmatch(
        r"Still waiting for rewards.0 \(.*:slow\w*\) after 0.1 seconds. rewards.0.timeout sets.*", said[0]
    )


def test_a_run_that_timed_out_is_saved_and_resumes_with_another_timeout(job):
    def reward(completions, trainer_state):
        return waits(completions) if trainer_state.global_step == 2 and hangs.is_set() else [0] * len(completions)

    (hangs := threading.Event()).set()
    with pytest.raises(RewardError, match="did not return within"):
        jaxrl.run_training(jaxrl.load_config("job.yaml", rewards=[{"name": reward, "timeout": 5}]))
    hangs.clear()
    trainer = jaxrl.Trainer("job.yaml", rewards=reward)
    assert trainer.steps_done == 2
    trainer.train()
    assert [line["step"] for line in tiny.read_metrics()] == [1, 2, 3]
