"""Plans the sizes at which the decode loop is compiled, and chooses one for each call."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrl.rollout.cache.layout import ByPool
from jaxrl.sharding.devices import Device

# The loop returns to the host this often, to take in new prompts, to change size, and to notice Ctrl-C.
STEPS_PER_CALL = 32
# Each size has to be compiled, so there are few, and each has to save this share of a rollout's time.
_MAX_BUCKETS = 5
_MIN_SAVING = 0.02
# With carry-over the slots stay full, so a step's time goes by how closely its pool fits.
_MAX_CARRYING_BUCKETS = 10
_MIN_CARRYING_SAVING = 0.004


class DecodeBucket(NamedTuple):
    """The size of one compiled decode loop."""

    slots: int
    pages: int
    row_pages: int | None = None
    """The most pages that one episode may have; by default, all that it can ever need."""


class StepCost(NamedTuple):
    """A rough time for one decode step, as the bytes that the device could read in it."""

    fixed: float
    per_slot: float
    per_page: float
    per_window_page: float = 0
    ring_pages: int = 0

    @classmethod
    def on(cls, device: Device, layers: int, fixed_bytes: int, page_bytes: ByPool, episode_pages: ByPool) -> "StepCost":
        """Returns the cost on `device`. Every step reads `fixed_bytes`: the weights and the prompt pool."""
        # With this many rows, a product's arithmetic takes as long as reading its weights.
        balanced_rows = 16 if device.is_cpu else 200
        launches = layers * (5e6 if device.is_cpu else 150e6)
        # A recurrent state is read twice and written once.
        per_slot = fixed_bytes / balanced_rows + 3 * page_bytes.state
        return cls(launches + fixed_bytes, per_slot, page_bytes.full, page_bytes.window, episode_pages.window)

    def of(self, bucket: DecodeBucket) -> float:
        windows = self.per_window_page * min(bucket.pages, bucket.slots * self.ring_pages)
        return self.fixed + self.per_slot * bucket.slots + self.per_page * bucket.pages + windows


@functools.lru_cache(maxsize=64)
def plan_buckets(
    full: DecodeBucket, limit: int, page_size: int, cost: StepCost, *, rows_end_together: bool, carried_rows: int = 0
) -> tuple[DecodeBucket, ...]:
    """Returns the full bucket, and then ever cheaper ones: those that save most over rollouts of various lengths.

    `carried_rows` is how many episodes are admitted at once under carry-over, and otherwise 0.
    """
    max_buckets = _MAX_CARRYING_BUCKETS if carried_rows else _MAX_BUCKETS
    min_saving = _MIN_CARRYING_SAVING if carried_rows else _MIN_SAVING
    refills = 0 if rows_end_together else max(carried_rows / full.slots - 1, 0)
    slots, pages, share = _likely_demand(full, limit, page_size, rows_end_together, refills)
    slot_counts = {max(full.slots >> halvings, min(full.slots, 4)) for halvings in range(8)}
    page_counts = {int(np.ceil(full.pages * 0.5 ** (eighths / 8))) for eighths in range(64)}
    candidates = [DecodeBucket(*size) for size in itertools.product(sorted(slot_counts), sorted(page_counts))]
    costs = np.array(
        [np.where((slots <= size.slots) & (pages <= size.pages), cost.of(size), cost.of(full)) for size in candidates]
    )

    def cheapest_with(chosen: Sequence[int]) -> tuple[int, float]:
        """Returns the best candidate to add to `chosen`, and the total cost with it."""
        so_far = costs[list(chosen)].min(0, initial=cost.of(full))
        totals = np.minimum(costs, so_far) @ share
        return int(totals.argmin()), totals.min()

    chosen: list[int] = []
    total = cost.of(full) * share.sum()
    while len(chosen) < max_buckets - 1:
        best, _ = cheapest_with(chosen)
        extended = [*chosen, best]
        # An earlier choice may be a compromise that the new one makes needless.
        for _ in range(2 * len(extended)):
            best, new_total = cheapest_with(extended[1:])
            extended = [*extended[1:], best]
        if new_total > (1 - min_saving) * total:
            break
        chosen = extended
        total = new_total
    smaller = [candidates[index] for index in chosen]
    return full, *sorted(smaller, key=lambda bucket: -cost.of(bucket))


def _likely_demand(
    full: DecodeBucket, limit: int, page_size: int, rows_end_together: bool, refills: float
) -> tuple[np.ndarray, ...]:
    """Returns the slots and pages that calls need, and each call's share of the time.

    How long rows will be is not known, so this mixes rollouts whose rows end at random, on average after anything
    from a twelfth to a half of the limit. Each slot is first given `refills` more rows, on average.
    """
    steps = np.linspace(0, limit - 1, 64, endpoint=False).astype(int)
    call_starts = np.unique(steps // STEPS_PER_CALL * STEPS_PER_CALL)
    mean_lengths = limit * (np.array([np.inf]) if rows_end_together else np.geomspace(1 / 12, 1 / 2, 12))
    live = np.round(full.slots * np.exp(-call_starts / mean_lengths[:, None])).astype(int)
    ages = np.broadcast_to(call_starts, live.shape)
    durations = np.ones(live.shape)
    if refills:
        # While rows wait, every slot is taken, and the rows' mean age nears their mean length.
        growing_ages = mean_lengths[:, None] * (1 - np.exp(-np.linspace(0, refills, len(call_starts))))
        refill_duration = durations * refills * mean_lengths[:, None] / limit
        live = np.hstack([np.full_like(live, full.slots), live])
        ages = np.hstack([growing_ages, growing_ages[:, -1:] + ages])
        durations = np.hstack([refill_duration, durations])
    row_pages = np.ceil(np.minimum(ages + STEPS_PER_CALL, limit - 1) / page_size).astype(int)
    durations = durations * (live > 0)
    share = durations / durations.sum(1, keepdims=True)
    return live.ravel(), np.clip(live * row_pages, 1, full.pages).ravel(), share.ravel()


def choose_bucket(buckets: Sequence[DecodeBucket], slots: int, pages: int) -> tuple[DecodeBucket, int]:
    """Returns the cheapest bucket with so many slots and pages, and the live count at which to choose again."""
    fitting = [bucket for bucket in buckets if bucket.slots >= slots and bucket.pages >= pages]
    stop_at_live = max((bucket.slots for bucket in buckets if bucket.slots < slots), default=0)
    cheapest = fitting[-1] if fitting else buckets[0]
    return cheapest, stop_at_live
