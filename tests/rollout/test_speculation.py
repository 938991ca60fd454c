import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxrl
from jaxrl.rollout.config import RolloutConfig
from jaxrl.rollout.engine import Engine
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.requests import as_batch, group_requests
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.rollout.sizes import choose_sizes
from jaxrl.rollout.speculation import step_for, verify
from jaxrl.rollout.stops import StopCriteria
from jaxrl.sharding.devices import GIB, Device
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from tests import tiny

PROMPTS = [[9, 8, *np.random.default_rng(n).integers(6, 32, size=n).tolist()] for n in (1, 14, 7, 3)]


def with_head(tmp_path_factory, kind):
    """Damped layers leave a model that mostly looks at its last token, and a good head is one that does the same."""
    model, params = jaxrl.load(tiny.write_model(tmp_path_factory.mktemp(kind), **tiny.GLM, tie_word_embeddings=False))

    def changed(path, leaf):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        if name == "draft/merge/weight" and kind == "good":
            return 0 * leaf + jnp.eye(32, 64)
        return leaf * (0.1 if name.endswith(("down/weight", "output/weight")) else 4 if name == "head/weight" else 1)

    return model, jax.tree.map_with_path(changed, params)


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    return {kind: with_head(tmp_path_factory, kind) for kind in ("good", "useless")}


def run(model, params, drafts, prompts=PROMPTS, stops=(3,), records_routing=False, seed=0, carries=False, **settings):
    config, mesh = (
        RolloutConfig(**{"prompts": len(prompts), "group_size": 3, "max_new_tokens": 50} | settings),
        make_mesh(MeshConfig()),
    )
    inference_model = InferenceModel(model, draft_tokens=drafts, records_routing=records_routing)
    step = step_for(inference_model, SamplingParams.of(config))
    sizes = choose_sizes(inference_model, config, 16, mesh, Device(GIB, is_cpu=True), reserved=0)
    params = {name: tree for name, tree in params.items() if drafts or name != "draft"}
    if not carries:
        return Engine(step, params, mesh, StopCriteria(stops), sizes).generate(prompts, jax.random.key(seed))
    requests = group_requests(prompts, 3, jax.random.key(seed))
    sizes = dataclasses.replace(sizes, carries_over=True, steps_per_call=5)
    for version, request in enumerate(requests):
        Engine(step, params, mesh, StopCriteria(stops), sizes, policy_version=version).run(requests, until=[request])
    return as_batch(requests, config.max_new_tokens)


def acceptance(rollout):
    return rollout.draft_counts[:, 1].sum() / rollout.draft_counts[:, 0].sum()


def test_the_rule_emits_the_true_distribution_at_each_place():
    proposed, true = np.split(np.random.default_rng(0).dirichlet(np.ones(5), 5).astype(np.float32), [2])

    def one_round(key):
        first, second = jax.random.split(key)
        return verify(jax.random.categorical(first, jnp.log(proposed)), jnp.array(proposed), jnp.array(true), second)

    kept, tokens = jax.jit(jax.vmap(one_round))(jax.random.split(jax.random.key(0), 40_000))
    for place in range(3):
        counts = np.bincount(tokens[kept >= place, place], minlength=5)
        assert (
            scipy.stats.chisquare(counts, np.float64(true[place]) / np.float64(true[place]).sum() * counts.sum()).pvalue
            > 0.001
        )


@pytest.mark.parametrize(
    ("kind", "accepted"), [("good", (0.6, 1)), pytest.param("useless", (0, 0.3), marks=pytest.mark.long)]
)
def test_whole_completions_follow_the_plain_samplers_distribution(heads, kind, accepted):
    settings = {"group_size": 64, "max_new_tokens": 5, "temperature": 0.9, "top_k": 3, "repetition_penalty": 1.2}
    plain, drafted = (run(*heads[kind], drafts, PROMPTS[:1] * 100, seed=drafts, **settings) for drafts in (0, 2))
    assert accepted[0] < acceptance(drafted) < accepted[1]
    _, kinds = np.unique(np.r_[plain.token_ids, drafted.token_ids], axis=0, return_inverse=True)
    counts = np.array([np.bincount(half, minlength=kinds.max() + 1) for half in kinds.reshape(2, -1)])
    common = counts.sum(0) >= 20
    assert common.sum() > 30
    assert scipy.stats.chi2_contingency(np.c_[counts[:, common], counts[:, ~common].sum(1)]).pvalue > 0.001


@pytest.mark.parametrize("kind", ["good", pytest.param("useless", marks=pytest.mark.long)])
def test_greedy_tokens_log_probs_and_routing_are_those_of_plain_decoding(heads, kind):
    settings = {"temperature": 0, "repetition_penalty": 1.5, "min_new_tokens": 4, "records_routing": True}
    plain, drafted = (run(*heads[kind], drafts, **settings) for drafts in (0, 3))
    assert drafted.completion_ids == plain.completion_ids
    np.testing.assert_allclose(drafted.sampler_log_probs, plain.sampler_log_probs, atol=1e-4)
    np.testing.assert_array_equal(np.concatenate(drafted.routing), np.concatenate(plain.routing))


def test_samples_and_acceptance_do_not_depend_on_slots_or_cache(heads):
    roomy, tight = run(*heads["good"], 2), run(*heads["good"], 2, slots=5, cache_tokens=96)
    assert tight.completion_ids == roomy.completion_ids
    np.testing.assert_array_equal(tight.draft_counts, roomy.draft_counts)
    assert set(roomy.truncated) == {True, False}


@pytest.mark.long
def test_drafts_and_routing_go_on_as_before_in_another_engine(heads):
    settings = {"records_routing": True, "slots": 5}
    unbroken, carried = (run(*heads["good"], 2, carries=flag, **settings) for flag in (False, True))
    assert (carried.policy_versions.max(1) > carried.policy_versions[:, 0]).sum() > 2
    assert carried.completion_ids == unbroken.completion_ids
    np.testing.assert_array_equal(carried.draft_counts, unbroken.draft_counts)
    np.testing.assert_array_equal(np.concatenate(carried.routing), np.concatenate(unbroken.routing))


def test_the_cached_head_drafts_what_transformers_head_predicts(tmp_path):
    """One greedy draft a round is kept exactly where the uncached head, which matches transformers, is right."""
    tiny.write_recorded(tmp_path, "glm_groups_draft")
    model, params = jaxrl.load(tmp_path)
    # Two usable tokens, so that a random head is right about half the time.
    params["head"] = jax.tree.map(
        lambda weight: (weight * 0).at[7].set(weight[7]).at[8].set(-weight[7]), params["head"]
    )
    rollout = run(model, params, 1, stops=(), temperature=0, group_size=1, max_new_tokens=40)
    for prompt, ids, counted in zip(PROMPTS, rollout.completion_ids, rollout.draft_counts, strict=True):
        row = prompt + ids + [0] * (17 - len(prompt))
        guesses = tiny.draft_logits(model, params, np.array([row]))[0].argmax(-1)
        truth, place, rounds = jaxrl.forward(model, params, [row])[0].argmax(-1), len(prompt), []
        while place < len(prompt) + 39:
            rounds.append(bool(guesses[place - 1] == truth[place]))
            place += 1 + rounds[-1]
        assert counted.tolist() == [len(rounds), sum(rounds)]
    assert 0.1 < acceptance(rollout) < 0.9
