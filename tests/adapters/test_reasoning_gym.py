"""reasoning-gym's tasks as data, and its scorers as a reward, against the package itself."""

import ast
import dataclasses
import importlib.util
import json
import re
import sys

import pytest

from jaxrl.config.loading import load_config
from jaxrl.data.config import DataConfig
from jaxrl.data.datasets import DataSets
from jaxrl.data.readers.reasoning_gym import ITEM_COLUMN, _generated
from jaxrl.data.readers.reasoning_gym_items import generate
from jaxrl.data.rows import Row
from jaxrl.errors import ConfigError, DataError
from tests.rewards.scoring import make_reward_manager, rows_with, scores_of

parity = pytest.mark.parity


def sets_of(task, rows=4, **source):
    source |= {"path": f"reasoning_gym:{task}", "max_rows": rows}
    return DataSets(DataConfig(train=source, eval=source), seed=0)


def row_of(task, **options):
    ((question, answer, item),) = generate(task, options, "train", 1)
    return Row(question, {"answer": answer, ITEM_COLUMN: item}, task)


def entry_of(row):
    return ast.literal_eval(row.columns[ITEM_COLUMN])[2]


def package_score(row, answer):
    import reasoning_gym

    return reasoning_gym.get_score_answer_fn(row.place)(answer, entry_of(row))


@pytest.fixture(scope="module")
def grade():
    manager = make_reward_manager({"name": "reasoning_gym", "concurrency": 1, "timeout": 1})
    return lambda row, *answers: scores_of(manager, [row] * len(answers), answers).total.tolist()


def test_a_missing_package_is_named_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    assert importlib.util.find_spec("reasoning_gym") is None
    with pytest.raises(ConfigError, match=r"data.train: reasoning_gym:gcd needs .* 'jaxrl\[reasoning-gym\]'"):
        _ = sets_of("gcd").train
    with pytest.raises(ConfigError, match=r"rewards.0 \(reasoning_gym\) needs .* 'jaxrl\[reasoning-gym\]'"):
        make_reward_manager("reasoning_gym")


def test_options_apply_to_no_other_source_and_are_not_stored_for_one(job):
    config = load_config("job.yaml", ["data.train={path: train.jsonl}"])
    assert "options" not in config.by_key()["data.train"]
    with pytest.raises(ConfigError, match=r"data.train.options cannot apply"):
        _ = DataSets(DataConfig(train={"path": "train.jsonl", "options": {"a": 1}}), 0).train


@parity
def test_no_test_question_is_trained_on_even_where_the_task_has_few():
    sets = sets_of("chain_sum", 200, options={"max_terms": 2, "max_digits": 1})
    train, test = ({row.prompt for row in rows} for rows in (sets.train, sets.eval["chain_sum"]))
    assert len(sets.train) == len(sets.eval["chain_sum"]) == 200
    assert len(train) > 80 and len(test) > 20 and not train & test
    for row in sets.train:
        first, sign, second = re.search(r"(\d) ([+-]) (\d) =", row.prompt).groups()
        assert int(row.columns["answer"]) == int(first) + int(sign + second)


@parity
def test_a_task_that_iterates_over_sets_gives_the_same_rows_in_any_process(monkeypatch):
    prompts = []
    for hash_seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        _generated.cache_clear()
        prompts.append([row.prompt for row in sets_of("ransom_note").train])
    assert prompts[0] == prompts[1]


@parity
def test_faults_in_a_source_say_what_to_change():
    with pytest.raises(DataError, match=r"data.train: reasoning_gym:chain_sun cannot .* Did you mean chain_sum\?"):
        _ = sets_of("chain_sun").train
    with pytest.raises(DataError, match=r"data.train.options.seed cannot apply"):
        _ = sets_of("chain_sum", options={"seed": 1}).train
    with pytest.raises(SystemExit, match=r"no option max_term. Did you mean max_terms\?"):
        generate("chain_sum", {"max_term": 2}, "train", 1)
    with pytest.raises(DataError, match=r"line 1 is no item of reasoning-gym"):
        make_reward_manager("reasoning_gym").check(rows_with("4"))


@parity
@pytest.mark.parametrize(
    "task", ["gcd", "arc_agi", "countdown", "puzzle24", "n_queens", "simple_integration", "intermediate_integration"]
)
def test_the_reference_is_paid_and_nonsense_is_not(task, grade):
    row = row_of(task)
    answer = row.columns["answer"]
    assert grade(row, answer, f"<think>Hm.</think>\n{answer}\n", f"<think>{answer}", "987654", "") == [1, 1, 0, 0, 0]


@parity
def test_wrong_answers_that_the_package_pays_get_nothing(grade):
    halting = row_of("game_of_life_halting")
    integral = row_of("simple_integration")
    metadata = entry_of(integral)["metadata"]
    countdown = row_of("countdown")
    numbers = entry_of(countdown)["metadata"]["numbers"]
    target = entry_of(countdown)["metadata"]["target"]
    cases = [
        (halting, "banana"),
        (row_of("puzzle24"), "6 * 4 * 1 * 1"),
        (integral, f"Integral({metadata['integrand']}, {metadata['variable']})"),
        (countdown, f"len('{'x' * target}') # {numbers}"),
    ]
    for row, answer in cases:
        assert package_score(row, answer) == 1, row.place
        assert grade(row, answer, row.columns["answer"]) == [0, 1], row.place


@parity
def test_partial_credit_is_the_packages_own_but_code_cannot_read_the_reference(grade):
    manager = make_reward_manager({"name": "reasoning_gym", "partial_credit": True, "answer_form": "tags"})
    gcd = row_of("gcd")
    guesses = f"1 or {gcd.columns['answer']}"
    matrix = row_of("binary_matrix")
    peek = "[line.split() for line in oracle_answer.splitlines()]"
    as_lists = json.dumps([line.split() for line in matrix.columns["answer"].splitlines()])
    texts = [f"So <answer>{answer}</answer>" for answer in (guesses, as_lists, peek)]
    assert 0 < package_score(gcd, guesses) < 1 and package_score(matrix, peek) > 0
    expected = [package_score(gcd, guesses), package_score(matrix, as_lists), 0]
    assert scores_of(manager, [gcd, matrix, matrix], texts).total.tolist() == expected
    assert grade(gcd, guesses) == [0]


@parity
def test_a_scorer_runs_in_the_sandbox(grade, tmp_path):
    # This scorer executes the row's own answer, which no screen looks at.
    row = row_of("number_sorting")
    answer = row.columns["answer"]

    def executing(code):
        item = "number_sorting", {}, entry_of(row) | {"answer": f"[{code}, {answer}][1]"}
        return dataclasses.replace(row, columns={ITEM_COLUMN: repr(item)})

    assert grade(executing("open('inside', 'w')"), answer) == [1]
    writing = executing(f"open({str(tmp_path / 'outside')!r}, 'w')")
    assert grade(writing, answer) == [0]
    assert not (tmp_path / "outside").exists()
    assert package_score(writing, answer) == 1


@parity
def test_an_answer_that_never_finishes_costs_only_itself(grade):
    row = row_of("countdown")
    assert grade(row, "9**9**9**9", row.columns["answer"]) == [0, 1]
