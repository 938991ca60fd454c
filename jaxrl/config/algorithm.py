"""Defines the config sections that say what is learnt. docs/algorithms.md has the formulas."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxrl.config.presets import Preset, with_algorithm_defaults
from jaxrl.errors import ConfigError
from jaxrl.losses.advantages import CPGDWeight
from jaxrl.losses.aggregation import Aggregation
from jaxrl.losses.distillation import Divergence
from jaxrl.losses.kl import KLEstimator
from jaxrl.losses.policy import POLICY_LOSSES
from jaxrl.losses.preference import PAIR_LOSSES
from jaxrl.losses.statistics import ValueNorm
from jaxrl.rewards.config import EndpointConfig
from jaxrl.settings import BaseConfig, builtin_or_custom

PURE_DISTILLATION = "on_policy_distillation"
HYBRID_DISTILLATION = "on_policy_distillation_hybrid"
GROUP_ESTIMATORS = ("group_norm", "dr_grpo", "rloo", "reinforce_baseline", "cpgd", "gdpo", HYBRID_DISTILLATION)
STEPWISE_ESTIMATORS = ("gae", "reinforce", "reinforce++")
ESTIMATORS = (*GROUP_ESTIMATORS, *STEPWISE_ESTIMATORS, PURE_DISTILLATION)
_Share = Annotated[float, pydantic.Field(ge=0, le=1)]


class AlgorithmConfig(BaseConfig):
    """The advantage estimator, the loss and the KL term.

    The defaults are those of `grpo`, and a preset changes some. See docs/algorithms.md for the formulas.
    """

    name: Preset = "grpo"
    """The preset, which changes the defaults of the keys below."""

    estimator: Annotated[str, builtin_or_custom(*ESTIMATORS)] = "group_norm"
    """How scores become advantages: a built-in name, or `file.py:function`. See docs/algorithms.md#a-step."""
    group_eps: PositiveFloat = 1e-6
    """Added to the standard deviation that scores are divided by."""
    scale_rewards: Literal["group", "batch"] = "group"
    """Whether `group_norm` divides by the standard deviation of the group or of the batch."""
    cpgd_weight: CPGDWeight = "std"
    """What `cpgd` multiplies centred scores by. `equal` is 1, and `clip_filter` is the number of groups over the
    number that do not tie, up to 3."""
    gamma: _Share = 1.0
    """The discount from one token to the next."""
    gae_lambda: _Share = 0.95
    """GAE's lambda: how far it trusts sampled rewards over the critic."""
    bootstrap_truncated: bool = False
    """Whether the return of a truncated completion goes on with the critic's value, rather than with 0."""
    distill_coef: PositiveFloat = 1.0
    """The weight of the teacher's term in the advantage or, with `distill_top_k`, in the loss."""
    distill_top_k: NonNegativeInt = 0
    """Distils by the divergence over so many of the teacher's likeliest tokens; at 0, by the sampled token alone. 32 in
    `top_k_distill`. See docs/algorithms.md#top-k-distillation."""
    distill_divergence: Divergence = "forward"
    """That divergence. `forward` is KL(teacher, student), and `reverse` KL(student, teacher)."""
    whiten: bool = False
    """Standardises advantages over the rollout's tokens. The default follows the estimator."""
    whiten_by_group: bool = False
    """Whitens over each group's tokens instead of the whole rollout's."""
    sequence_advantages: bool = True
    """With the `gspo` loss, gives every token its completion's mean advantage."""
    sequence_advantage_norm: bool = True
    """Standardises those mean advantages, unless advantages are whitened or divided by a standard deviation already."""
    advantage_clip: PositiveFloat | None = None
    """Clips advantages to within this distance of 0."""

    loss: Annotated[str, builtin_or_custom(*POLICY_LOSSES, *PAIR_LOSSES)] = "ppo"
    """The loss of each token: a built-in name, or `file.py:function`. `sigmoid` and `ipo` are for pairs."""
    clip_low: _Share = 0.2
    """How far below 1 the ratio to the old policy may go. In DPPO, the most divergence of a token with a negative
    advantage: by default 0.15, or 0.05 with `dppo_kl`."""
    clip_high: NonNegativeFloat = 0.2
    """How far above 1 the ratio to the old policy may go. In DPPO, the most divergence of a token with a positive
    advantage. The default follows `clip_low`."""
    dual_clip: Annotated[float, pydantic.Field(gt=1)] | None = None
    """The cap on the ratio where the advantage is negative, such as 3. In DPPO it caps every ratio."""
    sapo_temperature_pos: PositiveFloat = 1.0
    """How fast the `sapo` loss fades out a token with a positive advantage, as its ratio leaves 1."""
    sapo_temperature_neg: PositiveFloat = 1.05
    """The same for a negative advantage."""
    aggregation: Aggregation = "token-mean"
    """How per-token losses are reduced to one number. The `gspo` loss always has `seq-mean-token-mean`. See
    docs/algorithms.md#the-objective."""
    aggregation_scope: Literal["global", "dp"] = "global"
    """`dp` aggregates each data-parallel shard of the batch alone, and averages the results."""
    high_entropy_share: float = pydantic.Field(default=1.0, gt=0, le=1)
    """The policy loss counts only this share of each completion's tokens, those of highest entropy, such as 0.2."""
    entropy_coef: NonNegativeFloat = 0.0
    """The weight of the entropy bonus."""
    balance_coef: NonNegativeFloat = 0.0
    """The weight of the load-balancing loss, which spreads tokens evenly over the experts of an MoE model."""
    importance_level: Literal["token", "sequence"] | None = None
    """Importance sampling: weights the policy loss by the trainer's probability over the sampler's. With
    `rollout.quantization` or `rollout.max_staleness`, the default is `token`."""
    importance_mode: Literal["truncate", "mask"] = "truncate"
    """Whether an importance weight out of range becomes the nearer bound, or 0."""
    importance_cap: PositiveFloat = 2.0
    """The upper bound of importance weights."""
    importance_floor: NonNegativeFloat = 0.0
    """The lower bound of importance weights."""

    minibatches: PositiveInt = 1
    """How many equal parts a rollout is split into, with one update each."""
    update_epochs: PositiveInt = 1
    """How many passes the updates make over a rollout."""
    early_stop_kl: PositiveFloat | None = None
    """Skips a minibatch whose `approx_kl` is above this."""
    early_stop_ratio: PositiveFloat | None = None
    """Skips a minibatch whose `importance_ratio` is above this."""

    kl_coef: NonNegativeFloat = 0.0
    """The weight of the KL divergence from the model that the run started from. At 0, a reference is loaded only for
    `self_distill` or your own loss. In `dpo` it is beta, and 0.1 by default."""
    kl_as: Literal["loss", "reward"] = "loss"
    """Whether the KL term is part of the loss or of the reward."""
    kl_estimator: KLEstimator = "k3"
    """How the KL divergence is estimated from sampled tokens. As a reward, the default is `k1`."""
    kl_ratio_weighted: bool = False
    """Multiplies the KL loss by the ratio to the old policy, as TRL does."""
    kl_target: PositiveFloat | None = None
    """Adapts `kl_coef` so as to hold the KL divergence at this value."""
    kl_target_unit: Literal["token", "sequence"] = "token"
    """Whether `kl_target` is for a token or for a completion's sum."""
    kl_horizon: PositiveInt = 10_000
    """The number of completions over which `kl_coef` adapts."""
    reference_sync_every: PositiveInt | None = None
    """Steps between moves of the reference model towards the policy."""
    reference_sync_mix: float = pydantic.Field(default=0.6, gt=0, le=1)
    """The policy's share in each new reference."""

    sft_tokens: Literal["assistant", "all"] = "assistant"
    """The tokens that `sft` trains on."""
    centering_coef: NonNegativeFloat = 0.0
    """The weight of a loss that keeps the scores of a `reward_model` around 0, such as 0.01."""

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _apply_preset(cls, values: Any, validate: pydantic.ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(values, dict):
            return validate(values)
        config = validate(with_algorithm_defaults(values))
        # What a preset fills in is a default, and no choice of the user's.
        config.model_fields_set.intersection_update(values)
        return config

    @property
    def is_supervised(self) -> bool:
        """Whether it learns from given text, and samples nothing."""
        return self.name == "sft" or self.learns_pairs

    @property
    def learns_pairs(self) -> bool:
        return self.name in ("dpo", "reward_model")

    @property
    def trains_reward_model(self) -> bool:
        return self.name == "reward_model"

    @property
    def uses_scores(self) -> bool:
        return not self.is_supervised and self.estimator != PURE_DISTILLATION

    @property
    def divides_by_std(self) -> bool:
        if self.estimator == "cpgd":
            return self.cpgd_weight == "std"
        return self.estimator in ("group_norm", "gdpo", HYBRID_DISTILLATION)

    @property
    def has_built_in_loss(self) -> bool:
        return self.loss in tuple(POLICY_LOSSES)

    @property
    def has_critic(self) -> bool:
        return self.estimator == "gae"

    @property
    def has_teacher(self) -> bool:
        return self.estimator in (PURE_DISTILLATION, HYBRID_DISTILLATION)

    @property
    def teaches_itself(self) -> bool:
        return self.name == "self_distill"

    @property
    def has_kl_loss(self) -> bool:
        return self.kl_coef > 0 and self.kl_as == "loss"

    @property
    def has_kl_reward(self) -> bool:
        return self.kl_coef > 0 and self.kl_as == "reward"

    @property
    def updates_per_step(self) -> int:
        return self.minibatches * self.update_epochs


class ShapingConfig(BaseConfig):
    """Filtering and reward shaping: what happens between scoring and the advantage estimator, in this order."""

    best_of: PositiveInt | None = None
    """Samples this many completions for each prompt, and keeps the best `rollout.group_size`."""
    dynamic_rounds: NonNegativeInt = 0
    """Dynamic sampling: the most rounds of prompts drawn to replace groups that tie. 1 only masks them. 10 in
    `dapo`."""
    dynamic_reward: str | None = None
    """The reward that must not tie in dynamic sampling; by default the weighted sum, but in `dapo` the one that
    judges correctness, if that is known."""
    zero_truncated: bool = False
    """Gives a truncated completion a score of 0."""
    overlong_buffer: NonNegativeInt = 0
    """The number of tokens before the length limit over which a penalty grows linearly. A fifth of the limit in
    `dapo`."""
    overlong_penalty: PositiveFloat = 1.0
    """The overlong penalty at the length limit."""
    running_norm: bool = False
    """Divides rewards by the standard deviation of all rewards so far."""
    running_norm_subtracts_mean: bool = False
    """Makes `running_norm` subtract the mean of all rewards so far first."""
    reward_clip: PositiveFloat | None = None
    """Clips rewards to within this distance of 0, after the group's baseline is subtracted."""
    dense_rewards: bool = False
    """Lets a reward give a score for the bare prompt and one after each token. See docs/rewards.md#your-own-rewards."""
    dense_delta: bool = True
    """With `dense_rewards`, gives a token the change in score, rather than the score."""
    mask_truncated: bool = False
    """Leaves a truncated completion out of every loss."""

    @property
    def filters_completions(self) -> bool:
        """Whether scores decide which completions are kept."""
        return bool(self.best_of or self.dynamic_rounds)


class CriticConfig(BaseConfig):
    """The value model of `ppo`. See docs/algorithms.md#the-critic."""

    path: str | None = None
    """The model that the critic starts from: a language model, a classifier with one label or a PPO run, with the
    policy's vocabulary; by default the policy."""
    head_name: str = pydantic.Field(default="score", pattern=r"^[A-Za-z_.]+$")
    """The value head's name in that model's files, and in the export. A model without one gets a head of zeros."""
    learning_rate: NonNegativeFloat | None = None
    """The critic's learning rate; by default ten times the policy's, and at most 1e-3."""
    warmup_steps: NonNegativeInt = 0
    """Steps in which only the critic is trained."""
    value_clip: PositiveFloat | None = 0.2
    """How far a value may move within one rollout; null for no limit."""
    value_norm: ValueNorm | None = None
    """Has the critic predict returns standardised by a moving average (`exp`), or over the whole run (`ma`)."""
    value_norm_decay: float = pydantic.Field(default=0.99995, gt=0, lt=1)
    """The decay of the moving average, under `value_norm: exp`."""
    value_norm_eps: PositiveFloat = 1e-5
    """The least weight that `value_norm: exp` divides its sums by."""
    export: bool = True
    """Whether the run exports the critic to `critic/`."""


class TeacherConfig(EndpointConfig):
    """The teacher of `distill`: a `path`, or the `url` of a server's `/generate`. See docs/rewards.md#servers.

    In `self_distill`, it is the policy with a hint. See docs/algorithms.md#self-distillation.
    """

    path: str | None = None
    """The model to distil from, which has to share the policy's vocabulary."""
    hint_column: str = pydantic.Field(default="privileged_context", min_length=1)
    """The column that only the teacher of `self_distill` reads, such as a solution."""
    hint_template: str = "{prompt}\n\n{hint}"
    """What that teacher reads in place of the user's last text."""
    weights: Literal["reference", "policy"] = "reference"
    """Whether that teacher has the weights that the run started from, or the policy's present ones."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_stored_default(cls, values: Any) -> Any:
        # Runs stored by 0.1.0 spell out that release's default, even where they have no server.
        if isinstance(values, dict) and not values.get("url") and values.get("attempts") == 5:
            return {key: value for key, value in values.items() if key != "attempts"}
        return values

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        self.check_endpoint("teacher")
        if "{prompt}" not in self.hint_template or "{hint}" not in self.hint_template:
            raise ConfigError("teacher.hint_template should have both {prompt} and {hint}.")
        if self.path and self.url:
            raise ConfigError("teacher.path and teacher.url are both set. Choose one.")
        return self
