"""Works out how many tokens a model can read at once, and what that leaves for a prompt."""

import math
from typing import NamedTuple

from jaxrl.data.prompts import TokenLimit
from jaxrl.errors import ConfigError
from jaxrl.models.families.rope_config import rope_keys
from jaxrl.weights.saved_model import SavedModel


class PositionLimit(NamedTuple):
    tokens: float
    """The model's context length; infinite if `config.json` states none."""
    origin: str
    cause: str = "max_position_embeddings, with any RoPE scaling"

    @classmethod
    def of(cls, model: SavedModel) -> "PositionLimit":
        """Reads a model's limit. Linear and YaRN scaling stretch the stated length, unless it is stretched already."""
        config = model.family.text_keys(model.config)
        stated = config.get("max_position_embeddings") or math.inf
        if model.spec.rope.max_length:
            return cls(model.spec.rope.max_length, model.origin, "after which longrope scaling changes its frequencies")
        rope = rope_keys(config)
        is_scaled = rope.get("rope_type", rope.get("type")) in ("linear", "yarn")
        if not is_scaled or model.family.states_scaled_length or stated == math.inf:
            return cls(stated, model.origin)
        stretched = int(float(rope["factor"]) * (rope.get("original_max_position_embeddings") or stated))
        return cls(max(stated, stretched), model.origin)

    def room_beside(self, new_tokens: int, wanted: int) -> int:
        """Returns `wanted`, lowered to the room that `new_tokens` leave, if they leave any."""
        if new_tokens >= self.tokens:
            return wanted
        return int(min(wanted, self.tokens - new_tokens))

    def __str__(self) -> str:
        return f"the {self.tokens} positions of {self.origin} ({self.cause})"

    def narrowed(self, limit: TokenLimit, new_tokens: int = 0, key: str = "") -> TokenLimit:
        """Lowers a limit so that `new_tokens`, which `key` sets, still have positions after it."""
        if limit.tokens + new_tokens <= self.tokens:
            return limit
        if new_tokens >= self.tokens:
            raise ConfigError(f"{key} ({new_tokens}) leaves no room for a prompt within {self}. Lower it.")
        if not new_tokens:
            return TokenLimit(int(self.tokens), str(self), "Use a model with a longer context.")
        return TokenLimit(int(self.tokens) - new_tokens, f"{self} less {key}", f"Lower {key}.")
