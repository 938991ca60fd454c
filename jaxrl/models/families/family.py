"""What a family is: data about its `config.json` and its tensor names."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import pydantic
from pydantic import PositiveFloat, PositiveInt

from jaxrl.errors import ModelError
from jaxrl.models.families.rope_config import rope_spec
from jaxrl.models.spec import LayerSpec, ModelSpec


class _DecoderConfig(pydantic.BaseModel):
    """The keys of `config.json` that all families share."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: int = pydantic.Field(gt=0, le=1000)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    architecture: str
    tensor_names: Mapping[str, str]
    """From a module's pytree path to its name in Hugging Face files; `{n}` stands for a layer's number."""
    switches: Mapping[str, bool | str]
    """For fields of `LayerSpec`: the value, or the key of `config.json` that holds it."""
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """What transformers assumes for absent keys, where this family differs from the rest."""
    has_windows: bool = False
    adjacent_rope_pairs: bool = False

    @property
    def classifier(self) -> str:
        return self.architecture.replace("ForCausalLM", "ForSequenceClassification")

    def with_scalar_head(self, name: str) -> "Family":
        return dataclasses.replace(self, tensor_names={**self.tensor_names, "score": name})

    def spec(self, given: Mapping[str, Any]) -> ModelSpec:
        keys = {**self.defaults, **given}
        if keys.get("quantization_config"):
            raise ModelError(
                "quantization_config is set, and quantised files are not supported. Use the original model."
            )
        config = _DecoderConfig.model_validate(keys)
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads or config.num_attention_heads
        if heads % kv_heads:
            raise ModelError(f"num_key_value_heads ({kv_heads}) does not divide num_attention_heads ({heads}).")
        switches = {name: bool(keys.get(key) if isinstance(key, str) else key) for name, key in self.switches.items()}
        layer = LayerSpec(
            hidden_size=config.hidden_size,
            mlp_size=config.intermediate_size,
            heads=heads,
            kv_heads=kv_heads,
            head_size=config.head_dim or config.hidden_size // heads,
            norm_eps=config.rms_norm_eps,
            **switches,
        )
        return ModelSpec(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            norm_eps=config.rms_norm_eps,
            tied_head=config.tie_word_embeddings,
            rope=rope_spec(keys, layer.head_size, adjacent_pairs=self.adjacent_rope_pairs),
            layers=tuple(dataclasses.replace(layer, window=window) for window in self._windows(config)),
        )

    def _windows(self, config: _DecoderConfig) -> list[int | None]:
        layers = range(config.num_hidden_layers)
        # Qwen2.5's files give a window size while the switch is off.
        if not (self.has_windows and config.use_sliding_window):
            return [None for _ in layers]
        if config.layer_types is None:
            return [config.sliding_window if index >= config.max_window_layers else None for index in layers]
        if len(config.layer_types) != len(layers):
            raise ModelError(f"layer_types has {len(config.layer_types)} entries for {len(layers)} layers.")
        return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]
