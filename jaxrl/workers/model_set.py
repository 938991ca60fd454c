"""The models that a config calls for, described but not yet read."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl.config.sections import Config
from jaxrl.data.vision.config import VisionConfig
from jaxrl.errors import ConfigError, error_prefix
from jaxrl.kernels.attention import Kernel
from jaxrl.kernels.experts import ExpertKernel
from jaxrl.kernels.selection import (
    ATTENTION_KERNELS,
    EXPERT_KERNELS,
    AttentionShape,
    ExpertShape,
    attention_fault,
    expert_fault,
    select_kernel,
)
from jaxrl.models.decoder import Decoder
from jaxrl.models.trainable import SplitParams, is_draft
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.sharding.devices import Device
from jaxrl.sharding.mesh import mesh_shape
from jaxrl.weights.buckets import as_path
from jaxrl.weights.checksums import fingerprint_tensors
from jaxrl.weights.loader import fingerprint_model, lazy_params
from jaxrl.weights.peft import PeftAdapter
from jaxrl.weights.saved_model import SavedModel
from jaxrl.weights.trainable import choose_tuning, read_tuned, tuning_of
from jaxrl.weights.writing import describe_trained
from jaxrl.workers.policy import Critic, Policy


@dataclasses.dataclass(frozen=True)
class ModelSet:
    """The reference needs no entry: it is the policy with other trained weights."""

    policy: Policy
    critic: Critic | None = None
    teacher: Policy | None = None
    saved: dict[str, SavedModel] = dataclasses.field(default_factory=dict, compare=False)
    """By config section: `model`, and `critic` and `teacher` if they have a path."""
    adapter: PeftAdapter | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def open(cls, config: Config, device: Device, *, weights: bool = True) -> "ModelSet":
        dtype = device.compute_type(config.model.dtype)
        lora = config.lora
        freeze = config.model.freeze
        sections = [section for section in ("model", "critic", "teacher") if getattr(config, section).path]
        saved = {section: open_model(config, section, weights=weights) for section in sections}
        if config.draft.path:
            with error_prefix("draft.path"):
                saved["model"] = saved["model"].with_draft_from(config.draft.path)
        _check_features(config, saved["model"])
        kernel, expert_kernel = choose_kernels(config, device, *saved.values(), checked=weights)
        with error_prefix("lora.adapter"):
            adapter = PeftAdapter.open(lora.adapter, saved["model"]) if lora.adapter else None
            if adapter and weights:
                adapter.check_base(saved["model"])
        choose = functools.partial(choose_tuning, freeze=freeze, trains_tower=config.vision.train)
        decoder = functools.partial(
            Decoder, dtype=dtype, replicates_tower=config.vision.replicate, expert_kernel=expert_kernel
        )
        tuning = tuning_of(adapter, lora) if adapter else choose(saved["model"], lora)
        model = decoder(
            saved["model"].spec, tuning=dataclasses.replace(tuning, trains_draft=config.draft.loss_coef > 0)
        )
        sampling = SamplingParams() if config.algorithm.is_supervised else SamplingParams.of(config.rollout)
        balance = config.algorithm.balance_coef
        critic = None
        teacher = None
        # A stack would not be split along `tensor` as its parts are.
        inference_model = InferenceModel.of(
            model, config.rollout, config.draft, may_fuse=not device.is_cpu and config.mesh.tensor == 1
        )
        policy = Policy(inference_model, sampling, kernel, balance, config.draft.loss_coef)
        if "critic" in saved:
            own_lora = lora.model_copy(update={"rank": tuning.rank, "alpha": tuning.alpha})
            tuning = choose(saved["critic"], own_lora)
        if config.algorithm.has_critic:
            spec = dataclasses.replace(saved.get("critic", saved["model"]).spec, scalar_head=True, draft=None)
            critic = Critic(decoder(spec, tuning=tuning), kernel, balance)
        if "teacher" in saved:
            spec = dataclasses.replace(saved["teacher"].spec, draft=None)
            teacher = Policy(InferenceModel(decoder(spec)), SamplingParams(), kernel)
        return cls(policy, critic, teacher, saved, adapter)

    def read_policy(self, mesh: Mesh, rng: np.random.Generator) -> SplitParams:
        """Returns the weights that the policy starts from, the trained ones in float32."""
        with error_prefix("model.path"):
            return read_tuned(self.saved["model"], self.policy.model, mesh, rng, self.adapter)

    def describe_policy(self, folder: Path, weights: SplitParams) -> None:
        """Writes the files that, beside its `params`, make a checkpoint a model."""
        describe_trained(folder, self.saved["model"], self.policy.model.tuning)

    @functools.cached_property
    def checksums(self) -> dict[str, str]:
        """Of each of `saved`, as it was when the run read it."""
        return {section: fingerprint_model(saved) for section, saved in self.saved.items()}

    def fingerprints(self) -> dict[str, str]:
        """By config key, of the files that the weights are read from."""
        found = {f"{section}.path": it for section, it in self.checksums.items()}
        if self.adapter:
            found["lora.adapter"] = fingerprint_tensors(self.adapter.tensors)
        if (model := self.saved["model"]).draft:
            found["draft.path"] = fingerprint_tensors(
                {path: it for path, it in lazy_params(model).items() if is_draft(path)}
            )
        return found


def _check_features(config: Config, model: SavedModel) -> None:
    values = config.by_key()
    spec = model.spec
    usual = dict(VisionConfig())
    for keys, has_it, feature in (
        (("algorithm.balance_coef", "rollout.routing_replay"), spec.mixtures, "experts"),
        (("draft.tokens", "draft.loss_coef"), spec.draft, "multi-token-prediction head"),
        ([f"vision.{key}" for key, it in config.vision if it not in ((), usual[key])], spec.vision, "vision tower"),
    ):
        if not has_it and (key := next((key for key in keys if values[key]), None)):
            raise ConfigError(f"{key} is {values[key]!r}, but it cannot apply: {config.model.path} has no {feature}.")


def open_model(config: Config, section: str = "model", *, weights: bool = True) -> SavedModel:
    path = config.model.source if section == "model" else getattr(config, section).path
    head_name = config.critic.head_name if section == "critic" else None
    if head_name and (as_path(path) / "critic" / "config.json").exists():
        path = as_path(path) / "critic"
    with error_prefix(f"{section}.path"):
        model = SavedModel.open(path, weights=weights, head_name=head_name)
    counts = [experts.count for experts in model.spec.mixtures]
    devices = config.mesh.expert
    if devices != 1 and section == "model" and not counts:
        raise ConfigError(f"mesh.expert is {devices}, but {path} has no experts. Set it to 1.")
    if devices == -1:
        devices = mesh_shape(config.mesh, config.mesh.devices_wanted(jax.device_count()))[-1]
    if counts and counts[0] % devices:
        raise ConfigError(
            f"mesh.expert gives {devices} devices, which cannot share the {counts[0]} experts of {path} evenly."
        )
    return model


class Kernels(NamedTuple):
    attention: Kernel
    experts: ExpertKernel


def choose_kernels(config: Config, device: Device, *models: SavedModel, checked: bool = True) -> Kernels:
    """Unless they are `checked`, as in a plan, an accelerator is taken to be a GPU on which the first choice works."""
    settings = config.model
    dtype = device.compute_type(config.model.dtype)
    layers = [layer for model in models for layer in model.spec.layers]
    blocks = [block for model in models if model.spec.vision for block in model.spec.vision.blocks]
    heads = [AttentionShape(layer.heads // layer.kv_heads, layer.head_size, is_causal=True) for layer in layers]
    heads += [AttentionShape(1, block.hidden_size // block.heads, is_causal=False) for block in blocks]
    tensor = max(config.mesh.tensor, 1)
    experts = [
        ExpertShape(layer.hidden_size, mixture.width if mixture.width % tensor else mixture.width // tensor)
        for layer in layers
        for mixture in (layer.experts, layer.visual_experts)
        if mixture
    ]
    if not checked:
        has_kernels = dtype == "bfloat16" and not device.is_cpu
        wanted: Any = settings.attention, settings.expert_kernel if experts else "plain"
        return Kernels._make("plain" if not has_kernels else "tokamax" if it == "auto" else it for it in wanted)
    offered = ATTENTION_KERNELS.get(jax.default_backend(), ())

    def fault_of(kernel: str, shape: AttentionShape) -> str | None:
        if kernel == "cudnn" and config.run.deterministic:
            return "its gradient does not repeat bit for bit, as run.deterministic asks"
        return attention_fault(kernel, shape)

    for_experts = EXPERT_KERNELS.get(jax.default_backend(), ())
    return Kernels(
        select_kernel("model.attention", settings.attention, offered, dtype, fault_of, heads),
        select_kernel("model.expert_kernel", settings.expert_kernel, for_experts, dtype, expert_fault, experts),
    )
