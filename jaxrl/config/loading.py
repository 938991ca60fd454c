"""Builds a `Config` from a YAML file and `section.key=value` overrides."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pydantic

from jaxrl.config import yaml_text
from jaxrl.config.peer_keys import find_peer_key
from jaxrl.config.sections import Config
from jaxrl.config.shipped import shipped_configs, with_shipped_data
from jaxrl.credentials import as_stored, with_secrets
from jaxrl.data.config import Source
from jaxrl.data.escapes import escape_in_setting
from jaxrl.data.readers.in_memory import as_sources
from jaxrl.data.readers.problems import DEFAULT_PROBLEMS
from jaxrl.envs.config import INSTANCE_KEYS
from jaxrl.errors import ConfigError, suggest
from jaxrl.rewards.config import RewardConfig
from jaxrl.settings import BaseConfig, first_problem
from jaxrl.weights.folders import MARKER

MAX_FILE_BYTES = 2**20
_SOURCE_KEY = re.compile(r"data\.(train|eval)(\.\d+)?")
_MAIN_KEYS = {"model": "path", "data": "train", "algorithm": "name"}


def load_config(file: str | os.PathLike[str] | None = None, overrides: Sequence[str] = (), **sections: Any) -> Config:
    """Returns a job's config, checked key by key. Each argument overrides those before it.

    Args:
        file: A YAML file, or the name of a shipped config, such as "quickstart".
        overrides: Settings such as `"optimizer.learning_rate=1e-5"`, whose values are YAML, or text as typed.
        sections: Settings as Python values, such as `algorithm={"loss": my_loss}`. `model`, `data`, `rewards`
            and `algorithm` may be just the model's path, the rows to train on, one reward and the preset's name.
    """
    tree = {} if file is None else _read_config(os.fspath(file))
    if "rewards" in tree:
        tree["rewards"] = _as_reward_list(tree["rewards"])
    revisions = [(node, node.get(key), key, node.pop("revision")) for node, key in _with_revisions(tree)]
    for override in overrides:
        _apply_override(tree, override)
    for name, values in sections.items():
        section = _expand_shorthand(name, values)
        _check_escapes(section, name)
        _assign(tree, name, section)
    # A revision in the file belongs to the file's repository, so it is put back only if that was not overridden.
    for node, path, key, revision in revisions:
        if node.get(key) == path:
            node.setdefault("revision", revision)
    _add_default_problems(tree)
    return validated(with_secrets(tree))


def _add_default_problems(tree: dict[str, Any]) -> None:
    """Lets another library's environment do without `data.train`, since most make their own problems."""
    environment = tree.get("environment")
    data = tree.get("data") or {}
    is_adapted = isinstance(environment, dict) and (environment.get("api") or environment.get("factory"))
    if is_adapted and isinstance(data, dict) and data.get("train") is None:
        tree["data"] = data | {"train": DEFAULT_PROBLEMS}


def _apply_override(tree: dict[str, Any], override: str) -> None:
    typed_key, equals, text = override.partition("=")
    key = typed_key.strip()
    if not equals or not key:
        is_config = override.endswith((".yaml", ".yml")) or override in shipped_configs()
        hint = f"Write --config {override}." if is_config else "Write section.key=value, such as run.steps=10."
        raise ConfigError(f"{override!r} is not an override. {hint}")
    if key.startswith("rewards."):
        _spell_out_rewards(tree)
    if typed_key.endswith(" "):
        text = text.strip()
    value = yaml_text.parse_override(key, text)
    _assign(tree, key, _as_reward_list(value) if key == "rewards" else value)


def _as_reward_list(value: Any) -> Any:
    """Lets one reward stand for a list of it."""
    is_one_reward = isinstance(value, str) or callable(value) or (type(value) is dict and "name" in value)
    return [value] if is_one_reward else value


def _spell_out_rewards(tree: dict[str, Any]) -> None:
    """Writes the default reward, and those given by a bare name, as mappings, so that an override can set a key."""
    environment = tree.get("environment")
    has_score = isinstance(environment, dict) and any(map(environment.get, INSTANCE_KEYS))
    default_reward = "environment" if has_score else "exact_match"
    rewards = tree.get("rewards") or [default_reward]
    if isinstance(rewards, list):
        tree["rewards"] = [{"name": reward} if isinstance(reward, str) else reward for reward in rewards]


