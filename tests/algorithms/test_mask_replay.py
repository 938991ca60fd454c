"""Log-probs over the set that the sampler's filters left, against TRL and against plain forward passes."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import yaml

import jaxrl
from jaxrl import train
from jaxrl.checkpoint.carried import FILE, read_carried
from jaxrl.config.loading import load_config
from jaxrl.data.batch import RolloutBatch
from jaxrl.data.turns import object_array
from jaxrl.models.trainable import SplitParams
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.sampling import SamplingContext, SamplingParams
from jaxrl.workers.policy import Policy
from tests import tiny
from tests.algorithms.test_carry_over import CARRIED, EPISODES, mixed_episodes, steps_of
from tests.workers.test_gradient import make_runner

pytestmark = pytest.mark.usefixtures("job")
(TRL,) = json.loads((tiny.RECORDED / "losses" / "trl.json").read_text())["mask_replay"]
NUCLEUS = "rollout={top_p: 0.8, mask_replay_width: 14}"


def left_by(logits, top_k=0, top_p=1.0, min_p=0.0):
    """The ids that the filters leave, by a full sort."""
    order = np.argsort(-logits)[: top_k or None]
    weights = np.exp(np.float64(logits[order] - logits.max()))
    return order[(np.cumsum(weights) - weights < top_p * weights.sum()) & (weights >= min_p)]


def normalised(logits, token, ids):
    return logits[token] - np.logaddexp.reduce(logits[ids] if len(ids) else logits)


def runner_of(model, width):
    policy = Policy(InferenceModel(model, support_width=width), SamplingParams(TRL["temperature"]))
    return dataclasses.replace(make_runner(model, [48]), network=policy)


def test_values_and_gradient_match_trl(tiny_model):
    model, params = jaxrl.load(tiny_model)
    ids = np.array(TRL["ids"])
    support_ids = object_array(list(np.int32(TRL["support"])))
    rollout = RolloutBatch(ids[:, :4].tolist(), ids[:, 4:], np.full(3, 5), support_ids=support_ids)
    runner = runner_of(model, 6)
    (packs,) = runner.pack(rollout, np.ones(3, bool))
    rows = np.argsort(packs.episode.ravel())[-3:]

    def total(params):
        predictions, _ = runner.network(params, packs, piece=8)
        log_probs, entropy = predictions.log_probs[rows, :5], predictions.entropy[rows, :5]
        return (np.array(TRL["weights"]) * log_probs).sum(), (log_probs, entropy)

    grads, (log_probs, entropy) = jax.jit(jax.grad(total, has_aux=True))(params)
    np.testing.assert_allclose(log_probs, TRL["log_probs"], atol=1e-5)
    np.testing.assert_allclose(entropy, TRL["entropy"], atol=1e-5)
    np.testing.assert_allclose(*jax.tree.leaves(grads["embed"]), TRL["embedding_gradient"], rtol=1e-4, atol=1e-4)


def test_equal_completions_keep_their_own_sets(tiny_model):
    model, params = jaxrl.load(tiny_model)
    sets = [[7, 8], [7, 9], []]
    support_ids = object_array([np.int32([[*ids, -1, -1][:2]]) for ids in sets])
    rollout = RolloutBatch([[1, 6]], np.full((3, 1), 7), np.ones(3, int), support_ids=support_ids)
    found = runner_of(model, 2).compute_outputs(SplitParams(params, {}), rollout)()
    logits = np.asarray(jaxrl.forward(model, params, [[1, 6]]))[0, -1] / TRL["temperature"]
    np.testing.assert_allclose(found[:, 0], [normalised(logits, 7, ids) for ids in sets], atol=1e-5)


@pytest.mark.parametrize(
    "filters", [{"top_k": 8}, {"top_p": 0.6}, {"min_p": 0.2}, {"top_k": 30, "top_p": 0.5}], ids=str
)
def test_the_sampler_records_what_its_filters_leave_if_that_fits(filters):
    all_logits = np.random.default_rng(0).normal(size=(40, 900)).astype(np.float32) * np.linspace(1, 5, 40)[:, None]
    sampling = SamplingParams(0.7, **filters)
    context = SamplingContext(np.zeros(1, int), np.int32(0), np.zeros(900, bool))

    def draw(logits, key):
        return sampling.with_support(sampling.draw(logits, key, context), logits, context, 8)

    sampled = jax.device_get(jax.jit(jax.vmap(draw))(all_logits, jax.random.split(jax.random.key(0), 40)))
    sizes = []
    for logits, token, log_prob, ids, log_mass in zip(all_logits / 0.7, *sampled[:2], *sampled.support, strict=True):
        left = left_by(logits, **filters)
        sizes.append(len(left))
        want = left if len(left) <= 8 else []
        assert set(ids[ids >= 0]) == set(want)
        assert log_prob - log_mass == pytest.approx(normalised(logits, token, want), abs=1e-5)
    assert min(sizes) <= 8
    assert max(sizes) > 8 or filters == {"top_k": 8}


def check_against_plain_passes(folder, steps, temperature):
    """Each token's set and log-prob are those of the weights that sampled it, under `NUCLEUS`."""
    model, _ = jaxrl.load(folder)
    batches, all_weights, all_metrics = zip(*steps, strict=True)
    for batch, metrics in zip(batches, all_metrics, strict=True):
        if batch.turns is None:
            turns = [(batch.prompt_ids[number // 4], ids) for number, ids in enumerate(batch.completion_ids)]
        else:
            turns = [(turn.context, turn.ids) for episode in batch.turns for turn in episode]
        rows = [[*context, *ids] + [0] * (128 - len(context) - len(ids)) for context, ids in turns]
        by_version = np.array([jaxrl.forward(model, weights, rows) for weights in all_weights]) / temperature
        places = [(row, len(context) - 1 + at) for row, (context, ids) in enumerate(turns) for at in range(len(ids))]
        columns = (array[batch.mask] for array in (batch.policy_versions, batch.token_ids, batch.sampler_log_probs))
        overflows = []
        for place, ids, version, token, log_prob in zip(places, np.vstack(batch.support_ids), *columns, strict=True):
            logits = by_version[version][place]
            left = left_by(logits, top_p=0.8)
            overflows.append(len(left) > 14)
            assert set(ids[ids >= 0]) == set([] if overflows[-1] else left)
            assert log_prob == pytest.approx(normalised(logits, token, ids[ids >= 0]), abs=1e-4)
        assert metrics["rollout/mask_overflow"] == pytest.approx(np.mean(overflows))
    assert 0 < all_metrics[0]["rollout/mask_overflow"] < 1
    assert all_metrics[0]["sampler_gap"] < 1e-5
    return batches, all_metrics


def test_the_sampler_the_policy_and_the_reference_all_use_the_set(tiny_model):
    steps = steps_of(NUCLEUS, "run.steps=1", "algorithm.kl_coef=0.1")
    (batch,), _ = check_against_plain_passes(tiny_model, steps, 0.7)
    np.testing.assert_allclose(batch.ref_log_probs, batch.sampler_log_probs, atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("settings", [CARRIED, EPISODES], ids=["single turns", "episodes"])
def test_a_carried_token_keeps_its_set(tiny_model, settings):
    batches, _ = check_against_plain_passes(tiny_model, steps_of(*settings, NUCLEUS, "rollout.temperature=0.7"), 0.7)
    assert sum(map(mixed_episodes, batches)) > 0


@pytest.mark.long
def test_a_drafted_token_has_its_set(job):
    model = tiny.write_model(job / "model", **tiny.GLM, num_nextn_predict_layers=1)
    settings = "draft={tokens: 2, loss_coef: 0.1}", "rollout.temperature=0.45", "run.steps=1"
    _, (metrics,) = check_against_plain_passes(model, steps_of(f"model.path={model}", NUCLEUS, *settings), 0.45)
    assert metrics["draft/acceptance"] > 0


def main(*settings):
    return train.main(["--config", "job.yaml", *settings])


def exported(run):
    return tiny.bits(tiny.read_tensors(f"{run}/hf"))


@pytest.mark.long
def test_carried_sets_come_back_from_a_checkpoint():
    settings = *CARRIED, NUCLEUS, "rollout.temperature=0.7"
    assert main(*settings, "run.dir=whole") == 0
    assert main(*settings, "run={save_every: 1, keep_checkpoints: 9}") == 0
    shutil.rmtree("run/hf")
    for checkpoint in sorted(Path("run/checkpoints").glob("[1-5]"), reverse=True):
        carried = read_carried(checkpoint) if (checkpoint / FILE).exists() else ()
        if any(episode.partial for rollout in carried for episode in rollout.episodes):
            break
        shutil.rmtree(checkpoint)
    assert checkpoint.exists(), "one that was saved in the middle of a completion"
    assert main(*settings) == 0
    assert exported("run") == exported("whole")


@pytest.mark.long
def test_a_run_from_before_mask_replay_resumes_without_it():
    off = NUCLEUS.replace("mask_replay_width: 14", "mask_replay: false")
    assert main(off, "run.steps=1") == main(off, "run={steps: 2, dir: whole}") == 0
    for file in Path("run").rglob("config.yaml"):
        tree = yaml.safe_load(file.read_text())
        del tree["rollout"]["mask_replay"], tree["rollout"]["mask_replay_width"]
        file.write_text(yaml.safe_dump(tree))
    assert main("rollout.top_p=0.8", "run.steps=2") == main("rollout.top_p=0.8", "run={steps: 2, dir: new}") == 0
    assert exported("run") == exported("whole") != exported("new")
    assert tiny.read_metrics()[0]["reward/mean"] == tiny.read_metrics("new")[0]["reward/mean"], "the same samples"


@pytest.mark.long
def test_a_trainer_replays_a_rollout_with_its_sets_and_generates_without(tiny_model):
    trainer = jaxrl.Trainer(load_config("job.yaml", ["rollout.top_k=3", "optimizer.learning_rate=1e-30"]))
    rollout = trainer.score(trainer.sample())
    for _ in range(2):
        metrics = trainer.update(rollout, np.ones((4, 4)))
        assert (metrics["importance_ratio"], metrics["sampler_gap"]) == pytest.approx((1, 0), abs=1e-5)
    (completion,) = trainer.generate(["a b"], top_k=3, temperature=1)
    want = tiny.next_token_log_probs(tiny_model, tiny.prompt_ids("a b") + completion.token_ids)
    np.testing.assert_allclose(completion.log_probs, want[-len(completion.token_ids) :], atol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [
        ("environment={agent: tests.serving.test_agents:dawdle, max_context_tokens: 64}", "rewards=[environment]"),
        ("memory={prompt_latents: 2, max_insertions: 1, delimiters: [a, e], rank: 2, stages: [weaver_grpo]}",),
    ],
    ids=["an agent", "a memory"],
)
def test_the_update_agrees_with_the_sampler_of(settings):
    assert main(*settings, "rollout.top_k=5", "algorithm.entropy_coef=0.01", "run.steps=1") == 0
    (file,) = Path("run").rglob("metrics.jsonl")
    (metrics,) = (line for line in tiny.read_metrics(file.parent) if "sampler_gap" in line)
    assert (metrics["rollout/mask_overflow"], metrics["sampler_gap"]) == pytest.approx((0, 0), abs=1e-5)


def test_a_width_without_a_filter_is_refused(capsys):
    assert main("rollout.mask_replay_width=8") == 1
    assert "rollout.mask_replay_width is 8, but it cannot apply" in capsys.readouterr().err
