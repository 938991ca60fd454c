"""Resolves and downloads models on the Hugging Face Hub, which are named `org/name` or `org/name@revision`."""

import functools
import re
from pathlib import Path
from typing import Any

from jaxrl.errors import ConfigError, ModelError
from jaxrl.progress import BYTES, SlowTask

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w.+/-]+)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")


def is_hub_name(name: str) -> bool:
    """Whether `name` is a Hub id. A folder of the same name takes precedence."""
    return bool(_HUB_NAME.fullmatch(name)) and not Path(name).exists()


def is_commit(revision: str | None) -> bool:
    return bool(_COMMIT.fullmatch(revision or ""))


def split(name: str) -> tuple[str, str | None]:
    """Returns the repository and the revision. Any other name is returned whole."""
    repository, _, revision = name.partition("@")
    return (repository, revision or None) if is_hub_name(name) else (name, None)


def at_revision(name: str, revision: str | None) -> str:
    """Joins `model.path` and `model.revision`."""
    repository, path_revision = split(name)
    if revision and path_revision and path_revision != revision:
        raise ConfigError(
            f"model.revision is {revision}, but model.path names the revision {path_revision}. Give one of them."
        )
    if revision and is_hub_name(name):
        return f"{repository}@{revision}"
    # A run's stored config has its base's commit, and may be used with the run's result as `model.path`.
    if revision and not is_commit(revision):
        raise ConfigError(f"model.revision is {revision}, but it cannot apply: model.path ({name}) is no Hub id.")
    return name


def pinned(name: str) -> str:
    """Returns a Hub name with the commit that it stands for now. Any other name is returned as it is."""
    repository, revision = split(name)
    if not is_hub_name(name) or is_commit(revision):
        return name
    snapshot = _snapshot(name, ("config.json", "adapter_config.json"))
    return f"{repository}@{snapshot.name}"


def download(name: str, files: tuple[str, ...]) -> Path:
    """Downloads the matching `files`. All come from one commit, even if the branch moves between two calls."""
    if not is_hub_name(name):
        raise ModelError(f"There is no folder {name}. Give a Hub id, or a folder that holds {files[0]}.")
    return _snapshot(pinned(name), files)


@functools.cache
def _snapshot(name: str, files: tuple[str, ...]) -> Path:
    import huggingface_hub

    repository, revision = split(name)
    try:
        with SlowTask(f"Downloading {repository}", 0, BYTES) as task:
            folder = huggingface_hub.snapshot_download(
                repository, revision=revision, allow_patterns=list(files), tqdm_class=_bar_reporting_to(task)
            )
    except Exception as error:  # The Hub's client has no common base for refusals, bad ids and network faults.
        raise ModelError(
            f"There is no folder {repository}, and the Hugging Face Hub gave no such model"
            f"{f' at revision {revision}' if revision else ''} ({str(error).strip().splitlines()[0]}). "
            "Check the name; a private or gated model needs `hf auth login`."
        ) from error
    return Path(folder)


def _bar_reporting_to(task: SlowTask) -> Any:
    """Returns a kind of bar for the Hub's client that draws nothing, and passes its bytes on to `task`."""
    from huggingface_hub.utils import tqdm

    # The client may count the same bytes on two bars: as they arrive, and as they are written.
    bars: list[Any] = []

    class DownloadBar(tqdm):
        def __init__(self, *args: Any, **options: Any):
            super().__init__(*args, **options | {"disable": True})
            if options.get("unit") == "B":
                bars.append(self)

        def update(self, n: float | None = 1) -> None:
            with self.get_lock():
                self.n += n or 0
            if bars:
                task.update(int(max(bar.n for bar in bars)), int(min(bar.total or 0 for bar in bars)))

    return DownloadBar
