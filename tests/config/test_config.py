import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.config.checks import check_for_training
from jaxrl.config.key_types import types_of
from jaxrl.config.loading import dump_config, load_config
from jaxrl.config.peer_keys import peer_keys
from jaxrl.config.sections import Config
from jaxrl.errors import ConfigError
from jaxrl.memgen.stages import stages_of
from tests.tiny import ROOT

COMPLETE = """\
model:     {path: some/model, dtype: float32}
data:      {train: train.jsonl, eval: test.jsonl}
rewards:   [{name: exact_match}, {name: "my_rewards.py:brevity", weight: 0.1}]
rollout:   {prompts: 4, group_size: 8, max_new_tokens: 16, temperature: 1.0}
algorithm: {name: grpo, kl_coef: 0.04}
optimizer: {learning_rate: 1e-6}
lora:      {rank: 0}
mesh:      {data: 1, fsdp: -1, tensor: 1, expert: 1}
run:       {dir: runs/demo, steps: 100, seed: 0, save_every: 20, eval_every: 20}
"""


def load(folder, content=COMPLETE, *overrides):
    (folder / "job.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(folder / "job.yaml", overrides)


def test_overrides_are_yaml_and_reach_into_lists(tmp_path):
    overrides = "optimizer.eps=1e-6", "rewards.1.weight=2", "data.eval=null", "run={steps: 1e3}", "run.dir=2024"
    config = load(tmp_path, COMPLETE, *overrides, "optimizer.betas=[0.8, 0.9]")
    assert (config.optimizer.learning_rate, config.optimizer.eps, config.optimizer.betas) == (1e-6, 1e-6, (0.8, 0.9))
    assert (config.rewards[1].weight, config.data.eval) == (2, None)
    assert (config.run.steps, config.run.save_every, config.run.dir) == (1000, 20, "2024")


def test_one_reward_needs_no_brackets(tmp_path):
    listed = load(tmp_path, COMPLETE, "rewards=[math]", "rewards.0.weight=2")
    assert load(tmp_path, COMPLETE, "rewards=math", "rewards.0.weight=2") == listed
    assert load(tmp_path, COMPLETE, "rewards={name: math, weight: 2}") == listed


def test_every_key_that_is_offered_for_another_librarys_exists():
    offered = {key.partition(":")[0].replace(".N.", ".0.") for entry in peer_keys().values() for key in entry.ours}
    assert len(offered) > 90
    assert [key for key in offered if not types_of(key.split("."))] == []


@pytest.mark.parametrize("rewards", ["", "rewards: [exact_match]", "rewards: exact_match"])
def test_overrides_reach_the_default_reward_and_a_bare_name(tmp_path, rewards):
    (reward,) = load(tmp_path, rewards, "model.path=x", "rewards.0.weight=2").rewards
    assert (reward.name, reward.weight) == ("exact_match", 2)


@pytest.mark.parametrize(
    "content",
    ["\ufeff" + COMPLETE, COMPLETE.replace("\n", "\r\n"), COMPLETE.encode("utf-16"), f"---\n{COMPLETE}update:\n"],
)
def test_files_as_people_save_them_give_the_same_config(tmp_path, content):
    assert load(tmp_path, content) == load(tmp_path)


@given(st.text(min_size=1) | st.sampled_from(["1e3", "no", "010", "null"]), st.floats(0, 1e9))
def test_a_dumped_config_loads_as_itself(tmp_path_factory, text, number):
    config = Config(model={"path": text}, optimizer={"learning_rate": number})
    assert load(tmp_path_factory.mktemp("config"), dump_config(config)) == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "optimizer.lerning_rate=1",
            "optimizer.lerning_rate is not a config key. Did you mean optimizer.learning_rate?",
        ),
        ("num_generations=4", "not a config key. TRL has num_generations. Did you mean rollout.group_size?"),
        ("learning_rate=1", "Did you mean optimizer.learning_rate?"),
        ("epsilon_high=1", "Did you mean algorithm.clip_high?"),
        ("algorithm.beta=1", "Did you mean algorithm.kl_coef?"),
        ("optimizer.epsilon=1", "Did you mean optimizer.eps?"),
        ("use_vllm=true", "jaxrl has no such setting. There is no separate inference engine."),
        ("actor_rollout_ref.rollout.n=4", "verl has actor_rollout_ref.rollout.n. Did you mean rollout.group_size?"),
        ("+actor_rollout_ref.rollout.top_p=1", "Did you mean rollout.top_p?"),
        ("data.train_files=a.parquet", "Did you mean data.train?"),
        ("algorithm.filter_groups.enable=true", "Did you mean shaping.dynamic_rounds?"),
        ("optimiser.eps=1", "Did you mean optimizer?"),
        ("run.temperature=1", "Did you mean rollout.temperature?"),
        ("seed=1", "Did you mean run.seed?"),
        ("rewards.0.wieght=1", "Did you mean rewards.0.weight?"),
        ("run.zzz=1", "Choose from: dir, steps"),
        ("run.steps=many", "run.steps is 'many'; it should be a whole number of steps"),
        ("run.steps=yes", "run.steps is True; it should be a number"),
        ("rollout.top_p=0", "rollout.top_p is 0; it should be greater than 0"),
        ("optimizer.learning_rate=.nan", "finite"),
        ("model.dtype=float16", "'float32' or 'bfloat16'"),
        ("algorithm.name=magic", "algorithm.name is 'magic'"),
        ("lora.rank=-1", "lora.rank is -1"),
        ("mesh.data=0", "mesh.data is 0"),
        ("rewards=[]", "rewards is []"),
        ("rewards=[exact_match, exact_match]", "reward/exact_match is taken"),
        ("rewards.2.weight=1", "a list of 2"),
        ("run.steps.x=1", "plain value"),
        ("run.steps", "section.key=value"),
        ("run.steps=[", "The value of run.steps"),
        ("evaluation.reward=brevty", "Did you mean brevity?"),
    ],
)
def test_a_bad_setting_is_named_with_the_way_out(tmp_path, override, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        check_for_training(load(tmp_path, COMPLETE, override))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("run:\n  steps: 1\n  steps: 2\n", "line 3.*steps is given twice"),
        ("run:\n\tsteps: 1\n", "line 2"),
        ("model: !!python/object/apply:os.getcwd []", "line 1"),
        (b"model: {path: caf\xe9}", "UTF-8"),
        ("just words", "should hold sections"),
        ("", "model.path is missing"),
        ("model: {pth: x}", "Did you mean model.path"),
        pytest.param("run: " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * 2**21, "larger than the limit", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, content)


# On the Hub, or written by `examples.colours`.
ELSEWHERE = "openai/gsm8k", "hiyouga/geometry3k", "google-research-datasets/mbpp", "runs/colours-task/"
ELSEWHERE += "reasoning_gym:", "problems:"


@pytest.mark.parametrize("file", sorted(ROOT.glob("configs/*.yaml")), ids=lambda file: file.name)
def test_shipped_configs_are_valid_and_find_their_data_from_any_folder(file, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert load_config(file.stem) == load_config(file), "so that either form resumes the other's run"
    monkeypatch.chdir(tmp_path)
    config = load_config(file.stem)
    stages_of(config, None) if config.memory.is_on else check_for_training(config)
    paths = [source.path for use in ("train", "eval") for source in config.data.sources(use).values()]
    for path in filter(None, [*paths, config.environment.options.get("corpus")]):
        assert Path(path.removeprefix("verifiers:")).is_file() or path.startswith(ELSEWHERE)


def test_a_file_of_the_users_own_comes_before_a_shipped_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("quickstart").write_text("model: {path: mine}")
    assert load_config("quickstart").model.path == "mine"
