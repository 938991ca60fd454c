"""A run that is resumed with other code, another evaluation or other rows never keeps quiet about it."""

import datetime
import json
import shutil
import sys
import types
import zlib
from pathlib import Path

import numpy as np
import pytest

import jaxrl
from jaxrl import evaluate
from jaxrl.checkpoint.code_fingerprints import fingerprint_code
from jaxrl.data.datasets import DataSets
from jaxrl.workers.fingerprints import fingerprint_rows
from tests import tiny
from tests.checkpoint.test_checkpoints import STORED, kept, main

pytestmark = pytest.mark.usefixtures("job")
GRADED = "data.eval=eval.jsonl", "rewards=[mine.py:grade]", "run={eval_every: 1, save_every: 1}"
BEST = "run.keep_best=eval/accuracy"


def write_grades(*grades, comment=""):
    Path("mine.py").write_text(
        f"GRADES = {list(grades)}  # {comment}\n"
        "def grade(completions, trainer_state):\n"
        "    return [GRADES[trainer_state.global_step]] * len(completions)\n"
    )
    shutil.rmtree("__pycache__", ignore_errors=True)


def first_id(completion_ids):
    return [ids[0] for ids in completion_ids]


def marked(key, run="run"):
    lines = [json.loads(line) for file in Path(run).glob("changes.jsonl") for line in file.read_text().splitlines()]
    return [line["step"] for line in lines if line["changed"] == key]


def answers(run="run"):
    return [json.loads(line) for line in Path(run, "answers.jsonl").read_text().splitlines()]


def test_a_changed_reward_goes_on_but_says_so_and_the_best_is_chosen_again(capsys):
    write_grades(0, 0.9, 0.1, 0.5, 0.2)
    assert main(*GRADED, BEST) == 0
    write_grades(0, 0.9, 0.1, 0.5, 0.2, comment="only a comment")
    assert main(*GRADED, BEST) == 0
    assert ("has changed" in capsys.readouterr().err, Path("run/checkpoints/best").resolve().name) == (False, "1")

    write_grades(0, 0.1, 0.4, 0.3, 0.2)
    assert main(*GRADED, BEST, "run={steps: 4, keep_checkpoints: 1}") == 0
    printed = capsys.readouterr()
    assert "the reward grade has changed since step 3" in printed.err
    assert "Accuracy is 0.200. Before step 3, it was measured another way." in printed.out
    assert (kept(), Path("run/checkpoints/best").resolve().name) == (["2", "4", "best"], "2")
    assert [line["eval/accuracy"] for line in tiny.read_metrics()] == pytest.approx([0, 0.9, 0.1, 0.3, 0.2])
    assert marked("reward") == marked("evaluation") == [3]
    assert '"changes":[["reward and evaluation changed",3]]' in Path("run/report.html").read_text()

    assert main(*GRADED, BEST, "run.steps=4") == 0
    assert "has changed" not in capsys.readouterr().err


def test_a_finished_run_and_its_best_are_scored_on_the_new_set_as_the_command_scores_them(job, capsys):
    settings = "data.eval=eval.jsonl", f"rewards=[{__name__}:first_id]", "run.keep_best=-eval/reward"
    settings += ("run={eval_every: 1, save_every: 1}",)
    assert main(*settings) == 0
    tiny.write_rows(job / "eval.jsonl", tiny.ROWS[6:20])
    assert main(*settings) == 0
    assert (marked("evaluation"), marked("reward")) == ([3], [])
    assert [answer["prompt"] for answer in answers() if answer["step"] == 3] == [
        row["prompt"] for row in tiny.ROWS[6:20]
    ]
    scores = {}
    for step in ("1", "2", "3"):
        assert evaluate.main([f"run/checkpoints/{step}", "--output=out"]) == 0
        scores[step] = json.loads(Path("out/results.json").read_text())["metrics"]
        assert json.loads(Path(f"run/checkpoints/{step}/contents.json").read_text())["metrics"] == scores[step]
    assert len({metrics["eval/reward"] for metrics in scores.values()}) > 1
    assert scores["3"].items() < tiny.read_metrics()[-1].items()
    assert Path("run/checkpoints/best").resolve().name == min("321", key=lambda step: scores[step]["eval/reward"])


def test_a_changed_dict_that_a_notebooks_reward_reads_is_remarked_on(caplog):
    points, calls = {"a": 1.0}, []

    def reward(completions):
        calls.append(completions)
        return [sum(points.get(word, 0) for word in text.split()) for text in completions]

    for steps, letter, changes in ((1, "a", []), (2, "a", []), (3, "e", [2])):
        points[letter] = 1.0
        jaxrl.run_training(jaxrl.load_config("job.yaml", [f"run.steps={steps}"], rewards=reward))
        assert marked("reward") == changes
    assert caplog.text.count("the reward reward has changed") == 1


