"""Training mixtures of experts, with their draft heads and in int8."""

import json

import numpy as np
import pytest
import safetensors.numpy

import jaxrl
from jaxrl import train
from tests import tiny
from tests.sharding.test_mesh import COMPARED
from tests.weights.test_published import with_tokenizer

pytestmark = pytest.mark.usefixtures("job")


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("glm"), **tiny.GLM)


def main(*arguments):
    return train.main(["--config", "job.yaml", *arguments])


def mean(history, key):
    return np.mean([step[key] for step in history])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param(tiny.QWEN3_MOE, "rollout.quantization=wint8", marks=pytest.mark.long),
        (tiny.ERNIE_MOE, "rollout.routing_replay=true"),
        pytest.param(tiny.GLM, "draft.tokens=2", marks=pytest.mark.long),
    ],
    ids=["qwen3_moe in int8", "ernie with replay", "glm with speculation"],
)
def test_reward_rises(job, family, settings):
    history = tiny.metrics_of(30, f"model.path={tiny.write_model(job / 'model', **family)}", settings)
    assert mean(history[:2], "reward/mean") < 0.4 < 0.8 < mean(history[-5:], "reward/mean")
    if "int8" in settings:
        assert 1e-4 < max(step.get("sampler_gap", 0) for step in history) < 0.1, "quantised anew after each update"
        assert history[0]["sampler_weight"] == pytest.approx(1, abs=0.01)
    else:
        assert max(step.get("sampler_gap", 0) for step in history) < 1e-4
        assert max(step.get("experts/disagreement", 0) for step in history) == 0


def test_replay_holds_the_samplers_experts_while_the_router_moves(glm):
    settings = f"model.path={glm}", "algorithm={update_epochs: 2, kl_coef: 0.1}", "update.pack_tokens=40"
    (free,), (held,) = (tiny.metrics_of(1, *settings, f"rollout.routing_replay={flag}") for flag in (False, True))
    assert "experts/disagreement" not in free
    assert held["experts/disagreement"] > 0.05
    assert held["sampler_gap"] < 1e-5
    assert held["grad_norm"] != pytest.approx(free["grad_norm"], rel=1e-3)


@pytest.mark.long
def test_the_balance_loss_evens_out_the_load(job):
    model = tiny.write_model(job / "model", **tiny.QWEN3_MOE)
    history = tiny.metrics_of(
        15, f"model.path={model}", "algorithm.balance_coef=0.5", "rewards.0.weight=0", "optimizer.learning_rate=0.003"
    )
    assert history[0]["loss"] == pytest.approx(0.5 * history[0]["experts/balance"], rel=1e-5)
    for key, even in (("experts/balance", 2), ("experts/peak_load", 1)):
        assert mean(history[-3:], key) - even < (history[0][key] - even) / 2


@pytest.mark.long
def test_the_draft_loss_raises_acceptance_and_leaves_the_policy_alone(glm):
    settings = "draft={tokens: 2, loss_coef: 1}", "rewards.0.weight=0", "rollout={temperature: 0.2, prompts: 8}"
    trainer = tiny.make_trainer(f"model.path={glm}", *settings)
    history = [trainer.step().metrics for _ in range(30)]
    assert mean(history[-5:], "draft/loss") < 0.5 * history[0]["draft/loss"]
    assert mean(history[-5:], "draft/acceptance") > history[0]["draft/acceptance"] + 0.3
    before, after = tiny.read_tensors(glm), tiny.read_tensors(tiny.export(trainer))
    moved = {name for name in before if np.any(before[name] != after[name])}
    assert "model.layers.2.eh_proj.weight" in moved
    assert all(name.startswith("model.layers.2.") for name in moved)


def test_the_draft_loss_does_not_change_the_policys_step(glm):
    trainers = [
        tiny.make_trainer(f"model.path={glm}", "optimizer={name: sgd, max_grad_norm: 0.1}", f"draft.loss_coef={it}")
        for it in (0, 5)
    ]
    for trainer in trainers:
        trainer.step()
    np.testing.assert_allclose(*(tiny.flat(trainer.state.policy.params["layer_1"]) for trainer in trainers), atol=1e-7)


def test_bfloat16_leaves_routers_in_float32(glm):
    trainer = tiny.make_trainer(f"model.path={glm}", "model.dtype=bfloat16", "algorithm.kl_coef=0.1")
    assert trainer.step().metrics["sampler_gap"] < 0.05
    assert trainer.state.policy.cast["layer_1"]["mlp"]["router"]["weight"].dtype == np.float32
    assert tiny.read_tensors(tiny.export(trainer))["model.layers.1.mlp.gate.weight"].dtype == np.float32


