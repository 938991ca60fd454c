import re

import pytest

from jaxrl import train
from jaxrl.config.checks import check_for_training
from jaxrl.config.loading import dump_config, load_config
from jaxrl.config.presets import PRESETS
from jaxrl.errors import ConfigError


def config_with(overrides):
    return load_config(None, ["model.path=x", "rollout.max_new_tokens=16", *overrides.split()])


@pytest.mark.parametrize(
    ("preset", "estimator", "loss", "clips", "aggregation", "kl", "whiten"),
    [
        ("grpo", "group_norm", "ppo", (0.2, 0.2), "token-mean", ("k3", "loss"), False),
        ("dapo", "group_norm", "ppo", (0.2, 0.28), "token-mean", ("k3", "loss"), False),
        ("dr_grpo", "dr_grpo", "ppo", (0.2, 0.2), "seq-mean-token-sum-norm", ("k3", "loss"), False),
        ("gspo", "group_norm", "gspo", (3e-4, 4e-4), "seq-mean-token-mean", ("k3", "loss"), False),
        ("cispo", "group_norm", "cispo", (1, 4), "token-mean", ("k3", "loss"), False),
        ("dppo", "group_norm", "dppo_tv", (0.15, 0.15), "token-mean", ("k3", "loss"), False),
        ("sapo", "group_norm", "sapo", (0.2, 0.2), "seq-mean-token-mean", ("k3", "loss"), False),
        ("gdpo", "gdpo", "ppo", (0.2, 0.2), "token-mean", ("k3", "loss"), False),
        ("cpgd", "cpgd", "cpg", (0.2, 0.2), "token-mean", ("k3", "loss"), False),
        ("rloo", "rloo", "ppo", (0.2, 0.2), "seq-mean-token-mean", ("k1", "reward"), False),
        ("reinforce_pp", "reinforce++", "ppo", (0.2, 0.2), "token-mean", ("k1", "reward"), True),
        ("ppo", "gae", "ppo", (0.2, 0.2), "token-mean", ("k1", "reward"), True),
        ("distill", "on_policy_distillation", "ppo", (0.2, 0.2), "token-mean", ("k1", "reward"), False),
    ],
)
def test_presets(preset, estimator, loss, clips, aggregation, kl, whiten):
    it = config_with(f"algorithm.name={preset}").algorithm
    assert (it.estimator, it.loss, (it.clip_low, it.clip_high), it.aggregation) == (estimator, loss, clips, aggregation)
    assert ((it.kl_estimator, it.kl_as), it.whiten, it.kl_coef) == (kl, whiten, 0)


def test_defaults_that_follow_from_other_keys():
    shaping = config_with("algorithm.name=dapo rewards=[my.py:first,exact_match]").shaping
    assert (shaping.dynamic_rounds, shaping.dynamic_reward, shaping.overlong_buffer) == (10, "exact_match", 4)
    assert config_with("algorithm.name=dapo shaping.overlong_buffer=0").shaping.overlong_buffer == 0
    assert config_with("algorithm.clip_low=0.1").algorithm.clip_high == 0.1
    rates = [config_with(f"optimizer.learning_rate={rate}").critic_optimizer.learning_rate for rate in (1e-6, 0.01)]
    assert rates == pytest.approx([1e-5, 1e-3])


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_allows_ignore_eos_and_its_resolved_config_runs_again(tmp_path, preset):
    teacher = " teacher.path=x" * (preset in ("distill", "top_k_distill"))
    config = config_with(f"algorithm.name={preset} rollout.ignore_eos=true{teacher}")
    (tmp_path / "config.yaml").write_text(dump_config(config))
    again = load_config(tmp_path / "config.yaml")
    check_for_training(again)
    assert again.by_key() == config.by_key()


