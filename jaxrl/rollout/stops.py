"""What ends a completion before its limit."""

import bisect
import dataclasses
from collections.abc import Callable, Collection, Sequence

from jaxrl.data.encoder import PromptEncoder
from jaxrl.errors import ConfigError
from jaxrl.rollout.config import RolloutConfig
from jaxrl.weights.saved_model import SavedModel


def check_stop_ids(ids: Collection[int], vocab_size: int, key: str) -> None:
    if max(ids, default=0) >= vocab_size:
        raise ConfigError(f"{key} has {max(ids)}, but ids end at {vocab_size - 1}.")


@dataclasses.dataclass(frozen=True)
class StopCriteria:
    """The device watches for `ids`. The host watches for `strings`, whenever the loop returns to it."""

    ids: Collection[int] = ()
    strings: Sequence[str] = ()
    spell: Callable[[Sequence[int]], str] = repr
    """From ids to their text, special tokens included."""

    @classmethod
    def of(cls, config: RolloutConfig, source: PromptEncoder | SavedModel) -> "StopCriteria":
        """Stop strings need an encoder."""
        ids = () if config.ignore_eos else source.stop_ids | set(config.stop_ids)
        return cls(ids, config.stop_strings, source.spell) if isinstance(source, PromptEncoder) else cls(ids)

    def find(self, ids: Sequence[int], checked: int) -> int | None:
        """Returns the length up to the first token, after the first `checked`, that completes a stop string."""
        # A token is at least a byte. The margin is for a character or a leading space that the cut spoils.
        start = max(0, checked - max(len(string.encode()) for string in self.strings) - 4)

        def occurrences(end: int) -> int:
            text = self.spell(ids[start:end])
            return sum(text.count(string) for string in self.strings)

        earlier = occurrences(checked)
        if occurrences(len(ids)) <= earlier:
            return None
        return bisect.bisect_right(range(len(ids)), earlier, lo=checked + 1, key=occurrences)
