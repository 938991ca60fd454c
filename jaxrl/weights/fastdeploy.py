"""Maps parameters to FastDeploy's names for a rollout model's tensors, and for those of its trainer.

Matrices are `[in, out]`, with q, k and v fused in that order, and gate before up; in gpt-oss, those two take turns.
"""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from jaxrl.errors import ConfigError
from jaxrl.models.decoder import parameter_shapes
from jaxrl.models.families import Family
from jaxrl.models.spec import LayerSpec, ModelSpec
from jaxrl.models.trainable import by_path, held_type, is_carried, is_correction, is_draft, is_vision
from jaxrl.weights.lazy import LazyTensor, joined
from jaxrl.weights.mapping import (
    TensorMapping,
    WeightMap,
    expert_numbers,
    stored_name,
    tensor_name,
    with_followers,
    with_other_modality,
)

Naming = Literal["current", "older"]
# Substitutions in turn. The training names follow from the checkpoint's, and both generations from the training names.
_TO_TRAINING = (("q_proj", "qkv_proj"), ("gate(_up)?_proj", "up_gate_proj"), (r"\.([qk]_norm)", r".qk_norm.\1"))
_TO_CURRENT = (
    (r"embed_tokens\b", "embed_tokens.embeddings"),
    ("(lm_head|eh_proj)", r"\1.linear"),
    (r"\{e\}\.(\w+)\.(weight|bias)", r"\1_\2"),
    (r"\.sinks", ".attn.sinks"),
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
_GLM_CORRECTION = "gate.e_score_correction_bias"
_GLM_CORRECTION_ALIAS = "experts.gate_correction_bias"


class InferenceTensor(NamedTuple):
    """One of a rollout model's tensors."""

    stored: TensorMapping
    training: str | list[str] | None
    """The name of the trainer's tensor, or of those to stack; None for an alias."""


@dataclasses.dataclass(frozen=True)
class FastDeployNames:
    family: Family
    spec: ModelSpec
    naming: Naming = "current"
    omits_head: bool = False
    trainer_ranks: int = 1
    """How many ranks the trainer spreads its experts over, where they come in two modalities."""

    def __post_init__(self) -> None:
        if self.naming not in ("current", "older"):
            raise ConfigError(f"naming is {self.naming!r}; it should be 'current' or 'older'.")
        if self.naming == "older" and not self.family.has_older_paddle_names:
            raise ConfigError(f"FastDeploy's older names cover only Qwen2 and ERNIE, not {self.family.model_type}.")
        counts = {layer.visual_experts.count for layer in self.spec.layers if layer.visual_experts}
        if uneven := [count for count in counts if count % self.trainer_ranks]:
            raise ConfigError(f"trainer_degree is {self.trainer_ranks}, which does not divide {uneven[0]} experts.")

    @property
    def table(self) -> WeightMap:
        return WeightMap([tensor.stored for tensor in self.tensors()])

    @property
    def training_table(self) -> WeightMap:
        entries = []
        for stored, training in self.tensors():
            if isinstance(training, list):
                entries += [stored._replace(name=name, expert=expert) for expert, name in enumerate(training)]
            elif training:
                entries.append(stored._replace(name=training, expert=None))
        return WeightMap(entries)

    def export(self, leaves: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Returns the tensors by FastDeploy's names.

        A weight whose leaves are `codes` and `scales` becomes int8, with a `_scale` tensor beside it.
        """
        tensors = {}
        for entry in self.table.written:
            if entry.paths[0] in leaves:
                tensor = entry.build(leaves)
                tensors[entry.name] = tensor.astype(held_type(entry.paths[0], tensor.dtype))
                continue
            codes = tuple(f"{path}/codes" for path in entry.paths)
            scales = tuple(f"{path}/scales" for path in entry.paths)
            tensors[entry.name] = entry._replace(paths=codes).build(leaves)
            tensors[f"{entry.name}_scale"] = TensorMapping("", scales, interleaves=entry.interleaves).build(leaves)
        return tensors

    def tensors(self) -> Iterator[InferenceTensor]:
        shapes = by_path(parameter_shapes(self.spec))
        followers = {follower for path in shapes for follower in _paths_in_same_tensor(path, shapes)[1:]}
        for path in shapes:
            if path in followers:
                continue
            if is_vision(path):
                yield from self._tower_tensor(path)
            elif is_carried(path):
                name = tensor_name(self.family, path)
                yield InferenceTensor(TensorMapping(name, (path,), transposed=len(shapes[path].shape) == 2), name)
            else:
                yield from self._tensors_of(path, path, shapes)
        if self.spec.tied_head and not self.omits_head:
            yield from self._tensors_of("head/weight", "embed/weight", shapes)

    def _tower_tensor(self, path: str) -> Iterator[InferenceTensor]:
        assert self.spec.vision
        name = tensor_name(self.family, path).removeprefix("model.")
        is_matrix = path.endswith("/weight") or (path.endswith("/kernel") and bool(self.spec.vision.resampler_eps))
        yield InferenceTensor(TensorMapping(name, (path,), transposed=is_matrix), name)

    def _tensors_of(self, role: str, path: str, shapes: Mapping[str, Any]) -> Iterator[InferenceTensor]:
        """Yields the tensors that hold the leaf `path`, named after `role`. The two differ only for a tied head."""
        shape = shapes[path].shape
        has_modalities = any(layer.visual_experts for layer in self.spec.layers)
        checkpoint = stored_name(self.family, self.spec, role).replace("language_model.", "")
        training = _substituted(re.sub("^model", self.family.paddle_root, checkpoint), _TO_TRAINING)
        name = _substituted(training, _TO_CURRENT if self.naming == "current" else _TO_OLDER)
        if has_modalities:
            name = _substituted(name, _by_modality("image" if "/visual_mlp/" in path else "text"))
        if is_draft(path):
            draft_layer = "layers.0.mtp_block" if path.startswith("draft/layer/") else "layers.0"
            name = re.sub(r"layers\.\d+", draft_layer, name)
        training = training.replace("up_gate_proj", self.family.paddle_mlp)
        is_transposed = len(shape) > 1 and role != "embed/weight" and not role.endswith("/bias")
        stored = TensorMapping(
            name, _paths_in_same_tensor(path, shapes), transposed=is_transposed, as_rows=is_correction(path)
        )
        if "{e}" in training:
            stored = stored._replace(interleaves=self.family.interleaves_experts)
            numbers = expert_numbers(path, shape[0], self.trainer_ranks if has_modalities else 1)
            yield InferenceTensor(stored, [training.format(e=number) for number in numbers])
        else:
            yield InferenceTensor(stored, training)
        if name.endswith(_GLM_CORRECTION):
            yield InferenceTensor(stored._replace(name=name.replace(_GLM_CORRECTION, _GLM_CORRECTION_ALIAS)), None)


def _paths_in_same_tensor(path: str, paths: Collection[str]) -> tuple[str, ...]:
    if is_correction(path):
        return with_other_modality(path, paths)
    # A layer may lack its keys' or values' projection.
    return tuple(follower for follower in with_followers(path) if follower in paths)


def _by_modality(kind: str) -> tuple[tuple[str, str], ...]:
    return (
        (r"experts\.gate_correction", "gate_correction"),
        (r"mlp\.(experts|gate)\.", rf"mlp.{kind}_fused_moe.\1."),
        ("weight_1$", "weight"),
    )


def ungrouped(qkv: LazyTensor, layer: LayerSpec, axis: int) -> LazyTensor:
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
