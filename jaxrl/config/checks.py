"""Settings that are each valid, but cannot be trained with."""

import logging

from jaxrl.config.sections import Config
from jaxrl.errors import ConfigError

logger = logging.getLogger(__name__)


def check_for_training(config: Config) -> None:
    rollout, algorithm, optimizer, run = config.rollout, config.algorithm, config.optimizer, config.run
    if rollout.group_size == 1:
        raise ConfigError("rollout.group_size is 1, but GRPO compares completions of one prompt. Set it to 8, say.")
    if rollout.temperature == 0:
        raise ConfigError("rollout.temperature is 0, so a group's completions would all be the same. Set it to 1, say.")
    if rollout.top_k == 1:
        raise ConfigError(
            "rollout.top_k is 1, so a group's completions would all be the same. Raise it, or set it to 0."
        )
    if optimizer.schedule == "constant" and optimizer.final_learning_rate > 0:
        raise ConfigError("optimizer.final_learning_rate cannot apply to a constant rate. Set optimizer.schedule.")
    if optimizer.final_learning_rate > optimizer.learning_rate:
        raise ConfigError("optimizer.final_learning_rate is above optimizer.learning_rate. Lower it.")
    if (run.profile_step or 0) > run.steps:
        raise ConfigError(f"run.profile_step is {run.profile_step}, but run.steps is {run.steps}. Lower it.")
    if algorithm.kl_coef == 0 and algorithm.kl_estimator != "k3":
        raise ConfigError("algorithm.kl_estimator is set, but there is no KL term. Raise algorithm.kl_coef above 0.")
    if algorithm.kl_estimator == "k1":
        logger.warning("As a loss, k1 has an expected gradient of zero. Prefer algorithm.kl_estimator k3 or k2.")
