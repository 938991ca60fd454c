"""Maps pytree paths to named tensors, and back. Each form on disk is one `WeightMap`, used in both directions."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.errors import ModelError
from jaxrl.models.decoder import parameter_shapes
from jaxrl.models.families import Family
from jaxrl.models.spec import ModelSpec
from jaxrl.models.trainable import CARRIED, by_path, is_carried, is_correction, is_draft, is_vision
from jaxrl.weights.lazy import LazyTensor, are_equal, interleaved, joined, stacked

Leaves = dict[str, LazyTensor]
_LEAF_NAMES = {"weight": "weight", "scale": "weight", "bias": "bias"}
# Modules that some files hold as one tensor, by the name that replaces the first one's.
_FUSED = {"q_proj": ("qkv_proj",), "gate_proj": ("gate_up_proj", "up_gate_proj")}
_FOLLOWERS = {"query": ("key", "value"), "gate": ("up",)}


class TensorMapping(NamedTuple):
    """How one named tensor is made from leaves of the parameter tree."""

    name: str
    paths: tuple[str, ...]
    """The leaves, which are concatenated along their outputs in this order."""
    expert: int | None = None
    """The expert to take from stacked leaves, if any."""
    transposed: bool = False
    as_rows: bool = False
    """Whether each leaf, a vector, is a row of the tensor."""
    interleaves: bool = False
    """Whether the leaves' outputs take turns, rather than follow one another."""

    @property
    def _axis(self) -> int:
        return -2 if self.paths[0].endswith(("weight", "codes", "adapter/b")) else -1

    def build(self, leaves: Mapping[str, LazyTensor]) -> LazyTensor:
        parts = [leaves[path] if self.expert is None else leaves[path].item(self.expert) for path in self.paths]
        join = interleaved if self.interleaves and len(parts) > 1 else joined
        tensor = stacked(parts) if self.as_rows else join(parts, self._axis)
        return tensor.transposed() if self.transposed else tensor

    def take_apart(self, tensor: LazyTensor, shapes: Mapping[str, LazyTensor]) -> list[LazyTensor]:
        if self.as_rows:
            return [tensor.item(row) for row in range(len(self.paths))]
        tensor = tensor.transposed() if self.transposed else tensor
        if len(self.paths) == 1:
            return [tensor]
        if self.interleaves:
            return tensor.deinterleaved(len(self.paths), self._axis)
        return tensor.split([shapes[path].shape[self._axis] for path in self.paths], self._axis)


