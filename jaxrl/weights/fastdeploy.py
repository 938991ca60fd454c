"""FastDeploy's names for a rollout model's tensors, and for those of the trainer that feeds it.

Matrices are `[in, out]`, with q, k and v fused in that order, and gate before up.
"""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from jaxrl.errors import ConfigError
from jaxrl.models.decoder import parameter_shapes
from jaxrl.models.families import Family
from jaxrl.models.spec import LayerSpec, ModelSpec
from jaxrl.models.tuning import by_path, held_type, is_draft
from jaxrl.weights.lazy import Lazy, joined
from jaxrl.weights.names import Stored, Table, as_last_layer, tensor_name, with_followers

Naming = Literal["current", "older"]
# Substitutions in turn. The training names follow from the checkpoint's, and both generations from the training names.
_TO_TRAINING = (("q_proj", "qkv_proj"), ("gate_proj", "up_gate_proj"), (r"\.([qk]_norm)", r".qk_norm.\1"))
_TO_CURRENT = (
    ("embed_tokens", "embed_tokens.embeddings"),
    ("(lm_head|eh_proj)", r"\1.linear"),
    (r"\{e\}\.(\w+)\.weight", r"\1_weight"),
    ("moe_statics.e_score", "experts.gate"),
)
_TO_OLDER = (
    (r"^(ernie)\.layers", "model.hidden_layers"),
    (r"^(ernie|qwen2)\.", "model."),
    ("embed_tokens", "embeddings.word_embeddings"),
    ("lm_head", "lm_head.out_linear"),
    (r"norm\.weight", "norm.ln_weight"),
    (r"experts\.\{e\}\.up_gate_proj\.", "fused_moe.moe_ffn1_"),
    (r"experts\.\{e\}\.down_proj\.", "fused_moe.moe_ffn2_"),
    (r"gate\.weight", "fused_moe.gate_weight"),
    ("moe_statics.e_score", "fused_moe.gate"),
    ("up_gate_proj", "gate_up_proj"),
    (r"_proj\.", "_proj.linear_"),
)
_GLM_CORRECTION, _ITS_ALIAS = "gate.e_score_correction_bias", "experts.gate_correction_bias"


class InferenceTensor(NamedTuple):
    """One of a rollout model's tensors."""

    stored: Stored
    training: str | list[str] | None
    """The trainer's tensor, or those to stack; None for an alias."""


@dataclasses.dataclass(frozen=True)
class FastDeployNames:
    family: Family
    spec: ModelSpec
    naming: Naming = "current"
    omits_head: bool = False

    def __post_init__(self) -> None:
        if self.naming not in ("current", "older"):
            raise ConfigError(f"naming is {self.naming!r}; it should be 'current' or 'older'.")
        if self.naming == "older" and not self.family.has_older_paddle_names:
            raise ConfigError(f"FastDeploy's older names cover only Qwen2 and ERNIE, not {self.family.model_type}.")

    @property
    def table(self) -> Table:
        return Table([tensor.stored for tensor in self.tensors()])

    @property
    def training_table(self) -> Table:
        def entries(stored: Stored, training: str | list[str]) -> Iterator[Stored]:
            names = enumerate(training) if isinstance(training, list) else [(None, training)]
            return (stored._replace(name=name, expert=expert) for expert, name in names)

        return Table([entry for it in self.tensors() if it.training for entry in entries(it.stored, it.training)])

    def export(self, leaves: Mapping[str, Lazy]) -> dict[str, Lazy]:
        """A weight whose leaves are `codes` and `scales` becomes int8, with a `_scale` tensor beside it."""
        tensors = {}
        for entry in self.table.written:
            if entry.paths[0] in leaves:
                tensor = entry.build(leaves)
                tensors[entry.name] = tensor.astype(held_type(entry.paths[0], tensor.dtype))
                continue
            codes, scales = (tuple(f"{path}/{part}" for path in entry.paths) for part in ("codes", "scales"))
            tensors[entry.name] = entry._replace(paths=codes).build(leaves)
            tensors[f"{entry.name}_scale"] = Stored("", scales).build(leaves)
        return tensors

    def tensors(self) -> Iterator[InferenceTensor]:
        shapes = by_path(parameter_shapes(self.spec))
        followers = {follower for path in shapes for follower in with_followers(path)[1:]}
        for path, leaf in shapes.items():
            if path not in followers:
                yield from self._tensors_of(path, path, leaf.shape)
        if self.spec.tied_head and not self.omits_head:
            yield from self._tensors_of("head/weight", "embed/weight", shapes["embed/weight"].shape)

    def _tensors_of(self, role: str, path: str, shape: tuple[int, ...]) -> Iterator[InferenceTensor]:
        checkpoint = tensor_name(self.family, as_last_layer(role, self.spec))
        training = _substituted(re.sub("^model", self.family.paddle_root, checkpoint), _TO_TRAINING)
        name = _substituted(training, _TO_CURRENT if self.naming == "current" else _TO_OLDER)
        if is_draft(path):
            name = re.sub(r"layers\.\d+", "layers.0.mtp_block" if path.startswith("draft/layer/") else "layers.0", name)
        training = training.replace("up_gate_proj", self.family.paddle_mlp)
        is_transposed = len(shape) > 1 and role != "embed/weight"
        stored = Stored(name, with_followers(path), transposed=is_transposed, as_row=path.endswith("correction"))
        yield InferenceTensor(
            stored, [training.format(e=expert) for expert in range(shape[0])] if "{e}" in training else training
        )
        if name.endswith(_GLM_CORRECTION):
            yield InferenceTensor(stored._replace(name=name.replace(_GLM_CORRECTION, _ITS_ALIAS)), None)


def ungrouped(qkv: Lazy, layer: LayerSpec, axis: int) -> Lazy:
    """Puts all queries first, then keys, then values, where each KV head had its own together."""
    sizes = [heads * layer.head_size for heads in (layer.heads // layer.kv_heads, 1, 1)] * layer.kv_heads
    if qkv.shape[axis] != sum(sizes):
        return qkv
    parts = qkv.split(sizes, axis)
    return joined(parts[0::3] + parts[1::3] + parts[2::3], axis)


def _substituted(name: str, rules: tuple[tuple[str, str], ...]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name
