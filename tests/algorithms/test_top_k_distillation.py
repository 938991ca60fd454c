"""The divergence over a teacher's likeliest tokens, through whole steps."""

import numpy as np
import pytest
from scipy import special

import jaxrl
from jaxrl import train
from jaxrl.config.checks import check_settings
from jaxrl.errors import ConfigError
from tests import tiny

pytestmark = pytest.mark.usefixtures("job")


def probabilities(folder, prompts, completions):
    """At each token of each completion, through the plain forward pass."""
    rows = [[*prompt, *ids, *[0] * 32][:32] for prompt, ids in zip(prompts, completions, strict=True)]
    logits = np.float64(jaxrl.forward(*jaxrl.load(folder), rows))
    spans = zip(logits, prompts, completions, strict=True)
    return special.softmax(np.vstack([row[len(prompt) - 1 :][: len(ids)] for row, prompt, ids in spans]), -1)


@pytest.mark.parametrize("teacher", ["the model with a hint", pytest.param("another model", marks=pytest.mark.long)])
def test_a_step_has_the_divergence_of_plain_forward_passes_also_under_mask_replay(job, tiny_model, teacher):
    tiny.write_rows(job / "train.jsonl", [row | {"privileged_context": "x y"} for row in tiny.ROWS])
    folder, hint, settings = tiny_model, " x y", ["algorithm.name=self_distill"]
    if teacher == "another model":
        folder, hint = tiny.write_model(job / "teacher", num_hidden_layers=1), ""
        settings = ["algorithm.name=top_k_distill", "teacher.path=teacher"]
    settings += ["algorithm={distill_top_k: 5, distill_coef: 2}", "rollout={temperature: 1, top_k: 9}"]
    trainer = tiny.make_trainer(*settings)
    batch = tiny.rollout_of(trainer)
    texts = [row.prompt for row in batch.rows for _ in range(4)]
    student = probabilities(tiny_model, list(map(tiny.prompt_ids, texts)), batch.completion_ids)
    taught = probabilities(folder, [tiny.prompt_ids(text + hint) for text in texts], batch.completion_ids)
    tops = (np.take_along_axis(array, np.argsort(-taught)[:, :5], 1) for array in (taught, student))
    want = special.rel_entr(*(np.column_stack([top, 1 - top.sum(1)]) for top in tops)).sum(1).mean()
    metrics = trainer.step().metrics
    assert (metrics["teacher_divergence"], metrics["loss"]) == pytest.approx((want, 2 * want), rel=1e-4)
    assert metrics["sampler_gap"] < 1e-5 < metrics["grad_norm"]


@pytest.mark.long
def test_each_divergence_raises_the_reward_that_the_teacher_earns(job):
    tiny.write_rows(job / "sft.jsonl", [row | {"answer": "a e"} for row in tiny.ROWS])
    sft = "algorithm.name=sft", "data.train=sft.jsonl", "run={dir: taught, steps: 40}"
    assert train.main(["--config", "job.yaml", *sft]) == 0
    for divergence in ("forward", "reverse", "jensen_shannon"):
        algorithm = f"algorithm={{name: top_k_distill, distill_top_k: 4, distill_divergence: {divergence}}}"
        history = tiny.metrics_of(40, algorithm, "teacher.path=taught/hf", "rollout.temperature=1")
        rewards = [step["reward/mean"] for step in history]
        assert np.mean(rewards[:3]) < 0.4 < 0.7 < np.mean(rewards[-5:]), divergence


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["algorithm.name=top_k_distill", "teacher.url=http://127.0.0.1:1"], "needs the teacher's own weights"),
        (["algorithm.distill_top_k=4"], "nothing is distilled"),
        (["algorithm={name: top_k_distill, estimator: rloo}"], "reads no teacher"),
        (["algorithm={name: self_distill, distill_divergence: reverse}"], "it needs algorithm.distill_top_k"),
    ],
)
def test_what_cannot_apply_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        check_settings(jaxrl.load_config("job.yaml", settings))
