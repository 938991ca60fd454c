"""What has to hold of a memory's decoding and of its replay, on tiny models whose adapters are not zero."""

import dataclasses
import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.config.sections import UpdateConfig
from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.packing import micro_batches
from jaxrl.data.sft import SFTExample
from jaxrl.data.turns import TurnLimits
from jaxrl.memgen.algorithms import decisions_of, sft_episodes
from jaxrl.memgen.decoding import MemoryStep
from jaxrl.memgen.model_set import MemoryModelSet
from jaxrl.memgen.saved import SavedMemory
from jaxrl.models.trainable import SplitParams, by_path, from_paths
from jaxrl.rollout import engine
from jaxrl.rollout.decode_step import DecodeStep
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.rollout.sizes import choose_sizes
from jaxrl.rollout.stops import StopCriteria
from jaxrl.sharding.devices import GIB, Device
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from jaxrl.weights.saved_model import SavedModel
from jaxrl.workers.runner import ModelRunner
from jaxrl.workers.update_sizes import Workload, choose_update_sizes
from tests import tiny
from tests.memgen.naive import Naive
from tests.rollout.test_multi_turn import POOL

CPU, LIMIT, GROUP, STOPS, HEAT = Device(GIB, is_cpu=True), 12, 3, {tiny.EOS, tiny.END}, 0.7
PROMPTS = [tiny.prompt_ids(row["prompt"]) for row in tiny.ROWS[:5]]
SHAPE = {"prompt_latents": 3, "inference_latents": 2, "max_insertions": 2, "rank": 2, "alpha": 4}
SHAPE["delimiters"] = list("abcdefghijklm")
IS_DELIMITER = [word in SHAPE["delimiters"] for word in tiny.WORDS]


@dataclasses.dataclass(frozen=True, eq=False)
class Rig:
    config: object
    saved: SavedMemory | None = None

    @functools.cached_property
    def mesh(self):
        return make_mesh(MeshConfig())

    def models(self, trains="weaver"):
        encoder = PromptEncoder(SavedModel.open(self.config.model.path), None)
        return MemoryModelSet.of(self.config, CPU, encoder, self.saved, trains)

    def weights(self, trains="weaver"):
        return self.models(trains).read_policy(self.mesh, np.random.default_rng(0))

    def with_memory(self, **changes):
        memory = self.config.memory.model_copy(update=changes)
        return Rig(self.config.model_copy(update={"memory": memory}), self.saved)

    def with_noise(self, *starts):
        rng, tensors = np.random.default_rng(len(starts)), dict(self.saved.tensors)
        for path in (path for path in tensors if path.startswith(starts)):
            tensors[path] = np.array(tensors[path] + 0.3 * rng.normal(size=tensors[path].shape), np.float32)
        return Rig(self.config, dataclasses.replace(self.saved, tensors=tensors))

    def sample(self, temperature=HEAT, prompts=PROMPTS, interactions=None, seed=0, **settings):
        inference_model, rollout = self.models().policy.inference_model, self.config.rollout.model_copy(update=settings)
        sizes = choose_sizes(inference_model, rollout, 16, self.mesh, CPU, 0, longest_context=48 if interactions else 0)
        step, key = MemoryStep(inference_model, SamplingParams(temperature), "plain", temperature), jax.random.key(seed)
        params = self.weights().whole
        return engine.Engine(step, params, self.mesh, StopCriteria(STOPS), sizes).generate(prompts, key, interactions)

    def runner(self, trains="weaver"):
        policy, workload = self.models(trains).policy, Workload(5, GROUP, 16, 64, is_sampled=True, segments=2)
        return ModelRunner(
            policy, choose_update_sizes(policy.model, "plain", UpdateConfig(), workload, self.mesh, CPU, 0), self.mesh
        )

    def replay(self, rollout, trains="weaver"):
        return self.runner(trains).compute_outputs(self.weights(trains), rollout)()

    def latents(self, rollout, episode):
        (packs,) = micro_batches(
            rollout.prompt_groups(np.arange(len(rollout.lengths)) == episode), self.runner().sizes.shapes
        )
        return np.asarray(woven(self.models().policy, self.weights().whole, packs))[packs.ids < 0]

    @functools.cached_property
    def naive(self):
        memory, own = self.config.memory, self.config.model.path
        paths = {"reasoner": own, "weaver": memory.weaver or own, "trigger": memory.trigger or own}
        return Naive({name: jaxrl.load(path) for name, path in paths.items()}, self.saved.tensors, memory.shape)

    @functools.cached_property
    def rollout(self):
        return self.sample()


