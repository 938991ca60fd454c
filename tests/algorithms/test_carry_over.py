"""`rollout.max_staleness`, against runs without it and against plain forward passes with each step's weights."""

import itertools
import logging
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.errors import ConfigError
from jaxrl.training.loop import train_model
from tests import tiny

pytestmark = pytest.mark.usefixtures("job")
# Fewer slots than a step has rows, so that later steps' rows are always under way when a step's own are done.
RAGGED = ("rollout={max_new_tokens: 48, slots: 12, temperature: 1}", "run.steps=5", "optimizer.learning_rate=0.001")
CARRIED = (*RAGGED, "rollout.max_staleness=2")
EPISODES = (
    f"environment={{name: {__name__}:Counting, max_turns: 4, max_context_tokens: 128}}",
    "rewards=[environment]",
    "rollout={max_new_tokens: 20, slots: 12, temperature: 1, max_staleness: 2}",
    "optimizer.learning_rate=0.001",
    "run.steps=5",
)


class Counting:
    """Goes on for longer after some replies than after others. The file `mood` changes what it says."""

    def reset(self, seed):
        self.replies, self.seed, self.events = [], seed, Path("events").resolve()
        self.note("opened")

    def note(self, event):
        if self.seed:  # Seed 0 only measures a row's opening.
            with self.events.open("a") as events:
                events.write(f"{event}\n")

    def step(self, action):
        self.replies.append(action)
        return "b a d" if Path("mood").exists() else "g o", len(self.replies) > 1 and "a" in action

    def score(self):
        return tiny.share_of_vowels([" ".join(self.replies)])[0]

    def close(self):
        self.note("closed")


def steps_of(*overrides):
    """Yields the batch that each step trains on, with the weights that it began with and its metrics."""
    trainer = tiny.make_trainer(*overrides)
    make_train_batch, batches = trainer.algorithm.make_train_batch, []
    vars(trainer.algorithm)["make_train_batch"] = lambda batch, progress: (
        batches.append(batch) or make_train_batch(batch, progress)
    )
    while not trainer.is_finished:
        weights = jax.tree.map(np.array, trainer.state.policy.weights.whole)
        metrics = trainer.step().metrics
        yield batches[-1], weights, metrics
    assert trainer.state.carried == ()


def mixed_episodes(batch):
    return sum(len(set(versions[mask])) > 1 for versions, mask in zip(batch.policy_versions, batch.mask, strict=True))


def log_probs_by_version(model, all_weights, turns):
    """Returns each token's log-prob under each step's weights, as `[steps, tokens]` for each turn."""
    rows = [[*context, *ids] + [0] * (128 - len(context) - len(ids)) for context, ids in turns]
    log_softmax = np.array([jax.nn.log_softmax(jaxrl.forward(model, weights, rows)) for weights in all_weights])
    return [
        log_softmax[:, row, len(context) - 1 + np.arange(len(ids)), ids] for row, (context, ids) in enumerate(turns)
    ]


