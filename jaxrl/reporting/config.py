"""Configures what the report shows, and which other loggers get a run's metrics."""

import importlib.util
from typing import Annotated, Self

import pydantic
from pydantic import NonNegativeInt, PositiveInt

from jaxrl.errors import ConfigError
from jaxrl.settings import BaseConfig

_Name = Annotated[str, pydantic.Field(min_length=1)]


class MonitoringConfig(BaseConfig):
    """The report, TensorBoard and Weights & Biases. All of it may change on a resume. See docs/monitoring.md."""

    groups: NonNegativeInt = 2
    """How many of a step's groups of completions are shown in the report and the loggers' tables; 0 for none."""
    groups_every: PositiveInt | None = None
    """Steps between those whose groups are shown. By default eight steps are shown each time the run doubles in
    length. The first and the last always are."""
    tensorboard: bool = False
    """Writes TensorBoard's event files, to `tensorboard/` in the run's folder."""
    wandb: bool = False
    """Logs to Weights & Biases. It needs the `wandb` extra."""
    entity: _Name | None = None
    """The user or team at Weights & Biases; by default that of `WANDB_ENTITY` or of the login."""
    project: Annotated[str, pydantic.Field(pattern=r"^[^/\\#?%:]+$", max_length=128)] | None = None
    """The Weights & Biases project; by default `WANDB_PROJECT`, or else `jaxrl`."""
    group: _Name | None = None
    """The Weights & Biases group of runs; by default `WANDB_RUN_GROUP`, or else none."""
    name: _Name | None = None
    """The run's name at Weights & Biases; by default `WANDB_NAME`, or else the name of its folder."""

    @pydantic.model_validator(mode="after")
    def _check_use(self) -> Self:
        for key in ("entity", "project", "group", "name"):
            if getattr(self, key) and not self.wandb:
                raise ConfigError(
                    f"monitoring.{key} cannot apply: it is for Weights & Biases. Set monitoring.wandb: true."
                )
        if self.groups_every and not self.groups:
            raise ConfigError("monitoring.groups_every cannot apply: monitoring.groups is 0.")
        return self

    def check_installed(self) -> None:
        for key, package, name in (("tensorboard", "tensorboardX", "tensorboardx"), ("wandb", "wandb", "wandb")):
            # Weights & Biases leaves folders named wandb about, which Python takes for packages without a file.
            if getattr(self, key) and not getattr(importlib.util.find_spec(package), "origin", None):
                raise ConfigError(f"monitoring.{key} is true, but {package} is not installed. Run: pip install {name}")

    def shows_groups_at(self, step: int) -> bool:
        """Returns whether this step's groups are shown.

        The default interval grows with the step, so it needs no knowledge of the run's length. It keeps 90 of 10,000.
        """
        interval = self.groups_every or 2 ** max(step.bit_length() - 4, 0)
        return step == 1 or step % interval == 0
