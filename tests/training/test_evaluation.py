import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxrl
from jaxrl import evaluate, train
from tests import tiny

SETS = "data.eval=[mixed.jsonl, {path: eval.jsonl, name: plain, max_rows: 3}]"
SETTINGS = [SETS, "rewards=[coin.py:heads, tests.tiny:length]", "evaluation={samples: 3, max_new_tokens: 5}"]
COIN = """
def heads(completion_ids, id):
    return [None if row == 7 else sum(ids) % 2 for ids, row in zip(completion_ids, id)]
"""


@pytest.fixture(autouse=True)
def _sets(job):
    (job / "coin.py").write_text(COIN)
    rows = [row | {"data_source": "odd" if row["id"] % 2 else "even"} for row in tiny.ROWS[6:14]]
    tiny.write_rows(job / "mixed.jsonl", [*rows, {"prompt": "a " * 2000}])


def run_command(*arguments, output="out"):
    assert evaluate.main(["--config", "job.yaml", "--output", output, *SETTINGS, *arguments]) == 0
    return json.loads(Path(output, "results.json").read_text())["metrics"], read_answers(output)


def read_answers(folder):
    return [json.loads(line) for line in Path(folder, "answers.jsonl").read_text().splitlines()]


def test_the_results_follow_from_the_answers_that_are_written(capsys):
    metrics, answers = run_command()
    table = pd.DataFrame(answers)
    groups = {"": table, "mixed/": table[table.set == "mixed"], "plain/": table[table.set == "plain"]}
    groups |= {f"mixed/{source}/": table[table.source == source] for source in ("odd", "even")}
    for name, group in groups.items():
        greedy, samples = group[group["sample"].isna()].score, group.dropna(subset="sample").groupby("row").score
        expected = {"accuracy": greedy, "mean@3": samples.mean(), "pass@1": samples.mean(), "pass@3": samples.max()}
        for key, values in expected.items():
            found = metrics[f"eval/{name}{key}"], metrics[f"eval/{name}{key}_stderr"]
            assert found == pytest.approx((values.mean(), values.sem()))
    assert 0 < metrics["eval/pass@1"] < metrics["eval/pass@2"] < metrics["eval/pass@3"]
    assert [metrics[f"eval/{key}"] for key in ("prompts", "dropped", "unscored", "mixed/odd/unscored")] == [11, 1, 1, 1]
    assert (len(table), table.length.max()) == (11 * 4, 5)
    assert re.search(r"mixed/odd +4 +[\d.]+ \+/- [\d.]+ ", capsys.readouterr().out)


def test_greedy_answers_are_the_likeliest_tokens_and_samples_have_their_own_settings(tiny_model):
    _, answers = run_command("evaluation.temperature=1e-4", "rollout={temperature: 5, first_token_temperature: 9}")
    model, params = jaxrl.load(tiny_model)
    for start in range(0, len(answers), 4):
        ids, drawn = tiny.prompt_ids(answers[start]["prompt"]), []
        while len(drawn) < 5 and not {tiny.EOS, tiny.END} & {*drawn}:
            padded = ids + drawn + [0] * (24 - len(ids + drawn))
            drawn.append(int(np.argmax(np.asarray(jaxrl.forward(model, params, [padded]))[0, len(ids + drawn) - 1])))
        text = " ".join(tiny.WORDS[id_] for id_ in drawn if id_ >= len(tiny.SPECIAL))
        assert {(answer["completion"], answer["length"]) for answer in answers[start : start + 4]} == {
            (text, len(drawn))
        }


def test_a_run_evaluates_as_the_command_does_and_keeps_each_answer_once(job):
    assert evaluate.main(["--config", "job.yaml", *SETTINGS]) == 0
    (of_base,) = job.glob("run/evaluate/*")
    assert train.main(["--config", "job.yaml", *SETTINGS, "run.steps=1"]) == 0
    with (job / "run/answers.jsonl").open("a") as stream:
        stream.write('{"step": 2, "completion": "from a run that was killed"}\n')
    assert train.main(["--config", "job.yaml", *SETTINGS, "run.steps=2"]) == 0
    metrics, trained = run_command("model.path=run")
    assert metrics.items() < tiny.read_metrics()[-1].items()
    logged = [(answer.pop("step"), answer) for answer in read_answers("run")]
    assert [answer for step, answer in logged if step == 2] == trained
    assert [answer for step, answer in logged if step == 0] == read_answers(of_base) != trained
    assert evaluate.main(["--config", "job.yaml", *SETTINGS, "--output=run"]) == 1


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("data.eval=null", "data.eval is missing"),
        ("evaluation.top_p=0.9", "evaluation.top_p cannot apply"),
        ("--output=job.yaml/out", "Cannot write job.yaml/out"),
    ],
)
def test_a_mistake_is_named(capsys, argument, message):
    assert evaluate.main(["--config", "job.yaml", "data.eval=eval.jsonl", argument]) == 1
    assert message in capsys.readouterr().err
