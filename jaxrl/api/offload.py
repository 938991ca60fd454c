"""Keeps arrays in the host's memory while the devices serve something else."""

from typing import Any

import jax


class OffloadedState:
    """A tree's copy on the host. An array that is in it twice, as a frozen base is with a critic, is held once."""

    def __init__(self, tree: Any):
        self._leaves, self._structure = jax.tree.flatten(tree)
        moved = {id(leaf): leaf for leaf in self._leaves if leaf.sharding.memory_kind != "pinned_host"}
        self._shardings = {key: leaf.sharding for key, leaf in moved.items()}
        host_shardings = {key: sharding.with_memory_kind("pinned_host") for key, sharding in self._shardings.items()}
        self._copies = jax.block_until_ready(jax.device_put(moved, host_shardings, may_alias=False))

    def leave_devices(self) -> None:
        """Deletes the originals, to which the traceback of a stopped cell may still refer."""
        for leaf in self._leaves:
            if id(leaf) in self._copies and not leaf.is_deleted():
                leaf.delete()

    def restore(self) -> Any:
        """Returns the tree as it was, on the devices."""
        restored = jax.device_put(self._copies, self._shardings, may_alias=False)
        return jax.tree.unflatten(self._structure, [restored.get(id(leaf), leaf) for leaf in self._leaves])
