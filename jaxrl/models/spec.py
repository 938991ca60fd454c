"""A model's shape, in terms that no family owns."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class RopeSpec:
    frequencies: tuple[float, ...]
    """Radians per position for each pair of channels, with any scaling applied. Channels beyond these do not turn."""
    amplitude: float = 1.0
    """Multiplies both cosine and sine (YaRN)."""
    adjacent_pairs: bool = False
    """Pairs channels (2j, 2j + 1) instead of (j, j + half)."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    count: int
    top_k: int
    width: int
    shared_width: int = 0
    """Of the one MLP that every token also goes through."""
    sigmoid: bool = False
    """Scores each expert alone, rather than by a softmax over all."""
    corrected: bool = False
    """Whether a bias, which gradients do not train, shifts the choice but not the gates."""
    norm_floor: float | None = None
    """Gates are divided by their sum, or by this if it is more; None leaves them as they are."""
    groups: int = 1
    top_groups: int = 1
    """A token chooses within this many of the groups."""
    scale: float = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """Layers with equal specs are traced once between them."""

    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    window: int | None = None
    """How many tokens a query sees, itself included; None for all."""
    experts: ExpertsSpec | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    norm_eps: float
    tied_head: bool
    rope: RopeSpec
    layers: tuple[LayerSpec, ...]
    scalar_head: bool = False
    """Whether the head gives one number for each token, as a critic's does, instead of logits."""
    draft: LayerSpec | None = None
    """The layer of a multi-token-prediction head."""

    @property
    def mixtures(self) -> list[ExpertsSpec]:
        return [layer.experts for layer in self.layers if layer.experts]
