"""Weights as safetensors files, read a device shard at a time and written a file at a time."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jaxrl.errors import ModelError
from jaxrl.models.families import Family
from jaxrl.models.tuning import Params, by_path, from_paths
from jaxrl.weights.folders import read_json, write_json
from jaxrl.weights.names import by_tensor_name, tensor_name

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
FILE_BYTES = 2 * 1024**3
Finish = Callable[[str, jax.Array], Any]
_DTYPES = {"F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16}


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def __getitem__(self, index: Any) -> np.ndarray:
        # Opened anew each time, so that pages already read do not stay in this process's memory.
        with _open(self.file) as tensors:
            return tensors.get_slice(self.name)[index]


@contextlib.contextmanager
def _open(file: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(file, framework="numpy") as tensors:
            yield tensors
    except (OSError, safetensors.SafetensorError) as error:
        raise ModelError(f"{file} is missing or damaged ({error}). Download or save the model again.") from None


def tensors_in(file: Path) -> dict[str, StoredTensor]:
    with _open(file) as opened:
        headers = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118 (not a dict)
        return {name: StoredTensor(file, name, tuple(it.get_shape()), it.get_dtype()) for name, it in headers.items()}


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors = {name: tensor for file in _weight_files(folder) for name, tensor in tensors_in(file).items()}
    # Old files store this table, which follows from config.json.
    return {name: tensor for name, tensor in tensors.items() if not name.endswith("rotary_emb.inv_freq")}


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).exists():
        raise ModelError(f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. jaxrl reads only safetensors weights.")
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict) or any(Path(str(name)).name != name for name in weight_map.values()):
        raise ModelError(f"{folder / INDEX_FILE} should have a weight_map that names only files beside it.")
    return [folder / name for name in sorted(set(weight_map.values()))]


def has_own_head(family: Family, tensors: Mapping[str, StoredTensor]) -> bool:
    """Whether the files hold a head that is not a copy of the embedding, whatever `config.json` says."""
    embed, head = (tensors.get(tensor_name(family, path)) for path in ("embed/weight", "head/weight"))
    if embed is None or head is None:
        return False
    rows = (slice(start, min(start + 4096, embed.shape[0])) for start in range(0, embed.shape[0], 4096))
    return embed.shape != head.shape or not all(np.array_equal(embed[part], head[part]) for part in rows)


def read_params(folder: Path, family: Family, wanted: Params, dtype: Any, finish: Finish) -> Params:
    """Reads a tree with the shapes and shardings of `wanted`, in `dtype` or else as stored."""
    tensors, leaves = list_tensors(folder), by_tensor_name(family, wanted)
    if "head" not in wanted and (head := tensors.pop(tensor_name(family, "head/weight"), None)):
        # A tied matrix is saved under either name, or both.
        tensors.setdefault(tensor_name(family, "embed/weight"), head)
    check_match(f"The weights in {folder} do not match its config.json", tensors, leaves)

    def read(tensor: StoredTensor, sharding: jax.sharding.Sharding) -> jax.Array:
        kind = dtype or _DTYPES[tensor.dtype]
        return jax.make_array_from_callback(tensor.shape, sharding, lambda part: tensor[part].astype(kind, copy=False))

    paths = by_path(wanted).items()
    return from_paths({path: finish(path, read(tensors[tensor_name(family, path)], it.sharding)) for path, it in paths})


def check_match(mismatch: str, tensors: Mapping[str, StoredTensor], wanted: Mapping[str, Any]) -> None:
    for fault, names in (("missing", wanted.keys() - tensors), ("unexpected", tensors.keys() - wanted)):
        if names:
            raise ModelError(f"{mismatch}: {len(names)} {fault}, such as {', '.join(sorted(names)[:3])}.")
    for name, tensor in tensors.items():
        if tensor.shape != wanted[name].shape:
            raise ModelError(f"{mismatch}: {name} has shape {tensor.shape} instead of {wanted[name].shape}.")
        if tensor.dtype not in _DTYPES:
            raise ModelError(f"{tensor.file}: {name} is {tensor.dtype}, and jaxrl reads {', '.join(_DTYPES)}.")


def write_params(folder: Path, family: Family, params: Params, dtype: Any, file_bytes: int = FILE_BYTES) -> None:
    arrays = by_tensor_name(family, params)
    sizes = {name: array.size * jnp.dtype(dtype or array.dtype).itemsize for name, array in arrays.items()}
    files: list[list[str]] = [[]]
    for name, size in sizes.items():
        if files[-1] and sum(sizes[held] for held in files[-1]) + size > file_bytes:
            files.append([])
        files[-1].append(name)

    weight_map: dict[str, str] = {}
    for number, names in enumerate(files, 1):
        file = SINGLE_FILE if len(files) == 1 else f"model-{number:05}-of-{len(files):05}.safetensors"
        # Fetching a temporary copy keeps JAX from caching a host copy on the array that lives on.
        tensors = {name: np.asarray(jnp.array(arrays[name], dtype)) for name in names}
        safetensors.numpy.save_file(tensors, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(names, file)
    if len(files) > 1:
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map})
