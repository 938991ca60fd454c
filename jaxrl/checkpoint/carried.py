"""Stores carried rollouts in a checkpoint, as MessagePack. gzip's checksum tells whether the file is whole."""

import zlib
from pathlib import Path
from typing import Any

from flax import serialization

from jaxrl.data.carried import Carried, CarriedEpisode, CarriedRollout
from jaxrl.data.turns import Turn
from jaxrl.errors import FolderError

FILE = "carried.msgpack.gz"
_GZIP = 16 + zlib.MAX_WBITS


def write_carried(folder: Path, carried: Carried) -> None:
    def of_turn(turn: Turn) -> dict[str, Any]:
        return turn._asdict() | {"context": list(map(int, turn.context)), "draft_counts": list(turn.draft_counts)}

    def of_episode(episode: CarriedEpisode) -> dict[str, Any]:
        partial = episode.partial and of_turn(episode.partial)
        return {"turns": list(map(of_turn, episode.turns)), "partial": partial, "is_over": episode.is_over}

    rollouts = [{"key": rollout.key, "episodes": list(map(of_episode, rollout.episodes))} for rollout in carried]
    packed = serialization.msgpack_serialize(rollouts, in_place=True)
    (folder / FILE).write_bytes(zlib.compress(packed, level=1, wbits=_GZIP))


def read_carried(folder: Path) -> Carried:
    def as_episode(stored: dict[str, Any]) -> CarriedEpisode:
        turns = tuple(Turn(**turn) for turn in stored["turns"])
        return CarriedEpisode(turns, stored["partial"] and Turn(**stored["partial"]), stored["is_over"])

    try:
        packed = zlib.decompress((folder / FILE).read_bytes(), wbits=_GZIP)
        rollouts = serialization.msgpack_restore(packed)
    except (OSError, ValueError, zlib.error) as error:
        raise FolderError(f"{folder / FILE} cannot be read: {error}.") from error
    return tuple(CarriedRollout(stored["key"], tuple(map(as_episode, stored["episodes"]))) for stored in rollouts)
