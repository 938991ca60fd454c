"""Lists the defaults that have changed between releases. A run keeps the values that it began with."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from jaxrl.config.sections import Config, with_values


class ChangedDefault(NamedTuple):
    section: str
    key: str
    former: Any
    """What a run had if it was stored without the key."""
    matters: Callable[[Config], Any]
    shapes_weights: bool = False
    """Whether a run that starts from another's state needs that one's value too."""

    def applies_to(self, config: Config) -> bool:
        """Returns whether the key matters to `config`, which leaves it to its default."""
        return bool(self.matters(config)) and self.key not in getattr(config, self.section).model_fields_set

    def set_in(self, config: Config, value: Any) -> Config:
        return with_values(config, self.section, **{self.key: value})


CHANGED_DEFAULTS = (
    ChangedDefault("algorithm", "clip_high", 0.2, lambda config: config.algorithm.name == "cispo"),
    ChangedDefault("rollout", "mask_replay", False, lambda config: config.rollout.has_filter),
    ChangedDefault(
        "lora", "experts", False, lambda config: config.lora.rank and not config.lora.adapter, shapes_weights=True
    ),
)


def with_former_defaults(stored: Config) -> Config:
    """Fills in the keys that a stored config lacks, as the release that wrote it behaved."""
    for default in CHANGED_DEFAULTS:
        if default.applies_to(stored):
            stored = default.set_in(stored, default.former)
    return stored


def with_defaults_of(stored: Config, config: Config, defaults: Iterable[ChangedDefault] = CHANGED_DEFAULTS) -> Config:
    """Keeps a run's value for each of these keys that `config` leaves to its default."""
    for default in defaults:
        if default.applies_to(config) and default.matters(stored):
            config = default.set_in(config, getattr(getattr(stored, default.section), default.key))
    return config
