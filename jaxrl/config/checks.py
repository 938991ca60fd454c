"""Settings that are each valid, but cannot be trained with."""

import logging

from jaxrl.config.sections import Config
from jaxrl.errors import ConfigError

logger = logging.getLogger(__name__)


def check_for_training(config: Config) -> None:
    rollout, algorithm, optimizer, run = config.rollout, config.algorithm, config.optimizer, config.run
    faults = {
        "rollout.group_size is 1, but GRPO compares completions of the same prompt. Set it to 2 or more, such as 8.": (
            rollout.group_size == 1
        ),
        "rollout.temperature is 0, so a group's completions would all be the same. Set it above 0, such as 1.0.": (
            rollout.temperature == 0
        ),
        "rollout.top_k is 1, so a group's completions would all be the same. Raise it, or set 0 for no limit.": (
            rollout.top_k == 1
        ),
        "optimizer.final_learning_rate cannot apply to a constant rate. Set optimizer.schedule to linear or cosine.": (
            optimizer.schedule == "constant" and optimizer.final_learning_rate > 0
        ),
        "optimizer.final_learning_rate is above optimizer.learning_rate. Lower it.": (
            optimizer.final_learning_rate > optimizer.learning_rate
        ),
        f"run.profile_step is {run.profile_step}, after the last of run.steps ({run.steps}). Lower it.": (
            (run.profile_step or 0) > run.steps
        ),
        f"algorithm.kl_estimator is {algorithm.kl_estimator}, but there is no KL term. Raise algorithm.kl_coef.": (
            algorithm.kl_coef == 0 and algorithm.kl_estimator != "k3"
        ),
    }
    for message, applies in faults.items():
        if applies:
            raise ConfigError(message)
    if algorithm.kl_estimator == "k1":
        logger.warning("As a loss, k1 has an expected gradient of zero. Prefer algorithm.kl_estimator k3 or k2.")
