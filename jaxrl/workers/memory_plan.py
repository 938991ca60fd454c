"""Plans how a step uses each device's memory, from shapes alone."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence, Sized
from typing import Any

from jaxrl.config.sections import Config, OptimizerConfig
from jaxrl.data.batch import RolloutBatch
from jaxrl.data.packing import input_count
from jaxrl.data.prompts import PromptBatch, usual_longest
from jaxrl.data.sft import SFTExample
from jaxrl.data.turns import power_of_two
from jaxrl.errors import ConfigError
from jaxrl.models.decoder import Decoder, placed_weights
from jaxrl.models.trainable import tower_of
from jaxrl.rollout.sizes import EngineSizes, bucket_length, choose_sizes
from jaxrl.rollout.vision_runner import tower_work_bytes
from jaxrl.sharding.devices import Device
from jaxrl.sharding.mesh import AnyMesh
from jaxrl.sharding.rules import bytes_per_device, placed
from jaxrl.workers.model_set import ModelSet
from jaxrl.workers.model_state import optimizer_shapes
from jaxrl.workers.policy import Critic, Policy
from jaxrl.workers.reward_models.spec import open_reward_models
from jaxrl.workers.update_sizes import UpdateSizes, Workload, choose_update_sizes

SHRINK_THE_JOB = "set lora.rank, use more devices, or lower rollout.max_new_tokens or data.max_prompt_tokens"


@dataclasses.dataclass(frozen=True)
class MemoryPlan:
    """The sizes chosen for the engine and for each model's micro-batches, and the memory that they take."""

    engine: EngineSizes | None
    """The engine's sizes; None if the job samples nothing."""
    update: UpdateSizes
    """The sizes of the policy's micro-batches."""
    critic: UpdateSizes | None
    teacher: UpdateSizes | None
    always: dict[str, int]
    """Bytes on each device, by what they hold."""
    phases: dict[str, dict[str, int]]
    """What each phase of a step adds to those."""

    @property
    def peak(self) -> int:
        return sum(self.always.values()) + max(sum(parts.values()) for parts in self.phases.values())

    def excess(self, device: Device) -> int:
        """Returns the bytes that do not fit, summed over the phases."""
        held = sum(self.always.values())
        return sum(max(held + sum(parts.values()) - device.memory, 0) for parts in self.phases.values())

    @property
    def update_advice(self) -> str:
        """What to change if the update runs out of memory."""
        tokens = self.update.tokens
        row = self.update.shapes[0].row
        ways = [f"lower update.pack_tokens from {tokens}"] if tokens >= row + 8 else []
        if not self.update.remat:
            ways.append("set update.remat=true")
        return ", or ".join(ways or [SHRINK_THE_JOB])


def rollout_workload(
    config: Config, longest_prompt: int, length_sample: Sequence[Sized], sampled: RolloutBatch | None = None
) -> Workload:
    """Returns the most that one minibatch of sampled episodes holds.

    Episodes with an environment differ so much that their widths follow what was `sampled`, once that is known.
    """
    rollout = config.rollout
    rows = config.minibatch_size
    prompt_width = bucket_length(longest_prompt, usual_longest(list(map(len, length_sample)), rollout.prompts))
    prompts = math.ceil(rows / rollout.group_size)
    group_size = min(rows, rollout.group_size)
    workload = functools.partial(Workload, prompts, group_size, prompt_width, is_sampled=True)
    if config.memory.is_on and not config.environment.is_on:
        # The prompt's last token goes with the completion.
        return workload(completion_width=1 + rollout.max_new_tokens + config.memory.most_latents)
    if not config.environment.is_on:
        return workload(completion_width=rollout.max_new_tokens, is_even=rollout.ignore_eos)
    if sampled is None:
        return workload(completion_width=power_of_two(config.environment.max_context_tokens))
    longest = max(len(segment.targets) for completion in sampled.segments for segment in completion)
    limit = power_of_two(max(longest, sampled.token_ids.shape[1]), 64)
    most_inputs = max(map(input_count, sampled.segments)) + 1
    return workload(completion_width=limit, segments=power_of_two(math.ceil(most_inputs / limit), 1))


def example_workload(examples: Sequence[SFTExample], length_sample: Sequence[SFTExample], rows: int) -> Workload:
    def width(part: str) -> int:
        lengths = [len(getattr(example, part)) for example in examples]
        usual_lengths = [len(getattr(example, part)) for example in length_sample]
        return bucket_length(max(lengths), usual_longest(usual_lengths, rows))

    return Workload(rows, 1, width("context"), width("rest"), is_sampled=False)


def usual_workload(config: Config, length_sample: PromptBatch[Any]) -> Workload:
    """Returns the workload of a step that has the longest row of `length_sample`."""
    if config.algorithm.is_supervised:
        return example_workload(length_sample.ids, length_sample.ids, config.minibatch_size)
    return rollout_workload(config, length_sample.longest, length_sample.ids)