@pytest.mark.parametrize(
    "settings", [CARRIED, pytest.param(EPISODES, marks=pytest.mark.long)], ids=["single turns", "episodes"]
)
def test_each_token_keeps_the_log_prob_of_the_weights_that_sampled_it(tiny_model, settings):
    batches, all_weights, all_metrics = zip(*steps_of(*settings), strict=True)
    model, _ = jaxrl.load(tiny_model)
    assert sum(map(mixed_episodes, batches)) > 5
    for step, (batch, metrics) in enumerate(zip(batches, all_metrics, strict=True)):
        if batch.turns is None:
            turns = [(batch.prompt_ids[number // 4], ids) for number, ids in enumerate(batch.completion_ids)]
        else:
            turns = [(turn.context, turn.ids) for episode in batch.turns for turn in episode]
        by_version = np.concatenate(log_probs_by_version(model, all_weights, turns), axis=1)
        versions, sampled = batch.policy_versions[batch.mask], batch.sampler_log_probs[batch.mask]
        np.testing.assert_allclose(sampled, by_version[versions, range(len(versions))], atol=1e-4)
        assert max(step - 2, 0) <= versions.min() <= versions.max() <= step
        assert metrics["rollout/staleness"] == pytest.approx((step - versions).mean())
        # The loss weights each token by the present probability over the sampler's.
        is_trained = (batch.advantages != 0).any(1).repeat(batch.lengths)
        weights = np.minimum(np.exp(by_version[step] - sampled), 2)[is_trained]
        assert metrics["sampler_weight"] == pytest.approx(weights.mean(), abs=1e-4)
    assert max(metrics["sampler_gap"] for metrics in all_metrics) > 0.01


@pytest.mark.parametrize(
    "extra",
    [pytest.param((), marks=pytest.mark.long), ("rollout={stop_strings: [a b], cache_tokens: 64}",)],
    ids=["plain", "stop strings and preemption"],
)
def test_with_weights_that_stand_still_each_step_trains_on_what_it_would_have_without(extra):
    still = (*extra, "optimizer.learning_rate=1e-30")
    carried = [batch for batch, _, _ in steps_of(*CARRIED, *still)]
    plain = [batch for batch, _, _ in steps_of(*RAGGED, *still)]
    assert sum(map(mixed_episodes, carried)) > 0
    for got, want in zip(carried, plain, strict=True):
        assert [row.place for row in got.rows] == [row.place for row in want.rows]
        assert (got.completion_ids, got.truncated.tolist()) == (want.completion_ids, want.truncated.tolist())
        np.testing.assert_allclose(got.sampler_log_probs, want.sampler_log_probs, atol=1e-4)


def test_dynamic_sampling_takes_its_further_rounds_from_what_is_carried():
    batches = [batch for batch, _, _ in steps_of(*CARRIED, "shaping.dynamic_rounds=3", f"rewards=[{__name__}:rare]")]
    drawn = np.diff([0, *(batch.data_position for batch in batches)])
    assert drawn.tolist() == [4 * batch.metrics["dynamic/rounds"] for batch in batches]
    assert drawn.max() > 4
    assert all(batch.policy_versions[batch.mask].min() >= step - 2 for step, batch in enumerate(batches))


def rare(completions):
    return [float(text.startswith(("a", "b", "c", "d"))) for text in completions]


def train(*overrides, until=None):
    train_model(jaxrl.load_config("job.yaml", overrides), [lambda metrics: metrics["step"] == until])


@pytest.mark.parametrize("settings", [CARRIED, EPISODES], ids=["single turns", "episodes"])
def test_a_resumed_run_ends_on_the_same_bits(job, settings):
    train(*settings, "run.dir=unbroken")
    if settings is EPISODES:
        assert (job / "events").read_text().count("opened") == 5 * 16, "each was opened once, and trained on"
    for until in (1, 2, None):
        train(*settings, until=until)
    assert tiny.read_metrics("run", timings=False) == tiny.read_metrics("unbroken", timings=False)
    assert tiny.bits(tiny.read_tensors("run/hf")) == tiny.bits(tiny.read_tensors("unbroken/hf"))
    if settings is EPISODES:
        events = (job / "events").read_text().split()
        assert events.count("opened") == events.count("closed")


def test_an_episode_whose_environment_now_answers_otherwise_is_sampled_anew_from_there(job, caplog):
    train(*EPISODES, until=2)
    (job / "mood").touch()
    with caplog.at_level(logging.WARNING):
        ((batch, _, _),) = itertools.islice(steps_of(*EPISODES), 1)
    assert "are sampled anew" in caplog.text
    for first, second, *_ in batch.turns:
        observed = second.context[len(first.context) + len(first.ids) :]
        assert "b a d" in " ".join(tiny.WORDS[id_] for id_ in observed)
        assert set(second.policy_versions) == {2}
    assert min(turns[0].policy_versions.min() for turns in batch.turns) < 2


def test_a_checkpoint_whose_carried_tokens_are_damaged_gives_way_to_the_one_before(job):
    train(*CARRIED, "run={save_every: 1, keep_checkpoints: 2}", until=2)
    file = job / "run/checkpoints/2/carried.msgpack.gz"
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    assert tiny.make_trainer(*CARRIED).state.step == 1


def test_a_loop_of_ones_own_takes_the_carried_rollout_and_no_other():
    trainer = jaxrl.Trainer(jaxrl.load_config("job.yaml", CARRIED))
    for _ in range(2):
        rollout = trainer.score(trainer.sample())
        metrics = trainer.update(rollout, trainer.advantages(rollout))
    assert metrics["rollout/staleness"] > 0
    with pytest.raises(ConfigError, match="begun in earlier steps"):
        trainer.sample(["a", "b", "c", "d"])
