"""The policy as its own teacher, with a hint."""

import numpy as np
import pytest

from jaxrl import train
from tests import tiny

SELF = "algorithm.name=self_distill", "teacher.hint_column=hint"
ROWS = [{"prompt": row["prompt"], "Hint": "x y z"[: 1 + 2 * (row["id"] % 3)]} for row in tiny.ROWS]


@pytest.fixture(autouse=True)
def hints(job):
    tiny.write_rows(job / "train.jsonl", ROWS)


@pytest.mark.parametrize("weights", ["reference", "policy"])
def test_the_teacher_scores_the_students_tokens_after_the_hint(tiny_model, weights):
    trainer = tiny.make_trainer(*SELF, f"teacher.weights={weights}", "rollout.temperature=1")
    trainer.step()
    teacher = tiny_model if weights == "reference" else tiny.export(trainer)
    batch = tiny.rollout_of(trainer)
    assert (trainer.state.reference is None) == (weights == "policy")
    for row, ids, group in zip(batch.rows, batch.prompt_ids, batch.episodes_by_group, strict=True):
        assert ids == tiny.prompt_ids(row.prompt)
        hinted, episode = tiny.prompt_ids(f"{row.prompt} {row.columns['Hint']}"), group[-1]
        want = tiny.next_token_log_probs(teacher, hinted + batch.completion_ids[episode][:6])[len(hinted) - 1 :]
        gap = want - batch.sampler_log_probs[episode, : len(want)]
        np.testing.assert_allclose(batch.advantages[episode, : len(want)], gap, atol=1e-4)


def test_a_dry_run_shows_the_hint_and_drops_a_row_that_it_makes_too_long(job, capsys):
    tiny.write_rows(
        job / "train.jsonl",
        [{"prompt": [{"role": "user", "content": "a"}], "hint": "b"}, {"prompt": "a", "hint": "b " * 20}],
    )
    settings = "teacher.hint_template='{hint} c {prompt}'", "data.max_prompt_tokens=16", "--dry-run"
    assert train.main(["--config", "job.yaml", *SELF, *settings]) == 0
    shown = capsys.readouterr().out
    assert "<user> a <end>" in shown
    assert "<user> b c a <end>" in shown
    assert "Dropped, with 26 tokens: data.train: train.jsonl, line 2" in shown


def test_a_row_without_a_hint_is_named(job, capsys):
    tiny.write_rows(job / "train.jsonl", [*ROWS, {"prompt": "a"}])
    assert train.main(["--config", "job.yaml", *SELF]) == 1
    assert "line 23, column 'hint', is None" in capsys.readouterr().err


@pytest.mark.long
def test_a_model_learns_to_answer_as_it_would_with_the_hint(job):
    """It is first taught to answer with vowels after a z, and with consonants otherwise."""
    prompts = [row["prompt"].replace("z", "y") for row in tiny.ROWS]
    taught = [{"prompt": f"{prompt} z", "answer": "a e"} for prompt in prompts]
    taught += [{"prompt": prompt, "answer": "b c" if index % 4 else "a e"} for index, prompt in enumerate(prompts)]
    tiny.write_rows(job / "sft.jsonl", taught)
    sft = "algorithm.name=sft", "data.train=sft.jsonl", "run={dir: taught, steps: 80}"
    assert train.main(["--config", "job.yaml", *sft]) == 0
    tiny.write_rows(job / "train.jsonl", [{"prompt": prompt, "hint": "z"} for prompt in prompts])
    history = tiny.metrics_of(
        40, *SELF, "model.path=taught/hf", "rollout.temperature=1", "optimizer.learning_rate=0.002"
    )
    rewards = [step["reward/mean"] for step in history]
    assert np.mean(rewards[:3]) < 0.5 < 0.8 < np.mean(rewards[-5:])