CELL = """
import functools, re
import numpy as np
import helpers
PATTERN, TABLE, WORDS, CACHE, COUNT = re.compile("a+"), np.arange(3), {"x", "y"}, {}, 0
@functools.cache
def weight(text):
    return 2
class Judge:
    limits = {"low": [1]}
    def __init__(self):
        self.bonus, self.seen = 3, {}
    def __call__(self, text):
        self.seen[text] = True
        return self.bonus + self.limits["low"][0]
JUDGE = Judge()
def reward(text, scale=4):
    global COUNT
    COUNT += 1
    CACHE[text] = [weight(text), JUDGE(text), helpers.norm(text), PATTERN.match(text), TABLE[0], text in WORDS]
    return scale
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("a+", "b+"),
        ("arange(3)", "arange(4)"),
        ('"y"', '"z"'),
        ("return 2", "return 5"),
        ("[1]}", "[7]}"),
        ("= 3, {}", "= 6, {}"),
        ("scale=4", "scale=8"),
        ("lower", "upper"),
    ],
)
def test_a_fingerprint_follows_what_code_reads_but_not_what_it_alters(job, monkeypatch, old, new):
    def defined(old="", new=""):
        for name, text in (("helpers", "def norm(text):\n    return text.lower()\n"), ("cell", CELL)):
            module = types.ModuleType(name)
            module.__file__ = str(job / f"{name}.py")
            monkeypatch.setitem(sys.modules, name, module)
            exec(text.replace(old, new), vars(module))
        return module.reward

    used = defined()
    used("some text")
    assert fingerprint_code(used) == fingerprint_code(defined()) != fingerprint_code(defined(old, new))


@pytest.mark.parametrize(
    "value",
    [
        np.int64,
        lambda number: np.array([1.0, number]),
        lambda number: datetime.date(2024, 1, number),
        lambda number: {number, 9},
    ],
)
def test_changed_objects_in_rows_from_python_are_refused(value):
    def trainer(last):
        rows = [row | {"target": value(last if row is tiny.ROWS[-1] else 1)} for row in tiny.ROWS]
        return jaxrl.Trainer("job.yaml", data=rows, run={"save_every": 1})

    trainer(1).train(1)
    assert trainer(1).steps_done == 1
    with pytest.raises(jaxrl.JaxrlError, match=r"other files: data\.train"):
        trainer(2)


def test_a_rows_fingerprint_is_the_one_that_stored_runs_have():
    given = [row | {f"rare {row['id'] % 5}": [b"x", {"é": 1.5}]} for row in tiny.ROWS]
    rows = DataSets(jaxrl.load_config("job.yaml", data=given).data, 0).train
    texts = [json.dumps([row.prompt, sorted(row.columns.items())], default=zlib.crc32) for row in rows]
    assert fingerprint_rows(rows) == f"22 rows with checksum {zlib.crc32(''.join(texts).encode()):08x}"


def test_a_run_keeps_the_date_that_it_began_with(job):
    template = "{% if strftime_now('%Y') == '2001' %}y y {% endif %}" + tiny.TEMPLATE
    model = f"model.path={tiny.write_model(job / 'dated', template)}"
    assert main(model, "data.date=2001-02-03", "run.steps=1") == main(model) == 0
    assert main(model, "data.date=2001-02-03", "run.dir=unbroken") == main(model, "run.dir=today") == 0
    resumed, unbroken, today = (tiny.read_metrics(run, timings=False) for run in ("run", "unbroken", "today"))
    assert resumed == unbroken != today
    assert jaxrl.load_config("today/config.yaml").data.date.year > 2001


def test_a_run_of_format_1_keeps_its_split_and_the_reward_that_it_went_by(job, monkeypatch, capsys):
    """The figures are what the jaxrl that wrote this run went on to log."""
    monkeypatch.chdir(shutil.copytree(STORED, job / "stored", symlinks=True))
    held, before = [answer["prompt"] for answer in answers("divided")[:2]], tiny.read_metrics("divided")
    for steps in (2, 3):
        assert main("--config", "divided.yaml", f"run.steps={steps}") == 0
    logged = tiny.read_metrics("divided")
    assert logged[:2] == before and "changed" not in capsys.readouterr().err
    assert [logged[2][key] for key in ("reward/mean", "grad_norm")] == pytest.approx([1.75, 0.4655849], rel=1e-4)
    assert [answer["prompt"] for answer in answers("divided")] == held * 4
    assert evaluate.main(["--config", "divided.yaml", "divided", "run={dir: other, seed: 0}", "--output=out"]) == 0
    assert [answer["prompt"] for answer in answers("out")] == held
