"""DPO and reward models, on a tiny model."""

import json
import math
import random

import numpy as np
import pytest

import jaxrl
from jaxrl import evaluate, train
from jaxrl.errors import ConfigError
from tests import image_data, tiny
from tests.tiny import END


def make_pairs(count, seed):
    """Replies of vowels are preferred. Lengths differ, so that a mean over tokens would not pass for one over pairs."""
    rng = random.Random(seed)

    def text(letters):
        return " ".join(rng.choices(letters, k=rng.randint(1, 6)))

    return [{"prompt": text("abcdwxyz"), "chosen": text("aeiou"), "rejected": text("bcdfg")} for _ in range(count)]


PAIRS = make_pairs(24, seed=0)
HELD_OUT = make_pairs(6, seed=1)
SGD = "optimizer={name: sgd, learning_rate: 0.1}"
ADAPTERS = "lora={rank: 4, alpha: 8}"
BOTH = pytest.mark.parametrize("name", ["dpo", "reward_model"])


@pytest.fixture(autouse=True)
def pairs(job):
    tiny.write_rows(job / "train.jsonl", PAIRS)
    tiny.write_rows(job / "eval.jsonl", HELD_OUT)


def run(name, *settings):
    return train.main(["--config", "job.yaml", f"algorithm.name={name}", "data.eval=eval.jsonl", *settings])


def ids_of(row, side):
    return [*tiny.prompt_ids(row["prompt"]), *map(tiny.WORDS.index, row[side].split()), END]


def log_ratios(policy, reference, row, side):
    """A side's tokens, through the plain forward pass."""
    ids = ids_of(row, side)
    difference = tiny.next_token_log_probs(policy, ids) - tiny.next_token_log_probs(reference, ids)
    return difference[len(tiny.prompt_ids(row["prompt"])) - 1 :]


def test_dpo_starts_at_ln_2_learns_and_reports_what_a_plain_forward_pass_gives(job, tiny_model, capsys):
    tiny.write_rows(job / "eval.jsonl", [*HELD_OUT, HELD_OUT[0] | {"chosen": "a " * 40}])
    assert run("dpo", "run.steps=12", "data.max_prompt_tokens=16") == 0
    before, first, *_, last = tiny.read_metrics()
    assert (before["eval/loss"], first["loss"]) == pytest.approx([math.log(2)] * 2, abs=1e-6)
    sums = [[log_ratios("run/hf", tiny_model, row, side).sum() for row in HELD_OUT] for side in ("chosen", "rejected")]
    margins = 0.1 * np.subtract(*sums)
    assert last["eval/loss"] == pytest.approx(np.logaddexp(0, -margins).mean(), rel=1e-4)
    assert last["eval/loss"] < 0.4
    assert (last["eval/accuracy"], last["eval/loss_left_out"]) == (6 / 7, 1)
    assert "on 6 pairs, 85.7% ranked right (1 more" in capsys.readouterr().out


def test_ipo_learns_through_adapters_and_its_reference_is_only_their_start():
    trainer = tiny.make_trainer("algorithm={name: dpo, loss: ipo, kl_coef: 0.5}", ADAPTERS)
    assert all("/adapter/" in path for path in tiny.by_path(trainer.state.reference))
    losses = [trainer.step().metrics["loss"] for _ in range(20)]
    assert losses[0] == pytest.approx(1, abs=1e-5)
    assert np.mean(losses[-5:]) < 0.5


@BOTH
def test_the_step_is_the_same_however_pairs_fall_into_micro_batches(name):
    whole = tiny.make_trainer(f"algorithm.name={name}", SGD)
    least = whole.plan.update.shapes[0].row
    split = tiny.make_trainer(f"algorithm.name={name}", SGD, f"update.pack_tokens={least}")
    terms = [trainer.algorithm.prepare(trainer.state, None).policy[0].terms[0] for trainer in (whole, split)]
    (packs,), several = (list(term.runner.pack(term.rollout, term.wanted)) for term in terms)
    assert len(several) > 1
    assert (packs.ids == tiny.ASSISTANT).sum() == 4, "each pair has its prompt once"
    for _ in range(3):
        metrics = [trainer.step().metrics for trainer in (whole, split)]
    for key in ("loss", "grad_norm", "pairs/margin", "pairs/accuracy"):
        assert metrics[0][key] == pytest.approx(metrics[1][key], rel=1e-4)