@functools.partial(jax.jit, static_argnums=0)
def woven(policy, params, packs):
    return policy.woven(params, packs)


def make_rig(model, **memory):
    rollout = {"prompts": len(PROMPTS), "group_size": GROUP, "max_new_tokens": LIMIT, "temperature": HEAT}
    rig = Rig(jaxrl.load_config(model={"path": str(model), "dtype": "float32"}, rollout=rollout, memory=SHAPE | memory))
    for part in ("weaver", "trigger"):
        rig = Rig(rig.config, rig.models(part).as_saved(rig.weights(part)))
    return rig.with_noise("weaver", "trigger").with_memory(mode="learned")


@pytest.fixture(scope="module")
def rig(tiny_model):
    return make_rig(tiny_model)


@pytest.fixture(scope="module")
def three_models(tiny_model, tmp_path_factory):
    weaver = tiny.write_model(tmp_path_factory.mktemp("weaver"), hidden_size=48, num_hidden_layers=1, vocab_size=7)
    trigger = tiny.write_model(tmp_path_factory.mktemp("trigger"), hidden_size=16, num_hidden_layers=1)
    return make_rig(tiny_model, weaver=str(weaver), trigger=str(trigger), gate_prompt=True, inference_latents=4)


def only_turns(rollout):
    return [turn for (turn,) in rollout.turns]


def edited(rollout, episode, number, **changes):
    turns = rollout.turns.copy()
    turns[episode] = [turn._replace(**changes) if at == number else turn for at, turn in enumerate(turns[episode])]
    return dataclasses.replace(rollout, turns=turns)


def test_greedy_decoding_equals_recomputing_everything(rig):
    rollout = rig.sample(temperature=0)
    for number, turn in list(enumerate(only_turns(rollout)))[::GROUP]:
        want = rig.naive.run(turn.context, LIMIT, STOPS, IS_DELIMITER)
        assert (turn.ids, turn.choices["insertions"].tolist()) == (want["ids"], want["inserted"])
        np.testing.assert_allclose(rig.latents(rollout, number), np.concatenate(want["latents"]), atol=1e-4)


@pytest.mark.parametrize("name", ["rig", pytest.param("three_models", marks=pytest.mark.long)])
def test_sampler_replay_and_recomputation_agree_on_tokens_and_decisions(name, request):
    rig = request.getfixturevalue(name)
    rollout, decisions = rig.rollout, decisions_of(rig.rollout)
    assert 0.2 < decisions.token_ids[decisions.mask].mean() < 0.8
    for turn in only_turns(rollout):
        given, asked = (turn.ids, turn.choices["insertions"]), turn.choices["decisions"]
        want = rig.naive.run(turn.context, LIMIT, STOPS, IS_DELIMITER, given, HEAT)
        assert (asked.tolist(), given[1].tolist()) == (want["asked"], want["inserted"])
        np.testing.assert_allclose(turn.log_probs, want["log_probs"], atol=1e-4)
        np.testing.assert_allclose(turn.choices["log_probs"][asked], want["chosen"], atol=1e-4)
    np.testing.assert_allclose(rig.replay(rollout), rollout.sampler_log_probs, atol=1e-4)
    np.testing.assert_allclose(rig.replay(decisions, "trigger"), decisions.sampler_log_probs, atol=1e-4)


