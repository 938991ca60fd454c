"""The run config, and those of its sections that no lower folder owns."""

from typing import Annotated, Literal, Self

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxrl.data.config import DataConfig
from jaxrl.errors import ConfigError, suggest
from jaxrl.kernels.attention import Kernel
from jaxrl.losses.kl import KLEstimator
from jaxrl.rewards.config import RewardConfig
from jaxrl.rollout.config import RolloutConfig
from jaxrl.settings import Settings
from jaxrl.sharding.mesh import MeshConfig

_Decay = Annotated[float, pydantic.Field(ge=0, lt=1)]


class ModelConfig(Settings):
    path: str = pydantic.Field(min_length=1)
    """A Hub id, a Hugging Face or Orbax folder, a run folder or one of its checkpoints."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute type. `auto` is bfloat16 where the device has it. Trained weights are always float32."""
    attention: Kernel = "plain"
    """The attention kernel for prefill and training. `cudnn` needs bfloat16 and an NVIDIA GPU."""


class AlgorithmConfig(Settings):
    name: Literal["grpo"] = "grpo"
    """The preset."""
    kl_coef: NonNegativeFloat = 0.0
    """The weight of the KL divergence from the initial model. At 0, no reference is loaded."""
    kl_estimator: KLEstimator = "k3"
    """How that divergence is estimated from sampled tokens."""


class OptimizerConfig(Settings):
    learning_rate: NonNegativeFloat = 1e-6
    """The peak rate of AdamW."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after the warm-up, to reach `final_learning_rate` at `run.steps`."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises from 0."""
    final_learning_rate: NonNegativeFloat = 0.0
    """Where a linear or cosine schedule ends."""
    betas: tuple[_Decay, _Decay] = (0.9, 0.95)
    """The decay of Adam's two moments."""
    eps: PositiveFloat = 1e-8
    """Adam's epsilon."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled decay of matrices; never of biases or norm scales."""
    max_grad_norm: PositiveFloat | None = 1.0
    """The gradient is scaled down to this global norm; null for no limit."""


class LoraConfig(Settings):
    rank: Literal[0] = 0
    """0 trains all weights, which is the only choice so far."""


class UpdateConfig(Settings):
    pack_tokens: PositiveInt | None = None
    """Tokens that each shard of the batch takes through the model at once; by default chosen from device memory."""
    remat: bool | None = None
    """Whether layers are recomputed in the backward pass; by default only if memory is short."""


class EvaluationConfig(Settings):
    reward: str | None = None
    """The reward whose mean is `eval/accuracy`; by default the first."""


class RunConfig(Settings):
    dir: str = pydantic.Field(default="runs/default", min_length=1)
    """Where the run is kept. A run that is there already is resumed."""
    steps: PositiveInt = 100
    """Rollouts to train on. The data repeats as needed."""
    seed: int = pydantic.Field(default=0, ge=0, lt=2**32)
    """Decides the order of the data and every sample."""
    save_every: NonNegativeInt = 100
    """Steps between checkpoints. The last step is always saved; 0 saves only that."""
    keep_checkpoints: PositiveInt = 3
    """How many of the newest checkpoints are kept."""
    eval_every: NonNegativeInt = 100
    """Steps between evaluations. There is always one before the first step and one after the last."""
    profile_step: PositiveInt | None = None
    """A step to trace with JAX's profiler, into `profile/` in the run's folder."""


class Config(Settings):
    """A whole job."""

    model: ModelConfig
    data: DataConfig = DataConfig()
    rewards: tuple[RewardConfig, ...] = pydantic.Field(default=(RewardConfig(name="exact_match"),), min_length=1)
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoraConfig = LoraConfig()
    update: UpdateConfig = UpdateConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    mesh: MeshConfig = MeshConfig()
    run: RunConfig = RunConfig()

    @pydantic.model_validator(mode="after")
    def _check_reward_names(self) -> Self:
        labels = [reward.label for reward in self.rewards]
        for index, label in enumerate(labels):
            if label in (*labels[:index], "mean", "std", "unscored", "tied_groups"):
                raise ConfigError(f"rewards.{index}.name: the metric reward/{label} is taken. Rename the function.")
        if self.eval_reward not in labels:
            raise ConfigError(
                f"evaluation.reward is {self.evaluation.reward!r}, which is not among the rewards. "
                f"{suggest(self.eval_reward, labels)}"
            )
        return self

    @property
    def eval_reward(self) -> str:
        return RewardConfig(name=self.evaluation.reward or self.rewards[0].name).label
