"""Defines `Config`, and those of its sections that no lower folder owns."""

import re
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxrl.config.algorithm import AlgorithmConfig, CriticConfig, ShapingConfig, TeacherConfig
from jaxrl.config.memory import MemoryConfig
from jaxrl.config.presets import optimizer_defaults, shaping_defaults
from jaxrl.credentials import without_secrets
from jaxrl.data.config import DataConfig, PretrainConfig
from jaxrl.data.vision.config import VisionConfig
from jaxrl.display import facts_line, html_table
from jaxrl.envs.config import EnvironmentConfig
from jaxrl.errors import ConfigError, suggest
from jaxrl.inline import InlineObject
from jaxrl.kernels.attention import Kernel
from jaxrl.kernels.experts import ExpertKernel
from jaxrl.reporting.config import MonitoringConfig
from jaxrl.rewards.config import RewardConfig, ScoringConfig, check_rewards
from jaxrl.rewards.correctness import correctness_rewards
from jaxrl.rollout.config import DraftConfig, RolloutConfig
from jaxrl.settings import BaseConfig, OneOrMany
from jaxrl.sharding.distributed import HostsConfig
from jaxrl.sharding.mesh import MeshConfig
from jaxrl.weights import hub
from jaxrl.weights.config import LoraConfig


def _steps_or_epochs(minimum: int) -> pydantic.PlainValidator:
    whole: Any = Annotated[int, pydantic.Field(ge=minimum)]
    steps = pydantic.TypeAdapter[int](whole)

    def validate(value: Any) -> int | str:
        epochs = re.fullmatch(r"\s*(\d{1,9}\.?\d*|\.\d+)\s*epochs?\s*", str(value), re.I)
        if epochs and float(epochs[1]) > 0:
            return f"{epochs[1]} epochs"
        try:
            return steps.validate_python(value)
        except pydantic.ValidationError:
            raise ValueError(f"it should be a whole number of steps from {minimum} up, or such as '2 epochs'") from None

    return pydantic.PlainValidator(validate, json_schema_input_type=whole | str)


_Length = Annotated[int | str, _steps_or_epochs(minimum=1)]
_Interval = Annotated[int | str, _steps_or_epochs(minimum=0)]
_Decay = Annotated[float, pydantic.Field(ge=0, lt=1)]


class ModelConfig(BaseConfig):
    """The model that is trained or evaluated. See docs/models.md for the families."""

    path: str = pydantic.Field(min_length=1)
    """A Hub id, a Hugging Face or Orbax folder, a run folder or one of its checkpoints."""
    revision: str | None = pydantic.Field(default=None, pattern=r"^[\w.+/-]+$")
    """The branch, tag or commit of a Hub id; by default `main`. A run records the commit, and resumes on it. See
    docs/models.md#revisions."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute type. `auto` is bfloat16 on TPUs, on NVIDIA cards from Ampere on, and under Linux on processors with
    AVX-512 BF16 or AMX; otherwise float32. Trained weights, optimiser state, log-probs and losses are always
    float32."""
    attention: Literal["auto", Kernel] = "auto"
    """The kernel for prefill and training. `auto` takes the first of the device's that passes its check, or else
    `plain`. See docs/performance.md#kernels."""
    expert_kernel: Literal["auto", ExpertKernel] = "auto"
    """The kernel for the matrix products of routed experts, chosen in the same way as `attention`."""
    freeze: OneOrMany[str] = ()
    """Patterns for parameters that are not trained. See docs/algorithms.md#lora-and-frozen-weights."""

    @property
    def source(self) -> str:
        """The model's `path` at its `revision`."""
        return hub.at_revision(self.path, self.revision)


