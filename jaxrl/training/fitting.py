"""For a job that does not fit its devices, settings with which it would. Each is planned before it is advised."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from jaxrl.config.sections import Config

# Values by config key, or by `DEVICES` for their number.
Changes = dict[str, Any]
DEVICES = "--devices"
# The exchanges along `tensor` and `expert` should stay within a host.
_SPLITS = (1, 2, 4, 8)
_GROWTH = (2, 4, 8, 16, 32, 64)


def ways_to_fit(config: Config, devices: int, is_cpu: bool, excess: Callable[[Changes], float]) -> list[Changes]:
    """`excess` gives the bytes that are too many with some changes; infinity if those cannot apply."""
    remembered = functools.cache(lambda items: excess(dict(items)))

    def too_much(changes: Changes) -> float:
        return remembered(tuple(sorted(changes.items())))

    levers = [*_same_result(config, devices, is_cpu), *_other_result(config, is_cpu)]
    more = [] if is_cpu else [_with_devices(config, devices * factor) for factor in _GROWTH]
    ways = [way for lever in levers if (way := _mildest(lever, too_much))] or [_together(levers, too_much)]
    ways.append(_mildest(more, too_much))
    if more and not any(ways):
        wider = [more[-1:], *_same_result(config, _SPLITS[-1], is_cpu), *_other_result(config, is_cpu)]
        way = _together(wider, too_much)
        ways.append(way and _mildest([way | it for it in more], too_much))
    return [way for way in ways if way]


def with_changes(config: Config, changes: Changes) -> Config:
    for key, value in changes.items():
        if key != DEVICES:
            section, name = key.split(".")
            config = config.model_copy(update={section: getattr(config, section).model_copy(update={name: value})})
    return config


def as_arguments(changes: Changes) -> str:
    def spelled(value: Any) -> str:
        return "null" if value is None else str(value).lower()

    return " ".join(f"{key}={spelled(value)}" for key, value in changes.items())


def _mildest(lever: list[Changes], too_much: Callable[[Changes], float]) -> Changes:
    """Returns the first settings that fit, or no changes."""
    return next((changes for changes in lever if not too_much(changes)), {})


def _together(levers: list[list[Changes]], too_much: Callable[[Changes], float]) -> Changes:
    """Takes the best of each lever in turn until the job fits, and then drops those that it can do without."""
    taken: list[Changes] = []
    for lever in levers:
        if too_much(_joined(taken)):
            taken.append(min([{}, *lever], key=lambda it: too_much(_joined([*taken, it]))))
    if too_much(_joined(taken)):
        return {}
    for changes in taken[::-1]:
        others = [it for it in taken if it is not changes]
        taken = taken if too_much(_joined(others)) else others
    return _joined(taken)


def _joined(parts: list[Changes]) -> Changes:
    return {key: value for part in parts for key, value in part.items()}


def _same_result(config: Config, devices: int, is_cpu: bool) -> Iterator[list[Changes]]:
    """Yields levers that leave what is learnt alone. Each is a list of settings, the mildest first."""
    values = config.by_key()
    by_hand = ("update.pack_tokens", "update.remat", "rollout.slots", "rollout.cache_tokens")
    if sizes := {key: None for key in by_hand if values[key] is not None}:
        yield [*({key: None} for key in sizes), sizes]
    meshes = [
        {"mesh.data": 1, "mesh.fsdp": -1, "mesh.tensor": tensor, "mesh.expert": split // tensor}
        for split in _SPLITS
        for tensor in _SPLITS
        if devices % split == 0 and tensor <= split
    ]
    yield [{key: size for key, size in mesh.items() if size != values[key]} for mesh in meshes]
    if not is_cpu:  # There the host's memory is the device's.
        yield [{"update.offload_optimizer": True}]
        yield [{"update.offload_frozen": True}]


def _other_result(config: Config, is_cpu: bool) -> Iterator[list[Changes]]:
    if config.model.dtype == "float32" and not is_cpu:
        yield [{"model.dtype": "bfloat16"}]
    if not config.memory.is_on:
        adapters = {} if config.lora.is_on else {"lora.rank": 16}
        yield [adapters, adapters | ({} if config.rollout.quantization else {"lora.four_bit": True})]
    for key in ("rollout.max_new_tokens", "data.max_prompt_tokens"):
        tokens = config.by_key()[key]
        yield [{key: tokens // part} for part in _SPLITS[1:] if tokens >= part]


def _with_devices(config: Config, count: int) -> Changes:
    has_open_axis = -1 in dict(config.mesh).values()
    return {DEVICES: count} | ({} if has_open_axis else {"mesh.fsdp": -1})