@pytest.mark.parametrize(
    "overrides",
    [
        "algorithm.name=sft algorithm.kl_coef=0.1",
        "algorithm.name=sft shaping.best_of=16",
        "algorithm.name=sft trajectories.save=1",
        "algorithm.sft_tokens=all",
        "algorithm.name=rloo algorithm.scale_rewards=batch",
        "algorithm.name=dr_grpo algorithm.group_eps=0.1",
        "algorithm.cpgd_weight=equal",
        "algorithm.gamma=0.9",
        "algorithm.gae_lambda=1",
        "algorithm.bootstrap_truncated=true",
        "critic.warmup_steps=2",
        "teacher.path=x",
        "algorithm.name=distill teacher.path=x teacher.hint_column=solution",
        "algorithm.name=self_distill teacher.path=x",
        "algorithm.name=self_distill teacher.weights=policy algorithm.reference_sync_every=1",
        "algorithm.distill_coef=2",
        "algorithm.name=top_k_distill teacher.path=x algorithm.high_entropy_share=0.2",
        "algorithm.name=self_distill algorithm.distill_top_k=8 algorithm.advantage_clip=2",
        "algorithm.whiten=false algorithm.whiten_by_group=true",
        "algorithm.sequence_advantage_norm=false",
        "algorithm.name=cispo algorithm.dual_clip=3",
        "algorithm.name=sapo algorithm.clip_low=0.1",
        "algorithm.sapo_temperature_neg=2",
        "algorithm.importance_cap=3",
        "algorithm.early_stop_kl=0.1",
        "algorithm.kl_estimator=k2",
        "algorithm.kl_target=0.1",
        "algorithm.reference_sync_every=4",
        "algorithm.name=ppo algorithm.kl_coef=0.1 algorithm.kl_ratio_weighted=true",
        "algorithm.kl_coef=0.1 algorithm.kl_horizon=100",
        "algorithm.kl_coef=0.1 algorithm.reference_sync_mix=0.5",
        "algorithm.name=distill shaping.overlong_buffer=4",
        "shaping.dynamic_reward=exact_match",
        "shaping.overlong_penalty=2",
        "shaping.running_norm_subtracts_mean=true",
        "shaping.dense_delta=false",
        "rewards=[my.py:f] shaping.dense_rewards=true",
        "algorithm.name=ppo shaping.dense_rewards=true",
        "algorithm.name=ppo critic.value_norm=ma critic.value_norm_decay=0.9",
        "rollout.ignore_eos=true rollout.stop_strings=end",
        "rollout.ignore_eos=true shaping.mask_truncated=true",
        "optimizer.final_learning_rate=1e-7",
        "lora.four_bit=true",
        "lora.adapter=x lora.targets=q_proj",
        "pretrain.coef=0.1",
        "lora.rank=4 algorithm.kl_coef=0.1 update.offload_frozen=true",
        "trajectories.tokens=true",
    ],
)
def test_the_last_of_these_cannot_apply(overrides):
    key = overrides.split()[-1].partition("=")[0]
    with pytest.raises(ConfigError, match=rf"^{re.escape(key)} is .*, but it cannot apply: \w"):
        check_for_training(config_with(overrides))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("rollout.group_size=1", "rollout.group_size is 1"),
        ("algorithm.name=ppo rollout.group_size=1 shaping.dynamic_rounds=1", "rollout.group_size is 1"),
        ("rollout.temperature=0", "rollout.temperature is 0"),
        ("algorithm.name=gdpo shaping.overlong_buffer=4", "which gdpo does not read"),
        ("algorithm.minibatches=3", "does not divide a rollout's 128 completions"),
        ("algorithm.name=distill", "teacher.path is missing"),
        ("algorithm.name=reinforce_pp algorithm.whiten=false", "always whitens"),
        ("algorithm.name=cpgd algorithm.kl_coef=0.1 algorithm.kl_as=reward", "no place for it"),
        ("algorithm.name=gspo algorithm.aggregation=seq-mean-token-sum", "needs seq-mean-token-mean"),
        ("algorithm.name=cpgd algorithm.clip_low=1", "logarithm"),
        ("algorithm.importance_level=token algorithm.importance_floor=2", "not below algorithm.importance_cap"),
        ("algorithm.kl_coef=0.1 algorithm.kl_target=1 algorithm.kl_horizon=25", "Raise it above 25"),
        ("shaping.best_of=4", "fewer than rollout.group_size"),
        ("shaping.overlong_buffer=17", "more than rollout.max_new_tokens"),
        ("rollout.min_new_tokens=17", "more than rollout.max_new_tokens"),
        ("algorithm.name=ppo rewards=[my.py:f] shaping.dense_rewards=true shaping.running_norm=true", "conflicts"),
        ("optimizer.warmup_steps=1 optimizer.warmup_ratio=0.1", "both set"),
        ("algorithm.estimator=grup_norm", "Did you mean group_norm"),
        ("algorithm.dual_clip=1", "greater than 1"),
        ("algorithm.name=dapo shaping.dynamic_reward=accuracy", "not among the rewards"),
        ("run.epochs=2", "write run.steps: 2 epochs"),
    ],
)
def test_a_conflict_is_refused_with_its_reason(overrides, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        check_for_training(config_with(overrides))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algorithm.clip_high=0.3", "no clip can act"),
        ("algorithm.kl_coef=0.1 algorithm.kl_estimator=k1", "expected gradient of zero"),
        ("shaping.overlong_buffer=16", "every token is penalised"),
        ("algorithm.name=distill teacher.path=x rollout.temperature=0.7", "temperature 1"),
        ("algorithm.name=ppo critic.warmup_steps=100", "never trained"),
    ],
)
def test_a_doubtful_setting_gets_one_warning(caplog, overrides, message):
    check_for_training(config_with(overrides))
    (warning,) = caplog.messages
    assert message in warning


def test_a_command_prints_a_warning_once_and_leaves_logging_as_it_was(caplog, capsys):
    assert train.main(["model.path=gone", "data.train=gone.jsonl", "algorithm.clip_high=0.3"]) == 1
    assert (capsys.readouterr().err.count("no clip can act"), caplog.messages) == (1, [])
    check_for_training(config_with("algorithm.clip_high=0.3"))
    assert (capsys.readouterr().err, len(caplog.messages)) == ("", 1)