class OptimizerConfig(BaseConfig):
    name: str = "adamw"
    """An Optax optimiser that needs only gradients, such as `sgd`, `lion`, `adafactor` or `muon`. It runs on each
    layer apart. `muon` updates the layers' matrices, and leaves embeddings, heads and vectors to Adam."""
    learning_rate: NonNegativeFloat = 1e-6
    """The peak learning rate. For `reward_model`, the default is 1e-4."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after the warm-up, to reach `final_learning_rate` at the end of the run."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises from 0, update by update."""
    warmup_ratio: _Decay = 0.0
    """The warm-up as a share of the run, in place of `warmup_steps`."""
    final_learning_rate: NonNegativeFloat = 0.0
    """The learning rate at which a linear or cosine schedule ends."""
    betas: tuple[_Decay, _Decay] | None = None
    """The decay of the two moments; by default 0.9 and 0.95 for Adam and AdamW, and Optax's own for others."""
    eps: PositiveFloat | None = None
    """The optimiser's epsilon; by default Optax's own, which is 1e-8 for Adam."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay of matrices; never of biases or norm scales."""
    options: dict[str, bool | int | float | str | None] = pydantic.Field(default_factory=dict)
    """Further arguments for the Optax optimiser, such as `{momentum: 0.9}`."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Clips the gradient to this global norm; null for no limit."""
    ema_decay: Annotated[float, pydantic.Field(gt=0, lt=1)] | None = None
    """Keeps a moving average of the weights. It is what is evaluated and exported, but training never samples from
    it."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _default_betas(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("name", "adamw") in ("adam", "adamw"):
            return {"betas": (0.9, 0.95)} | values
        return values

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


class UpdateConfig(BaseConfig):
    """The speed and memory use of an update. In float32 these keys do not change the gradient, rounding aside."""

    pack_tokens: PositiveInt | None = None
    """Tokens that each shard of the batch takes through the model at once; at least one prompt and completion. By
    default chosen from device memory."""
    remat: bool | None = None
    """Gradient checkpointing: whether layers are recomputed in the backward pass; by default only if memory is
    short."""
    offload_optimizer: bool = False
    """Keeps optimiser state in host memory, and brings it to the device a layer at a time."""
    offload_frozen: bool = False
    """Keeps the reference, the teacher and reward models in host memory, except during their passes."""


class TrajectoriesConfig(BaseConfig):
    """Completions that are saved for you to read. See docs/runs.md#trajectories."""

    save: NonNegativeInt = 0
    """How many of a step's completions go to `trajectories.jsonl`."""
    every: _Length = 1
    """Steps, or epochs, between the steps whose completions are saved."""
    tokens: bool = False
    """Whether each token is listed, with its entropy and advantage."""
    text_metrics: bool = False
    """Whether the mean repeat and reflection scores of all completions are logged."""


class EvaluationConfig(BaseConfig):
    """How the prompts of `data.eval` are answered and scored. See docs/runs.md#evaluation."""

    reward: str | None = None
    """The reward whose mean is `eval/accuracy`; by default the one that judges correctness, if that is known."""
    max_new_tokens: int | None = pydantic.Field(default=None, ge=1, le=2**20)
    """The most tokens in an answer; by default `rollout.max_new_tokens`."""
    samples: NonNegativeInt = 0
    """Answers sampled for each prompt beside the greedy one, for pass@k and mean@k."""
    temperature: PositiveFloat = 1.0
    """The temperature of those samples, in place of `rollout.temperature`."""
    top_k: NonNegativeInt = 0
    """The top-k of those samples, in place of `rollout.top_k`."""
    top_p: float = pydantic.Field(default=1.0, gt=0, le=1)
    """The top-p of those samples, in place of `rollout.top_p`."""

    @pydantic.model_validator(mode="after")
    def _check_sampling(self) -> Self:
        for key in ("temperature", "top_k", "top_p"):
            if not self.samples and getattr(self, key) != type(self).model_fields[key].default:
                raise ConfigError(f"evaluation.{key} cannot apply: answers are greedy. Set evaluation.samples.")
        return self


class RunConfig(BaseConfig):
    """The run's folder, length, checkpoints and intervals.

    `steps` and the intervals are steps, or epochs written as in `2 epochs` or `0.5 epochs`. An epoch is as many rows
    drawn as the data has, those dropped or replaced included. A run in epochs ends when less than a step's rows remain.
    """

    dir: str = pydantic.Field(default="runs/default", min_length=1)
    """The run's folder. A run that is there already is resumed. See docs/runs.md."""
    steps: _Length = 100
    """How many rollouts to train on. The data repeats, reshuffled, as needed."""
    seed: int = pydantic.Field(default=0, ge=0, lt=2**32)
    """The seed of the data's order and of every sample."""
    save_every: _Interval = 100
    """Steps between checkpoints. The last step is always saved; 0 saves only that."""
    keep_checkpoints: NonNegativeInt = 3
    """How many of the newest checkpoints are kept. With 0 there are only exports, and the run cannot be resumed."""
    keep_best: str | None = pydantic.Field(default=None, pattern=r"^-?eval/")
    """A metric such as `eval/accuracy`, whose best step is saved and kept too, as `checkpoints/best`. After a minus
    sign, less is better."""
    max_checkpoints_gib: PositiveFloat | None = None
    """Older checkpoints are deleted to stay within this size, but never the newest or the best."""
    export_every: _Interval = 0
    """Steps between Hugging Face exports to `exports/STEP/`, beside the one at the end; 0 for only that."""
    init_from: str | None = pydantic.Field(default=None, min_length=1)
    """Another run, or one of its checkpoints, whose state this run starts from. See docs/checkpoints.md."""
    deterministic: bool | None = None
    """Makes a run repeat bit for bit, at some cost in speed: a GPU uses only deterministic kernels, and episodes take
    their turns in lockstep. By default on for CPUs alone."""
    eval_every: _Interval = 100
    """Steps between evaluations, beside those before the first step and after the last; 0 for only those."""
    log_every: _Length = 1
    """Steps between lines of `metrics.jsonl`. An evaluation and the last step always have one."""
    profile_step: PositiveInt | None = None
    """A step to trace with JAX's profiler, into `profile/` in the run's folder."""

    @property
    def keeps_most_accurate(self) -> bool:
        return bool(re.search(r"(?<!/reward)/(accuracy|(mean|pass)@\d+)$", self.keep_best or ""))

    @pydantic.model_validator(mode="after")
    def _check_keeping(self) -> Self:
        for key in ("keep_best", "max_checkpoints_gib"):
            if getattr(self, key) and not self.keep_checkpoints:
                raise ConfigError(f"run.{key} cannot apply: run.keep_checkpoints is 0.")
        return self