@pytest.mark.parametrize("settings", [[], [ADAPTERS]], ids=["in full", "adapters"])
def test_a_reward_model_learns_and_gives_the_same_scores_from_its_export_and_as_a_reward(job, settings):
    settings = ["algorithm.name=reward_model", "data.eval=eval.jsonl", "run.keep_best=-eval/loss", *settings]
    trainer = jaxrl.Trainer(jaxrl.load_config("job.yaml", [*settings, "run.steps=24"]))
    trainer.train()
    assert trainer.history[1]["loss"] == pytest.approx(math.log(2))
    assert trainer.evaluate(HELD_OUT)["eval/accuracy"] == trainer.history[-1]["eval/accuracy"] == 1

    prompts, texts = [row["prompt"] for row in HELD_OUT], [row["chosen"] for row in HELD_OUT]
    want = [tiny.critic_values("run/hf", ids_of(row, "chosen"))[-1] for row in HELD_OUT]
    assert [score["reward"] for score in trainer.score_texts(prompts, texts)] == pytest.approx(want, abs=1e-4)
    for path in ("run/hf", "run/checkpoints/best"):
        settings = [f"rewards=[{{name: reward_model, path: {path}}}]", "run.dir=policy"]
        scores = jaxrl.Trainer(jaxrl.load_config("job.yaml", settings)).score_texts(prompts, texts)
        assert [score["reward"] for score in scores] == pytest.approx(want, abs=1e-4)
    onward = tiny.make_trainer("algorithm.name=reward_model", "data.eval=eval.jsonl", "run.dir=on", "model.path=run/hf")
    assert onward.validate(onward.job)["eval/loss"] == pytest.approx(trainer.history[-1]["eval/loss"], abs=1e-4)
    with pytest.raises(ConfigError, match="predicts no tokens"):
        trainer.generate(prompts)


@pytest.mark.long
def test_the_checkpoint_of_adapters_on_a_reward_model_scores_as_their_export_does():
    assert run("reward_model", "run.dir=first") == 0
    prompts, texts = [row["prompt"] for row in HELD_OUT], [row["chosen"] for row in HELD_OUT]
    for name, base in (("on_export", "first/hf"), ("on_checkpoint", "first/checkpoints/3")):
        assert run("reward_model", ADAPTERS, f"model.path={base}", f"run.dir={name}") == 0
        want = [tiny.critic_values(f"{name}/hf", ids_of(row, "chosen"))[-1] for row in HELD_OUT]
        settings = [f"rewards=[{{name: reward_model, path: {name}/checkpoints/3}}]", "run.dir=policy"]
        scores = jaxrl.Trainer(jaxrl.load_config("job.yaml", settings)).score_texts(prompts, texts)
        assert [score["reward"] for score in scores] == pytest.approx(want, abs=1e-4)


def test_a_reward_model_whose_pad_ends_a_turn_is_trained_on_the_token_before(job):
    model = tiny.write_model(job / "model")
    tiny.edit_json(model / "tokenizer_config.json", pad_token=None, eos_token="<end>")
    assert run("reward_model", f"model.path={model}") == 0
    assert json.loads((job / "run/hf/config.json").read_text())["pad_token_id"] == END
    assert json.loads((job / "run/hf/tokenizer_config.json").read_text())["pad_token"] == "<end>"
    want = np.mean([tiny.critic_values("run/hf", ids_of(row, "chosen"))[-2] for row in HELD_OUT])
    assert tiny.read_metrics()[-1]["eval/chosen_reward"] == pytest.approx(want, abs=1e-5)


