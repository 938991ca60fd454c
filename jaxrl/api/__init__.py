"""Gathers the public names, which `jaxrl/__init__.py` hands out."""

from jaxrl.api.functions import forward, load, run_training
from jaxrl.api.rollout import Rollout
from jaxrl.api.trainer import Trainer
from jaxrl.config.loading import load_config
from jaxrl.config.sections import Config
from jaxrl.memgen.generation import Memory
from jaxrl.rollout.generation import Completion
from jaxrl.rollout.rollout_model import RolloutModel

__all__ = [
    "Completion",
    "Config",
    "Memory",
    "Rollout",
    "RolloutModel",
    "Trainer",
    "forward",
    "load",
    "load_config",
    "run_training",
]
