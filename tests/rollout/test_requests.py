"""Requests that come one by one, against a plain forward pass and against `Engine.generate`."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.data.turns import TurnLimits
from jaxrl.rollout.decode_step import DecodeStep
from jaxrl.rollout.engine import Engine
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.requests import Episode, Request
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.rollout.sizes import serving_sizes
from jaxrl.rollout.stops import StopCriteria
from jaxrl.sharding.devices import GIB, Device
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from tests import tiny

STOPS, LENGTH = {3, 50}, 320


def letters(ids):
    return "".join("abc"[id_ % 3] for id_ in ids)


@pytest.fixture
def engine(windowed):
    (model, params), mesh = windowed, make_mesh(MeshConfig())
    sizes = serving_sizes(InferenceModel(model), LENGTH, 16, mesh, Device(GIB, is_cpu=True), 0)
    # So few pages that requests are preempted, and so flat a cost that no other size is compiled.
    sizes = dataclasses.replace(
        sizes,
        buckets=(sizes.buckets[0]._replace(pages=24), sizes.buckets[1]._replace(pages=8, row_pages=4)),
        step_cost=sizes.step_cost._replace(fixed=1e12),
    )
    step = DecodeStep(InferenceModel(model), SamplingParams())
    return Engine(step, params, mesh, StopCriteria(STOPS, (), letters), sizes)


def ids(count, seed=0):
    return np.random.default_rng([count, seed]).integers(128, size=count).tolist()


def ask(prompt, seed=0, tokens=20, top=0, stop_ids=(), stop_strings=(), ignore_eos=True, **sampling):
    limits = TurnLimits(tokens, stop_ids, stop_strings, ignore_eos)
    key = np.array([0, seed], np.uint32)
    return Request(prompt, [Episode()], key, sampling=SamplingParams(**sampling), limits=limits, top_log_probs=top)


def answers(engine, requests, steps_between=0):
    for request in requests:
        engine.submit(request)
        for _ in range(steps_between):
            engine.step()
    while not engine.is_idle:
        engine.step()
    return [request.episodes[0].turns[0] for request in requests]


def logits_before(windowed, turns):
    rows = [[*turn.context, *turn.ids] for turn in turns]
    logits = np.array(jaxrl.forward(*windowed, [row + [0] * (LENGTH - len(row)) for row in rows]))
    return [row[len(turn.context) - 1 :][: len(turn.ids)] for row, turn in zip(logits, turns, strict=True)]


def mixed_requests():
    lengths = [1, 2, 9, 30, 127, 128, 129, 130, 200, 290]
    return [
        ask(ids(lengths[n % 10], n % 3), seed=n, tokens=5 + n, top=n % 4, temperature=[0, 0.5, 1, 2][n % 4])
        for n in range(25)
    ]


def test_each_request_is_sampled_at_its_own_temperature_in_its_own_context(windowed, engine):
    requests = mixed_requests()
    turns = answers(engine, requests)
    for request, turn, logits in zip(requests, turns, logits_before(windowed, turns), strict=True):
        want = np.asarray(jax.nn.log_softmax(logits / (request.sampling.temperature or 1)))
        assert len(turn.ids) == request.limits.max_new_tokens
        np.testing.assert_allclose(turn.log_probs, want[range(len(turn.ids)), turn.ids], atol=1e-4)
        if not request.sampling.temperature:
            assert turn.ids == logits.argmax(1).tolist()
        for top, row in zip(turn.choices, want, strict=True):
            assert list(top) == np.argsort(-row)[: request.top_log_probs].tolist()
            np.testing.assert_allclose(list(top.values()), row[list(top)], atol=1e-4)


def test_a_seed_gives_the_same_tokens_whenever_its_request_arrives(engine):
    together = answers(engine, mixed_requests())
    staggered = answers(engine, mixed_requests()[::-1], steps_between=1)[::-1]
    assert [turn.ids for turn in staggered] == [turn.ids for turn in together]
    assert len({tuple(turn.ids) for turn in answers(engine, [ask(ids(9), seed) for seed in range(5)])}) == 5


def test_each_request_has_its_own_filters_and_penalty(windowed, engine):
    settings = [{"top_k": 3}, {"top_p": 0.2}, {"min_p": 0.6}, {"top_k": 20, "top_p": 0.3}, {}]
    requests = [ask(ids(9), tokens=60, temperature=3.0, **filters) for filters in settings]
    *turns, penalised = answers(engine, [*requests, ask(ids(5, 1), temperature=0, repetition_penalty=3.0)])
    *all_logits, penalised_logits = logits_before(windowed, [*turns, penalised])
    ranks = []
    for filters, turn, logits in zip(settings, turns, all_logits, strict=True):
        probs = -np.sort(-np.asarray(jax.nn.softmax(logits / 3)))[:, : filters.get("top_k", 128)]
        mass_above = (probs.cumsum(1) - probs) / probs.sum(1, keepdims=True)
        is_kept = (mass_above < filters.get("top_p", 2)) & (probs >= filters.get("min_p", 0) * probs[:, :1])
        ranks.append((logits > logits[range(60), turn.ids][:, None]).sum(1))
        assert (ranks[-1] < is_kept.sum(1)).all()
        assert ranks[-1].any()
    assert ranks[-1].max() > 60
    for place, scores in enumerate(penalised_logits):
        seen = np.unique([*penalised.context, *penalised.ids[:place]])
        scores[seen] *= np.where(scores[seen] > 0, 1 / 3, 3)
        assert scores.argmax() == penalised.ids[place]


def test_each_request_has_its_own_stops(engine):
    def asked(**stops):
        return ask(ids(9), tokens=250, temperature=5.0, **stops)

    (free,) = answers(engine, [asked()])
    at_eos, at_id, at_string, late = answers(
        engine,
        [
            asked(ignore_eos=False),
            asked(stop_ids=[free.ids[10]]),
            asked(stop_strings=["abca"]),
            asked(stop_ids=range(128), min_new_tokens=6),
        ],
    )
    assert at_eos.ids == free.ids[: 1 + min(free.ids.index(id_) for id_ in STOPS & set(free.ids))]
    assert at_id.ids == free.ids[: 1 + free.ids.index(free.ids[10])]
    assert at_string.ids == free.ids[: letters(free.ids).index("abca") + 4]
    assert len(late.ids) == 7
    assert [turn.is_cut for turn in (free, at_eos, at_id, at_string)] == [True, False, False, False]


def test_a_shared_opening_and_an_earlier_conversation_are_not_computed_again(windowed, engine):
    system = ids(100)
    first, sibling = ask(system + ids(60)), ask(system + ids(7))
    reply, _ = answers(engine, [first, sibling])
    follow_up = ask([*reply.context, *reply.ids, *ids(15)])
    (turn,) = answers(engine, [follow_up])
    assert [request.cached_tokens for request in (first, sibling, follow_up)] == [0, 100, 160 + 19]
    want = np.asarray(jax.nn.log_softmax(*logits_before(windowed, [turn])))
    np.testing.assert_allclose(turn.log_probs, want[range(20), turn.ids], atol=1e-4)


def test_nothing_is_shared_between_two_salts(engine):
    requests = [dataclasses.replace(ask(ids(140), tokens=1), cache_salt=salt) for salt in "abab"]
    for request in requests:
        answers(engine, [request])
    assert [request.cached_tokens for request in requests] == [0, 0, 139, 139]


def test_an_aborted_request_frees_its_row_at_the_next_step(engine):
    requests = [ask(ids(9), seed, tokens=300) for seed in range(20)]
    for request in requests:
        engine.submit(request)
    for _ in range(3):
        engine.step()
    assert sum(request.episodes[0].partial is not None for request in requests) == 16
    for request in requests:
        request.is_aborted = True
    engine.step()
    assert engine.is_idle


def test_a_better_bucket_is_compiled_in_the_background_and_then_used(windowed):
    (model, params), mesh = windowed, make_mesh(MeshConfig())
    sizes = serving_sizes(InferenceModel(model), 2048, 16, mesh, Device(GIB, is_cpu=True), 0)
    sizes = dataclasses.replace(sizes, buckets=sizes.buckets[:1], step_cost=sizes.step_cost._replace(fixed=0))
    engine = Engine(DecodeStep(InferenceModel(model), SamplingParams()), params, mesh, StopCriteria(), sizes)
    (before,) = answers(engine, [ask(ids(30))])
    tiny.finish_compiling()
    (after,) = answers(engine, [ask(ids(30))])
    assert after.ids == before.ids
    assert engine._state.pool_sizes.full < sizes.pages / 8