@BOTH
def test_a_resumed_run_equals_an_unbroken_one(job, name, capsys):
    settings = "run.keep_best=-eval/loss", "run.eval_every=2"
    assert run(name, *settings, "run={steps: 4, dir: whole}") == run(name, *settings, "run.steps=2") == 0
    assert run(name, *settings, "run.steps=4") == 0
    assert tiny.read_metrics(timings=False) == tiny.read_metrics("whole", timings=False)
    assert tiny.bits(tiny.read_tensors("run/hf")) == tiny.bits(tiny.read_tensors("whole/hf"))

    # With the sides swapped, the step that has learnt least is the best.
    swapped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in HELD_OUT]
    tiny.write_rows(job / "eval.jsonl", swapped)
    assert (job / "run/checkpoints/best").resolve().name == "4"
    assert run(name, *settings, "run.steps=4") == 0
    assert (job / "run/checkpoints/best").resolve().name == "2"
    assert "The evaluation has changed" in capsys.readouterr().err


@BOTH
def test_a_dry_run_shows_both_sides(name, capsys):
    assert run(name, "--dry-run") == 0
    shown = capsys.readouterr().out.replace(" ", "")
    for side in ("chosen", "rejected"):
        assert f"<assistant>{PAIRS[0][side]}<end>\n".replace(" ", "") in shown


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("dpo", "algorithm.kl_coef=0", "it is the beta of dpo"),
        ("dpo", "algorithm.loss=ppo", "not for pairs"),
        ("dpo", "algorithm.minibatches=2", "which samples nothing"),
        ("dpo", "algorithm.centering_coef=0.1", "it needs algorithm.name reward_model"),
        ("dpo", "evaluation.samples=2", "only ranks given pairs"),
        ("grpo", "algorithm.loss=ipo", "Set algorithm.name to dpo"),
        ("reward_model", "algorithm.loss=ipo", "cannot apply"),
        ("reward_model", "algorithm.kl_coef=0.1", "cannot apply"),
        ("reward_model", "pretrain.data=train.jsonl", "predicts no tokens"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(name, setting, message, capsys):
    assert run(name, setting) == 1
    assert message in capsys.readouterr().err


def test_a_family_without_a_classifier_in_transformers_is_told_so(job, caplog):
    for case, changes in {"llama": {}, "ernie": {"model_type": "ernie4_5", "architectures": None}}.items():
        model = tiny.write_model(job / case, **changes)
        tiny.Job.open(jaxrl.load_config("job.yaml", algorithm="reward_model", model=str(model)))
        assert ("ForSequenceClassification, so this reward model will work in jaxrl" in caplog.text) == bool(changes)


def test_a_reward_model_is_not_asked_for_answers(capsys):
    assert evaluate.main(["--config", "job.yaml", "algorithm.name=reward_model", "data.eval=eval.jsonl"]) == 1
    assert "answers no prompts" in capsys.readouterr().err


@BOTH
@pytest.mark.long
def test_pairs_about_images_are_scored_as_each_side_alone(job, name):
    image_data.write_recorded(job / "model", "qwen2_5_vl")
    rows = [json.loads(line) for line in image_data.write_rows(job, count=4).read_text().splitlines()]
    tiny.write_rows(job / "train.jsonl", [row | {"chosen": "ok", "rejected": "not at all"} for row in rows])
    settings = [f"algorithm.name={name}", "model.path=model", "data.eval=train.jsonl"]
    trainer = jaxrl.Trainer(jaxrl.load_config("job.yaml", settings))

    def alone():
        if name == "dpo":
            return 0.1 * np.mean([tokens.sum() for tokens in trainer.log_probs(rows, ["not at all"] * 4)])
        return np.mean([score["reward"] for score in trainer.score_texts(rows, ["not at all"] * 4)])

    start = alone()
    trainer.train()
    assert trainer.history[-1]["eval/loss"] < 0.6
    assert trainer.history[-1]["eval/rejected_reward"] == pytest.approx(alone() - start, abs=1e-4)
