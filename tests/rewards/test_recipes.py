import re

import numpy as np
import pytest

from jaxrl.config.loading import dump_config, load_config
from jaxrl.data.rows import Row
from jaxrl.errors import ConfigError, DataError
from jaxrl.rewards.config import RewardConfig
from jaxrl.rewards.scores import correctness_scores
from tests import tiny
from tests.rewards.scoring import make_reward_manager, scores_of

RECIPES = {"sums": {"math": 0.9, "format": 0.1}, "chat": {"seen": 2}}
REWARDS = "math", "format", {"name": "tests.rewards.test_recipes:seen", "weight": 0.5}


def seen(completions, log_extra):
    log_extra("seen", completions)
    return [len(text) for text in completions]


def row(label, answer=None):
    return Row("p", {"answer": answer, "task": label}, "line 1", source="all")


def test_a_label_picks_the_rewards_and_their_weights():
    reward_manager = make_reward_manager(
        *REWARDS, scoring={"recipes": RECIPES, "label_column": "task", "bias": 0.5, "scale": 2}
    )
    rows = [row("chat"), row("sums", 4), row("chat"), row("sums", 5)]
    reward_manager.check(rows)
    scores = scores_of(reward_manager, rows, ["abc", r"\boxed{4}", "a", r"<think></think>\boxed{4}"])
    np.testing.assert_allclose(scores.total, (np.array([3, 0.9, 1, 0.1]) - 0.5) * 2)
    np.testing.assert_array_equal(scores.parts["format"], [np.nan, 0, np.nan, 1])
    rewards = [RewardConfig.model_validate(reward) for reward in REWARDS]
    assert correctness_scores(scores, rewards[::-1], None)[0].tolist() == [3, 1, 1, 0]
    assert correctness_scores(scores, rewards, "format")[0].tolist() == [3, 0, 1, 1]
    assert scores.extras == {"seen": ["abc", "a"]}


def test_dense_scores_follow_the_recipe_and_the_scale():
    dense = {"name": "tests.tiny:running_count_of_even_ids", "alias": "even"}
    scoring = {"recipes": {"a": {"even": 3}, "b": {"exact_match": 1}}, "label_column": "task", "bias": 1, "scale": 2}
    reward_manager = make_reward_manager("exact_match", dense, scoring=scoring, dense_limit=3)
    scores = scores_of(reward_manager, [row("b", "x"), row("a")], ["y", "y"], [[2, 2], [2, 3, 4]])
    assert scores.dense.tolist() == [[0, 0, -2, 0], [0, 6, 6, 10]]


@pytest.mark.parametrize(
    ("scoring", "label", "message"),
    [
        (
            {"label_column": "task"},
            "sum",
            "line 1 has the label 'sum' (task), which is not in scoring.recipes. Did you",
        ),
        ({"label_column": "task"}, None, "nothing in the column 'task'"),
        ({}, "sums", "has the label 'all'"),
    ],
)
def test_a_row_without_a_recipe_is_refused(scoring, label, message):
    with pytest.raises(DataError, match=re.escape(message)):
        make_reward_manager(*REWARDS, scoring=scoring | {"recipes": RECIPES}).check([row(label, 1)])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("scoring.recipes={a: {maths: 1}}", "scoring.recipes.a.maths is not among the rewards. Did you mean math?"),
        ("scoring.recipes={a: {math: 1}}", "rewards.1 (format) is in none of scoring.recipes"),
        ("scoring.label_column=task", "scoring.label_column cannot apply"),
        ("rewards.1.lenient=true", "rewards.1.lenient cannot apply: format takes only weight, alias, answer_form."),
        ("rewards.1.alias=math", "reward/math is taken. Set rewards.1.alias."),
        ("rewards=[reward_model]", "rewards.0.path is missing"),
        ("rewards=[{name: judge, prompt: p, url: 'http://localhost'}]", "rewards.0.model is missing"),
        ("rewards=[{name: judge, prompt: p, path: x, timeout: 1}]", "timeout cannot apply: judge without a url"),
        ("rewards=[{name: remote, url: 'localhost:80'}]", "rewards.0.url should be an HTTP address"),
        ("teacher={path: x, url: 'http://localhost'}", "teacher.path and teacher.url are both set"),
    ],
)
def test_a_bad_setting_is_named_with_the_way_out(setting, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load_config(None, ["model.path=x", "rewards=[math, format]", setting])


def test_a_saved_config_has_only_each_rewards_own_keys_and_loads_as_itself(tmp_path):
    config = load_config(
        model={"path": "x"}, rewards=[{"name": "math", "lenient": True}, *REWARDS[1:]], scoring={"recipes": RECIPES}
    )
    (tmp_path / "config.yaml").write_text(text := dump_config(config))
    assert "allow_execution" not in text
    assert load_config(tmp_path / "config.yaml") == config


def test_dapo_learns_from_every_source_of_a_mixed_run_and_logs_each_part(job):
    tiny.write_rows(job / "train.jsonl", [row | {"data_source": "ab"[row["id"] % 2]} for row in tiny.ROWS])
    rewards = "rewards=[tests.tiny:nothing, tests.tiny:share_of_vowels, tests.tiny:length]"
    recipes = "scoring.recipes={a: {nothing: 1, length: 1}, b: {share_of_vowels: 1}}"
    dapo = "algorithm.name=dapo", "shaping.dynamic_reward=nothing"
    train_batch = tiny.make_trainer(*dapo, rewards, recipes, "trajectories.save=16").step()
    # That reward always ties, so only groups of the other recipe are kept.
    assert train_batch.metrics["dynamic/filled"] == 1
    assert all(record["reward"] == record["rewards"]["share_of_vowels"] for record in train_batch.trajectories)
    assert min(train_batch.metrics["reward/length"], train_batch.metrics["reward/share_of_vowels"]) > 0
