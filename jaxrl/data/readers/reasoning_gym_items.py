"""Generates one split of a reasoning-gym task, as a process of its own, and prints it as JSON."""

import contextlib
import dataclasses
import hashlib
import json
import random
import sys
from typing import Any

import numpy as np

from jaxrl.errors import suggest

# One question in this many is a test question. Stored runs depend on it.
_TEST_EVERY = 5


def generate(task: str, options: dict[str, Any], split: str, count: int) -> list[Any]:
    """Returns the question, the answer and what the scorer needs, for the first `count` items of a split.

    The question's hash decides its split. Two seeds would not do: they share items, or at least draw equal ones.
    """
    is_test = split == "test"
    # Ample for `count` items to fall in the split.
    dataset = _dataset(task, options, size=(count + 40) * (2 * _TEST_EVERY if is_test else 2))
    items = []
    for index in range(len(dataset)):
        # A few tasks draw from the global generators.
        random.seed(index)
        np.random.seed(index)
        entry = dataset[index]
        digest = hashlib.blake2b(" ".join(entry["question"].split()).encode(), digest_size=8).digest()
        if (int.from_bytes(digest) % _TEST_EVERY == 0) != is_test:
            continue
        # A literal rather than JSON, since some scorers tell a tuple from a list.
        items.append([entry["question"], _plain(entry["answer"]), repr(_plain((task, options, entry)))])
        if len(items) == count:
            return items
    sys.exit(f"it has too few different questions for a {split} split. Widen its ranges in options.")


def _dataset(task: str, options: dict[str, Any], size: int) -> Any:
    from reasoning_gym.factory import DATASETS, create_dataset

    if task not in DATASETS:
        sys.exit(f"there is no such task. {suggest(task, sorted(DATASETS))}")
    known = [field.name for field in dataclasses.fields(DATASETS[task][1]) if field.name not in ("seed", "size")]
    for name in options:
        if name not in known:
            sys.exit(f"it has no option {name}. {suggest(name, known) if known else 'It has none.'}")
    return create_dataset(task, seed=0, size=size, **options)


def _plain(value: Any) -> Any:
    """Returns a value in types that have literals."""
    if isinstance(value, np.generic | np.ndarray):
        return _plain(value.tolist())
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(map(_plain, value))  # type: ignore[call-overload]
    return value if value is None or type(value) in (bool, int, float) else str(value)


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        generated = generate(*json.loads(sys.argv[1]))
    json.dump(generated, sys.stdout)
