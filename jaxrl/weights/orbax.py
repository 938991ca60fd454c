"""Pytrees as Orbax checkpoints."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.errors import FolderError
from jaxrl.sharding.devices import is_out_of_memory
from jaxrl.weights.lazy import Index, Lazy

_CHUNK_BYTES = 32 * 1024**2


def write_tree(path: Path, tree: Any) -> None:
    """Leaves are JAX arrays, or lazy ones, of which one is read at a time."""
    import orbax.checkpoint as ocp

    class OneAtATime(ocp.type_handlers.NumpyHandler):
        async def serialize(self, values: Any, infos: Any, args: Any) -> list:
            for value, info, options in zip(values, infos, args, strict=True):
                for future in await super().serialize([value[:]], [info], [options]):
                    future.result()
            return []

    handlers = (Lazy, OneAtATime()), (jax.Array, ocp.type_handlers.get_type_handler(jax.Array))
    registry = ocp.type_handlers.create_type_handler_registry(*handlers)
    options = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES), tree)
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(type_handler_registry=registry)) as checkpointer:
        checkpointer.save(path.resolve(), args=ocp.args.PyTreeSave(tree, save_args=options))


def open_leaf(path: Path, leaf: str) -> Lazy:
    """Orbax restores only whole leaves, so this goes to the TensorStore beneath it."""
    import tensorstore

    files = {"driver": "file", "path": f"{path.resolve()}/"}
    chunks = {"driver": "ocdbt", "base": files, "path": leaf.replace("/", ".")}
    with _reading(path):
        store = tensorstore.open({"driver": "zarr", "kvstore": chunks, "fill_missing_data_reads": False}).result()

    def read(index: Index) -> np.ndarray:
        with _reading(path):
            return store[index].read().result()

    return Lazy(store.shape, store.dtype.numpy_dtype, read)


def read_tree(path: Path, wanted: Any) -> Any:
    """Reads a tree with the shapes, types and shardings of `wanted`."""
    import orbax.checkpoint as ocp

    restore_args = jax.tree.map(
        lambda leaf: ocp.ArrayRestoreArgs(sharding=leaf.sharding, global_shape=leaf.shape, dtype=leaf.dtype), wanted
    )
    # Given the leaves themselves, Orbax would cast to their types.
    structure = jax.tree.map(lambda _: object(), wanted)
    with _reading(path), ocp.PyTreeCheckpointer() as checkpointer:
        return checkpointer.restore(path.resolve(), item=structure, restore_args=restore_args)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax reports a damaged file as a bare Exception.
        if is_out_of_memory(error):
            raise
        raise FolderError(f"Cannot read the Orbax checkpoint {path}: {str(error).splitlines()[0][:300]}") from error
