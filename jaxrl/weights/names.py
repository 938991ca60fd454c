"""From pytree paths to named tensors, and back. A form on disk is a table of `Stored`, which serves both ways."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.errors import ModelError
from jaxrl.models.decoder import parameter_shapes
from jaxrl.models.families import Family
from jaxrl.models.spec import ModelSpec
from jaxrl.models.tuning import by_path
from jaxrl.weights.lazy import Lazy, are_equal, joined, stacked

Leaves = dict[str, Lazy]
_LEAF_NAMES = {"weight": "weight", "scale": "weight", "bias": "bias"}
# Modules that some files hold as one tensor, by the name that replaces the first one's.
_FUSED = {"q_proj": ("qkv_proj",), "gate_proj": ("gate_up_proj", "up_gate_proj")}
_FOLLOWERS = {"query": ("key", "value"), "gate": ("up",)}


class Stored(NamedTuple):
    """One named tensor, in terms of our leaves."""

    name: str
    paths: tuple[str, ...]
    """Joined along their outputs, in this order."""
    expert: int | None = None
    """Takes one expert from stacked leaves."""
    transposed: bool = False
    as_row: bool = False

    @property
    def _axis(self) -> int:
        return -2 if self.paths[0].endswith(("weight", "codes")) else -1

    def build(self, leaves: Mapping[str, Lazy]) -> Lazy:
        parts = [leaves[path] if self.expert is None else leaves[path].item(self.expert) for path in self.paths]
        tensor = joined(parts, self._axis)
        return tensor.transposed() if self.transposed else stacked([tensor]) if self.as_row else tensor

    def take_apart(self, tensor: Lazy, shapes: Mapping[str, Lazy]) -> list[Lazy]:
        tensor = tensor.transposed() if self.transposed else tensor.item(0) if self.as_row else tensor
        sizes = [shapes[path].shape[self._axis] for path in self.paths]
        return tensor.split(sizes, self._axis) if len(sizes) > 1 else [tensor]


class Table(NamedTuple):
    written: Sequence[Stored]
    also_read: Sequence[Stored] = ()
    ignored: str = "$^"
    """A pattern for names that are passed over."""

    @property
    def names(self) -> set[str]:
        return {entry.name for entry in (*self.written, *self.also_read)}

    def export(self, leaves: Mapping[str, Lazy]) -> dict[str, Lazy]:
        return {entry.name: entry.build(leaves) for entry in self.written}

    def gather(self, tensors: Mapping[str, Lazy], shapes: Mapping[str, Any], mismatch: str) -> Leaves:
        """Returns a leaf for each of `shapes`. An error begins with `mismatch`, and names the tensors at fault."""
        wanted = {path: Lazy(leaf.shape, np.dtype(np.float32), np.zeros) for path, leaf in shapes.items()}  # type: ignore[arg-type]
        pieces: dict[tuple[str, int | None], Lazy] = {}
        entries = [entry for entry in (*self.written, *self.also_read) if entry.name in tensors]
        for entry in entries:
            tensor, shape = tensors[entry.name], entry.build(wanted).shape
            if tensor.shape != shape:
                raise ModelError(f"{mismatch}: {entry.name} has shape {tensor.shape} instead of {shape}.")
            for path, part in zip(entry.paths, entry.take_apart(tensor, wanted), strict=True):
                if not are_equal(pieces.setdefault((path, entry.expert), part), part):
                    raise ModelError(f"{mismatch}: {entry.name} is tied to or fused from another, but differs from it.")
        missing = [
            entry.name
            for entry in self.written
            if not all((path, entry.expert) in pieces or (path, None) in pieces for path in entry.paths)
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


def tensor_name(family: Family, path: str, names: Mapping[str, str] | None = None) -> str:
    """Returns the name in Hugging Face files, with `{e}` for an expert's number."""
    names, numbers, pattern = names or family.tensor_names, re.findall(r"\d+", path), re.sub(r"\d+", "{n}", path)
    module, leaf = pattern.rsplit("/", 1)
    template = names[pattern] if pattern in names else f"{names[module]}.{_LEAF_NAMES[leaf]}"
    return template.replace("{n}", numbers[0]) if numbers else template


def draft_prefix(spec: ModelSpec) -> str:
    return f"model.layers.{len(spec.layers)}."


def as_last_layer(path: str, spec: ModelSpec) -> str:
    """Files keep the draft head as one more layer."""
    return re.sub(r"^draft(/layer)?", f"layer_{len(spec.layers)}", path)


def with_followers(path: str) -> tuple[str, ...]:
    """Returns the path, and those that are fused behind it: key and value behind a query, up behind a gate."""
    *parents, module, leaf = path.split("/")
    return tuple("/".join([*parents, name, leaf]) for name in (module, *_FOLLOWERS.get(module, ())))


def checkpoint_table(family: Family, spec: ModelSpec) -> Table:
    """Writes Hugging Face's names. Also reads fused projections, and experts as transformers holds them in memory."""
    written, also_read = list[Stored](), list[Stored]()
    for path, leaf in by_path(parameter_shapes(spec)).items():
        in_files = as_last_layer(path, spec)
        name, as_row = tensor_name(family, in_files), family.correction_is_row and path.endswith("correction")
        for expert in range(leaf.shape[0]) if "{e}" in name else [None]:
            written.append(Stored(name.replace("{e}", str(expert)), (path,), expert, as_row=as_row))
            also_read += _fused_forms(written[-1])
        if "{e}" in name:
            whole = Stored(name.replace(".{e}", "").removesuffix(".weight"), (path,))
            also_read += [whole] if "down_proj" in name else _fused_forms(whole)
        if re.sub(r"\d+", "{n}", in_files) in family.other_names:
            also_read.append(written[-1]._replace(name=tensor_name(family, in_files, family.other_names)))
    if spec.tied_head and not spec.scalar_head:
        # A tied matrix is saved under either name, or both.
        also_read.append(Stored(tensor_name(family, "head/weight"), ("embed/weight",)))
    # The first follows from config.json, and the others are a draft head's copies of the model's own tables.
    copies = r"rotary_emb\.inv_freq$|layers\.\d+\.(embed_tokens|shared_head\.head)\.weight$"
    ignored = copies, family.unused, "^lm_head" if spec.scalar_head else ""
    return Table(written, also_read, "|".join(filter(None, ignored)))


def _fused_forms(first: Stored) -> Iterator[Stored]:
    for single, names in _FUSED.items():
        for name in names if f".{single}" in first.name else ():
            yield Stored(first.name.replace(single, name), with_followers(first.paths[0]), first.expert)
