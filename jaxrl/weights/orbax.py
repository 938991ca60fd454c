"""Reads and writes pytrees as Orbax checkpoints."""

import contextlib
import functools
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.errors import FolderError
from jaxrl.sharding.devices import is_out_of_memory
from jaxrl.weights.buckets import is_remote
from jaxrl.weights.lazy import Index, LazyTensor

_CHUNK_BYTES = 32 * 1024**2
_WRITING_SECONDS = 2 * 3600


def write_tree(path: Path, tree: Any) -> None:
    """Writes a tree of JAX arrays or of lazy tensors, which are read one at a time."""
    import orbax.checkpoint as ocp

    class LazyTensorHandler(ocp.type_handlers.NumpyHandler):
        async def serialize(self, values: Any, infos: Any, args: Any) -> list:
            for value, info, options in zip(values, infos, args, strict=True):
                for future in await super().serialize([value[:]], [info], [options]):
                    future.result()
            return []

    handlers = (LazyTensor, LazyTensorHandler()), (jax.Array, ocp.type_handlers.get_type_handler(jax.Array))
    registry = ocp.type_handlers.create_type_handler_registry(*handlers)
    with _writing(), ocp.Checkpointer(ocp.PyTreeCheckpointHandler(type_handler_registry=registry)) as checkpointer:
        checkpointer.save(path.resolve(), args=_in_chunks(tree))


def start_writing(path: Path, trees: Mapping[str, Any]) -> Callable[[], None]:
    """Copies this host's shards to its memory, and writes each tree to a folder of its name in the background.

    Returns a function, for any thread, that waits until all hosts are done.
    """
    import orbax.checkpoint as ocp

    def finish() -> None:
        with _writing():
            checkpointer.close()

    options = ocp.AsyncOptions(timeout_secs=_WRITING_SECONDS, create_directories_asynchronously=False)
    checkpointer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(), async_options=options)
    with _writing():
        items = {name: _in_chunks(tree) for name, tree in trees.items()}
        checkpointer.save(_absolute(path), ocp.args.Composite(**items))
    return finish


def _in_chunks(tree: Any) -> Any:
    import orbax.checkpoint as ocp

    return ocp.args.PyTreeSave(tree, save_args=jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES), tree))


@functools.cache
def _silence_abandoned_tasks() -> None:
    """Silences the tracebacks that follow an Orbax error.

    Orbax raises its first fault and abandons the other arrays, each of which would then print one.
    """
    previous_hook = sys.unraisablehook

    def unraisable(report: Any) -> None:
        is_from_orbax = "orbax" in getattr(getattr(report.object, "cr_code", None), "co_filename", "")
        is_closed_loop = report.object is None and str(report.exc_value) == "Event loop is closed"
        if not (is_from_orbax or is_closed_loop):
            previous_hook(report)

    sys.unraisablehook = unraisable
    logging.getLogger("absl").addFilter(lambda record: not (record.exc_info and "orbax" in record.pathname))
    logging.getLogger("asyncio").addFilter(lambda record: not re.search("orbax|OCDBT", record.getMessage()))


def _absolute(path: Path) -> Path:
    return path if is_remote(path) else path.resolve()


def open_leaf(path: Path, leaf: str) -> LazyTensor:
    """Opens one leaf lazily, through the TensorStore beneath Orbax, which itself restores only whole leaves."""
    import tensorstore

    files = {"driver": "file", "path": f"{path.resolve()}/"}
    chunks = {"driver": "ocdbt", "base": files, "path": leaf.replace("/", ".")}
    with _reading(path):
        store = tensorstore.open({"driver": "zarr", "kvstore": chunks, "fill_missing_data_reads": False}).result()

    def read(index: Index) -> np.ndarray:
        with _reading(path):
            return store[index].read().result()

    return LazyTensor(store.shape, store.dtype.numpy_dtype, read)


def read_tree(path: Path, wanted: Any) -> Any:
    """Reads a tree with the shapes, types and shardings of `wanted`."""
    import orbax.checkpoint as ocp

    restore_args = jax.tree.map(
        lambda leaf: ocp.ArrayRestoreArgs(sharding=leaf.sharding, global_shape=leaf.shape, dtype=leaf.dtype), wanted
    )
    # Given the leaves themselves, Orbax would cast to their types.
    structure = jax.tree.map(lambda _: object(), wanted)
    with _reading(path), ocp.PyTreeCheckpointer() as checkpointer:
        return checkpointer.restore(_absolute(path), item=structure, restore_args=restore_args)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    _silence_abandoned_tasks()
    try:
        yield
    except Exception as error:  # Orbax reports a damaged file as a bare Exception.
        if is_out_of_memory(error):
            raise
        raise FolderError(f"Cannot read the Orbax checkpoint {path}: {str(error).splitlines()[0][:300]}") from error


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    """Turns a failed write into an `OSError`.

    TensorStore reports the system's refusals as a ValueError of some hundred characters.
    """
    _silence_abandoned_tasks()
    try:
        yield
    except ValueError as error:
        code = re.search(r"os_error_code='(\d+)'", str(error))
        raise OSError(os.strerror(int(code[1])) if code else str(error).splitlines()[0][:300]) from error
