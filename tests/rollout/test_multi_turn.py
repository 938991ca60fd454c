"""Episodes of several turns, against a plain forward pass over each turn's whole context."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.config.sections import UpdateConfig
from jaxrl.data.turns import TurnLimits
from jaxrl.models.trainable import SplitParams
from jaxrl.rollout import engine
from jaxrl.rollout.config import RolloutConfig
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.rollout.sizes import choose_sizes
from jaxrl.rollout.stops import StopCriteria
from jaxrl.sharding.devices import GIB, Device
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from jaxrl.workers.policy import Policy
from jaxrl.workers.runner import ModelRunner
from jaxrl.workers.update_sizes import Workload, choose_update_sizes

CPU, GROUP, STOPS = Device(GIB, is_cpu=True), 3, {3, 50, 99, 120, 17, 64}
PROMPTS = [[9, 8, *np.random.default_rng(n).integers(128, size=n).tolist()] for n in (3, 14, 7, 5, 12)]
POOL = ThreadPoolExecutor(4)


class Script:
    """Adds an observation after each turn. Some episodes forget half of their last reply, or the end of the prompt."""

    limits = TurnLimits()

    def __init__(self, number, forgets=True):
        self.opening = self.context = PROMPTS[number // GROUP] + [number] * (number % 4 == 3)
        self.rng, self.left, self.forgets = np.random.default_rng(number), 1 + number % 4, forgets and number % 3

    def reply(self, turn):
        return POOL.submit(self.next_context, turn.ids)

    def next_context(self, ids):
        self.left -= 1
        kept = [self.context + ids, self.context + ids[len(ids) // 2 :], self.context[:-2] + ids][self.forgets]
        self.context = kept + self.rng.integers(128, size=self.rng.choice([1, 5, 23, 40])).tolist()
        return self.context if self.left else None


def converse(model, params, interactions=None, stops=None, **settings):
    config = RolloutConfig(prompts=len(PROMPTS), group_size=GROUP, max_new_tokens=20, temperature=0.7, **settings)
    mesh, policy = make_mesh(MeshConfig()), Policy(InferenceModel(model), SamplingParams.of(config))
    sizes = choose_sizes(policy.inference_model, config, 16, mesh, CPU, 0, longest_context=200)
    interactions, key = interactions or list(map(Script, range(len(PROMPTS) * GROUP))), jax.random.key(0)
    return engine.Engine(policy.decode_step, params, mesh, stops or StopCriteria(STOPS), sizes).generate(
        PROMPTS, key, interactions
    )


@pytest.fixture(scope="module")
def rollout(windowed):
    return converse(*windowed)


def assert_sampled_in_context(model, params, rollout):
    turns = [turn for episode in rollout.turns for turn in episode]
    rows = [turn.context + turn.ids for turn in turns]
    logits = jaxrl.forward(model, params, [row + [0] * (220 - len(row)) for row in rows])
    for turn, log_softmax in zip(turns, np.asarray(jax.nn.log_softmax(logits / 0.7)), strict=True):
        want = log_softmax[len(turn.context) - 1 + np.arange(len(turn.ids)), turn.ids]
        np.testing.assert_allclose(turn.log_probs, want, atol=1e-4)


def test_each_turn_is_sampled_in_the_context_that_it_was_given(windowed, rollout):
    assert [len(turns) for turns in rollout.turns] == [1 + number % 4 for number in range(15)]
    assert {turn.is_cut for turns in rollout.turns for turn in turns} == {True, False}
    assert_sampled_in_context(*windowed, rollout)


def test_a_pass_replays_the_turns_and_sees_only_their_sampled_tokens(windowed, rollout):
    (model, params), mesh = windowed, make_mesh(MeshConfig())
    segments = [len(completion) for completion in rollout.segments]
    assert {count for number, count in enumerate(segments) if number % 3 == 0} == {1}
    assert max(segments) == 4
    workload = Workload(len(PROMPTS), GROUP, 16, 256, is_sampled=True, segments=2)
    sizes = choose_update_sizes(model, "plain", UpdateConfig(), workload, mesh, CPU, 0)
    passes = ModelRunner(Policy(InferenceModel(model), SamplingParams(temperature=0.7)), sizes, mesh)
    np.testing.assert_allclose(
        passes.compute_outputs(SplitParams(params, {}), rollout)(), rollout.sampler_log_probs, atol=1e-4
    )
    assert rollout.completion_ids == [[id_ for turn in turns for id_ in turn.ids] for turns in rollout.turns]


@pytest.mark.parametrize("settings", [{"slots": 2}, {"cache_tokens": 224}], ids=["few slots", "cache runs out"])
def test_turns_do_not_depend_on_slots_or_cache(windowed, rollout, settings):
    other = converse(*windowed, **settings)
    np.testing.assert_array_equal(other.token_ids, rollout.token_ids)
    np.testing.assert_allclose(other.sampler_log_probs, rollout.sampler_log_probs, atol=1e-4)


def test_a_stop_string_ends_a_turn_and_what_was_drawn_after_it_is_forgotten(windowed):
    stops = StopCriteria({3}, ["aa"], lambda ids: "".join("abc"[id_ % 3] for id_ in ids))
    rollout = converse(*windowed, stops=stops)
    texts = [stops.decode_raw(turn.ids) for turns in rollout.turns for turn in turns]
    assert all("aa" not in text[:-1] for text in texts)
    assert sum(text.endswith("aa") for text in texts) > 10
    assert_sampled_in_context(*windowed, rollout)


def test_a_turn_that_extends_the_last_one_keeps_its_cache(windowed, monkeypatch):
    begin, kept = engine.MultiTurnTracker._begin_turn, []

    def watched(tracker, episode, prompt, context, limits, host, at):
        begin(tracker, episode, prompt, context, limits, host, at)
        for last in episode.turns[-1:]:
            kept.append(host.prompt_length[at] + host.cached[at] == len(last.context) + len(last.ids) - 1)

    monkeypatch.setattr(engine.MultiTurnTracker, "_begin_turn", watched)
    converse(*windowed, [Script(number, forgets=False) for number in range(15)])
    assert kept == [True] * 21


def test_other_episodes_go_on_while_one_waits_for_its_partner(windowed):
    interactions, slow, others_are_over = list(map(Script, range(15))), Future(), threading.Event()
    interactions[0].reply = lambda turn: slow

    def release_when_last(turn, reply=interactions[3].reply):
        if interactions[3].left == 1:
            others_are_over.set()
            slow.set_result(None)
        return reply(turn)

    interactions[3].reply = release_when_last
    watchdog = threading.Timer(120, slow.set_result, [None])
    watchdog.start()
    try:
        converse(*windowed, interactions)
    finally:
        was_in_time = watchdog.is_alive()
        watchdog.cancel()
    assert was_in_time
    assert others_are_over.is_set()
