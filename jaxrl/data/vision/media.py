"""Finds a row's images and videos, and the place of each in its conversation."""

import dataclasses
import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from jaxrl.data.rows import Messages, Row, as_messages, normalise_name
from jaxrl.data.vision.config import VisionConfig
from jaxrl.data.vision.processor import Kind
from jaxrl.errors import DataError

_USUAL_COLUMNS: dict[Kind, tuple[str, ...]] = {"image": ("images", "image", "image_path"), "video": ("videos", "video")}
_KINDS: dict[str, Kind] = {"image": "image", "image_url": "image", "video": "video"}


@dataclasses.dataclass
class MediaSource:
    """An image or a video of a row, before it is processed."""

    kind: Kind
    frames: list[Any]
    """The frames as the row holds them. It is empty while this only marks the place for something from a column."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodedRow(Row):
    """A row as rewards get it: with PIL images in its image columns, and all of them under `images`."""

    turns: Messages
    """The messages as `with_media` gave them to the policy, with frames as images. Other models get the same."""


def media_in(row: Row) -> list[MediaSource]:
    return media_of(row.turns) if isinstance(row, DecodedRow) else []


def without_media(row: Row) -> Row:
    """Returns a decoded row without its images and videos, and without the markers of their places."""
    if not (isinstance(row, DecodedRow) and media_in(row)):
        return row
    turns = []
    for turn in row.turns:
        if parts := turn.get("content"):
            text = "".join(part for part in parts if isinstance(part, str))
            turn = turn | {"content": text.strip()}
        turns.append(turn)
    prompt = turns[0]["content"] if isinstance(row.prompt, str) else turns
    return Row(prompt, row.columns, row.place, row.folder, row.source, row.system_prompt, "", row.template_kwargs)


def columns_of(row: Row, kind: Kind, config: VisionConfig) -> list[str]:
    """Returns the columns that hold this row's images, or its videos."""
    named = config.image_columns if kind == "image" else config.video_columns
    wanted = _USUAL_COLUMNS[kind] if named is None else named
    matches = [
        [name for name in row.own_columns if normalise_name(name) == normalise_name(column)] for column in wanted
    ]
    if named is not None and [] in matches:
        matches = [
            [name for name in row.columns if normalise_name(name) == normalise_name(column)] for column in wanted
        ]
    if named is not None and [] in matches:
        raise DataError(
            f"{row.place} has no column {wanted[matches.index([])]!r} for vision.{kind}_columns, "
            f"only {reprlib.repr(list(row.columns))}."
        )
    filled = [name for names in matches for name in names if _listed(row.columns[name])]
    return filled[:1] if named is None else filled


def has_audio(row: Row) -> bool:
    return any(normalise_name(name) in ("audio", "audios") and _listed(row.columns[name]) for name in row.own_columns)


def with_media(row: Row, config: VisionConfig, markers: Mapping[str, Kind]) -> Messages:
    """Returns the prompt's messages. Each content is a list of texts and `MediaSource`, unless it is absent.

    `markers` are the texts that stand for the next image or video of the row's columns.
    """
    if isinstance(row, DecodedRow):
        return list(map(dict, row.turns))
    messages = [
        message | {"content": list(_parts(message, markers, row.place))} if message.get("content") else message
        for message in as_messages(row.prompt)
    ]
    for kind in reversed(_USUAL_COLUMNS):
        from_columns = [
            MediaSource(kind, frames) for name in columns_of(row, kind, config) for frames in _split(row, name, kind)
        ]
        of_kind = [media for media in media_of(messages) if media.kind == kind]
        slots = [media for media in of_kind if not media.frames]
        if from_columns and not of_kind:
            first = next((number for number, message in enumerate(messages) if message["role"] == "user"), 0)
            messages[first] = messages[first] | {"content": [*from_columns, *(messages[first].get("content") or ())]}
        elif len(slots) != len(from_columns):
            raise DataError(
                f"{row.place} has {len(from_columns)} {kind}(s) in its columns, "
                f"but its prompt has places for {len(slots)}. "
                f"Give one <{kind}> marker for each, or none. vision.{kind}_columns names the columns."
            )
        for slot, media in zip(slots, from_columns, strict=False):
            slot.frames = media.frames
    return messages


def media_of(messages: Messages) -> list[MediaSource]:
    return [part for message in messages for part in message.get("content") or () if isinstance(part, MediaSource)]


def _parts(message: dict[str, Any], markers: Mapping[str, Kind], place: str) -> Iterator[str | MediaSource]:
    content = message["content"]
    has_markers = markers and message["role"] != "assistant"
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for part in parts:
        if part["type"] == "text":
            pattern = "|".join(map(re.escape, markers))
            # With a group in the pattern, every second piece is a marker.
            pieces = re.split(f"({pattern})", part["text"]) if has_markers else [part["text"]]
            for index, piece in enumerate(pieces):
                if piece:
                    yield MediaSource(markers[piece], []) if index % 2 else piece
        elif part["type"] in _KINDS:
            source = next((part[key] for key in (part["type"], "url", "path") if key in part), None)
            if part["type"] == "video":
                yield MediaSource("video", _frames(source, place))
            else:
                yield MediaSource("image", _listed(source))
        else:
            raise DataError(f"{place} has a part of type {part['type']!r}; it should be text, image or video.")


def _split(row: Row, column: str, kind: Kind) -> list[list[Any]]:
    """Returns the frames of each image or video in a column."""
    value = row.columns[column]
    items = _listed(value)
    if kind == "image":
        return [[item] for item in items]
    videos = items if isinstance(items[0], list | tuple) else [value]
    return [_frames(video, row.place) for video in videos]


def _frames(video: Any, place: str) -> list[Any]:
    if video is not None and not isinstance(video, list | tuple):
        raise DataError(f"{place} has the video {reprlib.repr(video)}; it should be a list of frames, each an image.")
    return _listed(video)


def _listed(value: Any) -> list[Any]:
    """Returns a value as a list. A missing value, an empty text and an empty list all give an empty one."""
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if not (item is None or (isinstance(item, str) and not item.strip()))]
