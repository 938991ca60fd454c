"""How a step uses each device's memory, worked out from shapes alone."""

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
    sampler: EngineSizes | None
    update: UpdateSizes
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
        """The bytes that do not fit, summed over the phases."""
        held = sum(self.always.values())
        return sum(max(held + sum(parts.values()) - device.memory, 0) for parts in self.phases.values())

    @property
    def update_advice(self) -> str:
        """What to change if the update runs out of memory."""
        tokens = self.update.tokens
        row = self.update.shapes[0].row
        ways = [f"lower update.pack_tokens from {tokens}"] if tokens >= row + 8 else []
        ways += [] if self.update.remat else ["set update.remat=true"]
        return ", or ".join(ways or [SHRINK_THE_JOB])


def rollout_workload(
    config: Config, longest_prompt: int, length_sample: Sequence[Sized], sampled: RolloutBatch | None = None
) -> Workload:
    """Episodes with an environment differ so much that their widths follow what was `sampled`, once that is known."""
    rollout = config.rollout
    rows = config.minibatch_size
    width = bucket_length(longest_prompt, usual_longest(list(map(len, length_sample)), rollout.prompts))
    shape = math.ceil(rows / rollout.group_size), min(rows, rollout.group_size)
    if config.memory.is_on and not config.environment.is_on:
        # The prompt's last token goes with the completion.
        return Workload(*shape, width, 1 + rollout.max_new_tokens + config.memory.most_latents, is_sampled=True)
    if not config.environment.is_on:
        return Workload(*shape, width, rollout.max_new_tokens, is_sampled=True, is_even=rollout.ignore_eos)
    if sampled is None:
        return Workload(*shape, width, power_of_two(config.environment.max_context_tokens), is_sampled=True)
    longest = max(len(segment.targets) for completion in sampled.segments for segment in completion)
    limit = power_of_two(max(longest, sampled.token_ids.shape[1]), 64)
    most = max(map(input_count, sampled.segments)) + 1
    return Workload(*shape, width, limit, is_sampled=True, segments=power_of_two(math.ceil(most / limit), 1))


def example_workload(examples: Sequence[SFTExample], length_sample: Sequence[SFTExample], rows: int) -> Workload:
    def width(part: str) -> int:
        lengths, surveyed = ([len(getattr(example, part)) for example in these] for these in (examples, length_sample))
        return bucket_length(max(lengths), usual_longest(surveyed, rows))

    return Workload(rows, 1, width("context"), width("rest"), is_sampled=False)


def usual_workload(config: Config, length_sample: PromptBatch[Any]) -> Workload:
    """Returns the workload of a step that has the longest row of the survey."""
    if config.algorithm.is_supervised:
        return example_workload(length_sample.ids, length_sample.ids, config.minibatch_size)
    return rollout_workload(config, length_sample.longest, length_sample.ids)


# Every step asks for its plan, and the answer changes only with the widths.
@functools.lru_cache(maxsize=32)
def plan_memory(config: Config, models: ModelSet, workload: Workload, mesh: AnyMesh, device: Device) -> MemoryPlan:
    model = models.policy.model
    critic = models.critic
    teacher = models.teacher
    trained = placed_weights(model, mesh).trained
    always, updating = _model_state_bytes(model, config.optimizer, config, mesh)
    if critic:
        its_always, its_updating = _model_state_bytes(critic.model, config.critic_optimizer, config, mesh)
        shared = 0 if config.critic.path else its_always["frozen weights"]
        always["critic"] = sum(its_always.values()) - shared
        updating = dict(collections.Counter(updating) | collections.Counter(its_updating))
    reward_models = open_reward_models(config, device)
    compared = {
        "reference": bytes_per_device(trained) if config.algorithm.kl_coef else 0,
        "teacher": bytes_per_device(placed_weights(teacher.model, mesh)) if teacher else 0,
        "reward models": sum(spec.weight_bytes(mesh) for spec in reward_models),
    }
    always, compared = (always, compared) if config.update.offload_frozen else (always | compared, {})
    resident = sum(always.values())

    # A picture may take nearly all of a prompt. The tower's calls come while the decoder's are under way.
    tower = functools.partial(tower_work_bytes, model, workload.prompt_width, mesh, device.is_cpu)
    tower_work = tower(backward=bool(tower_of(trained)))

    def sizes(network: Policy | Critic, workload: Workload) -> UpdateSizes:
        beside = max(sum(updating.values()), sum(compared.values())) + tower_work
        # The balance loss is one over all shards of a micro-batch.
        may_sum_locally = network is not teacher and not config.algorithm.balance_coef
        return choose_update_sizes(
            network.model, network.kernel, config.update, workload, mesh, device, resident + beside, may_sum_locally
        )

    for_critic = workload._replace(completion_width=workload.completion_width + config.algorithm.bootstrap_truncated)
    runner = (
        sizes(models.policy, workload),
        sizes(critic, for_critic) if critic and workload.is_sampled else None,
        sizes(teacher, workload) if teacher and workload.is_sampled else None,
    )
    gathered = models.policy.inference_model.copied_bytes(mesh)
    sampler = None
    sampling = {"sampler's weights": gathered, "tower's work": tower(backward=False)}
    if workload.is_sampled:
        sampler = choose_sizes(
            models.policy.inference_model,
            config.sampled,
            workload.prompt_width,
            mesh,
            device,
            resident + sum(sampling.values()),
            config.longest_context(config.rollout),
        )
        sampling |= {"cache": sampler.cache_bytes, "sampler's work": sampler.work_bytes}
    work = {"activations": max(sizes.work_bytes for sizes in runner if sizes), "tower's work": tower_work}
    phases = {"sampling": sampling, "updating": updating | work} | ({"comparing": compared | work} if compared else {})
    if reward_models:
        most = max(
            spec.work_bytes(workload.prompt_width, mesh, resident + sum(compared.values())) for spec in reward_models
        )
        phases["scoring"] = compared | {"reward models' work": most}
    return MemoryPlan(sampler, *runner, always, phases)


def _model_state_bytes(
    model: Decoder, optimizer: OptimizerConfig, config: Config, mesh: AnyMesh
) -> tuple[dict[str, int], dict[str, int]]:
    """Returns what a learner always holds, and what it holds beside that during its update."""
    params = placed_weights(model, mesh, "float32").trained
    (cast, frozen) = placed_weights(model, mesh)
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
    """For the start of a run. A longer prompt that turns up later widens its step's packs, rather than stop the run."""
    wanted = config.update.pack_tokens
    needed = plan.update.shapes[0].row
    if wanted is not None and wanted < needed:
        raise ConfigError(
            f"update.pack_tokens is {wanted}, but one prompt and completion can take {needed} tokens. "
            "Raise it, or lower rollout.max_new_tokens or data.max_prompt_tokens."
        )
