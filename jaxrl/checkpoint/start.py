"""Keeps the choices that were made when a run began, such as the date, and that might come out otherwise today."""

import datetime
from pathlib import Path

from jaxrl.checkpoint.defaults import CHANGED_DEFAULTS, with_defaults_of
from jaxrl.checkpoint.revisions import with_commits
from jaxrl.checkpoint.state import read_config
from jaxrl.config.data_revisions import has_hub_data, with_data_commits
from jaxrl.config.sections import Config, with_values
from jaxrl.sharding import multihost
from jaxrl.sharding.devices import is_cpu_only
from jaxrl.weights import buckets, folders

# The sections whose `path` may be another run.
_MODELS = ("model", "critic", "teacher")


def with_fixed_start(config: Config) -> Config:
    """Returns the config with those choices filled in: from the run in `run.dir`, if there is one."""
    stored = stored_config(buckets.as_path(config.run.dir))
    for section in _MODELS:
        config = _with_fixed_checkpoint(config, section, stored)
    date = config.data.date or (stored and stored.data.date) or _today()
    config = with_values(config, "data", date=date)
    if stored is None:
        return _with_shapes_of_origin(config)
    # A job that is queued again may get another kind of processor.
    if config.model.dtype == "auto" and is_cpu_only():
        config = with_values(config, "model", dtype=stored.model.dtype)
    return _with_first_reward(with_split_of(stored, with_defaults_of(stored, config)), stored)


def with_hub_commits(config: Config) -> Config:
    """Pins each Hub model and data set to a commit. This may ask the Hub, so the config's own checks come first."""
    config = with_commits(config)
    if has_hub_data(config):
        config = with_data_commits(config, stored_config(buckets.as_path(config.run.dir)))
    return config


def stored_config(run: Path) -> Config | None:
    """Returns the config of a run that has been saved."""
    if folders.kind_of(run) != "run" or not (run / "config.yaml").exists():
        return None
    has_saved = any(any((run / name).glob("*")) for name in ("checkpoints", "exports"))
    return read_config(run) if has_saved else None


def with_split_of(stored: Config, config: Config) -> Config:
    """Keeps a run that split its rows by position on that split. Any other would hold out rows that it has seen."""
    return with_values(config, "data", holdout_seed=None) if stored.data.holdout_seed is None else config


def _today() -> datetime.date:
    return datetime.date.fromisoformat(multihost.on_first(lambda: datetime.date.today().isoformat()))


def _with_first_reward(config: Config, stored: Config) -> Config:
    """Keeps the first reward as the judge of correctness for a run of release 0.1.0, which chose it so."""
    first = config.rewards[0].label
    if stored.data.holdout_seed is not None:
        return config
    if config.run.keeps_most_accurate and not config.has_accuracy:
        config = with_values(config, "evaluation", reward=first)
    if config.algorithm.name == "dapo" and stored.shaping.dynamic_reward == first:
        config = with_values(config, "shaping", dynamic_reward=first)
    return config


def _with_shapes_of_origin(config: Config) -> Config:
    """Keeps those defaults of `run.init_from` without which its weights would not fit."""
    defaults = [default for default in CHANGED_DEFAULTS if default.shapes_weights and default.applies_to(config)]
    if not (defaults and config.run.init_from):
        return config
    origin = buckets.as_path(config.run.init_from)
    return with_defaults_of(read_config(origin), config, defaults) if (origin / "config.yaml").exists() else config


def _with_fixed_checkpoint(config: Config, section: str, stored: Config | None) -> Config:
    """Resolves a path to another run, or to its `best`, to the checkpoint that it meant when this run began."""
    name = getattr(config, section).path
    if not name or (section == "critic" and config.critic.head_name):  # That is read from the run's `critic/`.
        return config
    path = buckets.as_path(name)
    if not buckets.is_remote(path) and path.name == "best" and path.is_symlink():
        checkpoint = path.with_name(path.resolve().name)
    elif folders.kind_of(path) == "run" and (checkpoints := folders.checkpoints_in(path / "checkpoints")):
        checkpoint = checkpoints[-1]
    else:
        return config
    if not folders.is_checkpoint(checkpoint):
        return config
    if stored and (stored_name := getattr(stored, section).path):
        if stored_name == name:
            return config
        if buckets.as_path(stored_name).parent == checkpoint.parent:
            checkpoint = buckets.as_path(stored_name)
    return with_values(config, section, path=str(checkpoint))