# Every step asks for its plan, and the answer changes only with the widths.
@functools.lru_cache(maxsize=32)
def plan_memory(config: Config, models: ModelSet, workload: Workload, mesh: AnyMesh, device: Device) -> MemoryPlan:
    """Chooses the sizes with which a step of this workload fits on `device`, and estimates its memory."""
    model = models.policy.model
    critic = models.critic
    teacher = models.teacher
    trained = placed_weights(model, mesh).trained
    always, updating = _model_state_bytes(model, config.optimizer, config, mesh)
    if critic:
        critic_always, critic_updating = _model_state_bytes(critic.model, config.critic_optimizer, config, mesh)
        shared = 0 if config.critic.path else critic_always["frozen weights"]
        always["critic"] = sum(critic_always.values()) - shared
        updating = dict(collections.Counter(updating) | collections.Counter(critic_updating))
    reward_models = open_reward_models(config, device)
    frozen_models = {
        "reference": bytes_per_device(trained) if models.has_reference(config) else 0,
        "teacher": bytes_per_device(placed_weights(teacher.model, mesh)) if teacher else 0,
        "reward models": sum(spec.weight_bytes(mesh) for spec in reward_models),
    }
    if not config.update.offload_frozen:
        always |= frozen_models
        frozen_models = {}
    resident = sum(always.values())

    # An image may take nearly all of a prompt. The tower's calls come while the decoder's are under way.
    tower = functools.partial(tower_work_bytes, model, workload.prompt_width, mesh, device.is_cpu)
    tower_work = tower(backward=bool(tower_of(trained)))

    def sizes(worker: Policy | Critic, workload: Workload) -> UpdateSizes:
        transient = max(sum(updating.values()), sum(frozen_models.values())) + tower_work
        # The balance loss is one over all shards of a micro-batch.
        may_sum_locally = worker is not teacher and not config.algorithm.balance_coef
        workload = workload._replace(candidates=worker.support_width + models.policy.teacher_width)
        return choose_update_sizes(
            worker.model, worker.kernel, config.update, workload, mesh, device, resident + transient, may_sum_locally
        )

    critic_workload = workload
    if config.algorithm.bootstrap_truncated:
        critic_workload = workload._replace(completion_width=workload.completion_width + 1)
    policy_sizes = sizes(models.policy, workload)
    critic_sizes = sizes(critic, critic_workload) if critic and workload.is_sampled else None
    teacher_sizes = sizes(teacher, workload) if teacher and workload.is_sampled else None
    engine_weights = models.policy.inference_model.copied_bytes(mesh)
    engine = None
    sampling = {"sampler's weights": engine_weights, "tower's work": tower(backward=False)}
    if workload.is_sampled:
        engine = choose_sizes(
            models.policy.inference_model,
            config.sampled,
            workload.prompt_width,
            mesh,
            device,
            resident + sum(sampling.values()),
            config.longest_context(config.rollout),
        )
        sampling |= {"cache": engine.cache_bytes, "sampler's work": engine.work_bytes}
    activations = max(chosen.work_bytes for chosen in (policy_sizes, critic_sizes, teacher_sizes) if chosen)
    work = {"activations": activations, "tower's work": tower_work}
    phases = {"sampling": sampling, "updating": updating | work}
    if frozen_models:
        phases["comparing"] = frozen_models | work
    if reward_models:
        reward_work = max(
            spec.work_bytes(workload.prompt_width, mesh, resident + sum(frozen_models.values()))
            for spec in reward_models
        )
        phases["scoring"] = frozen_models | {"reward models' work": reward_work}
    return MemoryPlan(
        engine=engine, update=policy_sizes, critic=critic_sizes, teacher=teacher_sizes, always=always, phases=phases
    )


def _model_state_bytes(
    model: Decoder, optimizer: OptimizerConfig, config: Config, mesh: AnyMesh
) -> tuple[dict[str, int], dict[str, int]]:
    """Returns the bytes that a trained model always holds, and what it holds beside that during its update."""
    params = placed_weights(model, mesh, "float32").trained
    cast, frozen = placed_weights(model, mesh)
    states = [bytes_per_device(placed(state, mesh)) for state in optimizer_shapes(params, optimizer).values()]
    trained = bytes_per_device(params)
    offloaded = config.update.offload_optimizer
    always = {
        "weights": trained,
        "frozen weights": bytes_per_device(frozen),
        "optimiser": 0 if offloaded else sum(states),
        "cast weights": bytes_per_device(cast) if model.dtype != "float32" else 0,
        "average": trained if optimizer.ema_decay else 0,
    }
    return always, {"gradient": trained + bytes_per_device(cast), "optimiser": max(states) if offloaded else 0}


def check_plan(config: Config, plan: MemoryPlan) -> None:
    """Checks at the start of a run that `update.pack_tokens` holds one prompt and completion.

    A longer prompt that turns up later widens its step's packs, rather than stop the run.
    """
    wanted = config.update.pack_tokens
    needed = plan.update.shapes[0].row
    if wanted is not None and wanted < needed:
        raise ConfigError(
            f"update.pack_tokens is {wanted}, but one prompt and completion can take {needed} tokens. "
            "Raise it, or lower rollout.max_new_tokens or data.max_prompt_tokens."
        )
