"""Builds a job's `RewardManager`, with the reward models that it needs."""

from types import ModuleType

from jax.sharding import Mesh

from jaxrl.config.sections import Config
from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.vision.processor import ImageProcessor
from jaxrl.errors import error_prefix
from jaxrl.rewards.manager import RewardManager
from jaxrl.sharding.devices import Device
from jaxrl.workers.reward_models.classifier import RewardModel
from jaxrl.workers.reward_models.judge import LocalJudge
from jaxrl.workers.reward_models.spec import open_reward_models


def open_reward_manager(
    config: Config, encoder: PromptEncoder, mesh: Mesh, modules: dict[str, ModuleType]
) -> RewardManager:
    """Opens the reward models and their tokenizers. `RewardManager.load` reads their weights."""
    reward_models = open_reward_models(config, Device.local())
    has_media = encoder.is_multimodal and config.vision.image_columns != ()
    for spec in reward_models:
        if has_media and spec.saved.spec.vision:
            with error_prefix(f"{spec.key}.path"):
                ImageProcessor.open(spec.saved, "image")
    models = [
        LocalJudge(spec, mesh, encoder.date) if spec.is_judge else RewardModel(spec, mesh, encoder)
        for spec in reward_models
    ]
    dense_limit = config.rollout.max_new_tokens if config.shaping.dense_rewards else None
    column = config.data.answer_column
    scoring = config.scoring
    return RewardManager(
        config.rewards,
        column,
        dense_limit,
        modules,
        scoring=scoring,
        encoder=encoder,
        models=models,
        has_factory=bool(config.environment.factory),
    )
