"""From pytree paths to tensor names. One mapping serves import and export."""

import re
from typing import Any

import jax

from jaxrl.models.families import Family
from jaxrl.sharding.rules import path_name

_LEAF_NAMES = {"weight": "weight", "scale": "weight", "bias": "bias"}


def tensor_name(family: Family, path: str) -> str:
    module, leaf = path.rsplit("/", 1)
    numbers = iter(re.findall(r"\d+", module))
    template = family.tensor_names[re.sub(r"\d+", "{n}", module)]
    return f"{re.sub('{n}', lambda _: next(numbers), template)}.{_LEAF_NAMES[leaf]}"


def by_tensor_name(family: Family, tree: Any) -> dict[str, Any]:
    """Returns the leaves of a parameter tree, in order, under their tensor names."""
    return {tensor_name(family, path_name(path)): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
