import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxrl
from jaxrl import evaluate, train
from tests import tiny

SETS = "data.eval=[mixed.jsonl, {path: eval.jsonl, name: plain, max_rows: 3}]"
SETTINGS = [SETS, "rewards=[coin.py:heads, tests.tiny:length]", "evaluation={samples: 3, max_new_tokens: 5}"]
SETTINGS += ["evaluation.reward=heads"]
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
    assert (len(answers), max(answer["length"] for answer in answers)) == (11 * 4, 5)
    too_long = [{"set": "mixed", "source": "mixed", "row": "last", "sample": sample} for sample in (None, 0, 1, 2)]
    table = pd.DataFrame([*answers, *too_long]).fillna({"score": 0})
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


def test_a_run_stands_for_its_result_and_brings_its_settings(job, tiny_model):
    assert train.main(["--config", "job.yaml", *SETTINGS, "run={steps: 2, save_every: 1, eval_every: 1}"]) == 0
    shutil.move("run", "moved")
    logged = [(answer.pop("step"), answer) for answer in read_answers("moved")]
    by_step = [[answer for at, answer in logged if at == step] for step in range(3)]
    assert by_step[0] != by_step[1] != by_step[2] != by_step[0]
    for arguments, step in (
        (["moved"], 2),
        (["--config", "moved/config.yaml"], 2),
        (["moved/hf"], 2),
        (["moved/checkpoints/1"], 1),
        (["--config", "job.yaml", *SETTINGS, "moved"], 2),
        (["--config", "moved/config.yaml", f"model.path={tiny_model}"], 0),
    ):
        assert evaluate.main([*arguments, "--output=out"]) == 0
        assert read_answers("out") == by_step[step]
    assert evaluate.main(["moved"]) == 0
    assert (read_answers("moved/evaluate/moved"), Path("run").exists()) == (by_step[2], False)


def always(completions):
    return [1.0] * len(completions)


def is_even(id):
    return [float(number % 2 == 0) for number in id]


def penalty(completions):
    return [-1.0] * len(completions)


def first_half(id):
    return [1.0 if number < 3 else None for number in id]


def metrics_of(*arguments):
    assert evaluate.main(["--config", "job.yaml", "data.eval=eval.jsonl", "--output=out", *arguments]) == 0
    return json.loads(Path("out/results.json").read_text())["metrics"]


@pytest.mark.parametrize(
    ("rewards", "accuracy"),
    [
        ("[HERE:always, exact_match]", 0),
        ("[HERE:penalty, {name: exact_match, alias: right}]", 0),
        ("[format, HERE:is_even]", 0.5),
        ("[HERE:first_half]", 0.5),
        ("[HERE:always, HERE:is_even]", None),
        ("[HERE:penalty]", None),
        ("[format]", None),
    ],
)
def test_accuracy_is_that_of_the_reward_that_judges_correctness_if_that_is_known(job, capsys, rewards, accuracy):
    tiny.write_rows(job / "eval.jsonl", [row | {"answer": "no model says this"} for row in tiny.ROWS[:6]])
    metrics = metrics_of(f"rewards={rewards.replace('HERE', __name__)}", "evaluation.samples=2")
    assert (metrics.get("eval/accuracy"), metrics.get("eval/pass@2")) == (accuracy, accuracy)
    assert ("set evaluation.reward" in capsys.readouterr().out) == (accuracy is None)


def test_each_reward_keeps_its_name_and_one_can_be_chosen(capsys):
    rewards = f"rewards=[{__name__}:always, {__name__}:is_even]"
    assert metrics_of(rewards)["eval/reward/is_even"] == 0.5
    assert "always 1.000, is_even 0.500 on 6 prompts" in capsys.readouterr().out
    assert metrics_of(rewards, "evaluation.reward=is_even")["eval/accuracy"] == 0.5
    assert train.main(["--config", "job.yaml", "data.eval=eval.jsonl", rewards, "run.keep_best=eval/accuracy"]) == 1
    assert "Name it in evaluation.reward" in capsys.readouterr().err


@pytest.mark.parametrize(("reward", "mean"), [("always", 0.5), ("penalty", -1)])
def test_prompts_that_are_too_long_count_as_failed(job, reward, mean):
    tiny.write_rows(job / "eval.jsonl", [*tiny.ROWS[:6], *[{"prompt": "a " * 2000}] * 6])
    metrics = metrics_of(f"rewards=[{__name__}:{reward}]", f"evaluation={{samples: 2, reward: {reward}}}")
    assert [metrics[f"eval/{key}"] for key in ("accuracy", "mean@2", "reward", f"reward/{reward}")] == [mean] * 4
    assert (metrics["eval/pass@2"], metrics["eval/dropped"]) == (max(mean, 0), 6)


@pytest.mark.parametrize(
    ("rewards", "deciding"), [("[format, math]", "math"), ("[format, a.py:f]", "f"), ("[a.py:f, a.py:g]", None)]
)
def test_dapo_drops_the_groups_that_tie_in_correctness(rewards, deciding):
    config = jaxrl.load_config("job.yaml", ["algorithm.name=dapo", f"rewards={rewards}"])
    assert config.shaping.dynamic_reward == deciding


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
