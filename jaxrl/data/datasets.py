"""Builds a job's data from its config and seed: one blend to train on, and named sets to evaluate on."""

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
    """A job's training, evaluation and validation rows. A source is opened when it is first needed, and only once."""

    config: DataConfig
    seed: int
    modules: dict[str, ModuleType] = dataclasses.field(default_factory=dict)
    validation_share: float = 0.0
    max_validation_rows: int = 0
    """The most validation rows from each training source."""
    vision: VisionConfig = dataclasses.field(default_factory=VisionConfig, kw_only=True)
    """The settings that say which columns hold a prompt's images and videos."""
    reads_pairs: bool = dataclasses.field(default=False, kw_only=True)

    @functools.cached_property
    def train(self) -> Rows:
        config = self.config
        parts = [kept for kept, _ in self._validation_split]
        if len(parts) == 1:
            return parts[0][: config.max_rows]
        sources = config.sources("train")
        sizes = list(map(len, parts))
        weights = [source.probability or 1.0 for source in sources.values()]
        order = blend(sizes, weights, config.blend_until, config.max_rows, _rng(self.seed, _BLEND))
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
        """The evaluation sets by name, all with the same columns; empty if there is nothing to evaluate on."""
        sets = self._open("eval", split="test")
        if self.config.holdout:
            held = Rows.join([held for _, held in self._holdout_split])
            # Shuffled, so that a limit on its rows leaves some of every source.
            seed = self.seed if self.config.holdout_seed is None else self.config.holdout_seed
            order = _rng(seed, _HOLDOUT_ORDER).permutation(len(held))
            sets.append((HELD_OUT, held.select(order)))
        if duplicates := _repeated([name for name, _ in sets]):
            raise ConfigError(f"data.eval has two sets called {duplicates[0]!r}. Give each source a name of its own.")
        columns = all_columns(rows for _, rows in sets)
        return {name: dataclasses.replace(rows, columns=columns)[: self.config.max_eval_rows] for name, rows in sets}

    @functools.cached_property
    def validation(self) -> Rows:
        """Rows of the training sources that are neither trained nor reported on."""
        return Rows.join([held for _, held in self._validation_split])

    @functools.cached_property
    def _validation_split(self) -> list[tuple[Rows, Rows]]:
        """Each training source's rows to train on and to validate on, after the held-out ones are taken."""
        sources = {name: kept for name, (kept, _) in zip(self._train_keys, self._holdout_split, strict=True)}
        counts = [min(_share_of(rows, self.validation_share), self.max_validation_rows) for rows in sources.values()]
        return self._split(sources, counts, _VALIDATION, "memory.validation")

    @functools.cached_property
    def _holdout_split(self) -> list[tuple[Rows, Rows]]:
        """Each training source's kept and held-out rows. They are split before blending, which may repeat a row."""
        opened = self._open("train", split="train")
        if not opened:
            raise ConfigError("data.train is missing. Name a file of prompts, or a data set on the Hub.")
        sources = {key: rows for key, (_, rows) in zip(self._train_keys, opened, strict=True)}
        counts = [_share_of(rows, self.config.holdout) if self.config.holdout else 0 for rows in sources.values()]
        return self._split(sources, counts, _HOLDOUT, f"data.holdout ({self.config.holdout})")

    @property
    def _train_keys(self) -> list[str]:
        return list(self.config.sources("train"))

    def _split(self, sources: dict[str, Rows], counts: list[int], stream: int, key: str) -> list[tuple[Rows, Rows]]:
        """Splits each source into the rows that are kept and about `counts` rows that are held out."""
        masks = self._held_masks(list(sources.values()), counts, stream)
        parts = []
        for (name, rows), is_held in zip(sources.items(), masks, strict=True):
            if is_held.all():
                raise ConfigError(
                    f"{key} leaves none of the {len(rows)} row(s) of {name} to train on. "
                    "Rows with one prompt count as one."
                )
            parts.append((rows.select(~is_held), rows.select(is_held)))
        return parts

    def _held_masks(self, sources: list[Rows], counts: list[int], stream: int) -> list[Bool[np.ndarray, "rows"]]:
        if not any(counts):
            return [np.zeros(len(rows), bool) for rows in sources]
        if self.config.holdout_seed is None:
            pairs = zip(sources, counts, strict=True)
            return [_rng(self.seed, stream).permutation(len(rows)) < count for rows, count in pairs]
        return held_by_prompt(sources, counts, f"{self.config.holdout_seed} {stream}", self.vision)

    def _open(self, use: Literal["train", "eval"], split: str) -> list[tuple[str, Rows]]:
        read = functools.partial(
            read_rows, config=self.config, split=split, modules=self.modules, reads_pairs=self.reads_pairs
        )
        sources = self.config.sources(use)
        return [
            (name, read(source.model_copy(update={"name": name}), key))
            for (key, source), name in zip(sources.items(), _names(sources), strict=True)
        ]


def _rng(seed: int, stream: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[stream]))


def _share_of(rows: Rows, share: float) -> int:
    return max(round(share * len(rows)), 1)


def blend(
    sizes: Sequence[int], weights: Sequence[float], until: str, limit: int | None, rng: np.random.Generator
) -> Int[np.ndarray, "rows"]:
    """Interleaves sources by picking one at random, again and again, and taking its next row.

    Returns indices into the sources laid end to end.
    """
    probabilities = np.divide(weights, sum(weights))
    ending = min if until == "first_exhausted" else max
    expected = min(ending(sizes / probabilities), limit or np.inf)
    if expected > max(MAX_BLEND_ROWS, sum(sizes)):
        raise ConfigError(
            f"The blend of data.train would have about {expected:,.0f} rows; the limit is {MAX_BLEND_ROWS:,}. "
            "Set data.max_rows, or raise the probability of the largest source."
        )
    picks = np.empty(0, np.int32)
    length = np.inf
    while length > len(picks):
        more = rng.choice(len(sizes), len(picks) // 8 or int(expected) + 8, p=probabilities)
        picks = np.append(picks, more.astype(np.int32))
        positions_by_source = [np.flatnonzero(picks == source) for source in range(len(sizes))]
        ends = [
            positions[size - 1] + 1 if len(positions) >= size else np.inf
            for positions, size in zip(positions_by_source, sizes, strict=True)
        ]
        length = min(ending(ends), limit or np.inf)
    order = np.empty(len(picks), np.int64)
    for positions, size, end in zip(positions_by_source, sizes, np.cumsum(sizes), strict=True):
        order[positions] = end - size + np.arange(len(positions)) % size
    return order[: int(length)]


def _names(by_key: dict[str, Source]) -> list[str]:
    """Names the sources. One without a name gets a short one or, if that is ambiguous, its path, subset and split."""
    sources = []
    for key, source in by_key.items():
        if isinstance(source.path, InlineObject):
            # Rows from Python have no path to be named after.
            source = source.model_copy(update={"name": source.name or key.removeprefix("data.")})
        sources.append(source)
    short = [source.name or short_name(source) for source in sources]
    full = [source.name or "-".join(filter(None, (source.path, source.subset, source.split))) for source in sources]
    return [full_name if name in _repeated(short) else name for name, full_name in zip(short, full, strict=True)]


def _repeated(names: Sequence[str]) -> list[str]:
    return [name for name, count in collections.Counter(names).items() if count > 1]
