import dataclasses

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.models.decoder import Decoder
from jaxrl.models.families import describe
from jaxrl.rollout.buckets import DecodeBucket
from jaxrl.rollout.config import RolloutConfig
from jaxrl.rollout.decode_step import DecodeInputs, DecodeStep
from jaxrl.rollout.engine import Engine
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.programs import engine_programs, trace_programs
from jaxrl.rollout.requests import as_batch, group_requests
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.rollout.sizes import bucket_length, choose_sizes
from jaxrl.rollout.stops import StopCriteria
from jaxrl.rollout.trackers.single_turn import SingleTurnTracker
from jaxrl.sharding.compilation import Program
from jaxrl.sharding.devices import GIB, Device
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from tests import tiny

CPU, ACCELERATOR = Device(GIB, is_cpu=True), Device(GIB, is_cpu=False)
PROMPTS = [[9, 8, *np.random.default_rng(n).integers(128, size=n).tolist()] for n in (1, 14, 7, 3, 12, 9, 5)]
STOPS = {3, 50, 99, 120}


def run(model, params, prompts, stops=STOPS, device=CPU, seed=0, buckets=None, **settings):
    config = RolloutConfig(
        **{"prompts": len(prompts), "group_size": 3, "max_new_tokens": 70, "temperature": 0.7} | settings
    )
    mesh = make_mesh(MeshConfig())
    sizes = choose_sizes(InferenceModel(model), config, 16, mesh, device, reserved=0)
    sizes = dataclasses.replace(sizes, buckets=(sizes.buckets[0], *buckets)) if buckets else sizes
    step = DecodeStep(InferenceModel(model), SamplingParams.of(config))
    stops = stops if isinstance(stops, StopCriteria) else StopCriteria(stops)
    return Engine(step, params, mesh, stops, sizes).generate(prompts, jax.random.key(seed))


@pytest.fixture(scope="module")
def rollout(windowed):
    return run(*windowed, PROMPTS)


@pytest.mark.parametrize(
    "case", ["llama_tied_llama3", "qwen2_window", "qwen3_layer_types", "ernie_biases", "qwen3_moe"]
)
def test_greedy_tokens_match_transformers(tmp_path, case):
    recorded = tiny.write_recorded(tmp_path, case)
    settings = {"temperature": 0, "group_size": 1, "max_new_tokens": 24}
    greedy = run(*jaxrl.load(tmp_path), recorded["prompts"].tolist(), stops=(), **settings)
    np.testing.assert_array_equal(greedy.token_ids, recorded["greedy"])


