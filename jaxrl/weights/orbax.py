"""Pytrees as Orbax checkpoints."""

from pathlib import Path
from typing import Any

import jax

from jaxrl.errors import FolderError
from jaxrl.sharding.devices import is_out_of_memory


def write_tree(path: Path, tree: Any) -> None:
    import orbax.checkpoint as ocp

    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(path.resolve(), tree)


def read_tree(path: Path, wanted: Any, dtype: Any = None) -> Any:
    """Reads a tree with the shapes and shardings of `wanted`, in `dtype` or else as stored."""
    import orbax.checkpoint as ocp

    restore_args = jax.tree.map(
        lambda leaf: ocp.ArrayRestoreArgs(sharding=leaf.sharding, global_shape=leaf.shape, dtype=dtype), wanted
    )
    # Given the leaves themselves, Orbax would cast to their types.
    structure = jax.tree.map(lambda _: object(), wanted)
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            return checkpointer.restore(path.resolve(), item=structure, restore_args=restore_args)
    except Exception as error:  # Orbax reports a damaged file as a bare Exception.
        if is_out_of_memory(error):
            raise
        raise FolderError(f"Cannot read the Orbax checkpoint {path}: {str(error).splitlines()[0][:300]}") from error
