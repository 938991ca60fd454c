"""Makes values refuse an edit that would have no effect. They read as usual, and a copy of one can be edited."""

from typing import Any, NoReturn

import jax
import numpy as np

from jaxrl.errors import ConfigError


def read_only(value: Any) -> Any:
    """Returns a read-only copy of arrays, lists and dicts, at any depth."""
    if isinstance(value, np.ndarray):
        array = value.copy()
        array.flags.writeable = False
        return array
    if isinstance(value, list):
        return _List(map(read_only, value))
    if isinstance(value, dict):
        return _Dict({key: read_only(item) for key, item in value.items()})
    return value


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise ConfigError(
        "A rollout is read-only, since the trainer would not see the edit. Edit a copy. To change what is learnt, "
        "give update your own advantages or loss."
    )


class _List(list):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple:
        return list, (list(self),)


class _Dict(dict):
    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple:
        return dict, (dict(self),)


# JAX would take a subclass for a leaf. What it maps comes back plain, which its annotations do not allow for.
_register: Any = jax.tree_util.register_pytree_node
_register(_List, lambda node: (node, None), lambda _, items: list(items))
_register(_Dict, lambda node: (node.values(), tuple(node)), lambda keys, items: dict(zip(keys, items, strict=True)))
