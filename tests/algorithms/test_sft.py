import numpy as np
import pytest

from jaxrl import train
from tests import tiny
from tests.tiny import ASSISTANT, BOS, END, EOS, USER

pytestmark = pytest.mark.usefixtures("job")
A, B, C, D = range(6, 10)
CHAT = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
ONE_TURN, TWO_TURNS = (
    [BOS, USER, A, END, ASSISTANT, B, END],
    [BOS, USER, A, END, ASSISTANT, B, END, USER, C, END, ASSISTANT, D, END],
)


@pytest.mark.parametrize(
    ("row", "settings", "ids", "targets"),
    [
        pytest.param({"prompt": "a", "answer": "b"}, [], ONE_TURN, [5, 6], id="answer"),
        pytest.param({"prompt": "a", "answer": "c", "Completion": "b"}, [], ONE_TURN, [5, 6], id="completion first"),
        pytest.param(
            {"prompt": CHAT[:3], "completion": CHAT[3:]}, [], TWO_TURNS, [11, 12], id="not the prompt's turns"
        ),
        pytest.param({"prompt": CHAT}, [], TWO_TURNS, [5, 6, 11, 12], id="conversation"),
        pytest.param({"prompt": CHAT}, ["algorithm.sft_tokens=all"], TWO_TURNS, range(1, 13), id="all tokens"),
        pytest.param({"prompt": "a b"}, ["algorithm.sft_tokens=all"], [BOS, A, B, EOS], [1, 2, 3], id="bare text"),
        pytest.param({"prompt": "a", "answer": "b"}, ["data.chat_template=false"], [BOS, A, B, EOS], [2, 3], id="raw"),
    ],
)
def test_the_loss_is_the_cross_entropy_of_exactly_the_targets(job, tiny_model, row, settings, ids, targets):
    tiny.write_rows(job / "train.jsonl", [row])
    (step,) = tiny.metrics_of(1, "algorithm.name=sft", *settings)
    want = -tiny.next_token_log_probs(tiny_model, ids)[np.array(targets) - 1].mean()
    assert (step["loss"], step["data/tokens"]) == (pytest.approx(want, rel=1e-5), 4 * len(targets))


def test_a_run_evaluates_exports_and_drops_what_is_too_long(job, capsys):
    tiny.write_rows(job / "train.jsonl", [*tiny.ROWS, {"prompt": "a", "answer": "b " * 40}])
    settings = "algorithm.name=sft", "rewards=[exact_match]", "data={eval: eval.jsonl, max_prompt_tokens: 16}"
    assert train.main(["--config", "job.yaml", *settings, "run.steps=3 epochs"]) == 0
    history, printed = tiny.read_metrics(), capsys.readouterr()
    assert (history[0]["eval/accuracy"], history[-1]["eval/accuracy"]) == (0, 1)
    assert sum(step.get("data/dropped", 0) for step in history) in (2, 3)
    assert history[-1]["eval/loss"] < history[0]["eval/loss"] / 2
    assert "reward/mean" not in history[-1]
    assert "no use for rollout.group_size, rollout.temperature" in printed.err


@pytest.mark.parametrize("row", [{"prompt": CHAT[:2]}, {"prompt": "a", "completion": "b"}])
def test_evaluation_asks_for_the_turn_that_is_learnt(job, row):
    tiny.write_rows(job / "train.jsonl", [row])
    trainer = tiny.make_trainer("algorithm.name=sft", "data.eval=train.jsonl", "rewards=[exact_match]")
    prompts = trainer.job.eval_sets["train"]
    assert (prompts.ids, prompts.rows[0].columns["answer"]) == ([ONE_TURN[:5]], "b")


def test_the_validation_loss_is_a_mean_over_the_targets_of_the_rows_that_have_any(job, tiny_model):
    rows = [{"prompt": "a", "answer": "b"}] * 4 + [{"prompt": CHAT}, {"prompt": "a"}]
    tiny.write_rows(job / "eval.jsonl", rows)
    trainer = tiny.make_trainer("algorithm.name=sft", "data.eval=eval.jsonl")
    losses = -tiny.next_token_log_probs(tiny_model, TWO_TURNS)[[4, 5] * 5 + [10, 11]]
    want = {"eval/loss": losses.mean(), "eval/loss_rows": 5, "eval/loss_left_out": 1}
    assert trainer.validate(trainer.job) == pytest.approx(want, rel=1e-5)


def test_a_row_without_a_target_is_named(job, capsys):
    tiny.write_rows(job / "train.jsonl", [*tiny.ROWS, {"prompt": "a"}])
    assert train.main(["--config", "job.yaml", "algorithm.name=sft"]) == 1
    assert "line 23, column 'answer', is None" in capsys.readouterr().err


@pytest.mark.parametrize("content", ["m.content if loop.revindex < 3 else 'z'", "m.content.replace('d', '')"])
def test_a_template_that_rewrites_turns_or_drops_part_of_one_is_refused(job, capsys, content):
    forgetful = tiny.TEMPLATE.replace("m.content", content)
    tiny.write_rows(job / "train.jsonl", [{"prompt": CHAT}])
    model = tiny.write_model(job / "model", forgetful)
    assert train.main(["--config", "job.yaml", "algorithm.name=sft", f"model.path={model}"]) == 1
    assert "rewrites earlier turns" in capsys.readouterr().err
