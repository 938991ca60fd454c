"""Computes checksums that tell whether weights have changed. Stored runs depend on all that is in this file."""

import json
import math
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxrl.weights.folders import CONTENTS_FILE, read_json
from jaxrl.weights.lazy import LazyTensor

_TENSORS = 256


def fingerprint_checkpoint(folder: Path) -> str:
    """Returns a checksum of what a checkpoint's metadata records about its parameters."""
    stored = read_json(folder / CONTENTS_FILE).get("trees", {}).get("params")
    return _checksum([json.dumps(stored).encode()])


def fingerprint_tensors(tensors: Mapping[str, Any]) -> str:
    """Returns a checksum of the first row of up to 256 of the tensors, which any training changes."""
    stride = max(math.ceil(len(tensors) / _TENSORS), 1)
    chosen = (LazyTensor.of(tensors[name]) for name in sorted(tensors)[::stride])
    rows = (tensor[(slice(1),) * (len(tensor.shape) - 1)] for tensor in chosen)
    return _checksum(row.astype("<f4").tobytes() for row in rows)


def _checksum(parts: Iterable[bytes]) -> str:
    return f"weights with checksum {zlib.crc32(b''.join(parts)):08x}"
