"""Checks settings against each other: refuses those that cannot apply or that conflict, and warns of doubtful ones."""

import logging
from collections.abc import Iterator
from typing import Any

from jaxrl.config.algorithm import GROUP_ESTIMATORS, HYBRID_DISTILLATION, STEPWISE_ESTIMATORS
from jaxrl.config.sections import Config
from jaxrl.errors import ConfigError
from jaxrl.losses.preference import PAIR_LOSSES
from jaxrl.rewards.config import RewardConfig

logger = logging.getLogger(__name__)

# Evaluation has sampling settings of its own, so under `sft` nothing reads these.
_SAMPLING_KEYS = ("rollout.group_size", "rollout.temperature", "rollout.top_k", "rollout.top_p", "rollout.min_p")
# The keys of `algorithm` that each supervised preset reads, beside `name` and `balance_coef`.
_SUPERVISED_KEYS = {
    "sft": ("sft_tokens", "aggregation", "aggregation_scope"),
    "dpo": ("loss", "kl_coef", "reference_sync_every", "reference_sync_mix"),
    "reward_model": ("centering_coef",),
}
_CLIP_KEYS = (
    "algorithm.clip_low",
    "algorithm.clip_high",
    "algorithm.dual_clip",
    "algorithm.sapo_temperature_pos",
    "algorithm.sapo_temperature_neg",
    "critic.value_clip",
)


def check_for_training(config: Config) -> None:
    check_settings(config)
    config.monitoring.check_installed()
    for is_doubtful, message in _warnings(config, changed_keys(config)):
        if is_doubtful:
            logger.warning(message)


def check_settings(config: Config) -> None:
    changed = changed_keys(config)
    known = config.by_key()
    for spaced_prefixes, applies, reason in _requirements(config):
        prefixes = tuple(spaced_prefixes.split())
        assert all(any(key.startswith(prefix) for key in known) for prefix in prefixes), spaced_prefixes
        if applies:
            continue
        for key, value in changed.items():
            if key.startswith(prefixes):
                raise ConfigError(f"{key} is {value!r}, but it cannot apply: {reason}.")
    for is_fault, message in _conflicts(config):
        if is_fault:
            raise ConfigError(message)


def changed_keys(config: Config) -> dict[str, Any]:
    """Returns the keys that differ both from their plain default and from the preset's."""

    def defaults_of(name: str) -> dict[str, Any]:
        sections = {
            "model": {"path": "-"},
            "rewards": config.rewards,
            "rollout": {"max_new_tokens": config.rollout.max_new_tokens},
            "algorithm": {"name": name},
        }
        return Config.model_validate(sections).by_key()

    plain = defaults_of("grpo")
    preset = defaults_of(config.algorithm.name)
    return {key: value for key, value in config.by_key().items() if value not in (plain[key], preset[key])}


