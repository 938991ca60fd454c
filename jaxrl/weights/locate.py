"""From what a user names (a Hub id, a model folder, a run or a checkpoint) to a model folder."""

import functools
import os
import re
from pathlib import Path

from jaxrl.errors import ModelError
from jaxrl.weights.folders import checkpoints_of, kind_of

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(name: str | os.PathLike[str], files: tuple[str, ...]) -> Path:
    """Returns the folder that holds `config.json`. From the Hub, only the `files` that match are fetched."""
    folder = Path(name).expanduser()
    if not folder.exists():
        folder = _download(os.fspath(name), files)
    if kind_of(folder) == "run":
        saved = [*folder.glob("hf"), *checkpoints_of(folder)]
        if not saved:
            raise ModelError(f"The run in {name} has saved no model yet, so it has no config.json.")
        return saved[-1]
    if not (folder / "config.json").is_file():
        raise ModelError(f"{name} is not a model folder: it has no config.json.")
    return folder


@functools.cache
def _download(name: str, files: tuple[str, ...]) -> Path:
    import huggingface_hub

    if not _HUB_ID.fullmatch(name):
        raise ModelError(f"There is no folder {name}. Give a Hub id, or a folder that holds config.json.")
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(files)))
    except Exception as error:  # The Hub's client has no common base for refusals, bad ids and network faults.
        raise ModelError(
            f"There is no folder {name} with a config.json, and the Hugging Face Hub gave no such model "
            f"({str(error).strip().splitlines()[0]}). Check the name; a private or gated model needs `hf auth login`."
        ) from error