def test_log_probs_and_entropy_match_a_full_forward_pass(windowed, rollout):
    rows = [PROMPTS[episode // 3] + ids for episode, ids in enumerate(rollout.completion_ids)]
    logits = jaxrl.forward(*windowed, [row + [0] * (86 - len(row)) for row in rows])
    for episode, (log_softmax, ids) in enumerate(
        zip(np.asarray(jax.nn.log_softmax(logits / 0.7)), rollout.completion_ids, strict=True)
    ):
        used = log_softmax[len(PROMPTS[episode // 3]) - 1 :][: len(ids)]
        np.testing.assert_allclose(
            rollout.sampler_log_probs[episode, : len(ids)], used[range(len(ids)), ids], atol=1e-4
        )
        np.testing.assert_allclose(rollout.entropy[episode, : len(ids)], -(np.exp(used) * used).sum(1), rtol=1e-4)


def test_any_stop_id_ends_a_completion_and_is_its_last_token(rollout):
    stopped = [ids[-1] in STOPS for ids in rollout.completion_ids]
    assert len({ids[-1] for ids in rollout.completion_ids} & STOPS) > 1
    assert not any(STOPS.intersection(ids[:-1]) for ids in rollout.completion_ids)
    assert rollout.truncated.tolist() == [not ended for ended in stopped]
    assert set(rollout.lengths[rollout.truncated]) == {70}
    assert not rollout.token_ids[~rollout.mask].any()


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"slots": 1}, id="one slot", marks=pytest.mark.long),
        pytest.param({"slots": 4}, id="slots refilled"),
        pytest.param({"cache_tokens": 96}, id="cache runs out"),
        pytest.param(
            {"buckets": [DecodeBucket(21, 45), DecodeBucket(8, 30), DecodeBucket(4, 20)]},
            id="the pool grows and shrinks",
        ),
        pytest.param({"device": ACCELERATOR, "slots": 8, "cache_tokens": 250}, id="as on an accelerator"),
    ],
)
def test_samples_do_not_depend_on_slots_or_cache(windowed, rollout, settings):
    other = run(*windowed, PROMPTS, **settings)
    np.testing.assert_array_equal(other.token_ids, rollout.token_ids)
    np.testing.assert_allclose(other.sampler_log_probs, rollout.sampler_log_probs, atol=1e-4)
    np.testing.assert_allclose(other.entropy, rollout.entropy, rtol=1e-4)


def test_a_row_that_lost_its_pages_reads_its_tokens_in_one_call_and_goes_on_as_before(windowed):
    (model, params), mesh = windowed, make_mesh(MeshConfig())
    config = RolloutConfig(prompts=1, group_size=2, max_new_tokens=70, cache_tokens=144)
    sizes = choose_sizes(InferenceModel(model), config, 16, mesh, CPU, reserved=0)
    programs = engine_programs(DecodeStep(InferenceModel(model), SamplingParams()), sizes, mesh)
    inputs = DecodeInputs(params, np.zeros(model.spec.vocab_size, bool))

    def decode(state):
        return programs.decode[sizes.buckets[0]](inputs, state, np.int32(0))

    def after_33_tokens():
        tracker = SingleTurnTracker(sizes, StopCriteria())
        tracker.submit(*group_requests(PROMPTS[:1], 2, jax.random.key(0)))
        prompts, state = tracker.admit().batch(lambda _: None, None), programs.empty()
        return decode(
            programs.prefill(inputs, state.without_pages(), prompts).with_pages(state.page_tables, state.pools)
        )

    state = after_33_tokens()
    lost = state.replace(episodes=state.episodes.replace(cached=np.zeros((1, 2), np.int32)))
    lost = lost.with_pages(lost.page_tables, jax.tree.map(lambda pool: pool * 0, lost.pools))
    read = programs.read[sizes.pools(sizes.buckets[0]), None](inputs, lost)
    assert read.episodes.cached.tolist() == [[32, 32]]
    got, want = decode(read).episodes, decode(after_33_tokens()).episodes
    assert got.length.tolist() == [[65, 65]]
    np.testing.assert_array_equal(got.tokens, want.tokens)
    np.testing.assert_allclose(got.log_probs, want.log_probs, atol=1e-4)


@pytest.mark.parametrize(
    "cache_tokens", [pytest.param(None, marks=pytest.mark.long), 320], ids=["room for all", "cache runs out"]
)
def test_carried_tokens_that_are_read_in_stages_go_on_as_without_a_break(windowed, monkeypatch, cache_tokens):
    (model, params), mesh, key = windowed, make_mesh(MeshConfig()), jax.random.key(0)
    monkeypatch.setattr("jaxrl.rollout.sizes._MIN_READ_STAGE", 32)
    config = RolloutConfig(prompts=1, group_size=2, max_new_tokens=129, max_staleness=1, cache_tokens=cache_tokens)
    sizes = choose_sizes(InferenceModel(model), config, 16, mesh, CPU, reserved=0)
    sizes = dataclasses.replace(sizes, buckets=sizes.buckets[:1])
    assert sizes.read_stages(sizes.buckets[0]) == [2, 4, None]
    engine = Engine(DecodeStep(InferenceModel(model), SamplingParams()), params, mesh, StopCriteria(), sizes)
    requests = group_requests(PROMPTS[:2], 2, key)
    for request in requests:
        engine.submit(request)
    for _ in range(4):
        engine.step()
    engine.suspend()
    assert len(requests[0].episodes[0].partial.ids) == 97
    engine.run(requests)
    carried, unbroken = as_batch(requests, 129), engine.generate(PROMPTS[:2], key)
    assert carried.completion_ids == unbroken.completion_ids
    np.testing.assert_allclose(carried.sampler_log_probs, unbroken.sampler_log_probs, atol=1e-4)


@pytest.mark.parametrize("settings", [{}, {"slots": 2, "min_new_tokens": 5}])
def test_a_row_ends_at_the_token_that_completes_a_stop_string(windowed, settings):
    def decode_raw(ids):
        return "".join(("ab", "c", "da", "b", "cd")[id_ % 5] for id_ in ids)

    strings, least = ("bcda", "dcc"), settings.get("min_new_tokens", 0)
    free = run(*windowed, PROMPTS, stops=StopCriteria({3}), **settings)
    stopped = run(*windowed, PROMPTS, stops=StopCriteria({3}, strings, decode_raw), **settings)
    for episode, ids in enumerate(free.completion_ids):
        counts = [sum(decode_raw(ids[:end]).count(string) for string in strings) for end in range(len(ids) + 1)]
        end = next((end for end in range(least + 1, len(ids) + 1) if counts[end] > counts[end - 1]), None)
        assert stopped.completion_ids[episode] == ids[:end]
        assert stopped.truncated[episode] == (free.truncated[episode] and end is None)
    assert stopped.lengths.min() < 16 < 34 < stopped.lengths.max()
    assert not stopped.entropy[~stopped.mask].any()


def test_the_repetition_penalty_sees_its_own_prompt_and_completion_only(windowed):
    settings = {"temperature": 0, "group_size": 1, "max_new_tokens": 20, "repetition_penalty": 3, "slots": 3}
    prompts = [prompt[2:] for prompt in PROMPTS]
    greedy = run(*windowed, prompts, stops=(), **settings)
    rows = [prompt + ids for prompt, ids in zip(prompts, greedy.completion_ids, strict=True)]
    logits = np.array(jaxrl.forward(*windowed, [row + [0] * (86 - len(row)) for row in rows]))
    for row, its_logits in zip(rows, logits, strict=True):
        for end in range(len(row) - 20, len(row)):
            scores, seen = its_logits[end - 1], np.unique(row[:end])
            scores[seen] *= np.where(scores[seen] > 0, 1 / 3, 3)
            assert scores.argmax() == row[end]


def test_samples_differ_by_seed_and_by_episode(windowed):
    runs = [run(*windowed, [PROMPTS[1]] * 7, stops=(), seed=seed) for seed in (0, 1)]
    assert len({tuple(ids) for rollout in runs for ids in rollout.completion_ids}) == 42


def test_a_stop_token_at_the_limit_is_not_a_cut(windowed):
    rollout = run(*windowed, PROMPTS, stops=range(64), max_new_tokens=1)
    assert set(rollout.lengths) == {1}
    assert set(rollout.truncated) == {True, False}
    np.testing.assert_array_equal(rollout.truncated, rollout.token_ids[:, 0] >= 64)


def test_the_decode_loop_updates_its_cache_in_place():
    model = Decoder(describe(tiny.CONFIG | {"head_dim": 128, "num_hidden_layers": 3}, "")[1])
    mesh, config = make_mesh(MeshConfig()), RolloutConfig(prompts=2, max_new_tokens=2048)
    sizes = choose_sizes(InferenceModel(model), config, 16, mesh, CPU, reserved=0)
    loop = trace_programs(DecodeStep(InferenceModel(model), SamplingParams()), sizes, mesh).decode[sizes.buckets[0]]
    memory = Program("the loop", loop).compiled().memory_analysis()
    assert memory.alias_size_in_bytes >= sizes.cache_bytes
    assert memory.temp_size_in_bytes < sizes.cache_bytes / 6, "less than one layer's keys"


def test_widths_fall_into_few_classes_and_waste_little():
    widths = {tokens: bucket_length(tokens) for tokens in range(1, 1025)}
    assert sorted(set(widths.values())) == [16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024]
    assert all(tokens <= width for tokens, width in widths.items())
