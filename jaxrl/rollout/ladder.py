"""Chooses buckets for work that is not known in advance, and compiles better ones in the background."""

import math
import threading

from jaxrl.rollout.buckets import DecodeBucket
from jaxrl.rollout.programs import EnginePrograms
from jaxrl.rollout.sizes import EngineSizes, bucket_length

# A new size takes seconds to compile, and memory to keep, so it has to save this share of a step.
_MIN_SAVING = 0.1
_LOOK_AHEAD = 1.25
_MIN_SLOTS = 4
_MIN_ROW_TOKENS = 512


class BucketLadder:
    """Starts with the planned buckets, of which the first holds anything. So no request waits for the compiler."""

    def __init__(self, programs: EnginePrograms, sizes: EngineSizes):
        self._programs = programs
        self._sizes = sizes
        self._ready: list[DecodeBucket] = []
        self._compiling: threading.Thread | None = None
        for bucket in sizes.buckets:
            self._compile(bucket)

    def choose(self, needed: DecodeBucket) -> DecodeBucket:
        """Returns the cheapest compiled bucket that holds what is `needed`."""
        # Completions grow, so the next pool is prepared before it is needed.
        for demand in (needed, needed._replace(pages=math.ceil(needed.pages * _LOOK_AHEAD))):
            wanted = self._rounded_up(demand)
            is_worth_it = self._cost(wanted) < (1 - _MIN_SAVING) * self._cost(self._cheapest(demand))
            if is_worth_it and not (self._compiling and self._compiling.is_alive()):
                self._compiling = threading.Thread(target=self._compile, args=[wanted], name="jaxrl-compile")
                self._compiling.start()
        return self._cheapest(needed)

    def _cheapest(self, needed: DecodeBucket) -> DecodeBucket:
        return min((bucket for bucket in self._ready if self._holds(bucket, needed)), key=self._cost)

    def _compile(self, bucket: DecodeBucket) -> None:
        self._programs.decode[bucket].compiled()
        for row_pages in self._sizes.read_stages(bucket):
            self._programs.read[self._sizes.pools(bucket), row_pages].compiled()
        self._ready.append(bucket)

    def _rounded_up(self, needed: DecodeBucket) -> DecodeBucket:
        sizes = self._sizes
        slots = max(_MIN_SLOTS, 2 ** math.ceil(math.log2(needed.slots)))
        row_pages = max(_MIN_ROW_TOKENS // sizes.page_size, 1)
        while row_pages < self._row_pages(needed):
            row_pages *= 4
        return DecodeBucket(
            min(slots, sizes.slots),
            min(bucket_length(needed.pages), sizes.pages),
            row_pages if row_pages < sizes.pages_per_row else None,
        )

    def _holds(self, bucket: DecodeBucket, needed: DecodeBucket) -> bool:
        has_pages = bucket.pages >= min(needed.pages, self._sizes.pages)
        return bucket.slots >= needed.slots and has_pages and self._row_pages(bucket) >= self._row_pages(needed)

    def _row_pages(self, bucket: DecodeBucket) -> int:
        return bucket.row_pages or self._sizes.pages_per_row

    def _cost(self, bucket: DecodeBucket) -> float:
        cost = self._sizes.step_cost
        # Each slot gathers a partial result for every page that it may have: about the bytes of a few tokens.
        gathered_pages = bucket.slots * self._row_pages(bucket) * 4 / self._sizes.page_size
        return cost.of(bucket) + cost.per_page * gathered_pages