def _requirements(config: Config) -> Iterator[tuple[str, Any, str]]:
    """Yields key prefixes with spaces between them, whether those keys can apply, and the reason if they cannot."""
    algorithm = config.algorithm
    shaping = config.shaping
    critic = config.critic
    estimator = algorithm.estimator
    loss = algorithm.loss
    yield "algorithm.sft_tokens", algorithm.name == "sft", "it needs algorithm.name sft"
    yield "algorithm.centering_coef", algorithm.trains_reward_model, "it needs algorithm.name reward_model"
    read_keys = ("name", "balance_coef", *_SUPERVISED_KEYS.get(algorithm.name, ()))
    rl_keys = " ".join(f"algorithm.{key}" for key in type(algorithm).model_fields if key not in read_keys)
    rl_keys += " shaping. trajectories. draft.tokens"
    rl_keys += " rollout.first_token_temperature rollout.quantization rollout.routing_replay rollout.max_staleness"
    yield rl_keys, not algorithm.is_supervised, f"algorithm.name is {algorithm.name}, which samples nothing"
    replays_mask = config.rollout.replays_mask and not algorithm.is_supervised
    yield (
        "rollout.mask_replay_width",
        replays_mask,
        "it needs rollout.mask_replay, and samples under a filter such as top_p",
    )
    answering_keys = "environment. evaluation. scoring. draft."
    yield answering_keys, not algorithm.learns_pairs, f"{algorithm.name} only ranks given pairs, in evaluations too"
    yield "pretrain.", not algorithm.trains_reward_model, "a reward model predicts no tokens"
    runs_episodes = not algorithm.is_supervised or config.data.eval or config.data.holdout or config.memory.is_on
    yield "environment.", runs_episodes, "sft plays episodes only in evaluations. Set data.eval"
    yield "run.keep_best", config.data.eval or config.data.holdout, "there is nothing to evaluate on. Set data.eval"
    seed_applies = config.data.holdout or config.memory.is_on or config.data.holdout_seed is None
    yield "data.holdout_seed", seed_applies, "it needs data.holdout"
    no_accuracy = "no reward is known to judge correctness. Name it in evaluation.reward, or keep the best eval/reward"
    yield "run.keep_best", config.has_accuracy or not config.run.keeps_most_accurate, no_accuracy

    yield (
        "algorithm.scale_rewards",
        estimator in ("group_norm", HYBRID_DISTILLATION),
        "it needs algorithm.estimator group_norm",
    )
    yield "algorithm.group_eps", algorithm.divides_by_std, "this algorithm.estimator divides by no deviation"
    yield "algorithm.cpgd_weight", estimator == "cpgd", "it needs algorithm.estimator cpgd"
    yield "algorithm.gamma", estimator not in GROUP_ESTIMATORS, "an estimator that compares a group does not discount"
    critic_keys = "algorithm.gae_lambda algorithm.bootstrap_truncated critic."
    yield critic_keys, algorithm.has_critic, "there is no critic. Set algorithm.name ppo"
    yield "algorithm.distill_ teacher.", algorithm.has_teacher, "nothing is distilled. Set algorithm.name distill"
    yield "algorithm.distill_divergence", algorithm.distill_top_k, "it needs algorithm.distill_top_k"
    yield (
        "teacher.url",
        not algorithm.distill_top_k,
        "algorithm.distill_top_k needs the teacher's own weights. Set teacher.path",
    )
    has_only_divergence = algorithm.distill_top_k and not (algorithm.uses_scores or algorithm.has_kl_reward)
    advantage_keys = "loss clip_ dual_clip whiten advantage_clip gamma high_entropy_share"
    yield (
        " ".join(f"algorithm.{key}" for key in advantage_keys.split()),
        not (has_only_divergence and algorithm.has_built_in_loss),
        f"algorithm.distill_top_k alone gives no advantages. Try algorithm.estimator {HYBRID_DISTILLATION}",
    )
    yield "teacher.hint_ teacher.weights", algorithm.teaches_itself, "it needs algorithm.name self_distill"
    yield "teacher.path teacher.url", not algorithm.teaches_itself, "self_distill is its own teacher. Use distill"
    yield "environment.", not algorithm.teaches_itself, "self_distill works on single turns"
    server_keys = "teacher.api_key_env teacher.timeout teacher.attempts teacher.concurrency"
    yield server_keys, config.teacher.url, "it needs teacher.url"
    yield "algorithm.whiten_by_group", algorithm.whiten, "algorithm.whiten is false"
    yield "algorithm.sequence_advantage", loss == "gspo", "it needs algorithm.loss gspo"
    standardises = algorithm.sequence_advantages and not (algorithm.whiten or algorithm.divides_by_std)
    yield "algorithm.sequence_advantage_norm", standardises, "no means are taken, or they are standardised already"
    has_dual_clip = loss in ("ppo", "gspo", "dppo_tv", "dppo_kl")
    yield "algorithm.dual_clip", has_dual_clip, "it needs algorithm.loss ppo, gspo, dppo_tv or dppo_kl"
    yield "algorithm.sapo_", loss == "sapo", "it needs algorithm.loss sapo"
    yield "algorithm.clip_", loss != "sapo", "sapo has no clips. Set algorithm.sapo_temperature_pos and _neg"
    yield "algorithm.importance_", algorithm.importance_level, "it needs algorithm.importance_level"
    has_several_updates = algorithm.updates_per_step > 1
    yield (
        "algorithm.early_stop",
        has_several_updates,
        "with one update a rollout, nothing drifts. Raise algorithm.minibatches",
    )
    yield "algorithm.kl_", algorithm.kl_coef, "there is no KL term. Raise algorithm.kl_coef"
    yield "algorithm.reference_", config.has_reference, "there is no reference. Raise algorithm.kl_coef"
    yield "algorithm.kl_ratio_weighted", algorithm.kl_as == "loss", "it needs algorithm.kl_as loss"
    yield "algorithm.kl_target_unit algorithm.kl_horizon", algorithm.kl_target, "it needs algorithm.kl_target"
    yield "algorithm.reference_sync_mix", algorithm.reference_sync_every, "it needs algorithm.reference_sync_every"

    score_keys = "shaping.dynamic shaping.zero shaping.overlong shaping.running shaping.reward_clip"
    yield score_keys, algorithm.uses_scores, f"pure distillation only logs scores. Try {HYBRID_DISTILLATION}"
    yield "shaping.dynamic_reward", shaping.dynamic_rounds, "it needs shaping.dynamic_rounds"
    yield "shaping.overlong_penalty", shaping.overlong_buffer, "it needs shaping.overlong_buffer"
    yield "shaping.running_norm_subtracts_mean", shaping.running_norm, "it needs shaping.running_norm"
    yield "shaping.dense_delta", shaping.dense_rewards, "it needs shaping.dense_rewards"
    yield "shaping.dense_rewards", estimator in STEPWISE_ESTIMATORS, "it needs algorithm.estimator gae or reinforce"
    has_dense_reward = any(":" in reward.name or reward.per_token for reward in config.rewards)
    yield "shaping.dense_rewards", has_dense_reward, "no reward scores each token. Name your own, or set per_token"
    yield "critic.value_norm_", critic.value_norm == "exp", "it needs critic.value_norm exp"

    stop_keys = "rollout.stop_ rollout.min_new_tokens shaping.zero_truncated shaping.mask_truncated"
    yield stop_keys, not config.rollout.ignore_eos, "with rollout.ignore_eos, every completion runs to the limit"
    rate_decays = config.optimizer.schedule != "constant"
    yield "optimizer.final_learning_rate", rate_decays, "the rate is constant. Set optimizer.schedule"
    yield "lora.", config.lora.is_on, "there are no adapters. Raise lora.rank"
    yield "lora.targets lora.experts model.freeze", not config.lora.adapter, "lora.adapter decides what is trained"
    yield "rollout.quantization", not config.lora.four_bit, "with lora.four_bit, the sampler has the four-bit base"
    yield "draft.quantization", config.draft.tokens, "it needs draft.tokens"
    single_turn_keys = (
        "draft.tokens rollout.routing_replay shaping.dense_rewards algorithm.bootstrap_truncated teacher.url"
    )
    yield single_turn_keys, not config.environment.is_on, "it works on single turns, not with an environment or tools"
    yield "memory.", config.memory.is_on, "no memory is trained. Name memory.stages"
    yield "pretrain.", config.pretrain.data, "it needs pretrain.data"
    has_teacher_or_reward_model = config.teacher.path or any(reward.path for reward in config.rewards)
    has_frozen = has_teacher_or_reward_model or (config.has_reference and not config.lora.is_on)
    yield "update.offload_frozen", has_frozen, "there is no teacher, and no reference with weights of its own"
    yield "monitoring.groups", not algorithm.is_supervised or config.memory.is_on, f"{algorithm.name} samples nothing"
    yield "trajectories.every trajectories.tokens", config.trajectories.save, "it needs trajectories.save"


