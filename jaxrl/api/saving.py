"""Saves a trainer's model to a folder of the user's choice. Saving again never deletes a file of theirs."""

from pathlib import Path

from jaxrl.checkpoint.export import export
from jaxrl.errors import FolderError
from jaxrl.training.loop import TrainLoop
from jaxrl.weights import buckets, folders
from jaxrl.weights.atomic import staged

_RECORD = ".jaxrl-saved.json"


def save_result(loop: TrainLoop, folder: Path) -> Path:
    """Exports the model to `folder`. An adapter and a critic go into folders of their own, inside it."""
    if buckets.is_remote(folder):
        raise FolderError(f"save writes to this machine's disks, not to {folder}. A bucket can be the run.dir.")
    if any(folder.resolve() == saved.folder.resolve() for saved in loop.models.saved.values()):
        raise FolderError(f"{folder} holds a model that this run starts from, and still needs. Choose another folder.")
    _check_replaceable(folder)
    # Nothing of an earlier save may stay: it may have been another trainer's, with other parts.
    with staged(folder, swap=True) as staging:
        model = export(staging, loop.job, loop.models, loop.state, moves_to=folder)["trained model"]
        for path in list(model.iterdir()):
            path.rename(staging / path.name)
        model.rmdir()
        folders.write_json(staging / _RECORD, {"files": sorted(_contents(staging))})
    return folder


def _check_replaceable(folder: Path) -> None:
    """Checks that the folder is vacant, or holds only what an earlier save wrote."""
    if not (folder / _RECORD).is_file():
        folders.require_vacant(folder)
        return
    written = folders.read_json(folder / _RECORD).get("files", ())
    others = _contents(folder) - {_RECORD, *written}
    if others:
        raise FolderError(f"{folder} holds {min(others)}, which save did not write. Move it, or choose another folder.")


def _contents(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}
