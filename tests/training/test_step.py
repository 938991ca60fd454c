import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import train
from jaxrl.models.trainable import by_path
from jaxrl.sharding.compilation import Program
from jaxrl.training.precompile import compile_ahead
from tests import tiny
from tests.weights.test_exports import in_bfloat16

pytestmark = pytest.mark.usefixtures("job")


def weights(trainer):
    return tiny.flat(trainer.state.policy.params)


def run(trainer, steps):
    return [trainer.step().metrics for _ in range(steps)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_reward_rises(dtype):
    history = run(tiny.make_trainer(f"model.dtype={dtype}"), 40)
    rewards, gap = [step["reward/mean"] for step in history], max(step.get("sampler_gap", 0) for step in history)
    assert np.mean(rewards[:3]) < 0.4
    assert np.mean(rewards[-5:]) > 0.8
    assert 0 < gap < (1e-4 if dtype == "float32" else 0.05)
    assert "kl" not in history[0]


def test_sampler_policy_and_reference_share_the_temperature_also_after_updates():
    first, *later = run(tiny.make_trainer("algorithm.kl_coef=0.1"), 3)
    assert first["kl"] < 1e-9 < 1e-3 < later[-1]["kl"]
    assert max(step["sampler_gap"] for step in (first, *later)) < 1e-5


def test_small_steps_are_not_lost_in_bfloat16():
    moves = []
    for dtype in ("float32", "bfloat16"):
        trainer = tiny.make_trainer(f"model.dtype={dtype}", "optimizer.learning_rate=1e-6")
        start = weights(trainer)
        run(trainer, 20)
        moves.append(weights(trainer) - start)
    assert np.linalg.norm(moves[1]) == pytest.approx(np.linalg.norm(moves[0]), rel=0.1)
    assert np.corrcoef(*moves)[0, 1] > 0.8


def test_small_steps_reach_the_bfloat16_model_that_samples_is_exported_and_is_loaded(job):
    """From weights on bfloat16's grid, as published ones are, rounding to the nearest would keep next to nothing."""
    base = in_bfloat16(job / "base")
    settings = f"model.path={base}", "model.dtype=bfloat16", "optimizer.learning_rate=1e-5", "run.steps=10"
    assert train.main(["--config", "job.yaml", *settings]) == 0
    start, trained, exported = (tiny.flat(jaxrl.load(name)[1]) for name in (base, "run", "run/hf"))
    is_coarse = np.abs(start) > 0.07
    nearest = np.float32(trained.astype(jnp.bfloat16))
    assert (nearest == start)[is_coarse].all()
    learnt, kept = (trained - start)[is_coarse], (exported - start)[is_coarse]
    assert kept @ learnt / (learnt @ learnt) == pytest.approx(1, abs=0.25)
    np.testing.assert_array_equal(tiny.flat(jaxrl.load("run", dtype="bfloat16")[1]), exported)
    np.testing.assert_array_equal(tiny.flat(tiny.make_trainer(*settings).state.policy.cast), exported)


def test_a_pad_id_equal_to_the_stop_id_changes_nothing(job):
    same = tiny.write_model(job / "same", pad_token_id=tiny.EOS)
    tiny.edit_json(same / "tokenizer_config.json", pad_token="<eos>")
    (usual,), (padded,) = run(tiny.make_trainer(), 1), run(tiny.make_trainer(f"model.path={same}"), 1)
    assert usual["completion/truncated"] < 1
    assert (usual["loss"], usual["grad_norm"]) == (padded["loss"], padded["grad_norm"])


@pytest.mark.parametrize(("score", "unscored", "skipped"), [("0.1", 0, 0), ("None", 16, 1)])
def test_a_step_with_nothing_to_learn_is_logged_and_moves_nothing(job, score, unscored, skipped):
    (job / "mine.py").write_text(f"def flat(prompts): return [{score}] * len(prompts)")
    trainer = tiny.make_trainer("rewards=[mine.py:flat]")
    start, (step,) = weights(trainer), run(trainer, 1)
    assert (step["loss"], step["grad_norm"], step["reward/tied_groups"]) == (0, 0, 1)
    assert (step["reward/unscored"], step["update/skipped"], trainer.state.step) == (unscored, skipped, 1)
    np.testing.assert_array_equal(weights(trainer), start)


def test_a_gradient_that_is_not_finite_is_not_applied():
    trainer = tiny.make_trainer("algorithm.kl_coef=0.1")
    trainer.state = trainer.state.replace(reference=jax.tree.map(lambda leaf: leaf * np.nan, trainer.state.reference))
    start, (step,) = weights(trainer), run(trainer, 1)
    assert step["update/skipped"] == 1
    np.testing.assert_array_equal(weights(trainer), start)


@pytest.mark.long
def test_after_the_first_step_fifty_of_varied_lengths_compile_nothing(job):
    tiny.write_rows(job / "train.jsonl", [{"prompt": "a b c " * length} for length in range(1, 15)])
    overrides = "rollout.max_new_tokens=60", "algorithm.kl_coef=0.1", "optimizer.learning_rate=1e-3"
    trainer, compiled = tiny.make_trainer(*overrides), []

    def listen(event, _, **__):
        compiled.extend([event] if event.endswith("backend_compile_duration") else [])

    tiny.finish_compiling()
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        run(trainer, 1)
        tiny.finish_compiling()
        during_warm_up = len(compiled)
        history = run(trainer, 50)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert len({step["completion/length"] for step in history}) > 25
    assert 0 < during_warm_up == len(compiled) < 30


@pytest.mark.parametrize(
    "algorithm", ["{name: grpo, kl_coef: 0.2}", "{name: ppo, update_epochs: 2, entropy_coef: 0.1}"]
)
def test_the_programs_compiled_ahead_are_those_that_the_first_step_takes(algorithm, monkeypatch):
    trainer = tiny.make_trainer(f"algorithm={algorithm}", "rollout.max_new_tokens=11")
    compile_ahead(trainer.job, trainer.models, trainer.plan)
    made = []
    monkeypatch.setattr(Program, "__init__", lambda self, title, traced, **_: made.append(title))
    assert run(trainer, 1)[0]["update/applied"]
    assert not made


def test_a_sampler_with_stacked_projections_agrees_with_the_trainer(job):
    model = tiny.write_model(job / "model", **tiny.GLM, attention_bias=True, n_shared_experts=1)
    trainer = tiny.make_trainer(f"model.path={model}")
    policy = trainer.models.policy
    inference_model = dataclasses.replace(policy.inference_model, fuses=True)
    trainer.models = dataclasses.replace(
        trainer.models, policy=dataclasses.replace(policy, inference_model=inference_model)
    )
    assert max(step["sampler_gap"] for step in run(trainer, 2)) < 1e-5
    stacks = {
        path: leaf
        for path, leaf in by_path(inference_model.params(trainer.state.policy.weights, trainer.job.mesh)).items()
        if "qkv" in path or "gate_up" in path
    }
    assert {"layer_0/attention/qkv/bias", "layer_0/mlp/gate_up/weight", "layer_1/mlp/shared/gate_up/weight"} < set(
        stacks
    )
    assert inference_model.copied_bytes(trainer.job.mesh) == sum(leaf.nbytes for leaf in stacks.values())


def test_long_rows_that_skip_blocks_agree_with_the_sampler():
    (step,) = run(
        tiny.make_trainer("rollout={max_new_tokens: 300, min_new_tokens: 140, prompts: 2}", "update.remat=true"), 1
    )
    assert step["completion/length"] > 140
    assert step["sampler_gap"] < 1e-5


def test_a_prompt_longer_than_any_surveyed_is_trained_on(job, monkeypatch):
    monkeypatch.setattr("jaxrl.data.prompts.LENGTH_SAMPLE_ROWS", 1)
    tiny.write_rows(job / "train.jsonl", [{"prompt": "a"}, {"prompt": "b " * 40}])
    (step,) = run(tiny.make_trainer("update.pack_tokens=24"), 1)
    assert step["data/dropped"] == 0
    assert step["sampler_gap"] < 1e-5