def test_without_insertions_it_is_the_bare_reasoner(rig, tiny_model):
    (model, params), rollout = jaxrl.load(tiny_model), rig.with_memory(mode="never", gate_prompt=True).sample()
    sizes = choose_sizes(InferenceModel(model), rig.config.rollout, 16, rig.mesh, CPU, 0)
    step = DecodeStep(InferenceModel(model), SamplingParams(HEAT))
    bare = engine.Engine(step, params, rig.mesh, StopCriteria(STOPS), sizes).generate(PROMPTS, jax.random.key(0))
    np.testing.assert_array_equal(rollout.token_ids, bare.token_ids)
    np.testing.assert_allclose(rollout.sampler_log_probs, bare.sampler_log_probs, atol=1e-4)


def test_a_row_depends_on_neither_its_mates_nor_its_slot_nor_its_cache(rig):
    alone, crowded = rig.sample(prompts=PROMPTS[:1]), rig.sample(slots=4, cache_tokens=48)
    for other in (alone, crowded):
        rows = slice(len(other.lengths))
        np.testing.assert_array_equal(other.token_ids, rig.rollout.token_ids[rows])
        np.testing.assert_allclose(other.sampler_log_probs, rig.rollout.sampler_log_probs[rows], atol=1e-4)
    np.testing.assert_allclose(rig.replay(alone), rig.rollout.sampler_log_probs[:GROUP], atol=1e-4)


def test_always_inserts_at_the_first_delimiters_as_supervised_training_does(rig):
    always = rig.with_memory(mode="always")
    turns = only_turns(always.sample())
    for turn in turns:
        after_delimiters = [place for place in range(1, len(turn.ids)) if IS_DELIMITER[turn.ids[place - 1]]]
        assert np.flatnonzero(turn.choices["decisions"]).tolist() == after_delimiters[:2]
        assert np.flatnonzero(turn.choices["insertions"]).tolist() == [0, *after_delimiters[:2]]
        assert not STOPS.intersection(turn.fed[:-1])
    assert any(sum(IS_DELIMITER[id_] for id_ in turn.ids[:-1]) > 2 for turn in turns)
    examples = [SFTExample(turn.context, turn.ids, [True] * len(turn.ids)) for turn in turns]
    taught = sft_episodes(examples, always.models(), 1, np.random.default_rng(0))
    assert [turn.fed for turn in only_turns(taught)] == [turn.fed for turn in turns]


def test_nothing_depends_on_what_comes_later(rig):
    rollout, before = rig.rollout, rig.replay(rig.rollout)
    episode, turn = next((n, it) for n, it in enumerate(only_turns(rollout)) if it.choices["insertions"].sum() == 3)
    _, first, second = np.flatnonzero(turn.choices["insertions"])
    fed = list(turn.fed)
    fed[first + 5] = tiny.WORDS.index("z" if turn.ids[first] != tiny.WORDS.index("z") else "y")
    changed = edited(rollout, episode, 0, fed=fed)
    same = np.isclose(rig.latents(changed, episode), rig.latents(rollout, episode), atol=1e-5).all(1)
    assert same.tolist() == [True] * 5 + [False] * 2
    np.testing.assert_allclose(rig.replay(changed)[episode, :first], before[episode, :first], atol=1e-5)
    same = np.isclose(rig.with_noise("weaver/inference").replay(rollout), before, atol=1e-5)[episode]
    assert same[:first].all()
    assert not same[[first, second]].any()


def test_the_trigger_does_not_depend_on_the_weaver(rig):
    decisions = decisions_of(rig.rollout)
    other = rig.with_noise("weaver").replay(decisions, "trigger")
    np.testing.assert_array_equal(other, rig.replay(decisions, "trigger"))