def _default_rewards(sections: dict[str, Any]) -> tuple[RewardConfig, ...]:
    has_environment = "environment" in sections and sections["environment"].has_instances
    return (RewardConfig(name="environment" if has_environment else "exact_match"),)


class Config(BaseConfig):
    """The config of a whole job."""

    model: ModelConfig
    data: DataConfig = DataConfig()
    vision: VisionConfig = VisionConfig()
    environment: EnvironmentConfig = EnvironmentConfig()
    rewards: tuple[RewardConfig, ...] = pydantic.Field(default_factory=_default_rewards, min_length=1)
    scoring: ScoringConfig = ScoringConfig()
    rollout: RolloutConfig = RolloutConfig()
    draft: DraftConfig = DraftConfig()
    algorithm: AlgorithmConfig = pydantic.Field(default=AlgorithmConfig(), validate_default=True)
    shaping: ShapingConfig = pydantic.Field(default=ShapingConfig(), validate_default=True)
    critic: CriticConfig = CriticConfig()
    teacher: TeacherConfig = TeacherConfig()
    pretrain: PretrainConfig = PretrainConfig()
    optimizer: OptimizerConfig = pydantic.Field(default=OptimizerConfig(), validate_default=True)
    lora: LoraConfig = LoraConfig()
    memory: MemoryConfig = MemoryConfig()
    update: UpdateConfig = UpdateConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    trajectories: TrajectoriesConfig = TrajectoriesConfig()
    monitoring: MonitoringConfig = MonitoringConfig()
    mesh: MeshConfig = MeshConfig()
    hosts: HostsConfig = HostsConfig()
    run: RunConfig = RunConfig()

    @pydantic.field_validator("rewards")
    @classmethod
    def _number_duplicate_labels(cls, rewards: tuple[RewardConfig, ...]) -> tuple[RewardConfig, ...]:
        """Numbers the rewards from Python that share a name, as all lambdas do, and the closures of one function."""
        labels = [reward.label for reward in rewards]
        numbered = []
        for index, reward in enumerate(rewards):
            duplicates = labels[:index].count(reward.label)
            if duplicates and isinstance(reward.name, InlineObject) and not reward.alias:
                reward = reward.model_copy(update={"alias": f"{reward.label}_{duplicates + 1}"})
            numbered.append(reward)
        return tuple(numbered)

    @pydantic.field_validator("algorithm")
    @classmethod
    def _correct_for_the_sampler(cls, algorithm: AlgorithmConfig, info: pydantic.ValidationInfo) -> AlgorithmConfig:
        rollout = info.data.get("rollout")
        sampler_differs = rollout and (rollout.quantization or rollout.max_staleness)
        if not sampler_differs or algorithm.is_supervised or "importance_level" in algorithm.model_fields_set:
            return algorithm
        return algorithm.model_copy(update={"importance_level": "token"})

    @pydantic.field_validator("shaping")
    @classmethod
    def _apply_preset(cls, shaping: ShapingConfig, info: pydantic.ValidationInfo) -> ShapingConfig:
        if not {"algorithm", "rollout", "rewards"} <= info.data.keys():
            return shaping
        correctness = next((reward.label for reward in correctness_rewards(info.data["rewards"])), None)
        defaults = shaping_defaults(info.data["algorithm"].name, info.data["rollout"].max_new_tokens, correctness)
        return ShapingConfig(**defaults | shaping.model_dump(exclude_unset=True))

    @pydantic.field_validator("optimizer")
    @classmethod
    def _apply_preset_rate(cls, optimizer: OptimizerConfig, info: pydantic.ValidationInfo) -> OptimizerConfig:
        defaults = optimizer_defaults(info.data["algorithm"].name) if "algorithm" in info.data else {}
        return optimizer.model_copy(update=defaults | optimizer.model_dump(include=set(defaults), exclude_unset=True))

    @pydantic.model_validator(mode="after")
    def _check_reward_names(self) -> Self:
        labels = [reward.label for reward in self.rewards]
        check_rewards(self.rewards, self.scoring)
        for key, name in (
            ("evaluation.reward", self.evaluation.reward),
            ("shaping.dynamic_reward", self.shaping.dynamic_reward),
        ):
            if name is None:
                continue
            label = RewardConfig(name=name).label
            if label not in labels:
                raise ConfigError(f"{key} is {name!r}, which is not among the rewards. {suggest(label, labels)}")
        return self

    @pydantic.model_validator(mode="after")
    def _check_dense_limit(self) -> Self:
        if self.shaping.dense_rewards and (self.evaluation.max_new_tokens or 0) > self.rollout.max_new_tokens:
            raise ConfigError(
                "With shaping.dense_rewards, evaluation.max_new_tokens cannot be above rollout.max_new_tokens."
            )
        return self

    def eval_rollout(self, *, greedy: bool) -> RolloutConfig:
        """Returns `rollout` with the evaluation's own length limit and sampling settings."""
        limit = self.evaluation.max_new_tokens or self.rollout.max_new_tokens
        changes = self.evaluation.model_dump(include={"temperature", "top_k", "top_p"}) | {
            "group_size": self.evaluation.samples,
            "min_p": 0.0,
            "max_staleness": 0,
            "first_token_temperature": None,
            "max_new_tokens": limit,
            "cache_tokens": self.rollout.cache_tokens and max(self.rollout.cache_tokens, limit),
        }
        if greedy:
            changes |= {"group_size": 1, "temperature": 0.0}
        return self.rollout.model_copy(update=changes)

    @property
    def eval_reward(self) -> str | None:
        """The label of the reward that the user has chosen for accuracy."""
        return self.evaluation.reward and RewardConfig(name=self.evaluation.reward).label

    @property
    def has_accuracy(self) -> bool:
        """Whether pairs are ranked, or some rows have a reward that judges correctness."""
        if self.algorithm.learns_pairs:
            return True
        recipes = [
            [reward for reward in self.rewards if reward.label in labels] for labels in self.scoring.recipes.values()
        ]
        return any(correctness_rewards(recipe, self.eval_reward) for recipe in recipes or [list(self.rewards)])

    @property
    def has_reference(self) -> bool:
        """Whether a KL term or a teacher needs the weights that the run started from."""
        return self.algorithm.kl_coef > 0 or (self.algorithm.teaches_itself and self.teacher.weights == "reference")

    @property
    def sampled(self) -> RolloutConfig:
        """The `rollout` section with the group size that is sampled: with `shaping.best_of`, more than is kept."""
        return self.rollout.model_copy(update={"group_size": self.shaping.best_of or self.rollout.group_size})

    @property
    def minibatch_size(self) -> int:
        rows = self.rollout.prompts * (1 if self.algorithm.is_supervised else self.rollout.group_size)
        return rows // self.algorithm.minibatches

    @property
    def longest_row(self) -> int:
        return self.data.max_prompt_tokens + self.rollout.max_new_tokens

    def longest_context(self, rollout: RolloutConfig) -> int:
        """Returns the most tokens of context that a turn of `rollout` can have; 0 without an environment."""
        return self.environment.max_context_tokens - rollout.max_new_tokens if self.environment.is_on else 0

    @property
    def critic_optimizer(self) -> OptimizerConfig:
        """The policy's optimiser and schedule, scaled to the critic's rate."""
        peak = self.optimizer.learning_rate
        final = self.optimizer.final_learning_rate
        rate = min(10 * peak, 1e-3) if self.critic.learning_rate is None else self.critic.learning_rate
        final_rate = rate * final / peak if final else final
        changes = {"learning_rate": rate, "final_learning_rate": final_rate, "ema_decay": None}
        return self.optimizer.model_copy(update=changes)

    def by_key(self) -> dict[str, Any]:
        """Returns every value, as JSON has it, under its dotted key."""
        sections = self.model_dump(mode="json")
        return {"rewards": sections.pop("rewards")} | {
            f"{section}.{key}": value for section, values in sections.items() for key, value in values.items()
        }

    def __repr__(self) -> str:
        return facts_line("Config", self._non_defaults())

    __str__ = __repr__

    def _repr_html_(self) -> str:
        changed = html_table("Config", self._non_defaults().items())
        all_keys = html_table("All keys", without_secrets(self.by_key()).items(), folded=True)
        return changed + all_keys

    def _non_defaults(self) -> dict[str, Any]:
        """Returns the keys that are not at their defaults."""
        return {
            f"{section}.{key}": value
            for section, values in without_secrets(self.model_dump(mode="json", exclude_defaults=True)).items()
            for key, value in (values.items() if isinstance(values, dict) else enumerate(values))
        }


def with_values(config: Config, section: str, **values: Any) -> Config:
    return config.model_copy(update={section: getattr(config, section).model_copy(update=values)})