def _with_revisions(tree: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Returns each mapping that has a `revision`, and the key of the path that it belongs to."""
    data = tree["data"] if isinstance(tree.get("data"), dict) else {}
    sources = [data.get("train"), data.get("eval")]
    sources += [source for listed in sources if isinstance(listed, list) for source in listed]
    nodes = [(tree.get("model"), "path"), (tree.get("pretrain"), "data"), *((source, "path") for source in sources)]
    # A YAML alias makes two sources one mapping.
    by_id = {id(node): (node, key) for node, key in nodes if isinstance(node, dict) and "revision" in node}
    return list(by_id.values())


def _check_escapes(value: Any, key: str) -> None:
    """Refuses backslashes that a Python string has turned into control characters, as YAML's double quotes do."""
    if isinstance(value, dict | list | tuple):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            _check_escapes(inner, f"{key}.{name}")
    elif isinstance(value, str):
        source = json.dumps(value, ensure_ascii=False).replace(r"\u0007", r"\a").replace(r"\u000b", r"\v")
        if escape := escape_in_setting(source):
            raise ConfigError(f'{key} has {escape} in a Python string. Write a raw string, as in r"{escape.text}".')


def _expand_shorthand(section: str, value: Any) -> Any:
    """Returns a section that was passed from Python as YAML would have it."""
    if value is None or isinstance(value, BaseConfig):
        return value
    if section == "rewards":
        return _as_reward_list(value)
    if section in _MAIN_KEYS and type(value) is not dict:
        value = {_MAIN_KEYS[section]: value}
    if section == "data":
        return {
            key: as_sources(item, f"data.{key}") if key in ("train", "eval") else item for key, item in value.items()
        }
    return value


def validated(tree: dict[str, Any]) -> Config:
    # A section whose keys are all commented out reads as null.
    sections = {name: value for name, value in tree.items() if value is not None or name not in Config.model_fields}
    try:
        return Config.model_validate({"model": {}} | sections)
    except pydantic.ValidationError as error:
        raise ConfigError(_explain(error)) from None


def dump_config(config: Config) -> str:
    return yaml_text.dump(as_stored(config.model_dump(mode="json")))


def _read_config(name: str) -> dict[str, Any]:
    """Reads a config by path or by name. The user's own file comes before a shipped config of the same name."""
    file = Path(name)
    shipped = shipped_configs()
    if name in shipped and not file.is_file():
        return with_shipped_data(read_yaml(shipped[name]))
    if not os.path.lexists(file.expanduser()) and (name == file.stem or file.stem in shipped):
        raise ConfigError(
            f"There is no config file {name}, nor a shipped config of that name. {suggest(file.stem, shipped)}"
        )
    is_stored = file.name == "config.yaml" and os.path.lexists(file.expanduser().with_name(MARKER))
    return read_yaml(file, is_typed=not is_stored)


def read_yaml(file: Path, *, is_typed: bool = False) -> dict[str, Any]:
    """Reads a config file. With `is_typed`, a person wrote it, so it is also checked for slips of quoting."""
    try:
        with file.expanduser().open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the config {file}: {error.strerror}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(f"The config {file} is larger than the limit of 1 MiB.")
    tree = yaml_text.parse(content, str(file), is_typed=is_typed)
    if not isinstance(tree, dict | None):
        raise ConfigError(f"{file} should hold sections such as `model:` and `data:`.")
    return tree or {}


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    """Sets a dotted key. A number picks an entry of a list, and a mapping is merged into the one that is there."""
    if isinstance(value, dict) and value:
        for name, inner in value.items():
            _assign(tree, f"{key}.{name}", inner)
        return
    node: Any = tree
    *parents, last = key.split(".")
    for depth, part in enumerate(parents, 1):
        index = _index(node, part, key)
        if isinstance(node, dict) and node.get(index) is None:
            node[index] = {}
        if isinstance(node[index], str) and _SOURCE_KEY.fullmatch(".".join(parents[:depth])):
            node[index] = {"path": node[index]}
        node = node[index]
    node[_index(node, last, key)] = os.fspath(value) if isinstance(value, os.PathLike) else value


def _index(node: Any, part: str, key: str) -> str | int:
    if isinstance(node, dict):
        return part
    if not isinstance(node, list):
        raise ConfigError(f"Cannot set {key}: what comes before .{part} is a plain value, not a section.")
    if not (part.isdecimal() and int(part) < len(node)):
        raise ConfigError(f"Cannot set {key}: .{part} should be a place in a list of {len(node)}, counted from 0.")
    return int(part)


def _explain(error: pydantic.ValidationError) -> str:
    # A misspelt key often leaves a required one missing, and the misspelling is what to report.
    unknown = next((fault for fault in error.errors() if fault["type"] == "extra_forbidden"), None)
    if unknown is None:
        key, problem = first_problem(error)
        message = f"{key} {problem}."
        if (key, problem) == ("model.path", "is missing"):
            message += " Set it to a Hub id or a folder, or give a config, such as quickstart."
        return message
    parent = "".join(f"{part}." for part in unknown["loc"][:-1])
    name = str(unknown["loc"][-1])
    return f"{parent}{name} is not a config key. {_peer_hint(parent, name, unknown['input']) or _hint(parent, name)}"


def _peer_hint(parent: str, name: str, value: Any) -> str | None:
    """Names our key for one of TRL's or verl's, also for one of TRL's that was put into the right section."""
    if whole := find_peer_key(parent + name, value):
        return whole.hint
    field = find_peer_key(name)
    return field.hint if field and any(key.startswith(parent) for key in field.ours) else None


def _hint(parent: str, name: str) -> str:
    siblings = [key.removeprefix(parent) for key in _keys(parent) if key.rpartition(".")[0] == parent[:-1]]
    elsewhere = [key for key in _keys(parent) if key.endswith(f".{name}") and f"{name}s" not in siblings]
    if parent == "data." and name in Source.model_fields:
        elsewhere = [f"data.train.{name}"]
    hint = f"Did you mean {elsewhere[0]}?" if elsewhere else suggest(name, siblings, prefix=parent)
    if "epoch" in name and parent != "algorithm.":
        hint = "For passes over the data, write run.steps: 2 epochs, say."
    return hint


def _keys(parent: str) -> Iterator[str]:
    """Yields every dotted key, with those of the source or reward that `parent` names, if it names one."""
    for section, field in Config.model_fields.items():
        yield section
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseConfig):
            yield from (f"{section}.{name}" for name in field.annotation.model_fields)
    if _SOURCE_KEY.fullmatch(parent[:-1]):
        yield from (parent + name for name in Source.model_fields)
    if parent.startswith("rewards."):
        yield from (parent + name for name in RewardConfig.model_fields)
