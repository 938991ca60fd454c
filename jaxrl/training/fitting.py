"""Finds settings with which a job would fit its devices. Each is planned before it is advised."""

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
    """Returns some sets of changes, each of which makes the job fit.

    `excess` gives the bytes that are too many with some changes; infinity if those cannot apply. A lever is a list of
    changes of one kind, the mildest first.
    """
    cached_excess = functools.cache(lambda items: excess(dict(items)))

    def too_much(changes: Changes) -> float:
        return cached_excess(tuple(sorted(changes.items())))

    levers = [*_same_result(config, devices, is_cpu), *_other_result(config, is_cpu)]
    more_devices = [] if is_cpu else [_with_devices(config, devices * factor) for factor in _GROWTH]
    ways = [_mildest(lever, too_much) for lever in levers]
    if not any(ways):
        ways = [_together(levers, too_much)]
    ways.append(_mildest(more_devices, too_much))
    if more_devices and not any(ways):
        wider = [more_devices[-1:], *_same_result(config, _SPLITS[-1], is_cpu), *_other_result(config, is_cpu)]
        way = _together(wider, too_much)
        if way:
            ways.append(_mildest([way | changes for changes in more_devices], too_much))
    return [way for way in ways if way]


def with_changes(config: Config, changes: Changes) -> Config:
    for key, value in changes.items():
        if key != DEVICES:
            section, name = key.split(".")
            changed = getattr(config, section).model_copy(update={name: value})
            config = config.model_copy(update={section: changed})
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
            best = min([{}, *lever], key=lambda option: too_much(_joined([*taken, option])))
            taken.append(best)
    if too_much(_joined(taken)):
        return {}
    for changes in taken[::-1]:
        others = [other for other in taken if other is not changes]
        if not too_much(_joined(others)):
            taken = others
    return _joined(taken)


def _joined(parts: list[Changes]) -> Changes:
    return {key: value for part in parts for key, value in part.items()}


def _same_result(config: Config, devices: int, is_cpu: bool) -> Iterator[list[Changes]]:
    """Yields the levers that do not change what is learnt."""
    values = config.by_key()
    by_hand = ("update.pack_tokens", "update.remat", "rollout.slots", "rollout.cache_tokens")
    sizes = {key: None for key in by_hand if values[key] is not None}
    if sizes:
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
    """Yields the levers that change what is learnt."""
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
