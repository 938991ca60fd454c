"""Serialises values and prompts so that equal ones give equal bytes in any process. Stored runs depend on all of it."""

import dataclasses
import datetime
import enum
import json
import numbers
import os
import uuid
import zlib
from typing import Any

import numpy as np
from PIL import Image

from jaxrl.data.rows import Row, as_messages, text_of
from jaxrl.data.vision.config import VisionConfig
from jaxrl.data.vision.media import columns_of

_IDENTIFIED_BY_STR = (
    numbers.Number,
    datetime.date,
    datetime.time,
    datetime.timedelta,
    os.PathLike,
    uuid.UUID,
    enum.Enum,
)


def as_json(value: Any) -> bytes:
    return json.dumps(value, default=_json_default, skipkeys=True).encode()


def _json_default(value: Any) -> Any:
    """Returns what JSON can hold of a value that it cannot. Of an unknown object, that is only its type."""
    if isinstance(value, bytes | bytearray):
        return zlib.crc32(value)
    if isinstance(value, Image.Image):
        # Decoding every photo of a data set would take minutes.
        return getattr(value, "filename", None) or (value.size, value.tobytes())
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return (array.shape, array.tobytes()) if array.size > 1000 and array.dtype != object else array.tolist()
    if isinstance(value, set | frozenset):
        return sorted(map(as_json, value))
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return str(value) if isinstance(value, _IDENTIFIED_BY_STR) else type(value).__name__


def question_of(row: Row, vision: VisionConfig) -> bytes:
    """Returns what a row asks: its texts and media, without a system prompt, a last reply, case or spacing."""
    messages = [message for message in as_messages(row.bare_prompt or row.prompt) if message["role"] != "system"]
    if len(messages) > 1 and messages[-1]["role"] == "assistant":
        messages.pop()
    texts = [" ".join(text_of(message).casefold().split()) for message in messages]
    contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    media_parts = [part for content in contents for part in content if part["type"] != "text"]
    columns = [*columns_of(row, "image", vision), *columns_of(row, "video", vision)]
    return as_json([texts, media_parts, [row.columns[name] for name in columns]])