class WeightMap(NamedTuple):
    """The tensors that a form on disk writes, and the other names that it can read."""

    written: Sequence[TensorMapping]
    also_read: Sequence[TensorMapping] = ()
    ignored: str = "$^"
    """A pattern for names that are passed over."""

    @property
    def names(self) -> set[str]:
        return {entry.name for entry in (*self.written, *self.also_read)}

    def export(self, leaves: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        return {entry.name: entry.build(leaves) for entry in self.written}

    def gather(self, tensors: Mapping[str, LazyTensor], shapes: Mapping[str, Any], mismatch: str) -> Leaves:
        """Returns a leaf for each of `shapes`. An error begins with `mismatch`, and names the tensors at fault."""
        wanted = {path: LazyTensor(leaf.shape, np.dtype(np.float32), np.zeros) for path, leaf in shapes.items()}  # type: ignore[arg-type]
        pieces: dict[tuple[str, int | None], LazyTensor] = {}
        entries = [entry for entry in (*self.written, *self.also_read) if entry.name in tensors]
        for entry in entries:
            tensor = tensors[entry.name]
            shape = entry.build(wanted).shape
            if tensor.shape != shape:
                raise ModelError(f"{mismatch}: {entry.name} has shape {tensor.shape} instead of {shape}.")
            for path, part in zip(entry.paths, entry.take_apart(tensor, wanted), strict=True):
                earlier = pieces.setdefault((path, entry.expert), part)
                if not are_equal(earlier, part):
                    raise ModelError(f"{mismatch}: {entry.name} is tied to or fused from another, but differs from it.")

        def is_there(path: str, expert: int | None) -> bool:
            if (path, None) in pieces:
                return True
            if not shapes[path].shape:
                return False
            experts = range(shapes[path].shape[0]) if expert is None else [expert]
            return all((path, number) in pieces for number in experts)

        missing = [
            entry.name for entry in self.written if not all(is_there(path, entry.expert) for path in entry.paths)
        ]
        known = {entry.name for entry in entries}
        unexpected = [name for name in tensors if name not in known and not re.search(self.ignored, name)]
        faults = [
            f"{len(names)} {fault}, such as {', '.join(sorted(names)[:3])}"
            for fault, names in (("missing", missing), ("unexpected", unexpected))
            if names
        ]
        if faults:
            raise ModelError(f"{mismatch}: {'; '.join(faults)}.")
        return {
            path: pieces.get((path, None)) or stacked([pieces[path, expert] for expert in range(leaf.shape[0])])
            for path, leaf in wanted.items()
        }


def tensor_name(family: Family, path: str) -> str:
    """Returns the name in Hugging Face files, with `{e}` for an expert's number."""
    names = family.tensor_names
    if is_carried(path):
        return names[CARRIED].format(name=path.partition("/")[2].replace("/", "."))
    numbers = re.findall(r"\d+", path)
    pattern = re.sub(r"\d+", "{n}", path)
    module, leaf = pattern.rsplit("/", 1)
    template = names[pattern] if pattern in names else f"{names[module]}.{_LEAF_NAMES[leaf]}"
    return template.replace("{n}", numbers[0]) if numbers else template


def stack_name(name: str) -> str:
    """Returns the name of all experts' tensors together, from that of each, which has `{e}`."""
    return name.replace(".{e}", "").removesuffix(".weight").replace(".bias", "_bias")


def draft_prefix(family: Family, spec: ModelSpec) -> str:
    return family.draft_prefix or f"model.layers.{len(spec.layers)}."


def stored_name(family: Family, spec: ModelSpec, path: str) -> str:
    """Returns `tensor_name`, also for a draft head that files keep as an extra last layer."""
    if not family.draft_prefix:
        path = re.sub(r"^draft(/layer)?", f"layer_{len(spec.layers)}", path)
    return tensor_name(family, path)


def with_followers(path: str) -> tuple[str, ...]:
    """Returns the path, and those that are fused behind it: key and value behind a query, up behind a gate."""
    *parents, module, leaf = path.split("/")
    followers = () if is_vision(path) or is_carried(path) else _FOLLOWERS.get(module, ())
    return tuple("/".join([*parents, name, leaf]) for name in (module, *followers))


def with_other_modality(path: str, paths: Collection[str]) -> tuple[str, ...]:
    """Returns the path of a router's bias for text, and that for images and videos if there is one."""
    text = path.replace("/visual_mlp/", "/mlp/")
    visual = text.replace("/mlp/", "/visual_mlp/")
    return tuple(candidate for candidate in (text, visual) if candidate in paths)


def expert_numbers(path: str, count: int, ranks: int = 1) -> list[int]:
    """Returns the numbers of a stack's experts among those of both modalities.

    Each of a trainer's `ranks` holds its share of the experts for text, and then its share of the visual ones.
    """
    share = count // ranks
    offset = share if "/visual_mlp/" in path else 0
    return [2 * share * (expert // share) + expert % share + offset for expert in range(count)]


def checkpoint_table(family: Family, spec: ModelSpec) -> WeightMap:
    """Returns the map for Hugging Face files.

    It writes their names. It also reads fused projections, and tensors as transformers holds them in memory.
    """
    written, also_read = _forms(family, spec)
    also_read += itertools.chain(*_forms(family.in_memory, spec))
    if family.other_names:
        also_read += itertools.chain(*_forms(family.with_other_names(), spec))
    # A tower may lie beside the language model, rather than in it.
    tower_entries = [entry for entry in written if is_vision(entry.paths[0])]
    also_read += [entry._replace(name=entry.name.removeprefix("model.")) for entry in tower_entries]
    if family.has_bare_tower:
        also_read += written
        bare = family.bare_tower
        written = [entry._replace(name=entry.name.replace(f"model.{bare}", bare)) for entry in written]
    if spec.tied_head and not spec.scalar_head:
        # A tied matrix is saved under either name, or both.
        head_names = (tensor_name(form, "head/weight") for form in (family, family.in_memory))
        also_read += [TensorMapping(name, ("embed/weight",)) for name in head_names]
    # The first follows from config.json, and the others are a draft head's copies of the model's own tables.
    copies = r"rotary_emb\.inv_freq$|layers\.\d+\.(embed_tokens|shared_head\.head)\.weight$"
    ignored = [copies]
    if family.unused:
        ignored.append(family.unused)
    # Some files hold projections for keys and values that a layer takes from another.
    reusing = [index for index, layer in enumerate(spec.layers) if layer.reuses_keys]
    ignored += [rf"model\.layers\.{index}\.self_attn\.[kv]_(proj|norm)\." for index in reusing]
    if spec.scalar_head:
        ignored.append(r"^(language_model\.)?lm_head")
    written_by_name = {entry.name: entry for entry in written}
    read_by_name = {entry.name: entry for entry in also_read if entry.name not in written_by_name}
    return WeightMap(list(written_by_name.values()), list(read_by_name.values()), "|".join(ignored))


def _forms(family: Family, spec: ModelSpec) -> tuple[list[TensorMapping], list[TensorMapping]]:
    """Returns the tensors that are written, and other ways to group the same leaves."""
    written = list[TensorMapping]()
    others = list[TensorMapping]()
    shapes = by_path(parameter_shapes(spec))
    for path, leaf in shapes.items():
        name = stored_name(family, spec, path)
        entry = TensorMapping(name, (path,), transposed=bool(re.search(family.transposed, path)))
        if is_correction(path) and family.correction_is_row:
            rows = (row for row in with_other_modality(path, shapes) if tensor_name(family, row) == name)
            written.append(TensorMapping(name, tuple(rows), as_rows=True))
        elif "{e}" in name:
            numbers = enumerate(expert_numbers(path, leaf.shape[0]))
            per_expert = [
                TensorMapping(name.replace("{e}", str(number)), (path,), expert) for expert, number in numbers
            ]
            stack = entry._replace(name=stack_name(name))
            if family.interleaves_experts:
                stack = stack._replace(transposed=path.endswith("/weight"), interleaves=True)
                per_expert = []
            stacks = [stack] if "down_proj" in name else [*_fused_forms(stack)]
            is_stacked = family.stacks_experts and not (is_draft(path) and family.has_separate_draft_experts)
            written += stacks[:1] if is_stacked else per_expert
            others += [*per_expert, *stacks, *itertools.chain(*map(_fused_forms, per_expert))]
        else:
            written.append(entry)
            others += _fused_forms(entry)
    return written, others


def _fused_forms(first: TensorMapping) -> Iterator[TensorMapping]:
    if is_vision(first.paths[0]) or is_carried(first.paths[0]):
        return
    for single, names in _FUSED.items():
        if f".{single}" in first.name:
            for name in names:
                yield first._replace(name=first.name.replace(single, name), paths=with_followers(first.paths[0]))


def has_bare_tower(family: Family, tensors: Mapping[str, LazyTensor]) -> bool:
    return bool(family.bare_tower) and any(name.startswith(family.bare_tower) for name in tensors)


def has_separate_draft_experts(family: Family, spec: ModelSpec, tensors: Mapping[str, LazyTensor]) -> bool:
    """Whether the files hold a draft head's experts one by one, and all others stacked, as Qwen3.5's do."""
    if not (family.stacks_experts and spec.draft and spec.draft.experts):
        return False
    return stored_name(family, spec, "draft/layer/mlp/experts/down/weight").format(e=0) in tensors


def has_transposed_experts(family: Family, spec: ModelSpec, tensors: Mapping[str, LazyTensor]) -> bool:
    """Whether the files hold stacks of experts as `[in, out]` matrices.

    Qwen3-VL-MoE is published so, under the names that `[out, in]` ones have.
    """
    layer = next((number for number, layer in enumerate(spec.layers) if layer.experts), None)
    if layer is None or not family.stacks_experts or family.interleaves_experts:
        return False
    stem = tensor_name(family, f"layer_{layer}/mlp/experts/down/weight").partition("{e}")[0]
    shapes = [tensors[stem + name].shape[1:] for name in ("gate_up_proj", "down_proj") if stem + name in tensors]
    # One of the two may be square, but not both.
    width = spec.mixtures[0].width
    return shapes == [(spec.hidden_size, 2 * width), (width, spec.hidden_size)]
