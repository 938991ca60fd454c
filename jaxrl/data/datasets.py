"""A job's data: one blend to train on, and named sets to evaluate on. Both follow from the config and the seed."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Sequence
from types import ModuleType
from typing import Literal

import numpy as np
from jaxtyping import Bool, Int

from jaxrl.data.config import DataConfig, Source
from jaxrl.data.holdout import held_by_prompt
from jaxrl.data.readers.sources import read_rows, short_name
from jaxrl.data.rows import Rows, all_columns
from jaxrl.data.vision.config import VisionConfig
from jaxrl.errors import ConfigError
from jaxrl.inline import InlineObject

logger = logging.getLogger(__name__)
HELD_OUT = "held_out"
MAX_BLEND_ROWS = 50_000_000
# These keep the random draws apart. A stored run depends on them.
_BLEND, _HOLDOUT, _HOLDOUT_ORDER, _VALIDATION = range(4)


@dataclasses.dataclass(frozen=True, eq=False)
class DataSets:
    """Opens a source when it is first needed, and only once."""

    config: DataConfig
    seed: int
    modules: dict[str, ModuleType] = dataclasses.field(default_factory=dict)
    validation_share: float = 0.0
    max_validation_rows: int = 0
    """Of each training source."""
    vision: VisionConfig = dataclasses.field(default_factory=VisionConfig, kw_only=True)
    """Says where a prompt's pictures are."""

    @functools.cached_property
    def train(self) -> Rows:
        config = self.config
        parts = [trained for trained, _ in self._validated]
        if len(parts) == 1:
            return parts[0][: config.max_rows]
        sources = config.sources("train")
        sizes = list(map(len, parts))
        chances = [source.probability or 1.0 for source in sources.values()]
        order = blend(sizes, chances, config.blend_until, config.max_rows, self._rng(_BLEND))
        if len(order) != config.max_rows and config.blend_until == "first_exhausted":
            logger.warning(
                "The blend of data.train ends when one source runs out, and has %s of their %s rows. "
                "data.blend_until: all_exhausted uses them all.",
                f"{len(order):,}",
                f"{sum(sizes):,}",
            )
        return Rows.join(parts).select(order)

    @functools.cached_property
    def eval(self) -> dict[str, Rows]:
        """The sets by name, all with the same columns; empty if there is nothing to evaluate on."""
        sets = self._open("eval", split="test")
        if self.config.holdout:
            held = Rows.join([held for _, held in self._divided])
            # Shuffled, so that a limit on its rows leaves some of every source.
            sets.append((HELD_OUT, held.select(self._split_rng(_HOLDOUT_ORDER).permutation(len(held)))))
        if twice := _repeated([name for name, _ in sets]):
            raise ConfigError(f"data.eval has two sets called {twice[0]!r}. Give each source a name of its own.")
        columns = all_columns(rows for _, rows in sets)
        return {name: dataclasses.replace(rows, columns=columns)[: self.config.max_eval_rows] for name, rows in sets}

    @functools.cached_property
    def validation(self) -> Rows:
        """Rows of the training sources that are neither trained nor reported on."""
        return Rows.join([held for _, held in self._validated])

    @functools.cached_property
    def _validated(self) -> list[tuple[Rows, Rows]]:
        sources = {name: kept for name, (kept, _) in zip(self._train_keys, self._divided, strict=True)}
        counts = [min(_share_of(rows, self.validation_share), self.max_validation_rows) for rows in sources.values()]
        return self._divide(sources, counts, _VALIDATION, "memory.validation")

    @functools.cached_property
    def _divided(self) -> list[tuple[Rows, Rows]]:
        """Each training source's kept and held-out rows. They part before blending, which may repeat a row."""
        if not (opened := self._open("train", split="train")):
            raise ConfigError("data.train is missing. Name a file of prompts, or a data set on the Hub.")
        sources = {key: rows for key, (_, rows) in zip(self._train_keys, opened, strict=True)}
        counts = [_share_of(rows, self.config.holdout) if self.config.holdout else 0 for rows in sources.values()]
        return self._divide(sources, counts, _HOLDOUT, f"data.holdout ({self.config.holdout})")

    @property
    def _train_keys(self) -> list[str]:
        return list(self.config.sources("train"))

    def _divide(self, sources: dict[str, Rows], counts: list[int], purpose: int, key: str) -> list[tuple[Rows, Rows]]:
        parts = []
        for (name, rows), is_held in zip(
            sources.items(), self._held([*sources.values()], counts, purpose), strict=True
        ):
            if is_held.all():
                raise ConfigError(
                    f"{key} leaves none of the {len(rows)} row(s) of {name} to train on. "
                    "Rows with one prompt count as one."
                )
            parts.append((rows.select(~is_held), rows.select(is_held)))
        return parts

    def _held(self, sources: list[Rows], counts: list[int], purpose: int) -> list[Bool[np.ndarray, "rows"]]:
        if not any(counts):
            return [np.zeros(len(rows), bool) for rows in sources]
        if self.config.holdout_seed is None:
            pairs = zip(sources, counts, strict=True)
            return [self._rng(purpose).permutation(len(rows)) < count for rows, count in pairs]
        return held_by_prompt(sources, counts, f"{self.config.holdout_seed} {purpose}", self.vision)

    def _open(self, use: Literal["train", "eval"], split: str) -> list[tuple[str, Rows]]:
        read = functools.partial(read_rows, config=self.config, split=split, modules=self.modules)
        sources = self.config.sources(use)
        return [
            (name, read(source.model_copy(update={"name": name}), key))
            for (key, source), name in zip(sources.items(), _names(sources), strict=True)
        ]

    def _rng(self, purpose: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=[purpose]))

    def _split_rng(self, purpose: int) -> np.random.Generator:
        seed = self.seed if self.config.holdout_seed is None else self.config.holdout_seed
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[purpose]))


