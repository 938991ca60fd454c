"""Holds all that a report shows of one run. It is read from the run's folder, and then grows with the run."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pydantic
import yaml

from jaxrl.credentials import for_sharing
from jaxrl.errors import FolderError
from jaxrl.reporting import log_file
from jaxrl.reporting.change_log import Change, read_changes
from jaxrl.reporting.groups import MAX_STEPS, GroupRecord, crowded_step
from jaxrl.reporting.history import MetricHistory
from jaxrl.reporting.warning_log import read_warnings
from jaxrl.settings import first_problem


@dataclasses.dataclass
class RunRecord:
    name: str
    config: dict[str, Any]
    """The run's config, without secrets."""
    history: MetricHistory
    warnings: Mapping[str, int]
    """Each warning, with the step after which it was first given."""
    groups: dict[int, list[str]] = dataclasses.field(default_factory=dict)
    """The groups of a few steps, spread over the run. They are kept as JSON, which is small and ready for the page."""
    changes: list[Change] = dataclasses.field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "RunRecord":
        """Reads a run's folder. It changes nothing there, so the run may be going on."""
        if not os.path.exists(folder / "config.yaml"):  # noqa: PTH110 (Path.exists raises for a name that is too long)
            problem = "has no config.yaml" if os.path.isdir(folder) else "is not a folder"  # noqa: PTH112
            raise FolderError(f"{folder} {problem}. Give the folder of a run, which is its run.dir.")
        history = MetricHistory(log_file.read(folder / "metrics.jsonl"))
        config = for_sharing(_read_config(folder / "config.yaml"))
        record = cls(name_of(folder), config, history, read_warnings(folder))
        record.read_groups(folder)
        record.changes += read_changes(folder)
        return record

    def read_groups(self, folder: Path) -> None:
        file = folder / "groups.jsonl"
        for number, line in log_file.numbered(file):
            try:
                self.add_groups([GroupRecord(**line)])
            except pydantic.ValidationError as error:
                problem = " ".join(first_problem(error))
                raise FolderError(f"{file}, line {number}: {problem}. Mend or remove that line.") from None

    def add_groups(self, groups: Iterable[GroupRecord]) -> None:
        for group in groups:
            self.groups.setdefault(group.step, []).append(group.to_json())
            if len(self.groups) > MAX_STEPS:
                del self.groups[crowded_step(sorted(self.groups))]


def name_of(folder: Path) -> str:
    return Path(os.path.abspath(folder)).name  # noqa: PTH100 (a link's own name is the one that its user knows)


def _read_config(file: Path) -> dict[str, Any]:
    """Reads a config without validating it, so that a run of another version can be shown."""
    try:
        content = file.read_bytes()
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(content, yaml.SafeLoader)):
            raise FolderError(f"{file} has YAML aliases, which no run writes, and which may expand without bound.")
        config = json.loads(json.dumps(yaml.safe_load(content), default=str, skipkeys=True))
    except OSError as error:
        raise FolderError(f"Cannot read {file}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise FolderError(f"{file} is not valid YAML: {' '.join(str(error).split())}.") from None
    if not isinstance(config, dict):
        raise FolderError(f"{file} should hold sections such as `model:` and `data:`.")
    return config
