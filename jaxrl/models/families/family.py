"""Defines `Family`, which says how to read one architecture's `config.json` and what its tensors are named."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

import pydantic
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from jaxrl.errors import ModelError
from jaxrl.models.families.quantisation_config import fp8_config
from jaxrl.models.families.rope_config import rope_spec
from jaxrl.models.spec import Activation, ExpertsSpec, LayerSpec, ModelSpec

WINDOW_IN_ALL_LAYERS = {"use_sliding_window": True, "max_window_layers": 0, "layer_types": None}
"""The `fixed` keys of a family in which `sliding_window` alone decides."""
# For each activation: the key that names it in the families that have it, and its names there.
_ACTIVATION_KEYS = {
    "silu": ("hidden_act", ("silu", "swish")),
    "tanh_gelu": ("hidden_activation", ("gelu_pytorch_tanh",)),
}


class _DecoderConfig(pydantic.BaseModel):
    """The keys of `config.json` that all families share."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: int = pydantic.Field(gt=0, le=1000)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    max_position_embeddings: NonNegativeInt | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None


class ExpertKeys(pydantic.BaseModel, abc.ABC):
    """The keys of `config.json` by which one family describes its experts."""

    draft_layers: int = 0

    @abc.abstractmethod
    def spec(self) -> ExpertsSpec: ...

    @abc.abstractmethod
    def is_sparse(self, layer: int) -> bool: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """One Hugging Face architecture, described by how it differs from the others."""

    model_type: str
    architecture: str
    classifier_stem: str = ""
    """What the name of the architecture with a scalar head starts with, if not as `architecture` does."""
    tensor_names: Mapping[str, str]
    """The name in Hugging Face files of each module or leaf, by pytree path.

    `{n}` is a layer's number, and `{e}` an expert's. Leaves that have the same name are one tensor. `carried`
    gives the name of each of `ModelSpec.carried`, from its `{name}`.
    """
    memory_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The names that differ in a model that transformers has loaded. They are read too, and PEFT uses them."""
    other_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The names that differ in some files. They are only read."""
    draft_prefix: str = ""
    """What a draft head's names start with, if it has its own, rather than those of one more layer."""
    draft_key: str = "num_nextn_predict_layers"
    """The key of `config.json` that declares a draft head."""
    has_separate_draft_experts: bool = False
    """Whether a model's files hold the draft head's experts one by one, though the family `stacks_experts`."""
    transposed: str = "$^"
    """A pattern for the paths of matrices that files hold as `[in, out]`."""
    unused: str = ""
    """A pattern for tensors that files may hold, and that are left out."""
    stacks_experts: bool = False
    """Whether files hold a layer's experts together, as transformers does in memory, rather than one by one."""
    interleaves_experts: bool = False
    """Whether those stacks are `[experts, in, out]`, with gate and up in even and odd columns, in memory too."""
    correction_is_row: bool = False
    """Whether files hold a router's correction bias as a row of a matrix, rather than as a vector."""
    bare_tower: str = ""
    """The tower's prefix in the publisher's files, where transformers writes `model.` before it."""
    has_bare_tower: bool = False
    """Whether a model's files use that prefix."""
    paddle_root: str = "model"
    """What FastDeploy's names begin with."""
    paddle_mlp: str = "gate_up_fused_proj"
    """What FastDeploy's trainer calls the fused gate and up projections."""
    has_older_paddle_names: bool = False
    activation: Activation = "silu"
    switches: Mapping[str, bool | str]
    """For each boolean field of `LayerSpec`: its value, or the key of `config.json` that holds it."""
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """What transformers assumes for absent keys, where this family differs from the rest."""
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Keys that the family does not read, with the value that it behaves as."""
    expert_keys: type[ExpertKeys] | None = None
    has_windows: bool = False
    has_linear_layers: bool = False
    """Whether `layer_types` chooses between attention and recurrent layers, which `with_extras` then reads."""
    partial_rope: bool = False
    adjacent_rope_pairs: bool = False
    states_scaled_length: bool = False
    """Whether `max_position_embeddings` already allows for the RoPE scaling."""
    grows_queries: bool = False
    """Whether the family reads `llama_4_scaling_beta`, which scales queries by their position."""
    text_keys: Callable[[Mapping[str, Any]], Mapping[str, Any]] = dict
    """Picks the decoder's keys from `config.json`."""
    with_extras: Callable[[ModelSpec, Mapping[str, Any]], ModelSpec] | None = None
    """Adds what the fields above cannot say, such as a vision tower, given the keys of `config.json`."""
    turn_ends: tuple[str, ...] = ()
    """The tokens with which the family's chat templates end a reply, and which its configs may not declare."""

    @property
    def classifier(self) -> str:
        """The name of transformers' architecture for this family with a scalar head."""
        return f"{self.classifier_stem or self.architecture.rpartition('For')[0]}ForSequenceClassification"

    @property
    def in_memory(self) -> "Family":
        """This family with the tensor names and layouts of a model that transformers has loaded."""
        return dataclasses.replace(self, tensor_names={**self.tensor_names, **self.memory_names}, transposed="$^")

    def with_other_names(self) -> "Family":
        return dataclasses.replace(self, tensor_names={**self.tensor_names, **self.other_names})

    def with_separate_draft_experts(self) -> "Family":
        return dataclasses.replace(self, has_separate_draft_experts=True)

    def with_transposed_experts(self) -> "Family":
        return dataclasses.replace(self, transposed="/experts/")

    def with_bare_tower(self) -> "Family":
        return dataclasses.replace(self, has_bare_tower=True)

    def with_scalar_head(self, name: str) -> "Family":
        return dataclasses.replace(self, tensor_names={**self.tensor_names, "score": name})

    def spec(self, raw_config: Mapping[str, Any]) -> ModelSpec:
        """Translates the contents of a `config.json`."""
        keys = {**self.defaults, **self.text_keys(raw_config), **self.fixed}
        fp8_config(keys)  # Refuses other quantised files before they are downloaded.
        config = _DecoderConfig.model_validate(keys | {"layer_types": None} if self.has_linear_layers else keys)
        key, names = _ACTIVATION_KEYS[self.activation]
        if keys.get(key, names[0]) not in names:
            raise ModelError(f"{key} is {keys[key]!r}; it should be {names[0]!r}.")
        heads = config.num_attention_heads
        kv_heads = config.num_key_value_heads or config.num_attention_heads
        if heads % kv_heads:
            raise ModelError(f"num_key_value_heads ({kv_heads}) does not divide num_attention_heads ({heads}).")
        switches: dict[str, Any] = {
            name: bool(keys.get(key) if isinstance(key, str) else key) for name, key in self.switches.items()
        }
        layer = LayerSpec(
            hidden_size=config.hidden_size,
            mlp_size=config.intermediate_size,
            heads=heads,
            kv_heads=kv_heads,
            head_size=config.head_dim or config.hidden_size // heads,
            norm_eps=config.rms_norm_eps,
            activation=self.activation,
            **switches,
        )
        experts = self.expert_keys.model_validate(keys) if self.expert_keys else None
        if experts and not (experts.draft_layers or any(map(experts.is_sparse, range(config.num_hidden_layers)))):
            experts = None
        moe_layer = dataclasses.replace(layer, experts=_checked(experts.spec())) if experts else layer
        layers = []
        for index, window in enumerate(self._windows(config)):
            template = moe_layer if experts and experts.is_sparse(index) else layer
            layers.append(dataclasses.replace(template, window=window))
        rope = rope_spec(
            keys,
            layer.head_size,
            adjacent_pairs=self.adjacent_rope_pairs,
            partial=self.partial_rope,
            grows_queries=self.grows_queries,
        )
        spec = ModelSpec(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            norm_eps=config.rms_norm_eps,
            tied_head=config.tie_word_embeddings,
            rope=rope,
            layers=tuple(layers),
            draft=moe_layer if experts and experts.draft_layers else None,
        )
        return self.with_extras(spec, keys) if self.with_extras else spec

    def _windows(self, config: _DecoderConfig) -> list[int | None]:
        """Returns each layer's sliding window, or None where it has full attention."""
        layers = range(config.num_hidden_layers)
        # Qwen2.5's files give a window size while the switch is off.
        if not (self.has_windows and config.use_sliding_window):
            return [None for _ in layers]
        if config.layer_types is None:
            return [config.sliding_window if index >= config.max_window_layers else None for index in layers]
        if len(config.layer_types) != len(layers):
            raise ModelError(f"layer_types has {len(config.layer_types)} entries for {len(layers)} layers.")
        return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]


def _checked(experts: ExpertsSpec) -> ExpertsSpec:
    count = experts.count
    groups = experts.groups
    kept = experts.top_groups
    if kept != groups and (count % groups or count < 2 * groups or kept > groups):
        raise ModelError(f"{count} experts do not form {groups} groups of which to choose {kept}.")
    available = count * kept // groups
    if experts.top_k > available:
        raise ModelError(f"a token should use {experts.top_k} experts, but has {available} to choose from.")
    return experts