def _conflicts(config: Config) -> Iterator[tuple[Any, str]]:
    """Yields whether some settings conflict, and the error message if they do."""
    rollout = config.rollout
    algorithm = config.algorithm
    shaping = config.shaping
    optimizer = config.optimizer
    run = config.run
    episodes = rollout.prompts * rollout.group_size
    limit = rollout.max_new_tokens
    if not algorithm.is_supervised:
        compares_group = algorithm.estimator in GROUP_ESTIMATORS or shaping.dynamic_rounds
        yield (
            compares_group and rollout.group_size == 1,
            "rollout.group_size is 1, but this algorithm compares completions of one prompt. Set it to 8, say.",
        )
        no_variety = "so a prompt's completions would all be the same"
        yield rollout.temperature == 0, f"rollout.temperature is 0, {no_variety}. Set it to 1, say."
        yield rollout.top_k == 1, f"rollout.top_k is 1, {no_variety}. Raise it, or set it to 0."
    yield (
        algorithm.loss in PAIR_LOSSES and not algorithm.learns_pairs,
        f"algorithm.loss is {algorithm.loss}, which compares given pairs. Set algorithm.name to dpo.",
    )
    yield (
        algorithm.learns_pairs and algorithm.loss not in PAIR_LOSSES,
        f"algorithm.loss is {algorithm.loss}, which is not for pairs. Set it to sigmoid or, for dpo, to ipo.",
    )
    yield (
        algorithm.name == "dpo" and not algorithm.kl_coef,
        "algorithm.kl_coef is 0, but it is the beta of dpo, which would learn nothing. Set it to 0.1, say.",
    )
    yield (
        episodes % algorithm.minibatches,
        f"algorithm.minibatches is {algorithm.minibatches}, which does not divide a rollout's {episodes} completions.",
    )
    yield (
        (algorithm.teaches_itself or algorithm.distill_top_k) and not algorithm.has_teacher,
        f"algorithm.estimator is {algorithm.estimator}, which reads no teacher. Try {HYBRID_DISTILLATION}.",
    )
    yield (
        algorithm.has_teacher and not (config.teacher.path or config.teacher.url or algorithm.teaches_itself),
        "teacher.path is missing. Distillation needs a model that shares the policy's vocabulary, or a teacher.url.",
    )
    for index, reward in enumerate(config.rewards):
        yield reward.per_token and not shaping.dense_rewards, f"rewards.{index}.per_token needs shaping.dense_rewards."
    yield (
        algorithm.estimator == "reinforce++" and not algorithm.whiten,
        "algorithm.whiten is false, but reinforce++ always whitens. Set algorithm.estimator to reinforce.",
    )
    yield (
        algorithm.estimator == "cpgd" and algorithm.has_kl_reward,
        "algorithm.kl_as is reward, but the cpgd estimator has no place for it. Set it to loss.",
    )
    yield (
        algorithm.loss == "gspo" and algorithm.aggregation != "seq-mean-token-mean",
        f"algorithm.aggregation is {algorithm.aggregation}, but algorithm.loss gspo needs seq-mean-token-mean.",
    )
    yield (
        algorithm.loss == "cpg" and algorithm.clip_low == 1,
        "algorithm.clip_low is 1, but algorithm.loss cpg takes the logarithm of 1 - clip_low. Lower it.",
    )
    yield (
        algorithm.importance_floor >= algorithm.importance_cap,
        "algorithm.importance_floor is not below algorithm.importance_cap. Lower it.",
    )
    yield (
        algorithm.kl_target and 0.2 * episodes >= algorithm.kl_horizon,
        f"algorithm.kl_horizon is {algorithm.kl_horizon}, so one rollout could take the KL weight below 0. "
        f"Raise it above {episodes // 5}.",
    )
    yield (
        shaping.best_of and shaping.best_of < rollout.group_size,
        f"shaping.best_of is {shaping.best_of}, fewer than rollout.group_size ({rollout.group_size}). Raise it.",
    )
    for key, tokens in (
        ("shaping.overlong_buffer", shaping.overlong_buffer),
        ("rollout.min_new_tokens", rollout.min_new_tokens),
    ):
        yield tokens > limit, f"{key} is {tokens}, more than rollout.max_new_tokens ({limit}). Lower it."
    for key in ("overlong_buffer", "zero_truncated"):
        yield (
            algorithm.estimator == "gdpo" and getattr(shaping, key),
            f"shaping.{key} acts on the sum of the rewards, which gdpo does not read. Write it as a reward instead.",
        )
    for key in ("overlong_buffer", "running_norm"):
        yield (
            shaping.dense_rewards and getattr(shaping, key),
            f"shaping.{key} acts on one score a completion, so it conflicts with shaping.dense_rewards. Choose one.",
        )
    yield (
        optimizer.final_learning_rate > optimizer.learning_rate,
        "optimizer.final_learning_rate is above optimizer.learning_rate. Lower it.",
    )
    yield (
        optimizer.warmup_steps and optimizer.warmup_ratio,
        "optimizer.warmup_steps and optimizer.warmup_ratio are both set. Choose one.",
    )
    if isinstance(run.steps, int):
        yield (
            (run.profile_step or 0) > run.steps,
            f"run.profile_step is {run.profile_step}, but run.steps is {run.steps}. Lower it.",
        )


