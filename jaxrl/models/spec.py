"""A model's shape, in terms that no family owns."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class RopeSpec:
    frequencies: tuple[float, ...]
    """Radians per position for each pair of channels, with any scaling applied."""
    amplitude: float = 1.0
    """Multiplies both cosine and sine (YaRN)."""
    adjacent_pairs: bool = False
    """Pairs channels (2j, 2j + 1) instead of (j, j + half)."""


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