def _share_of(rows: Rows, share: float) -> int:
    return max(round(share * len(rows)), 1)


def blend(
    sizes: Sequence[int], weights: Sequence[float], until: str, limit: int | None, rng: np.random.Generator
) -> Int[np.ndarray, "rows"]:
    """Picks a source again and again, and takes its next row. Returns indices into the sources laid end to end."""
    chances = np.divide(weights, sum(weights))
    last = min if until == "first_exhausted" else max
    if (expected := min(last(sizes / chances), limit or np.inf)) > max(MAX_BLEND_ROWS, sum(sizes)):
        raise ConfigError(
            f"The blend of data.train would have about {expected:,.0f} rows; the limit is {MAX_BLEND_ROWS:,}. "
            "Set data.max_rows, or raise the probability of the largest source."
        )
    picks = np.empty(0, np.int32)
    length = np.inf
    while length > len(picks):
        more = rng.choice(len(sizes), len(picks) // 8 or int(expected) + 8, p=chances)
        picks = np.append(picks, more.astype(np.int32))
        turns = [np.flatnonzero(picks == source) for source in range(len(sizes))]
        ends = [own[size - 1] + 1 if len(own) >= size else np.inf for own, size in zip(turns, sizes, strict=True)]
        length = min(last(ends), limit or np.inf)
    order = np.empty(len(picks), np.int64)
    for own, size, end in zip(turns, sizes, np.cumsum(sizes), strict=True):
        order[own] = end - size + np.arange(len(own)) % size
    return order[: int(length)]


def _names(by_key: dict[str, Source]) -> list[str]:
    """A source without a name gets a short one or, where that is ambiguous, all that locates it."""
    # Rows from Python have no path to be called after.
    sources = [
        it.model_copy(update={"name": it.name or key.removeprefix("data.")})
        if isinstance(it.path, InlineObject)
        else it
        for key, it in by_key.items()
    ]
    short = [source.name or short_name(source) for source in sources]
    full = [source.name or "-".join(filter(None, (source.path, source.subset, source.split))) for source in sources]
    return [whole if name in _repeated(short) else name for name, whole in zip(short, full, strict=True)]


def _repeated(names: Sequence[str]) -> list[str]:
    return [name for name, count in collections.Counter(names).items() if count > 1]
