"""Describes the models that a config calls for, without reading their weights."""

import dataclasses
import functools
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl.config.sections import Config
from jaxrl.data.vision.config import VisionConfig
from jaxrl.errors import ConfigError, ModelError, error_prefix
from jaxrl.kernels.attention import Kernel, kernel_for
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
from jaxrl.models.layers.moe import ExpertGating
from jaxrl.models.trainable import SplitParams, is_draft, is_expert
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.sharding.devices import Device
from jaxrl.sharding.mesh import mesh_shape
from jaxrl.weights.buckets import as_path
from jaxrl.weights.checksums import fingerprint_tensors
from jaxrl.weights.loader import fingerprint_model, lazy_params
from jaxrl.weights.peft import PeftAdapter
from jaxrl.weights.saved_model import SCORE_HEAD, SavedModel
from jaxrl.weights.trainable import choose_tuning, read_tuned, tuning_of
from jaxrl.weights.writing import describe_trained
from jaxrl.workers.policy import Critic, Policy


@dataclasses.dataclass(frozen=True)
class ModelSet:
    """A job's policy, critic and teacher, without their weights.

    The reference needs no entry: it is the policy with other trained weights. A reward model that is being trained
    takes the policy's place.
    """

    policy: Policy
    critic: Critic | None = None
    teacher: Policy | None = None
    saved: dict[str, SavedModel] = dataclasses.field(default_factory=dict, compare=False)
    """The models' files by config section: `model`, and `critic` and `teacher` if they have a path."""
    adapter: PeftAdapter | None = dataclasses.field(default=None, compare=False)
    loss_reads_reference: bool = dataclasses.field(default=False, kw_only=True)
    """Whether a user's own loss needs the reference, even without a KL term."""

    @classmethod
    def open(cls, config: Config, device: Device, *, weights: bool = True) -> "ModelSet":
        """Describes and checks the models. Without `weights`, each needs no more than its `config.json`."""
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
        policy_tuning = dataclasses.replace(tuning, trains_draft=config.draft.loss_coef > 0)
        spec = saved["model"].spec
        if config.algorithm.trains_reward_model:
            spec = saved["model"].as_classifier(SCORE_HEAD).spec
        model = decoder(spec, tuning=policy_tuning)
        sampling = SamplingParams() if config.algorithm.is_supervised else SamplingParams.of(config.rollout)
        balance_coef = config.algorithm.balance_coef
        critic = None
        teacher = None
        # Fused weights would not be split along `tensor` as their parts are.
        may_fuse = not device.is_cpu and config.mesh.tensor == 1
        inference_model = InferenceModel.of(model, config.rollout, config.draft, may_fuse=may_fuse)
        support_width = 0 if config.algorithm.is_supervised else config.rollout.support_width(spec.vocab_size)
        inference_model = dataclasses.replace(inference_model, support_width=support_width)
        teacher_width = min(config.algorithm.distill_top_k, spec.vocab_size)
        divergence = config.algorithm.distill_divergence
        policy = Policy(
            inference_model, sampling, kernel, balance_coef, config.draft.loss_coef, teacher_width, divergence
        )
        if "critic" in saved:
            adapts_experts = any(map(is_expert, tuning.adapted)) if adapter else lora.experts
            critic_lora = lora.model_copy(
                update={"rank": tuning.rank, "alpha": tuning.alpha, "experts": adapts_experts}
            )
            tuning = choose(saved["critic"], critic_lora)
        if config.algorithm.has_critic:
            spec = dataclasses.replace(saved.get("critic", saved["model"]).spec, scalar_head=True, draft=None)
            critic = Critic(decoder(spec, tuning=tuning), kernel, balance_coef)
        if "teacher" in saved:
            spec = dataclasses.replace(saved["teacher"].spec, draft=None)
            teacher = Policy(InferenceModel(decoder(spec), support_width=support_width), SamplingParams(), kernel)
        return cls(policy, critic, teacher, saved, adapter)

    def has_reference(self, config: Config) -> bool:
        return self.loss_reads_reference or config.has_reference

    def read_policy(self, mesh: Mesh, rng: np.random.Generator) -> SplitParams:
        """Returns the weights that the policy starts from, the trained ones in float32."""
        with error_prefix("model.path"):
            return read_tuned(self.saved["model"], self.policy.model, mesh, rng, self.adapter)

    def describe_policy(self, folder: Path, weights: SplitParams) -> None:
        """Writes the files that, beside its `params`, make a checkpoint a model."""
        describe_trained(folder, self.result_description, self.policy.model.tuning)

    @property
    def result_description(self) -> SavedModel:
        """The description under which the trained model is written."""
        saved = self.saved["model"]
        return saved.as_classifier(SCORE_HEAD) if self.policy.model.spec.scalar_head else saved

    @functools.cached_property
    def checksums(self) -> dict[str, str]:
        """The fingerprint of each of `saved`, as it was when the run read it."""
        return {section: fingerprint_model(saved) for section, saved in self.saved.items()}

    def fingerprints(self) -> dict[str, str]:
        """Returns the fingerprints of the files that the weights are read from, by config key."""
        by_key = {f"{section}.path": checksum for section, checksum in self.checksums.items()}
        if self.adapter:
            by_key["lora.adapter"] = fingerprint_tensors(self.adapter.tensors)
        model = self.saved["model"]
        if model.draft:
            draft_tensors = {path: tensor for path, tensor in lazy_params(model).items() if is_draft(path)}
            by_key["draft.path"] = fingerprint_tensors(draft_tensors)
        return by_key