@pytest.mark.parametrize("settings", ["algorithm.name=ppo", "lora={rank: 2, four_bit: true}"])
def test_the_head_and_the_routers_biases_pass_through_training_and_a_resume_unchanged(job, glm, settings):
    settings = f"model.path={glm}", settings, "optimizer.weight_decay=0.1"
    assert (
        main(*settings, "run={dir: unbroken, steps: 2}")
        == main(*settings, "run.steps=1")
        == main(*settings, "run.steps=2")
        == 0
    )
    before, after = tiny.bits(tiny.read_tensors(glm)), tiny.bits(tiny.read_tensors("run/hf"))
    assert after == tiny.bits(tiny.read_tensors("unbroken/hf"))
    assert all(before[name] == after[name] for name in before if "layers.2." in name or "correction" in name)
    assert before["model.layers.1.mlp.experts.0.up_proj.weight"] != after["model.layers.1.mlp.experts.0.up_proj.weight"]
    np.testing.assert_allclose(*(tiny.flat(jaxrl.load(name)[1]) for name in ("run/checkpoints/2", "run/hf")), atol=1e-6)


@pytest.mark.long
def test_the_head_may_have_a_folder_of_its_own_and_without_one_only_speculation_is_refused(job, capsys):
    model = tiny.write_model(job / "model", **tiny.GLM)
    whole = {name: np.array(tensor) for name, tensor in tiny.read_tensors(model).items()}
    (job / "head").mkdir()
    head = {name.replace("layers.2.", "layers.0."): tensor for name, tensor in whole.items() if "layers.2." in name}
    safetensors.numpy.save_file(
        head | {"model.layers.0.embed_tokens.weight": np.ones(1, np.float32)}, job / "head/model.safetensors"
    )
    safetensors.numpy.save_file(
        {name: it for name, it in whole.items() if "layers.2." not in name}, model / "model.safetensors"
    )
    assert main("model.path=model", "draft.tokens=2") == 1
    assert "draft.tokens is 2, but it cannot apply" in capsys.readouterr().err
    settings = "model.path=model", "draft={tokens: 2, path: head, quantization: wint8}", "optimizer.learning_rate=0"
    assert main(*settings) == 0
    assert tiny.bits(tiny.read_tensors("run/hf")) == tiny.bits(whole)
    assert 0 < tiny.read_metrics()[0]["draft/acceptance"] < 1
    assert tiny.read_metrics()[0]["sampler_gap"] < 1e-5
    from_run = jaxrl.RolloutModel(model, draft_tokens=1, draft_path="run")
    from_run.load_weights()
    np.testing.assert_array_equal(
        from_run.state_dict()["model.layers.0.eh_proj.linear.weight"].T, head["model.layers.0.eh_proj.weight"]
    )
    safetensors.numpy.save_file({name: it + 1 for name, it in head.items()}, job / "head/model.safetensors")
    assert main(*settings, "run.steps=4") == 1
    assert "other files: draft.path was" in capsys.readouterr().err


@pytest.mark.parametrize(
    "setting", ["algorithm.balance_coef=0.01", "rollout.routing_replay=true", "draft.loss_coef=0.1", "draft.path=x"]
)
def test_a_dense_model_refuses_what_needs_experts_or_a_head(capsys, setting):
    assert main(setting) == 1
    assert capsys.readouterr().err.startswith(f"error: {setting.partition('=')[0]}")


@pytest.mark.long
@pytest.mark.parametrize("lora", ["lora.rank=0", "lora={rank: 4, experts: true, four_bit: true}"])
def test_biased_experts_and_their_adapters_are_split_over_a_mesh_and_agree_with_one_device(job, lora):
    settings = [f"model.path={with_tokenizer(job / 'model', 'gpt_oss')}", lora, "algorithm.kl_coef=0.1"]
    settings += ["optimizer={name: sgd, learning_rate: 0.05}"]
    result = tiny.python("-m", "tests.sharding.probe", *settings, "mesh={expert: 2, tensor: 2}", devices=8)
    assert result.returncode == 0, result.stderr
    assert "rematerialization" not in result.stderr
    report = json.loads(result.stdout)
    for split, one in zip(report["metrics"], tiny.metrics_of(3, *settings, "run.dir=single"), strict=True):
        assert [split[key] for key in COMPARED] == pytest.approx([one[key] for key in COMPARED], rel=1e-3, abs=1e-6)
    assert max(share for path, share in report["params"].items() if "/experts/" in path) <= 1 / 2
