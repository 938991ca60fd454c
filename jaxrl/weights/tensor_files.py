"""Reads and writes safetensors files, a piece at a time."""

import contextlib
import functools
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxrl.errors import ModelError
from jaxrl.sharding import multihost
from jaxrl.weights.folders import read_json, write_json
from jaxrl.weights.lazy import Index, LazyTensor
from jaxrl.weights.quantised import dequantised
from jaxrl.weights.quantised.fp8 import FP8
from jaxrl.weights.quantised.mxfp4 import MXFP4_SUFFIXES

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
WEIGHT_FILES = ("model*.safetensors", INDEX_FILE)
FILE_BYTES = 2 * 1024**3
_DTYPES = {"F32": np.dtype(np.float32), "BF16": np.dtype(jnp.bfloat16), "F16": np.dtype(np.float16), "F8_E4M3": FP8}


@contextlib.contextmanager
def _open(file: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(file, framework="numpy") as tensors:
            yield tensors
    except (OSError, safetensors.SafetensorError) as error:
        raise ModelError(f"{file} is missing or damaged ({error}). Download or save the model again.") from None


def tensors_in(file: Path) -> dict[str, LazyTensor]:
    """Opens a file's tensors as they are stored."""
    starts = functools.cache(functools.partial(_tensor_starts, file))

    def lazy(name: str, header: Any) -> LazyTensor:
        shape = tuple(header.get_shape())
        is_packed = header.get_dtype() == "U8" and name.endswith(MXFP4_SUFFIXES)
        dtype = np.dtype(np.uint8) if is_packed else _DTYPES.get(header.get_dtype())

        def read(index: Index) -> np.ndarray:
            # Opened anew each time, so that pages already read do not stay in this process's memory.
            with _open(file) as tensors:
                if dtype != FP8:
                    return tensors.get_slice(name)[index]
                # The library has checked the file, but has no NumPy type for FP8.
                return np.array(np.memmap(file, np.uint8, "r", starts()[name], shape)[index]).view(FP8)

        if dtype is None:
            raise ModelError(f"{file}: {name} is {header.get_dtype()}, and jaxrl reads {', '.join(_DTYPES)}.")
        return LazyTensor(shape, dtype, read)

    with _open(file) as opened:
        return {name: lazy(name, opened.get_slice(name)) for name in opened.keys()}  # noqa: SIM118 (not a dict)


def _tensor_starts(file: Path) -> dict[str, int]:
    """Returns the byte at which each of a file's tensors begins."""
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    return {name: 8 + length + entry["data_offsets"][0] for name, entry in header.items()}


def metadata_of(file: Path) -> dict[str, str]:
    with _open(file) as opened:
        return opened.metadata() or {}


def list_tensors(folder: Path) -> dict[str, LazyTensor]:
    """Opens a model's tensors, with any quantised matrices expanded."""
    return dequantised(stored_tensors(folder), folder)


def stored_tensors(folder: Path) -> dict[str, LazyTensor]:
    return {name: tensor for file in _weight_files(folder) for name, tensor in tensors_in(file).items()}


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).exists():
        raise ModelError(f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. jaxrl reads only safetensors weights.")
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict) or any(Path(str(name)).name != name for name in weight_map.values()):
        raise ModelError(f"{folder / INDEX_FILE} should have a weight_map that names only files beside it.")
    return [folder / name for name in sorted(set(weight_map.values()))]


def write_tensors(folder: Path, tensors: Mapping[str, LazyTensor], file_bytes: int = FILE_BYTES) -> None:
    files: list[dict[str, LazyTensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if files[-1] and size + tensor.nbytes > file_bytes:
            files.append({})
            size = 0
        files[-1][name] = tensor
        size += tensor.nbytes

    weight_map: dict[str, str] = {}
    for number, content in enumerate(files, 1):
        file = SINGLE_FILE if len(files) == 1 else f"model-{number:05}-of-{len(files):05}.safetensors"
        write_file(folder / file, content)
        weight_map |= dict.fromkeys(content, file)
    if len(files) > 1:
        total = sum(tensor.nbytes for tensor in tensors.values())
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


def write_file(file: Path, tensors: Mapping[str, LazyTensor], **metadata: str) -> None:
    """Writes one safetensors file piece by piece. The library's writer needs all tensors in memory at once."""
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    # Wider types go first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    spans = itertools.pairwise(itertools.accumulate((tensor.nbytes for _, tensor in ordered), initial=0))
    entries = {
        name: {"dtype": codes[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        for (name, tensor), span in zip(ordered, spans, strict=True)
    }
    header = json.dumps({"__metadata__": {"format": "pt"} | metadata} | entries).encode()
    header += b" " * (-len(header) % 8)
    # Every host has to take part in fetching a tensor from the devices, but one writes it.
    destination = file if multihost.is_first() else Path(os.devnull)
    with destination.open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        for _, tensor in ordered:
            stream.writelines(piece.tobytes() for piece in tensor.pieces())
