"""Recurrent states, rings of pages and reused keys in the cache, against a plain forward pass over each whole row."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxrl
from benchmarks.workloads import QWEN3_5_2B
from jaxrl.errors import ConfigError
from jaxrl.models.decoder import Decoder
from jaxrl.models.families import describe
from jaxrl.rollout.buckets import DecodeBucket
from jaxrl.rollout.config import RolloutConfig
from jaxrl.rollout.decode_step import DecodeStep
from jaxrl.rollout.engine import Engine
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.rollout.sizes import choose_sizes, serving_sizes
from jaxrl.rollout.state import state_shapes
from jaxrl.rollout.stops import StopCriteria
from jaxrl.sharding.devices import GIB, Device
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from jaxrl.sharding.rules import bytes_per_device
from tests import tiny
from tests.recorded.record import HYBRID, full_config
from tests.rollout import test_engine, test_multi_turn, test_requests, test_speculation

long = pytest.mark.long
CPU = Device(GIB, is_cpu=True)
HYBRID_CASE = "qwen3_5_text"
OTHERS = [pytest.param(case, marks=long) for case in ("qwen3_next", "gemma3_text", "gemma4_shared_keys", "gpt_oss")]


def recorded(folder, case):
    tiny.write_recorded(folder, case)
    return jaxrl.load(folder)


def assert_sampled_after_prompts(model, params, prompts, rollout, temperature):
    rows = [prompts[episode // 3] + ids for episode, ids in enumerate(rollout.completion_ids)]
    logits = jaxrl.forward(model, params, [row + [0] * (86 - len(row)) for row in rows])
    log_softmax = np.asarray(jax.nn.log_softmax(logits / temperature))
    for episode, ids in enumerate(rollout.completion_ids):
        want = log_softmax[episode, len(prompts[episode // 3]) - 1 + np.arange(len(ids)), ids]
        np.testing.assert_allclose(rollout.sampler_log_probs[episode, : len(ids)], want, atol=1e-4)


@pytest.mark.parametrize("case", [HYBRID_CASE, *OTHERS])
def test_a_slot_that_is_reused_preempted_or_moved_starts_from_its_own_prompt(tmp_path, case):
    model = recorded(tmp_path, case)
    settings = {"slots": 8, "cache_tokens": 200, "buckets": [DecodeBucket(4, 12)]}
    rollout = test_engine.run(*model, test_engine.PROMPTS, **settings)
    assert rollout.lengths.min() < 16 < 60 < rollout.lengths.max()
    assert_sampled_after_prompts(*model, test_engine.PROMPTS, rollout, 0.7)


@pytest.mark.parametrize("case", [HYBRID_CASE, *OTHERS])
def test_a_history_that_is_rewritten_is_computed_again(tmp_path, case):
    model = recorded(tmp_path, case)
    test_multi_turn.assert_sampled_in_context(*model, test_multi_turn.converse(*model, slots=6))


@long
@pytest.mark.parametrize("case", [HYBRID_CASE, *OTHERS])
def test_tokens_that_were_drawn_past_a_stop_string_leave_no_trace(tmp_path, case):
    model = recorded(tmp_path, case)
    stops = StopCriteria({3}, ["aa"], lambda ids: "".join("abc"[id_ % 3] for id_ in ids))
    test_multi_turn.assert_sampled_in_context(*model, test_multi_turn.converse(*model, stops=stops))


@pytest.mark.parametrize("case", [HYBRID_CASE, *OTHERS])
def test_requests_share_only_what_the_cache_still_holds(tmp_path, case):
    (model, params), mesh = recorded(tmp_path, case), make_mesh(MeshConfig())
    sizes = serving_sizes(InferenceModel(model), test_requests.LENGTH, 16, mesh, CPU, 0)
    sizes = dataclasses.replace(sizes, buckets=sizes.buckets[:1], step_cost=sizes.step_cost._replace(fixed=1e12))
    engine = Engine(DecodeStep(InferenceModel(model), SamplingParams()), params, mesh, StopCriteria(), sizes)
    ask, ids = test_requests.ask, test_requests.ids
    opening = ids(270)
    (reply,) = test_requests.answers(engine, [ask(opening)])
    later = [[*opening, *reply.ids, *ids(4)], opening[:140], opening[:100] + ids(9), ids(1), ids(3), ids(12)]
    requests = list(map(ask, later))
    turns = [reply, *test_requests.answers(engine, requests)]
    # This row had gone far past the place where it now differs.
    turns += test_requests.answers(engine, [ask(opening[:150] + ids(5))])
    assert [request.cached_tokens for request in requests[:2]] == [289, 128]
    for turn, logits in zip(turns, test_requests.logits_before((model, params), turns), strict=True):
        want = np.asarray(jax.nn.log_softmax(logits))[range(len(turn.ids)), turn.ids]
        np.testing.assert_allclose(turn.log_probs, want, atol=1e-4)


@pytest.mark.parametrize("carries", [False, pytest.param(True, marks=long)])
def test_rejected_drafts_leave_no_trace_in_a_recurrent_state(tmp_path, carries):
    hybrid = HYBRID | {"model_type": "qwen3_5_text", "architectures": None, "tie_word_embeddings": False}
    model, params = jaxrl.load(tiny.write_model(tmp_path, **hybrid))
    prompts = test_speculation.PROMPTS
    rollout = test_speculation.run(model, params, 3, slots=5, carries=carries)
    assert 0.2 < test_speculation.acceptance(rollout) < 0.8
    assert_sampled_after_prompts(model, params, prompts, rollout, 1)


@pytest.mark.parametrize("case", [HYBRID_CASE, "gemma3_text", "gemma4_shared_keys"])
def test_only_layers_with_full_attention_grow_with_the_length_and_the_plan_counts_the_rest(case):
    model, mesh = InferenceModel(Decoder(describe(full_config(case), "")[1])), make_mesh(MeshConfig())
    bytes_by_layer = []
    for prompt_tokens, new_tokens in [(64, 1024), (256, 4096)]:
        config = RolloutConfig(prompts=2, group_size=2, max_new_tokens=new_tokens)
        sizes = choose_sizes(model, config, prompt_tokens, mesh, CPU, reserved=0, max_page_size=16)
        caches = state_shapes(model, sizes, mesh, sizes.pools(sizes.buckets[0])).caches
        assert bytes_per_device(caches) == sizes.cache_bytes
        bytes_by_layer.append(list(map(bytes_per_device, caches)))
    for layer, short, longer in zip(model.cached_layers, *bytes_by_layer, strict=True):
        assert longer == (4 * short if layer.caches_keys and not layer.window else short)
        assert (short == 0) == layer.reuses_keys


def test_a_server_has_only_as_many_slots_as_their_states_have_room():
    model, mesh = InferenceModel(Decoder(describe(QWEN3_5_2B, "")[1], "bfloat16")), make_mesh(MeshConfig())

    def planned(gib):
        return serving_sizes(model, 32768, None, mesh, Device(int(gib * GIB), is_cpu=False), reserved=4 * GIB)

    roomy, tight = planned(72), planned(8)
    assert tight.slots < roomy.slots == 256
    assert tight.cache_bytes + tight.work_bytes <= 4 * GIB
    with pytest.raises(ConfigError, match="Lower --max-model-len"):
        planned(4.2)
