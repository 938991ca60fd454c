"""Ends completions before their length limit, at stop tokens and stop strings."""

import bisect
import dataclasses
from collections.abc import Callable, Collection, Sequence

from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.turns import TurnLimits
from jaxrl.errors import ConfigError
from jaxrl.rollout.config import RolloutConfig
from jaxrl.weights.saved_model import SavedModel


def check_stop_ids(ids: Collection[int], vocab_size: int, key: str) -> None:
    if max(ids, default=0) >= vocab_size:
        raise ConfigError(f"{key} has {max(ids)}, but ids end at {vocab_size - 1}.")


@dataclasses.dataclass(frozen=True)
class StopCriteria:
    """What ends a completion. The device watches for `ids`; the host for `strings`, whenever the loop returns."""

    ids: Collection[int] = ()
    strings: Sequence[str] = ()
    decode_raw: Callable[[Sequence[int]], str] = repr
    """Decodes ids to text, special tokens included."""

    @classmethod
    def of(cls, config: RolloutConfig, source: PromptEncoder | SavedModel) -> "StopCriteria":
        """Combines `config` with the model's own stop ids. Stop strings need `source` to be an encoder."""
        ids = () if config.ignore_eos else source.stop_ids | set(config.stop_ids)
        if isinstance(source, PromptEncoder):
            return cls(ids, config.stop_strings, source.decode_raw)
        return cls(ids)

    def within(self, limits: TurnLimits) -> "StopCriteria":
        """Returns what ends a turn that has limits of its own."""
        if not (limits.ignore_eos or limits.stop_ids or limits.stop_strings):
            return self
        ids = {*(() if limits.ignore_eos else self.ids), *limits.stop_ids}
        return StopCriteria(ids, (*self.strings, *limits.stop_strings), self.decode_raw)

    def find(self, ids: Sequence[int], checked: int) -> int | None:
        """Returns the length up to the first token, after the first `checked`, that is a stop or completes one."""
        at_id = next((end for end, id_ in enumerate(ids[checked:], checked + 1) if id_ in self.ids), None)
        at_string = self._find_string(ids[:at_id], checked) if self.strings else None
        return at_string or at_id

    def _find_string(self, ids: Sequence[int], checked: int) -> int | None:
        # A token is at least a byte. The margin is for a character or a leading space that the cut spoils.
        longest_bytes = max(len(string.encode()) for string in self.strings)
        start = max(0, checked - longest_bytes - 4)

        def occurrences(end: int) -> int:
            text = self.decode_raw(ids[start:end])
            return sum(text.count(string) for string in self.strings)

        earlier = occurrences(checked)
        if occurrences(len(ids)) <= earlier:
            return None
        return bisect.bisect_right(range(len(ids)), earlier, lo=checked + 1, key=occurrences)
