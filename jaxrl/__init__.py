"""Reinforcement-learning post-training for Hugging Face language models, in JAX and Flax.

Only the names below are public. They are imported on first use, so that a command's `--help` need not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxrl.errors import JaxrlError

if TYPE_CHECKING:
    from jaxrl.api import (
        Completion,
        Config,
        Memory,
        Rollout,
        RolloutModel,
        Trainer,
        forward,
        load,
        load_config,
        run_training,
    )

__version__ = "0.1.0"
__all__ = [
    "Completion",
    "Config",
    "JaxrlError",
    "Memory",
    "Rollout",
    "RolloutModel",
    "Trainer",
    "forward",
    "load",
    "load_config",
    "run_training",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'jaxrl' has no attribute {name!r}")
    return getattr(importlib.import_module("jaxrl.api"), name)


def __dir__() -> list[str]:
    return __all__
