"""A job's scorer, with the reward models that it needs."""

from types import ModuleType

from jax.sharding import Mesh

from jaxrl.config.sections import Config
from jaxrl.data.encoder import Encoder
from jaxrl.data.vision.processor import Processor
from jaxrl.errors import naming_key
from jaxrl.rewards.scorer import Scorer
from jaxrl.sharding.devices import Device
from jaxrl.training.reward_models.classifier import Classifier
from jaxrl.training.reward_models.grader import open_graders
from jaxrl.training.reward_models.judge import LocalJudge


def open_scorer(config: Config, encoder: Encoder, mesh: Mesh, modules: dict[str, ModuleType]) -> Scorer:
    """Opens the reward models and their tokenizers. `Scorer.load` reads their weights."""
    graders, has_pictures = open_graders(config, Device.at_hand()), encoder.sees and config.vision.image_columns != ()
    for grader in (grader for grader in graders if has_pictures and grader.saved.spec.vision):
        with naming_key(f"{grader.key}.path"):
            Processor.open(grader.saved, "image")
    models = [LocalJudge(it, mesh, encoder.date) if it.is_judge else Classifier(it, mesh, encoder) for it in graders]
    dense_limit = config.rollout.max_new_tokens if config.shaping.dense_rewards else None
    column, scoring = config.data.answer_column, config.scoring
    return Scorer(config.rewards, column, dense_limit, modules, scoring=scoring, encoder=encoder, models=models)
