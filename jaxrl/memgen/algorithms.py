"""Prepares the steps of MemGen's stages: given text with insertions, and the trigger's decisions."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from jaxrl.algorithms.algorithm import Algorithm
from jaxrl.algorithms.rl import RLAlgorithm
from jaxrl.algorithms.sft import SFTAlgorithm
from jaxrl.data.batch import RolloutBatch
from jaxrl.data.packing import NO_TARGET
from jaxrl.data.sft import SFTExample
from jaxrl.data.turns import Turn, joined, object_array
from jaxrl.job.job import Job
from jaxrl.memgen.model import MemorySpec
from jaxrl.memgen.model_set import MemoryModelSet
from jaxrl.models.trainable import SplitParams
from jaxrl.workers.memory_plan import example_workload, plan_memory
from jaxrl.workers.runner import ModelRunner


def with_insertions(
    ids: list[int], memory: MemorySpec, is_delimiter: np.ndarray, rng: np.random.Generator
) -> list[int]:
    """Returns a given reply as the engine would have fed it. A trigger is not asked: `learned` counts as `always`."""
    shape = memory.shape
    chance = {"never": 0.0, "random": memory.probability}.get(memory.mode, 1.0)
    fed = []
    if not shape.gate_prompt or rng.random() < chance:
        fed += [memory.latent_ids(0, place) for place in range(shape.prompt_latents)]
    block = 1
    for id_ in ids[:-1]:
        fed.append(id_)
        if is_delimiter[id_] and block <= shape.max_insertions and rng.random() < chance:
            fed += [memory.latent_ids(block, place) for place in range(shape.inference_latents)]
            block += 1
    return fed + ids[-1:]


def sft_episodes(
    examples: Sequence[SFTExample], models: MemoryModelSet, most_turns: int, rng: np.random.Generator
) -> RolloutBatch:
    """Returns SFT examples as a batch of episodes, with latents inserted into at most `most_turns` replies each.

    Each run of an example's targets is a turn, whose context is the tokens before it, without their latents.
    """
    turns = []
    for example in examples:
        spans = np.flatnonzero(np.diff([False, *example.is_target, False])).reshape(-1, 2)
        chosen = np.sort(rng.permutation(len(spans))[:most_turns])
        episode = []
        for start, end in spans[chosen]:
            ids = example.rest[start:end]
            fed = with_insertions(ids, models.model.memory, models.is_delimiter, rng)
            episode.append(Turn([*example.context, *example.rest[:start]], ids, fed=fed))
        turns.append(episode)
    token_ids, lengths = joined([[turn.ids for turn in episode] for episode in turns], np.int32)
    return RolloutBatch([example.context for example in examples], token_ids, lengths, turns=object_array(turns))


def decisions_of(rollout: RolloutBatch) -> RolloutBatch:
    """Returns the rollout as the trigger reads it: tokens without latents, and its decisions as the actions."""
    assert rollout.turns is not None

    def with_decision_targets(turn: Turn) -> Turn:
        targets = np.where(turn.choices["decisions"], turn.choices["insertions"], NO_TARGET)
        return turn._replace(fed=None, targets=targets.tolist())

    def at_decisions(name: str, dtype: type) -> tuple[np.ndarray, np.ndarray]:
        parts = [[turn.choices[name][turn.choices["decisions"]] for turn in episode] for episode in turns]
        return joined(parts, dtype, rollout.token_ids.shape[1])

    turns = object_array([list(map(with_decision_targets, episode)) for episode in rollout.turns])
    token_ids, lengths = at_decisions("insertions", np.int32)
    log_probs, _ = at_decisions("log_probs", np.float32)
    entropy, _ = at_decisions("entropy", np.float32)
    return dataclasses.replace(
        rollout, token_ids=token_ids, lengths=lengths, sampler_log_probs=log_probs, entropy=entropy, turns=turns
    )


def sparsity_penalty(
    scores: Float[np.ndarray, "groups size"],
    insertions: Int[np.ndarray, "groups size"],
    decisions: Int[np.ndarray, "groups size"],
) -> Float[np.ndarray, "groups size"]:
    """Returns the cost of each episode's insertions: higher, the less often its group's better half inserts."""
    scored = np.ma.masked_invalid(scores)
    is_good = (scored >= np.ma.median(scored, axis=1, keepdims=True)).filled(False)
    rate = (insertions / np.maximum(decisions, 1) * is_good).sum(1) / np.maximum(is_good.sum(1), 1)
    return (1 - rate[:, None]) * insertions


class TriggerAlgorithm(RLAlgorithm):
    """Trains the trigger, whose actions are its decisions, and which pays for each insertion."""

    def _actions(self, batch: RolloutBatch) -> RolloutBatch:
        decisions = decisions_of(batch)
        if not batch.is_scored:
            return decisions
        total = batch.scores.total
        groups = batch.episodes_by_group
        penalty = sparsity_penalty(total[groups], decisions.token_ids.sum(1)[groups], decisions.lengths[groups])
        total = total - self.job.config.memory.sparsity * penalty.ravel()
        return dataclasses.replace(decisions, scores=dataclasses.replace(batch.scores, total=total))


class WeaverSFTAlgorithm(SFTAlgorithm):
    """Trains the weaver on given text, into which latents are inserted as in generation."""

    models: MemoryModelSet

    def read(self, examples: Sequence[SFTExample], rng: np.random.Generator) -> tuple[RolloutBatch, ModelRunner]:
        job = self.job
        config = job.config
        workload = example_workload(examples, job.stream.length_sample.ids, config.rollout.prompts)
        width = workload.completion_width + config.memory.most_latents
        workload = workload._replace(completion_width=width, segments=config.memory.turns)
        sizes = plan_memory(config, self.models, workload, job.mesh, job.device).update
        batch = sft_episodes(examples, self.models, config.memory.turns, rng)
        return dataclasses.replace(batch, loss_mask=batch.mask), ModelRunner(self.models.policy, sizes, job.mesh)

    def mean_loss(self, examples: Sequence[SFTExample], weights: SplitParams) -> float:
        """Returns the cross-entropy of a target, with the same turns and insertions every time."""
        batch, runner = self.read(examples, np.random.default_rng(self.job.config.run.seed))
        log_probs = runner.compute_outputs(weights, batch)()
        return float(-log_probs.sum() / batch.lengths.sum())


def make_memory_algorithm(job: Job, models: MemoryModelSet) -> Algorithm:
    """Returns the algorithm of a stage."""
    if job.config.algorithm.is_supervised:
        return WeaverSFTAlgorithm(job, models)
    algorithm = TriggerAlgorithm if models.model.memory.trains == "trigger" else RLAlgorithm
    return algorithm(job, job.with_loss_needs(models))