def _check_features(config: Config, model: SavedModel) -> None:
    """Refuses settings for a feature that the model lacks."""
    values = config.by_key()
    spec = model.spec
    defaults = dict(VisionConfig())
    vision_keys = [f"vision.{key}" for key, value in config.vision if value not in ((), defaults[key])]
    for keys, has_feature, feature in (
        (("algorithm.balance_coef", "rollout.routing_replay"), spec.mixtures, "experts"),
        (("draft.tokens", "draft.loss_coef"), spec.draft, "multi-token-prediction head"),
        (vision_keys, spec.vision, "vision tower"),
    ):
        if has_feature:
            continue
        key = next((key for key in keys if values[key]), None)
        if key:
            raise ConfigError(f"{key} is {values[key]!r}, but it cannot apply: {config.model.path} has no {feature}.")


def open_model(config: Config, section: str = "model", *, weights: bool = True) -> SavedModel:
    """Opens the model that a config section names, and checks that the mesh can split its experts."""
    path = config.model.source if section == "model" else getattr(config, section).path
    head_name = config.critic.head_name if section == "critic" else None
    if head_name and (as_path(path) / "critic" / "config.json").exists():
        path = as_path(path) / "critic"
    with error_prefix(f"{section}.path"):
        if section == "model" and config.algorithm.trains_reward_model:
            model = _open_for_scoring(path, weights=weights)
        else:
            model = SavedModel.open(path, weights=weights, head_name=head_name)
    expert_counts = [experts.count for experts in model.spec.mixtures]
    devices = config.mesh.expert
    if devices != 1 and section == "model" and not expert_counts:
        raise ConfigError(f"mesh.expert is {devices}, but {path} has no experts. Set it to 1.")
    if devices == -1:
        devices = mesh_shape(config.mesh, config.mesh.devices_wanted(jax.device_count()))[-1]
    if expert_counts and expert_counts[0] % devices:
        raise ConfigError(
            f"mesh.expert gives {devices} devices, which cannot share the {expert_counts[0]} experts of {path} evenly."
        )
    return model


def _open_for_scoring(path: str, *, weights: bool) -> SavedModel:
    model = SavedModel.open_for_scoring(path, weights=weights)
    if model.spec.scalar_head:
        check_one_label(model, path)
    return model


def check_one_label(classifier: SavedModel, name: str) -> None:
    labels = len(classifier.config.get("id2label") or [0])
    if labels != 1:
        raise ModelError(f"{name} has {labels} labels in its config.json, but a reward_model gives one score.")


class Kernels(NamedTuple):
    attention: Kernel
    experts: ExpertKernel


def choose_kernels(config: Config, device: Device, *models: SavedModel, checked: bool = True) -> Kernels:
    """Chooses the attention and expert kernels that work for all these models.

    Unless they are `checked`, as in a plan, an accelerator is taken to be a GPU on which the first choice works.
    """
    settings = config.model
    dtype = device.compute_type(config.model.dtype)
    layers = [layer for model in models for layer in model.spec.layers]
    blocks = [block for model in models if model.spec.vision for block in model.spec.vision.blocks]
    heads = [
        AttentionShape(layer.heads // layer.kv_heads, layer.head_size, not layer.sees_whole_images, layer.has_sinks)
        for layer in layers
        if not layer.gated_delta
    ]
    heads += [AttentionShape(1, block.hidden_size // block.heads, is_causal=False) for block in blocks]
    tensor = max(config.mesh.tensor, 1)
    # The kernels pad a rank to whole tiles, so a usual one can stand for that of `lora.adapter`.
    rank = (config.lora.rank or 16) if config.lora.is_on and config.lora.experts else 0
    experts = [
        ExpertShape(
            layer.hidden_size,
            mixture.width if mixture.width % tensor else mixture.width // tensor,
            mixture.has_biases,
            rank,
            ExpertGating.of(mixture),
        )
        for layer in layers
        for mixture in (layer.experts, layer.visual_experts)
        if mixture
    ]
    if not checked:
        if dtype != "bfloat16" or device.is_cpu:
            return Kernels(attention="plain", experts="plain")
        expert_kernel = settings.expert_kernel if experts else "plain"
        return Kernels(
            attention="tokamax" if settings.attention == "auto" else settings.attention,
            experts="tokamax" if expert_kernel == "auto" else expert_kernel,
        )
    attention_kernels = ATTENTION_KERNELS.get(jax.default_backend(), ())

    def fault_of(kernel: str, shape: AttentionShape) -> str | None:
        if kernel == "cudnn" and config.run.deterministic:
            return "its gradient does not repeat bit for bit, as run.deterministic asks"
        return None if kernel_for(kernel, shape.head_size) == "plain" else attention_fault(kernel, shape)

    expert_kernels = EXPERT_KERNELS.get(jax.default_backend(), ())
    return Kernels(
        select_kernel("model.attention", settings.attention, attention_kernels, dtype, fault_of, heads),
        select_kernel("model.expert_kernel", settings.expert_kernel, expert_kernels, dtype, expert_fault, experts),
    )
