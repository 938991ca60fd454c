"""Pins a run's Hub models to the commits that it began with, wherever their branches go."""

import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrl.checkpoint.state import read_config
from jaxrl.config.sections import Config
from jaxrl.errors import error_prefix
from jaxrl.weights import buckets, folders, hub

# Maps each name, as the user gave it, to its pinned form. `config.yaml` has only the commits, which cannot tell
# a moved tag from another tag.
_FILE = "revisions.json"
_KEYS = ("critic.path", "teacher.path", "draft.path", "lora.adapter", "memory.weaver", "memory.trigger")


class _Resolved(str):
    """A config's value that remembers what it was resolved from, until the run has a folder to record that in."""

    record: dict[str, str]


def with_commits(config: Config) -> Config:
    """Gives each Hub model the commit that the run began with, or else the one that its name stands for now."""
    run = buckets.as_path(config.run.dir)
    names = dict(_hub_names(config))
    recorded = {}
    stored = {}
    if names and (run / "config.yaml").exists() and any((run / "checkpoints").glob("*")):
        recorded = _recorded(run)
        stored = dict(_hub_names(read_config(run)))
    for key, name in names.items():
        # A run that recorded no commit is held to its files by their fingerprints alone.
        if stored.get(key) == name and not hub.is_commit(hub.split(name)[1]):
            continue
        with error_prefix(key):
            pinned = recorded.get(name) or hub.pinned(name)
        resolved = _Resolved(hub.split(pinned)[1] if key == "model.path" else pinned)
        resolved.record = {name: pinned}
        if key == "model.path":
            model = config.model.model_copy(update={"path": hub.split(name)[0], "revision": resolved})
            config = config.model_copy(update={"model": model})
        else:
            config = _replaced(config, key.split("."), resolved)
    return config


def record_commits(run: Path, config: Config) -> None:
    values = [config.model.revision, *(name for _, name in _hub_names(config))]
    records: dict[str, str] = {}
    for value in values:
        if isinstance(value, _Resolved):
            records |= value.record
    if records:
        folders.write_json(run / _FILE, _recorded(run) | records)


def _recorded(run: Path) -> dict[str, str]:
    return folders.read_json(run / _FILE) if (run / _FILE).exists() else {}


def _hub_names(config: Config) -> Iterator[tuple[str, str]]:
    names: dict[str, str | None] = {"model.path": config.model.source}
    names |= {key: operator.attrgetter(key)(config) for key in _KEYS}
    names |= {f"rewards.{index}.path": reward.path for index, reward in enumerate(config.rewards)}
    return ((key, name) for key, name in names.items() if name and hub.is_hub_name(name))


def _replaced(node: Any, parts: list[str], value: str) -> Any:
    """Returns a copy of a config node, with `value` at the key whose `parts` are given."""
    if not parts:
        return value
    part, *rest = parts
    if isinstance(node, tuple):
        return tuple(_replaced(item, rest, value) if index == int(part) else item for index, item in enumerate(node))
    return node.model_copy(update={part: _replaced(getattr(node, part), rest, value)})
