"""Cells that are stopped, and cells that are run again."""

import gc
import os
import signal
import weakref

import jax
import pytest

import jaxrl
from jaxrl.workers.model_state import ModelState
from tests import tiny
from tests.api.outcome import outcome

SETTINGS = {"algorithm": {"minibatches": 2}, "run": {"steps": 4, "save_every": 2}}


def interrupt(times=1):
    for _ in range(times):
        os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize(("when", "times", "kept"), [("scoring", 1, 3), ("updating", 1, 4), ("updating", 2, 2)])
def test_a_stopped_cell_carries_on_as_if_unbroken(make, monkeypatch, when, times, kept):
    pending, apply_gradients = [], ModelState.apply_gradients

    def reward(completions):
        if when == "scoring" and pending and trainer.steps_done == 3:
            interrupt(pending.pop())
        return tiny.share_of_vowels(completions)

    def stepped_and_interrupted(*given, **options):
        model_state = apply_gradients(*given, **options)
        if when == "updating" and pending and trainer.steps_done == 3:
            interrupt(pending.pop())
        return model_state

    monkeypatch.setattr(ModelState, "apply_gradients", stepped_and_interrupted)
    (unbroken := make(rewards=reward, **SETTINGS)).train()
    trainer = make(rewards=reward, **SETTINGS)
    pending.append(times)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == (signal.default_int_handler, 0)
    assert trainer.steps_done == len(trainer.history) == kept
    trainer.train()
    assert outcome(trainer) == outcome(unbroken)


def test_a_second_trainer_starts_afresh_and_the_first_goes_on_after_it(make):
    ppo = {"algorithm": "ppo", "lora": {"rank": 2}}
    (unbroken := make(**ppo)).train()
    first = make(**ppo)
    first.step()
    second = make(rewards=lambda completions: [1.0] * len(completions))
    assert second.step() | {"step": 1, "reward/mean": 1} == second.history[0]
    first.train()
    assert outcome(first) == outcome(unbroken)


def test_only_the_trainer_in_use_holds_device_memory(make):
    def held(kind):
        gc.collect()
        return sum(it.nbytes for it in jax.live_arrays() if it.sharding.memory_kind == kind)

    make().step()
    before = {kind: held(kind) for kind in ("device", "pinned_host")}
    first = make()
    first.step()
    one = held("device") - before["device"]
    second = make()
    second.step()
    assert held("device") - before["device"] == one > 0
    assert held("pinned_host") - before["pinned_host"] == one
    gone = weakref.ref(first)
    del first, second
    assert gone() is None
    assert {kind: held(kind) for kind in before} == before


def test_a_reward_may_ask_another_trainer(make):
    def agrees(prompts, completions):
        theirs = judge.generate(prompts[::4], group_size=4)
        return [len(set(text) & set(other.text)) for text, other in zip(completions, theirs, strict=True)]

    judge, trainer = make(), make(rewards=agrees)
    trainer.train()
    assert [line["update/applied"] for line in trainer.history] == [1, 1, 1]


def test_a_named_folder_resumes_but_never_mixes_two_runs(make):
    def scaled(factor):
        return lambda completions: [factor * share for share in tiny.share_of_vowels(completions)]

    run = {"dir": "named", "steps": 4, "save_every": 1}
    first = make(rewards=scaled(1), run=run)
    first.train(2)
    with pytest.raises(jaxrl.JaxrlError, match="holds a run with other settings: rewards"):
        make(rewards=tiny.share_of_vowels, run=run)
    second = make(rewards=scaled(1), run=run)
    assert second.step()["step"] == 3
    with pytest.raises(jaxrl.JaxrlError, match="by another trainer"):
        first.step()
    assert [line["step"] for line in tiny.read_metrics("named")] == [1, 2, 3]
