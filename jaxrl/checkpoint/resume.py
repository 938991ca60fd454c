"""Checks that a resumed job is the one that the run began as. Any other would mix two experiments in one history."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrl.config.sections import Config
from jaxrl.credentials import without_secrets
from jaxrl.errors import FolderError
from jaxrl.inline import PREFIX
from jaxrl.rewards.config import EndpointConfig

MAY_CHANGE = (
    "mesh.",
    "hosts.",
    "update.",
    "evaluation.",
    "trajectories.",
    "monitoring.",
    "critic.export",
    "model.attention",
    "model.expert_kernel",
    "model.dtype",
    *(f"teacher.{key}" for key in EndpointConfig.model_fields),
    "data.eval",
    "environment.url",
    "environment.timeout",
    "environment.concurrency",
    "data.max_eval_rows",
    "vision.replicate",
    "vision.skip_unreadable",
    "rollout.slots",
    "rollout.cache_tokens",
    *(f"run.{key}" for key in ("dir", "steps", "deterministic", "profile_step")),
    *(f"run.{key}" for key in ("save_every", "export_every", "eval_every", "log_every")),
    *(f"run.{key}" for key in ("keep_checkpoints", "keep_best", "max_checkpoints_gib")),
)


def resume_keys(config: Config) -> dict[str, Any]:
    """Returns the settings that have to stay the same when a run is resumed, by config key."""
    # An edited reward is reported, not refused, so the fingerprint in its name is left out.
    rewards = [
        reward.resume_keys | {"name": re.sub(f"^{PREFIX}\\w+>", "<python>", reward.name)} for reward in config.rewards
    ]
    values = config.by_key() | {"rewards": rewards}
    if not config.data.date:  # Release 0.1.0 stored none.
        del values["data.date"]
    if config.model.revision is None:  # A run that recorded no commit can be given the one that it began with.
        del values["model.revision"]
    return without_secrets({key: value for key, value in values.items() if not key.startswith(MAY_CHANGE)})


def check_unchanged(before: Mapping[str, Any], now: Mapping[str, Any], what: str, config: Config, run: Path) -> None:
    """Raises `FolderError` if a key that is in both `before` and `now` has changed its value."""
    changes = [
        f"{key} was {before[key]!r} and is now {value!r}"
        for key, value in now.items()
        if before.get(key, value) != value
    ]
    if changes:
        override = f"model.path={run}" if config.memory.is_on else f"run.init_from={run}"
        raise FolderError(
            f"run.dir ({run}) holds a run with other {what}: {'; '.join(changes)}. "
            f"Choose another run.dir; to start there from this run's state, add {override}."
        )