@pytest.mark.parametrize("part", ["weaver", "trigger"])
def test_every_trained_leaf_has_the_gradient_of_finite_differences(rig, part):
    rollout = decisions_of(rig.rollout) if part == "trigger" else rig.rollout
    assert max(turn.choices["insertions"][1:].sum() for turn in only_turns(rollout)) == 2
    runner, weights = rig.runner(part), rig.weights(part)
    (packs,) = runner.pack(rollout, rollout.lengths > 0)

    def loss(trained):
        log_probs = runner.network(SplitParams(trained, weights.frozen).whole, packs, piece=64)[0].log_probs
        return log_probs.mean(where=mask), log_probs

    def precise_loss(leaves):
        return np.asarray(at(from_paths(leaves))[1], np.float64)[mask].mean()

    mask = np.arange(64) < packs.length.reshape(-1, 1)
    at, leaves = jax.jit(jax.grad(loss, has_aux=True)), by_path(weights.trained)
    assert {path.split("/")[0] for path in leaves} == {part}
    for path, grad in by_path(at(weights.trained)[0]).items():
        norm = np.linalg.norm(grad)
        assert norm > 0, path
        up, down = (precise_loss(leaves | {path: leaves[path] + step * grad / norm}) for step in (5e-3, -5e-3))
        assert (up - down) / 1e-2 == pytest.approx(norm, rel=0.02, abs=1e-4), path


class Interview:
    limits = TurnLimits()

    def __init__(self, number):
        self.opening = self.context = PROMPTS[number // GROUP]
        self.left = 2

    def reply(self, turn):
        self.context, self.left = self.context + turn.ids + tiny.prompt_ids("n o p q r s t u v w")[1:], self.left - 1
        return POOL.submit(lambda: self.context if self.left else None)


def test_a_turn_reads_the_observations_but_not_the_latents_of_earlier_turns(rig):
    rollout = rig.sample(interactions=list(map(Interview, range(15))), cache_tokens=176)
    for _, turn in rollout.turns:
        given = turn.ids, turn.choices["insertions"]
        want = rig.naive.run(turn.context, LIMIT, STOPS, IS_DELIMITER, given, HEAT)
        np.testing.assert_allclose(turn.log_probs, want["log_probs"], atol=1e-4)
        np.testing.assert_allclose(turn.choices["log_probs"][turn.choices["decisions"]], want["chosen"], atol=1e-4)
    np.testing.assert_allclose(rig.replay(rollout), rollout.sampler_log_probs, atol=1e-4)
    np.testing.assert_allclose(
        rig.replay(decisions := decisions_of(rollout), "trigger"), decisions.sampler_log_probs, atol=1e-4
    )

    first, second = rollout.turns[0]
    assert rollout.completion_ids[0] == first.ids + second.ids
    other = edited(rollout, 0, 1, context=[*second.context[:-3], tiny.WORDS.index("a"), *second.context[-2:]])
    same = np.isclose(rig.replay(other), rollout.sampler_log_probs, atol=1e-4)[0]
    assert same[: len(first.ids)].all()
    assert not same[len(first.ids)]


def test_the_weaver_rests_after_the_last_insertion_but_not_while_an_evicted_episode_catches_up(rig):
    # The next turn would reuse the weaver's cache up to the first latent, at place 1 + 8 of the stream.
    inserted, cached = np.isin(np.arange(LIMIT), [8, 9]), np.array([0, 6, 8, 15])
    same = {"live": True, "length": 11, "unsampled": 1 + 4, "known": 16, "tokens": np.zeros(LIMIT)}
    episodes = SimpleNamespace(
        **{name: np.array([it] * 4) for name, it in same.items()},
        cached=cached,
        choices={"insertions": np.array([inserted] * 4)},
    )
    step = rig.models().policy.decode_step
    assert step._may_weave_again(episodes, np.arange(4)).tolist() == [True, True, True, False]


def test_other_insertions_compile_nothing_and_a_saved_memory_repeats_a_rollout(rig, tmp_path):
    rig.replay(rig.rollout)
    rig.saved.write(tmp_path)
    tiny.finish_compiling()
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, _, **__: compiled.append(event))
    other = rig.sample(seed=1)
    rig.replay(other)
    assert [turn.fed for turn in only_turns(other)] != [turn.fed for turn in only_turns(rig.rollout)]
    assert not [event for event in compiled if "backend_compile" in event]
    again = Rig(rig.config, SavedMemory.find(tmp_path)).sample()
    assert [turn.fed for turn in only_turns(again)] == [turn.fed for turn in only_turns(rig.rollout)]
    np.testing.assert_array_equal(again.sampler_log_probs, rig.rollout.sampler_log_probs)