def _warnings(config: Config, changed: dict[str, Any]) -> Iterator[tuple[Any, str]]:
    """Yields whether some settings are allowed but probably a mistake, and the warning if they are."""
    rollout = config.rollout
    algorithm = config.algorithm
    unused = [key for key in _SAMPLING_KEYS if key in changed]
    if algorithm.learns_pairs and config.rewards != (RewardConfig(name="exact_match"),):
        unused.append("rewards")
    no_use = f"{algorithm.name} samples nothing, so it has no use for {', '.join(unused)}."
    yield algorithm.is_supervised and unused, no_use
    idle_clips = [key for key in _CLIP_KEYS if changed.get(key) is not None]
    yield (
        idle_clips and algorithm.updates_per_step == 1 and algorithm.has_built_in_loss,
        f"With one update a rollout, no clip can act ({', '.join(idle_clips)}). Raise algorithm.minibatches.",
    )
    yield (
        algorithm.has_kl_loss and algorithm.kl_estimator == "k1" and not algorithm.kl_ratio_weighted,
        "As a loss, k1 has an expected gradient of zero. Prefer algorithm.kl_estimator k3 or k2.",
    )
    yield (
        algorithm.loss == "gspo" and config.lora.dropout and algorithm.updates_per_step > 1,
        "The noise of lora.dropout is far wider than GSPO's clips, so many completions will be clipped.",
    )
    yield (
        config.shaping.overlong_buffer == rollout.max_new_tokens,
        "shaping.overlong_buffer is all of rollout.max_new_tokens, so every token is penalised.",
    )
    yield (
        rollout.max_staleness and not algorithm.importance_level,
        "With algorithm.importance_level null, nothing corrects for the older weights behind rollout.max_staleness.",
    )
    yield (
        algorithm.has_teacher and not algorithm.teaches_itself and rollout.temperature != 1,
        f"The teacher scores at temperature 1, but rollout.temperature is {rollout.temperature:g}.",
    )
    yield (
        isinstance(config.run.steps, int) and config.critic.warmup_steps >= config.run.steps,
        "critic.warmup_steps covers all of run.steps, so the policy is never trained.",
    )
