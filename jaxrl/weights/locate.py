"""Finds the model folder for what a user names: a Hub id, a model folder, a run or a checkpoint."""

import os
from pathlib import Path

from jaxrl.errors import ModelError
from jaxrl.weights import buckets, hub
from jaxrl.weights.folders import MARKER, TUNING_FILE, by_step, checkpoints_in, kind_of, read_json


def locate(name: str | os.PathLike[str], files: tuple[str, ...]) -> Path:
    """Returns the folder on this machine that holds `config.json`. From the Hub, only matching `files` are fetched."""
    folder = buckets.as_path(name) if buckets.is_remote(name) else local_folder(name, files)
    kind = kind_of(folder)
    if kind == "memory" or (kind == "run" and kind_of(folder / "memory") == "memory"):
        raise ModelError(
            f"{name} holds a latent memory, not an ordinary model. Use it with jaxrl.generate, jaxrl.evaluate or "
            "jaxrl.Memory, or train it further with memory.stages."
        )
    if kind == "run":
        folder = newest_model(folder)
    elif not (folder / "config.json").exists():
        hint = " To train an adapter further, give it as lora.adapter." if any(folder.glob("adapter_*")) else ""
        raise ModelError(f"{name} is not a model folder: it has no config.json.{hint}")
    return local_folder(folder, files)


def newest_model(run: Path) -> Path:
    exported = read_json(run / MARKER).get("exported_step") if (run / "hf" / "config.json").exists() else None
    if checkpoints := checkpoints_in(run / "checkpoints"):
        # A checkpoint of only the trained weights needs its base model. An export that is as new needs nothing.
        is_superseded = (checkpoints[-1] / TUNING_FILE).exists() and checkpoints[-1].name == str(exported)
        return run / "hf" if is_superseded else checkpoints[-1]
    for folder in (run, *reversed(by_step(run / "exports"))):
        if (folder / "hf" / "config.json").exists():
            return folder / "hf"
    for stage in (run / "checkpoints").glob("*"):
        if stage_checkpoints := checkpoints_in(stage):
            best = stage / "best"
            example = best if best.exists() else stage_checkpoints[-1]
            raise ModelError(f"The run in {run} has not finished its memory. Resume it, or name one such as {example}.")
    raise ModelError(f"The run in {run} has saved no model yet, so it has no config.json.")


def local_folder(name: str | os.PathLike[str], files: tuple[str, ...]) -> Path:
    folder = buckets.as_path(name)
    if buckets.is_remote(folder):
        return buckets.local_model(folder)
    return folder if folder.exists() else hub.download(os.fspath(name), files)
