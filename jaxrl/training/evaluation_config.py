"""Works out which model `jaxrl evaluate` scores, and with which settings."""

import logging
from collections.abc import Sequence
from pathlib import Path

from jaxrl.checkpoint.start import stored_config, with_split_of
from jaxrl.checkpoint.state import read_config
from jaxrl.config.loading import load_config
from jaxrl.config.sections import Config, with_values
from jaxrl.config.shipped import shipped_configs
from jaxrl.errors import ConfigError
from jaxrl.weights import buckets, folders

logger = logging.getLogger(__name__)
# A stored config has what was chosen for the machine that trained.
_CHOSEN_AGAIN = (
    "model.attention=auto",
    "model.expert_kernel=auto",
    "rollout.slots=null",
    "rollout.cache_tokens=null",
    "mesh=null",
    "lora=null",
)


def evaluation_config(file: str | None, arguments: Sequence[str]) -> Config:
    """Returns the config for a command line, whose `arguments` are overrides and perhaps a model.

    Given a run, as that model or by its config file, the run's trained model is evaluated.
    """
    models = [argument for argument in arguments if "=" not in argument and not _is_config(argument)]
    overrides = [argument for argument in arguments if argument not in models]
    if len(models) > 1:
        raise ConfigError(f"{models[1]!r} is not an override, and the model is {models[0]}. Write section.key=value.")
    model_override = [f"model.path={model}" for model in models]
    if file is None and models:
        folder = _trained_in(buckets.as_path(models[0]))
    else:
        folder = _holder_of(buckets.as_path(file)) if file else None
    if folder is None:
        config = load_config(file, [*model_override, *overrides])
    else:
        config = _load_stored(folder, [*model_override, *overrides])
    # Another split would score a model on rows that it was trained on.
    trained_in = _trained_in(buckets.as_path(config.model.path))
    stored = read_config(trained_in) if trained_in else stored_config(buckets.as_path(config.run.dir))
    return config if stored is None else _with_held_out_rows(stored, config)


def _load_stored(folder: Path, overrides: Sequence[str]) -> Config:
    run = next((path for path in (folder, *list(folder.parents)[:3]) if folders.kind_of(path) == "run"), folder)
    paths = [f"model.path={folder}", f"run.dir={run}"]
    with buckets.local_file(folder / "config.yaml") as file:
        return load_config(file, [*_CHOSEN_AGAIN, *paths, *overrides])


def _with_held_out_rows(stored: Config, config: Config) -> Config:
    """Makes `config` hold out the rows that the `stored` run did, and warns if it asks for others."""
    if not config.data.holdout or config.data.train != stored.data.train:
        return config
    if stored.data.holdout_seed is None:
        config = with_values(with_split_of(stored, config), "run", seed=stored.run.seed)
    elif "holdout_seed" not in config.data.model_fields_set:
        config = with_values(config, "data", holdout_seed=stored.data.holdout_seed)
    if config.data.holdout > stored.data.holdout or config.data.holdout_seed != stored.data.holdout_seed:
        logger.warning("The run in %s was trained on some of the rows that data.holdout now takes.", stored.run.dir)
    return config


def _is_config(name: str) -> bool:
    return name.endswith((".yaml", ".yml")) or (name in shipped_configs() and not Path(name).is_dir())


def _holder_of(file: Path) -> Path | None:
    """Returns the run or checkpoint whose config this is."""
    folder = file.parent if file.name == "config.yaml" else file
    return folder if _has_config(folder) else None


def _trained_in(model: Path) -> Path | None:
    """Returns the checkpoint or run that has a model's config: an export's is its run's."""
    if not model.exists():
        return None
    return next(filter(_has_config, (model, *list(model.parents)[:3])), None)


def _has_config(folder: Path) -> bool:
    return (folder / "config.yaml").exists() and folders.kind_of(folder) is not None
