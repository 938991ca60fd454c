"""Describes a reward's model, estimates its memory, and reads its weights."""

import dataclasses
import datetime
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxrl.config.sections import Config, UpdateConfig
from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.turns import power_of_two
from jaxrl.errors import ModelError, error_prefix
from jaxrl.kernels.attention import Kernel
from jaxrl.models.decoder import Decoder, placed_weights
from jaxrl.rewards.config import RewardConfig
from jaxrl.rollout.config import RolloutConfig
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.sizes import EngineSizes, bucket_length, choose_sizes
from jaxrl.rollout.vision_runner import tower_work_bytes
from jaxrl.sharding.devices import Device, on_host
from jaxrl.sharding.mesh import AnyMesh
from jaxrl.sharding.rules import bytes_per_device
from jaxrl.weights.loader import fingerprint_model, read_model
from jaxrl.weights.saved_model import SCORE_HEAD, SavedModel
from jaxrl.weights.trainable import read_tuned
from jaxrl.workers.model_set import check_one_label, choose_kernels
from jaxrl.workers.update_sizes import UpdateSizes, Workload, choose_update_sizes

# Room for the end of a turn.
_CLOSING_TOKENS = 8
# Lengths under another tokenizer were not measured, so widths are powers of two, from this one up.
_LEAST_WIDTH = 32


def open_reward_models(config: Config, device: Device) -> list["RewardModelSpec"]:
    """Describes the model of each reward that has one. It needs no more of each than its `config.json`."""
    return [
        RewardModelSpec(config, reward, key, device, _open(reward, key, weights=False))
        for key, reward in _with_models(config).items()
    ]


def fingerprint_reward_models(config: Config) -> dict[str, str]:
    return {
        f"{key}.path": fingerprint_model(_open(reward, key, weights=True))
        for key, reward in _with_models(config).items()
    }


def _with_models(config: Config) -> dict[str, RewardConfig]:
    return {f"rewards.{index}": reward for index, reward in enumerate(config.rewards) if reward.path}


def _open(reward: RewardConfig, key: str, *, weights: bool) -> SavedModel:
    with error_prefix(f"{key}.path"):
        head = None if reward.name == "judge" else SCORE_HEAD
        saved = SavedModel.open(str(reward.path), weights=weights, head_name=head)
        if head is None:
            return saved
        architectures = saved.config.get("architectures")
        if architectures and saved.family.classifier not in architectures:
            raise ModelError(
                f"{reward.path} is a {architectures[0]}, but a reward_model is a {saved.family.classifier}. "
                "To have a language model grade, use the reward judge."
            )
        check_one_label(saved, str(reward.path))
        return dataclasses.replace(saved, spec=dataclasses.replace(saved.spec, scalar_head=True))


@dataclasses.dataclass(frozen=True)
class RewardModelSpec:
    """A reward's model, described but not yet read."""

    run: Config
    config: RewardConfig
    key: str
    device: Device
    saved: SavedModel

    @property
    def is_judge(self) -> bool:
        return self.config.name == "judge"

    @property
    def model(self) -> Decoder:
        spec = dataclasses.replace(self.saved.spec, draft=None)
        return Decoder(spec, self.device.compute_type(self.run.model.dtype), replicates_tower=self.run.vision.replicate)

    def checked(self) -> tuple[Decoder, Kernel]:
        """Returns the model and its attention, with kernels that have passed their check on this device."""
        kernels = choose_kernels(self.run, self.device, self.saved)
        return self.model.clone(expert_kernel=kernels.experts), kernels.attention

    def encoder(self, chat_template: bool | None, date: datetime.date) -> PromptEncoder:
        """Returns the model's encoder. It looks for no images itself, but fits the policy's within the same limits."""
        vision = self.run.vision.model_copy(update={"image_columns": (), "video_columns": ()})
        kwargs = self.config.chat_template_kwargs
        limit = self.run.data.max_prompt_tokens
        with error_prefix(f"{self.key}.path"):
            return PromptEncoder(
                self.saved, chat_template, template_kwargs=kwargs, key=self.key, vision=vision, limit=limit, date=date
            )

    def weight_bytes(self, mesh: AnyMesh) -> int:
        shapes = InferenceModel(self.model).shapes(mesh) if self.is_judge else placed_weights(self.model, mesh)
        return bytes_per_device(shapes)

    def work_bytes(self, prompt_width: int, mesh: AnyMesh, reserved: int) -> int:
        """Estimates the memory for scoring, beside the weights.

        It counts the policy's tokens, and one for every three characters of a judge's prompt.
        """
        limit = self.run.rollout.max_new_tokens
        tower = tower_work_bytes(self.model, prompt_width, mesh, self.device.is_cpu, backward=False)
        if not self.is_judge:
            kernel = choose_kernels(self.run, self.device, self.saved, checked=False).attention
            return max(self.forward_sizes(prompt_width, limit, mesh, reserved, kernel).work_bytes, tower)
        sizes = self.engine_sizes(prompt_width + limit + len(str(self.config.prompt)) // 3, mesh, reserved)
        return sizes.cache_bytes + sizes.work_bytes + tower

    def forward_sizes(
        self, prompt_tokens: int, completion_tokens: int, mesh: AnyMesh, reserved: int, kernel: Kernel
    ) -> UpdateSizes:
        rollout = self.run.sampled
        width = bucket_length(completion_tokens, usual=rollout.max_new_tokens + _CLOSING_TOKENS)
        workload = Workload(
            rollout.prompts, rollout.group_size, power_of_two(prompt_tokens, _LEAST_WIDTH), width, is_sampled=True
        )
        return choose_update_sizes(self.model, kernel, UpdateConfig(remat=True), workload, mesh, self.device, reserved)

    def engine_sizes(self, prompt_tokens: int, mesh: AnyMesh, reserved: int) -> EngineSizes:
        episodes = self.run.sampled.prompts * self.run.sampled.group_size
        rollout = RolloutConfig(prompts=episodes, group_size=1, max_new_tokens=self.config.max_new_tokens)
        return choose_sizes(
            InferenceModel(self.model), rollout, power_of_two(prompt_tokens, _LEAST_WIDTH), mesh, self.device, reserved
        )

    def read(self, mesh: Mesh) -> Any:
        """Returns a judge's parameters in the engine's form, or a classifier's `SplitParams`."""
        saved = _open(self.config, self.key, weights=True)
        model = self.model
        weights: Any
        with error_prefix(f"{self.key}.path"):
            if self.is_judge:
                weights = read_model(saved, mesh, model.dtype, for_sampling=True)
                weights.pop("draft", None)
            else:
                weights = read_tuned(saved, model, mesh, np.random.default_rng(0), dtype=None)
        return on_host(weights) if self.run.update.offload_frozen else weights
