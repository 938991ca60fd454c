"""Settings mean what was typed, or are refused with the cause."""

import json
import re
import shutil

import pytest
import yaml

from jaxrl import report
from jaxrl.checkpoint.state import read_config
from jaxrl.config.loading import dump_config, load_config
from jaxrl.errors import ConfigError
from tests.tiny import ROOT

STORED_RUN = ROOT / "tests/stored/format_1/run"


def overridden(*overrides):
    return load_config(None, ["model.path=m", *overrides])


def loaded(folder, text):
    (folder / "job.yaml").write_text(f"model: {{path: m}}\n{text}")
    return load_config(folder / "job.yaml")


def alias_bomb(levels=9):
    lines = [f"    a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]" for level in range(1, levels)]
    return "\n".join(["environment:\n  name: vault\n  options:\n    a0: &a0 [x, x, x]", *lines])


@pytest.mark.parametrize(
    "text",
    [
        "End with #### and the number",
        "#1 rule",
        "1.10",
        "010",
        "1:30",
        "1e3",
        "no",
        "2024-01-31",
        "Answer: yes or no",
        "[A-D]",
        "{a}",
        "- first\n- second",
        "*Be* brief, & !kind",
        '"Yes" or "no"',
        "Ends in a space ",
        r"Use \boxed{} and \text{}",
    ],
)
def test_a_text_key_takes_an_override_as_typed(text):
    config = overridden(
        f"data.system_prompt={text}",
        f"run.dir={text}",
        "data.train=[a.csv]",
        f"data.train.0.input_template={{prompt}}{text}",
        "rewards=[regex]",
        f"rewards.0.pattern={text}",
    )
    assert (config.data.system_prompt, config.run.dir, config.rewards[0].pattern) == (text, text, text)
    assert config.data.train[0].input_template == "{prompt}" + text


def test_an_override_may_still_be_quoted_null_or_a_list():
    assert overridden("data.system_prompt='It''s # 1'").data.system_prompt == "It's # 1"
    assert overridden(r'data.system_prompt="a\nb\tc"').data.system_prompt == "a\nb\tc"
    assert overridden("data.system_prompt=a", "data.system_prompt=null").data.system_prompt is None
    assert overridden("rollout.stop_strings=###").rollout.stop_strings == ("###",)
    assert overridden("rollout.stop_strings=[1.10, no]").rollout.stop_strings == ("1.10", "no")
    assert overridden("data.train=1.10").data.train == "1.10"
    assert overridden("data.train={path: a/b, subset: 1.10}").data.train.subset == "1.10"
    assert overridden("run.dir = here").run.dir == "here"


def test_a_free_option_is_yaml_but_is_not_cut_at_a_hash():
    options = "environment.options.motto=We are #1", "environment.options.size=3", "environment.options.at=1:30"
    assert overridden("environment.name=vault", *options).environment.options == {
        "motto": "We are #1",
        "size": 3,
        "at": "1:30",
    }


@pytest.mark.parametrize("text", ["1.10", "010", "1:30", "1_000", "0x10", "1e3", "off", "2024-01-31"])
def test_a_text_key_in_a_file_takes_its_text_as_typed(tmp_path, text):
    assert loaded(tmp_path, f"run:\n  dir: {text}  # A comment.").run.dir == text
    assert loaded(tmp_path, f"run:\n  <<: [{{dir: {text} }}]").run.dir == text


def test_numbers_are_decimal(tmp_path):
    config = loaded(tmp_path, "run: {steps: 010, seed: 08}\noptimizer: {weight_decay: 010}")
    assert (config.run.steps, config.run.seed, config.optimizer.weight_decay) == (10, 8, 10)
    assert overridden("run.steps=010").run.steps == 10
    with pytest.raises(ConfigError, match=r"run\.steps is '1:30'"):
        loaded(tmp_path, "run:\n  steps: 1:30")


@pytest.mark.parametrize(
    "command", [r"\boxed", r"\frac", r"\text", r"\times", r"\right", r"\neq", r"\alpha", r"\epsilon", r"\vec", r"\Pi"]
)
def test_latex_in_double_quotes_is_refused_with_the_cause(tmp_path, command):
    template = f"{{prompt}} Use {command}{{}}"
    cause = re.escape(f"data.input_template has {command}, whose {command[:2]} is read as") + ".*single quotes"
    with pytest.raises(ConfigError, match=f"line 3: {cause}"):
        loaded(tmp_path, f'data:\n  input_template: "{template}"')
    with pytest.raises(ConfigError, match=cause):
        overridden(f'data.input_template="{template}"')
    for right in (f"'{template}'", json.dumps(template)):
        assert loaded(tmp_path, f"data:\n  input_template: {right}").data.input_template == template


def test_an_unknown_escape_is_refused_with_the_way_out(tmp_path):
    with pytest.raises(ConfigError, match=r"line 2.*single quotes"):
        loaded(tmp_path, r'data: {system_prompt: "Use \sqrt{}"}')


@pytest.mark.parametrize("text", ["Use \boxed{}", "Use \frac{}{}", "Use \text{}", "Use \alpha"])
def test_latex_in_a_plain_python_string_is_refused(text):
    with pytest.raises(ConfigError, match=r"data\.system_prompt has .*raw string"):
        load_config(model="m", data={"system_prompt": text})


def test_tabs_and_line_breaks_in_double_quotes_are_meant(tmp_path):
    text = "Question:\tone\nthen\nnext\r\nend\n\textra"
    assert loaded(tmp_path, f"data: {{system_prompt: {json.dumps(text)}}}").data.system_prompt == text


def test_prose_that_a_comment_would_cut_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"line 3: data\.system_prompt would end at the #"):
        loaded(tmp_path, "data:\n  system_prompt: End with #### and the number")
    assert loaded(tmp_path, "data:\n  system_prompt: Be brief. # For speed.").data.system_prompt == "Be brief."


def test_a_stored_config_keeps_its_meaning(tmp_path):
    """Earlier releases wrote it with PyYAML's own dumper."""
    run = shutil.copytree(STORED_RUN, tmp_path / "run")
    tree = yaml.safe_load((run / "config.yaml").read_text())
    tree["data"] |= {"system_prompt": "Use \boxed{}", "chat_template_kwargs": {"a": "08", "b": "010", "c": 8}}
    (run / "config.yaml").write_text(yaml.safe_dump(tree))
    config = read_config(run)
    assert config.data.model_dump(mode="json").items() >= tree["data"].items()
    # Only the run itself goes on with its old split.
    assert load_config(run / "config.yaml", ["data.holdout_seed=null"]) == config
    (tmp_path / "copy.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "copy.yaml") == config


def test_aliases_work_within_a_limit(tmp_path):
    config = loaded(tmp_path, "run: {steps: &n 010, dir: *n}\ndata: {train: &a {path: a}, eval: {<<: *a, name: b}}")
    assert (config.run.steps, config.run.dir, config.data.eval.path) == (10, "010", "a")
    with pytest.raises(ConfigError, match="aliases that repeat more than the limit"):
        loaded(tmp_path, alias_bomb(levels=7))
    with pytest.raises(ConfigError, match="alias within its own anchor"):
        loaded(tmp_path, "run: &a {dir: *a}")


def test_a_report_does_not_expand_aliases(tmp_path, capsys):
    run = shutil.copytree(STORED_RUN, tmp_path / "run")
    (run / "config.yaml").write_text(alias_bomb(levels=5))
    assert report.main([str(run)]) == 1
    assert "has YAML aliases" in capsys.readouterr().err
